"""The methods paragraph of a nucleus count."""

from histomode._jobs.nuclei.options import NucleusOptions
from histomode._jobs.nuclei.positivity import CHROMOGEN_THRESHOLD_OD, HOT_SPOT_COUNT


def describe_methods(options: NucleusOptions, modality: str) -> str:
    """Describe what `options` do to an image of `modality`."""
    size = "estimated in each image"
    if options.diameter_px or options.diameter_um:
        unit = "pixels" if options.diameter_px else "µm"
        size = f"set to {options.diameter_px or options.diameter_um:g} {unit}"
    is_brightfield = modality == "brightfield"
    training = "generated H&E and IHC images" if is_brightfield else "generated images, BBBC039 and DSB 2018"
    sentences = [
        f"The typical nucleus diameter was {size}, and the {modality} image was resampled accordingly. A small "
        f"convolutional network, fitted beforehand on {training}, predicted which pixels are nuclear and the "
        "centre of each one's nucleus, and pixels were grouped by those centres. Objects with a confidence "
        f"under {options.min_confidence:g} were excluded. Nuclei that touch the image border were "
        f"{'excluded' if options.exclude_border else 'counted'}."
    ]
    if is_brightfield:
        sentences.append("Stains were measured by colour deconvolution, and densities refer to the tissue area.")
    if options.marker is not None:
        threshold = "a threshold that was estimated from all nuclei of the run"
        if options.marker_threshold is not None or is_brightfield:
            value = CHROMOGEN_THRESHOLD_OD if options.marker_threshold is None else options.marker_threshold
            threshold = f"{value:g}"
        marker = f"channel {options.marker}" if str(options.marker).isdigit() else options.marker
        sentences.append(
            f"A nucleus was positive if its mean {'optical density' if is_brightfield else 'intensity'} of the "
            f"marker ({marker}), less the median of the surrounding background, exceeded {threshold}."
        )
    if options.marker is not None and is_brightfield:
        sentences.append(
            "The H-score graded nuclei at 0.2 and 0.4 above that threshold, and the hot spot was the most "
            f"positive group of {HOT_SPOT_COUNT} neighbouring nuclei."
        )
    return " ".join(sentences)
