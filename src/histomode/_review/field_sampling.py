"""Drawing the random fields of a blind count."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from histomode._batch.loading import load_result
from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._edits.axes import choose_edit_axes, transpose_runs
from histomode._measure.tissue_map import TissueMap
from histomode._output.entries import Entry
from histomode._output.run_file import Run
from histomode._output.validation_file import SampledField, get_image_digest
from histomode._results.object_result import ObjectResult
from histomode._results.roi import Roi

_OBJECTS_PER_FIELD = 25  # 20 such fields are 500 clicks, which is half an hour at one click per 3.6 s.
_MIN_FIELD_DIAMETERS = 4  # In a smaller field, most objects would cross the border.
_MAX_FIELD_DIAMETERS = 40  # In a larger field, an object would be under 15 screen pixels wide.
_DEFAULT_DIAMETER_PX = 16  # For a run that found no objects.
_MIN_TISSUE_FRACTION = 0.5
_MAX_BLOCK_COUNT = 1024  # Along each side of the tissue map that is kept in memory for each image.


class _ImageSummary(NamedTuple):
    """What sampling needs of a result. `section_count` is the mean number of objects in one plane."""

    entry: Entry
    tissue: TissueMap
    planes: list[dict[str, int]]
    section_count: float
    diameters_px: Array
    pixel_size_um: float | None
    roi: Roi | None


def sample_fields(directory: Path, run: Run, field_count: int, seed: int) -> list[SampledField]:
    """Draw up to `field_count` disjoint fields of one size, spread evenly over the images of `run`."""
    random = np.random.default_rng(seed)
    entries = sorted((e for e in run.inputs if e.path and not e.error), key=lambda entry: entry.name)
    summaries = (_summarize_image(directory, entries[index]) for index in random.permutation(len(entries)))
    images = list(itertools.islice((image for image in summaries if image.tissue.counts.any()), field_count))
    if not images:
        raise InputError(f"{directory}: has no result with tissue and a source file, so there is nothing to count")
    is_calibrated = all(image.pixel_size_um for image in images)
    scales = np.array([image.pixel_size_um if is_calibrated else 1 for image in images], float)
    diameters = np.concatenate([image.diameters_px * scale for image, scale in zip(images, scales, strict=True)])
    diameter = np.median(diameters) if len(diameters) else _DEFAULT_DIAMETER_PX * scales.mean()
    areas = np.array([image.tissue.counts.sum() for image in images]) * scales**2
    # Fields shrink if the run is too small for the requested number.
    field_area = min(
        _OBJECTS_PER_FIELD * areas.sum() / max(sum(image.section_count for image in images), 1),
        areas @ [len(image.planes) for image in images] / field_count,
    )
    size = np.clip(math.sqrt(field_area), _MIN_FIELD_DIAMETERS * diameter, _MAX_FIELD_DIAMETERS * diameter)
    sequences = [
        _iterate_fields(image, math.ceil(size / scale), random) for image, scale in zip(images, scales, strict=True)
    ]
    round_robin = itertools.chain.from_iterable(itertools.zip_longest(*sequences))
    return list(itertools.islice(filter(None, round_robin), field_count))


def _summarize_image(directory: Path, entry: Entry) -> _ImageSummary:
    result = load_result(directory / entry.name)
    if not isinstance(result, ObjectResult):
        raise InputError(f"{directory}: its results have no objects; --validate needs a count of objects")
    axes, sizes = choose_edit_axes(result.record.axes, ()), result.label_image.sizes
    start, stop = np.split(transpose_runs(result.runs, result.record.axes, axes).boxes, 2)
    extents, shape = dict(zip(axes, stop - start, strict=True)), (sizes[axes[-2]], sizes[axes[-1]])
    tissue = getattr(result.statistics, "tissue", None) if axes == result.record.axes else None
    if tissue is None:
        tissue = TissueMap(np.array([[math.prod(shape)]]), max(shape), shape)
    else:  # The map of a stack or a time series adds up its planes.
        plane_count = max(1, tissue.counts.max(initial=0) / tissue.block_px**2)
        tissue = tissue.coarsen(max(shape) / _MAX_BLOCK_COUNT)
        tissue = replace(tissue, counts=tissue.counts / plane_count)
    # Slices are one object apart, so that no object is counted in two fields.
    depths = extents.get("Z", np.ones(result.count))
    strides = {"T": 1, "Z": math.ceil(np.median(depths)) if result.count else 1}
    indices = (range(min(strides[axis], sizes[axis]) // 2, sizes[axis], strides[axis]) for axis in axes[:-2])
    return _ImageSummary(
        entry,
        tissue,
        [dict(zip(axes[:-2], plane, strict=True)) for plane in itertools.product(*indices)],
        depths.sum() / math.prod(sizes[axis] for axis in axes[:-2]),
        np.sqrt(extents[axes[-2]] * extents[axes[-1]]),
        (result.label_image.spacing_um or [None] * 3)[result.label_image.spatial_axes.index(axes[-1])],
        result.statistics.roi if axes == result.record.axes else None,
    )


def _iterate_fields(image: _ImageSummary, size_px: int, random: np.random.Generator) -> Iterator[SampledField]:
    """Yield, in random order, the cells of a randomly placed grid that are mostly tissue."""
    tissue, edges, weights = image.tissue, [], []
    for length, block_count in zip(tissue.shape, tissue.counts.shape, strict=True):
        size = min(size_px, length)
        edges.append(np.arange(random.integers(length % size + 1), length + 1, size))
        # The fraction of each block of the tissue map that lies in each cell.
        block_edges = np.minimum(np.arange(block_count + 1) * tissue.block_px, length)
        overlaps = np.diff(block_edges.clip(edges[-1][:-1, None], edges[-1][1:, None]))
        weights.append(overlaps / np.diff(block_edges).clip(1) / size)
    fractions = weights[0] @ tissue.counts @ weights[1].T
    cells = np.argwhere(fractions >= min(_MIN_TISSUE_FRACTION, max(fractions.max() / 2, 1e-9)))
    (y, x), entry = edges, image.entry
    for index in random.permutation(len(cells) * len(image.planes)):
        (row, column), position = cells[index % len(cells)], image.planes[index // len(cells)]
        box = [int(edge) for edge in (x[column], y[row], x[column + 1], y[row + 1])]
        region = (image.roi.get_included(position.get("T", 0)) & shapely.box(*box)).wkb_hex if image.roi else None
        yield SampledField(entry.name, get_image_digest(entry), box, position, entry.options.get("series") or 0, region)
