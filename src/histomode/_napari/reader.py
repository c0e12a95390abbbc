"""The reader of images and result directories, and the sample data."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from napari.utils.notifications import show_info, show_warning

import histomode as hm
from histomode._napari.inputs import SourceFile
from histomode._napari.layers import (
    LayerData,
    choose_colourmaps,
    make_image_layers,
    make_labels_layer,
    make_result_layers,
    make_transform,
)
from histomode._napari.views import Layout

_MAX_IN_MEMORY_BYTES = 250_000_000  # A larger image is read as it is displayed, if its format allows.


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """Decline only a stack of files. For any other path, an InputError says why it cannot be read."""
    return read_layers if isinstance(path, str) else None


def read_layers(path: str) -> list[LayerData]:
    """Read a result directory, or the first image of a file."""
    location = Path(path)
    if (location / "result.json").is_file() or (location / "run.json").is_file():
        return read_result_layers(location)
    series_count = len(hm.list_series(location))
    if series_count > 1:
        show_info(
            f"{location.name} contains {series_count} images, of which the first is shown. "
            "For the others, choose Plugins > histomode > Open series."
        )
    return read_image_layers(location, 0 if series_count > 1 else None)


def read_image_layers(path: Path, series: int | None) -> list[LayerData]:
    """Return one layer per channel of the image `series` in the file `path`."""
    levels = _open_levels(path, series)
    file = SourceFile.from_image(levels[0], path, series)
    return make_image_layers(levels, path.name if series is None else f"{path.name} #{series}", file=file)


def read_result_layers(directory: Path) -> list[LayerData]:
    """Return the layers of a saved result with its edits applied, above those of its input."""
    saved = hm.load_result(directory)
    result = getattr(saved, "corrected", saved)
    image, paths, layers = hm.describe_result(result).image, hm.find_source_files(saved), []
    layout = Layout.from_image(image)
    for path in paths:
        levels = _open_levels(path, result.options.series)
        file = SourceFile.from_image(levels[0], path, result.options.series)
        layout = Layout.from_image(levels[0])
        # The result's spacing includes options such as pixel_size_um.
        layers += make_image_layers(levels, path.name, layout, make_transform(image, layout), file)
    if len(paths) > 1:
        for (_, arguments, _), colourmap in zip(layers, choose_colourmaps([p.name for p in paths]), strict=False):
            arguments |= {"colormap": colourmap, "blending": "additive"}
    if not paths:
        show_warning(
            f"The input of {directory.name} is missing, has changed or was an array; only the result is shown."
        )
    for note in result.notes:
        show_info(note)
    name = paths[0].name if paths else directory.name
    return layers + make_result_layers(result, name, layout, make_transform(image, layout))


def make_demo_layers() -> list[LayerData]:
    """Return the demo's field and a hidden layer of its true vessels."""
    image, labels = hm.make_demo_field()
    layout = Layout.from_image(image)
    arguments = make_transform(image, layout) | {"name": "true vessels", "visible": False}
    true_layer = make_labels_layer(replace(image, data=labels, axes=image.label_axes), layout, arguments)
    return [*make_image_layers([image], "synthetic field"), true_layer]


def _open_levels(path: Path, series: int | None) -> list[hm.Image]:
    levels = hm.open_multiscale(path, series=series)
    data = levels[0].data
    if isinstance(data, np.ndarray) or data.size * data.dtype.itemsize > _MAX_IN_MEMORY_BYTES:
        return levels
    return [hm.read_image(path, series=series)]
