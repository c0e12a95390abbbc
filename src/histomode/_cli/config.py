"""``--config``: default values for the options, from an earlier run's ``run.json``."""

from pathlib import Path

from cyclopts import App, ArgumentCollection
from cyclopts.config import Dict

lazy from histomode._batch.inputs import read_config


def apply_config(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Fill in the options that the command line omits."""
    path = next((a.tokens[0].value for a in arguments if a.tokens and "--config" in a.names), None)
    if path is not None:
        run, _ = read_config(Path(path), commands[0])
        values = {name.replace("_", "-"): value for name, value in run.options.items() if value is not None}
        Dict(values, source=path, use_commands_as_keys=False)(app, commands, arguments)
