"""Lumen filling, and the distinction between a lumen and tissue enclosed by several vessels."""

from dataclasses import dataclass, replace

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel, to_int64
from histomode._compiler.simd import find_lowest_set_bit, pack_flag_bits
from histomode._core.arrays import Array
from histomode._histology.pixels import choose_coarse_factor
from histomode._jobs.vessels.class_map import BACKGROUND, BORDER, LUMEN, SMALL_HOLE, WALL
from histomode._jobs.vessels.gaps import MAX_GAP_UM
from histomode._ndimage.components import find_components
from histomode._ndimage.moments import fit_ellipses
from histomode._ndimage.morphology import dilate, erode, pad_constant
from histomode._ndimage.resample import reduce_blocks, repeat_pixels
from histomode._ndimage.run_length import Runs

MAX_LUMEN_UM = 1000.0  # A wider ring of stain is the edge of the section or of a lobule.

_MIN_LUMEN_UM2 = 8.0  # The minimum cross-section that passes an erythrocyte.
_LUMEN_WALL_UM = 4.0  # Stain within this distance of a filled lumen is its wall, and closes no other lumen.
# Per closing pass: the maximum gap in µm, and the maximum open fraction of the perimeter. Short gaps come
# first, or a wide closing would merge a capillary's lumen with a neighbour.
_CLOSING_PASSES = ((7.0, 0.43), (MAX_GAP_UM, 0.2))
# Fraction of the perimeter. The image border may clip half of a circular vessel.
_MAX_CLIPPED_FRACTION = 0.39
# Minimum of 4 * area / (opening_length * wall_length) for a candidate lumen. The ratio is 1 between parallel
# walls and below 1 between two rings; the 15% margin keeps noise from merging parallel vessels.
_MIN_AREA_TO_OPENING_RATIO = 1.15
_MAX_COMMON_WALL_FRACTION = 0.5  # Of the perimeter. A hole with other lumens behind more of it is interstitial.
_MAX_PERIMETER_RATIO = 1.8  # Wall length over the convex perimeter. Stroma is ragged, and encloses other vessels.
_MIN_TISSUE_UM2 = 200.0  # A smaller hole may be filled by one or two leucocytes.
# A hole with nuclei is tissue if less than this fraction of it is empty space. Blood cells leave plasma
# between them, and the cells of a trabecula or a gland do not.
_MIN_CLEAR_FRACTION = 0.2
_MIN_NUCLEAR_RATIO = 0.4  # Nuclear area of such a hole, relative to the tissue's. Clotted plasma has none.


@dataclass(frozen=True, eq=False)
class HoleContent:
    """Masks of empty space and of nuclei, and the `nuclear_fraction` of the tissue as a whole."""

    clear: Array
    nuclear: Array
    nuclear_fraction: float
    factor: int = 1
    """The size of a pixel of the class map, in pixels of the masks."""

    def is_tissue(self, holes: Runs, pixel_um: float) -> Array:
        """Return whether each of the `holes` of a class map is packed with cells."""
        # The first row of each block stands for the block.
        row, start, stop = ((column - 1) * self.factor for column in holes.columns[1:])
        samples = Runs(self.clear.shape, holes.label, row, start, np.minimum(stop, self.clear.shape[1]))
        sample_counts = samples.areas()
        return (
            (holes.areas() * pixel_um**2 > _MIN_TISSUE_UM2)
            & (samples.count_true(self.nuclear) > _MIN_NUCLEAR_RATIO * self.nuclear_fraction * sample_counts)
            & (samples.count_true(self.clear) < _MIN_CLEAR_FRACTION * sample_counts)
        )


@dataclass(frozen=True)
class _Perimeters:
    """The lengths of the parts of each hole's perimeter, in pixels."""

    open: Array
    clipped: Array
    wall: Array
    common_wall: Array
    """The part of `wall` that has another lumen behind it."""
    convex: Array
    """The perimeter of the ellipse with the hole's moments, which ignores islands and concavities."""

    @property
    def length(self) -> Array:
        """The total perimeter, limited to the convex perimeter."""
        return np.minimum(self.open + self.clipped + self.wall, self.convex)

    def is_interstitial(self) -> Array:
        """Return whether each hole is tissue enclosed by vessels rather than a lumen."""
        return (self.common_wall > _MAX_COMMON_WALL_FRACTION * self.length) | (
            self.wall > _MAX_PERIMETER_RATIO * self.convex
        )


def fill_lumens(class_map: Array, content: HoleContent, pixel_um: float) -> None:
    """Mark in `class_map` the holes whose walls and `content` are those of a lumen."""
    _fill_closed_lumens(class_map, content, pixel_um)
    _fill_open_lumens(class_map, content, pixel_um)
    _fill_small_holes(class_map, pixel_um)


def _fill_closed_lumens(class_map: Array, content: HoleContent, pixel_um: float) -> None:
    """Fill the holes in unbroken walls, except tissue and the spaces between touching vessels."""
    holes = _fill_holes(class_map, _find_enclosed(class_map <= BORDER, pixel_um), pixel_um)
    perimeters = _measure_perimeters(class_map, holes, pixel_um)
    is_tissue = content.is_tissue(holes, pixel_um)
    holes.take(is_tissue | perimeters.is_interstitial()).rasterize(class_map, BACKGROUND)


def _fill_open_lumens(class_map: Array, content: HoleContent, pixel_um: float) -> None:
    """Fill the lumens of broken walls, which joins their fragments, and those that the border clips."""
    factor = choose_coarse_factor(pixel_um)
    coarse, coarse_um = (
        pad_constant(reduce_blocks(class_map[1:-1, 1:-1], factor, np.maximum), BORDER),
        pixel_um * factor,
    )
    content = replace(content, factor=factor)
    unfilled = coarse == BACKGROUND
    for gap_um, max_open_fraction in _CLOSING_PASSES:
        radius = max(1, round(gap_um / 2 / coarse_um))
        dilated = dilate((coarse >= WALL) > dilate(coarse == LUMEN, round(_LUMEN_WALL_UM / coarse_um)), radius)
        dilated = np.ascontiguousarray(dilated)
        _find_enclosed(~dilated, coarse_um).rasterize(dilated, True)
        _fill_candidate_lumens(
            coarse, erode(dilated, radius) & (coarse == BACKGROUND), content, max_open_fraction, coarse_um
        )
    _fill_candidate_lumens(coarse, coarse == BACKGROUND, content, 1, coarse_um)
    # Dilate into the coarse walls, so that the lumen touches the full-resolution walls.
    filled = unfilled & (coarse != BACKGROUND)
    filled |= dilate(filled, 1) & (coarse >= WALL)
    inner = class_map[1:-1, 1:-1]
    lumen = repeat_pixels(filled[1:-1, 1:-1] * np.uint8(LUMEN), factor, inner.shape)
    lumen *= (inner == BACKGROUND).view(np.uint8)
    inner += lumen


def _fill_small_holes(class_map: Array, pixel_um: float) -> None:
    """Fill the holes that remain after closing the walls and are too small for a lumen."""
    holes = _find_enclosed(class_map <= BORDER, pixel_um)
    holes.take(holes.areas() < _MIN_LUMEN_UM2 / pixel_um**2).rasterize(class_map, SMALL_HOLE)


def _find_enclosed(mask: Array, pixel_um: float, min_area_um2: float = 0) -> Runs:
    """Return the components of `mask` that touch no border and have from `min_area_um2` to a lumen's maximum."""
    holes = find_components(mask, diagonal=False)
    areas_um2 = holes.areas() * pixel_um**2
    return holes.take(~holes.touches_border & (min_area_um2 <= areas_um2) & (areas_um2 <= np.pi / 4 * MAX_LUMEN_UM**2))


def _fill_holes(class_map: Array, holes: Runs, pixel_um: float) -> Runs:
    """Rasterize `holes` into `class_map`, and return those that are large enough for a lumen."""
    large = holes.areas() >= _MIN_LUMEN_UM2 / pixel_um**2
    holes.rasterize(class_map, np.where(large, LUMEN, SMALL_HOLE))
    return holes.take(large)


def _fill_candidate_lumens(
    class_map: Array, mask: Array, content: HoleContent, max_open_fraction: float, pixel_um: float
) -> None:
    """Fill the components of `mask` that have narrow openings and are bounded mostly by their own wall."""
    candidates = _find_enclosed(mask, pixel_um, _MIN_LUMEN_UM2)
    perimeters = _measure_perimeters(class_map, candidates, pixel_um, mask)
    opening_length = perimeters.open + perimeters.clipped * (perimeters.open > 0)
    is_lumen = (
        (perimeters.open / max_open_fraction + perimeters.clipped / _MAX_CLIPPED_FRACTION <= perimeters.length)
        & (4 * candidates.areas() >= _MIN_AREA_TO_OPENING_RATIO * opening_length * perimeters.wall)
        & ~perimeters.is_interstitial()
        & ~content.is_tissue(candidates, pixel_um)
    )
    candidates.take(is_lumen).rasterize(class_map, LUMEN)


def _measure_perimeters(class_map: Array, holes: Runs, pixel_um: float, mask: Array | None = None) -> _Perimeters:
    inside = class_map == LUMEN if mask is None else mask
    edges = np.zeros((holes.count, LUMEN + 1))
    depth = int(2 * _LUMEN_WALL_UM / pixel_um) + 1  # Two adjacent walls.
    _count_boundary_crossings(
        class_map.ravel(),
        inside.ravel().view(np.uint8),
        class_map.shape[1],
        holes.row,
        holes.start,
        holes.stop,
        holes.label,
        depth,
        edges,
    )
    lengths = np.pi / 8 * edges.T  # Crofton's formula on four directions.
    major, minor, _ = fit_ellipses(holes)
    convex = np.pi * (3 * (major + minor) - np.sqrt((3 * major + minor) * (major + 3 * minor)))  # Ramanujan.
    return _Perimeters(lengths[BACKGROUND], lengths[BORDER], lengths[WALL:].sum(axis=0), lengths[LUMEN], convex)


@inline_kernel
def _trace_through_wall(class_map: Array, position: int, offset: int, depth: int) -> int:
    """Return the class at `position`, or LUMEN for a wall with a lumen within `depth` pixels behind it."""
    code = first_code = class_map[np.uint64(position)]
    while depth and WALL <= code < LUMEN:
        position, depth = position + offset, depth - 1
        code = class_map[np.uint64(position)]
    return to_int64(first_code if first_code < WALL else LUMEN if code == LUMEN else WALL)


@kernel(_nrt=False)
def _count_boundary_crossings(
    class_map: Array,
    inside: Array,
    width: int,
    row: Array,
    start: Array,
    stop: Array,
    label: Array,
    depth: int,
    edges: Array,
) -> None:
    """Add each hole's boundary crossings in four directions to `edges`, by the class across them."""
    for run in range(len(row)):
        first, last = row[run] * width + start[run], row[run] * width + stop[run] - 1
        counts = edges[label[run] - 1]
        counts[_trace_through_wall(class_map, first - 1, to_int64(-1), depth)] += 1
        counts[_trace_through_wall(class_map, last + 1, to_int64(1), depth)] += 1
        for row_offset in (-width, width):
            for block in range(first - 1, last + 2, 64):
                outside = pack_flag_bits(inside, block + row_offset, last + 2 + row_offset, False)
                while outside:
                    position = block + find_lowest_set_bit(outside)
                    outside &= outside - 1
                    for dx in range(max(position - last, -1), min(position - first, 1) + 1):
                        weight = 0.5**0.5 if dx else 1.0
                        code = _trace_through_wall(
                            class_map, position + row_offset, row_offset + dx, int(depth * weight)
                        )
                        counts[code] += weight
