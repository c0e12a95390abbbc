"""The vessel table."""

import numpy as np

from histomode._core.arrays import Array
from histomode._core.tables import get_columns, make_table
from histomode._histology.unmixing import LEVELS_PER_OD
from histomode._jobs.vessels.calibration import VesselCalibration
from histomode._jobs.vessels.segmentation import VesselMasks
from histomode._jobs.vessels.walls import WallMaps
from histomode._measure.object_set import ObjectSet
from histomode._measure.objects import measure_runs
from histomode._ndimage.components import find_components
from histomode._ndimage.run_length import Runs, concatenate_runs
from histomode._ndimage.run_sets import compute_union

_MAX_SINGLE_WALL_UM2 = 1500.0  # A larger wall area indicates several microvessels or a glomerulus.


def measure_vessels(
    masks: VesselMasks, maps: WallMaps, calibration: VesselCalibration, shape: tuple[int, ...]
) -> ObjectSet:
    """Return the vessels and their table, in the pixels of the input image of size `shape`."""
    components = masks.components
    runs = components.upscale(calibration.binning, shape)
    columns = measure_runs(runs, (calibration.pixel_size_um,) * 2)
    wall_px = np.maximum(components.count_true(maps.stained), 1)
    stain_od = compute_stain_od(components, maps.stain, maps.stained)
    min_area = max(np.pi / 4 * calibration.min_size_um**2, calibration.working_pixel_um**2)
    # The confidence is the smallest of three margins: wall density, minimum size and maximum wall area.
    margins = (
        2.2 * stain_od / max(calibration.stain_od, calibration.cut_od) - 0.8,
        np.log2(columns["area_um2"] / min_area) / 2 + 0.1,
        _MAX_SINGLE_WALL_UM2 / (wall_px * calibration.working_pixel_um**2),
    )
    lumen_fraction = 1 - components.count_true(maps.stained & ~masks.lumen) / components.areas()
    return ObjectSet(runs, add_vessel_columns(columns, lumen_fraction, stain_od, np.min(margins, axis=0)))


def measure_fluorescent_vessels(stained: Array, lumen: Array, spacing_um: tuple[float, ...] | None) -> ObjectSet:
    """Return the connected 2-D or 3-D vessels that the masks `stained` and `lumen` form, and their table."""
    runs = find_components(stained | lumen, diagonal=True)
    areas = runs.areas()
    # Small objects are the ones that may be debris or fragments.
    confidence = np.log2(areas) / 4 - 1.2
    lumen_fraction, stain_od = runs.count_true(lumen) / areas, np.full(len(areas), np.nan)
    return ObjectSet(runs, add_vessel_columns(measure_runs(runs, spacing_um), lumen_fraction, stain_od, confidence))


def add_vessel_columns(columns: dict[str, Array], lumen_fraction: Array, stain_od: Array, confidence: Array) -> Array:
    """Return the vessel table: the `measure_objects` columns plus lumen area, density and confidence."""
    lumen_columns = make_lumen_columns(columns, lumen_fraction)
    return make_table(columns | lumen_columns | {"stain_od": stain_od, "confidence": confidence.clip(0, 1)})


def make_lumen_columns(columns: dict[str, Array], lumen_fraction: Array) -> dict[str, Array]:
    """Return the lumen's area, or volume, of the objects that have the `measure_objects` `columns`."""
    physical, in_pixels = ("area_um2", "area_px") if "area_px" in columns else ("volume_um3", "volume_px")
    return {
        f"lumen_{physical}": lumen_fraction * columns[physical],
        f"lumen_{in_pixels}": np.rint(lumen_fraction * columns[in_pixels]).astype(np.int64),
    }


def compute_stain_od(runs: Runs, stain: Array, stained: Array) -> Array:
    """Return the mean optical density of each object's `stained` pixels, given their `stain` levels."""
    total = runs.compute_sum_and_max(stain * stained.view(np.uint8))[0]
    return np.asarray(total / np.maximum(runs.count_true(stained), 1) / LEVELS_PER_OD)


def merge_vessel_fragments(fragments: ObjectSet, lumens: Runs, spacing_um: tuple[float, ...] | None) -> ObjectSet:
    """Return one vessel that consists of `fragments` and the holes `lumens`.

    The `measure_objects` columns are measured again. Every other column needs a merge rule here.
    """
    runs = compute_union(concatenate_runs([fragments.runs, lumens]))
    table, areas = fragments.table, fragments.runs.areas()
    lumen_fractions = table["lumen_area_px"] / table["area_px"]
    lumen_px = round(areas @ lumen_fractions + lumens.areas().sum())
    merged = measure_runs(runs, spacing_um) | {
        "lumen_area_um2": lumen_px * (np.prod(spacing_um) if spacing_um else np.nan),
        "lumen_area_px": lumen_px,
        "stain_od": np.average(table["stain_od"], weights=areas * (1 - lumen_fractions) + 1e-9),
        "confidence": table["confidence"].min(),
    }
    row = np.empty(1, table.dtype)
    for name in get_columns(table):
        row[name] = merged[name]  # A column without a merge rule raises KeyError.
    return ObjectSet(runs, row)
