"""Translate the exceptions of reader libraries into InputError, and suppress their warnings and logs."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from pathlib import Path

from histomode._core.errors import InputError

# The upper bound of decompressed size / compressed size for a Deflate stream.
MAX_DEFLATE_RATIO = 1032

_LOGGER_NAMES = (
    *("tifffile", "imagecodecs", "nibabel.global", "liffile", "czifile"),
    *("pydicom", "pydicom.pixels.decoders.base", "pydicom.pixels.utils"),
)
_WARNING_MODULES = r"tifffile|imagecodecs|PIL|nibabel|pydicom|nd2|liffile|czifile|zarr|numcodecs|histomode\._io"
_MAX_CAUSE_LENGTH = 200

_is_reading = ContextVar("is_reading", default=False)

for _logger_name in _LOGGER_NAMES:
    logging.getLogger(_logger_name).addFilter(lambda _: not _is_reading.get())


class _SharedWarningFilter:
    """A reference-counted warning filter. Filters are process-wide, and several threads read at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reader_count:
                self._stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=_WARNING_MODULES)
            self._reader_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if not self._reader_count:
                self._stack.close()


_warning_filter = _SharedWarningFilter()


def make_corrupt_file_error(cause: str = "pixel data is truncated") -> InputError:
    return InputError(f"file is corrupt or incomplete ({cause}); copy or export it again")


def format_cause(error: Exception) -> str:
    """Return the message of `error` as one line of bounded length."""
    return " ".join(str(error).split())[:_MAX_CAUSE_LENGTH] or type(error).__name__


@contextlib.contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Suppress library output, and re-raise any failure in the block as an InputError that names `path`."""
    token = _is_reading.set(True)
    try:
        with _warning_filter:
            yield
    except InputError as error:
        if str(error).startswith(f"{path}: "):
            raise
        raise InputError(f"{path}: {error}") from error.__cause__
    except PermissionError as error:
        raise InputError(f"{path}: no permission to read the file; change its permissions") from error
    except MemoryError as error:
        raise InputError(f"{path}: image does not fit in memory; crop it or use a larger machine") from error
    except ImportError, CancelledError:
        raise
    except NotImplementedError as error:
        raise InputError(
            f"{path}: file uses an unsupported feature ({format_cause(error)}); export it as TIFF or NIfTI"
        ) from error
    except Exception as error:  # Parsers raise exceptions of any type on corrupt input.
        raise InputError(f"{path}: {make_corrupt_file_error(format_cause(error))}") from error
    finally:
        _is_reading.reset(token)
