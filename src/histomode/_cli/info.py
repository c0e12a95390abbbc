"""``histomode info``."""

from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from histomode._cli.terminal import print_error, print_result
from histomode._core.errors import InputError
lazy from histomode._io.describe import describe_file
lazy from histomode._io.discover import find_inputs
lazy from histomode._output.result_directory import is_result_directory

_DIRECTIONS = {"L": "left", "R": "right", "P": "posterior", "A": "anterior", "I": "inferior", "S": "superior"}


def print_info(inputs: list[Path], /, *, json: Annotated[bool, Parameter(negative=())] = False) -> int:
    """Show the axes, channels and pixel size of images, without loading their pixels.

    Parameters
    ----------
    inputs
        Image files, or directories of them.
    json
        Print one line of JSON for each image.
    """
    paths = find_inputs(inputs, skip_directory=is_result_directory)
    if not paths:
        raise InputError(f"no image was found in {', '.join(map(str, inputs))}; pass images or their directory")
    has_failed = False
    for path in paths:
        try:
            images = describe_file(path)
        except InputError as error:
            print_error(str(error))
            has_failed = True
            continue
        for image in images:
            if json:
                print_result(dumps({"path": str(path), **image}))
                continue
            print_result(f"{path}  --series {image['series']}" if len(images) > 1 else str(path))
            for title, text in _format_rows(image):
                print_result(f"  {title + ':':<13}{text}")
    return int(has_failed)


def _format_rows(image: dict[str, Any]) -> Iterator[tuple[str, str]]:
    axes = image["axes"]
    if image["name"]:
        yield "Name", image["name"]
    yield "Format", image["format"]
    yield "Axes", f"{axes}, {' × '.join(map(str, image['shape']))}{' (RGB)' if 'S' in axes else ''}"
    yield "Values", f"{image['dtype']}, {_format_size(image['size_gb'])} in memory"
    yield "Pixel size", _format_pixel_size(image)
    if image["channels"]:
        yield "Channels", ", ".join(f"{i} {name}".strip() for i, name in enumerate(image["channels"]))
    if image["orientation"]:
        yield ("Orientation", ", ".join(f"{a} to {_DIRECTIONS[code]}" for a, code in image["orientation"].items()))
    if image["levels"]:
        yield "Levels", ", ".join(f"{height} × {width}" for height, width in image["levels"])
    for note in image["notes"]:
        yield "Note", note


def _format_size(size_gb: float) -> str:
    unit, per_gb = ("GB", 1) if size_gb >= 1 else ("MB", 1e3) if size_gb >= 1e-3 else ("kB", 1e6)
    return f"{size_gb * per_gb:,.1f} {unit}"


def _format_pixel_size(image: dict[str, Any]) -> str:
    if image["spacing_um"] is None:
        return "unknown; pass it as --pixel-size-um"
    unit, um_per_unit = ("mm", 1000) if image["format"] in ("NIfTI", "DICOM") else ("µm", 1)
    spacings = zip((axis for axis in image["axes"] if axis in "ZYX"), image["spacing_um"], strict=True)
    texts = [f"{axis} {size / um_per_unit:.6g} {unit}" if size else f"{axis} unknown" for axis, size in spacings]
    return f"{', '.join(texts)} (from {image['spacing_source']})"
