"""Decorators that compile kernels.

Kernels are serial and release the GIL; `histomode._core.threads` runs them in parallel. Numba's
``parallel=True`` is not used, because it aborts under other thread pools and kills forked children.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, overload

import numba
import numpy as np

from histomode._compiler.numba_internals import CompileListener, enable_disk_cache

to_int64: Callable[[int], int] = np.int64  # type: ignore[assignment]
"""Casts in a kernel. A function compiles again for each integer type, and each literal, that it is called with."""


@overload
def kernel[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@overload
def kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile a function that Python calls, on first use, and cache it on disk. `options` go to Numba."""
    if function is None:
        return functools.partial(kernel, **options)
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    enable_disk_cache(dispatcher)
    return dispatcher


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It is always inlined and has no Python wrapper."""
    return numba.njit(function, error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def notify_on_compile(callback: Callable[[], None]) -> AbstractContextManager[object]:
    """Return a context manager that calls `callback` once if a kernel misses the disk cache."""
    return CompileListener(callback).install()
