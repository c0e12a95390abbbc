"""Results go to standard output; progress, notes and errors to standard error."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator

lazy from rich.console import Console
lazy from rich.progress import Progress, TextColumn


def print_result(text: str) -> None:
    """Print one line to standard output."""
    print(_replace_control_characters(text), flush=True)


def print_message(text: str) -> None:
    """Print one line to standard error."""
    print(_replace_control_characters(text), file=sys.stderr, flush=True)


def print_error(text: str) -> None:
    """Print one line to standard error, as an error."""
    print_message(f"error: {text}")


def _replace_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)  # A file name must not send escape sequences.


@contextlib.contextmanager
def show_progress(title: str) -> Iterator[Callable[[float], None] | None]:
    """Yield a callback that updates a progress bar, or None if standard error is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = *Progress.get_default_columns(), TextColumn("left")
    with Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=3600) as bar:
        task = bar.add_task(title, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
