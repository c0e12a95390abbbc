"""Vessel statistics, computed from the vessel table and the tissue map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.notes import Note
from histomode._core.threads import map_threads
from histomode._jobs.vessels.network import Network
from histomode._jobs.vessels.network_statistics import make_networks, measure_networks
from histomode._jobs.vessels.protocol import (
    CHALKLEY_FIELD_COUNT,
    CHALKLEY_POINT_COUNT,
    make_hot_spot_columns,
    make_total_columns,
)
from histomode._jobs.vessels.study_options import StudyOptions
from histomode._jobs.vessels.summary import (
    SIZE_BOUNDS_UM,
    SIZE_COLUMNS,
    DetectionColumns,
    NetworkColumns,
    SizeColumns,
    TotalColumns,
    VesselSummary,
)
from histomode._measure.hot_spots import (
    HotSpot,
    compute_valid_centres,
    count_within_radius,
    find_hot_spots,
    rotate_graticule,
)
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.run_length import Runs
from histomode._plotting.charts import Chart, make_distribution_chart
from histomode._plotting.density import DensityMap
from histomode._results.arithmetic import divide_or_none
from histomode._results.object_statistics import ObjectStatistics

DENSITY_RADIUS_UM = 150.0  # Contains tens of vessels, which limits the sampling noise of the map.

_DENSITY_BLOCK_UM = 16.0


@dataclass(frozen=True, kw_only=True, eq=False)
class VesselStatistics(ObjectStatistics[VesselSummary]):
    """The statistics of one image, automatic or corrected. Each is computed on first access.

    A vessel belongs to a hot spot, or to the `excluded` Shapely region, if its centre is inside it.
    """

    note_codes = ("too_few_hot_spots",)
    has_density_map = True

    whole_tissue: TissueMap
    pixel_size_um: float | None
    axes: str
    spacing_um: tuple[float, ...] | None
    detection_columns: DetectionColumns
    options: StudyOptions
    frame_tissue_px: Sequence[int] = ()  # The tissue area of each time point of a series.
    # The networks and the runs that they are of. `replace` passes them on, so all regions share one skeleton.
    network_cache: dict[Runs, list[Network]] = field(default_factory=dict)

    @property
    def extent(self) -> float | None:
        return self._to_physical_size(self.tissue.area_px)

    @property
    def density_unit(self) -> str:
        return "per mm³" if self._is_stack else "per mm² of tissue"

    @property
    def _is_stack(self) -> bool:
        return "Z" in self.axes

    @property
    def _is_fluorescence(self) -> bool:
        return self.detection_columns.get("modality") == "fluorescence"

    def _to_physical_size(self, size_px: float) -> float | None:
        """Convert a number of pixels to mm², or of voxels to mm³."""
        return size_px * math.prod(each / 1000 for each in self.spacing_um) if self.spacing_um else None

    def overlaps_sample(self, box: Box) -> bool:
        return not self.options.roi or bool(self.tissue.counts[box.downscale(self.tissue.block_px).slices].any())

    @cached_property
    def tissue(self) -> TissueMap:
        """The tissue outside the excluded region."""
        return self.whole_tissue if self.excluded is None else self.whole_tissue.exclude_region(self.excluded)

    @cached_property
    def totals(self) -> TotalColumns:
        """The count, density and areas, which need no hot spot search."""
        return self._compute_totals(np.True_, self.tissue.area_px)

    @cached_property
    def hot_spots(self) -> list[HotSpot]:
        """The hot spots in descending order of count."""
        return self._find_hot_spots(self.options.hot_spot_area_mm2, self.options.hot_spot_number)

    @cached_property
    def chalkley(self) -> list[HotSpot]:
        """The hot spots of the graticule's area, each with its number of graticule hits."""
        labels, counted_labels = LazyLabels(self.runs), self.get_column("label")
        max_count = CHALKLEY_FIELD_COUNT if self.options.hot_spot_number else 0
        return [
            replace(hot_spot, points_hit=rotate_graticule(hot_spot, CHALKLEY_POINT_COUNT, labels, counted_labels))
            for hot_spot in self._find_hot_spots(self.options.chalkley_area_mm2, max_count)
        ]

    @cached_property
    def network(self) -> NetworkColumns:
        """The skeleton's length and branch points, and the distance from the tissue to the vessels."""
        return self._measure_networks(self._networks, self.extent)

    def compute_density_map(self) -> DensityMap:
        return DensityMap(self.density_map, self.density_cell_px)

    @property
    def density_cell_px(self) -> int:
        """The block size of `density_map` in pixels."""
        return self._density_blocks.block_px

    @cached_property
    def density_map(self) -> Array:
        """Vessels per mm² of tissue within 150 µm of each block. NaN without tissue or pixel size."""
        blocks = self._density_blocks
        density = np.full(blocks.counts.shape, np.nan, np.float32)
        if self.pixel_size_um and not self._is_stack:
            radius_px = DENSITY_RADIUS_UM / self.pixel_size_um
            y, x = self.get_column("y_px"), self.get_column("x_px")
            counts = count_within_radius(y, x, Box(0, 0, *blocks.counts.shape), blocks.block_px, radius_px)
            # The lower bound on the tissue fraction limits the density of isolated tissue fragments.
            area_mm2 = blocks.compute_fraction_within(radius_px).clip(0.25) * math.pi * (DENSITY_RADIUS_UM / 1000) ** 2
            np.divide(counts, area_mm2, out=density, where=blocks.counts > 0)
        return density

    @cached_property
    def summary(self) -> VesselSummary:
        # All three tasks need these. Computed first, they are computed once, and no two threads use the
        # prepared excluded region at once, which Shapely forbids.
        _ = self.is_counted, self.tissue
        network, chalkley, hot_spots = map_threads(partial(getattr, self), ["network", "chalkley", "hot_spots"])
        diameters = self.get_column("equivalent_diameter_um")
        counts = np.bincount(np.digitize(diameters, SIZE_BOUNDS_UM), minlength=len(SIZE_COLUMNS)).tolist()
        sizes = {name: n if self.spacing_um else None for name, n in zip(SIZE_COLUMNS, counts, strict=True)}
        return {
            **self.totals,
            **make_hot_spot_columns(hot_spots, chalkley, self.options),
            "median_diameter_um": float(np.median(diameters)) if len(diameters) and self.spacing_um else None,
            **cast(SizeColumns, sizes),
            **cast(NetworkColumns, network),
            **self.detection_columns,
            "pixel_size_um": self.pixel_size_um,
        }

    @property
    def details(self) -> dict[str, Any]:
        frames = {"frames": self._compute_frame_totals(np.array(self.frame_tissue_px))} if self.frame_tissue_px else {}
        return {"hot_spots": self.hot_spots, "chalkley": self.chalkley, **frames}

    @cached_property
    def _sampled_sizes(self) -> tuple[Array, Array]:
        """The pixels that each object adds to the vessel area, with and without its lumen."""
        column = "volume_px" if self._is_stack else "area_px"
        sizes = self.objects[column] * self.is_counted
        if self._is_fluorescence and (self.roi or self.excluded is not None):
            # A network spans regions, so its pixels are assigned to them, whatever its centre.
            sizes = self.tissue.count_overlap(self.runs)
        lumen_fractions = np.nan_to_num(self.objects[f"lumen_{column}"] / self.objects[column])
        return sizes, sizes * (1 - lumen_fractions.clip(0, 1))

    def _compute_totals(self, row_mask: Array | np.bool_, tissue_px: float) -> TotalColumns:
        count = int(np.count_nonzero(self.is_counted & row_mask))
        vessel_px, stained_px = (float(np.sum(sizes, where=row_mask)) for sizes in self._sampled_sizes)
        sizes = self._to_physical_size(tissue_px), self._to_physical_size(vessel_px)
        totals = make_total_columns(count, *sizes, is_stack=self._is_stack)
        totals["area_fraction"] = divide_or_none(vessel_px, tissue_px)
        totals["stained_area_fraction"] = divide_or_none(stained_px, tissue_px)
        return totals

    @property
    def _networks(self) -> list[Network]:
        if (networks := self.network_cache.get(self.runs)) is None:
            self.network_cache.clear()
            networks = self.network_cache[self.runs] = make_networks(
                self.runs, self.axes, self.spacing_um, self.whole_tissue, is_brightfield=not self._is_fluorescence
            )
        return networks

    def _measure_networks(self, networks: Sequence[Network], extent: float | None) -> NetworkColumns:
        columns = measure_networks(networks, self.tissue, self.spacing_um)
        length_density = divide_or_none(columns["skeleton_length_mm"], extent)
        if self._is_stack:
            return {**columns, "length_density_per_mm2": length_density}
        return {**columns, "length_density_per_mm": length_density}

    def _compute_frame_totals(self, tissue_px: Array) -> list[dict[str, Any]]:
        """Return the totals per time point. An excluded region removes the same tissue fraction from each."""
        tissue_px = tissue_px * (divide_or_none(self.tissue.area_px, tissue_px.sum()) or 0)
        return [
            {
                "frame": frame,
                **self._compute_totals(self.objects["frame"] == frame, area),
                **self._measure_networks(self._networks[frame : frame + 1], self._to_physical_size(area)),
            }
            for frame, area in enumerate(tissue_px.tolist())
        ]

    @cached_property
    def _density_blocks(self) -> TissueMap:
        return self.tissue.coarsen(_DENSITY_BLOCK_UM / self.pixel_size_um if self.pixel_size_um else 32)

    def _compute_radius_px(self, area_mm2: float) -> float | None:
        """Return the radius of a circle of `area_mm2`, or None if it does not fit in a 2-D image."""
        if not self.pixel_size_um or len(self.runs.shape) > 2:
            return None
        radius_px = math.sqrt(area_mm2 / math.pi) * 1000 / self.pixel_size_um
        return radius_px if all(compute_valid_centres(self.tissue.shape, radius_px).shape) else None

    def _find_hot_spots(self, area_mm2: float, max_count: int) -> list[HotSpot]:
        if not (radius_px := self._compute_radius_px(area_mm2)):
            return []
        if self.tissue.area_px < 0.9 * self.options.hot_spot_min_tissue * math.pi * radius_px**2:
            return []  # No circle can qualify, which saves a search for each small region.
        y, x = self.get_column("y_px"), self.get_column("x_px")
        return find_hot_spots(y, x, self.tissue, radius_px, max_count, self.options.hot_spot_min_tissue)

    @property
    def notes(self) -> list[Note]:
        options, hot_spot_count = self.options, len(self.hot_spots)
        if hot_spot_count == options.hot_spot_number or not (
            self._compute_radius_px(options.hot_spot_area_mm2) and self.tissue.area_px
        ):
            return []
        return [
            Note(
                "too_few_hot_spots",
                f"Hot spots: only {hot_spot_count} of {options.hot_spot_number} fit; each needs "
                f"{options.hot_spot_area_mm2:g} mm² with at least {options.hot_spot_min_tissue:.0%} tissue.",
            )
        ]

    @property
    def charts(self) -> list[Chart]:
        column, unit = ("um", "µm") if self.spacing_um else ("px", "pixels")
        diameters = self.get_column(f"equivalent_diameter_{column}")
        chart = make_distribution_chart("Vessel size", f"Equivalent diameter ({unit})", "Vessels", diameters)
        return [chart] if chart.has_points else []

    @property
    def summary_line(self) -> str:
        summary = self.summary
        count, density, hot_spot_count = (
            summary["count"],
            self.compute_density(summary["count"]),
            summary["hot_spot_count"],
        )
        parts = [f"{count} vessel{'' if count == 1 else 's'}"]
        if density is not None:
            parts.append(f"{density:.1f} {self.density_unit}")
        if self._is_fluorescence and (fraction := summary["area_fraction"]) is not None:
            parts.append(f"{fraction:.1%} of the {'volume' if self._is_stack else 'area'}")
        if hot_spot_count is not None:
            qualifier = "densest" if self.options.hot_spot_statistic == "max" else "mean hot-spot"
            parts.append(f"{round(hot_spot_count, 1):g} in the {qualifier} {self.options.hot_spot_area_mm2:g} mm²")
        return ", ".join(parts)
