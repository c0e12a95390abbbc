"""The nucleus pipeline for an image that is too large for memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.threads import map_threads
from histomode._histology.deconvolution import DAB
from histomode._histology.ink import H_AND_E_COLOURS
from histomode._histology.slide_reader import SlideReader
from histomode._histology.slide_regions import OVERVIEW_BLOCK_UM, detect_slide_regions
from histomode._io.pyramid import Pyramid
from histomode._jobs.nuclei.brightfield import get_rgb_pixels, guess_modality
from histomode._jobs.nuclei.detection import Calibration
from histomode._jobs.nuclei.options import NucleusOptions, get_pixel_size_um, resolve_length_px
from histomode._jobs.nuclei.pipeline import (
    Nuclei,
    calibrate_nuclei,
    count_samples,
    detect_nuclei,
    select_nuclear_channel,
)
from histomode._jobs.nuclei.windows import plan_tiling
from histomode._measure.object_set import ObjectSet, gather_objects
from histomode._measure.padding import exclude_padding
from histomode._measure.tissue_map import TissueMap, choose_block_px
from histomode._ndimage.resample import reduce_blocks
from histomode._ndimage.run_length import Runs
from histomode._plotting.overlays import render_image
from histomode._results.tiled_input import COMPUTE_PROGRESS_FRACTION
from histomode._tiling.overview import (
    choose_preview_block_px,
    read_overview,
    resolve_channel_index,
    select_middle_plane,
)
from histomode._tiling.plan import Tile, Tiling
from histomode._tiling.tasks import TaskRunner

_TILE_VOXELS = 4_000_000  # Summed over the planes of a core. A task then needs about 150 MB.
_SAMPLE_PX, _SAMPLE_VOXELS, _SAMPLE_COUNT = 1024, 16_000_000, 4
_SAMPLE_DEPTH = 96  # Planes of a calibration window: several nuclei deep at any usual spacing.
_DEFAULT_PIXEL_UM = 0.5  # A 20× scan. It only sets the scale at which tissue and ink are looked for.
_PATCH_UM, _PATCH_COUNT = 256.0, 16  # The calibration windows of a brightfield slide.


@dataclass(frozen=True, eq=False)
class _TileCounter:
    """A picklable task that counts one tile. `slide` reads a brightfield image without its pen marks."""

    pyramid: Pyramid
    spacing_um: tuple[float | None, ...] | None
    options: NucleusOptions
    region: Any
    slide: SlideReader | None = None
    calibration: Calibration | None = None

    def read_window(self, box: Box, planes: slice | None = None) -> Image:
        if self.slide:
            rgb, valid_mask = self.slide.read_window(box)
            return Image(rgb, "YXS", self.spacing_um, mask=valid_mask)
        window = self.pyramid.read(0, box, {"Z": planes} if planes else None)
        return exclude_padding(replace(window, spacing_um=self.spacing_um), is_tile=True)

    def count_tile(self, tile: Tile) -> tuple[ObjectSet, tuple[Box, Array], list[Note]]:
        """Return the nuclei whose bounding-box centre is in the core, its sampled pixels by block, and notes."""
        image, bounds = self.read_window(tile.window, tile.window_z), Box(0, 0, *self.pyramid.levels[0])
        nuclei, sample_mask, notes = detect_nuclei(image, self.calibration, self.options, has_ink=False)
        first_plane, depth = (tile.window_z.start if tile.window_z else 0, self.pyramid.metadata.sizes.get("Z", 0))
        nuclei = nuclei.translate(tile.window, bounds, image.known_spacing_um, first_plane, depth)
        keep_mask = nuclei.has_centre_in(tile.core)
        if tile.core_z and depth:
            z = (nuclei.table["z_start_px"] + nuclei.table["z_stop_px"]) // 2
            keep_mask &= (tile.core_z.start <= z) & (z < tile.core_z.stop)
        if self.options.exclude_border:
            keep_mask &= nuclei.is_inside(bounds.grow(-1))
        core = sample_mask[(slice(None), *tile.core_in_window)[-3:]]
        counts = count_samples(core, tile.core, self.region)
        block_px = choose_block_px(bounds.shape)
        counts = np.pad(counts, [(edge % block_px, 0) for edge in tile.core[:2]])
        blocks = tile.core.downscale(block_px), reduce_blocks(counts, block_px, np.add, np.uint32)
        return nuclei.take(keep_mask).pack(), blocks, notes


def count_in_tiles(
    pyramid: Pyramid, metadata: Image, options: NucleusOptions, regions: Sequence[Any], executor: Executor | None
) -> tuple[list[Nuclei], Callable[[], Array], list[Note]]:
    """Return the nuclei of each time point, a function that renders the overview, and notes.

    `regions` has the Shapely region to sample in each time point, or None for all of it.
    """
    runner, block_px = TaskRunner(executor, 0, COMPUTE_PROGRESS_FRACTION), choose_preview_block_px(pyramid)
    overview = read_overview(select_middle_plane(pyramid), block_px, runner.with_progress_range(0, 0.05))
    modality = guess_modality(overview) if options.modality == "auto" else options.modality
    notes: list[Note] = []
    if modality != "brightfield":
        channel, notes = select_nuclear_channel(overview, options)
        options = replace(options, channel=resolve_channel_index(overview, channel))
        overview = overview.select_channel(options.channel)
    if modality != "auto" or metadata.sizes.get("Z", 1) > 1:
        options = replace(options, modality="brightfield" if modality == "brightfield" else "fluorescence")
    frames: list[Nuclei] = []
    for index, region in enumerate(regions):
        counter = _TileCounter(pyramid.select_planes(T=index), metadata.spacing_um, options, region)
        frame_runner = runner.with_progress_range(*(0.05 + 0.95 * (index + end) / len(regions) for end in (0, 1)))
        frames.append(_find_frame_nuclei(counter, metadata, frame_runner))
        options = replace(options, modality=frames[0].modality)
    return frames, partial(render_image, overview), notes


def _find_frame_nuclei(counter: _TileCounter, metadata: Image, runner: TaskRunner) -> Nuclei:
    pyramid, options, candidates = counter.pyramid, counter.options, None
    shape = (metadata.sizes.get("Z", 1), *pyramid.levels[0])
    if options.modality == "brightfield" and "S" in metadata.axes and shape[0] == 1:
        pixel_size_um = get_pixel_size_um(metadata) or _DEFAULT_PIXEL_UM
        block_px = max(choose_block_px(shape), 1 << max(0, round(math.log2(OVERVIEW_BLOCK_UM / pixel_size_um))))
        overview = read_overview(pyramid, block_px, runner.with_progress_range(0, 0.1))
        regions = detect_slide_regions(*get_rgb_pixels(overview), block_px * pixel_size_um, [DAB, *H_AND_E_COLOURS])
        slide = SlideReader(pyramid, 0, Runs.from_labels(regions.ink), block_px)
        counter, candidates = replace(counter, slide=slide), (regions.candidate_mask, block_px)
        boxes = slide.sample_patches(regions.candidate_mask, _PATCH_UM, pixel_size_um, _PATCH_COUNT)
        samples = map_threads(counter.read_window, boxes)
    else:
        windows = _select_high_contrast_windows(pyramid, shape[0], options, runner.with_progress_range(0, 0.1))
        samples = map_threads(lambda window: counter.read_window(*window), windows)
    calibration = calibrate_nuclei(samples, options)
    del samples

    tiles = _plan_tiles(shape, calibration, resolve_length_px(options, "ring_width", metadata) or 0, candidates)
    if counter.region is not None:
        is_near = shapely.intersects(counter.region, [shapely.box(*t.window[1::-1], *t.window[:1:-1]) for t in tiles])
        tiles = list(itertools.compress(tiles, is_near)) or tiles[:1]
    results = runner.with_progress_range(0.1, 1).map(
        replace(counter, calibration=calibration).count_tile,
        tiles,
        receive=lambda result: (result[0].copy_to_mappings(), *result[1:]),
    )

    map_px = choose_block_px(shape[1:])
    counts = np.zeros(Box(0, 0, *shape[1:]).downscale(map_px).shape, np.uint32)
    for _, (box, tile_counts), _ in results:
        counts[box.slices] += tile_counts
    notes = tuple(dict.fromkeys(note for result in results for note in result[2]))
    object_sets = [results.pop(0)[0] for _ in range(len(results))]
    objects = gather_objects(object_sets, np.ones(sum(map(len, object_sets)), bool), np.int32)
    sample_map = TissueMap(counts, map_px, (shape[1], shape[2]))
    return Nuclei(objects, calibration, sample_map.area_px, sample_map, notes)


def _plan_tiles(
    shape: tuple[int, ...], calibration: Calibration | None, ring_px: float, candidates: tuple[Array, int] | None
) -> list[Tile]:
    """Cover the (Z, Y, X) `shape`, or only the `candidates`: a mask of blocks, and their size."""
    if calibration is None:  # Nothing is detected, and the tiles only measure the sampled area.
        size = math.isqrt(_TILE_VOXELS // min(shape[0], _SAMPLE_DEPTH))
        return Tiling(Box(0, 0, *shape[1:]), size, depth=shape[0], tile_depth=_SAMPLE_DEPTH).tiles()
    depth = min(shape[0], plan_tiling(shape, calibration, 0).tile_depth)
    tiling = plan_tiling(shape, calibration, math.sqrt(_TILE_VOXELS / depth))
    tiling = replace(tiling, halo=tiling.halo + 2 * math.ceil(ring_px))
    if not candidates:
        return tiling.tiles()
    # A blank slide still has one tile, which gives its empty table the right columns.
    corner = tiling.add_halo(Box(0, 0, 1, 1))
    return tiling.cover_mask(*candidates) or [Tile(corner, corner)]


def _select_high_contrast_windows(
    pyramid: Pyramid, depth: int, options: NucleusOptions, runner: TaskRunner
) -> list[tuple[Box, slice]]:
    """Return the box and the planes of the calibration windows with the highest contrast in overviews."""
    block_px, bounds = choose_preview_block_px(pyramid), Box(0, 0, *pyramid.levels[0])
    sample_depth = min(depth, _SAMPLE_DEPTH)
    size = min(_SAMPLE_PX, math.isqrt(_SAMPLE_VOXELS // sample_depth))
    size = max(size, math.ceil(4 * (options.diameter_px or 0)), 4 * block_px)
    # Windows at the far edges are shifted inward to keep their full size.
    boxes = [
        Box(tile.core.bottom - size, tile.core.right - size, *tile.core[2:]).clip(bounds)
        for tile in Tiling(bounds, size, 0).tiles()
    ]
    starts = [min(start, depth - sample_depth) for start in range(0, depth, sample_depth)]
    scores = np.zeros((len(starts), len(boxes)))
    planes = [
        (index, start + offset)
        for index, start in enumerate(starts)
        for offset in sorted({sample_depth * quarter // 4 for quarter in (1, 2, 3)})
    ]
    for done_count, (index, z) in enumerate(planes):
        plane_runner = runner.with_progress_range(done_count / len(planes), (done_count + 1) / len(planes))
        overview = read_overview(pyramid.select_planes(Z=z), block_px, plane_runner)
        channel = 0 if options.modality == "brightfield" else options.channel
        means = np.nan_to_num(overview.select_channel(channel).data.astype(float), posinf=0, neginf=0)
        # Use local gradients, because uneven illumination and section edges also have global contrast.
        gradients = np.abs(np.diff(means, axis=-1, append=means[..., -1:])) ** 0.5
        scores[index] += [gradients[box.downscale(block_px).slices].mean() for box in boxes]
    slabs, indices = np.divmod(np.argsort(-scores, axis=None, kind="stable")[:_SAMPLE_COUNT], len(boxes))
    return [
        (boxes[i], slice(starts[slab], starts[slab] + sample_depth)) for slab, i in zip(slabs, indices, strict=True)
    ]
