"""Estimation of the white point and the stain vectors, and classification of the staining."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._histology.deconvolution import (
    BLACK_OD,
    COLOUR_NOISE_OD,
    COUNTERSTAINS,
    DAB,
    FAST_RED,
    Colour,
    as_colour,
    compute_optical_density,
    make_unmixing_matrix,
    normalize_vector,
)
from histomode._histology.pixels import BLACK_LEVEL, Patch, choose_block_size, compute_sampling_stride, downsample_rgb
from histomode._histology.tissue import detect_tissue
from histomode._ndimage.morphology import dilate

type Staining = Literal["dab", "red", "h&e"]

_WHITE_QUANTILE = 0.99  # Even dense tissue has this many pixels in lumens and clefts.
_WARM_QUANTILE = 0.9  # Pixels above it contain a warm dye with almost no counterstain.
_MIN_GLASS_LEVEL = 200  # An image with pure white and no other pixel this bright has overexposed glass.
_MAX_NUCLEAR_BLUE_TO_RED = 0.9  # Ratio of densities. It is 1 in grey, and under 0.7 in counterstains.
_MIN_WARMTH_FRACTION = 0.3  # Of a pixel's density. The noise in a dark nucleus grows with its density.
MIN_STAIN_FRACTION = 0.002  # Of the pixels, for a stain to be present: about 60 nuclei per mm².
_MIN_RED_RESIDUAL = 0.1  # Residual over DAB, unmixed as H-DAB: up to 0.03 for DAB, and 0.5 for Fast Red.
_BLUE_GREEN_TO_RED = 1.1  # Green over red density of standard haematoxylin.
_PURPLE_GREEN_TO_RED = 1.15  # Nuclei in H&E exceed this, because they take up eosin too.
_MIN_EOSIN_OD = 0.02  # Median excess of green density in pale H&E. Immunostained tissue has up to 0.01.
_SUFFICIENT_EOSIN_OD = 0.05  # A red chromogen and a purple counterstain together give a lower median.
_MIN_EOSIN_UNIFORMITY = 0.17  # Median over peak excess. Eosin stains all tissue, and a chromogen a part.
# Collagen that is stained with eosin and saffron is orange. No mixture of DAB and haematoxylin absorbs
# both so little red and so little blue, and a red chromogen absorbs less blue.
_MAX_SAFFRON_RED_TO_GREEN, _SAFFRON_BLUE_TO_GREEN = 0.55, (0.85, 1.2)


@dataclass(frozen=True)
class Palette:
    """The colours of a section.

    Attributes
    ----------
    white : tuple of float
        The red, green and blue levels of bare glass, from 0 to 255.
    stain, counterstain : tuple of float
        Unit vectors of red, green and blue optical density. For H&E, `stain` is eosin.
    staining : {"dab", "red", "h&e"}
        The chromogen, or H&E. A section with only a counterstain is "dab".
    has_nuclei : bool
        Whether counterstained nuclei were detected. If not, `counterstain` is standard haematoxylin.
    """

    white: Colour
    stain: Colour
    counterstain: Colour
    staining: Staining
    has_nuclei: bool


def estimate_white_point(patches: Sequence[Patch]) -> Colour:
    """Return the median colour of the brightest 1% of the valid pixels: glass, or else lumens and clefts."""
    stride = compute_sampling_stride([rgb for rgb, _ in patches])
    pixels = np.concatenate([_sample_pixels(rgb, valid_mask, stride) for rgb, valid_mask in patches])
    brightness = pixels @ np.ones(3)
    # Software pads images with pure black or white. Where nothing else is bright, white is the glass.
    is_padding = (brightness == 3 * 255) | (brightness <= 3 * BLACK_LEVEL)
    if is_padding.all() or (brightness.max() == 3 * 255 and brightness[~is_padding].max() < 3 * _MIN_GLASS_LEVEL):
        return 255.0, 255.0, 255.0
    is_bright = ~is_padding & (brightness >= np.quantile(brightness[~is_padding], _WHITE_QUANTILE))
    return as_colour(np.median(pixels[is_bright], axis=0))


def estimate_palette(patches: Sequence[Patch], pixel_size_um: float) -> Palette:
    """Return the palette of `estimate_palette_and_tissue`."""
    return estimate_palette_and_tissue(patches, estimate_white_point(patches), pixel_size_um)[0]


def estimate_palette_and_tissue(
    patches: Sequence[Patch], white: Colour, pixel_size_um: float
) -> tuple[Palette, list[Array]]:
    """Estimate the colours of a section, and detect the tissue of each patch.

    Parameters
    ----------
    patches : sequence of (ndarray, ndarray or None)
        8-bit RGB pixels and their valid mask: one field, or samples of a slide that are 100 µm wide or more.
    white : tuple of float
        Their white point.
    pixel_size_um : float
        Their pixel size. About 1 µm is sufficient.
    """
    tissue_masks = map_threads(lambda patch: detect_tissue(*patch, white, pixel_size_um), patches)
    stride = compute_sampling_stride([rgb for rgb, _ in patches])
    samples = map_threads(
        lambda pair: _sample_patch(*pair, pixel_size_um, stride), zip(patches, tissue_masks, strict=True)
    )
    pixels, smooth_pixels, surroundings, is_tissue = map(np.concatenate, zip(*samples, strict=True))
    pixels, smooth_pixels, surroundings = (each.astype(np.float32) for each in (pixels, smooth_pixels, surroundings))
    # Contrast against the surroundings does not depend on uneven light, diffuse stain or the white point.
    nuclear = _estimate_nuclear_vector(compute_optical_density(pixels, surroundings))
    counterstain = nuclear or as_colour(normalize_vector(COUNTERSTAINS["haematoxylin"]))
    # Some haematoxylins are purple. Only green density beyond the nuclei's own is evidence of a red dye.
    green_to_red = max(counterstain[1] / counterstain[0], _BLUE_GREEN_TO_RED)
    warm = _estimate_warm_vector(compute_optical_density(smooth_pixels, surroundings), green_to_red)
    amount, _, residual = (warm or DAB) @ make_unmixing_matrix(DAB, COUNTERSTAINS["haematoxylin"])
    is_red = residual > _MIN_RED_RESIDUAL * amount
    densities = compute_optical_density(smooth_pixels[is_tissue], np.array(white, np.float32))
    is_he = _is_routine_stain(densities, green_to_red, is_red=is_red)
    staining: Staining = "h&e" if is_he else "red" if is_red else "dab"
    stain = DAB if staining == "dab" else warm if warm and is_red else FAST_RED
    return Palette(white, as_colour(normalize_vector(stain)), counterstain, staining, nuclear is not None), tissue_masks


def _sample_pixels(image: Array, valid_mask: Array | None, stride: int) -> Array:
    sample = image[::stride, ::stride]
    return sample.reshape(-1, *image.shape[2:]) if valid_mask is None else sample[valid_mask[::stride, ::stride]]


def _sample_patch(patch: Patch, tissue_mask: Array, pixel_size_um: float, stride: int) -> tuple[Array, ...]:
    """Sample the colours, their 2 × 2 means, the brightest block colour within two blocks, and the tissue mask."""
    rgb, valid_mask = patch
    block_size = choose_block_size(pixel_size_um)
    blocks = downsample_rgb(rgb, block_size)
    brightest = np.stack([dilate(blocks[..., channel], 2) for channel in range(3)], axis=2)
    rows, columns = (np.arange(0, length, stride) for length in rgb.shape[:2])
    sampled_mask = None if valid_mask is None else valid_mask[::stride, ::stride]
    sums = np.full((len(rows), len(columns), 3), 2, np.uint16)
    for y in rows & ~1, np.minimum(rows | 1, len(rgb) - 1):
        for x in columns & ~1, np.minimum(columns | 1, rgb.shape[1] - 1):
            sums += rgb.take(y, 0).take(x, 1)
    return (
        _sample_pixels(rgb, valid_mask, stride),
        _sample_pixels((sums >> 2).astype(np.uint8), sampled_mask, 1),
        _sample_pixels(brightest.take(rows // block_size, 0).take(columns // block_size, 1), sampled_mask, 1),
        _sample_pixels(tissue_mask, valid_mask, stride),
    )


def _estimate_nuclear_vector(contrast: Array) -> Colour | None:
    """Return the median hue of the pixels that absorb more red than blue, or None if there are too few."""
    strength = np.sqrt(np.square(contrast) @ np.ones(3, np.float32))
    red, _, blue = contrast.T
    is_nuclear = (strength > COLOUR_NOISE_OD) & (blue < _MAX_NUCLEAR_BLUE_TO_RED * red) & (red > 0) & (blue < BLACK_OD)
    if np.count_nonzero(is_nuclear) <= MIN_STAIN_FRACTION * len(contrast):
        return None
    # Pigment over blue cytoplasm is dark but nearly neutral, so the selection is by colour.
    blueness = red - blue
    return _compute_median_hue(contrast[is_nuclear & (blueness >= np.median(blueness[is_nuclear]))])


def _estimate_warm_vector(contrast: Array, green_to_red: float) -> Colour | None:
    """Return the median hue of the most strongly brown, red or pink pixels, or None if there are too few."""
    peak = np.maximum(contrast[:, 1], contrast[:, 2])
    warmth = peak - green_to_red * np.abs(contrast[:, 0])
    is_warm = warmth > np.maximum(COLOUR_NOISE_OD, _MIN_WARMTH_FRACTION * peak)
    if np.count_nonzero(is_warm) <= MIN_STAIN_FRACTION * len(contrast):
        return None
    return _compute_median_hue(contrast[is_warm & (warmth >= np.median(warmth[is_warm]))])


def _compute_median_hue(densities: Array) -> Colour:
    directions = densities / np.linalg.norm(densities, axis=1, keepdims=True)
    return as_colour(normalize_vector(np.median(directions, axis=0).clip(0)))


def _is_routine_stain(densities: Array, green_to_red: float, *, is_red: bool) -> bool:
    """Test whether a pink or orange dye covers the tissue, as eosin and saffron do. A chromogen is focal.

    Parameters
    ----------
    densities : ndarray
        The (n, 3) optical densities of tissue. They are relative to the white point, so a colour cast cancels.
    green_to_red : float
        The green over the red density of the nuclei.
    is_red : bool
        Whether the image contains a warm colour that is not DAB.
    """
    densities = densities[np.minimum(densities[:, 0], densities[:, 2]) < BLACK_OD]
    stained = densities[densities[:, 1] > COLOUR_NOISE_OD]
    if len(stained) <= MIN_STAIN_FRACTION * len(densities):
        return False
    if is_red and green_to_red > _PURPLE_GREEN_TO_RED:
        # The nuclei contain eosin too. With this evidence, the peak is ignored, since it may be blood,
        if np.median(_compute_eosin(densities, _BLUE_GREEN_TO_RED)) > _SUFFICIENT_EOSIN_OD:
            return True
        # and empty space such as fat or air is left out.
        densities, green_to_red = stained, _BLUE_GREEN_TO_RED
    if _is_uniform(_compute_eosin(densities, green_to_red)):
        return True
    warmth = stained[:, 1] - green_to_red * stained[:, 0]
    red, green, blue = np.median(stained[warmth >= np.quantile(warmth, _WARM_QUANTILE)], axis=0)
    min_blue, max_blue = _SAFFRON_BLUE_TO_GREEN
    return bool(red < _MAX_SAFFRON_RED_TO_GREEN * green and min_blue < blue / green < max_blue and _is_uniform(warmth))


def _compute_eosin(densities: Array, green_to_red: float) -> Array:
    """Return the green density that neither a counterstain nor DAB explains."""
    red, green, blue = densities.T
    return green - np.maximum(green_to_red * red, blue)


def _is_uniform(dye_densities: Array) -> bool:
    """Test whether the median pixel contains a dye, in an amount that is comparable with the peak."""
    # The peak lies within the sparsest chromogen that counts as present.
    median, peak = np.quantile(dye_densities, [0.5, 1 - MIN_STAIN_FRACTION / 2])
    return bool(median > max(_MIN_EOSIN_OD, _MIN_EOSIN_UNIFORMITY * peak))
