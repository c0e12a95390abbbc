"""Generated fluorescence fields: cultures, sections, and fields with no nucleus."""

import numpy as np
import scenes
from scenes import SIZE_PX, make_noise, sample_log_uniform
from scipy.ndimage import gaussian_filter


def sample_appearance(rng, count, is_tissue):
    """An appearance row for each nucleus, scattered around the style of one image."""
    has_spots, has_rim, has_holes = rng.random(3) < (0.55, 0.45, 0.5)
    style = [
        1,
        rng.uniform(0, 0.7),
        has_rim * rng.uniform(0, 0.6) * (3 if rng.random() < 0.08 else 1),
        rng.uniform(0.07, 0.16),
        sample_log_uniform(rng, 0.03, 0.3),
        has_spots * sample_log_uniform(rng, 0.3, 2.5),
        rng.uniform(2, 11),
        rng.uniform(0.07, 0.15),
        has_holes * -rng.uniform(0.1, 0.8),
        rng.uniform(0.14, 0.33),
        sample_log_uniform(rng, 0.02, 0.3),
    ]
    appearance = style * np.exp(rng.normal(0, 0.25, (count, len(style))))
    appearance[:, scenes.DOME] = appearance[:, scenes.DOME].clip(0, 0.8)
    appearance[:, scenes.LEVEL] = np.exp(rng.normal(0, rng.uniform(0.04, 0.3 if is_tissue else 0.5), count))
    is_condensed = rng.random(count) < 0.03
    appearance[is_condensed, scenes.LEVEL] *= rng.uniform(1.3, 2.5)
    appearance[is_condensed, scenes.GRAIN] = rng.uniform(0.1, 0.35)
    return appearance


def make_pixel_noise(rng):
    """Noise of unit variance. It is sometimes correlated, as in an image whose small nuclei are enlarged."""
    return make_noise(rng, rng.uniform(1, 2.8) if rng.random() < 0.5 else 0)


def add_mitoses(rng, light, labels, diameter):
    """Turn a few nuclei into bright clusters of chromosomes, which still count as one nucleus each."""
    is_mitotic = np.isin(labels, rng.integers(1, labels.max() + 1, 1 + labels.max() // 30))
    chromosomes = make_noise(rng, diameter * rng.uniform(0.04, 0.09)) + rng.uniform(0.5, 1.6)
    return np.where(is_mitotic, (0.15 + chromosomes.clip(0, 1.5)) * sample_log_uniform(rng, 1, 3.5), light)


def render_specimen(rng, diameter):
    """The light of nuclei, of what lies out of focus and of the cytoplasm, with the labels."""
    is_tissue = rng.random() < 0.52
    scene = scenes.make_tissue(rng, diameter) if is_tissue else scenes.make_culture(rng, diameter)
    if not len(scene.geometry):
        return render_specimen(rng, diameter)
    appearance = sample_appearance(rng, len(scene.geometry), is_tissue)
    appearance[scene.nucleus_compartments == scenes.STROMA, scenes.LEVEL] *= rng.uniform(0.8, 1.4)
    gap = rng.uniform(0, 0.08) if not is_tissue and rng.random() < 0.6 else None
    light, coverage, labels = scenes.render_scene(rng, scene.geometry, appearance, gap)
    sigma = diameter * sample_log_uniform(rng, 0.02, 0.1 if is_tissue else 0.06)
    if not is_tissue and rng.random() < 0.15:
        sigma = diameter * rng.uniform(0.06, 0.22)
    light /= np.median(light[labels > 0])
    if rng.random() < 0.4:
        light = add_mitoses(rng, light, labels, diameter)
    if is_tissue:  # People outline a blurred nucleus where it fades, which is outside its half maximum.
        labels = scenes.expand_labels(labels, min(0.85 * sigma, 1.9))
    defocus = (0.5 + 0.5 * make_noise(rng, diameter)).clip(0, 1) * rng.uniform(0, 1)
    light = gaussian_filter(light, sigma) * (1 - defocus) + gaussian_filter(light, 1.8 * sigma) * defocus
    if rng.random() < 0.75:
        light += rng.uniform(0, 1.2 if is_tissue else 0.5) * gaussian_filter(light, diameter * rng.uniform(0.15, 0.6))
    if is_tissue and rng.random() < 0.6:
        deeper = scene.geometry.copy()
        deeper[:, :2] += rng.normal(0, diameter / 2, (len(deeper), 2))
        haze = gaussian_filter(scenes.render_scene(rng, deeper, appearance)[0], diameter * rng.uniform(0.1, 0.3))
        light += haze * rng.uniform(0.05, 0.45) * (1 - rng.uniform(0, 0.8) * gaussian_filter(coverage, sigma))
    if is_tissue and rng.random() < 0.3:  # Autofluorescent blood cells.
        blood = scenes.sample_particles(rng, rng.integers(3, 40), diameter * rng.uniform(0.4, 0.7))
        light += gaussian_filter(blood * (1 - coverage), 1.5 * sigma) * rng.uniform(0.05, 0.25)
    if rng.random() < 0.5:
        extent = scene.compartments != scenes.LUMEN if is_tissue else gaussian_filter(coverage, diameter / 2) > 0.12
        texture = np.exp(rng.uniform(0, 0.4) * make_noise(rng, rng.uniform(1, 5), rng.uniform(1, 4), rng.uniform(0, 3)))
        light += gaussian_filter(extent.astype("f4"), 2) * texture * sample_log_uniform(rng, 0.02, 0.3)
    return light / np.median(light[labels > 0]), labels


def render_thick_section(rng, diameter):
    """Packed, evenly stained nuclei whose gaps the light of other planes nearly fills, with little noise."""
    scene = scenes.make_tissue(rng, diameter, "dense")
    if not len(scene.geometry):
        return render_thick_section(rng, diameter)
    is_epithelial = scene.nucleus_compartments == scenes.EPITHELIUM
    scene.geometry[is_epithelial, scenes.LONG_RADIUS : scenes.SHORT_RADIUS + 1] *= rng.uniform(1, 1.15)
    appearance = sample_appearance(rng, len(scene.geometry), is_tissue=True)
    appearance[:, [scenes.SPOT_GAIN, scenes.GRAIN]] *= rng.uniform(0.1, 0.8, 2)
    appearance[is_epithelial, scenes.LEVEL] **= rng.uniform(0.3, 1)
    appearance[:, scenes.HOLE_GAIN] *= rng.uniform(0.2, 0.7)
    light, coverage, labels = scenes.render_scene(rng, scene.geometry, appearance, rng.uniform(-0.06, 0.1))
    light /= np.median(light[labels > 0])
    packing = gaussian_filter(coverage, diameter * rng.uniform(0.15, 0.3))
    fill = packing ** rng.uniform(1.5, 3) * rng.uniform(0.4, 0.95) * np.exp(0.12 * make_noise(rng, diameter / 5))
    light = fill + light * (1 - fill * rng.uniform(0.5, 1))
    sigma = diameter * rng.uniform(0.03, 0.085)
    defocus = (0.3 + 0.5 * make_noise(rng, 1.5 * diameter)).clip(0, 1)
    light = gaussian_filter(light, sigma) * (1 - defocus) + gaussian_filter(light, 1.6 * sigma) * defocus
    light += gaussian_filter((scene.compartments != scenes.LUMEN).astype("f4"), 6) * rng.uniform(0, 0.2)
    light *= np.exp(make_noise(rng, 2 * diameter) * rng.uniform(0, 0.15))
    light += sample_log_uniform(rng, 0.006, 0.06) * rng.standard_normal(light.shape, "f4")
    return light, scenes.expand_labels(labels, min(0.85 * sigma, 1.9))


def render_clean_culture(rng, diameter):
    """Nuclei of very different brightness, or unresolved ones, with no haze and little noise."""
    scene = scenes.make_culture(rng, diameter)
    appearance = sample_appearance(rng, len(scene.geometry), is_tissue=False)
    if rng.random() < 0.5:
        is_dim = rng.random(len(appearance)) < 0.45
        appearance[is_dim, scenes.LEVEL] = sample_log_uniform(rng, 0.025, 0.25, is_dim.sum())
        sigma = rng.uniform(0, 0.05) * diameter
    else:
        scene.geometry[:, scenes.LONG_RADIUS : scenes.SHORT_RADIUS + 1] = rng.uniform(0.25, 0.42) * diameter
        sigma = rng.uniform(0.14, 0.3) * diameter
    light, _, labels = scenes.render_scene(rng, scene.geometry, appearance)
    limits = (0.0005, 0.008) if sigma < 0.1 * diameter else (0.005, 0.12)
    noise = sample_log_uniform(rng, *limits) * make_pixel_noise(rng)
    return gaussian_filter(light, sigma) + noise, labels


def render_spots(rng, diameter):
    """Nuclei that are all so small or so far out of focus that they are Gaussian, outlined at half their height."""
    count = int(sample_log_uniform(rng, 4, 50))
    positions, angles = rng.uniform(0, SIZE_PX, (count, 2)), rng.uniform(0, np.pi, count)
    geometry = scenes.sample_geometry(rng, positions, diameter * rng.uniform(1.3, 1.7), 0.1, 1, angles, 0.01)
    light, labels = np.zeros((SIZE_PX,) * 2, "f4"), np.zeros((SIZE_PX,) * 2, np.int32)
    for label, row in enumerate(geometry[scenes.select_disjoint(geometry, np.full(count, 0.1))], 1):
        distances = np.hypot(*(np.indices(light.shape) - row[:2, None, None]))
        spot = 0.5 ** ((distances / (0.6 * np.sqrt(row[scenes.LONG_RADIUS] * row[scenes.SHORT_RADIUS]))) ** 2)
        light += spot * rng.uniform(0.6, 1.4)
        labels[spot > 0.45] = label
    return light + sample_log_uniform(rng, 0.01, 0.2) * make_pixel_noise(rng), labels


def render_empty_field(rng, diameter):
    """Smooth noise or flat patches of background, which the normalization may have amplified."""
    noise = make_noise(rng, diameter * sample_log_uniform(rng, 0.03, 1.5))
    if rng.random() < 0.4:
        patches = make_noise(rng, diameter * rng.uniform(0.9, 3)) > rng.uniform(0, 1.2)
        noise = 0.1 * noise + 3 * gaussian_filter(patches.astype("f4"), rng.uniform(0.5, 6))
    return noise * sample_log_uniform(rng, 0.02, 0.4), np.zeros(noise.shape, np.int32)


def add_artefacts(rng, light, diameter, gain):
    """Add specks, blurred debris, fibres and uneven illumination. `gain` scales their brightness."""
    if rng.random() < 0.25:
        granules = np.exp(rng.uniform(0.3, 0.9) * make_noise(rng, diameter * rng.uniform(0.03, 0.1)))
        extent = (make_noise(rng, diameter * rng.uniform(0.5, 1.5)) - rng.uniform(0, 1.3)).clip(0, 1)
        light = light + granules * extent * gain * sample_log_uniform(rng, 0.05, 0.6)
    if rng.random() < 0.3:
        specks = scenes.sample_particles(rng, rng.integers(1, 25), diameter * rng.uniform(0.07, 0.2))
        light = light + gaussian_filter(specks, 0.8) * sample_log_uniform(rng, 0.2, 3)
    if rng.random() < 0.2 * gain:  # Apoptotic bodies.
        bodies = scenes.sample_particles(rng, rng.integers(1, 4), diameter * rng.uniform(0.2, 0.38))
        light = light + gaussian_filter(bodies, rng.uniform(0.6, 1.5)) * sample_log_uniform(rng, 2.5, 8)
    if rng.random() < 0.25:
        debris = scenes.sample_particles(rng, rng.integers(1, 5), diameter * rng.uniform(0.4, 1.6))
        light = light + gaussian_filter(debris, diameter * rng.uniform(0.17, 0.5)) * gain * sample_log_uniform(
            rng, 0.1, 1.2
        )
    if rng.random() < 0.35:
        clouds = make_noise(rng, diameter * rng.uniform(0.3, 2)) + 0.2 * make_noise(rng, diameter / 8)
        light = light + clouds.clip(rng.uniform(-2, 1)) * gain * sample_log_uniform(rng, 0.02, 0.4)
    if rng.random() < 0.05:
        light = light + np.exp(-((make_noise(rng, 2 * diameter) * 25) ** 2)) * rng.uniform(0.1, 1)
    return light * np.exp(make_noise(rng, 60) * rng.uniform(0, 0.25))


def add_camera_noise(rng, light):
    """Add photon and read noise, saturation, a nonlinear response and quantization to `light` of level about 1."""
    noise = sample_log_uniform(rng, 0.008, 0.25) * (3 if rng.random() < 0.08 else 1)
    deviation = noise * np.sqrt(light.clip(0) + sample_log_uniform(rng, 0.02, 2))
    light = light + deviation * rng.standard_normal(light.shape, "f4")
    if rng.random() < 0.2:
        light = np.minimum(light, np.quantile(light, 0.995) * rng.uniform(0.55, 1))
    if rng.random() < 0.25:
        light = (light - rng.uniform(0, 0.2)).clip(0) ** rng.uniform(0.65, 1.3)
    if rng.random() < 0.05:
        level_count = rng.uniform(3, 12)
        light = np.rint(light * level_count) / level_count
    return light


def make_field(rng, diameter):
    """An image of `SIZE_PX` pixels with nuclei of about `diameter` pixels, and its labels."""
    if (choice := rng.random()) < 0.06:
        return render_spots(rng, diameter)
    if choice < 0.41:
        return (render_clean_culture if choice < 0.19 else render_thick_section)(rng, diameter)
    light, labels = (render_empty_field if rng.random() < 0.04 else render_specimen)(rng, diameter)
    light = add_camera_noise(rng, add_artefacts(rng, light, diameter, 1 if (labels > 0).mean() < 0.3 else 0.3))
    if rng.random() < 0.04:  # The zero padding of a mosaic.
        width = rng.integers(5, SIZE_PX // 3)
        light[:, :width], labels[:, :width] = -sample_log_uniform(rng, 0.1, 6), 0
    return light.astype("f4"), labels
