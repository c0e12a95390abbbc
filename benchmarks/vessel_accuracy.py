"""Accuracy of vessel counts.

Optional arguments select benchmarks: boxes, synthetic, negatives, artefacts, liver, changes, restained, ablation,
fluorescence, paper, settings, seams.
"""

import contextlib
import dataclasses
from functools import partial

import numpy as np
import PIL.Image
from harness import DATA, KIDNEY, KIDNEY_PIXEL_UM, print_table, run_selected
from labelled import match_boxes, read_windows
from peers import label_vessels, threshold_vessels
from skimage import color, filters

import histomode as hm
from histomode._histology.deconvolution import FAST_RED
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.pipeline import find_vessels
from histomode._jobs.vessels.synthetic import compress_as_jpeg, make_stained_field, vary_staining
from histomode._jobs.vessels.synthetic_artefacts import INK_TRANSMITTANCES, add_carbon, add_ink_stroke

SEEDS = range(1000, 1040)  # Held out during development.
OTHER_LABS, NO_MARKER = DATA / "vessels-other-labs", DATA / "vessels-no-marker"
SHAPE = (768, 768)
SCORE_COLUMNS = ["Matched", "False", "Missed", "FP %", "FN %", "F1"]


def format_scores(counts):
    """Return the counts, the error rates of equation 10 in Rodríguez (2008), and F1."""
    matched, spurious, missed = (int(count) for count in counts)
    true_count = matched + missed
    rates = [f"{100 * errors / (true_count + errors):.1f}" for errors in (spurious, missed)]
    return [matched, spurious, missed, *rates, f"{2 * matched / (true_count + matched + spurious):.3f}"]


def predict_labels(rgb, pixel_size_um=KIDNEY_PIXEL_UM, **options):
    return hm.count_vessels(rgb, pixel_size_um=pixel_size_um, **options).labels


def score_boxes(predict, directory=KIDNEY):
    return format_scores(
        sum(match_boxes(predict(rgb)[window], boxes) for rgb, window, boxes in read_windows(directory))
    )


def score_fields(predict, fields):
    comparisons = [hm.compare_labels(predict(field.image.data), field.labels) for field in fields]
    return format_scores(
        np.sum([(c.true_positives, c.false_positives, c.false_negatives) for c in comparisons], axis=0)
    )


def read_real_fields():
    for directory, pixel_um in (
        (KIDNEY / "fields", 0.526),
        (KIDNEY / "fields-40x", 0.263),
        (DATA / "cd31-tumour", 0.5),
    ):
        for path in sorted(directory.glob("*.png")):
            yield np.ascontiguousarray(hm.read_image(path).data), pixel_um


def restain(rgb, counterstain, dab):
    amounts = color.separate_stains(rgb, color.hdx_from_rgb) * [counterstain, dab, 0]
    return np.rint(255 * color.combine_stains(amounts, color.rgb_from_hdx)).astype(np.uint8)


def make_fields(seeds, shape, **changes):
    return [
        make_stained_field(seed, shape, staining=dataclasses.replace(vary_staining(seed), **changes)) for seed in seeds
    ]


def boxes():
    for directory, pixel_um in ((KIDNEY, KIDNEY_PIXEL_UM), (OTHER_LABS, 0.54)):
        predictors = {
            "histomode": partial(predict_labels, pixel_size_um=pixel_um),
            "scikit-image script": label_vessels,
        }
        rows = [[name, *score_boxes(predict, directory)] for name, predict in predictors.items()]
        print_table(f"Model-labelled boxes of {directory.name}", ["", *SCORE_COLUMNS], rows)


def synthetic():
    fields = make_fields(SEEDS, SHAPE)
    predictors = {"histomode": lambda rgb: predict_labels(rgb, 0.5), "scikit-image script": label_vessels}
    rows = [[name, *score_fields(predict, fields)] for name, predict in predictors.items()]
    print_table(f"{len(fields)} synthetic fields, matched at IoU 0.5", ["", *SCORE_COLUMNS], rows)


def negatives():
    rng = np.random.default_rng(0)
    shading = np.linspace(0.7, 1, 512)[:, None, None]
    glass = [np.full((512, 512, 3), white) for white in ((250, 250, 250), (235, 220, 200))]
    glass += [(shading * image + rng.normal(0, 4, image.shape)).clip(0, 255) for image in glass]
    stainings = {seed: dataclasses.replace(vary_staining(seed), vessels_per_mm2=0) for seed in SEEDS[:20]}
    kidney = hm.read_image(KIDNEY / "fields/L15_x13888_y3200.png").data
    tumour = hm.read_image(DATA / "cd31-tumour/Tumor_CD31_HiRes.png").data
    slide = hm.read_image(KIDNEY / "slide.tif").data
    datasets = {
        "Blank glass: white, yellowish, shaded, noisy": [image.astype(np.uint8) for image in glass],
        "Glass of the kidney slide, with dust": [
            slide[y : y + 1000, x : x + 1000] for y in (0, 700) for x in range(0, 27_000, 1000)
        ],
        "Synthetic tissue with small artefacts and diffuse stain": [
            make_stained_field(seed, (512, 512), staining=staining).image.data for seed, staining in stainings.items()
        ],
        "Vessel-free parts of real fields": [kidney[560:950, 250:630], tumour[450:680, 500:], tumour[600:790, :240]],
        "Real immunostained tissue with background stain only": [
            hm.read_image(NO_MARKER / "ihc_faint_background.jpg").data
        ],
    }
    rows = [
        [name, len(images), *(sum(int(predict(rgb).max()) for rgb in images) for predict in predictors)]
        for name, images in datasets.items()
        for predictors in [(lambda rgb: predict_labels(rgb, 0.5), label_vessels)]
    ]
    print_table("Vessels counted where there are none", ["", "Images", "histomode", "scikit-image script"], rows)


def artefacts():
    variants = {
        "Walls that lose up to 80% of their stain": {"unevenness": 0.8},
        "Sinusoids around trabeculae": {"trabeculae_per_mm2": 40},
        "Leucocytes in the lumens": {"leucocytes_per_mm2": 20_000},
        "Fast Red": {"stain": FAST_RED},
    }
    predictors = (lambda rgb: predict_labels(rgb, 0.5), label_vessels)
    rows = [
        [name, *(score_fields(predict, fields)[-1] for predict in predictors)]
        for name, changes in variants.items()
        for fields in [make_fields(SEEDS[:24:2], (512, 512), **changes)]
    ]
    print_table("F1 on 12 synthetic fields with haematoxylin", ["", "histomode", "scikit-image script"], rows)

    directories = [NO_MARKER, DATA / "nuclei-monuseg/images", DATA / "nuclei-tnbc/images"]
    rows = []
    for directory, pattern, pixel_um in zip(directories, ("he_*", "*", "*"), (0.52, 0.25, 0.5), strict=True):
        paths, counts = sorted(directory.glob(pattern)), []
        for path in paths:
            with contextlib.suppress(hm.InputError):
                counts.append(hm.count_vessels(path, pixel_size_um=pixel_um).count)
        rows.append([directory.relative_to(DATA), len(paths), len(paths) - len(counts), max(counts, default="")])
    print_table("H&E", ["", "Images", "Refused", "Highest count of the others"], rows)


def liver():
    rows = []
    for pixel_um in (0.23, 0.26, 0.29, 0.32):
        objects = hm.count_vessels(OTHER_LABS / "cd34_liver_tumour.jpg", pixel_size_um=pixel_um).objects
        rows.append([pixel_um, len(objects), *(round(objects[name].max()) for name in ("area_um2", "lumen_area_um2"))])
    print_table("Liver tumour", ["Pixel size, µm", "Vessels", "Largest vessel, µm²", "Largest lumen, µm²"], rows)


def ablation():
    def add_noise(rgb):
        return (rgb + np.random.default_rng(0).normal(0, 12, rgb.shape)).clip(0, 255).astype(np.uint8)

    variants = {
        "Unchanged": np.asarray,
        "Half of the DAB": lambda rgb: restain(rgb, 1, 0.5),
        "Noise of 12 levels": add_noise,
        "JPEG quality 30": lambda rgb: compress_as_jpeg(rgb, 30),
        "All three": lambda rgb: compress_as_jpeg(add_noise(restain(rgb, 1, 0.5)), 30),
    }
    mean_shift_options = ({}, {"range_radius": 0.04}, {"range_radius": 0.1, "spatial_radius": 3})
    windows, fields, rows = ([*read_windows(), *read_windows(OTHER_LABS)], make_fields(SEEDS[:24:2], (512, 512)), [])
    for name, degrade in variants.items():
        real = [(degrade(rgb), window, boxes) for rgb, window, boxes in windows]
        row = [
            format_scores(
                sum(match_boxes(predict_labels(rgb, **options)[window], boxes) for rgb, window, boxes in real)
            )[-1]
            for options in mean_shift_options
        ]
        row += [
            score_fields(lambda rgb, o=options, f=degrade: predict_labels(f(rgb), 0.5, **o), fields)[-1]
            for options in mean_shift_options
        ]
        rows.append([name, *row])
    header = ["", *(f"{data}, {window}" for data in ("Real", "Synthetic") for window in ("none", "narrow", "wide"))]
    print_table("F1 without and with mean shift", header, rows)


def fluorescence():
    rows = []
    for name in ("vessmap", "vesselnn"):
        scores = []
        for path in sorted((DATA / f"vessels-{name}/images").iterdir()):
            image, truth = (hm.read_image(path), hm.read_image(path.parents[1] / "masks" / path.name).data > 127)
            masks = (
                hm.count_vessels(image).labels > 0,
                threshold_vessels(image.data),
                image.data > filters.threshold_otsu(image.data),
            )
            scores.append([2 * (mask & truth).sum() / (mask.sum() + truth.sum()) for mask in masks])
        rows.append(
            [name, len(scores), *(f"{score:.3f}" for score in (*np.mean(scores, axis=0), np.min(scores, axis=0)[0]))]
        )
    print_table("Mean Dice", ["", "Images", "histomode", "Local threshold", "Otsu", "histomode's lowest"], rows)


def changes():
    def rotate_image(rgb):
        return np.array(PIL.Image.fromarray(rgb).rotate(30, PIL.Image.BICUBIC, expand=True))

    def upsample_image(rgb):
        return np.array(PIL.Image.fromarray(rgb).resize([round(1.5 * length) for length in rgb.shape[1::-1]]))

    variants = {
        "Rotated 90°": (np.rot90, 1),
        "Rotated 30°, with black corners": (rotate_image, 1),
        "20% dimmer and yellower": (lambda rgb: np.rint(rgb * [0.8, 0.78, 0.68]).astype(np.uint8), 1),
        "JPEG quality 70": (lambda rgb: compress_as_jpeg(rgb, 70), 1),
        "Sampled 1.5 times finer": (upsample_image, 1.5),
        "Carbon, 250 spots per mm²": (lambda rgb: add_carbon(rgb, 0.5), 1),
        "A green pen stroke": (lambda rgb: add_ink_stroke(rgb, 0.5, INK_TRANSMITTANCES["green"]), 1),
    }
    fields = list(read_real_fields())
    before = np.array([predict_labels(rgb, pixel_um).max() for rgb, pixel_um in fields])
    rows = []
    for name, (perturb, zoom) in variants.items():
        after = np.array([predict_labels(perturb(rgb), pixel_um / zoom).max() for rgb, pixel_um in fields])
        percent_changes = np.abs(100 * (after / before - 1))
        total = f"{100 * (after.sum() / before.sum() - 1):+.1f}"
        rows.append(
            [
                name,
                total,
                f"{np.median(percent_changes):.1f}",
                f"{percent_changes.max():.1f}",
                int((percent_changes < 5).sum()),
            ]
        )
    header = ["", "All fields, %", "Median field, %", "Worst field, %", "Fields under 5%"]
    print_table(f"Change in the count of {len(fields)} real fields ({before.sum()} vessels)", header, rows)


def restained():
    rows = [
        [*factors, *(score_boxes(lambda rgb, f=predict, k=factors: f(restain(rgb, *k)))[-1] for predict in predictors)]
        for factors in ((0, 1), (2, 1), (3, 1), (1, 0.3), (1, 0.5), (1, 2))
        for predictors in [(predict_labels, label_vessels)]
    ]
    header = ["Haematoxylin times", "DAB times", "`auto`", "The script"]
    print_table("F1 on the real windows, with their stains unmixed and scaled", header, rows)


def paper():
    methods = {
        "auto": {},
        "recursive": {"method": "recursive"},
        "graph": {"method": "graph"},
        "otsu": {"method": "otsu"},
        "otsu, Gaussian 1.5, opening 2": {"method": "otsu", "gaussian_px": 1.5, "opening_px": 2},
    }
    rows = [[name, *score_boxes(lambda rgb, o=options: predict_labels(rgb, **o))] for name, options in methods.items()]
    print_table("The paper's methods on the real windows", ["Method", *SCORE_COLUMNS], rows)


def settings():
    rgb, window, _ = next(read_windows())
    sweeps = [
        ("recursive", "spatial_radius", (6, 9, 12, 18)),
        ("recursive", "range_radius", (8, 15, 22, 30)),
        ("recursive", "logarithm", (40, 50, 60, 70)),
        ("graph", "min_region_px", (10, 20, 40, 80)),
        ("auto", "cut_od", (0.15, 0.2, 0.25, 0.35)),
    ]
    rows = [
        [
            method,
            f"`{name}`",
            *(f"{value:g}: {predict_labels(rgb[window], method=method, **{name: value}).max()}" for value in values),
        ]
        for method, name, values in sweeps
    ]
    print_table("The count of one 512² window (value: count)", ["Method", "Option", "", "", "", ""], rows)


def seams():
    # Runs the in-memory pipeline, including calibration, on all 192 million pixels. This needs about 4 GB.
    slide = KIDNEY / "slide.tif"
    in_memory, tiled = find_vessels(hm.read_image(slide), VesselOptions()), hm.count_vessels(slide)
    to_mm2 = (tiled.summary["pixel_size_um"] / 1000) ** 2
    rows = [
        ["Whole", len(in_memory.vessels), in_memory.vessels.sizes.sum() * to_mm2, in_memory.tissue.area_px * to_mm2],
        ["In tiles", tiled.count, tiled.summary["vessel_area_mm2"], tiled.tissue_area_mm2],
    ]
    print_table("The kidney slide, whole and in tiles", ["", "Vessels", "Vessel mm²", "Tissue mm²"], rows)


if __name__ == "__main__":
    run_selected(
        [
            boxes,
            synthetic,
            negatives,
            artefacts,
            liver,
            changes,
            restained,
            ablation,
            fluorescence,
            paper,
            settings,
            seams,
        ]
    )
