"""The options of a vessel study that do not affect detection."""

from dataclasses import dataclass
from typing import Literal, get_args

from histomode._core.options import RegionOptions, require_choice, require_number

Statistic = Literal["max", "mean"]


@dataclass(frozen=True, kw_only=True)
class StudyOptions(RegionOptions):
    """The protocol of the hot spot and Chalkley-style counts."""

    hot_spot_area_mm2: float = 0.74
    """Area of a circular hot-spot field. Counts from different areas are not comparable."""
    hot_spot_number: int = 3
    """Number of hot spots. 0 turns hot spots and the Chalkley-style count off."""
    hot_spot_statistic: Statistic = "max"
    """Report the count of the densest hot spot, or the mean of all."""
    hot_spot_min_tissue: float = 0.5
    """Minimum tissue fraction of a hot spot, from 0 to 1."""
    chalkley_area_mm2: float = 0.196
    """Area of the circle of the Chalkley-style graticule."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hot_spot_area_mm2", "chalkley_area_mm2"):
            require_number(name, getattr(self, name), min_value=0.001, max_value=100)
        require_number("hot_spot_number", self.hot_spot_number, min_value=0, max_value=100, integer=True)
        require_choice("hot_spot_statistic", self.hot_spot_statistic, get_args(Statistic))
        require_number("hot_spot_min_tissue", self.hot_spot_min_tissue, min_value=0, max_value=1)
