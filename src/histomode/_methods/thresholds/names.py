"""The names of the thresholding methods. Options and help import this, so it must not import NumPy."""

from typing import Literal, get_args

from histomode._core.errors import InputError
from histomode._core.options import format_option_name, require_choice, require_number

MultilevelMethod = Literal["optimal", "slmhq", "som", "cm"]
TwoClassMethod = Literal[
    "otsu",
    "li",
    "yen",
    "triangle",
    "isodata",
    "mean",
    "minimum",
    "intermodes",
    "huang",
    "max_entropy",
    "renyi",
    "min_error",
    "moments",
    "percentile",
    "shanbhag",
]
Method = Literal[MultilevelMethod, TwoClassMethod]

MULTILEVEL_METHODS: tuple[str, ...] = get_args(MultilevelMethod)
TWO_CLASS_METHODS: tuple[str, ...] = get_args(TwoClassMethod)
METHODS = MULTILEVEL_METHODS + TWO_CLASS_METHODS
MAX_CLASSES = 256
MAX_CHANNELS = 4


def require_method(method: str, classes: int | None) -> None:
    """Raise InputError for an unknown `method`, or for a class count that it does not support."""
    require_choice("method", method, METHODS)
    require_number("classes", classes, min_value=1, max_value=MAX_CLASSES, integer=True)
    if method in TWO_CLASS_METHODS and method != "otsu" and classes not in (None, 2):
        raise InputError(
            f"the method {method} produces two classes, not {classes}; "
            f"set {format_option_name('classes')} to 2, or use one of {', '.join(MULTILEVEL_METHODS)}"
        )
