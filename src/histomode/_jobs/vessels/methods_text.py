"""The methods paragraph of a vessel count."""

from histomode._jobs.vessels.calibration import MAX_THRESHOLD_OD, MIN_THRESHOLD_OD
from histomode._jobs.vessels.options import PAPER_RADIUS_PX, VesselOptions

_CHROMOGENS = {"auto": "the chromogen (DAB or red, recognized by its colour)", "dab": "DAB", "red": "the red chromogen"}


def describe_methods(options: VesselOptions, *, is_fluorescence: bool) -> str:
    """Return the description of the detection method, for the methods section of a paper."""
    if is_fluorescence:
        return (
            "In each plane, the background was estimated as the local mean outside the vessels, alternating "
            "with a threshold above it that followed the noise and the vessels' global and local contrast. "
            "Regions that exceeded five times the noise were kept, the inside of rings was filled, and each "
            "connected region counted as one vessel. The whole image was taken as tissue."
        )
    if options.method == "auto":
        return _describe_default(options)
    is_opened = options.method == "otsu" and options.opening_px > 0
    opening = f", and opened with a radius of {options.opening_px} pixels" if is_opened else ""
    return (
        f"Images were converted to grey levels. {_describe_filter(options)} They were binarized at the "
        f"two-class threshold of least squared error, which is Otsu's (Wang et al., 1997){opening}. "
        "Each dark connected component counted as one vessel, no lumen was filled, and the whole field "
        "counted as tissue."
    )


def _describe_default(options: VesselOptions) -> str:
    stain = (
        f"a stain of colour {_format_vector(options.stain_vector)}"
        if options.stain_vector
        else _CHROMOGENS[options.chromogen]
    )
    counterstain = options.counterstain.replace("-", " ")
    if options.counterstain_vector:
        counterstain = f"a counterstain of colour {_format_vector(options.counterstain_vector)}"
    elif options.counterstain == "auto":
        counterstain = "a counterstain whose colour was measured in the image"
    low, high = MIN_THRESHOLD_OD, MAX_THRESHOLD_OD
    threshold = f"half of the wall density (limited to {low} to {high} OD, and raised for faint, diffuse stain)"
    if options.cut_od:
        threshold = f"a threshold of {options.cut_od:g} OD"
    is_filtered = options.spatial_radius is not None or options.range_radius is not None
    smoothing = "two passes of mean shift (after Rodríguez, 2008) and a Gaussian" if is_filtered else "a Gaussian"
    return (
        "The white point and the tissue were detected in each image, and colour deconvolution separated "
        f"{stain} from {counterstain}; pigment and ink were rejected by their hue. The optical density (OD) "
        f"of the stain above its surroundings was smoothed by {smoothing}. Vessels had to exceed the local "
        f"mean stain by {threshold}, and their walls were followed along fainter ridges. Lumens were filled "
        "unless they were packed with cells, wall fragments were joined, touching vessels were split at "
        f"their necks, and stain with less area than a disc of {options.min_size_um:g} µm was ignored."
    )


def _describe_filter(options: VesselOptions) -> str:
    if options.method == "otsu":
        if not options.gaussian_px:
            return "As in the baseline of Rodríguez (2008), they were not filtered."
        return (
            "As in the baseline of Rodríguez (2008), they were blurred by a Gaussian of "
            f"{options.gaussian_px:g} pixels."
        )
    range_text = f"{options.range_radius:g} grey levels" if options.range_radius else "15/255 of their range"
    filtered = (
        "Following Rodríguez (2008), they were filtered by mean shift with a spatial radius of "
        f"{options.spatial_radius or PAPER_RADIUS_PX:g} pixels and a range radius of {range_text}"
    )
    if options.method == "graph":
        return (
            f"{filtered}. Neighbouring regions within the range radius were merged, and regions under "
            f"{options.min_region_px} pixels were removed."
        )
    return (
        f"{filtered}, until a pass changed the entropy by no more than {options.tolerance:g} bits, and then "
        f"passed through a logarithm with the parameter {options.logarithm:g}."
    )


def _format_vector(densities: tuple[float, ...]) -> str:
    return f"({', '.join(f'{density:g}' for density in densities)})"
