"""A function's parameters as text fields: their types, their help, and the parsing of their values."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin

from docstring_parser import DocstringStyle, parse

import histomode as hm

_UNITS = {"um": "µm", "um2": "µm²", "um3": "µm³", "mm": "mm", "mm2": "mm²", "ml": "mL", "px": "px"}
_UNITS |= {"gb": "GB", "od": "OD"}
_SPELLINGS = {word.lower(): word for word in ("ImageJ", "ROI", "ROIs", "CSF", "GM", "WM", "MSE", "AIC", "MDL")}
_TYPE_NAMES = {int: "an integer", float: "a number", tuple: "comma-separated values"}
# How a message of the library names an option.
_OPTION_REFERENCE = re.compile(r"--[\w-]+ \((\w+)= in Python\)")


@dataclass(frozen=True)
class Parameter:
    """One parameter. `types` are the members of its annotation that are not literal `choices`."""

    name: str
    default: Any
    types: tuple[Any, ...]
    choices: tuple[Any, ...]
    description: str

    @property
    def accepts_path(self) -> bool:
        return any(member is Path or "PathLike" in str(member) for member in self.types)

    @property
    def accepts_array(self) -> bool:
        return any(member is hm.Image or "ArrayLike" in str(member) for member in self.types)

    @property
    def accepts_channel(self) -> bool:
        """Whether it takes indices or names, which is how every job selects channels."""
        items = [item for member in self.types for item in _list_members((*get_args(member), member)[0])]
        return int in items and str in items

    def parse_text(self, text: str) -> Any:
        """Convert `text` to a choice, or else to the first of `types` that it is valid for."""
        for choice in self.choices:
            if text == str(choice):
                return choice
        if self.accepts_path:
            return Path(text).expanduser()
        try:
            return _parse_value(text, self.types)
        except ValueError:
            names = (_TYPE_NAMES.get(get_origin(member) or member) for member in self.types)
            expected = " or ".join([*filter(None, names), *map(str, self.choices)])
            raise hm.InputError(f"{format_label(self.name)} is {text!r}; it must be {expected}") from None


def list_parameters(function: Callable[..., Any]) -> list[Parameter]:
    """Return the parameters of `function` that have a default."""
    descriptions = {
        name.strip(): " ".join((entry.description or "").replace("`", "").split())
        for entry in parse(inspect.getdoc(function) or "", DocstringStyle.NUMPYDOC).params
        for name in entry.arg_name.split(",")
    }
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            members = _list_members(parameter.annotation)
            types = tuple(member for member in members if get_origin(member) is not Literal)
            choices = tuple(value for member in members if member not in types for value in get_args(member))
            parameters.append(Parameter(name, parameter.default, types, choices, descriptions.get(name, "")))
    return parameters


def format_label(name: str) -> str:
    """Turn an identifier such as ``pixel_size_um`` into a label such as "Pixel size (µm)"."""
    match name.split("_"):
        case [*words, "per", unit] if words and unit in _UNITS:
            words.append(f"(per {_UNITS[unit]})")
        case [*words, unit] if words and unit in _UNITS:
            words.append(_UNITS[unit] if words[-1].isdigit() else f"({_UNITS[unit]})")
        case words:
            pass
    label = " ".join(_SPELLINGS.get(word, word) for word in words)
    return label[:1].upper() + label[1:]


def format_message(message: str) -> str:
    """Name the options in a message of the library by their labels."""
    return _OPTION_REFERENCE.sub(lambda reference: f"“{format_label(reference[1])}”", message)


def _list_members(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType) and str(annotation.__module__).startswith("histomode"):
        return _list_members(annotation.__value__)
    if get_origin(annotation) is Union:
        return [member for argument in get_args(annotation) for member in _list_members(argument)]
    return [] if annotation is NoneType else [annotation]


def _parse_value(text: str, types: tuple[Any, ...]) -> Any:
    sequence_type = next((member for member in types if get_args(member)), None)
    for scalar_type in (int, float, str):
        if scalar_type in types and not (sequence_type and "," in text):
            try:
                return scalar_type(text)
            except ValueError:
                continue
    if sequence_type is None:
        raise ValueError(text)
    item_types = tuple(_list_members(get_args(sequence_type)[0]))
    return tuple(_parse_value(item.strip(), item_types) for item in text.split(","))
