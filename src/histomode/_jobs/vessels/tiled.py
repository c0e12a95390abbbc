"""Tiled vessel detection in a whole slide or a large field."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._core.threads import map_threads
from histomode._histology.slide_reader import SlideReader, choose_level
from histomode._histology.slide_regions import OVERVIEW_BLOCK_UM, detect_slide_regions
from histomode._io.pyramid import Pyramid
from histomode._jobs.vessels.calibration import VesselCalibration, calibrate_stain, choose_binning
from histomode._jobs.vessels.fluorescence import BACKGROUND_SIGMA_PX, calibrate_fluorescence
from histomode._jobs.vessels.gaps import MAX_GAP_UM
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.pipeline import SlideOverview, VesselDetection, get_pixel_size
from histomode._jobs.vessels.quality import make_quality_notes
from histomode._jobs.vessels.tile_detection import BrightfieldDetector, FluorescenceDetector, TileDetector, read_plane
from histomode._jobs.vessels.validation import find_marker_channel, is_fluorescence, require_colour, require_pixel_size
from histomode._measure.object_set import ObjectSet
from histomode._measure.tissue_map import TissueMap, choose_block_px, count_in_blocks
from histomode._ndimage.morphology import dilate
from histomode._ndimage.run_length import Runs
from histomode._results.tiled_input import COMPUTE_PROGRESS_FRACTION
from histomode._tiling.overview import choose_preview_block_px, read_overview
from histomode._tiling.plan import MAX_FIELD_PIXEL_COUNT, Tile, Tiling
from histomode._tiling.seams import stitch_tiles
from histomode._tiling.tasks import TaskRunner
lazy from histomode._measure.rasterize import rasterize_region

_TILE_PX = 2560  # Working pixels. The halo then adds 40% to the work, and a task needs about 200 MB.
_FIELD_TILE_PX = 2048  # Working pixels. A large field has at least four tiles.
_MAX_WINDOW_PIXELS = 20_000_000  # Working pixels: four times the area of the widest lumen, in about 350 MB.
_HALO_UM = 128.0  # Most vessels on a seam are complete in one tile, and local means have converged.
_VESSELS_PER_BATCH = 500
_PATCH_UM = 256.0
_PATCH_COUNT = 40  # Twice as many changed the threshold of a kidney biopsy by less than 1%.


def find_slide_vessels(pyramid: Pyramid, options: VesselOptions, region: Any, runner: TaskRunner) -> VesselDetection:
    """Detect the vessels of a 2-D pyramid, skipping tiles far from the Shapely `region`, if any."""
    metadata = pyramid.metadata.with_pixel_size(options.pixel_size_um)
    size_um, block_px = get_pixel_size(metadata), choose_preview_block_px(pyramid)
    if size_um:
        block_px = max(choose_block_px(pyramid.levels[0]), 1 << max(0, round(math.log2(OVERVIEW_BLOCK_UM / size_um))))
    # Without a coarse level, reading the overview takes about a tenth of the time.
    overview_progress = 0.02 if pyramid.find_level(block_px) > 0 else 0.15
    image = read_overview(pyramid, block_px, runner.with_progress_range(0, overview_progress))
    prepare = _prepare_fluorescence if is_fluorescence(image, options) else _prepare_brightfield
    detector, overview, candidate_mask = prepare(pyramid, image, block_px, options)

    tiling = detector.tiling
    if region is not None:
        candidate_mask = candidate_mask & _mask_region_with_halo(region, candidate_mask, block_px, tiling)
    corner = tiling.align_box(Box(0, 0, 1, 1))
    # A blank slide still has one tile, which gives its empty table the right columns.
    tiles = tiling.cover_mask(candidate_mask, block_px) or [Tile(corner, corner)]
    # Schedule the tiles with the most tissue first, to balance the workers.
    tiles.sort(key=lambda tile: -np.count_nonzero(candidate_mask[tile.window.downscale(block_px).slices]))
    vessels, tissue = _detect_in_tiles(detector, tiles, runner.with_progress_range(overview_progress, 1))

    # Tiles outside `region` were not read, so an empty tissue map does not imply a blank slide.
    is_sampled = region is None or tissue.area_px
    notes = make_quality_notes(detector.calibration, vessels.table, tissue.area_px) if is_sampled else ()
    notes += _note_oversized_vessels(vessels, detector)
    if ink_mm2 := np.count_nonzero(overview.ink) * (block_px * (size_um or 0) / 1000) ** 2:
        text = f"Pen marks cover {ink_mm2:.2g} mm² and were excluded; the overlay outlines them in orange."
        notes += (Note("pen_marks", text),)
    return VesselDetection(vessels, tissue, size_um, detector.calibration, notes, overview=overview)


def find_large_field_vessels(image: Image, options: VesselOptions) -> VesselDetection:
    """Detect the vessels of a brightfield plane in memory, in equal tiles that run in parallel."""
    rgb, size_um = require_colour(image), require_pixel_size(image.known_spacing_um)
    no_ink = Runs.from_labels(np.zeros((1, 1), bool))
    reader = SlideReader(Pyramid.from_image(image), 0, no_ink, max(rgb.shape))
    tile_px = _FIELD_TILE_PX * choose_binning(size_um)
    counts = [-(-length // tile_px) for length in rgb.shape[:2]]
    cores = [tile.core for tile in Tiling(reader.bounds, tile_px).tiles(counts)]
    calibration = calibrate_stain(map_threads(reader.read_window, cores), size_um, options)
    tiling = _plan_tiles(reader.bounds, calibration)
    detector = BrightfieldDetector(reader.pyramid, (size_um, size_um), tiling, reader, calibration)
    vessels, tissue = _detect_in_tiles(detector, tiling.tiles(counts), TaskRunner(None, 0, COMPUTE_PROGRESS_FRACTION))
    notes = make_quality_notes(calibration, vessels.table, tissue.area_px) + _note_oversized_vessels(vessels, detector)
    return VesselDetection(vessels, tissue, size_um, calibration, notes)


def _detect_in_tiles(detector: TileDetector, tiles: list[Tile], runner: TaskRunner) -> tuple[ObjectSet, TissueMap]:
    results = runner.with_progress_range(0, 0.8).map(detector.detect_tile, tiles)
    detections, tissue_boxes, tissue_counts = map(list, zip(*results, strict=True))
    del results  # Stitching releases the detections as it merges them.
    vessels = stitch_tiles(
        detections,
        detector.tiling,
        detector.detect_vessels,
        detector.merge_fragments,
        _get_max_window_pixels(detector),
        runner.with_progress_range(0.8, 1),
    )
    return vessels, _merge_tissue(tissue_boxes, tissue_counts, vessels, detector)


def _get_max_window_pixels(detector: TileDetector) -> int:
    # A fluorescence window is read at full resolution, and a brightfield one at the working resolution.
    return _MAX_WINDOW_PIXELS * (detector.calibration.binning if isinstance(detector, BrightfieldDetector) else 1) ** 2


def _note_oversized_vessels(vessels: ObjectSet, detector: TileDetector) -> tuple[Note, ...]:
    window_pixels = np.prod(vessels.boxes[2:] - vessels.boxes[:2] + 2 * detector.tiling.halo, axis=0)
    text = "Some stain is connected over millimetres. It counts as one vessel, of approximate area."
    return (Note("oversized_vessel", text),) if (window_pixels > _get_max_window_pixels(detector)).any() else ()


type _Preparation = tuple[BrightfieldDetector | FluorescenceDetector, SlideOverview, Array]
"""A calibrated detector, the overview, and the mask of the overview blocks that may contain vessels."""


def _prepare_brightfield(pyramid: Pyramid, overview: Image, block_px: int, options: VesselOptions) -> _Preparation:
    rgb = require_colour(overview)
    size_um = require_pixel_size(pyramid.metadata.with_pixel_size(options.pixel_size_um).known_spacing_um)
    regions = detect_slide_regions(rgb, overview.mask, block_px * size_um, [options.assumed_stain_vector])
    reader = SlideReader(pyramid, choose_level(pyramid, size_um), Runs.from_labels(regions.ink), block_px)
    calibration = _calibrate_slide(reader, regions.candidate_mask, size_um, options)
    tiling = _plan_tiles(reader.bounds, calibration)
    detector = BrightfieldDetector(pyramid, (size_um, size_um), tiling, reader, calibration)
    return detector, SlideOverview(overview, regions.ink, block_px, reader.level), regions.candidate_mask


def _prepare_fluorescence(pyramid: Pyramid, overview: Image, block_px: int, options: VesselOptions) -> _Preparation:
    """Calibrate on up to 9 patches, spread over the half of the slide that has the most contrast."""
    channel, bounds = find_marker_channel(overview, options.channel), Box(0, 0, *pyramid.levels[0])
    blocks = np.nan_to_num(overview.select_channel(channel).data)
    patches = [tile.core for tile in Tiling(bounds, _TILE_PX // 2).tiles()]
    patches.sort(key=lambda patch: -blocks[patch.downscale(block_px).slices].std())
    planes = map_threads(
        partial(read_plane, pyramid, channel), patches[: len(patches) // 2 + 1 : len(patches) // 16 + 1]
    )
    calibration = calibrate_fluorescence(planes, channel)
    margin, alignment = BACKGROUND_SIGMA_PX * calibration.binning, calibration.alignment_px
    tiling = Tiling(bounds, alignment * math.ceil(_TILE_PX / alignment), 6 * margin, alignment, 3 * margin)
    spacing_um = pyramid.metadata.with_pixel_size(options.pixel_size_um).known_spacing_um
    detector = FluorescenceDetector(pyramid, spacing_um, tiling, calibration)
    return (detector, SlideOverview(overview, np.zeros(blocks.shape, bool), block_px, 0), np.ones(blocks.shape, bool))


def _calibrate_slide(
    reader: SlideReader, candidate_mask: Array, size_um: float, options: VesselOptions
) -> VesselCalibration:
    """Calibrate on the whole level if it fits in memory, and otherwise on patches of `candidate_mask`."""
    is_small = math.prod(reader.pyramid.levels[reader.level]) <= MAX_FIELD_PIXEL_COUNT
    boxes = [reader.bounds] if is_small else reader.sample_patches(candidate_mask, _PATCH_UM, size_um, _PATCH_COUNT)
    level_calibration = calibrate_stain(map_threads(reader.read_window, boxes), size_um * reader.downsample, options)
    return replace(level_calibration, pixel_size_um=size_um, binning=level_calibration.binning * reader.downsample)


def _plan_tiles(bounds: Box, calibration: VesselCalibration) -> Tiling:
    alignment, size_um = calibration.alignment_px, calibration.pixel_size_um
    tile_size, halo = (
        alignment * math.ceil(px / alignment) for px in (_TILE_PX * calibration.binning, _HALO_UM / size_um)
    )
    return Tiling(bounds, tile_size, halo, alignment, border_margin=math.ceil(MAX_GAP_UM / size_um))


def _mask_region_with_halo(region: Any, blocks: Array, block_px: int, tiling: Tiling) -> Array:
    """Return the mask, shaped like `blocks`, of the blocks within one halo of `region`."""
    region_mask = rasterize_region(
        region.simplify(block_px / 2).buffer(2 * block_px), Box(0, 0, *blocks.shape), block_px
    )
    return dilate(region_mask, -(-tiling.halo // block_px))


def _merge_tissue(
    boxes: Sequence[Box], counts: Sequence[Array], vessels: ObjectSet, detector: TileDetector
) -> TissueMap:
    """Sum the tissue counts of the tiles, and add the lumens that are too large for any tile to fill."""
    shape, block_px = detector.pyramid.levels[0], detector.tissue_block_px
    total = np.zeros(Box(0, 0, *shape).downscale(block_px).shape, np.min_scalar_type(block_px**2))
    for box, tile_counts in zip(boxes, counts, strict=True):
        total[box.slices] += tile_counts
    lengths = (vessels.boxes[2:] - vessels.boxes[:2]).max(axis=0)
    large = np.flatnonzero(lengths > detector.tiling.halo - detector.tiling.border_margin)
    for first in range(0, len(large), _VESSELS_PER_BATCH):
        box, covered = count_in_blocks(vessels.take(large[first : first + _VESSELS_PER_BATCH]).runs, block_px)
        np.maximum(total[box.slices], covered, out=total[box.slices])
    return TissueMap(total, block_px, shape)
