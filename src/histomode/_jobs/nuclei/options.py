"""The options of the nuclei job."""

from dataclasses import dataclass
from typing import Literal, get_args

from histomode._core.errors import InputError
from histomode._core.options import RegionOptions, format_option_name, require_choice, require_number
lazy from histomode._core.image import Image

Modality = Literal["auto", "fluorescence", "brightfield"]

# A smaller nucleus is indistinguishable from a hot pixel. A ring wider than the limit would leave a tile's halo.
_LIMITS_PX = {"diameter": (3.0, None), "ring_width": (1.0, 100.0)}


@dataclass(frozen=True, kw_only=True)
class NucleusOptions(RegionOptions):
    """The options of `count_nuclei`."""

    modality: Modality = "auto"
    """Whether nuclei are bright (fluorescence) or stained (brightfield: H&E or IHC, in colour or grey). By
    default it is recognised from the image."""
    channel: int | str | None = None
    """The fluorescence channel that shows the nuclei, by name or by index from 0. By default, the only non-empty
    one besides the marker's, or the one named after a DNA stain, such as DAPI or Hoechst."""
    marker: int | str | None = None
    """Classify nuclei as positive or negative for this marker: a fluorescence channel's name or index, or the
    chromogen of a brightfield image, DAB or red."""
    marker_threshold: float | None = None
    """The background-corrected mean intensity, or optical density, above which a nucleus is positive. By default
    it is estimated from all nuclei of the run, and for a chromogen it is 0.2."""
    ring_width_px: float | None = None
    """Also measure each channel in a cytoplasmic ring of this width around each nucleus, in pixels."""
    ring_width_um: float | None = None
    """The width of that ring in µm, for images whose pixel size is known."""
    diameter_px: float | None = None
    """Diameter of a typical nucleus in pixels. By default it is estimated from the image."""
    diameter_um: float | None = None
    """Diameter of a typical nucleus in µm, for images whose pixel size is known."""
    z_step_um: float | None = None
    """Distance between the planes of a stack in µm. It overrides the one in the file."""
    min_confidence: float = 0.5
    """Exclude objects of lower confidence, from 0 to 1. Lower it to keep more small or dim objects."""
    exclude_border: bool = False
    """Exclude nuclei that touch the left, right, top or bottom edge of the image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("modality", self.modality, get_args(Modality))
        for name in ("channel", "marker"):
            if not isinstance(getattr(self, name), str):
                require_number(name, getattr(self, name), min_value=0, integer=True)
        require_number("marker_threshold", self.marker_threshold)
        if self.marker_threshold is not None and self.marker is None:
            raise InputError(f"{format_option_name('marker_threshold')} needs {format_option_name('marker')}")
        require_number("z_step_um", self.z_step_um, greater_than=0)
        require_number("min_confidence", self.min_confidence, min_value=0, max_value=1)
        for name, (low, high) in _LIMITS_PX.items():
            length_px, length_um = getattr(self, f"{name}_px"), getattr(self, f"{name}_um")
            require_number(f"{name}_px", length_px, min_value=low, max_value=high)
            require_number(f"{name}_um", length_um, greater_than=0)
            if length_px is not None and length_um is not None:
                raise InputError(
                    f"specify either {format_option_name(f'{name}_px')} or {format_option_name(f'{name}_um')}, not both"
                )


def get_pixel_size_um(image: Image) -> float | None:
    """Return the spacing along X, which may be known when that along Z is not."""
    return dict(zip(image.spatial_axes, image.spacing_um or (), strict=False)).get("X")


def resolve_length_px(options: NucleusOptions, name: str, image: Image) -> float | None:
    """Return the option "diameter" or "ring_width" in pixels, in whichever unit it was specified, or None."""
    length_um, pixel_size_um = getattr(options, f"{name}_um"), get_pixel_size_um(image)
    if length_um is None:
        return getattr(options, f"{name}_px")
    if pixel_size_um is None:
        raise InputError(
            f"{format_option_name(f'{name}_um')} needs the pixel size, which the image does not store; "
            f"specify {format_option_name('pixel_size_um')}, or {format_option_name(f'{name}_px')} instead"
        )
    (low, high), length_px = _LIMITS_PX[name], length_um / pixel_size_um
    if not low <= length_px <= (high or length_px):
        limit = f"at least {low:g}" if length_px < low else f"at most {high:g}"
        raise InputError(
            f"{format_option_name(f'{name}_um')} is {length_px:.3g} pixels; "
            f"it must be {limit}, so check it and the pixel size"
        )
    return length_px
