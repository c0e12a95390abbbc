"""``histomode review``."""

import signal
import threading
from pathlib import Path
from typing import Annotated
lazy import webbrowser

from cyclopts import Parameter

from histomode._cli.terminal import print_message, print_result
lazy from histomode._review.server import open_server


def review(
    directory: Path,
    /,
    *,
    browser: bool = True,
    port: int = 0,
    images: Annotated[list[Path] | None, Parameter(consume_multiple=False)] = None,
    validate: Annotated[bool, Parameter(negative=())] = False,
    fields: int | None = None,
    seed: int | None = None,
) -> None:
    """View the results in a browser, and correct the objects manually.

    Parameters
    ----------
    directory
        An output directory.
    browser
        Open the page. Its address is printed either way.
    port
        The port on 127.0.0.1. 0 selects a free port.
    images
        Where the source images are now, if they have moved: a file, or a directory to search. Repeatable.
    validate
        Count objects manually in random fields, without seeing the result. The report then gives the agreement.
    fields
        The number of fields that --validate draws the first time. By default 20.
    seed
        The seed of that random sample. By default 0.
    """
    with open_server(directory, port, images or (), validate=validate, field_count=fields, seed=seed) as server:
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: server.stop())
        print_result(server.address)
        print_message("Open this address in a browser on this machine. Ctrl-C stops the review.")
        if browser:  # A terminal browser would block.
            threading.Thread(target=webbrowser.open, args=[server.address], daemon=True).start()
        server.run()
        print_message("Stopping, once the tables are up to date.")
        signal.signal(signal.SIGINT, signal.default_int_handler)
