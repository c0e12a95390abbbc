"""Skull stripping, masks, contrasts and lesions. Optional arguments name the functions to run."""

import numpy as np
from brain_accuracy import MRBRAINS_TISSUES
from harness import DATA, print_table, run_selected
from scipy import ndimage

import histomode as hm

HEAD_NAMES = ("study1_T1W", "study2_T1W", "study1_T2W", "study1_FLAIR")


def read_volume(name):
    """Return the voxels, with the last axis pointing up, and their size in mm."""
    image = hm.read_image(DATA / f"{name}.nii.gz")
    return image.data.astype(np.float32), np.divide(image.spacing_um, 1000)


def read_head(name):
    """Return a head, its reference mask and its voxel size."""
    if name == "BrainWeb":
        head, spacing_mm = read_volume("mri-brainweb/head_T1")
        return head, np.isin(read_volume("mri-brainweb/labels")[0], (1, 2, 3, 8)), spacing_mm
    head, spacing_mm = read_volume(f"mri-heads/p01_{name}")
    return head, read_volume(f"mri-heads/p01_{name}_mask")[0] > 0, spacing_mm


def compute_dice(mask, truth):
    return round(2 * np.sum(mask & truth) / (mask.sum() + truth.sum()), 3)


def add_noise_and_bias(head, truth, spacing_mm):
    """Apply a field of ±20% along two axes, and Rician noise of 7% of the brain's median."""
    _, y, z = np.meshgrid(
        *(np.linspace(-1, 1, length, dtype=np.float32) for length in head.shape), indexing="ij", sparse=True
    )
    noise = np.random.default_rng(0).standard_normal((2, *head.shape), np.float32)
    noise *= 0.07 * np.median(head[truth])
    return np.hypot(head * (1 + 0.2 * y) * (1 + 0.2 * z) + noise[0], noise[1]), truth, spacing_mm


def thicken_slices(head, truth, spacing_mm):
    """Average slices to about 6 mm."""
    factor = round(6 / spacing_mm[2])
    head, truth = (
        array[..., : array.shape[2] // factor * factor].reshape(*array.shape[:2], -1, factor).mean(axis=-1)
        for array in (head, truth)
    )
    return head, truth >= 0.5, spacing_mm * (1, 1, factor)


def crop_head(head, truth, spacing_mm):
    """Remove a quarter of the field of view from one side and from the bottom."""
    crop = np.s_[head.shape[0] // 4 :, :, head.shape[2] // 4 :]
    return head[crop], truth[crop], spacing_mm


def deface_head(head, truth, spacing_mm):
    """Set the lower third to 0, except within 8 mm of the brain."""
    is_low = np.arange(head.shape[2]) < head.shape[2] / 3
    is_far = ndimage.distance_transform_edt(~truth, spacing_mm) > 8
    return head * ~(is_low & is_far), truth, spacing_mm


def extend_neck(head, truth, spacing_mm):
    """Repeat the lowest slice over 100 mm. Any brain in that slice is replaced by the mean of the rest."""
    neck = np.where(truth[..., :1], head[..., :1][~truth[..., :1]].mean(), head[..., :1])
    count = round(100 / spacing_mm[2])
    return np.dstack([neck.repeat(count, 2), head]), np.pad(truth, ((0, 0), (0, 0), (count, 0))), spacing_mm


def report_stripping():
    perturbations = {
        "Unchanged": lambda *arguments: arguments,
        "Noise and bias": add_noise_and_bias,
        "6 mm slices": thicken_slices,
        "Cropped": crop_head,
        "Defaced": deface_head,
        "Long neck": extend_neck,
    }

    def score_head(name):
        cases = (perturb(*read_head(name)) for perturb in perturbations.values())
        return [name] + [
            compute_dice(hm.extract_brain(head, spacing_mm=tuple(spacing_mm)), truth)
            for head, truth, spacing_mm in cases
        ]

    print_table("Brain-mask Dice", ["Head", *perturbations], map(score_head, (*HEAD_NAMES, "BrainWeb")))


def report_masks():
    rows = []
    for name in HEAD_NAMES[:2]:
        head, truth, spacing_mm = read_head(name)
        reordered = np.flip(head, (0, 1)).transpose(2, 0, 1), None, spacing_mm[[2, 0, 1]]
        cases = [(head, mask, spacing_mm) for mask in (truth, ndimage.binary_dilation(truth, iterations=3), None)]
        volumes = [
            hm.segment_brain(scan, mask, spacing_mm=tuple(spacing)).volumes_ml
            for scan, mask, spacing in (*cases, reordered)
        ]
        rows.append([name, *(f"{volume['gm']:.1f}, {volume['wm']:.1f}" for volume in volumes)])
    print_table("GM and WM, mL", ["Head", "Reference mask", "3 voxels wider", "No mask", "No mask, reordered"], rows)


def report_contrasts():
    """Detect each contrast from the voxels alone, since the file names state it."""
    patterns = {"T1": ("*/*T1.*", "*/*T1W.*", "*/IBSR_??.*", "*/*_t1.*"), "T2": ("*/*T2.*", "*/*T2W.*")}
    patterns["FLAIR"] = ("*/*FLAIR.*", "*/*_flair.*")
    rows = []
    for contrast, names in patterns.items():
        paths = [path for name in names for path in DATA.glob(f"mri-{name}")]
        results = (hm.segment_brain(hm.read_image(path)) for path in paths)
        outcomes = [(result.contrast == contrast, result.fractions is not None) for result in results]
        rows.append([contrast, len(paths), *np.sum(outcomes, axis=0)])
    print_table("Contrasts", ["Contrast", "Scans", "Detected", "With tissue volumes"], rows)


def report_separability():
    """Label each intensity with its most frequent true tissue, which no intensity model can improve on."""

    def score_lookup(values, truth):
        bins = np.searchsorted(np.quantile(values, np.linspace(0, 1, 65)[1:-1]), values)
        labels = np.bincount(4 * bins + truth, minlength=256).reshape(-1, 4).argmax(axis=1)[bins]
        return [compute_dice(labels == tissue, truth == tissue) for tissue in (1, 2, 3)]

    truth = hm.segment_brain(DATA / "mri-lesions/p19_T1.nii.gz").labels
    rows = [
        [f"p19 {contrast}", *score_lookup(read_volume(f"mri-lesions/p19_{contrast}")[0][truth > 0], truth[truth > 0])]
        for contrast in ("T2", "FLAIR")
    ]
    scores = []
    for path in DATA.glob("mri-mrbrains/*_flair.tif"):
        truth = MRBRAINS_TISSUES[hm.read_image(str(path).replace("_flair", "_gt")).data]
        scores.append(score_lookup(hm.read_image(path).data[truth > 0], truth[truth > 0]))
    rows.append(["MRBrainS FLAIR", *np.mean(scores, axis=0).round(3)])
    print_table("Best Dice from intensity alone", ["Scan", "CSF", "GM", "WM"], rows)


def report_lesions():
    rows = []
    for name in ("p19", "tumour1"):
        result = hm.segment_brain(DATA / f"mri-lesions/{name}_FLAIR.nii.gz")
        truth = read_volume(f"mri-lesions/{name}_lesions")[0] > 0
        rows.append([name, compute_dice(result.lesion_mask, truth), result.summary["lesion_ml"], truth.sum() / 1000])
    print_table("Lesions", ["Scan", "Dice", "Ours, mL", "Reference, mL"], rows)


if __name__ == "__main__":
    run_selected([report_stripping, report_masks, report_contrasts, report_separability, report_lesions])
