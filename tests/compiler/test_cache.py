import ast
import errno
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from numba.core import caching

import histomode as hm
from histomode._compiler import numba_internals
from histomode._compiler.jit import notify_on_compile

SOURCES = {
    "__init__": "",
    "constants": "OFFSET = 10\n",
    "unrelated": "UNUSED = 1\n",
    "inlined": """
from histomode._compiler.jit import inline_kernel
from cache_example import constants

@inline_kernel
def transform(x):
    return 2 * x + constants.OFFSET
""",
    "caller": """
from histomode._compiler.jit import kernel
from cache_example.inlined import (
    transform,
)
lazy from cache_example import unrelated

@kernel
def compute(x):
    return transform(x)
""",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    directory = tmp_path / "cache_example"
    directory.mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return directory


def import_caller():
    """Import the package again, as a new process would."""
    for name in [name for name in sys.modules if name.startswith("cache_example")]:
        del sys.modules[name]
    clear_digests()
    return importlib.import_module("cache_example.caller")


def clear_digests():
    numba_internals._read_module.cache_clear()
    numba_internals.compute_source_digest.cache_clear()


def run_kernel():
    """Return the kernel's result and the number of compile notifications."""
    notifications = []
    with notify_on_compile(lambda: notifications.append(None)):
        return import_caller().compute(1), len(notifications)


def test_unchanged_kernel_loads_from_cache(package):
    assert [run_kernel(), run_kernel()] == [(12, 1), (12, 0)]


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"), [("inlined", "2 *", "3 *", 13), ("constants", "10", "20", 22)]
)
def test_editing_inlined_code_in_another_file_invalidates_cache(package, module, old, new, expected):
    run_kernel()
    (package / f"{module}.py").write_text(SOURCES[module].replace(old, new))
    assert run_kernel() == (expected, 1)


def test_digest_is_independent_of_lazy_import_resolution(package):
    caller = import_caller()
    unresolved_digest = numba_internals.compute_source_digest(caller.__name__)
    assert caller.unrelated.UNUSED == 1
    clear_digests()
    assert numba_internals.compute_source_digest(caller.__name__) == unresolved_digest


def test_eacces_on_windows_is_a_cache_miss(package, monkeypatch):
    def raise_eacces(*_):
        raise PermissionError(errno.EACCES, "the file is in use by another process")

    compute = import_caller().compute
    monkeypatch.setattr(caching, "os", SimpleNamespace(vars(os), name="nt"))
    monkeypatch.setattr(caching.IndexDataCacheFile, "_load_index", raise_eacces)
    assert compute(1) == 12


def test_full_disk_does_not_fail_kernel(package, monkeypatch):
    def raise_enospc(*_):
        raise OSError(errno.ENOSPC, "no space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "save", raise_enospc)
    assert run_kernel() == (12, 1)


def test_only_one_module_imports_numba_core():
    importers = {
        path.name
        for path in Path(hm.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.Import | ast.ImportFrom) and "numba.core" in ast.unparse(node)
    }
    assert importers == {"numba_internals.py"}
