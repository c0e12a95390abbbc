"""The types of what a vessel result stores."""

from typing import Any, NotRequired, TypedDict


class TotalColumns(TypedDict):
    """The statistics of all the tissue."""

    count: int
    density_per_mm2: float | None
    tissue_area_mm2: float | None
    vessel_area_mm2: float | None
    area_fraction: float | None
    stained_area_fraction: float | None
    density_per_mm3: NotRequired[float | None]
    tissue_volume_mm3: NotRequired[float | None]
    vessel_volume_mm3: NotRequired[float | None]


class NetworkColumns(TypedDict):
    """The statistics of the skeleton, and of the distance from the tissue to the nearest vessel."""

    skeleton_length_mm: float | None
    skeleton_length_px: float | None
    length_density_per_mm: NotRequired[float | None]
    length_density_per_mm2: NotRequired[float | None]
    branch_point_count: int | None
    mean_distance_um: float | None
    mean_distance_px: float | None
    p95_distance_um: float | None
    p95_distance_px: float | None


class DetectionColumns(TypedDict, total=False):
    """How the vessels were detected. Results of format 1 have none of these columns."""

    modality: str
    chromogen: str
    threshold_od: float
    threshold_intensity: float


class HotSpotColumns(TypedDict):
    """The hot-spot and Chalkley-style statistics, each with its protocol."""

    hot_spot_count: float | None
    hot_spot_density_per_mm2: float | None
    hot_spot_protocol: str | None
    chalkley_count: float | None
    chalkley_protocol: str | None


class SizeColumns(TypedDict):
    """The number of vessels in each class of equivalent diameter."""

    vessels_under_10_um: int | None
    vessels_10_to_20_um: int | None
    vessels_20_to_50_um: int | None
    vessels_50_to_100_um: int | None
    vessels_from_100_um: int | None


SIZE_BOUNDS_UM = (10, 20, 50, 100)
SIZE_COLUMNS = tuple(SizeColumns.__annotations__)


class VesselSummary(TotalColumns, HotSpotColumns, SizeColumns, NetworkColumns, DetectionColumns):
    """The job's columns of ``summary.csv``."""

    median_diameter_um: float | None
    pixel_size_um: float | None


class VesselDetails(TypedDict):
    """The estimates and tables in ``result.json``."""

    calibration: dict[str, Any] | None
    entropies: list[float]
    hot_spots: list[dict[str, Any]]
    chalkley: list[dict[str, Any]]
    slide: NotRequired[dict[str, int]]
    tissue_px_by_frame: NotRequired[list[int]]
    frames: NotRequired[list[dict[str, Any]]]
    regions: NotRequired[list[dict[str, Any]]]
