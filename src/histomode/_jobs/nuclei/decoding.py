"""From the network's outputs to objects: each nuclear pixel votes for a centre, and joins its vote's mode.

Arrays are (Z, Y, X) at the working scale; a plane has one Z. A section is one plane of one object.
"""

import math

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel
from histomode._core.arrays import Array
from histomode._jobs.nuclei.network import ACTIVATION_SCALE, FOREGROUND, OFFSET_UNIT_PX, OFFSET_X, OFFSET_Y, QUALITY
from histomode._ndimage.filters import blur_gaussian
from histomode._ndimage.resample import downsample

AREA, SUM_FOREGROUND, SUM_QUALITY, SUM_SIGNAL, SUM_SCATTER, OUTLINE, SUM_DROP, BORDER_AREA = range(8)
"""The columns of the table of sections: sums over their pixels, or over their pixel edges with the background."""

CROWDING_COVERAGES = (0.3, 0.55)
"""The nuclear fraction of the area in a dense culture, and in packed tissue."""

_CROWDING_SIGMA = 2.5  # In blocks of 8 pixels: one and a half diameters.
_VOTE_SIGMA_PX = 1.5  # About a tenth of a diameter. The centres of two nuclei are several times further apart.
_REFINEMENT_COUNT, _REFINEMENT_STEP = (2, 0.7)  # A vote moves on by the offset that is predicted where it lands.
_WAIST_FRACTION = 0.95  # Of the lower mode. A shallower dip along Z is the texture of one nucleus.
_RIDGE_DRIFT_PX = 1  # How far the centre of one nucleus may move from a plane to the next.
_MIN_JOINED_LEVEL = 0.75  # Fraction of the dimmer object's level. A darker contact is a gap between nuclei.
_OFFSET_SCALE = OFFSET_UNIT_PX / ACTIVATION_SCALE
_SIGMOID = (1 / (1 + np.exp(-(np.arange(256) - 127.5) / 16))).astype(np.float32)  # Of logits from -8 to 8.


def cluster_votes(outputs: Array, signal: Array, z_sigma: float = 0.0) -> tuple[Array, Array, Array]:
    """Group the nuclear pixels into objects.

    Parameters
    ----------
    outputs : ndarray
        (Z, Y, X, 4), from `run_network`.
    signal : ndarray
        The brightness of each pixel. In a stack it weights the votes, so that modes lie in focus.
    z_sigma : float
        The smoothing of the votes along Z, in planes.

    Returns
    -------
    labels : ndarray of int32
    sections : ndarray
        (label, Z, column). Label 0 is the background, and is all zeros.
    modes : ndarray
        (label, 3): the voxel of each object's mode.
    """
    votes, targets = np.zeros(signal.shape, np.float32), np.empty(signal.shape, np.int32)
    _cast_votes(outputs, signal, votes, targets)
    density = blur_gaussian(votes, (z_sigma, _VOTE_SIGMA_PX, _VOTE_SIGMA_PX))
    mode_indices = np.zeros(signal.size + 1, np.int32)
    count = _climb_to_modes(density, targets, np.zeros(signal.size, np.int32), mode_indices)
    modes = np.column_stack(np.unravel_index(mode_indices[: count + 1], signal.shape))
    sections = np.zeros((count + 1, len(signal), BORDER_AREA + 1))
    _sum_sections(outputs, signal, targets, modes, sections)
    return targets, sections, modes


def find_lobe_parents(labels: Array, signal: Array, sections: Array, is_lobe: Array, is_parent: Array) -> Array:
    """Return, for each label, the label of the nucleus that it is part of: usually itself.

    An object in the mask `is_lobe` joins a larger neighbour in `is_parent` unless a dark line separates them.
    `sections` is (label, column), summed along Z.
    """
    pixels, steps = np.flatnonzero(is_lobe.take(labels)), np.eye(labels.ndim, dtype=np.intp)
    coordinates = np.array(np.unravel_index(pixels, labels.shape))[:, None] + np.hstack([steps, -steps])[..., None]
    neighbours, areas = np.ravel_multi_index(tuple(coordinates), labels.shape, mode="clip"), sections[:, AREA]
    is_contact = (areas * is_parent)[labels.take(neighbours)] > areas[labels.take(pixels)]
    keys = labels.take(pixels).astype(np.int64) * len(sections) + labels.take(neighbours)
    pairs, indices, lengths = np.unique(keys[is_contact], return_inverse=True, return_counts=True)
    line_levels = np.bincount(indices, np.minimum(signal.take(pixels), signal.take(neighbours))[is_contact]) / lengths
    lobes, neighbour_labels = np.divmod(pairs, len(sections))
    levels = sections[:, SUM_SIGNAL] / np.maximum(sections[:, AREA], 1)
    is_joined = line_levels > _MIN_JOINED_LEVEL * np.minimum(levels[lobes], levels[neighbour_labels])
    parents = np.arange(len(sections), dtype=np.int32)
    for index in np.flatnonzero(is_joined)[np.argsort(lengths[is_joined], kind="stable")]:  # The longest contact wins.
        parents[lobes[index]] = neighbour_labels[index]
    while (parents[parents] != parents).any():  # A parent may be a lobe too.
        parents = parents[parents]
    return parents


def compute_predictors(labels: Array, sections: Array, modes: Array) -> Array:
    """Return what the confidence of each section is regressed on, along a new last axis.

    The first predictor is 1, and the second is the crowding around the object, from 0 to 1.
    """
    coverage = blur_gaussian(downsample(labels[:, ::2, ::2] > 0, (1, 4, 4)), (0, _CROWDING_SIGMA, _CROWDING_SIGMA))
    crowding = np.interp(coverage[modes[:, 0], modes[:, 1] // 8, modes[:, 2] // 8], CROWDING_COVERAGES, (0, 1))
    area = np.maximum(sections[..., AREA], 1)
    foreground, quality, scatter = (sections[..., c] / area for c in (SUM_FOREGROUND, SUM_QUALITY, SUM_SCATTER))
    log_area, is_clipped = np.log(area / 100), sections[..., BORDER_AREA] > 0
    smallness = np.minimum(log_area + 0.7, 0)
    columns = (
        1,
        crowding[:, None],
        quality,
        np.log(quality + 0.02),
        np.log(1.01 - foreground),
        np.log(scatter + 0.1),
        log_area,
        smallness,
        is_clipped,
        is_clipped * smallness,
    )
    return np.stack(np.broadcast_arrays(*columns), axis=-1)


@inline_kernel
def _get_probability(logit: int) -> float:
    return _SIGMOID[min(max((logit * 16) // ACTIVATION_SCALE + 128, 0), 255)]  # type: ignore[no-any-return]


@inline_kernel
def _follow_offset(plane: Array, y: int, x: int) -> tuple[float, float]:
    return (
        min(max(y + plane[y, x, OFFSET_Y] * _OFFSET_SCALE, 0.0), plane.shape[0] - 1.0),
        min(max(x + plane[y, x, OFFSET_X] * _OFFSET_SCALE, 0.0), plane.shape[1] - 1.0),
    )


@kernel
def _cast_votes(outputs: Array, signal: Array, votes: Array, targets: Array) -> None:
    """Add each nuclear pixel's vote, and store its flat index in `targets`. Other pixels get -1."""
    depth, height, width = votes.shape
    for z in range(depth):
        plane = outputs[z]
        for y in range(height):
            for x in range(width):
                if plane[y, x, FOREGROUND] <= 0:
                    targets[z, y, x] = -1
                    continue
                centre_y, centre_x = _follow_offset(plane, y, x)
                row, column = int(centre_y + 0.5), int(centre_x + 0.5)
                for _ in range(_REFINEMENT_COUNT):
                    if plane[row, column, FOREGROUND] > 0:
                        next_y, next_x = _follow_offset(plane, row, column)
                        centre_y += _REFINEMENT_STEP * (next_y - centre_y)
                        centre_x += _REFINEMENT_STEP * (next_x - centre_x)
                        row, column = int(centre_y + 0.5), int(centre_x + 0.5)
                weight = max(signal[z, y, x], 0.0) if depth > 1 else _get_probability(plane[y, x, QUALITY])
                votes[z, row, column] += weight
                targets[z, y, x] = (z * height + row) * width + column


@inline_kernel
def _find_higher_voxel(density: Array, z: int, y: int, x: int) -> int:
    """The flat index of a denser voxel on the ridge through a mode, before any waist; or else of the mode."""
    depth, height, width = density.shape
    for step in (-1, 1):
        plane, row, column = z + step, y, x
        while 0 <= plane < depth:
            top, left = max(row - _RIDGE_DRIFT_PX, 0), max(column - _RIDGE_DRIFT_PX, 0)
            for other_row in range(top, min(row + _RIDGE_DRIFT_PX + 1, height)):
                for other_column in range(left, min(left + 2 * _RIDGE_DRIFT_PX + 1, width)):
                    if density[plane, other_row, other_column] > density[plane, row, column]:
                        row, column = other_row, other_column
            if density[plane, row, column] > density[z, y, x]:
                return (plane * height + row) * width + column
            if density[plane, row, column] < _WAIST_FRACTION * density[z, y, x]:
                break
            plane += step
    return (z * height + y) * width + x


@kernel
def _climb_to_modes(density: Array, targets: Array, known_labels: Array, mode_indices: Array) -> int:
    """Replace each target by the label of the mode that steepest ascent reaches. Return the mode count."""
    depth, height, width = density.shape
    values, labels, count = density.ravel(), targets.ravel(), 0
    for pixel in range(len(labels)):
        start = index = labels[pixel]
        if start < 0:
            labels[pixel] = 0
            continue
        while not known_labels[index]:
            z, y, x, best = index // (height * width), index // width % height, index % width, index
            for plane in range(max(z - 1, 0), min(z + 2, depth)):
                for row in range(max(y - 1, 0), min(y + 2, height)):
                    for column in range(max(x - 1, 0), min(x + 2, width)):
                        other = (plane * height + row) * width + column
                        if values[other] > values[best] or (values[other] == values[best] and other > best):
                            best = other
            if best == index and depth > 1:
                best = _find_higher_voxel(density, z, y, x)
            if best == index:
                count += 1
                known_labels[index], mode_indices[count] = count, index
            index = best
        labels[pixel] = known_labels[start] = known_labels[index]
    return count


@kernel
def _sum_sections(outputs: Array, signal: Array, labels: Array, modes: Array, sections: Array) -> None:
    depth, height, width = labels.shape
    for z in range(depth):
        plane = outputs[z]
        for y in range(height):
            for x in range(width):
                label = labels[z, y, x]
                if label:
                    centre_y, centre_x = _follow_offset(plane, y, x)
                    scatter = math.sqrt((centre_y - modes[label, 1]) ** 2 + (centre_x - modes[label, 2]) ** 2)
                    sections[label, z, AREA] += 1
                    sections[label, z, SUM_FOREGROUND] += _get_probability(plane[y, x, FOREGROUND])
                    sections[label, z, SUM_QUALITY] += _get_probability(plane[y, x, QUALITY])
                    sections[label, z, SUM_SIGNAL] += signal[z, y, x]
                    sections[label, z, SUM_SCATTER] += scatter
                    for row, column in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                        if 0 <= row < height and 0 <= column < width and not labels[z, row, column]:
                            sections[label, z, OUTLINE] += 1
                            sections[label, z, SUM_DROP] += signal[z, y, x] - signal[z, row, column]
                    sections[label, z, BORDER_AREA] += y == 0 or x == 0 or y == height - 1 or x == width - 1


def upsample_labels(labels: Array, outputs: Array, pixel_sizes: Array, target: Array) -> None:
    """Fill the zeroed (Y, X) `target` from one working plane, whose pixels are `pixel_sizes` of the target's.

    The outline is where the interpolated foreground logit is 0, so it is finer than the working pixels.
    """
    rows, columns = (
        ((np.arange(length) + 0.5) / size - 0.5).clip(0, limit - 1)
        for length, size, limit in zip(target.shape, pixel_sizes, labels.shape, strict=True)
    )
    column_bounds = np.searchsorted(columns, np.arange(labels.shape[1] + 1))
    _interpolate_labels(labels, outputs, rows, columns, column_bounds, target)


@kernel
def _interpolate_labels(
    labels: Array, outputs: Array, rows: Array, columns: Array, column_bounds: Array, target: Array
) -> None:
    height, width = labels.shape
    for y in range(len(rows)):
        top = int(rows[y])
        bottom, down = min(top + 1, height - 1), rows[y] - top
        for left in range(width):
            right = min(left + 1, width - 1)
            corners = (labels[top, left], labels[top, right], labels[bottom, left], labels[bottom, right])
            if not corners[0] | corners[1] | corners[2] | corners[3]:
                continue
            is_interior = corners[0] == corners[1] == corners[2] == corners[3]
            for x in range(column_bounds[left], column_bounds[left + 1]):
                if is_interior:
                    target[y, x] = corners[0]
                    continue
                across = columns[x] - left
                weights = ((1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across)
                logit = weights[0] * outputs[top, left, FOREGROUND] + weights[1] * outputs[top, right, FOREGROUND]
                logit += weights[2] * outputs[bottom, left, FOREGROUND]
                if logit + weights[3] * outputs[bottom, right, FOREGROUND] > 0:
                    target[y, x] = _select_label(corners, weights)


@inline_kernel
def _select_label(corners: tuple[int, ...], weights: tuple[float, ...]) -> int:
    """The nonzero label with the greatest total weight among the four corners."""
    best_label, best_weight = 0, 0.0
    for label in corners:
        weight = 0.0
        for corner in range(4):
            weight += weights[corner] * (corners[corner] == label)
        if label and weight > best_weight:
            best_label, best_weight = label, weight
    return best_label
