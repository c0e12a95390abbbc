"""Comparison of detected objects with ground truth."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.options import require_number
from histomode._measure.checks import as_labels
lazy from histomode._ndimage.components import label_components


@dataclass(frozen=True, eq=False)
class Comparison:
    """Agreement between detected and true objects. A score whose denominator is 0 is 1.

    Attributes
    ----------
    true_positives, false_positives, false_negatives : int
        The numbers of matched pairs, unmatched detected objects and unmatched true objects.
    false_positive_percent, false_negative_percent : float
        Equation 10 of Rodríguez (2008): each error count divided by itself plus the true object count.
    precision, recall, f1 : float
        Object-level scores.
    dice : float
        The pixel-level Dice coefficient of the two foregrounds.
    xor : ndarray of bool
        The pixels that are foreground in one image only.
    """

    true_positives: int
    false_positives: int
    false_negatives: int
    false_positive_percent: float
    false_negative_percent: float
    precision: float
    recall: float
    f1: float
    dice: float
    xor: Array = field(repr=False)


def compare_labels(found: ArrayLike, truth: ArrayLike, *, min_iou: float = 0.5) -> Comparison:
    """Match detected objects one to one with true objects, and score the result.

    Parameters
    ----------
    found, truth : array_like
        Label images of one shape, 2-D or 3-D, with 0 for background. An image with a single nonzero value
        is a mask: its objects are its connected components, with diagonal connectivity.
    min_iou : float
        The minimum intersection over union of a match. At 0, any overlap is a match.

    Returns
    -------
    Comparison

    References
    ----------
    Rodríguez (2008), equation 10 and figure 10.

    Examples
    --------
    >>> import histomode as hm
    >>> score = hm.compare_labels([[1, 1, 0, 2]], [[5, 5, 0, 0]])
    >>> score.precision, score.recall, score.false_positive_percent
    (0.5, 1.0, 50.0)
    """
    require_number("min_iou", min_iou, min_value=0, max_value=1)
    found, truth = as_labels(found, "found"), as_labels(truth, "truth")
    if found.shape != truth.shape:
        raise InputError(f"found has shape {found.shape} and truth has shape {truth.shape}; they must be equal")
    found_labels, true_labels, lengths = _encode_joint_runs(label_if_mask(found), label_if_mask(truth))
    found_index, found_sizes = _index_objects(found_labels, lengths)
    true_index, true_sizes = _index_objects(true_labels, lengths)
    found_count, true_count = len(found_sizes), len(true_sizes)

    is_overlap = (found_labels != 0) & (true_labels != 0)
    pairs, pair_index = np.unique((found_index * true_count + true_index)[is_overlap], return_inverse=True)
    overlap = np.bincount(pair_index, lengths[is_overlap])
    rows, columns = np.divmod(pairs, max(true_count, 1))
    is_match = overlap >= min_iou * (found_sizes[rows] + true_sizes[columns] - overlap)
    graph = sparse.csr_array((overlap[is_match], (rows[is_match], columns[is_match])), (found_count, true_count))
    match_count = int((sparse.csgraph.maximum_bipartite_matching(graph) >= 0).sum())

    return Comparison(
        **score_matches(match_count, found_count, true_count),
        dice=_divide_or_one(2 * int(overlap.sum()), int(found_sizes.sum() + true_sizes.sum())),
        xor=(found != 0) ^ (truth != 0),
    )


def score_matches(match_count: int, found_count: int, true_count: int) -> dict[str, Any]:
    """Return the object-level fields of `Comparison`."""
    false_positives, false_negatives = found_count - match_count, true_count - match_count
    return {
        "true_positives": match_count,
        "false_positives": false_positives,
        "false_negatives": false_negatives,
        "false_positive_percent": 100 * false_positives / max(true_count + false_positives, 1),
        "false_negative_percent": 100 * false_negatives / max(true_count + false_negatives, 1),
        "precision": _divide_or_one(match_count, found_count),
        "recall": _divide_or_one(match_count, true_count),
        "f1": _divide_or_one(2 * match_count, found_count + true_count),
    }


def label_if_mask(labels: Array) -> Array:
    """Return `labels`, or its connected components if it has a single nonzero value."""
    if np.count_nonzero(labels == labels.max()) != np.count_nonzero(labels):
        return labels
    return label_components(labels, diagonal=True)[0]


def _encode_joint_runs(found: Array, truth: Array) -> tuple[Array, Array, Array]:
    """Return both labels and the length of each run in which neither image changes."""
    first, second = found.ravel(), truth.ravel()
    changes = np.ones(first.size + 1, bool)
    np.logical_or(first[1:] != first[:-1], second[1:] != second[:-1], out=changes[1:-1])
    edges = np.flatnonzero(changes)
    return first[edges[:-1]], second[edges[:-1]], np.diff(edges)


def _index_objects(labels: Array, lengths: Array) -> tuple[Array, Array]:
    """Return the object index of each foreground run, and the pixel count of each object."""
    is_foreground = labels != 0
    index = np.searchsorted(np.unique(labels[is_foreground]), labels)
    return index, np.bincount(index[is_foreground], lengths[is_foreground])


def _divide_or_one(numerator: int, denominator: int) -> float:
    return numerator / denominator if denominator else 1.0
