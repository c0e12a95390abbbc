"""The HTTP server, bound to the loopback interface."""

import contextlib
import errno
import secrets
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import uvicorn

from histomode._core.errors import InputError
from histomode._core.options import require_number
from histomode._output.record import RECORD_FILE
from histomode._output.run_file import RUN_FILE
from histomode._review.app import make_app
from histomode._review.blind_count import prepare_study
from histomode._review.session_cache import SessionCache

_HOST = "127.0.0.1"
_SHUTDOWN_TIMEOUT_S = 3


class Server:
    """A listening server. Requests are queued until `run` is called.

    Attributes
    ----------
    address : str
        The URL of the page, with the token.
    """

    def __init__(self, sessions: SessionCache, listener: socket.socket, is_blind: bool) -> None:
        token = secrets.token_urlsafe(24)
        self.address = f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}"
        self._listener = listener
        self._server = uvicorn.Server(
            uvicorn.Config(
                make_app(sessions, token, is_blind),
                ws="none",
                lifespan="off",
                log_level="error",  # An access log would print the token.
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
            )
        )

    def run(self) -> None:
        """Serve requests until `stop`, Ctrl-C or SIGTERM."""
        self._server.run([self._listener])

    def stop(self) -> None:
        self._server.should_exit = True


@contextlib.contextmanager
def open_server(
    directory: Path,
    port: int = 0,
    images: Sequence[Path] = (),
    *,
    validate: bool = False,
    field_count: int | None = None,
    seed: int | None = None,
) -> Iterator[Server]:
    """Open an output directory for review or, to `validate`, for a blind count. On exit, its tables are current."""
    require_number("port", port, min_value=0, max_value=65535, integer=True)
    directory = directory.expanduser().resolve()
    if (directory / RECORD_FILE).exists():
        directory = directory.parent
    if not (directory / RUN_FILE).exists():
        raise InputError(f"{directory}: has no {RUN_FILE}; pass the output directory (-o) of a job")
    for path in images:
        if not path.exists():
            raise InputError(f"{path}: does not exist; --images takes a source image or a directory of images")
    if validate:
        prepare_study(directory, field_count, seed)
    elif (field_count, seed) != (None, None):
        raise InputError("--fields and --seed apply only with --validate")
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        cause = "is in use" if error.errno == errno.EADDRINUSE else "cannot be opened"
        raise InputError(f"port {port} {cause}; pass another --port, or omit it to use a free one") from error
    # Accepted sockets inherit this. Nagle's algorithm would delay each small response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, contextlib.closing(SessionCache(directory, [path.absolute() for path in images])) as sessions:
        yield Server(sessions, listener, validate)
