"""The vessel summary columns: their definitions, their pooling per patient, and cohort checks."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from histomode._core.notes import Note
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.study_options import StudyOptions
from histomode._jobs.vessels.summary import SIZE_COLUMNS, HotSpotColumns, TotalColumns
from histomode._measure.hot_spots import HotSpot
from histomode._output.record import Record
from histomode._results.arithmetic import divide_or_none, sum_column

CHALKLEY_POINT_COUNT = 25
CHALKLEY_FIELD_COUNT = 3

_MIN_COHORT_SIZE = 3  # An outlier is undefined among two slides.
_OUTLIER_SD = 3.5  # Iglewicz and Hoaglin's limit, in standard deviations estimated from the median.
_OUTLIER_RATIO = 1.5  # A smaller density ratio does not change a count, however uniform the cohort is.
_OUTLIER_DEGREES = 12.0  # Haematoxylin batches differ by less; methyl green differs by twice as much.


def make_total_columns(
    count: int, tissue_size: float | None, vessel_size: float | None, *, is_stack: bool
) -> TotalColumns:
    """Return the summary columns that refer to the whole tissue. Sizes are in mm², or mm³ for a stack."""
    density = divide_or_none(count, tissue_size)
    columns: TotalColumns = {
        "count": count,
        "density_per_mm2": None if is_stack else density,
        "tissue_area_mm2": None if is_stack else tissue_size,
        "vessel_area_mm2": None if is_stack else vessel_size,
        "area_fraction": divide_or_none(vessel_size, tissue_size),
        "stained_area_fraction": None,
    }
    if is_stack:
        return {
            **columns,
            "density_per_mm3": density,
            "tissue_volume_mm3": tissue_size,
            "vessel_volume_mm3": vessel_size,
        }
    return columns


def make_hot_spot_columns(
    hot_spots: Sequence[HotSpot], chalkley: Sequence[HotSpot], options: StudyOptions
) -> HotSpotColumns:
    """Return the hot spot and Chalkley-style columns, each with the protocol that was actually applied."""
    counts, hits = ([hot_spot.count for hot_spot in hot_spots], [hot_spot.points_hit or 0 for hot_spot in chalkley])
    count = (max if options.hot_spot_statistic == "max" else statistics.fmean)(counts) if counts else None

    def describe_circles(hot_spots: Sequence[HotSpot], area_mm2: float) -> str:
        subject = "the densest circle" if len(hot_spots) == 1 else f"the {len(hot_spots)} densest circles"
        return f"{subject} of {area_mm2:g} mm2, at least {options.hot_spot_min_tissue:.0%} tissue"

    hot_spot_protocol = f"{options.hot_spot_statistic} of {describe_circles(hot_spots, options.hot_spot_area_mm2)}"
    graticule = f"Chalkley-style, {CHALKLEY_POINT_COUNT} points"
    chalkley_protocol = f"{graticule}, mean of {describe_circles(chalkley, options.chalkley_area_mm2)}"
    return {
        "hot_spot_count": count,
        "hot_spot_density_per_mm2": divide_or_none(count, options.hot_spot_area_mm2),
        "hot_spot_protocol": hot_spot_protocol if counts else None,
        "chalkley_count": statistics.fmean(hits) if hits else None,
        "chalkley_protocol": chalkley_protocol if hits else None,
    }


def describe_protocol(options: VesselOptions, *, is_fluorescence: bool) -> str:
    """Return the sentences of the methods paragraph that define the statistics."""
    text = (
        "Density is the count over the tissue area, and the area fraction is the fraction of the tissue "
        "that vessels cover, lumens included. A vessel's size is the diameter of the circle of equal area. "
        "Length and branch points were measured on the skeleton of the vessels, after removing end branches "
        "shorter than the vessel's width. Over a patient's images, counts and areas were summed before dividing."
    )
    if options.method == "auto" and not is_fluorescence:
        text = (
            "On whole slides, glass, pen marks and unscanned area were excluded, the stains and the "
            f"threshold were estimated once per slide, and vessels were joined across tiles. {text}"
        )
    if options.roi:
        rule = "that reached into them" if is_fluorescence else "whose centre lay there"
        text += f" Only the tissue in the regions of interest counted, and the vessels {rule}."
    if not options.hot_spot_number:
        return text
    statistic = "the highest count" if options.hot_spot_statistic == "max" else "their mean count"
    return (
        f"{text} Hot spots were found by exhaustive search: up to {options.hot_spot_number} circular fields "
        f"of {options.hot_spot_area_mm2:g} mm², densest first, that lay within the image, did not overlap "
        f"and were at least {options.hot_spot_min_tissue:.0%} tissue; {statistic} is reported. A vessel "
        "belonged to the field that contained its centre. For the Chalkley-style count, "
        f"{CHALKLEY_POINT_COUNT} points in a sunflower spiral within {options.chalkley_area_mm2:g} mm² were "
        "rotated in steps of 1° to maximize the hits on vessels, and the hits were averaged over the "
        f"{CHALKLEY_FIELD_COUNT} densest fields of that area. An image smaller than a field has no such "
        "count. A patient's fields are the densest among all of their images."
    )


def pool_statistics(records: Sequence[Record], options: VesselOptions) -> dict[str, Any]:
    """Return the statistics of one patient, as if all `records` came from one slide."""

    def select_densest(key: str, max_count: int) -> list[HotSpot]:
        hot_spots = [HotSpot(**hot_spot) for record in records for hot_spot in record.details[key]]
        return sorted(hot_spots, key=lambda hot_spot: (-hot_spot.count, -(hot_spot.points_hit or 0)))[:max_count]

    hot_spots, chalkley = (
        select_densest("hot_spots", options.hot_spot_number),
        select_densest("chalkley", CHALKLEY_FIELD_COUNT),
    )
    is_stack = bool(records) and all("tissue_volume_mm3" in record.summary for record in records)
    size_name = "volume_mm3" if is_stack else "area_mm2"

    def add_up(name: str, weight_name: str | None = None) -> Any:
        """Return the sum of a column, or None if a record lacks it, as those of format 1 may."""
        values = [(record.summary.get(name), record.summary.get(weight_name or "", 1)) for record in records]
        values = [(value, weight) for value, weight in values if weight != 0]
        return None if not records or any(None in pair for pair in values) else sum(map(math.prod, values))

    tissue_size, length_mm = add_up(f"tissue_{size_name}"), add_up("skeleton_length_mm")
    return {
        **make_total_columns(add_up("count"), tissue_size, add_up(f"vessel_{size_name}"), is_stack=is_stack),
        "stained_area_fraction": divide_or_none(add_up("stained_area_fraction", f"tissue_{size_name}"), tissue_size),
        "skeleton_length_mm": length_mm,
        f"length_density_per_mm{'2' if is_stack else ''}": divide_or_none(length_mm, tissue_size),
        "branch_point_count": add_up("branch_point_count"),
        **make_hot_spot_columns(hot_spots, chalkley, options),
        **{name: sum_column(records, name) for name in SIZE_COLUMNS},
    }


def compare_staining(records: Sequence[Record]) -> list[list[Note]]:
    """Return, for each record, notes on staining that is an outlier in the cohort."""
    notes: list[list[Note]] = [[] for _ in records]
    calibrations = {
        index: record.details["calibration"]
        for index, record in enumerate(records)
        if "palette" in (record.details.get("calibration") or {}) and record.summary["tissue_area_mm2"]
    }
    if len(calibrations) < _MIN_COHORT_SIZE:
        return notes
    densities = np.array([calibration["stain_od"] for calibration in calibrations.values()])
    median_density = float(np.median(densities))
    # The deviation is estimated without the slide itself, which would mask it in a small cohort.
    log_densities = np.log(densities.clip(0.01))
    colours = np.array([calibration["palette"]["counterstain"] for calibration in calibrations.values()])
    median_colour = np.median(colours, axis=0)
    angles = np.degrees(np.arccos((colours @ median_colour / np.linalg.norm(median_colour)).clip(-1, 1)))
    deviations = np.abs(log_densities - np.median(log_densities))
    max_angle = max(_OUTLIER_DEGREES, _OUTLIER_SD * np.median(angles))

    def estimate_sd(position: int) -> float:
        others = np.delete(log_densities, position)
        return 1.4826 * np.median(np.abs(others - np.median(others)))

    for position, (index, deviation) in enumerate(zip(calibrations, deviations.tolist(), strict=True)):
        if deviation > math.log(_OUTLIER_RATIO) and deviation > _OUTLIER_SD * estimate_sd(position):
            notes[index].append(
                Note(
                    "unusual_stain_density",
                    f"The staining is a cohort outlier: the vessel stain is "
                    f"{'weaker' if densities[position] < median_density else 'darker'}, at an optical "
                    f"density of {densities[position]:.2f} against {median_density:.2f}.",
                )
            )
        if angles[position] > max_angle:
            notes[index].append(
                Note("unusual_counterstain", "The staining is a cohort outlier: the counterstain has another colour.")
            )
    return notes
