"""Splitting of touching vessels: two lumens with a neck between them are two vessels."""

import math

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.threads import map_threads
from histomode._histology.pixels import choose_coarse_factor
from histomode._jobs.vessels.class_map import BACKGROUND, LUMEN
from histomode._ndimage.components import find_components
from histomode._ndimage.filters import compute_distance_transform
from histomode._ndimage.morphology import dilate, pad_constant
from histomode._ndimage.resample import repeat_pixels
from histomode._ndimage.run_length import Runs
from histomode._ndimage.union_find import find_root

_MIN_LUMEN_UM2 = 50.0  # A smaller hole may be a cleft in a thick wall, so it does not seed a vessel.
# Neck width over the width of the narrower vessel. A strand across one lumen gives a ratio of 1.
_MAX_NECK_RATIO = 0.7
_LARGE_BOX_UM = 96.0  # The necks between larger vessels are wide, so a grid of half the resolution finds them.
_MAX_DEPTH_PX = 24  # In coarse pixels. Vessels with a wider contact are one vessel.


def split_touching_vessels(class_map: Array, components: Runs, pixel_um: float) -> Array:
    """Clear a line of pixels across each neck in `class_map`, and return each component's lumen count."""
    lumens = find_components(class_map == LUMEN, diagonal=False)
    lumens = lumens.take(lumens.areas() >= _MIN_LUMEN_UM2 / pixel_um**2)
    first_runs, width = lumens.bounds[:-1], class_map.shape[1]
    run_starts = components.row * width + components.start
    raster_order = np.argsort(run_starts, kind="stable")
    lumen_starts = lumens.row[first_runs] * width + lumens.start[first_runs]
    host_indices = (
        components.label[raster_order[np.searchsorted(run_starts, lumen_starts, "right", raster_order) - 1]] - 1
    )
    counts = np.bincount(host_indices, minlength=components.count)
    if counts.max(initial=0) < 2:
        return counts
    # Lumens are numbered per component, so 8 bits distinguish neighbours.
    order = np.argsort(host_indices, kind="stable")
    ranks = np.argsort(order) - (np.cumsum(counts) - counts)[host_indices]
    lumen_ids = lumens.rasterize(np.zeros(class_map.shape, np.uint8), ranks % 255 + 1)

    def find_boundary(component: Runs) -> tuple[Array, Array]:
        box = Box(*component.boxes[:, 0].tolist())
        scale = 2 if math.prod(box.shape) * pixel_um**2 > _LARGE_BOX_UM**2 else 1
        factor = scale * choose_coarse_factor(pixel_um)
        # Align the coarse grid with the class map, so that tiles and the whole image give the same necks.
        top, left = (edge - (edge - 1) % factor for edge in box[:2])
        row, start, stop = component.row - top, component.start - left, component.stop - left
        lumen = pad_constant(lumen_ids[top : box.bottom : factor, left : box.right : factor])
        mask = Runs(
            lumen.shape, component.label, row // factor + 1, start // factor + 1, -(-stop // factor) + 1
        ).to_mask()
        basins = _find_basins(mask, lumen, _MAX_DEPTH_PX // scale)
        if basins.max() == 1:
            return np.empty(0, np.intp), np.empty(0, np.intp)
        inside = Runs((box.bottom - top, box.right - left), component.label, row, start, stop).to_mask()
        segments = repeat_pixels(basins, factor, inside.shape) * inside.view(np.uint8)
        y, x = np.divmod(np.flatnonzero((dilate(segments, 1) > segments) & inside), inside.shape[1])
        return y + top, x + left

    for boundary in map_threads(find_boundary, components.take(counts > 1).split(1)):
        class_map[boundary] = BACKGROUND
    return counts


def _find_basins(mask: Array, lumen: Array, max_depth: int) -> Array:
    """Label the vessels in the padded `mask` of one component, given the image of its `lumen` ids."""
    depth = (8 * compute_distance_transform(mask, max_depth)).astype(np.uint16).ravel()
    pixels = np.flatnonzero(depth)
    order = pixels[np.argsort(~depth[pixels], kind="stable")]
    basins = np.zeros(mask.shape, np.uint8)
    _flood_basins(order, depth, lumen.ravel(), mask.shape[1], np.full(depth.size, -1), basins.ravel())
    return basins[1:-1, 1:-1]


@kernel(_nrt=False)
def _flood_basins(order: Array, depth: Array, lumen: Array, width: int, parent: Array, basins: Array) -> None:
    """Flood in order of descending `depth`. A basin's root is its deepest pixel and stores its lumen id."""
    for pixel in order:
        root, max_depth = -1, -1
        for offset in (-1, 1, -width, width, -width - 1, -width + 1, width - 1, width + 1):
            if parent[pixel + offset] >= 0 and depth[pixel + offset] > max_depth:
                root, max_depth = pixel + offset, depth[pixel + offset]
        root = pixel if root < 0 else find_root(parent, root)
        parent[pixel] = root
        lumen[root] = lumen[root] or lumen[pixel]
        for offset in (-1, 1, -width, width, -width - 1, -width + 1, width - 1, width + 1):
            if parent[pixel + offset] < 0 or parent[pixel + offset] == root:
                continue
            other = find_root(parent, pixel + offset)
            is_neck = depth[pixel] < _MAX_NECK_RATIO * min(depth[root], depth[other])
            has_two_lumens = lumen[root] != lumen[other] and min(lumen[root], lumen[other]) > 0
            if other != root and not (is_neck and has_two_lumens):
                if depth[other] > depth[root]:
                    root, other = other, root
                parent[other] = root
                lumen[root] = lumen[root] or lumen[other]
    count = 0
    for pixel in order:
        root = find_root(parent, pixel)
        if basins[root] == 0:
            count = count % 255 + 1
            basins[root] = count
        basins[pixel] = basins[root]
