"""Generated brightfield fields: H&E and IHC sections with stroma, collagen, fat, blood and glass."""

import io

import numpy as np
import scenes
from PIL import Image
from scenes import SIZE_PX, make_noise, sample_log_uniform
from scipy.ndimage import gaussian_filter, map_coordinates


def step_smoothly(values, width):
    """A step from 0 to 1 at value 0, about `width` wide."""
    return (0.5 + values / float(width)).clip(0, 1)


def make_fractal_noise(rng, sigma):
    noise = make_noise(rng, sigma) + rng.uniform(0.3, 1) * make_noise(rng, sigma * 2.5)
    return noise / noise.std()


def make_fibres(rng):
    """Wavy parallel fibres, as noise of unit variance."""
    angle, stretch = rng.uniform(0, np.pi), rng.uniform(3, 12)
    noise = make_noise(rng, rng.uniform(0.7, 1.6), stretch, angle)
    noise += rng.uniform(0, 1) * make_noise(rng, rng.uniform(2, 4), stretch, angle)
    warp = [make_noise(rng, 30) * rng.uniform(3, 14) + make_noise(rng, 8) * rng.uniform(0, 2.5) for _ in "yx"]
    return map_coordinates(noise / noise.std(), np.indices(noise.shape) + warp, order=1, mode="reflect")


def make_fat(rng, diameter):
    """The mask of the empty interiors of fat cells, which thin walls separate."""
    centres = rng.uniform(-30, SIZE_PX + 30, (rng.integers(4, 12), 2, 1, 1)).astype("f4")
    points = np.indices((SIZE_PX,) * 2, "f4") + 2 * np.array([make_noise(rng, 9), make_noise(rng, 9)])
    nearest, second = np.sort(np.sqrt(((points - centres) ** 2).sum(axis=1)), axis=0)[:2]
    wall = rng.uniform(1, 5) * np.exp(0.5 * make_noise(rng, 12)) + (nearest / (diameter * rng.uniform(1.5, 3))) ** 4
    return step_smoothly(second - nearest - wall, 2)


def make_vessels(rng, diameter):
    """The density of stained vessel walls: rings and strands of uneven width, each a contour of smooth noise."""
    sigma = diameter * sample_log_uniform(rng, 0.35, 1.4)
    field = make_noise(rng, sigma, rng.uniform(1, 2.5), rng.uniform(0, np.pi)) + 0.04 * make_noise(rng, 2.5)
    distance = np.abs(field - rng.uniform(0.3, 1.5)) / (np.hypot(*np.gradient(field)) + 0.15 / sigma)
    half_width = diameter * rng.uniform(0.04, 0.17) * np.exp(0.4 * make_noise(rng, diameter / 2))
    walls = step_smoothly(half_width - distance, 2) + rng.uniform(0, 0.4) * np.exp(-distance / (3 * half_width))
    return walls * (1 + 0.5 * make_fractal_noise(rng, rng.uniform(2, 8))).clip(0)


def sample_appearance(rng, scene):
    """An appearance row for each nucleus. Epithelial ones may be vesicular: pale, with a rim and nucleoli."""
    count = len(scene.geometry)
    vesicular_fraction = rng.choice([0, 0.3, 0.95], p=[0.3, 0.25, 0.45])
    is_vesicular = rng.random(count) < vesicular_fraction * np.where(
        scene.nucleus_compartments == scenes.STROMA, 0.4, 1
    )
    u = rng.uniform
    solid = [
        1,
        u(0, 0.5),
        u(0, 0.3),
        u(0.08, 0.16),
        u(0.04, 0.25),
        u(0, 0.7),
        5,
        0.11,
        u(-0.6, 0.4),
        0.25,
        u(0.03, 0.25),
    ]
    vesicular = [
        u(0.25, 0.7),
        u(0, 0.2),
        u(0.3, 1.6),
        u(0.06, 0.14),
        u(0.15, 0.45),
        u(0.3, 1.8),
        u(2, 9),
        u(0.06, 0.11),
        u(0, 3),
        u(0.1, 0.2),
        u(0.02, 0.12),
    ]
    appearance = np.where(is_vesicular[:, None], vesicular, solid) * np.exp(rng.normal(0, 0.22, (count, len(solid))))
    is_cleared = rng.random(count) < rng.choice([0.01, 0.15])
    appearance[is_cleared, scenes.HOLE_GAIN], appearance[is_cleared, scenes.HOLE_SIGMA] = -1.5, 0.35
    area = scene.geometry[:, scenes.LONG_RADIUS] * scene.geometry[:, scenes.SHORT_RADIUS] / (scene.diameter / 2) ** 2
    appearance[:, scenes.LEVEL] *= area ** -rng.uniform(0, 0.35)  # Small nuclei are denser.
    return appearance


def make_cytoplasm(rng, scene, coverage):
    """The densities of cytoplasm and of collagen, each about 1 where present, and the cell borders."""
    diameter = scene.diameter
    proximity = gaussian_filter(coverage, diameter * rng.uniform(0.2, 0.45))
    granules = make_fractal_noise(rng, sample_log_uniform(rng, 0.7, 3))
    is_epithelium = gaussian_filter((scene.compartments == scenes.EPITHELIUM).astype("f4"), 2)
    is_stroma = gaussian_filter((scene.compartments == scenes.STROMA).astype("f4"), 2)
    cells = step_smoothly(proximity * np.exp(0.25 * granules) - rng.uniform(0.08, 0.35), rng.uniform(0.04, 0.3))
    cells = np.maximum(cells * rng.uniform(0.3, 1), is_epithelium * min(rng.uniform(0.2, 2), 1))
    cytoplasm = cells * np.exp(
        rng.uniform(0.04, 0.35) * granules
        + rng.uniform(0.05, 0.4) * make_noise(rng, diameter * rng.uniform(0.15, 0.45))
    )
    if rng.random() < 0.5:  # Cells with sharp borders, some of them sectioned beside their nucleus.
        bodies = scene.geometry[rng.random(len(scene.geometry)) < rng.uniform(0.2, 0.9)]
        bodies[:, :2] += rng.normal(0, diameter / 7, (len(bodies), 2))
        bodies[:, scenes.LONG_RADIUS : scenes.SHORT_RADIUS + 1] *= rng.uniform(1.2, 2, (len(bodies), 2))
        bodies[:, scenes.HARMONICS :] += rng.normal(0, 0.04, (len(bodies), 2 * scenes.HARMONIC_COUNT))
        profiles = scenes.sample_particles(rng, rng.integers(1, 30), diameter * rng.uniform(0.6, 1.3), 1.7)
        cell_bodies = np.maximum(scenes.render_particles(rng, bodies), profiles) * np.exp(0.12 * granules)
        cytoplasm = np.maximum(cytoplasm * rng.uniform(0.3, 1), cell_bodies * rng.uniform(1, 1.7))
    cytoplasm *= 1 + rng.uniform(0, 1) * proximity
    borders = np.exp(-((make_noise(rng, diameter * rng.uniform(0.25, 0.6)) / rng.uniform(0.08, 0.25)) ** 2))
    cytoplasm *= 1 + rng.uniform(-0.9, 0.6) * borders * (rng.random() < 0.5)
    fibres = make_fibres(rng) if rng.random() < 0.8 else make_fractal_noise(rng, rng.uniform(1, 3))
    collagen = (
        is_stroma
        * np.exp(rng.uniform(0, 0.3) * make_noise(rng, 2.5, 3, rng.uniform(0, 3)))
        * (1 + rng.uniform(0.15, 0.6) * fibres).clip(0)
        * (1 - 0.7 * cells)
    )
    collagen *= np.exp(rng.uniform(0, 0.4) * make_noise(rng, diameter))
    intact = np.ones_like(coverage)
    if rng.random() < 0.7:  # Vacuoles, and the tears of frozen sections.
        tears = make_fractal_noise(rng, sample_log_uniform(rng, 1.5, 7)) + rng.uniform(0, 3) * proximity
        intact -= rng.uniform(0.7, 1) * step_smoothly(rng.uniform(-1.6, 0.5) - tears, rng.uniform(0.3, 1.5))
    if rng.random() < 0.25:  # Retraction halos.
        intact *= 1 - step_smoothly(gaussian_filter(coverage, 2.5) + 0.1 * granules - 0.2, 0.3) * rng.uniform(0.3, 0.9)
    return cytoplasm * intact, collagen * intact, borders


def sample_stain(rng, red, green, blue):
    """A unit vector of optical densities, each component uniform in its (low, high) range."""
    vector = np.array([rng.uniform(*limits) for limits in (red, green, blue)], "f4")
    return vector / np.linalg.norm(vector)


def stain_he(rng, scene, chromatin, coverage, cytoplasm, collagen):
    """The (density, stain vector) layers of an H&E section."""
    haematoxylin = sample_stain(rng, (0.45, 0.72), (0.66, 0.82), (0.22, 0.45))
    eosin = sample_stain(rng, (0.03, 0.28), (0.85, 0.95), (0.12, 0.55))
    fibre_stain = eosin if rng.random() < 0.6 else sample_stain(rng, (0.02, 0.2), (0.7, 0.9), (0.35, 1.0))
    level = sample_log_uniform(rng, 0.7, 3.4)
    outside = 1 - coverage * rng.uniform(0.3, 1)
    basophilia = rng.uniform(0.03, 0.2 + 0.06 * level) * level
    layers = [
        (
            level * chromatin + basophilia * (cytoplasm + rng.uniform(0, 0.6) * collagen) * (1 - 0.8 * coverage),
            haematoxylin,
        ),
        (level * sample_log_uniform(rng, 0.06, 0.45) * (cytoplasm * outside + rng.uniform(0, 0.8) * coverage), eosin),
        (level * sample_log_uniform(rng, 0.12, 0.7) * collagen * outside, fibre_stain),
    ]
    if rng.random() < 0.25:
        blood = scenes.sample_particles(rng, rng.integers(3, 50), scene.diameter * rng.uniform(0.5, 0.85))
        layers.append(
            (
                blood * (1 - coverage) * level * rng.uniform(0.3, 0.8),
                sample_stain(rng, (0.02, 0.2), (0.8, 0.9), (0.35, 0.7)),
            )
        )
    return layers


def stain_ihc(rng, scene, chromatin, coverage, cytoplasm, collagen, labels, borders, is_faint):
    """The (density, stain vector) layers of a section with DAB in nuclei, in cytoplasm or on membranes.

    With `is_faint`, the counterstain is weak, and a diffuse background lowers its contrast further.
    """
    haematoxylin = sample_stain(rng, (0.6, 0.85), (0.45, 0.85), (0.1, 0.6))
    if rng.random() < (0.65 if is_faint else 0.2):  # Faded, or photographed with little saturation.
        haematoxylin = sample_stain(rng, (0.48, 0.62), (0.58, 0.68), (0.42, 0.62))
    dab = sample_stain(rng, (0.18, 0.48), (0.48, 0.62), (0.66, 0.92))
    if rng.random() < 0.12:  # A red chromogen.
        dab = sample_stain(rng, (0.1, 0.4), (0.8, 0.9), (0.35, 0.6))
    level = sample_log_uniform(rng, *((0.16, 0.6) if is_faint else (0.25, 1.9)))
    is_positive = rng.random(labels.max() + 1) < rng.choice([0, rng.uniform(0.05, 0.6), 0.95], p=[0.4, 0.5, 0.1])
    strengths = is_positive * sample_log_uniform(rng, 0.8, 4.5) * np.exp(rng.normal(-0.2, 0.55, len(is_positive)))
    strengths[0] = 0
    positive = gaussian_filter(strengths[labels].astype("f4"), 0.9)
    if rng.random() < 0.5:  # The precipitate is coarse, with clear holes and a ragged outline.
        warp = [make_noise(rng, 2.2) * rng.uniform(0.3, 1.3) for _ in "yx"]
        positive = map_coordinates(positive, np.indices(positive.shape) + warp, order=1, mode="reflect")
        clumps = make_fractal_noise(rng, rng.uniform(1.2, 2.4)) + rng.uniform(0.2, 1.5)
        positive *= 0.2 + 1.3 * step_smoothly(clumps, rng.uniform(0.8, 2.5))
    chromogen = positive * (0.3 + 0.7 * chromatin) * np.exp(rng.uniform(0, 0.55) * make_fractal_noise(rng, 1.5))
    tissue = (cytoplasm + rng.uniform(0.3, 1.2) * collagen) * (1 - 0.8 * coverage)
    chromogen += tissue * level * sample_log_uniform(rng, 0.01, 0.3) + coverage * level * rng.uniform(0, 0.5) ** 2
    if rng.random() < 0.3:
        pattern = cytoplasm * (borders if rng.random() < 0.5 else 0.5) + collagen * borders * rng.integers(2)
        chromogen += pattern * (1 - coverage) * step_smoothly(make_noise(rng, 20), 1) * rng.uniform(0.3, 2)
    if rng.random() < (0.1 if is_positive.any() else 0.7):
        chromogen += make_vessels(rng, scene.diameter) * (1 - 0.8 * coverage) * rng.uniform(0.6, 3)
    elif rng.random() < 0.2:  # A cytoplasmic marker in the epithelium.
        is_epithelium = gaussian_filter((scene.compartments == scenes.EPITHELIUM).astype("f4"), 1.5)
        chromogen += is_epithelium * cytoplasm * (1 - rng.uniform(0.5, 1) * coverage) * rng.uniform(0.4, 2)
    counterstain = level * (
        chromatin * (1 - rng.uniform(0, 0.9) * positive.clip(0, 1)) + rng.uniform(0.04, 0.4) * tissue
    )
    background = is_faint * rng.uniform(0, 0.3) * np.exp(rng.uniform(0, 0.3) * make_noise(rng, scene.diameter))
    background *= gaussian_filter(3 * (cytoplasm + collagen + coverage), scene.diameter / 5).clip(0, 1)
    return [(counterstain, haematoxylin), (chromogen, dab), (background, sample_stain(rng, *[(0.48, 0.68)] * 3))]


def photograph(rng, layers, diameter, blur_range):
    """The RGB image of stain `layers` after blur, flare, sharpening and noise, and its white point.

    `blur_range` has the limits of the blur's sigma, in diameters.
    """
    density = sum(amount.astype("f4")[..., None] * vector for amount, vector in layers)
    sigma = diameter * sample_log_uniform(rng, *blur_range)
    flare = 0.06 * rng.random() ** 2
    light = gaussian_filter(np.exp(-density), (sigma, sigma, 0)) * (1 - flare) + flare
    grey = light.mean(axis=2, keepdims=True)
    chroma = gaussian_filter(light - grey, (*[rng.uniform(0.3, 2)] * 2, 0)) * rng.uniform(0.75, 1.2)
    if rng.random() < 0.4:
        grey += rng.uniform(0.3, 1.5) * (grey - gaussian_filter(grey, (1.8, 1.8, 0)))
    white = rng.uniform(215, 255)
    noise = rng.standard_normal(light.shape, "f4") * sample_log_uniform(rng, 0.5, 5)
    if rng.random() < 0.3:  # The colour noise of a camera, whose pixels are coarse beside a nucleus.
        sigma = rng.uniform(0.8, 2)
        noise += np.stack([make_noise(rng, sigma) for _ in "rgb"], axis=-1) * rng.uniform(0, (2, 1.5, 4.5))
    # A field with no glass makes the estimated white point too dark.
    estimate = white * np.quantile(light[::4, ::4], 0.99, axis=(0, 1)) ** rng.uniform(0, 1)
    if rng.random() < 0.12:  # Uneven light and diffuse stain, which the white point does not account for.
        white = white * np.exp(-rng.uniform(0, 0.25) - rng.normal(0, 0.015, 3))
    rgb = Image.fromarray(((grey + chroma) * white + noise).clip(0, 255).round().astype(np.uint8))
    if rng.random() < 0.35:  # A compressed scan at half the magnification.
        file = io.BytesIO()
        rgb.reduce(2).save(file, "JPEG", quality=int(rng.integers(65, 95)))
        rgb = Image.open(file).resize(rgb.size, Image.Resampling.BICUBIC)
    if rng.random() < 0.16:  # A grey camera.
        rgb, estimate = rgb.convert("L").convert("RGB"), np.full(3, estimate @ [0.3, 0.59, 0.11])
    return np.array(rgb, "f4"), estimate


def make_field(rng, diameter):
    """An RGB image of `SIZE_PX` pixels with nuclei of about `diameter` pixels, its labels and its white point."""
    scene = scenes.make_tissue(rng, diameter, rng.choice(["sparse", "any", "dense"], p=[0.68, 0.14, 0.18]))
    if rng.random() < 0.3:  # Lymphocytes and fibroblasts beside much larger tumour nuclei.
        is_stromal = scene.nucleus_compartments == scenes.STROMA
        scene.geometry[is_stromal, scenes.LONG_RADIUS : scenes.SHORT_RADIUS + 1] *= rng.uniform(0.6, 0.9)
    is_shrunken = rng.random(len(scene.geometry)) < np.where(scene.nucleus_compartments == scenes.STROMA, 0.5, 0.1)
    scene.geometry[is_shrunken, scenes.HARMONICS :] += rng.normal(
        0, rng.uniform(0.04, 0.1), (is_shrunken.sum(), 2 * scenes.HARMONIC_COUNT)
    )
    fat = make_fat(rng, diameter) if rng.random() < 0.08 else np.zeros((SIZE_PX,) * 2, "f4")
    selected = fat[tuple(scene.geometry[:, :2].astype(int).clip(0, SIZE_PX - 1).T)] < 0.5
    selected &= rng.random(len(selected)) < (min(rng.uniform(0.25, 1.5), 1) if rng.random() > 0.05 else 0)
    scene = scenes.Scene(scene.geometry[selected], scene.nucleus_compartments[selected], scene.compartments, diameter)
    appearance = sample_appearance(rng, scene)
    chromatin, coverage, labels = scenes.render_scene(rng, scene.geometry, appearance)
    cytoplasm, collagen, borders = make_cytoplasm(rng, scene, coverage)
    cytoplasm, collagen = cytoplasm * (1 - fat), collagen * (1 - fat)
    is_he = rng.random() < 0.5
    is_faint = not is_he and rng.random() < 0.35
    # In a thick section, basophilic cytoplasm and other nuclei nearly fill the gaps.
    if rng.random() < (0.08 if is_he else 0.3):
        fill = gaussian_filter(coverage, diameter * rng.uniform(0.2, 0.4)) ** rng.uniform(0.5, 1.5)
        fill *= rng.uniform(0.25, 0.75)
        chromatin = chromatin + fill * (1 - 0.8 * coverage) * chromatin.sum() / (coverage.sum() + 1)
    if rng.random() < 0.6:  # Nuclei that lie mostly outside the section, and fragments.
        ghosts = scenes.sample_particles(rng, rng.integers(2, 25), diameter * rng.uniform(0.5, 0.9), 1.4)
        fragments = scenes.sample_particles(rng, rng.integers(1, 30), diameter * rng.uniform(0.1, 0.22), 2)
        extra = gaussian_filter(ghosts, rng.uniform(1.5, 4.5)) * rng.uniform(
            0.06, 0.4 if is_he else 0.25
        ) + fragments * rng.uniform(0, 0.8)
        chromatin = chromatin + extra * (1 - coverage) * (cytoplasm + collagen).clip(0, 1)
    if is_he:
        layers = stain_he(rng, scene, chromatin, coverage, cytoplasm, collagen)
    else:
        layers = stain_ihc(rng, scene, chromatin, coverage, cytoplasm, collagen, labels, borders, is_faint)
    if rng.random() < 0.08:  # Dust and carbon.
        dust = scenes.sample_particles(rng, rng.integers(1, 20), diameter * rng.uniform(0.1, 0.3))
        layers.append((dust * rng.uniform(0.5, 3), np.full(3, 0.58, "f4")))
    if rng.random() < (0.22 if is_he else 0.02):  # Macrophages full of carbon.
        clumps = scenes.sample_particles(rng, rng.integers(2, 24), diameter * sample_log_uniform(rng, 0.5, 2.2))
        granules = (make_noise(rng, rng.uniform(0.8, 3.5)) + rng.uniform(0, 2.5)).clip(0)
        layers.append(
            (
                clumps * granules * (1 - coverage) * rng.uniform(1.5, 6),
                sample_stain(rng, (0.5, 0.6), (0.55, 0.62), (0.55, 0.65)),
            )
        )
    if rng.random() < 0.02:  # Bare glass.
        layers, labels = [(amount * 0.02, vector) for amount, vector in layers[1:]], 0 * labels
    rgb, white = photograph(rng, layers, diameter, (0.02, 0.07) if is_he else (0.04, 0.13) if is_faint else (0.02, 0.1))
    return rgb, labels, white
