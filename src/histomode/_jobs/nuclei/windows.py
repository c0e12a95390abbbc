"""Detection in overlapping windows, which fit in the cache and run in parallel.

The windows depend only on the image and its calibration, so the result is independent of the thread count.
"""

import math

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.threads import map_threads
from histomode._jobs.nuclei.detection import HALO_DIAMETERS, Z_HALO_DEPTHS, Calibration, detect_in_window
from histomode._jobs.nuclei.normalization import compute_mean_absolute_deviation
from histomode._ndimage.run_length import Runs
from histomode._tiling.plan import Tile, Tiling

_SAMPLE_PX = 1024  # Side of a calibration window: large enough for several of the largest nuclei.
_SAMPLES_PER_BATCH = 2  # Enough nuclei for a median.
# Sides of a core in working pixels. Larger cores exceed the cache; smaller ones are mostly halo.
_PLANE_CORE_PX, _STACK_CORE_PX = 800, 400
_MIN_CORE_DEPTH, _CORE_DEPTHS = (48, 8)  # A core has this many planes, or this many nuclei along Z if that is more.


def select_calibration_batches(images: list[Array], diameter_px: float | None) -> list[list[Array]]:
    """Split `images` into calibration windows, and return them in batches by descending contrast."""
    size = max(_SAMPLE_PX, 4 * (diameter_px or 0))
    windows: list[Array] = []
    for pixels in images:
        bounds = Box(0, 0, *pixels.shape[-2:])
        tiles = Tiling(bounds, _SAMPLE_PX).tiles([round(length / size) for length in bounds.shape])
        windows += [_crop(pixels, tile.core) for tile in tiles]
    if len(windows) > _SAMPLES_PER_BATCH:
        windows.sort(key=lambda window: -compute_mean_absolute_deviation(window[..., ::8, ::8]))
    return [windows[start : start + _SAMPLES_PER_BATCH] for start in range(0, len(windows), _SAMPLES_PER_BATCH)]


def detect_in_windows(pixels: Array, calibration: Calibration, min_confidence: float) -> tuple[Array, Array]:
    """Return the labels of (Z, Y, X[, S]) `pixels`, from 1, and the confidence of each.

    A nucleus belongs to the window whose core contains its centre. A label can end up with no pixels if they
    are all overwritten by a nucleus from another window.
    """
    shape = pixels.shape[:3]
    core_px = (_PLANE_CORE_PX if shape[0] == 1 else _STACK_CORE_PX) * calibration.pixel_sizes[1:].min()
    tiling = plan_tiling(shape, calibration, core_px)
    tiles = tiling.tiles([max(round(length / tiling.tile_size), 1) for length in shape[1:]])
    if len(tiles) == 1:
        detection = detect_in_window(pixels, calibration, min_confidence)
        return detection.labels, detection.confidence

    def detect_tile(tile: Tile) -> tuple[Runs, Array]:
        detection = detect_in_window(pixels[tile.window_slices], calibration, min_confidence)
        starts, stops = np.transpose([(core.start, core.stop) for core in tile.core_in_window])
        is_in_core = ((starts <= detection.centres) & (detection.centres < stops)).all(axis=1)
        runs = Runs.from_labels(detection.labels)
        indices = runs.label[runs.bounds[:-1]] - 1
        runs = runs.take(is_in_core[indices]).translate([window.start for window in tile.window_slices], shape)
        return runs, detection.confidence[indices[is_in_core[indices]]]

    parts, confidences = zip(*map_threads(detect_tile, tiles), strict=True)
    labels = np.zeros(shape, np.int32)
    for runs, stop in zip(parts, np.cumsum([runs.count for runs in parts]), strict=True):
        runs.rasterize(labels, np.arange(stop - runs.count, stop) + 1)
    return labels, np.concatenate(confidences)


def plan_tiling(shape: tuple[int, ...], calibration: Calibration, core_px: float) -> Tiling:
    """Tile a (Z, Y, X) `shape` with cores of about `core_px`, on the grids that the network would use."""
    z_alignment, alignment = calibration.alignment[0], math.lcm(*calibration.alignment[1:])
    halo = HALO_DIAMETERS * max(calibration.diameter_px[-2:])
    tile_size, halo = (alignment * math.ceil(length / alignment) for length in (max(core_px, 4 * halo), halo))
    depths = max(_MIN_CORE_DEPTH, _CORE_DEPTHS * calibration.depth), Z_HALO_DEPTHS * calibration.depth
    tile_depth, z_halo = (z_alignment * math.ceil(depth / z_alignment) for depth in depths)
    bounds = Box(0, 0, *shape[1:])
    return Tiling(bounds, tile_size, halo, alignment, depth=shape[0], tile_depth=tile_depth, z_halo=z_halo)


def _crop(array: Array, box: Box) -> Array:
    return array[..., box.top : box.bottom, box.left : box.right]
