"""The options of the brain job."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from histomode._core.errors import InputError
from histomode._core.options import InputOptions, format_option_name, require_choice, require_number

Contrast = Literal["auto", "T1", "T2", "PD", "FLAIR"]


@dataclass(frozen=True, kw_only=True)
class BrainOptions(InputOptions):
    """The options of `segment_brain`."""

    mask: str | Path | None = None
    """A brain mask in the scan's space. By default the brain is extracted from a whole head. For many scans,
    use a manifest with a mask column."""
    contrast: Contrast | str = "auto"
    """T1, T2, PD or FLAIR. With auto, it is taken from the file's BIDS name or detected in the image."""
    spacing_mm: tuple[float, ...] | None = None
    """Voxel size in mm: one number, or one for each axis of the array. For a slice, a third number is its
    thickness. It overrides the size in the file."""
    channel: int | str | None = None
    """The channel to segment, by name or by index from 0, if the file has several."""

    def __post_init__(self) -> None:
        super().__post_init__()
        contrast = str(self.contrast or "auto").upper().removesuffix("W").replace("AUTO", "auto")
        object.__setattr__(self, "contrast", contrast)
        require_choice("contrast", contrast, get_args(Contrast))
        if self.spacing_mm is not None:
            spacing = tuple(self.spacing_mm) if isinstance(self.spacing_mm, Iterable) else (self.spacing_mm,)
            if not 1 <= len(spacing) <= 3 or any(size is None for size in spacing):
                raise InputError(
                    f"{format_option_name('spacing_mm')} is {self.spacing_mm!r}; specify one to three numbers"
                )
            for size in spacing:
                require_number("spacing_mm", size, greater_than=0)
            object.__setattr__(self, "spacing_mm", tuple(float(size) for size in spacing))
