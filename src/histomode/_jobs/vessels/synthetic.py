"""Synthetic immunostained fields with ground truth, for the demo, tests and benchmarks."""

import io
from dataclasses import dataclass, field

import numpy as np
import PIL.Image

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._histology.deconvolution import COUNTERSTAINS, DAB, Colour, normalize_vector

_NUCLEI_PER_MM2 = 5500
_GRANULES_PER_MM2 = 150
_EOSIN = (0.09, 0.95, 0.28)
_MAX_PLACEMENT_ATTEMPTS = 30
_PSF_SIGMA_UM = 0.35  # Standard deviation of the blur of a 20× objective.


@dataclass(frozen=True, kw_only=True)
class Staining:
    """The appearance of a synthetic field. Densities are decimal optical densities."""

    stain: Colour = DAB
    counterstain: Colour = COUNTERSTAINS["haematoxylin"]
    stain_od: float = 0.8
    """The density of a typical wall. Single vessels range from 0.7 to 1.2 times this."""
    counterstain_od: float = 0.5
    """The density of a typical nucleus."""
    background_od: float = 0.04
    """The maximum density of diffuse, non-specific stain."""
    vessels_per_mm2: float = 220.0
    wall_um: float = 2.0
    max_radius_um: float = 30.0
    clearance_um: float = 4.0
    """The minimum distance between two vessels."""
    broken_fraction: float = 0.3
    """The fraction of walls that have one to three gaps."""
    gap_um: float = 4.0
    unevenness: float = 0.0
    """The fraction of its density that a wall loses at its faintest."""
    leucocytes_per_mm2: float = 0.0
    """The density of nuclei in the lumens."""
    trabeculae_per_mm2: float = 0.0
    """The density of islands of tissue that a sinusoid encloses. The sinusoid is one vessel."""
    eosin_od: float = 0.0
    """The density of eosin in the stroma."""
    white: Colour = (246.0, 245.0, 243.0)
    shading: float = 0.06
    """The fraction of the illumination lost in the darkest corner."""
    noise_levels: float = 2.0
    jpeg_quality: int | None = None


@dataclass(frozen=True, eq=False)
class SyntheticField:
    """An RGB `image` with its pixel size, and the `labels` of its true vessels, lumens included."""

    image: Image
    labels: Array = field(repr=False)

    @property
    def count(self) -> int:
        """The true number of vessels."""
        return int(self.labels.max())


def make_stained_field(
    seed: int = 0, shape: tuple[int, int] = (768, 1024), pixel_size_um: float = 0.5, staining: Staining | None = None
) -> SyntheticField:
    """Render vessels, nuclei, stroma and stain granules as a brightfield image of size `shape`."""
    staining = staining or Staining()
    section = _Section(np.random.default_rng(seed), shape, pixel_size_um, staining)
    area_mm2 = shape[0] * shape[1] * pixel_size_um**2 / 1e6
    for _ in range(round(staining.trabeculae_per_mm2 * area_mm2)):
        section.add_trabecula()
    # Place large vessels first, while there is free space.
    for size in np.sort(section.random.random(round(staining.vessels_per_mm2 * area_mm2)))[::-1]:
        section.add_vessel(size)
    for _ in range(round(_NUCLEI_PER_MM2 * area_mm2)):
        section.add_nucleus()
    for _ in range(round(_GRANULES_PER_MM2 * area_mm2)):
        section.add_granule()
    for _ in range(round(staining.leucocytes_per_mm2 * area_mm2)):
        section.add_leucocyte()
    image = Image(section.render_rgb(), "YXS", (pixel_size_um, pixel_size_um), "synthetic")
    return SyntheticField(image, section.labels)


def vary_staining(seed: int) -> Staining:
    """Sample a staining from the range that laboratories and cameras produce."""
    random = np.random.default_rng([seed, 1])

    def perturb_colour(colour: Colour, sigma: float) -> Colour:
        red, green, blue = np.abs(colour + random.normal(0, sigma, 3)).tolist()
        return red, green, blue

    stain_od = float(np.exp(random.uniform(np.log(0.35), np.log(1.3))))
    return Staining(
        stain=perturb_colour(DAB if random.random() < 0.5 else (0.41, 0.56, 0.72), 0.03),
        counterstain=perturb_colour(list(COUNTERSTAINS.values())[seed % 2], 0.04),
        stain_od=stain_od,
        counterstain_od=random.uniform(0.2, 0.9),
        background_od=random.uniform(0, 0.12),
        vessels_per_mm2=random.uniform(80, 400),
        wall_um=random.uniform(1.3, 3),
        max_radius_um=random.uniform(15, 60),
        clearance_um=random.uniform(2.5, 8),
        broken_fraction=random.uniform(0, 0.7),
        gap_um=random.uniform(2, 7),
        white=(random.uniform(225, 252), random.uniform(220, 250), random.uniform(200, 250)),
        shading=random.uniform(0, 0.3),
        noise_levels=random.uniform(1, 5),
        jpeg_quality=int(random.integers(65, 95)) if random.random() < 0.6 else None,
    )


class _Section:
    """The concentration maps of both stains in a section under construction."""

    def __init__(self, random: np.random.Generator, shape: tuple[int, int], pixel_um: float, staining: Staining):
        self.random, self.shape, self.pixel_um, self.staining = random, shape, pixel_um, staining
        self.labels = np.zeros(shape, np.int32)
        self.stain, self.nuclei, self.lumen, self.leucocytes = np.zeros((4, *shape), np.float32)
        self.occupied = np.zeros(shape, bool)
        self.count = 0
        self.orientation = 0.8 * self._sample_noise(120) + random.uniform(0, np.pi)
        self.cellularity = self._sample_noise(60)

    def add_vessel(self, size: float) -> None:
        """Add a ring, or a collapsed capillary if `size` (0 to 1) is small, at a free location."""
        random, staining = self.random, self.staining
        is_ring = size > 0.35
        radius = 4.5 * (staining.max_radius_um / 4.5) ** (((size - 0.35) / 0.65) ** 2)
        elongation = random.uniform(1, 1.6) if is_ring else random.uniform(1, 2.3)
        radius = radius if is_ring else random.uniform(2.6, 4.2)
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            box, along, across = self._sample_location(1.3 * radius * elongation + staining.clearance_um + 2)
            across = across - random.uniform(-0.25, 0.25) * along**2 / (radius * elongation)
            angle = np.arctan2(across * elongation, along / elongation)
            level = (
                np.hypot(along / elongation, across * elongation) / (1 + 0.07 * self._sample_harmonics(angle)) - radius
            )
            depth = -level / np.maximum(np.hypot(*np.gradient(level, self.pixel_um)), 0.2)
            inside = depth > 0
            is_complete = inside.any() and not (inside[[0, -1]].any() or inside[:, [0, -1]].any())
            if is_complete and not (inside & self.occupied[box]).any():
                break
        else:
            return
        thickness = min(staining.wall_um, radius / elongation / 2) * (1 + 0.25 * self._sample_harmonics(angle))
        lumen = self._compute_coverage(depth - thickness) * is_ring
        wall = self._compute_coverage(depth) - lumen
        if is_ring and random.random() < staining.broken_fraction:
            # The gaps remove at most a quarter of the wall.
            gaps = min(int(random.integers(1, 4)), max(1, int(1.5 * radius / staining.gap_um)))
            for phase in random.random() + (np.arange(gaps) + random.uniform(0, 0.5, gaps)) / gaps:
                index = np.argmax(wall * np.cos(angle - 2 * np.pi * phase))
                distance = np.hypot(along - along.flat[index], across - across.flat[index])
                wall *= self._compute_coverage(distance - min(staining.gap_um, 1.2 * radius) / 2)
        if staining.unevenness:
            wall *= 1 - staining.unevenness * (0.5 + self._sample_harmonics(angle)).clip(0, 1)
        strength = staining.stain_od * random.uniform(0.7, 1.2)
        self.stain[box] += strength * wall * (1 + 0.15 * self._sample_harmonics(angle) * is_ring)
        self.lumen[box] += lumen
        self.occupied[box] |= depth > -staining.clearance_um
        self.count += 1
        self.labels[box][inside] = self.count

    def add_trabecula(self) -> None:
        """Add a closed, collapsed sinusoid with tissue inside it, if a random location is free."""
        radius, width = self.random.uniform(20, 40), 2 * self.staining.wall_um
        box, along, across = self._sample_location(1.3 * radius + width + self.staining.clearance_um)
        radii = radius * (1 + 0.1 * self._sample_harmonics(np.arctan2(across, along)))
        depth = width / 2 - np.abs(np.hypot(along, across) - radii)
        if not (self.occupied[box] & (depth > 0)).any():
            self.stain[box] += self.staining.stain_od * self._compute_coverage(depth)
            self.occupied[box] |= np.hypot(along, across) < radii + width / 2 + self.staining.clearance_um
            self.count += 1
            self.labels[box][depth > 0] = self.count

    def add_leucocyte(self) -> None:
        """Add a small round nucleus, if a random location is inside a lumen."""
        box, along, across = self._sample_location(4)
        coverage = self._compute_coverage(2.8 - np.hypot(along, across))
        if (coverage <= self.lumen[box]).all():
            self.leucocytes[box] = np.maximum(self.leucocytes[box], coverage)

    def add_nucleus(self) -> None:
        """Add a round nucleus in cellular tissue, or an elongated one in stroma."""
        box, along, across = self._sample_location(8)
        is_round = self.cellularity[box].flat[0] > -0.3
        elongation = self.random.uniform(1, 1.25) if is_round else self.random.uniform(1.3, 1.9)
        radius = self.random.uniform(2.6, 4.2) if is_round else self.random.uniform(2, 3)
        depth = radius - np.hypot(along / elongation, across * elongation)
        coverage = self._compute_coverage(depth)
        overlaps = (coverage * (self.nuclei[box] + self.lumen[box] > 0)).sum() > 0.15 * coverage.sum()
        if not overlaps and (is_round or self.random.random() < 0.6):
            edge_gain = 1 + 0.3 * np.exp(-depth.clip(0))
            self.nuclei[box] = np.maximum(self.nuclei[box], coverage * edge_gain * self.random.uniform(0.6, 1.2))

    def add_granule(self) -> None:
        """Add a stain granule that is too small to be a vessel."""
        box, along, across = self._sample_location(6)
        distance = np.hypot(along, across)
        if not (self.occupied[box] & (distance < 2)).any():
            self.stain[box] += self.staining.stain_od * self._compute_coverage(self.random.uniform(0.4, 1.3) - distance)
            self.occupied[box] |= distance < 4

    def render_rgb(self) -> Array:
        """Apply the Beer-Lambert law, shading, optical blur, sensor noise and compression."""
        staining, tissue = self.staining, 1 - self.lumen
        fibres = np.exp(-2 * self._sample_noise(7) ** 2)
        cytoplasm = (0.13 + 0.04 * self.cellularity + 0.07 * fibres + 0.025 * self._sample_noise(1.2)).clip(0.02)
        counter = (
            staining.counterstain_od * tissue * (cytoplasm + self.nuclei * (0.85 + 0.15 * self._sample_noise(0.9)))
        )
        counter += staining.counterstain_od * self.leucocytes
        diffuse = staining.background_od * (0.5 + 0.25 * self._sample_noise(35)).clip(0, 1) * (0.7 + 0.3 * fibres)
        brown = self.stain * (1 + 0.14 * self._sample_noise(1.0)) + diffuse * tissue
        density = brown[..., None] * normalize_vector(staining.stain) + counter[..., None] * normalize_vector(
            staining.counterstain
        )
        density += (staining.eosin_od * tissue * (0.7 + 0.5 * fibres))[..., None] * normalize_vector(_EOSIN)

        y, x = (np.linspace(0, 1, length) - self.random.random() for length in self.shape)
        falloff = y[:, None] ** 2 + x**2
        intensity = (1 - staining.shading * falloff / falloff.max())[..., None] * staining.white * 10**-density
        outer_weight = min((_PSF_SIGMA_UM / self.pixel_um) ** 2 / 2, 1 / 3)
        for _ in range(2):
            padded = np.concatenate([intensity[:1], intensity, intensity[-1:]])
            intensity = (outer_weight * (padded[:-2] + padded[2:]) + (1 - 2 * outer_weight) * intensity).swapaxes(0, 1)
        intensity = intensity + self.random.normal(0, staining.noise_levels, intensity.shape)
        rgb = np.ascontiguousarray(np.rint(intensity).clip(0, 255), np.uint8)
        return rgb if staining.jpeg_quality is None else compress_as_jpeg(rgb, staining.jpeg_quality)

    def _sample_location(self, radius_um: float) -> tuple[tuple[slice, slice], Array, Array]:
        """Return a box around a random point, and its coordinates in µm along and across `orientation`."""
        y, x = self.random.random(2) * self.shape
        radius_px = radius_um / self.pixel_um + 1
        rows, columns = (
            slice(max(int(centre - radius_px), 0), min(int(centre + radius_px) + 1, length))
            for centre, length in zip((y, x), self.shape, strict=True)
        )
        dy = (np.arange(rows.start, rows.stop)[:, None] - y) * self.pixel_um
        dx = (np.arange(columns.start, columns.stop) - x) * self.pixel_um
        angle = self.orientation[int(y), int(x)] + self.random.normal(0, 0.35)
        return ((rows, columns), dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle))

    def _compute_coverage(self, depth_um: Array) -> Array:
        """Return the fraction of each pixel that a shape covers, from its signed depth in the shape."""
        return (depth_um / self.pixel_um + 0.5).clip(0, 1)

    def _sample_harmonics(self, angle: Array) -> Array:
        """Return a smooth random function of `angle`, within about ±1."""
        return 0.4 * np.sum([np.cos(frequency * angle + self.random.uniform(0, 7)) for frequency in (2, 3, 5)], axis=0)

    def _sample_noise(self, scale_um: float) -> Array:
        """Return noise with a correlation length of `scale_um` and a standard deviation near 1."""
        coarse = [int(length * self.pixel_um / scale_um) + 2 for length in self.shape]
        values = PIL.Image.fromarray(self.random.standard_normal(coarse, np.float32))
        return np.asarray(values.resize(self.shape[::-1], PIL.Image.Resampling.BICUBIC))


def compress_as_jpeg(rgb: Array, quality: int) -> Array:
    """Return `rgb` after a JPEG round trip at `quality`."""
    stream = io.BytesIO()
    PIL.Image.fromarray(rgb).save(stream, "JPEG", quality=quality)
    return np.array(PIL.Image.open(stream))
