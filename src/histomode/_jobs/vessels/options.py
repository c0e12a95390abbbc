"""The options of the vessel count."""

from dataclasses import dataclass
from typing import Literal, get_args

from histomode._core.errors import InputError
from histomode._core.options import format_option_name, require_choice, require_number
from histomode._jobs.vessels.study_options import StudyOptions
lazy from histomode._histology.deconvolution import DAB, FAST_RED

Method = Literal["auto", "recursive", "graph", "otsu"]
Modality = Literal["auto", "brightfield", "fluorescence"]
Chromogen = Literal["auto", "dab", "red"]
Counterstain = Literal["auto", "haematoxylin", "methyl-green"]

PAPER_RADIUS_PX = 12


@dataclass(frozen=True, kw_only=True)
class VesselOptions(StudyOptions):
    """The options of vessel detection."""

    modality: Modality = "auto"
    """brightfield needs colour and a pixel size. fluorescence needs neither, and accepts stacks. auto treats
    bright structures on a dark background as fluorescence."""
    chromogen: Chromogen = "auto"
    """The vessel stain in brightfield. auto recognizes DAB and red chromogens by their colour."""
    channel: int | str | None = None
    """The fluorescence channel that shows the vessels, by name or by index from 0. By default, the only
    non-empty one, or the one named after a vessel marker, such as CD31 or lectin."""
    z_step_um: float | None = None
    """Distance between the planes of a stack in µm. It overrides the one in the file."""
    method: Method = "auto"
    """auto is the default method of the modality. recursive, graph and otsu are the methods of
    Rodríguez (2008), which detect dark vessels in grey levels and in pixels."""
    counterstain: Counterstain = "auto"
    """The nuclear stain. auto measures its colour in the image."""
    stain_vector: tuple[float, float, float] | None = None
    """Red, green and blue optical densities of the vessel stain. It overrides the chromogen."""
    counterstain_vector: tuple[float, float, float] | None = None
    """Red, green and blue optical densities of the counterstain. It overrides the counterstain's name."""
    cut_od: float | None = None
    """Threshold: the optical density above background that a vessel must reach. By default estimated."""
    min_size_um: float = 3.5
    """Stain with less area than a disc of this diameter is ignored."""
    spatial_radius: float | None = None
    """Mean-shift radius h_s in pixels. For recursive and graph the default is 12. auto applies mean shift
    only if a radius is specified."""
    range_radius: float | None = None
    """Mean-shift radius h_r. For auto it is an optical density, such as 0.04. For recursive and graph it
    is in grey levels: 15 of 255 by default."""
    tolerance: float = 0.001
    """recursive: stop when a pass changes the entropy by no more than this many bits."""
    logarithm: float = 70.0
    """recursive: the parameter of the logarithm that precedes thresholding."""
    min_region_px: int = 40
    """graph: regions of fewer pixels (M) are dropped."""
    gaussian_px: float = 0.0
    """otsu: standard deviation of a Gaussian blur before thresholding."""
    opening_px: int = 0
    """otsu: radius of an opening after thresholding."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("method", self.method, get_args(Method))
        require_choice("modality", self.modality, get_args(Modality))
        require_choice("chromogen", self.chromogen, get_args(Chromogen))
        require_number("z_step_um", self.z_step_um, greater_than=0)
        if self.modality == "fluorescence" and self.method != "auto":
            raise InputError(
                f"{format_option_name('method')} {self.method} detects dark vessels; omit it for fluorescence"
            )
        require_choice("counterstain", self.counterstain, get_args(Counterstain))
        for name in ("stain_vector", "counterstain_vector"):
            self._check_vector(name)
        require_number("cut_od", self.cut_od, min_value=0.02, max_value=1.5)
        require_number("min_size_um", self.min_size_um, min_value=0, max_value=1000)
        require_number("spatial_radius", self.spatial_radius, min_value=1, max_value=100)
        require_number(
            "range_radius", self.range_radius, greater_than=0, max_value=1 if self.method == "auto" else None
        )
        require_number("tolerance", self.tolerance, greater_than=0)
        require_number("logarithm", self.logarithm, greater_than=0)
        require_number("min_region_px", self.min_region_px, min_value=0, integer=True)
        require_number("gaussian_px", self.gaussian_px, min_value=0, max_value=100)
        require_number("opening_px", self.opening_px, min_value=0, max_value=100, integer=True)

    @property
    def assumed_stain_vector(self) -> tuple[float, float, float]:
        """The vector of the vessel stain, as far as it is known before the image is measured."""
        return self.stain_vector or (FAST_RED if self.chromogen == "red" else DAB)

    def _check_vector(self, name: str) -> None:
        vector = getattr(self, name)
        if vector is None:
            return
        values = tuple(vector) if hasattr(vector, "__iter__") else ()
        for value in values:
            require_number(name, value, min_value=0)
        if len(values) != 3 or None in values or not any(values):
            raise InputError(f"{format_option_name(name)} is {vector!r}; expected 3 densities (R, G, B), not all 0")
        object.__setattr__(self, name, tuple(float(value) for value in values))
