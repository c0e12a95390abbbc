"""The columns of the object table that need pixels: intensities, rings and the marker."""

from collections.abc import Mapping

import numpy as np

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.options import format_option_name
from histomode._jobs.nuclei.intensities import measure_backgrounds, measure_distributions, measure_rings
from histomode._jobs.nuclei.options import NucleusOptions, resolve_length_px
from histomode._measure.objects import measure_runs
from histomode._ndimage.run_length import Runs

_CHROMOGENS = ("DAB", "red")


def measure_nuclei(
    image: Image,
    labels: Array,
    runs: Runs,
    valid_mask: Array,
    stains: Mapping[str, Array] | None,
    options: NucleusOptions,
) -> dict[str, Array]:
    """Return the columns of the objects `runs`, with every ``is_positive`` false.

    Parameters
    ----------
    image : Image
        One time point. `labels`, `valid_mask` and `stains` have the shape of its labels.
    labels : ndarray
        All nuclei, including any that are not in `runs`.
    stains : mapping or None
        The unmixed stains of a brightfield image, which are measured in place of its channels.
    """
    channels = stains or {name or "intensity": values for name, values in image.channels().items()}
    columns = measure_runs(runs, image.known_spacing_um, channels) | measure_distributions(runs, channels)
    order = [image.label_axes.index(axis) for axis in "ZYX" if axis in image.label_axes]
    if width_px := resolve_length_px(options, "ring_width", image):
        columns |= measure_rings(labels, runs, channels, valid_mask, width_px, order)
    if options.marker is None:
        return columns
    name = _find_chromogen(stains, options.marker) if stains else _find_marker_channel(image, options.marker)
    is_background, boxes = valid_mask & (labels == 0), runs.boxes[[*order, *np.add(order, len(order))]]
    background, deviation = measure_backgrounds(channels[name].transpose(order), is_background.transpose(order), boxes)
    return columns | {
        "marker_intensity": columns[f"mean_{name}"] - background,
        "marker_background": background,
        "marker_background_sd": deviation,
        "is_positive": np.zeros(runs.count, bool),
    }


def _find_chromogen(stains: Mapping[str, Array], marker: int | str) -> str:
    for name in _CHROMOGENS:
        if name in stains and name.casefold() == str(marker).casefold():
            return name
    content = f"stained with {' and '.join(stains)}" if len(stains) > 1 else "grey, so its stains cannot be unmixed"
    raise InputError(
        f"{format_option_name('marker')} is {marker!r}, but this brightfield image is {content}; "
        "the marker of a brightfield image is its chromogen, DAB or red"
    )


def _find_marker_channel(image: Image, marker: int | str) -> str:
    names = [name or "intensity" for name in image.channels()]
    by_name = [name for name in names if isinstance(marker, str) and name.casefold() == marker.casefold()]
    by_index = [name for index, name in enumerate(names) if str(index) == str(marker)]
    if not by_name + by_index:
        listed = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
        raise InputError(
            f"{format_option_name('marker')} is {marker!r}, but this fluorescence image has the channels {listed}"
        )
    return (by_name + by_index)[0]
