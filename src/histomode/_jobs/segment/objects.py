"""Extraction and measurement of the connected components of one class."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.options import format_option_name
from histomode._core.tables import make_table
from histomode._core.threads import map_threads
from histomode._io.pyramid import Pyramid
from histomode._jobs.segment.options import SegmentOptions
from histomode._jobs.segment.pipeline import Segmentation, Subvolume
from histomode._jobs.segment.splitting import MAX_SPLIT_BOX_PIXELS, get_box_sizes, split_touching
from histomode._measure.object_set import ObjectSet, join_time_points
from histomode._measure.objects import measure_runs
from histomode._measure.tissue_map import TissueMap, choose_block_px
from histomode._ndimage.components import connect_runs, find_components
from histomode._ndimage.lazy_labels import CHUNK_PX, SLAB_PLANES
from histomode._ndimage.resample import reduce_blocks
from histomode._ndimage.run_length import Runs, concatenate_runs
from histomode._tiling.plan import Tiling

type Strip = tuple[slice, ...]  # The ([Z,] Y) index of whole rows.


class ObjectDetection(NamedTuple):
    """The objects, and the labelled pixels of all planes counted in Y-X blocks."""

    objects: ObjectSet
    tissue: TissueMap
    notes: list[Note]


def detect_objects(
    image: Image, pyramid: Pyramid | None, segmentation: Segmentation, options: SegmentOptions
) -> ObjectDetection:
    """Measure the objects of each frame. With `pyramid`, `image` has no pixels and the labels are lazy."""
    spacing = image.known_spacing_um
    if len(image.spatial_axes) < 2:
        raise InputError(f"{format_option_name('objects')} requires 2 or 3 spatial axes, not {image.spatial_axes!r}")
    if options.min_diameter_um and not spacing:
        raise InputError(f"{format_option_name('min_diameter_um')} requires the spacing along {image.spatial_axes}")

    def detect_in_frame(index: int, frame: Image) -> tuple[ObjectSet, TissueMap]:
        subvolumes = [one for one in segmentation.subvolumes if one.position.get("frame", 0) == index]
        runs, tissue = _encode_class(segmentation.labels, image, index, subvolumes, options)
        runs = _select_by_size(runs, spacing, options)
        if options.split_touching and runs.count:
            runs = _select_by_size(split_touching(runs, spacing), spacing, options)
        if options.exclude_border and runs.count:
            starts, stops = np.split(runs.boxes, 2)
            on_border = (starts == 0) | (stops == np.c_[list(runs.shape)])
            runs = runs.take(~on_border[[axis != "Z" for axis in image.spatial_axes]].any(axis=0))
        if not pyramid:
            return ObjectSet(runs, make_table(measure_runs(runs, spacing, _name_channels(frame)))), tissue
        planes = pyramid.select_planes(**({"T": index} if "T" in image.axes else {}))
        return ObjectSet(runs, make_table(measure_runs(runs, spacing) | _measure_in_strips(runs, planes))), tissue

    results = map_threads(lambda item: detect_in_frame(*item), enumerate(image.frames()))
    frames, tissues = zip(*results, strict=True)
    objects = join_time_points(frames, image.label_axes.index("T")) if "T" in image.axes else frames[0]
    notes = []
    if not any(_get_object_label(one, options) for one in segmentation.subvolumes):
        notes.append(
            Note("no_object_class", f"There is no class {options.object_class or 2}, so there are no objects.")
        )
    if options.split_touching and any(len(f) and get_box_sizes(f.runs).max() > MAX_SPLIT_BOX_PIXELS for f in frames):
        text = f"Objects whose bounding box exceeds {MAX_SPLIT_BOX_PIXELS:,} pixels were not split."
        notes.append(Note("too_large_to_split", text))
    return ObjectDetection(objects, replace(tissues[0], counts=sum(one.counts for one in tissues)), notes)


def _get_object_label(subvolume: Subvolume, options: SegmentOptions) -> int:
    """Return the class that forms objects, or 0. An only class is background unless it is requested."""
    label = options.object_class or max(subvolume.model.classes, 2)
    return label if label <= subvolume.model.classes else 0


def _list_strips(shape: tuple[int, ...]) -> Iterator[Strip]:
    depth = shape[0] if len(shape) == 3 else None
    *planes, rows, _ = Tiling(Box(0, 0, *shape[-2:]), CHUNK_PX, depth=depth, tile_depth=SLAB_PLANES).split_axes()
    return itertools.product(*planes, rows)


def _encode_class(
    labels: Array, image: Image, frame: int, subvolumes: Sequence[Subvolume], options: SegmentOptions
) -> tuple[Runs, TissueMap]:
    """Return the 8- or 26-connected components of the object class in `frame`, and its labelled pixels."""
    axes = image.spatial_axes
    shape = tuple(image.sizes[axis] for axis in axes)
    targets = np.array([_get_object_label(one, options) or -1 for one in subvolumes], np.int16)
    targets = np.broadcast_to(targets.reshape([-1 if axis == "Z" else 1 for axis in axes]), shape)
    block_px = min(choose_block_px(shape[-2:]), CHUNK_PX)
    counts = np.zeros([-(-length // block_px) for length in shape[-2:]], np.uint32)
    all_rows, pieces = np.arange(math.prod(shape[:-1])).reshape(shape[:-1]), []
    for strip in _list_strips(shape):
        index: dict[str, Any] = dict(zip(axes, strip, strict=False), T=frame)
        window = labels[tuple(index.get(axis, slice(None)) for axis in image.label_axes)]
        runs = find_components(window == targets[strip], diagonal=True)
        pieces.append(replace(runs, shape=shape, row=all_rows[strip].ravel()[runs.row]))
        labelled = (window > 0).reshape(-1, *window.shape[-2:]).sum(axis=0, dtype=np.uint8)
        blocks = reduce_blocks(labelled, block_px, np.add, np.uint32)
        counts[strip[-1].start // block_px :][: len(blocks)] += blocks
    runs = pieces[0] if len(pieces) == 1 else _join_strips(concatenate_runs(pieces))
    return runs, TissueMap(counts, block_px, (shape[-2], shape[-1]))


def _join_strips(runs: Runs) -> Runs:
    order = np.lexsort([runs.start, runs.row])
    row, start, stop = runs.row[order], runs.start[order], runs.stop[order]
    label = connect_runs(row, start, stop, diagonal=True, height=runs.shape[-2]).astype(np.int64) + 1
    order = np.argsort(label, kind="stable")
    return Runs(runs.shape, label[order], row[order], start[order], stop[order])


def _select_by_size(runs: Runs, spacing: Sequence[float] | None, options: SegmentOptions) -> Runs:
    min_size = float(options.min_size_px)
    if options.min_diameter_um and spacing:
        ball = math.pi / (2 * len(spacing)) * options.min_diameter_um ** len(spacing)  # A disc or a sphere.
        min_size = max(min_size, ball / math.prod(spacing))
    return runs.take(runs.areas() >= min_size)


def _name_channels(image: Image) -> dict[str, Array]:
    return {name or "intensity": values for name, values in image.channels().items()}


def _measure_in_strips(runs: Runs, pyramid: Pyramid) -> dict[str, Array]:
    """Return the intensity columns of `measure_runs`, reading one strip at a time."""
    names = list(_name_channels(pyramid.metadata))
    totals, maxima = np.zeros((len(names), runs.count)), np.full((len(names), runs.count), -np.inf)
    positions = np.array(np.unravel_index(runs.row, runs.shape[:-1]))
    for strip in _list_strips(runs.shape):
        starts, stops = np.array([(one.start, one.stop) for one in strip]).T[..., None]
        if not (selection := ((positions >= starts) & (positions < stops)).all(axis=0)).any():
            continue
        shape = (*(stops - starts).ravel().tolist(), runs.shape[-1])
        row = np.ravel_multi_index(tuple(positions[:, selection] - starts), shape[:-1])
        local = Runs(shape, runs.label[selection], row, runs.start[selection], runs.stop[selection])
        pixels, offsets = local.list_pixel_indices(), np.cumsum(local.areas()) - local.areas()
        window = pyramid.read(
            0, Box(strip[-1].start, 0, strip[-1].stop, shape[-1]), dict(zip("Z", strip[:-1], strict=False))
        )
        objects = local.label[local.bounds[:-1]] - 1
        for total, maximum, plane in zip(totals, maxima, window.channels().values(), strict=True):
            values = plane.ravel()[pixels]
            total[objects] += np.add.reduceat(values, offsets, dtype=np.float64)
            maximum[objects] = np.maximum(maximum[objects], np.maximum.reduceat(values, offsets))
    columns = {"mean": totals / runs.areas(), "max": maxima, "total": totals}
    return {f"{prefix}_{name}": rows[c] for c, name in enumerate(names) for prefix, rows in columns.items()}
