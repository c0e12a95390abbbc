"""Segmentation of an image too large for memory: one pass builds the histogram, and labels are lazy."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.threads import map_threads
from histomode._io.pyramid import Pyramid
from histomode._jobs.segment import pipeline
from histomode._jobs.segment.model import Model
from histomode._jobs.segment.options import SegmentOptions
from histomode._methods.thresholds.histogram import Histogram
from histomode._methods.thresholds.texture import Patch
from histomode._ndimage.lazy_labels import CHUNK_PX, SLAB_PLANES, LazyArray
from histomode._tiling.overview import (
    choose_preview_block_px,
    read_overview,
    resolve_channel_index,
    select_middle_plane,
)
from histomode._tiling.plan import Tile, Tiling
from histomode._tiling.tasks import TaskRunner
lazy from histomode._jobs.segment.channel_model import ChannelModel
lazy from histomode._methods.mean_shift.filter_input import FilterInput

type AnyModel = Model | ChannelModel

_MAX_TASK_COUNT = 64  # A task sums its own tiles, so that few histograms are transferred and kept.
_SAMPLE_TILE_COUNT = 8
_MEAN_SHIFT_HALO_RADII = 4  # Few mean-shift paths end farther than this from their start.
_RELAXATION_HALO_PX = 16  # A label change seldom propagates farther.


@dataclass(frozen=True, eq=False)
class _SubvolumeReader:
    """Reads the tiles of a plane or stack that has its own model. `channel` is None for luma or several."""

    pyramid: Pyramid
    channel: int | None
    mask: Array | None
    classifier: pipeline.Classifier

    def make_tiling(self, radius_px: float = 0) -> Tiling:
        """Return the tiling whose halo covers `radius_px` along the finest axis."""
        sizes = self.pyramid.metadata.sizes
        spacing = np.array(self.classifier.spacing or [1.0] * 3)
        halos = np.ceil(radius_px * spacing.min() / spacing).astype(int).tolist()
        bounds, depth = Box(0, 0, sizes["Y"], sizes["X"]), sizes.get("Z")
        return Tiling(bounds, CHUNK_PX, max(halos[-2:]), depth=depth, tile_depth=SLAB_PLANES, z_halo=halos[0])

    def read_window(self, tile: Tile) -> Patch:
        image = self.pyramid.read(0, tile.window, {"Z": tile.window_z} if tile.window_z else {})
        if self.classifier.options.channels:
            image = pipeline.select_channels(image, self.classifier.options)
        else:
            image = pipeline.convert_to_luma(image) if self.channel is None else image.select_channel(self.channel)
        return image.data, pipeline.intersect_masks(image, self.mask, tile.window_slices)

    def process_core(self, core: Sequence[slice], model: AnyModel | None) -> tuple[Array, Any]:
        """Return the smoothed pixels of `core`, with their labels or, without `model`, their mask."""
        options = self.classifier.options
        radius_px = _MEAN_SHIFT_HALO_RADII * (options.mean_shift_radius or 0)
        radius_px += _RELAXATION_HALO_PX if model and options.refine == "relax" else 0
        tile = self.make_tiling(radius_px).make_tile(core)
        pixels, mask = self.read_window(tile)
        pixels = self.classifier.smooth(pixels, mask)
        labels = self.classifier.label(model, pixels, mask) if model else mask
        index: Any = ..., *tile.core_in_window
        return pixels[index], None if labels is None else labels[index]

    def count_tiles(self, model: AnyModel | None, tiles: Sequence[Tile]) -> list[Histogram]:
        """Return the histogram of `tiles` or, with `model`, that of each class in them."""
        totals: list[Histogram] = []
        for tile in tiles:
            pixels, labels = self.process_core(tile.core_slices, model)
            classifier = self.classifier
            histograms = (
                classifier.count_classes(model, pixels, labels) if model else [classifier.count(pixels, labels)]
            )
            totals = [a + b for a, b in zip(totals, histograms, strict=True)] if totals else histograms
        return totals


class ClassLabels(LazyArray):
    """Labels that are computed from the image file when they are indexed."""

    def __init__(self, shape: tuple[int, ...], fits: dict[tuple[int, ...], tuple[_SubvolumeReader, AnyModel]]):
        max_label = max(model.classes for _, model in fits.values())
        super().__init__(shape, np.min_scalar_type(max_label))
        self._fits = fits

    def fill(self, window: Array, spans: list[range]) -> None:
        first_position, (first_reader, _) = next(iter(self._fits.items()))
        outer_spans, inner_spans = spans[: len(first_position)], spans[len(first_position) :]
        overlaps = map(_intersect_cores, inner_spans, first_reader.make_tiling().split_axes(), strict=True)

        def fill_tile(task: tuple[tuple[int, ...], tuple[tuple[slice, slice, slice], ...]]) -> None:
            position, overlap = task
            reader, model = self._fits[position]
            core, source, target = zip(*overlap, strict=True)
            outer_index = map(range.index, outer_spans, position, strict=True)
            window[*outer_index, *target] = reader.process_core(core, model)[1][source]

        tasks = itertools.product(itertools.product(*outer_spans), itertools.product(*overlaps))
        map_threads(fill_tile, tasks)


def segment_in_tiles(
    pyramid: Pyramid, metadata: Image, mask: Array | None, options: SegmentOptions, runner: TaskRunner
) -> tuple[pipeline.Segmentation, Array]:
    """Segment an image whose label axes are in the order T, Z, Y, X. `metadata` has its spacing.

    Returns the segmentation, whose channel is an overview of the middle plane, and that overview's labels.
    """
    block_px = choose_preview_block_px(pyramid)
    overview = read_overview(select_middle_plane(pyramid), block_px, runner.with_progress_range(0, 0.2))
    preview = pipeline.select_channels(overview, options)
    try:
        channel = resolve_channel_index(overview, options.channel)
    except InputError:
        channel = None
    independent_axes = pipeline.list_independent_axes(metadata, options)
    classifier = pipeline.Classifier(options, pipeline.get_subvolume_spacing(metadata, independent_axes))
    positions = pipeline.list_positions(metadata, independent_axes)
    fits, subvolumes, progress = {}, [], np.linspace(0.2, 1, len(positions) + 1).tolist()
    for number, position in enumerate(positions):
        index = tuple(position.values())
        planes = pyramid.select_planes(**dict(zip(independent_axes, index, strict=True)))
        reader = _SubvolumeReader(planes, channel, None if mask is None else mask[index], classifier)
        reader, model, histograms = _fit(reader, runner.with_progress_range(*progress[number : number + 2]))
        fits[index] = reader, model
        subvolumes.append(pipeline.Subvolume(position, model, histograms))

    middle = {"T": 0, "Z": metadata.sizes.get("Z", 0) // 2}
    if mask is not None:
        plane = mask[tuple(middle[axis] for axis in metadata.label_axes[:-2])]
        preview = replace(preview, mask=plane[::block_px, ::block_px])
    _, model = fits[tuple(middle[axis] for axis in independent_axes)]
    labels: Any = ClassLabels(tuple(metadata.sizes[axis] for axis in metadata.label_axes), fits)
    notes = preview.notes + pipeline.collect_notes(subvolumes)
    segmentation = pipeline.Segmentation(labels, preview, subvolumes, notes)
    return segmentation, model.label(preview.data, preview.mask)


def _fit(reader: _SubvolumeReader, runner: TaskRunner) -> tuple[_SubvolumeReader, AnyModel, list[Histogram]]:
    """Return `reader` calibrated, the model, and the histogram of each class."""
    tiles, options = reader.make_tiling().tiles(), reader.classifier.options
    sample_count = min(len(tiles), _SAMPLE_TILE_COUNT)
    samples = [tiles[int((n + 0.5) * len(tiles) / sample_count)] for n in range(sample_count)]
    classifier = reader.classifier.calibrate(map(reader.read_window, samples))
    if options.mean_shift_radius and options.range_radius is None:
        classifier = replace(
            classifier, range_radii=_estimate_range_radii(classifier, map(reader.read_window, samples))
        )
    reader = replace(reader, classifier=classifier)
    tasks = list(itertools.batched(tiles, math.ceil(len(tiles) / _MAX_TASK_COUNT), strict=False))

    def count_all(model: AnyModel | None, start: float, stop: float) -> list[Histogram]:
        task = functools.partial(reader.count_tiles, model)
        counts = runner.with_progress_range(start, stop).map(task, tasks)
        return [functools.reduce(operator.add, by_task) for by_task in zip(*counts, strict=True)]

    needs_second_pass = options.refine == "relax" or options.channels
    (histogram,) = count_all(None, 0, 0.2 if needs_second_pass else 1)
    model = classifier.fit(histogram, map(reader.read_window, samples))
    return reader, model, classifier.split_histogram(model, histogram) or count_all(model, 0.2, 1)


def _estimate_range_radii(classifier: pipeline.Classifier, patches: Iterator[Patch]) -> list[float]:
    """Estimate each channel's range radius for all tiles, since the default depends on the pixels."""
    samples = [
        [(plane.ravel() if mask is None else plane[mask])[::7].copy() for plane in classifier.split_channels(pixels)]
        for pixels, mask in patches
    ]
    inputs = (FilterInput.from_array(np.concatenate(values)[None], None) for values in zip(*samples, strict=True))
    return [one.resolve_range_radius(None) or 1.0 for one in inputs]


def _intersect_cores(span: range, cores: Sequence[slice]) -> Iterator[tuple[slice, slice, slice]]:
    """Yield each core that intersects `span`, with the intersection's index in the core and in `span`."""
    for core in cores:
        first, stop = bisect.bisect_left(span, core.start), bisect.bisect_left(span, core.stop)
        if first < stop:
            in_core = slice(span[first] - core.start, span[stop - 1] - core.start + 1, span.step)
            yield core, in_core, slice(first, stop)
