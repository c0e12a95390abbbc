"""The examples in the manual and the docstrings run, and the manual's links lead somewhere."""

import doctest
import re
import runpy
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import histomode as hm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch, set_threads):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@each_page
def test_python_examples_run(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    exec(compile("\n".join(blocks), str(page), "exec"), {})


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", hm.__all__)
def test_docstring_examples_run(name):
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder(recurse=False).find(getattr(hm, name), globs={}):
        assert runner.run(example).failed == 0


def test_the_api_reference_is_current():
    render = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render_reference"]
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == render(), "run docs/make_api.py"
