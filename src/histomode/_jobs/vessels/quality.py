"""The notes on a count that is probably right but deserves a check."""

from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._core.options import format_option_name
from histomode._jobs.vessels.calibration import WEAK_STAIN_OD, VesselCalibration
from histomode._jobs.vessels.fluorescence import FluorescenceCalibration

_COARSE_PIXEL_UM = 1.5  # Coarser pixels are wider than a capillary's wall.
_NUCLEUS_WIDTHS_UM = (3.25, 6.5)  # Dense chromatin measures 3.5 to 5.2 µm across in sections of known scale.


def make_quality_notes(
    calibration: VesselCalibration | FluorescenceCalibration, objects: Array, tissue_px: int
) -> tuple[Note, ...]:
    """Return the notes on a count by the default method, given its vessel table and tissue area."""
    if isinstance(calibration, FluorescenceCalibration):
        return () if len(objects) else (Note("no_vessels", "No structure is brighter than the noise."),)
    if not tissue_px:
        return (Note("no_tissue", "No tissue was detected: the image appears to be blank glass."),)
    notes = {}
    if calibration.is_diffuse:
        notes["diffuse_stain"] = (
            "The stain is faint and diffuse, so it was treated as non-specific; if it marks vessels, "
            f"specify {format_option_name('cut_od')}, such as 0.15."
        )
    elif not len(objects):
        notes["no_vessels"] = "No stain is dense and large enough to be a vessel."
    elif calibration.stain_od < WEAK_STAIN_OD:
        notes["weak_stain"] = "The stain is weak, so faint vessels may be missed or fragmented."
    if not calibration.palette.has_nuclei:
        notes["no_nuclei"] = "No counterstained nuclei were detected, so the tissue area is uncertain."
    width_um, (low, high) = calibration.nucleus_width_um, _NUCLEUS_WIDTHS_UM
    if width_um and not low <= width_um <= high:
        notes["implausible_pixel_size"] = (
            f"At a pixel size of {calibration.pixel_size_um:g} µm the nuclei appear about "
            f"{width_um / (low * high) ** 0.5:.1f} times their usual size, so the pixel size is probably too "
            f"{'small' if width_um < low else 'large'}. Check it with a stage micrometer: a twofold error "
            "changes the density fourfold."
        )
    if calibration.pixel_size_um > _COARSE_PIXEL_UM:
        notes["coarse_pixels"] = (
            f"Pixels of {calibration.pixel_size_um:g} µm are wider than a capillary wall, so small vessels "
            "are missed; 20× or finer is best."
        )
    if 2 * objects["area_px"].sum() > tissue_px:
        notes["high_area_fraction"] = (
            "Vessels cover over half of the tissue; check that the stain marks endothelium only."
        )
    return tuple(Note(code, text) for code, text in notes.items())
