"""The options of the smooth job."""

from dataclasses import dataclass

from histomode._core.options import InputOptions, require_number


@dataclass(frozen=True, kw_only=True)
class SmoothOptions(InputOptions):
    """The options of `smooth`."""

    spatial_radius: float = 12.0
    """The window's radius in pixels. Along an axis with a coarser spacing it covers the same distance."""
    range_radius: float | None = None
    """Differences up to this are smoothed, and larger ones are edges. In the image's own units; by default
    15 for 8-bit images, and for others 15/255 of the range of values."""
    recursive: bool = False
    """Repeat the filter until the image's entropy converges, which leaves flat regions."""
    tolerance: float = 0.001
    """The recursion stops when a pass changes the entropy by no more than this, in bits."""
    max_passes: int = 500
    """The recursion stops after this many passes in any case, with a note."""
    channel: int | str | None = None
    """Smooth and keep only this channel, by index from 0 or by name."""
    join_channels: bool = False
    """Filter the channels together, as red, green and blue always are, so that they share their edges. By
    default each is filtered alone."""
    per_slice: bool = False
    """Keep the window within each slice of a stack."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("spatial_radius", self.spatial_radius, greater_than=0)
        require_number("range_radius", self.range_radius, greater_than=0)
        require_number("tolerance", self.tolerance, min_value=0)
        require_number("max_passes", self.max_passes, min_value=1, integer=True)
