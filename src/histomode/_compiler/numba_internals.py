"""Every use of Numba's private interfaces. ``pyproject.toml`` bounds the versions that they match."""

import contextlib
import functools
import hashlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import cgutils, event
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

allocate_stack_slot = cgutils.alloca_once
declare_function = cgutils.get_or_insert_function
unpack_tuple = cgutils.unpack_tuple

_EAGER_IMPORT = re.compile(r"^(?:from (\S+) )?import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def get_cpu_features() -> list[str]:
    """Return the LLVM feature flags of the compilation target, such as ``"+avx2"``."""
    return cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def unpack_array(context: Any, builder: Any, array_type: Any, array: Any) -> tuple[Any, Any]:
    """Return the data pointer and the element count of a Numba array, as LLVM values."""
    fields = context.make_array(array_type)(context, builder, array)
    return fields.data, fields.nitems


@functools.cache
def _read_module(module_name: str) -> tuple[str, set[str]]:
    """Return a module's source and the modules of its top-level package that it imports eagerly."""
    source = Path(str(sys.modules[module_name].__file__)).read_text(encoding="utf-8")
    imported = set()
    for parent, names in _EAGER_IMPORT.findall(source):
        imported |= {parent, *(f"{parent}.{name}".lstrip(".") for name in re.findall(r"[\w.]+", names))}
    prefix = module_name.partition(".")[0] + "."
    # _core is the layer below the compiler, so it contains no compiled code.
    return source, {n for n in imported if n in sys.modules and n.startswith(prefix) and "._core" not in n}


@functools.cache
def compute_source_digest(module_name: str) -> str:
    """Hash a module's source and that of its transitive eager imports.

    Kernels cannot use lazy imports, so this covers every function and constant that they inline.
    """
    names = [module_name]
    for name in names:
        names += sorted(_read_module(name)[1].difference(names))
    return hashlib.sha256("".join(_read_module(name)[0] for name in names).encode()).hexdigest()[:12]


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, keyed on the source digest instead of the modification time of one file."""

    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        super().__init__(function)
        # The digest is in the file name because a stale index may fail to unpickle after a class is renamed.
        self._cache_file = IndexDataCacheFile(self.cache_path, f"{self._impl.filename_base}.{digest}", digest)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class refreshes the context, which imports SciPy. Cached code needs only the runtime.
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():  # EACCES on Windows, while another process writes.
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk must not fail the call.
            super().save_overload(signature, compiled)


class _DeferredCache:
    """Opens a kernel's cache on first use. Probing its directory takes a millisecond, and most kernels never run."""

    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        self._function, self._digest = function, digest

    @functools.cached_property
    def _cache(self) -> Any:
        try:
            return _KernelCache(self._function, self._digest)
        except RuntimeError:  # No cache directory is writable.
            return NullCache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def enable_disk_cache(dispatcher: Any) -> None:
    """Cache the machine code of a compiled function, if a cache directory is writable."""
    # The digest is taken now, since the files may be edited before the first call.
    dispatcher._cache = _DeferredCache(dispatcher.py_func, compute_source_digest(dispatcher.py_func.__module__))


class CompileListener(event.Listener):  # type: ignore[misc]
    """Calls `callback` at the first compilation only."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = functools.cache(callback)

    def install(self) -> contextlib.AbstractContextManager[object]:
        return event.install_listener("numba:compile", self)

    def on_start(self, _: object) -> None:
        self._callback()

    def on_end(self, _: object) -> None:
        pass
