"""Random arrangements of nuclei, and their stain density. Both modalities are rendered from these."""

import math
from dataclasses import dataclass

import numba
import numpy as np
from scipy import fft, ndimage

SIZE_PX = 224
# Columns of a geometry table. Radii are in pixels, and the harmonics deform the ellipse.
Y, X, LONG_RADIUS, SHORT_RADIUS, ANGLE, BEND, BLUNTNESS, PINCH, WAIST, HARMONICS = range(10)
HARMONIC_COUNT = 4
# Columns of an appearance table.
LEVEL, DOME, RIM, RIM_WIDTH, GRAIN, SPOT_GAIN, SPOT_COUNT, SPOT_SIGMA, HOLE_GAIN, HOLE_SIGMA, SOFTNESS = range(11)
LUMEN, EPITHELIUM, STROMA = range(3)


@dataclass(frozen=True)
class Scene:
    """Nuclei in a field: a `geometry` row and a compartment for each, and the map of the compartments."""

    geometry: np.ndarray
    nucleus_compartments: np.ndarray
    compartments: np.ndarray
    diameter: float


def sample_log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(math.log(low), math.log(high), size))


def make_noise(rng, sigma, stretch=1.0, angle=0.0):
    """Periodic Gaussian noise of unit variance, smoothed by `sigma`, and `stretch` times more along `angle`."""
    y, x = fft.fftfreq(SIZE_PX).astype("f4")[:, None], fft.rfftfreq(SIZE_PX).astype("f4")
    along, across = y * math.sin(angle) + x * math.cos(angle), y * math.cos(angle) - x * math.sin(angle)
    exponent = float(-2 * (math.pi * sigma) ** 2) * ((along * float(stretch)) ** 2 + across**2)
    gain = np.exp(np.maximum(exponent, -30))
    gain[0, 0] = 0
    noise = fft.irfft2(gain * rng.standard_normal((*gain.shape, 2), "f4").view("c8")[..., 0])
    return noise / noise.std()


def sample_geometry(rng, positions, diameter, spread, elongation, angles, roughness):
    """A geometry row for each of the (y, x) `positions`."""
    count = len(positions)
    radius = diameter / 2 * np.exp(rng.normal(0, spread, count).clip(-0.9, 0.75))
    stretch = np.sqrt(np.maximum(elongation * np.exp(rng.normal(0, 0.22, count)), 1))
    amplitudes = roughness * rng.exponential(1, (count, 1)).clip(0.3, 2.5) / np.repeat([1, 1.5, 2.2, 3.2], 2)
    harmonics = rng.normal(size=(count, 2 * HARMONIC_COUNT)) * amplitudes
    bend = rng.normal(0, 0.1 + 2 * roughness, count)
    bluntness = rng.uniform(-0.1, 0.55, count) * (stretch - 1).clip(0.2, 1)
    return np.column_stack(
        [positions, radius * stretch, radius / stretch, angles, bend, bluntness, np.zeros((count, 2)), harmonics]
    )


def make_culture(rng, diameter):
    """Cultured cells, from a few scattered ones to colonies and a confluent layer."""
    count = int(sample_log_uniform(rng, 0.04, 2.5) * (SIZE_PX / diameter) ** 2) + 1
    positions = rng.uniform(-5, SIZE_PX + 5, (count, 2))
    for index in np.flatnonzero(rng.random(count) < rng.uniform(0, 0.8)):
        direction = rng.normal(size=2)
        step = direction / np.hypot(*direction) * diameter * rng.uniform(0.65, 1.1)
        positions[index] = positions[rng.integers(index + 1)] + step
    elongation = rng.uniform(1.05, 1.8) if rng.random() < 0.9 else rng.uniform(1.8, 4)
    angles, roughness = rng.uniform(0, np.pi, count), sample_log_uniform(rng, 0.008, 0.06)
    geometry = sample_geometry(rng, positions, diameter, rng.uniform(0.06, 0.28), elongation, angles, roughness)
    is_lobed = rng.random(count) < rng.choice([0.03, 0.15, 0.5])
    lobes = rng.normal(size=(is_lobed.sum(), 2 * HARMONIC_COUNT)) * np.repeat([0.11, 0.07, 0.035, 0.02], 2)
    geometry[is_lobed, HARMONICS:] = lobes
    geometry[is_lobed, BEND] = rng.normal(0, 0.5, len(lobes))
    geometry[is_lobed, BLUNTNESS] = rng.uniform(0, 1.1, len(lobes))
    geometry[is_lobed, LONG_RADIUS] *= 1.15
    is_pinched = rng.random(count) < rng.choice([0.03, 0.12, 0.25])
    geometry[is_pinched, PINCH] = rng.uniform(0.15, 0.5, is_pinched.sum())
    geometry[is_pinched, WAIST] = rng.uniform(-0.5, 0.5, is_pinched.sum())
    geometry[is_pinched, LONG_RADIUS] *= 1.3
    geometry[rng.random(count) < 0.012, LONG_RADIUS : SHORT_RADIUS + 1] *= rng.uniform(1.4, 2)
    geometry = geometry[select_disjoint(geometry, np.full(count, rng.uniform(0.0, 0.25)))]
    return Scene(geometry, np.full(len(geometry), EPITHELIUM), np.full((SIZE_PX,) * 2, EPITHELIUM), diameter)


def make_tissue(rng, diameter, packing="any"):
    """Bands or sheets of epithelium between lumen and stroma. `packing` is "sparse", "any" or "dense"."""
    is_sparse = packing == "sparse"
    field = make_noise(rng, diameter * rng.uniform(1.2, 2.6))
    lower = rng.uniform(-1.6, 0.8) if rng.random() < 0.85 else 9
    upper = lower + rng.uniform(0.9, 3)
    compartments = np.where(field > upper, LUMEN, np.where(field > lower, EPITHELIUM, STROMA))
    normals = np.arctan2(*np.gradient(field))
    is_columnar = rng.random() < (0.3 if is_sparse else 0.6)
    min_density, max_density = {"sparse": (0.07, 7), "any": (0.45, 25), "dense": (1.5, 25)}[packing]
    tables, tolerances, kinds = [], [], []
    for compartment, density, scale, elongation, turn, disorder, tolerance in (
        (
            EPITHELIUM,
            sample_log_uniform(rng, 8 * min_density, max_density),
            rng.uniform(0.95, 1.2),
            rng.uniform(1.7, 3.8) if is_columnar else rng.uniform(1.1, 1.7),
            0,
            rng.uniform(0.05, 0.3) if is_columnar else rng.uniform(0.3, 2),
            rng.uniform(0.03, 0.3 if is_sparse else 0.5),
        ),
        (
            STROMA,
            sample_log_uniform(rng, min_density / 2, 2),
            0.85,
            rng.uniform(1.5, 4),
            np.pi / 2,
            rng.uniform(0.1, 0.8),
            0.1,
        ),
        (
            STROMA,
            sample_log_uniform(rng, min_density / 3, max_density / 5),
            rng.uniform(0.7, 1),
            1.25,
            0,
            2,
            rng.uniform(0, 0.25),
        ),
    ):
        positions = rng.uniform(-5, SIZE_PX + 5, (int(density * (SIZE_PX / diameter) ** 2), 2))
        index = tuple(positions.astype(int).clip(0, SIZE_PX - 1).T)
        inside = compartments[index] == compartment
        angles = (normals[index] + turn + rng.normal(0, disorder, len(positions)))[inside]
        spread, roughness = rng.uniform(0.1, 0.27), sample_log_uniform(rng, 0.015, 0.06)
        table = sample_geometry(rng, positions[inside], diameter * scale, spread, elongation, angles, roughness)
        # Later candidates are smaller, so they fill the gaps as the caps of sectioned nuclei do.
        table[:, LONG_RADIUS : SHORT_RADIUS + 1] *= np.linspace(1.08, rng.uniform(0.7, 1), len(table))[:, None]
        tables.append(table)
        tolerances += [tolerance] * len(table)
        kinds += [compartment] * len(table)
    geometry = np.concatenate(tables)
    selected = select_disjoint(geometry, np.array(tolerances, float))
    return Scene(geometry[selected], np.array(kinds, int)[selected], compartments, diameter)


@numba.njit(cache=True, fastmath=True)
def compute_radii(row, limit):
    """The corner of a nucleus's box, and the normalized radius of the box's pixels, which is 1 on the outline."""
    sine, cosine = math.sin(row[ANGLE]), math.cos(row[ANGLE])
    long, short = row[LONG_RADIUS], row[SHORT_RADIUS]
    height = (limit + 0.25) * math.hypot(long * sine, short * cosine) + 1
    width = (limit + 0.25) * math.hypot(long * cosine, short * sine) + 1
    top, left = max(int(row[Y] - height), 0), max(int(row[X] - width), 0)
    bottom, right = min(int(row[Y] + height) + 1, SIZE_PX), min(int(row[X] + width) + 1, SIZE_PX)
    radii = np.empty((max(bottom - top, 0), max(right - left, 0)), np.float32)
    for y in range(top, bottom):
        for x in range(left, right):
            u = ((y - row[Y]) * sine + (x - row[X]) * cosine) / long
            v = ((y - row[Y]) * cosine - (x - row[X]) * sine) / short + row[BEND] * (u * u - 0.25)
            if row[PINCH]:
                v /= 1 - row[PINCH] * math.exp(-(((u - row[WAIST]) / 0.22) ** 2))
            radius = math.sqrt(u * u + v * v) + 1e-6
            corner = (u * v / radius**2) ** 2
            direction = complex(u / radius, v / radius)
            power, outline = direction * direction, 1 + row[BLUNTNESS] * (corner - 0.12)
            for order in range(HARMONIC_COUNT):
                power *= direction
                outline += row[HARMONICS + 2 * order] * power.real + row[HARMONICS + 2 * order + 1] * power.imag
            radii[y - top, x - left] = radius / max(outline, 0.5)
    return top, left, radii


@numba.njit(cache=True)
def select_disjoint(geometry, tolerances):
    """Accept, in order, each nucleus of which earlier ones cover at most the fraction in `tolerances`."""
    occupied = np.zeros((SIZE_PX, SIZE_PX), np.bool_)
    selected = np.zeros(len(geometry), np.bool_)
    for index, row in enumerate(geometry):
        if occupied[min(max(int(row[Y]), 0), SIZE_PX - 1), min(max(int(row[X]), 0), SIZE_PX - 1)]:
            continue
        top, left, radii = compute_radii(row, 1.0)
        inside, window = radii < 1, occupied[top : top + radii.shape[0], left : left + radii.shape[1]]
        if inside.any() and (inside & window).sum() <= tolerances[index] * inside.sum():
            selected[index] = True
            window |= inside
    return selected


@numba.njit(cache=True, fastmath=True)
def render_nuclei(geometry, appearance, texture, gap, opacity, rng):
    """The stain density, the coverage from 0 to 1, and the labels.

    Neighbours flatten each other and stay `gap` radii apart; with a negative `gap` they overlap, and the upper
    one hides the fraction `opacity` of the lower one.
    """
    nearest = np.full((SIZE_PX, SIZE_PX), 2, np.float32)
    second = nearest.copy()
    boxes = [compute_radii(row, 1.6) for row in geometry]
    for top, left, radii in boxes:
        for y in range(top, top + radii.shape[0]):
            for x in range(left, left + radii.shape[1]):
                second[y, x] = min(second[y, x], max(nearest[y, x], radii[y - top, x - left]))
                nearest[y, x] = min(nearest[y, x], radii[y - top, x - left])
    density, coverage = np.zeros_like(nearest), np.zeros_like(nearest)
    labels = np.zeros(nearest.shape, np.int32)
    for index in rng.permutation(len(geometry)):
        (top, left, radii), style = boxes[index], appearance[index]
        if not radii.size:
            continue
        radius_px = math.sqrt(geometry[index, LONG_RADIUS] * geometry[index, SHORT_RADIUS])
        pattern = np.ones_like(radii)
        spot_count = rng.poisson(style[SPOT_COUNT])
        for spot in range(spot_count + rng.integers(1, 3)):
            gain, sigma = (
                (style[SPOT_GAIN], style[SPOT_SIGMA]) if spot < spot_count else (style[HOLE_GAIN], style[HOLE_SIGMA])
            )
            gain, sigma = gain * rng.uniform(0.4, 1), sigma * radius_px * rng.uniform(0.7, 1.3)
            for _ in range(40):
                row, column = rng.integers(0, radii.shape[0]), rng.integers(0, radii.shape[1])
                if radii[row, column] < (0.92 if spot < spot_count else 0.6):
                    extent = int(3 * sigma) + 1
                    for y in range(max(row - extent, 0), min(row + extent + 1, radii.shape[0])):
                        for x in range(max(column - extent, 0), min(column + extent + 1, radii.shape[1])):
                            pattern[y, x] += gain * math.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * sigma**2))
                    break
        shift, own_gap = rng.integers(0, SIZE_PX), gap + rng.normal(0, 0.03)
        slope_y, slope_x = rng.normal(0, 0.08 / radius_px), rng.normal(0, 0.08 / radius_px)
        for y in range(top, top + radii.shape[0]):
            for x in range(left, left + radii.shape[1]):
                radius = radii[y - top, x - left]
                if radius > 1.4:
                    continue
                other = second[y, x] if radius == nearest[y, x] else nearest[y, x]
                contact = 1 + own_gap + (radius - other) / 2
                # A smooth maximum rounds the corners of the flattened side.
                radius = max(radius, contact) + max(0.15 - abs(radius - contact), 0) ** 2 / 0.6
                alpha = min(max(0.5 + (1 - radius) / (style[SOFTNESS] + 1 / radius_px), 0), 1)
                value = 1 - style[DOME] * (1 - math.sqrt(max(1 - radius**2, 0.0)))
                value *= max(pattern[y - top, x - left], 0.05)
                value += style[RIM] * math.exp(-(((1 - style[RIM_WIDTH] - radius) / style[RIM_WIDTH]) ** 2))
                grain = style[GRAIN] * texture[(y + shift) % SIZE_PX, (x + 7 * shift) % SIZE_PX]
                value *= math.exp(grain + slope_y * (y - geometry[index, Y]) + slope_x * (x - geometry[index, X]))
                density[y, x] = density[y, x] * (1 - opacity * alpha) + style[LEVEL] * value * alpha
                coverage[y, x] = max(coverage[y, x], alpha)
                if radius < 1 or (radius < 1.05 and labels[y, x] == 0):
                    labels[y, x] = index + 1
    return density, coverage, labels


def render_scene(rng, geometry, appearance, gap=None):
    """Call `render_nuclei` with a random chromatin texture and, with no `gap`, a random kind of contact."""
    texture = make_noise(rng, rng.uniform(0.6, 1.5)) + rng.uniform(0, 1) * make_noise(rng, rng.uniform(1.5, 3.5))
    if gap is None:
        gap = rng.uniform(-0.04, 0.07) if rng.random() < 0.6 else rng.uniform(-0.4, -0.04)
    return render_nuclei(geometry, appearance, texture / texture.std(), gap, min(rng.uniform(0.5, 1.25), 1.0), rng)


def sample_particles(rng, count, diameter, elongation=1.3):
    """The density of `count` scattered, unlabelled particles of about `diameter` pixels, at level 1."""
    positions, angles = rng.uniform(0, SIZE_PX, (count, 2)), rng.uniform(0, np.pi, count)
    return render_particles(rng, sample_geometry(rng, positions, diameter, 0.2, elongation, angles, 0.06))


def render_particles(rng, geometry):
    """The density of uniform, unlabelled bodies, each at a level of up to 1."""
    count = len(geometry)
    appearance = np.tile([1, 0.3, 0, 0.1, 0.1, 0, 0, 0.1, 0, 0.1, 0.1], (count, 1))
    appearance[:, LEVEL] = rng.uniform(0.4, 1, count)
    return render_nuclei(geometry, appearance, np.zeros((SIZE_PX,) * 2, "f4"), -1.0, 0.8, rng)[0]


def expand_labels(labels, radius):
    """Grow the labels into the background by `radius` pixels, which is under 2."""
    footprint = np.hypot(*np.mgrid[-1:2, -1:2]) <= radius
    return np.where(labels > 0, labels, ndimage.grey_dilation(labels, footprint=footprint))
