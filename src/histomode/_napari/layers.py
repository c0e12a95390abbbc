"""Conversion of images and results to napari's layer data."""

import itertools
import math
import re
from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
from napari.utils import CyclicLabelColormap

import histomode as hm
from histomode._napari.inputs import SOURCE_KEY, LayerSource, SourceFile, get_channel_names
from histomode._napari.views import Layout, build_levels

type LayerData = tuple[Any, dict[str, Any], str]

RESULT_KEY = "histomode_result"

_CHANNEL_COLOURMAPS = ("green", "magenta", "cyan", "yellow", "red", "blue")
_NAMED_COLOURMAPS = {
    "blue": r"dapi|hoechst|^blue$",
    "green": r"gfp|fitc|488|^green$",
    "red": r"^red$",
    "gray": r"bright|phase|trans|^(bf|dic)$",
}
_POSITIVE_COLOUR, _NEGATIVE_COLOUR = (255, 127, 14), (31, 163, 255)  # Distinct with any colour vision.
_MAX_COLOUR_COUNT = 2**16 - 2  # The limit of napari's colour maps.


def make_transform(image: hm.Image, layout: Layout) -> dict[str, Any]:
    """Return the layer arguments for the spacing of `image`. An axis of unknown spacing is in pixels."""
    spacing_um = dict(zip(image.spatial_axes, image.spacing_um or (), strict=False))
    axes = layout.axes.removesuffix("S")
    return {
        "axis_labels": tuple(axes),
        "scale": [spacing_um.get(axis) or 1.0 for axis in axes],
        "units": tuple("µm" if spacing_um.get(axis) else "pixel" for axis in axes),
    }


def make_image_layers(
    levels: list[hm.Image],
    name: str,
    layout: Layout | None = None,
    transform: dict[str, Any] | None = None,
    file: SourceFile | None = None,
) -> list[LayerData]:
    """Return one image layer per channel, or a single one if `layout` has a C axis.

    Parameters
    ----------
    levels : list of Image
        The resolution levels, from full resolution down.
    layout, transform : optional
        Those of a layer to align with. By default they follow from the image's axes and spacing.
    file : SourceFile, optional
        Where the image was read from.
    """
    image, image_id = levels[0], uuid4()
    layout = layout or Layout.from_image(image)
    layout = layout if "S" in image.axes else replace(layout, axes=layout.axes.removesuffix("S"))
    transform = transform or make_transform(image, layout)
    channel_names = [] if "C" in layout.axes else get_channel_names(image)
    colourmaps = choose_colourmaps(channel_names) or ["gray_r" if image.inverted else "gray"]
    layers: list[LayerData] = []
    for channel, colourmap in enumerate(colourmaps):
        channel_layout = replace(layout, channel=channel if channel_names else None)
        data = build_levels([channel_layout.apply(level) for level in levels], layout.axes)
        arguments = transform | {
            "name": f"{channel_names[channel]} ({name})" if channel_names else name,
            "rgb": "S" in image.axes,
            "multiscale": len(data) > 1,
            "colormap": colourmap,
            "blending": "additive" if channel else "translucent",
            "metadata": {SOURCE_KEY: LayerSource(name, image_id, image, channel_layout, data[0], file)},
        }
        layers.append((data if len(data) > 1 else data[0], arguments, "image"))
    return layers


def make_result_layers(result: hm.Result, name: str, layout: Layout, transform: dict[str, Any]) -> list[LayerData]:
    """Return the layers of `result`, aligned with the layer `name` that has this `layout` and `transform`."""
    description = hm.describe_result(result)
    if isinstance(result, hm.SmoothResult):
        return make_image_layers([description.image], f"smoothed ({name})", layout, transform)
    arguments = transform | {"name": f"{description.job_name} ({name})", "metadata": {RESULT_KEY: result}}
    colours: Any = description.class_colours
    if (objects := getattr(result, "objects", None)) is None:
        features = make_features({"label": np.arange(1, len(colours) + 1), "class": description.class_names})
    else:
        features = make_features(objects)
        is_positive = features.get("is_positive", pd.Series()).to_numpy(float)[1:, None] > 0
        colours = np.where(is_positive, _POSITIVE_COLOUR, _NEGATIVE_COLOUR)
    arguments |= {"features": features, "colormap": make_colourmap(colours)}
    layers = [make_labels_layer(description.image, layout, arguments)]
    if isinstance(result, hm.VesselResult) and result.hot_spots and layout.axes.removesuffix("S") == "YX":
        layers.append(_make_hot_spot_layer(result, transform | {"name": f"hot spots ({name})"}))
    return layers


def make_labels_layer(label_image: hm.Image, layout: Layout, arguments: dict[str, Any]) -> LayerData:
    """Return a labels layer with these layer `arguments`. Labels in memory are copied, for painting."""
    data = build_levels([layout.apply(label_image)], layout.axes.removesuffix("S"))
    if len(data) == 1 and isinstance(data[0], np.ndarray):
        data = [data[0].copy()]
    arguments = arguments | {"opacity": 0.5, "multiscale": len(data) > 1}
    return data if len(data) > 1 else data[0], arguments, "labels"


def make_features(table: Any) -> Any:
    """Return `table` with row n for label n, since napari's table selects the label of a row's index."""
    features = pd.DataFrame(table).set_index("label")
    return features.reindex(range(np.max(features.index.to_numpy(), initial=0) + 1)).reset_index()


def make_colourmap(colours: Any) -> CyclicLabelColormap | None:
    """Return the map of the labels from 1 to these 8-bit RGB colours, or None for random colours."""
    if not 0 < len(colours) <= _MAX_COLOUR_COUNT:
        return None
    rgba = np.ones((len(colours) + 1, 4))
    rgba[0], rgba[1:, :3] = 0, np.divide(colours, 255)
    return CyclicLabelColormap(colors=rgba)


def _make_hot_spot_layer(result: hm.VesselResult, arguments: dict[str, Any]) -> LayerData:
    """Use points, since napari's first shapes layer blocks the UI while Numba compiles its triangulation."""
    spots = result.hot_spots
    style = {
        "size": [2 * spot.radius_px for spot in spots],
        "canvas_size_limits": (0, math.inf),
        "face_color": "transparent",
        "border_color": "red",
        "border_width": 0.01,
        "features": {"rank": range(1, len(spots) + 1), "count": [spot.count for spot in spots]},
        "text": {"string": "{count}", "color": "red", "size": 14},
    }
    return np.array([(spot.y_px, spot.x_px) for spot in spots]), arguments | style, "points"


def choose_colourmaps(channel_names: list[str]) -> list[str]:
    """Give common dyes their usual colour, and the other channels one that is still unused."""
    named = [
        next((colour for colour, pattern in _NAMED_COLOURMAPS.items() if re.search(pattern, name.lower())), "")
        for name in channel_names
    ]
    unused = itertools.cycle([colour for colour in _CHANNEL_COLOURMAPS if colour not in named])
    return [colour or next(unused) for colour in named]
