"""One writer at a time in an output directory."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from histomode._core.errors import InputError

LOCK_FILE = ".lock"

_GATE_FILE = ".gate.lock"
_GATE_TIMEOUT_S = 120  # A review holds the gate while it writes the tables and a slide's exports.
_NO_FLOCK_ERRNOS = (errno.ENOLCK, errno.EOPNOTSUPP)  # filelock itself handles ENOSYS.


class DirectoryBusyError(InputError):
    """Another process holds a lock of the output directory."""


@contextlib.contextmanager
def acquire_lock(path: Path, timeout_s: float) -> Iterator[None]:
    """Hold the lock file `path`, or raise a DirectoryBusyError that names its holder.

    The kernel releases the lock when its process dies. On a file system without ``flock`` the lock is a
    marker file, which remains if its process dies on another host.
    """
    holder_path = path.with_name(f"{path.name}.holder")
    with contextlib.ExitStack() as stack:
        try:
            try:
                stack.enter_context(filelock.FileLock(path, timeout=timeout_s))
            except OSError as error:
                if error.errno not in _NO_FLOCK_ERRNOS:
                    raise
                stack.enter_context(filelock.SoftFileLock(f"{path}.marker", timeout=timeout_s))
        except filelock.Timeout as error:
            holder = str(error)
            with contextlib.suppress(OSError):
                holder = f"It is {holder_path.read_text(encoding='utf-8', errors='replace')}."
            raise DirectoryBusyError(
                f"{path.parent}: another run is writing here. {holder} Wait for it, or choose another "
                f"directory. If that process has ended, delete {error.lock_file}"
            ) from error
        stack.callback(holder_path.unlink, missing_ok=True)
        holder = f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%Y-%m-%d %H:%M')}"
        with contextlib.suppress(OSError):  # On a full disk, the write that matters reports the error.
            holder_path.write_text(holder, encoding="utf-8")
        yield


@contextlib.contextmanager
def lock_directory(directory: Path, *, briefly: bool = False) -> Iterator[None]:
    """Be the only writer of `directory`.

    Other writers are rejected, unless the lock is held `briefly`, as a review does to update the tables.
    Then they wait.
    """
    with contextlib.ExitStack() as gate:
        gate.enter_context(acquire_lock(directory / _GATE_FILE, _GATE_TIMEOUT_S))
        with acquire_lock(directory / LOCK_FILE, 0):
            if not briefly:
                gate.close()
            yield
