"""Exposing a job's options as the keyword parameters of its public function.

Each function's parameters are the fields of a dataclass that extends the job's options. Type checkers
see them through `ParamSpec`, and `inspect.signature` and `help` through the attributes set here.
"""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from histomode._core.arrays import raise_mmap_threshold
from histomode._core.options import FILE_OPTIONS, InputOptions
from histomode._results.sources import Source
lazy from histomode._results.roi import require_known_exclusions


@dataclass(frozen=True)
class ImageArgument:
    """The first parameter of every job. List it as the last base class, so that its field comes first."""

    image: Source


def expand_arguments[**Parameters, Arguments: InputOptions, Returned](
    arguments_type: Callable[Parameters, Arguments],
) -> Callable[[Callable[[Arguments], Returned]], Callable[Parameters, Returned]]:
    """Turn ``function(arguments)`` into a function with the parameters of the dataclass `arguments_type`.

    Options that the function's ``Parameters`` section omits are added to it from their field docstrings.
    """
    options_type: Any = arguments_type

    def decorate(function: Callable[[Arguments], Returned]) -> Callable[Parameters, Returned]:
        @functools.wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
            options_type.require_known_names(kwargs)
            raise_mmap_threshold()
            return function(arguments_type(*args, **kwargs))

        annotations = {field.name: field.type for field in fields(options_type)}
        call.__annotations__ = annotations | {"return": function.__annotations__["return"]}
        signature = inspect.signature(arguments_type)
        call.__signature__ = signature.replace(return_annotation=call.__annotations__["return"])  # type: ignore[attr-defined]
        call.__doc__ = _document_options(function.__doc__ or "", options_type)
        del call.__wrapped__
        return call

    return decorate


def extract_options[Options: InputOptions](arguments: InputOptions, options_type: type[Options]) -> Options:
    """Return the options among `arguments`, without the arrays and executors that cannot be stored."""
    values = {field.name: getattr(arguments, field.name) for field in fields(options_type)}
    if values.get("roi") and values["roi_exclude"]:
        require_known_exclusions(values["roi_exclude"], [values["roi"]])
    return options_type(**{k: v for k, v in values.items() if k not in FILE_OPTIONS or isinstance(v, str)})


def _document_options(docstring: str, options_type: type[InputOptions]) -> str:
    descriptions = {
        name: entry
        for base in reversed(options_type.__mro__[:-1])
        for name, entry in _read_field_docstrings(base.__module__).get(base.__name__, {}).items()
    }
    entries = "".join(entry for name, entry in descriptions.items() if f"\n{name} : " not in docstring)
    return docstring.replace("\nReturns\n", f"{entries}\nReturns\n", 1)


@functools.cache
def _read_field_docstrings(module_name: str) -> dict[str, dict[str, str]]:
    """Return the NumPy-style entry of each documented field, by class name and field name."""
    module = ast.parse(Path(str(sys.modules[module_name].__file__)).read_bytes())
    entries: dict[str, dict[str, str]] = {}
    for definition in (node for node in module.body if isinstance(node, ast.ClassDef)):
        for pair in zip(definition.body, definition.body[1:], strict=False):
            match pair:
                case ast.AnnAssign(ast.Name(name), annotation), ast.Expr(ast.Constant(str(text))):
                    description = textwrap.indent(inspect.cleandoc(text), "    ")
                    entry = f"{name} : {ast.unparse(annotation)}\n{description}\n"
                    entries.setdefault(definition.name, {})[name] = entry
    return entries
