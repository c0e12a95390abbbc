"""The experiments of Wang, Adalı and Lo (1997), repeated on a real cell image and a real MR slice.

``python benchmarks/wang_tables.py DIRECTORY`` prints the tables and writes the figures into DIRECTORY.
"""

import sys
from pathlib import Path

import numpy as np
from harness import DATA, print_table
from matplotlib.figure import Figure
from skimage import data

import histomode as hm
from histomode._jobs.segment.model import Model
from histomode._jobs.segment.pipeline import Subvolume
from histomode._jobs.segment.plots import make_histogram_chart
from histomode._methods.mixture.em import group_levels, make_state, run_em_iteration
from histomode._methods.mixture.fit import compute_relative_entropy, unpack_state
from histomode._methods.mixture.relax import tabulate_scores
from histomode._methods.relaxation import relax_scores
from histomode._methods.thresholds.iterative import find_splits
from histomode._methods.thresholds.names import MULTILEVEL_METHODS
from histomode._methods.thresholds.quantization import quantize
from histomode._plotting.overlays import make_class_colours

RANDOM_STARTS = 20
EM_ITERATIONS = 1000
# The fixed GRE is this multiple of the median final GRE of the random starts.
GRE_MARGIN = 1.25


def read_slice(path):
    """A T1 slice, and the mask of its brain without cerebellum and brain stem."""
    truth = hm.read_image(str(path).replace("_t1", "_gt")).data
    return hm.read_image(path).data, np.isin(truth, (2, 3, 4, 5, 7, 8))


def run_unaccelerated_em(start):
    """The relative entropy after each iteration of the paper's unaccelerated EM, and the last mixture."""
    histogram = start.histogram
    grouped = group_levels(histogram, start.classes, with_tails=False)
    state = make_state(grouped, start.weights, start.means - histogram.lows[0], start.variances)
    entropies = []
    for _ in range(EM_ITERATIONS + 1):
        weights, means, variances = unpack_state(histogram, grouped, state)
        entropies.append(compute_relative_entropy(histogram, weights, means, variances))
        state = run_em_iteration(grouped, state)[1]
    return np.array(entropies), hm.Mixture(weights=weights, means=means, variances=variances, histogram=histogram)


def make_random_quantization(histogram, classes, random):
    thresholds = np.sort(random.uniform(0, histogram.offsets[-1], classes - 1))
    return quantize(histogram, find_splits(histogram, thresholds), "random")


def print_table_1(name, image, mask, classes):
    quantization = hm.find_thresholds(image, classes, "slmhq", mask=mask)
    rows = zip(
        [*quantization.thresholds, ""], quantization.means, quantization.variances, quantization.weights, strict=True
    )
    title = f"Table 1, {name}: MSE {quantization.mse:.2f}, compression ratio {quantization.compression_ratio:.2f}"
    print_table(title, ("Up to", "Mean", "Variance", "Weight"), list(rows))


def print_table_2(name, image, mask, classes):
    histogram, random = hm.Histogram.of(image, mask), np.random.default_rng(0)
    starts = {"random": [make_random_quantization(histogram, classes, random) for _ in range(RANDOM_STARTS)]}
    starts |= {method: [hm.find_thresholds(histogram, classes, method)] for method in ("slmhq", "optimal")}
    runs = {start_name: [run_unaccelerated_em(start) for start in group] for start_name, group in starts.items()}
    level = GRE_MARGIN * np.median([entropies[-1] for entropies, _ in runs["random"]])
    rows = []
    for start_name, group in runs.items():
        iterations = [np.argmax(entropies <= level) for entropies, _ in group if entropies.min() <= level]
        sweeps = []
        for start, (_, mixture) in zip(starts[start_name], group, strict=True):
            scores, table_rows = tabulate_scores(image, mixture)
            sweeps.append(relax_scores(scores, start.apply(image, mask), rows=table_rows).sweeps)
        finals = [entropies[-1] for entropies, _ in group]
        reached = f"{len(iterations)} of {len(group)}"
        rows.append(
            (
                start_name,
                reached,
                np.mean(iterations) if iterations else "never",
                np.mean(sweeps),
                np.mean(finals),
                min(finals),
            )
        )
    header = ("Start", "Reach it", "EM iterations to it", "Relaxation sweeps", "Final GRE", "Minimum final GRE")
    print_table(f"Table 2, {name}, K = {classes}, fixed GRE {level:.4f} bits", header, rows)


def print_table_3(name, image, mask, classes):
    rows = []
    for method in MULTILEVEL_METHODS:
        quantization = hm.find_thresholds(image, classes, method, mask=mask)
        entropy = compute_relative_entropy(
            quantization.histogram, quantization.weights, quantization.means, quantization.variances
        )
        rows.append((method, quantization.mse, entropy))
    print_table(f"Table 3, {name}, K = {classes}", ("Method", "MSE", "GRE (bits)"), rows)


def print_noise_table(name, image, mask, classes):
    """Add white noise to the pixels, or noise to the histogram by counting only a few pixels."""
    values, random = image[mask], np.random.default_rng(0)
    perturbations = {
        f"pixel noise of {fraction:.0%} of the deviation": lambda fraction=fraction: random.normal(
            values, fraction * values.std()
        )
        for fraction in (0.1, 0.25, 0.5)
    }
    perturbations["a histogram of 2,000 pixels"] = lambda: random.choice(values, 2000)
    rows = []
    for noise_name, perturb in perturbations.items():
        copies, row = [hm.Histogram.of(perturb().round()) for _ in range(10)], [noise_name]
        for method in MULTILEVEL_METHODS:
            clean = hm.find_thresholds(values, classes, method).thresholds
            shifts = [np.abs(hm.find_thresholds(copy, classes, method).thresholds - clean).max() for copy in copies]
            row.append(np.mean(shifts))
        rows.append(row)
    title = f"Maximum shift of a threshold in grey levels, {name} (deviation {values.std():.1f}), K = {classes}"
    print_table(title, ("Noise", *MULTILEVEL_METHODS), rows)


def print_excess_table(histograms):
    rows = []
    for method in MULTILEVEL_METHODS[1:]:
        pairs = [
            (hm.find_thresholds(histogram, classes, method), hm.find_thresholds(histogram, classes))
            for histogram in histograms
            for classes in (3, 4, 5)
        ]
        excess = np.array([quantization.mse / best.mse - 1 for quantization, best in pairs])
        fractions = (np.median(excess), (excess < 0.02).mean(), excess.max(), np.mean([f.converged for f, _ in pairs]))
        rows.append((method, *(f"{fraction:.2%}" for fraction in fractions)))
    header = ("Method", "Median", "Runs within 2%", "Worst", "Converged")
    print_table(f"MSE above the optimum, {len(histograms)} images, K = 3, 4 and 5", header, rows)


def draw_figures(path, image, mask):
    figure = Figure((15, 9), layout="constrained")
    for classes, (above, below) in zip((3, 4, 5), figure.subplots(2, 3).T, strict=True):
        quantization = hm.find_thresholds(image, classes, "slmhq", mask=mask)
        make_histogram_chart(Subvolume({}, Model(quantization, None, ()), [])).draw(above)
        above.set_title(f"K = {classes}")
        below.imshow(make_class_colours(classes)[quantization.apply(image, mask)])
        below.set_axis_off()
    figure.savefig(path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    slices = [read_slice(path) for path in sorted((DATA / "mri-mrbrains").glob("*_t1.tif"))]
    cases = [("cell", data.cell(), np.ones(data.cell().shape, bool), 4), ("MR slice", *slices[0], 5)]
    for print_function in (print_table_1, print_table_2, print_table_3, print_noise_table):
        for case in cases:
            print_function(*case)
    for name, image, mask, _ in cases:
        draw_figures(output_directory / f"{name.replace(' ', '-')}.png", image, mask)
    nuclei = [hm.read_image(path).data for path in sorted((DATA / "nuclei-bbbc039" / "images").iterdir())]
    photographs = [data.camera(), data.cell(), data.coins(), data.moon(), data.page()]
    print_excess_table([*map(hm.Histogram.of, nuclei + photographs), *(hm.Histogram.of(*pair) for pair in slices)])
