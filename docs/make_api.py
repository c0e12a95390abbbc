"""Write api.md from the docstrings: ``python docs/make_api.py``."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from docstring_parser import DocstringParam, DocstringStyle, parse

import histomode as hm

JOB_FUNCTIONS = ("count_vessels", "count_nuclei", "segment", "segment_brain", "smooth")
# The members of a result that only the output and review code use.
INTERNAL_MEMBERS = re.compile(r"write.*|runs|make_annotations|apply_edits|replace_objects|start_replay|measure.*")


def format_cell(text: str | None) -> str:
    return " ".join((text or "").replace("``", "`").replace("|", "\\|").split())


def format_table(heading: str, rows: list[tuple[str, str]]) -> Iterator[str]:
    if rows:
        lines = (f"| {name} | {format_cell(text)} |" for name, text in rows)
        yield "\n".join([f"| {heading} | |", "|---|---|", *lines])


def format_signature(function: object) -> str:
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def list_parameters(params: list[DocstringParam]) -> list[tuple[str, str]]:
    return [(f"`{p.arg_name}`", ". ".join(filter(None, [p.type_name, p.description]))) for p in params]


def list_members(cls: type) -> Iterator[tuple[str, str]]:
    yield from list_parameters(parse(inspect.getdoc(cls) or "", DocstringStyle.NUMPYDOC).params)
    for name, member in vars(cls).items():
        is_class_method = isinstance(member, classmethod)
        is_internal = issubclass(cls, hm.Result) and (INTERNAL_MEMBERS.fullmatch(name) or is_class_method)
        if name.startswith("_") or is_internal:
            continue
        is_method = inspect.isfunction(member) or is_class_method
        if is_method or isinstance(member, property | cached_property):
            call = format_signature(getattr(cls, name)) if is_method else ""
            yield f"`{name}{call}`", (inspect.getdoc(member) or "").split("\n\n")[0]


def format_entry(name: str) -> Iterator[str]:
    item = getattr(hm, name)
    text = inspect.getdoc(item) or ""
    doc = parse(text, DocstringStyle.NUMPYDOC)
    yield f"### `{name}`"
    if not inspect.isclass(item):
        yield f"`hm.{name}{format_signature(item)}`"
    yield (doc.description or "").strip().replace("``", "`")
    if inspect.isclass(item):
        bases = [base for base in item.__mro__ if base is item or base not in hm.Result.__mro__]
        bases = [base for base in reversed(bases) if base.__module__.startswith("histomode")]
        rows = dict(row for base in bases for row in list_members(base))
        yield from format_table("Member", list(rows.items()))
    else:
        yield from format_table("Parameter", list_parameters(doc.params))
    if doc.returns:
        yield "Returns: " + format_cell(". ".join(filter(None, [doc.returns.type_name, doc.returns.description])))
    for section in doc.meta:
        if section.args[0] in ("notes", "references"):
            yield format_cell(section.description)
    if example := text.partition("Examples\n--------\n")[2]:
        yield f"```pycon\n{example}\n```"


def render_reference() -> str:
    classes = sorted(name for name in hm.__all__ if name[0].isupper())
    functions = sorted(set(hm.__all__) - {*classes, *JOB_FUNCTIONS})
    blocks = ["# API reference", "Generated from the docstrings by `python docs/make_api.py`. `hm` is `histomode`."]
    for title, names in (("Jobs", JOB_FUNCTIONS), ("Functions", functions), ("Classes", classes)):
        blocks += [f"## {title}", *(block for name in names for block in format_entry(name))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_reference(), encoding="utf-8")
