"""Accuracy and robustness of `segment_brain`. Optional arguments select benchmarks: accuracy, robustness.

Set HISTOMODE_ANTS_PYTHON to an interpreter that has antspyx to compare with Atropos, and HISTOMODE_TEMPLATE
to nilearn's datasets/data directory to include MNI152.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import DATA, print_table, run_selected
from peers import ANTS_PYTHON, run_atropos

import histomode as hm

# Maps MRBrainS labels to tissues, excluding cerebellum (1) and brain stem (6).
MRBRAINS_TISSUES = np.array([0, 0, 3, 2, 1, 3, 0, 2, 1], np.uint8)


def read_datasets():
    """Return the (scan, true labels) pairs of each data set."""
    datasets = {
        "MRBrainS": [
            (hm.read_image(path), MRBRAINS_TISSUES[hm.read_image(str(path).replace("_t1", "_gt")).data])
            for path in sorted(DATA.glob("mri-mrbrains/*_t1.tif"))
        ],
        "IBSR": [
            (hm.read_image(path), hm.read_image(str(path).replace(".nii", "_seg.nii")).data)
            for path in sorted(DATA.glob("mri-ibsr/IBSR_??.nii.gz"))
        ],
        "OASIS": [
            (hm.read_image(path), hm.read_image(str(path).replace("_T1", "_labels")).data)
            for path in sorted(DATA.glob("mri-oasis/*_T1.nii.gz"))
        ],
    }
    if template := os.environ.get("HISTOMODE_TEMPLATE"):
        scan, gm, wm = (
            hm.read_image(next(Path(template).glob(f"mni_icbm152_{name}_*"))) for name in ("t1", "gm", "wm")
        )
        gm, wm = (tissue.data / tissue.data.max() for tissue in (gm, wm))
        datasets["MNI152"] = [(scan, (np.argmax([1 - gm - wm, gm, wm], axis=0) + 1) * (scan.data > 0))]
    return datasets


def predict_labels(image, truth, perturb=None):
    """Return the predicted labels of the brain voxels, after applying `perturb` to the scan."""
    brain_mask = truth > 0
    if perturb:
        image = replace(image, data=perturb(image.data.astype(np.float32), truth))
    return hm.segment_brain(image, brain_mask).labels[brain_mask]


def predict_with_atropos(image, truth, perturb=None):
    spacing_mm = np.divide(image.spacing_um or (1000,) * truth.ndim, 1000)
    return run_atropos(image.data, truth > 0, spacing_mm)[0][truth > 0]


def compute_mean_dice(name, scans, perturb=None, method=predict_labels):
    """Return the Dice coefficient of each tissue, pooled over slices or averaged over volumes."""
    pairs = [(method(image, truth, perturb), truth[truth > 0]) for image, truth in scans]
    if name == "MRBrainS":
        pairs = [np.concatenate(pairs, axis=1)]
    dice = [[2 * np.sum((a == n) & (b == n)) / np.sum([a == n, b == n]) for n in (1, 2, 3)] for a, b in pairs]
    return np.mean(dice, axis=0).round(3).tolist()


def make_brain_coordinates(truth):
    """Return, for each axis, a coordinate that runs from -1 to 1 across the brain."""
    grids = np.indices(truth.shape, np.float32, sparse=True)
    return [
        2 * (grid - indices.min()) / np.ptp(indices) - 1 for grid, indices in zip(grids, truth.nonzero(), strict=True)
    ]


def make_ramp_bias(axis, strength):
    return lambda scan, truth: scan * (1 + strength * make_brain_coordinates(truth)[axis])


def add_radial_bias(scan, truth):
    return scan * (1.2 - 0.4 * sum(axis**2 for axis in make_brain_coordinates(truth)).clip(max=1.5))


def add_bright_outliers(scan, truth):
    return np.where((truth > 0) & (np.random.default_rng(0).random(scan.shape) < 0.001), 4 * scan.max(), scan)


def make_rician_noise(relative_sd):
    def add_noise(scan, truth):
        real, imaginary = np.random.default_rng(0).standard_normal((2, *scan.shape), np.float32)
        noise_sd = relative_sd * np.median(scan[truth == 3])
        return np.hypot(scan + noise_sd * real, noise_sd * imaginary) * (scan > 0)

    return add_noise


def accuracy():
    datasets = read_datasets()
    perturbations = {
        "none": None,
        "5% noise": make_rician_noise(0.05),
        "9% noise": make_rician_noise(0.09),
        "bright centre": add_radial_bias,
    }
    rows = [
        [name, label, *compute_mean_dice(name, datasets[name], perturb)]
        for name in datasets
        for label, perturb in perturbations.items()
    ]
    if ANTS_PYTHON:
        rows += [
            [f"{name}, Atropos", "none", *compute_mean_dice(name, datasets[name], None, predict_with_atropos)]
            for name in datasets
        ]
    print_table("Dice", ["Set", "Added", "CSF", "GM", "WM"], rows)


def robustness():
    rows = []
    for name, scans in read_datasets().items():
        ramp_agreements, outlier_agreements = [], []
        for image, truth in scans:
            baseline = predict_labels(image, truth)
            perturbations = [make_ramp_bias(axis, strength) for axis in range(truth.ndim) for strength in (0.3, -0.3)]
            ramp_agreements += [np.mean(predict_labels(image, truth, perturb) == baseline) for perturb in perturbations]
            outlier_agreements.append(np.mean(predict_labels(image, truth, add_bright_outliers) == baseline))
        rows.append([name, f"{min(ramp_agreements):.1%}", f"{min(outlier_agreements):.1%}"])
    print_table("Labels unchanged, at worst", ["Set", "Ramp of ±30%", "0.1% very bright"], rows)


if __name__ == "__main__":
    run_selected([accuracy, robustness])
