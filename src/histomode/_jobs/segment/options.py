"""The options of the segment job."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from histomode._core.errors import InputError
from histomode._core.options import ObjectOptions, format_option_name, require_choice, require_number
from histomode._methods.thresholds.names import MAX_CHANNELS, MAX_CLASSES, Method, require_method

_OBJECT_OPTIONS = ("object_class", "min_size_px", "min_diameter_um", "split_touching", "exclude_border", "imagej_rois")


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(ObjectOptions):
    """The options of `segment`."""

    classes: int | Literal["auto"] = "auto"
    """The number of classes, from 1 to 256. auto counts the clusters in the histogram."""
    method: Method = "optimal"
    """The thresholding method. optimal, slmhq, som, cm and otsu support any number of classes; the others
    produce two."""
    refine: Literal["none", "mixture", "relax"] = "none"
    """mixture moves the thresholds to the decision boundaries of a fitted normal mixture. relax then also
    relabels each pixel from its neighbours, which removes noise.
    """
    relax_strength: float = 8.0
    """The total weight of a pixel's neighbours in relaxation, in nats. Lower values keep finer detail."""
    mean_shift_radius: float | None = None
    """Smooth first, by one mean-shift pass of this radius in pixels."""
    range_radius: float | None = None
    """The mean-shift range radius, in the image's units. By default 15/255 of the intensity range."""
    channel: int | str | None = None
    """The channel, by index from 0 or by name. By default an RGB image's brightness, or the only channel."""
    channels: Sequence[int | str] | None = None
    """2 to 4 channels to segment together, by index from 0 or by name."""
    mask: str | Path | None = None
    """An image of the same shape. Pixels where it is 0 are excluded and get the label 0."""
    per_slice: bool = False
    """Fit separate thresholds for each slice of a stack."""
    try_all: bool = False
    """Also draw the result of every method side by side, as methods.png."""
    z_step_um: float | None = None
    """Distance between the planes of a stack in µm. It overrides the one in the file."""
    objects: bool = False
    """Label, count and measure the connected objects of one class."""
    object_class: int | None = None
    """The class that forms the objects. By default the brightest; 1 is the darkest."""
    min_size_px: int = 4
    """Exclude objects with fewer pixels or voxels."""
    min_diameter_um: float | None = None
    """Also exclude objects with a smaller equivalent diameter, in µm."""
    split_touching: bool = False
    """Split objects at their necks, by a watershed of the distance transform."""
    exclude_border: bool = False
    """Exclude objects that touch the left, right, top or bottom edge of the image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.classes, str) and self.classes != "auto":
            name = format_option_name("classes")
            raise InputError(f"{name} is {self.classes!r}; it must be auto, or from 1 to {MAX_CLASSES}")
        require_choice("refine", self.refine, ("none", "mixture", "relax"))
        require_method(self.method, self.fixed_classes)
        require_number("relax_strength", self.relax_strength, min_value=0)
        require_number("mean_shift_radius", self.mean_shift_radius, greater_than=0)
        require_number("range_radius", self.range_radius, greater_than=0)
        if self.range_radius is not None and self.mean_shift_radius is None:
            raise InputError(f"{format_option_name('range_radius')} requires {format_option_name('mean_shift_radius')}")
        require_number("z_step_um", self.z_step_um, greater_than=0)
        require_number(
            "object_class", self.object_class, min_value=1, max_value=self.fixed_classes or MAX_CLASSES, integer=True
        )
        require_number("min_size_px", self.min_size_px, min_value=0, integer=True)
        require_number("min_diameter_um", self.min_diameter_um, greater_than=0)
        for name in _OBJECT_OPTIONS:
            if not self.objects and getattr(self, name) != getattr(SegmentOptions, name):
                raise InputError(f"{format_option_name(name)} requires {format_option_name('objects')}")
        if self.channels is not None:
            self._normalise_channels(self.channels)

    def _normalise_channels(self, channels: Any) -> None:
        """Store `channels` as a tuple. One string may list them, separated by commas."""
        listed = tuple(channels) if isinstance(channels, Iterable) and not isinstance(channels, str) else (channels,)
        if len(listed) == 1 and isinstance(listed[0], str):
            listed = tuple(name.strip() for name in listed[0].split(","))
        if not 2 <= len(listed) <= MAX_CHANNELS or not all(isinstance(one, str | Integral) for one in listed):
            name = format_option_name("channels")
            raise InputError(f"{name} is {channels!r}; it must list 2 to {MAX_CHANNELS} names or indices")
        for name in ("channel", "method", "try_all"):
            if getattr(self, name) != getattr(SegmentOptions, name):
                raise InputError(f"{format_option_name(name)} cannot be combined with {format_option_name('channels')}")
        object.__setattr__(self, "channels", tuple(one if isinstance(one, str) else int(one) for one in listed))

    @property
    def fixed_classes(self) -> int | None:
        """The number of classes, or None for auto."""
        return None if isinstance(self.classes, str) else self.classes
