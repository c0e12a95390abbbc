"""Intensities of nuclei beyond `measure_runs`: median, spread, local background and the cytoplasmic ring."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel
from histomode._core.arrays import Array
from histomode._ndimage.run_length import Runs

_BACKGROUND_SAMPLES_PER_AXIS = 20  # The median of 400 samples is known to a sixteenth of the noise.
_MIN_BACKGROUND_SAMPLE_COUNT = 20  # With fewer pixels between the nuclei, the darkest of all pixels stand in.
_QUARTILE_TO_SD, _DECILE_TO_SD = 1.4826, 0.7803
_MIN_INTEGER_SD = 0.5  # In grey levels: the noise that rounding can hide.


def measure_distributions(runs: Runs, channels: Mapping[str, Array]) -> dict[str, Array]:
    """Return the columns ``median_NAME`` and ``sd_NAME`` of each of `channels`."""
    columns: dict[str, Array] = {}
    for name, (_, median, deviation) in _describe_objects(runs, channels).items():
        columns |= {f"median_{name}": median, f"sd_{name}": deviation}
    return columns


def measure_rings(
    labels: Array, runs: Runs, channels: Mapping[str, Array], valid_mask: Array, width_px: float, order: Sequence[int]
) -> dict[str, Array]:
    """Return ``ring_mean_NAME`` and ``ring_median_NAME``, which are NaN for a nucleus with no ring.

    A ring has the valid background pixels within `width_px` of its nucleus, in the same plane, that are no
    nearer to another nucleus. `runs` are the objects to measure, and `labels` has their neighbours too.
    `order` transposes the arrays to ([Z,] Y, X).
    """
    planes = np.ascontiguousarray(labels.transpose(order), np.int32)
    rings = np.zeros_like(planes)
    for index in np.ndindex(planes.shape[:-2]):
        _draw_rings(planes[index], float(width_px), np.full(planes.shape[-2:], np.inf, np.float32), rings[index])
    ring_labels = rings.transpose(np.argsort(order)) * valid_mask
    ring_runs, columns = Runs.from_labels(ring_labels), dict[str, Array]()
    for name, statistics in _describe_objects(ring_runs, channels).items():
        by_label = np.full((3, labels.max() + 1), np.nan)
        by_label[:, ring_runs.label[ring_runs.bounds[:-1]]] = statistics
        mean, median, _ = by_label[:, runs.label[runs.bounds[:-1]]]
        columns |= {f"ring_mean_{name}": mean, f"ring_median_{name}": median}
    return columns


def measure_backgrounds(values: Array, is_background: Array, boxes: Array) -> Array:
    """Return two rows: the level and the standard deviation of the background around each of `boxes`.

    Parameters
    ----------
    values, is_background : ndarray
        ([Z,] Y, X): a channel, and the mask of its valid pixels outside all nuclei.
    boxes : ndarray
        `Runs.boxes`. Each is grown by its own size in its middle plane, and sampled on a lattice.
    """
    starts, stops = np.split(boxes, 2)
    centres, radii = (starts + stops - 1) / 2, 1.5 * (stops - starts)[-2:].max(axis=0, initial=1)
    steps = np.linspace(-1, 1, _BACKGROUND_SAMPLES_PER_AXIS)
    y, x = (
        np.rint(centre[:, None] + radii[:, None] * steps).astype(np.intp).clip(0, length - 1)
        for centre, length in zip(centres[-2:], values.shape[-2:], strict=True)
    )
    index = (*centres[:-2, :, None, None].astype(np.intp), y[:, :, None], x[:, None, :])
    samples = values[index].reshape(len(radii), len(steps) ** 2).astype(np.float64)
    is_used = is_background[index].reshape(samples.shape) & np.isfinite(samples)
    is_enclosed = is_used.sum(axis=1) < _MIN_BACKGROUND_SAMPLE_COUNT
    darkest = np.argsort(samples[is_enclosed], axis=1)[:, :_MIN_BACKGROUND_SAMPLE_COUNT]
    is_used[np.flatnonzero(is_enclosed)[:, None], darkest] = True
    ordered, counts = np.sort(np.where(is_used, samples, np.inf), axis=1), is_used.sum(axis=1)
    # The lower quartile gives the spread, because light from positive neighbours inflates the upper one.
    quartile, median, decile = (ordered[np.arange(len(counts)), (counts * q).astype(int)] for q in (0.25, 0.5, 0.9))
    # A background that is clipped at zero, or has few grey levels, has no lower tail.
    upper_deviation = np.maximum(_DECILE_TO_SD * (decile - median), _MIN_INTEGER_SD * (values.dtype.kind != "f"))
    return np.array([median, np.where(quartile < median, _QUARTILE_TO_SD * (median - quartile), upper_deviation)])


def _describe_objects(runs: Runs, channels: Mapping[str, Array]) -> dict[str, Array]:
    """Return, for each channel, the rows of the objects' means, medians and standard deviations."""
    pixels, bounds = runs.list_pixel_indices(), np.append(0, np.cumsum(runs.areas()))
    statistics = {name: np.empty((3, runs.count)) for name in channels}
    for name, values in channels.items():
        _describe_segments(values.take(pixels).astype(np.float64), bounds, statistics[name])
    return statistics


@kernel
def _describe_segments(values: Array, bounds: Array, statistics: Array) -> None:
    for index in range(len(bounds) - 1):
        start, stop = bounds[index], bounds[index + 1]
        total = squares = 0.0
        for i in range(start, stop):
            difference = values[i] - values[start]
            total, squares = total + difference, squares + difference * difference
        shift = total / (stop - start)
        statistics[0, index] = values[start] + shift
        statistics[2, index] = math.sqrt(abs(squares / (stop - start) - shift * shift))
        middle = (start + stop - 1) // 2
        lower = upper = _select_rank(values, start, stop, middle)
        if (stop - start) % 2 == 0:
            upper = values[middle + 1]
            for i in range(middle + 2, stop):
                upper = min(upper, values[i])
        statistics[1, index] = math.nan if math.isnan(total) else (lower + upper) / 2


@inline_kernel
def _select_rank(values: Array, start: int, stop: int, rank: int) -> float:
    """Partition ``values[start:stop]`` around index `rank` by quickselect, with no branch on the values."""
    while True:
        pivot, less_stop = values[(start + stop) // 2], start
        for i in range(np.uint64(start), np.uint64(stop)):
            value = values[i]
            values[i], values[np.uint64(less_stop)] = values[np.uint64(less_stop)], value
            less_stop += value < pivot
        if rank < less_stop:
            stop = less_stop
            continue
        start = less_stop
        for i in range(np.uint64(less_stop), np.uint64(stop)):
            value = values[i]
            values[i], values[np.uint64(start)] = values[np.uint64(start)], value
            start += not value > pivot
        if rank < start:
            return float(pivot)


@kernel
def _draw_rings(labels: Array, width_px: float, squared_distances: Array, rings: Array) -> None:
    """Give each background pixel the label of the nearest outline pixel within `width_px`."""
    (height, width), radius = labels.shape, int(width_px)
    for y in range(height):
        for x in range(width):
            if not labels[y, x] or (
                labels[max(y - 1, 0), x]
                and labels[min(y + 1, height - 1), x]
                and labels[y, max(x - 1, 0)]
                and labels[y, min(x + 1, width - 1)]
            ):
                continue
            for row in range(max(y - radius, 0), min(y + radius + 1, height)):
                for column in range(max(x - radius, 0), min(x + radius + 1, width)):
                    squared = (row - y) ** 2 + (column - x) ** 2
                    if not labels[row, column] and squared <= width_px**2 and squared < squared_distances[row, column]:
                        squared_distances[row, column], rings[row, column] = squared, labels[y, x]
