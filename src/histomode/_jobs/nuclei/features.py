"""The network's input channels. The fitting script computes them with these same functions."""

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._ndimage.filters import apply_maximum_filter, apply_minimum_filter, blur_gaussian
from histomode._ndimage.resample import downsample, upsample

_BACKGROUND_BLOCK_PX = 4  # The background is smooth, so it is estimated on blocks of working pixels.
_BACKGROUND_SIGMA = 0.7  # In blocks. Keeps the opening out of the troughs of the noise.
_BACKGROUND_RADIUS = 7  # In blocks. The box is over four diameters wide, so it does not fit in an epithelium.
_DIM_GAIN = 16  # The second fluorescence channel is logarithmic down to this fraction of a nucleus's contrast.
_FLARE_LEVELS = 6  # Of 255. Bounds the optical density of black pixels, which is mostly noise.
DENSITY_FLOOR = 0.1  # Keeps the hue of nearly clear glass from being amplified noise.
_MIN_STAIN_LEVEL = 0.15  # Optical density. A field with nothing denser has no nuclei to normalize by.
# Haematoxylin absorbs less blue than this fraction of red, and chromogens absorb more. The gain makes the
# difference reach the red absorbance at the hue of haematoxylin.
_MAX_BLUE_RATIO, _BLUE_DEFICIT_GAIN = 0.9, 4


def subtract_background(plane: Array) -> Array:
    """Subtract the grey opening of a plane at the working scale, which follows slopes and haze."""
    blocks = blur_gaussian(downsample(plane, _BACKGROUND_BLOCK_PX), _BACKGROUND_SIGMA)
    opened = apply_maximum_filter(apply_minimum_filter(blocks, _BACKGROUND_RADIUS), _BACKGROUND_RADIUS)
    return plane - upsample(opened, _BACKGROUND_BLOCK_PX, plane.shape)


def compute_fluorescence_features(signal: Array) -> Array:
    """A nearly linear and a nearly logarithmic channel of `signal`, in which a typical nucleus is 1."""
    features = np.empty((2, *signal.shape), np.float32)
    for channel, gain, scale in zip(features, (1, _DIM_GAIN), (1.5, 0.4), strict=True):
        _prepare_arcsinh(signal.ravel(), np.float32(gain), channel.ravel())
        np.log(channel, out=channel)
        channel *= np.float32(scale)
    return features


@kernel
def _prepare_arcsinh(values: Array, gain: np.float32, arguments: Array) -> None:
    """Compute what arcsinh is the logarithm of. NumPy vectorizes its logarithm, but not its arcsinh."""
    one = np.float32(1)
    for index in range(len(values)):
        value = values[index] * gain
        magnitude = abs(value) + np.sqrt(value * value + one)
        arguments[index] = magnitude if value >= 0 else one / magnitude


def compute_absorbance(rgb: Array, white: Array) -> Array:
    """The natural-log optical density of (3, Y, X) `rgb` from 0 to 255, relative to the `white` point."""
    return np.log((white[:, None, None] + _FLARE_LEVELS).astype(np.float32) / (rgb + np.float32(_FLARE_LEVELS)))


def isolate_haematoxylin(absorbance: Array) -> Array:
    """The red absorbance of bluish pixels. It is 0 for eosin and chromogens, and reduced for carbon."""
    red, _, blue = absorbance
    return np.maximum(np.minimum(red, _BLUE_DEFICIT_GAIN * (red - _MAX_BLUE_RATIO * blue)), 0)


def measure_stain_level(haematoxylin: Array) -> float:
    """The level of the densest nuclei in the output of `isolate_haematoxylin`."""
    return max(float(np.quantile(haematoxylin, 0.99)), _MIN_STAIN_LEVEL)


def compute_brightfield_features(absorbance: Array, stain_level: float) -> Array:
    """The log of the total stain, two channels of hue that tell the stains apart, and the log of the relative level."""
    red, green, blue = absorbance
    total = np.maximum((red + green + blue) / 3, 0) + np.float32(DENSITY_FLOOR)
    hue_gain = 2 / total
    level = 1.8 * np.log(1 + np.maximum(red, 0) * (2 / stain_level))
    return np.stack([np.log(total) + 0.55, (red - green) * hue_gain, (green - blue) * hue_gain, level])
