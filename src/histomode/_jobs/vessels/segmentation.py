"""From wall maps to whole vessels. Each vessel depends only on the walls around it."""

from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._histology.unmixing import LEVELS_PER_OD
from histomode._jobs.vessels.calibration import VesselCalibration
from histomode._jobs.vessels.class_map import SMALL_HOLE, WALL, make_class_map
from histomode._jobs.vessels.gaps import join_fragments
from histomode._jobs.vessels.lumens import HoleContent, fill_lumens
from histomode._jobs.vessels.necks import split_touching_vessels
from histomode._jobs.vessels.walls import WallMaps
from histomode._ndimage.components import find_components
from histomode._ndimage.morphology import pad_constant
from histomode._ndimage.run_length import Runs

_HOLLOW_RATIO = 0.4  # Lumen over wall area from which a vessel is a ring, which is evidence in itself.
_MIN_MASS_FRACTION = 0.5  # Of the stain in a typical wall of the minimum size; blur spreads the rest.
_MIN_CORE_FRACTION = 0.1  # Of a vessel's wall. Less is faint stroma that contains a dense granule.
_MIN_HUE_FRACTION = 0.2  # Of a vessel's stain. Dense stain, and stain over a nucleus, is off-hue.


@dataclass(frozen=True, eq=False)
class VesselMasks:
    """Vessels on the working grid. No two touch, not even at a corner.

    Attributes
    ----------
    components : Runs
        One component per vessel, including its lumen.
    lumen : ndarray of bool
        The unstained pixels that walls enclose.
    """

    components: Runs
    lumen: Array


def segment_vessels(maps: WallMaps, calibration: VesselCalibration) -> VesselMasks:
    """Fill lumens, split touching vessels, join fragments, and keep what is large and dense enough."""
    pixel_um = calibration.working_pixel_um
    supported = maps.excess > 0
    stained = find_components(maps.walls, diagonal=True)
    class_map = make_class_map(stained.take(stained.count_true(supported) > 0), maps.valid_mask)
    fill_lumens(class_map, HoleContent(maps.clear, maps.nuclear, calibration.nuclear_fraction), pixel_um)

    components = find_components(class_map >= WALL, diagonal=True)
    lumen_counts = split_touching_vessels(class_map, components, pixel_um)
    is_fragment = (lumen_counts == 0) & (components.count_true(pad_constant(maps.cores)) > 0)
    join_fragments(class_map, components.take(is_fragment), pad_constant(maps.traces), pixel_um)

    inner = class_map[1:-1, 1:-1]
    if maps.valid_mask is not None:
        inner *= maps.valid_mask
    components, lumen = find_components(inner >= WALL, diagonal=True), inner >= SMALL_HOLE
    is_vessel = _classify_components(components, lumen, supported, maps, calibration)
    return VesselMasks(components.take(is_vessel), lumen)


def _classify_components(
    components: Runs, lumen: Array, supported: Array, maps: WallMaps, calibration: VesselCalibration
) -> Array:
    """Return whether each component is a vessel. `supported` marks the walls above the support level."""
    min_area = np.pi / 4 * (calibration.min_size_um / calibration.working_pixel_um) ** 2
    lumen_area, supported_area = components.count_true(lumen), components.count_true(supported)
    wall_area = components.areas() - lumen_area
    total, peak = components.compute_sum_and_max(maps.stain)
    # Blur widens a dense granule, but preserves the area that its stain would cover at peak density.
    is_large = total / np.maximum(peak, 1) + lumen_area >= min_area

    is_hollow = lumen_area >= _HOLLOW_RATIO * wall_area
    wall_level = max(calibration.stain_od, calibration.cut_od) * LEVELS_PER_OD
    mass = components.compute_sum_and_max(maps.excess)[0]
    min_mass = _MIN_MASS_FRACTION * min_area * wall_level
    is_dense = mass >= min_mass
    is_dense &= components.count_true(maps.cores) >= _MIN_CORE_FRACTION * wall_area
    is_dense |= is_hollow & (2 * supported_area >= wall_area)

    # Pigment beside a faint granule must not supply the stain that the granule lacks.
    hue_mass = components.compute_sum_and_max(maps.excess * (~maps.off_hue).view(np.uint8))[0]
    has_hue = hue_mass >= np.maximum(_MIN_HUE_FRACTION * mass, np.minimum(mass / 2, min_mass))
    is_black_ring = (peak >= LEVELS_PER_OD) & is_hollow
    is_debris = (components.count_true(maps.tissue) == 0) & ~is_hollow & calibration.detects_glass
    return is_large & is_dense & (has_hue | is_black_ring) & ~is_debris
