"""Convert lengths to µm, and distinguish calibrations from default print resolutions."""

import math

UM_PER_INCH = 25_400.0

# The default print and screen resolutions that programs write are all coarser than this.
_MAX_GENERIC_SPACING_UM = 10.0
# Converters copy these defaults into calibration fields.
_PRINT_RESOLUTIONS_DPI = (72, 96, 150, 300)

_UNIT_NAMES = {
    1e-6: "pm picometer",
    1e-4: "å angstrom",
    1e-3: "nm nanometer",
    1.0: r"um µm μm \u00b5m micron micrometer",
    1e3: "mm millimeter",
    1e4: "cm centimeter",
    1e6: "m meter",
    UM_PER_INCH: "in inch inches",
}
_UM_PER_UNIT = {name: scale for scale, names in _UNIT_NAMES.items() for name in names.split()}


def convert_to_um(length: float | str | None, unit: str | None) -> float | None:
    """Convert `length` to µm. Return None if it is absent or zero, or if `unit` is not a unit of length."""
    name = str(unit).strip().lower().replace("metre", "meter")
    scale = _UM_PER_UNIT.get(name) or _UM_PER_UNIT.get(name.removesuffix("s") if len(name) > 3 else name)
    return float(length) * scale if length and scale else None


def parse_generic_resolution(pixels_per_unit_xy: tuple[float, float], unit: str | None) -> dict[str, float | None]:
    """Return the X and Y spacing in µm from a generic resolution tag, or {} if it is not a calibration."""
    spacing = [convert_to_um(1 / count, unit) if count > 0 else None for count in pixels_per_unit_xy]
    if all(size is not None and size < _MAX_GENERIC_SPACING_UM for size in spacing):
        return dict(zip("XY", spacing, strict=True))
    return {}


def is_print_resolution(spacing_um: float | None) -> bool:
    return any(math.isclose((spacing_um or 0) * dpi, UM_PER_INCH, rel_tol=2e-4) for dpi in _PRINT_RESOLUTIONS_DPI)
