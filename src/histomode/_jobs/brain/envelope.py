"""The outline of the brain in detail, from a smooth surface around it."""

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._core.threads import map_threads, split_range
from histomode._jobs.brain.head_intensities import HeadIntensities
from histomode._jobs.brain.slabs import map_slabs, run_concurrently
from histomode._ndimage.ball_morphology import close_and_fill, dilate_by_ball, erode_by_ball, select_connected
from histomode._ndimage.components import find_components
from histomode._ndimage.resample import resize

VOXEL_MM = 1.5  # The working grid, which still resolves the inner table of the skull.
_CERTAIN_DEPTH_MM = 4.0  # Voxels this deep below the surface are kept whatever their intensity.
# Per mm, as a fraction of the lower quartile's distance from the tissue threshold. Steeper voxels are mixed.
_MAX_TISSUE_GRADIENT = 0.55
_MIN_BRIDGE_RADIUS_MM = 2.0  # Dura, nerves and vessels are thinner than a ball of this radius.
# A lobe behind a wide fissure ends within this distance of the surface. Neck muscles and the cord do not.
_MAX_LOBE_LENGTH_MM = 30.0
_MAX_GYRUS_LENGTH_MM = 5.0  # The same where CSF is not dark, so that no fissure stops the surface.
_MAX_SLICE_GAP_MM = 6.0  # A gyrus can be separate in a slice. Its core is this near the brain; a muscle is not.
_FAT_DISTANCE_MM = 4.5
_MAX_NEAR_FAT_FRACTION = 0.1  # Fraction of a protrusion. Marrow and muscle border fat; brain does not.
_MIN_MASS_RADIUS_MM = 5.0  # Marrow and most scalp fat are thinner.
_MIN_MASS_CONTACT = 0.3  # The fraction of a bright mass's surface that touches brain, if it is a tumour.
_MIN_MASS_OVERLAP = 0.6  # Or the fraction of it inside the brain's ellipsoid. Orbital fat is mostly outside.
_MOMENT_STRIDE = 7  # One voxel in this many suffices for the moments of a brain.
_SULCUS_RADIUS_MM = 7.0  # A ball of this radius enters no sulcus.
_CSF_LAYER_MM = 3.0  # The usual depth of the subarachnoid space.
_MAX_CSF_GRADIENT = 0.06  # Per mm, as a fraction of the lower quartile. A layer is level; an edge is not.


def resample_to_working_grid(array: Array, spacing_mm: Array) -> Array:
    """Return `array`, whose voxel size is `spacing_mm`, with cubic voxels of `VOXEL_MM`."""
    shape = np.maximum(np.rint(spacing_mm * array.shape / VOXEL_MM), 1).astype(int).tolist()
    planes = map_slabs(
        lambda slab: resize(slab, (len(slab), *shape[1:])), array, dtype=np.float32, shape=(len(array), *shape[1:])
    )
    return resize(planes, shape)


def build_envelope(intensities: HeadIntensities, interior: Array) -> Array:
    """Return the closed outline of the tissue in the mask `interior`, with protruding lobes and tumours."""
    ratio, lower_quartile = intensities.ratio, intensities.lower_quartile
    is_bright = ratio > intensities.fat_threshold

    def select_tissue() -> Array:
        is_tissue = (ratio > intensities.tissue_threshold) & ~is_bright
        is_certain = erode_by_ball(interior, _CERTAIN_DEPTH_MM / VOXEL_MM)
        max_gradient = _MAX_TISSUE_GRADIENT * (lower_quartile - intensities.tissue_threshold)
        is_pure = is_tissue & _find_level_voxels(ratio, lower_quartile, max_gradient)
        is_thick = erode_by_ball(is_pure | is_certain, _MIN_BRIDGE_RADIUS_MM / VOXEL_MM)
        max_length_mm = _MAX_LOBE_LENGTH_MM if intensities.has_dark_csf else _MAX_GYRUS_LENGTH_MM
        core = is_thick & interior | _select_lobes(is_thick, interior, is_bright, max_length_mm / VOXEL_MM)
        linked = dilate_by_ball(core, _MAX_SLICE_GAP_MM / 2 / VOXEL_MM) if core.ndim == 2 else core
        grown = dilate_by_ball(select_connected(linked, is_certain) & core, _MIN_BRIDGE_RADIUS_MM / VOXEL_MM + 1)
        return is_certain | is_tissue & (interior | grown)

    tissue, masses = run_concurrently(select_tissue, lambda: _select_bright_masses(is_bright, interior))
    return close_and_fill(tissue | masses, _SULCUS_RADIUS_MM / VOXEL_MM)


def add_surface_csf(intensities: HeadIntensities, envelope: Array) -> Array:
    """Add the dark CSF between cortex and bone. Bright CSF is inside `envelope` already."""
    if intensities.has_bright_csf:
        return envelope
    ratio = intensities.ratio
    is_csf = (ratio > intensities.bone_threshold) & (ratio <= intensities.tissue_threshold)
    is_level = _find_level_voxels(ratio, np.inf, _MAX_CSF_GRADIENT * intensities.lower_quartile)
    layer = dilate_by_ball(envelope, 1) | dilate_by_ball(envelope, _CSF_LAYER_MM / VOXEL_MM) & is_level
    return envelope | layer & is_csf


def _select_lobes(is_thick: Array, interior: Array, is_fat: Array, max_length: float) -> Array:
    """Return the components of `is_thick` outside `interior` that end within `max_length` voxels of it."""
    is_near = dilate_by_ball(dilate_by_ball(interior, max_length / 2), max_length / 2)  # Smaller balls are faster.
    protrusions = find_components(is_thick & ~interior & dilate_by_ball(is_near, 1), diagonal=False)
    near_fat_counts = protrusions.count_true(dilate_by_ball(is_fat, _FAT_DISTANCE_MM / VOXEL_MM))
    is_lobe = protrusions.count_true(is_near) == protrusions.areas()
    is_lobe &= near_fat_counts <= _MAX_NEAR_FAT_FRACTION * protrusions.areas()
    return protrusions.rasterize(np.zeros(interior.shape, bool), is_lobe)


def _select_bright_masses(is_bright: Array, interior: Array) -> Array:
    """Return the thick components of `is_bright` that are embedded in `interior`."""
    cores = erode_by_ball(is_bright, _MIN_MASS_RADIUS_MM / VOXEL_MM)
    if not cores.any():
        return cores
    masses = dilate_by_ball(cores, _MIN_MASS_RADIUS_MM / VOXEL_MM + 1) & is_bright
    surroundings = dilate_by_ball(masses, 2)
    components, shells = find_components(surroundings, diagonal=False), surroundings & ~masses
    is_embedded = components.count_true(shells & interior) > _MIN_MASS_CONTACT * components.count_true(shells)
    # A large tumour hides the brain behind it from the rays, so it may touch little of `interior`.
    is_central = (
        components.count_true(_select_in_ellipsoid(surroundings, interior)) > _MIN_MASS_OVERLAP * components.areas()
    )
    return components.rasterize(np.zeros(masses.shape, bool), is_embedded | is_central) & masses


def _select_in_ellipsoid(candidates: Array, mask: Array) -> Array:
    """Keep the `candidates` inside the solid ellipsoid that has the centroid and second moments of `mask`."""
    points = np.array(np.unravel_index(np.flatnonzero(mask)[::_MOMENT_STRIDE], mask.shape))
    precision = np.linalg.pinv(np.cov(points) * (mask.ndim + 2))
    indices = np.flatnonzero(candidates)
    offsets = np.unravel_index(indices, mask.shape) - points.mean(axis=1, keepdims=True)
    selected = np.zeros(mask.shape, bool)
    selected.ravel()[indices] = (np.einsum("ij,jn->in", precision, offsets) * offsets).sum(axis=0) < 1
    return selected


def _find_level_voxels(ratio: Array, ceiling: float, max_gradient: float) -> Array:
    """Return where `ratio`, clipped to `ceiling`, changes by less than `max_gradient` per mm."""
    planes = ratio.reshape((1, *ratio.shape)[-3:])
    is_level = np.empty(planes.shape, bool)
    arguments = (planes, np.float32(ceiling), np.float32((2 * VOXEL_MM * max_gradient) ** 2), is_level)
    map_threads(lambda span: _threshold_differences(*arguments, *span), split_range(len(planes), 16))
    return is_level.reshape(ratio.shape)


@kernel(fastmath={"nnan", "nsz"})
def _threshold_differences(
    planes: Array, ceiling: np.float32, max_square: np.float32, out: Array, start: int, stop: int
) -> None:
    """Compare the sum of squared central differences with `max_square`. They are 0 across the array's faces."""
    depth, height, width = planes.shape
    squares = np.empty(width, np.float32)
    for z in range(start, stop):
        for y in range(height):
            dz, dy, row = int(0 < z < depth - 1), int(0 < y < height - 1), planes[z, y]
            front, back, above, below = planes[z - dz, y], planes[z + dz, y], planes[z, y - dy], planes[z, y + dy]
            squares[0] = squares[width - 1] = 0
            for x in range(width - 2):
                difference = min(row[x + 2], ceiling) - min(row[x], ceiling)
                squares[x + 1] = difference * difference
            for x in range(width):
                first = min(back[x], ceiling) - min(front[x], ceiling)
                second = min(below[x], ceiling) - min(above[x], ceiling)
                out[z, y, x] = squares[x] + first * first + second * second < max_square
