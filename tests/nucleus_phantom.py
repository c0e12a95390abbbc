"""Synthetic fluorescence and brightfield images of nuclei, with their true labels."""

from collections.abc import Sequence

import numpy as np

from histomode._core.arrays import Array
from histomode._ndimage.filters import apply_minimum_filter, blur_gaussian

_ATTEMPTS_PER_NUCLEUS = 60


def make_nuclei(
    shape: Sequence[int] = (384, 512),
    count: int = 60,
    diameter: float | Sequence[float] = 24.0,
    *,
    elongation: float = 1.5,
    overlap: float = 0.0,
    brightness: Sequence[float] = (700, 1000, 1300),
    texture: float = 0.08,
    blur: float = 0.04,
    noise: float = 15.0,
    seed: int = 0,
) -> tuple[Array, Array]:
    """Draw up to `count` random ellipses on a background of 200; return the float32 image and the labels.

    Parameters
    ----------
    diameter : float or sequence of float
        In pixels, for all axes or for each.
    elongation : float
        The maximum ratio of length to width.
    overlap : float
        The maximum fraction of a nucleus that earlier nuclei may occlude.
    brightness : sequence of float
        Intensities, assigned to the nuclei cyclically.
    texture : float
        The relative standard deviation of the intensity within a nucleus.
    blur, noise : float
        The Gaussian sigma in diameters, and the standard deviation of the additive noise.
    """
    rng = np.random.default_rng(seed)
    diameters = np.broadcast_to(diameter, len(shape)).astype(float)
    labels = np.zeros(shape, np.int32)
    placed_count = 0
    for _ in range(count * _ATTEMPTS_PER_NUCLEUS):
        if placed_count == count:
            break
        margin = np.minimum(diameters / 2, np.array(shape) / 2)
        centre = rng.uniform(margin, shape - margin)
        axis_scale = np.sqrt(rng.uniform(1, elongation))
        max_radius = 0.6 * axis_scale * diameters
        corner = np.maximum(centre - max_radius, 0).astype(int)
        window = labels[tuple(map(slice, corner, (centre + max_radius + 1).astype(int), strict=False))]
        *z, y, x = ((np.indices(window.shape).T + corner + 0.5 - centre) / diameters).T
        rotated = (x + 1j * y) * np.exp(1j * rng.uniform(0, np.pi))
        squared_radius = (rotated.real / axis_scale) ** 2 + (rotated.imag * axis_scale) ** 2 + sum(z) ** 2
        inside = squared_radius < rng.uniform(0.43, 0.57) ** 2
        if inside.any() and (window[inside] > 0).mean() <= overlap:
            placed_count += 1
            window[inside & (window == 0)] = placed_count
    texture_field = blur_gaussian(rng.standard_normal(shape, np.float32), diameters / 25)
    intensity = np.append(0, np.resize(brightness, placed_count))[labels] * np.exp(
        texture * texture_field / texture_field.std()
    )
    return 200 + blur_gaussian(intensity, blur * diameters) + noise * rng.standard_normal(shape, np.float32), labels


def make_section(shape=(300, 400), count=120, diameter=15, *, eosin=0.0, dab=(0,), is_vesicular=False):
    """Return an RGB section with fibrous stroma, and its labels. Nuclei take the densities `dab` in turn."""
    _, labels = make_nuclei(shape, count, diameter)
    rng = np.random.default_rng(0)
    fibres, grain = (blur_gaussian(rng.standard_normal(shape, np.float32), sigma) for sigma in ((1, 8), 1))
    stroma = (1 + 0.25 * fibres / fibres.std()) * (labels == 0)
    chromatin = (labels > 0) * np.exp(0.12 * grain / grain.std())
    if is_vesicular:
        chromatin *= np.where(apply_minimum_filter(labels, 1) > 0, 0.35, 0.9)
    layers = (
        (0.55 * chromatin + 0.06 * stroma, (0.65, 0.70, 0.29)),
        (eosin * (stroma + 0.4 * (labels > 0)), (0.07, 0.99, 0.11)),
        (np.append(0, np.resize(dab, labels.max()))[labels], (0.27, 0.57, 0.78)),
    )
    density = sum(blur_gaussian(amount, diameter / 25)[..., None] * vector for amount, vector in layers)
    light = 240 * 10**-density
    light[:3, :] = 240  # A cleft, from which the white point is measured.
    return rng.normal(light, 1.5).clip(0, 255).astype(np.uint8), labels
