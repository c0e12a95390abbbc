"""Detection of the nuclei in one window, from its pixels and a calibration alone."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from histomode._core.arrays import Array
from histomode._core.threads import map_threads
from histomode._jobs.nuclei import decoding
from histomode._jobs.nuclei.network import ACTIVATION_SCALE, FOREGROUND, TOTAL_STRIDE, load_model, run_network
from histomode._jobs.nuclei.options import Modality
from histomode._ndimage.filters import blur_gaussian

WORKING_DIAMETER_PX = 13.3
"""The network is fitted on images that are resampled to nuclei of about this diameter."""

HALO_DIAMETERS, Z_HALO_DEPTHS = 3.0, 1.5
"""A nucleus this far from every cut edge of a window is found as in the whole image, to a few pixels."""

_MIN_WORKING_DEPTH = 7  # Planes are averaged as long as a nucleus spans this many.
_Z_SIGMA_DEPTHS = 0.19  # Joins the votes of one nucleus, and not those of the next one along Z.
# Fractions of the level of a nucleus's brightest section. In a section under the first, voxels under the
# second are out-of-focus light.
_FOCUS_FRACTION, _EDGE_FRACTION = 0.95, 0.75
_LOGITS_PER_CONTRAST = 20  # About the slope of the network's foreground logit at an outline.
_RESAMPLING_EDGE_PX = 1.5  # The edge width of a perfectly sharp nucleus on the working grid.
# The odds of a nucleus fall by this power of its edge width beyond this many typical edge widths. Low-confidence
# objects are then rejected at 1.5 widths, and high-confidence ones at 2.2.
_BLUR_EXPONENT, _MAX_SHARP_WIDTH = 8.0, 1.25
# The odds of an object at the image border rise by this power of the working pixel's size. At high magnification a
# plainly visible sliver is one working pixel thick, which the network rates as it would a speck.
_SLIVER_EXPONENT = 0.7
# In a culture, an object under this fraction of the typical area and under this confidence may be a lobe of its
# neighbour. Between nuclei of fewer input pixels than this, a dark line is not resolved.
_MAX_LOBE_AREA, _MAX_LOBE_CONFIDENCE, _MIN_LOBED_DIAMETER_PX = 0.5, 0.92, 24
_MIN_SLAB_CONFIDENCE = 0.25  # A slab of a nucleus in a stack has less confidence than the whole would.
_MIN_DEPTH_FRACTION = 0.5  # Fraction of a typical depth. A thinner object loses confidence in proportion.


@dataclass(frozen=True)
class Calibration(ABC):
    """The whole-image statistics that detection needs. The field names are keys of result.json.

    Attributes
    ----------
    diameter_px : tuple of float
        The diameter of a typical nucleus along each of ([Z,] Y, X).
    working_diameter_px : float
        Its greatest diameter after resampling.
    quality : float
        `Probe.quality` of a trial detection, from 0 to 1.
    edge_width : float or None
        The width of a typical nucleus's edge, in diameters. None in tissue, whose nuclei differ in focus.
    """

    modality: ClassVar[Modality]

    diameter_px: tuple[float, ...]
    working_diameter_px: float
    quality: float
    edge_width: float | None

    @property
    def depth(self) -> float:
        """The number of planes that a typical nucleus spans. 0 unless the image is a stack."""
        return sum(self.diameter_px[:-2])

    @property
    def alignment(self) -> tuple[int, int, int]:
        """Windows that start at multiples of these (Z, Y, X) pixels share all their grids."""
        y, x = (math.ceil(length * TOTAL_STRIDE / self.working_diameter_px) for length in self.diameter_px[-2:])
        return max(int(self.depth // _MIN_WORKING_DEPTH), 1), y, x

    @property
    def pixel_sizes(self) -> Array:
        """The (Z, Y, X) size of a working pixel, in input pixels."""
        return np.divide(self.alignment, (1, TOTAL_STRIDE, TOTAL_STRIDE))

    @property
    def typical_area_px(self) -> float:
        """The area of a typical nucleus's section, in working pixels."""
        return float(math.pi / 4 * np.prod(self.diameter_px[-2:] / self.pixel_sizes[1:]))

    @abstractmethod
    def resample(self, pixels: Array) -> Array:
        """Convert (Z, Y, X[, S]) `pixels`, masked or NaN where invalid, to planes at the working scale."""

    @abstractmethod
    def compute_features(self, plane: Array) -> tuple[Array, Array]:
        """Return the signal that is summed over each object, and the network's input for one plane from `resample`."""

    def is_plausible(self, sections: Array) -> Array | bool:
        """Return false for the rows of `sections` whose signal rules out a nucleus."""
        return True


@dataclass(frozen=True)
class Candidates:
    """The objects at the working scale. Arrays by object have an entry 0 for the background.

    `labels`, `sections` and `modes` are those of `decoding.cluster_votes`, and `outputs` are the network's.
    """

    outputs: Array
    labels: Array
    sections: Array
    modes: Array
    confidence: Array


@dataclass(frozen=True)
class Detection:
    """The nuclei of a window: (Z, Y, X) int32 `labels` from 1, and the `confidence` and centre of each."""

    labels: Array
    confidence: Array
    centres: Array


def detect_in_window(pixels: Array, calibration: Calibration, min_confidence: float) -> Detection:
    """Detect the nuclei in (Z, Y, X[, S]) `pixels`. A plane has one Z."""
    candidates, pixel_sizes = find_candidates(pixels, calibration), calibration.pixel_sizes
    keep_mask = candidates.confidence >= min_confidence
    keep_mask[0] = False
    working_labels = (np.cumsum(keep_mask, dtype=np.int32) * keep_mask).take(candidates.labels)
    labels, z_factor = np.zeros(pixels.shape[:3], np.int32), calibration.alignment[0]
    for z, (plane, outputs) in enumerate(zip(working_labels, candidates.outputs, strict=True)):
        planes = labels[z * z_factor : (z + 1) * z_factor]
        decoding.upsample_labels(plane, outputs, pixel_sizes[1:], planes[0])
        planes[1:] = planes[0]
    centres = np.minimum((candidates.modes[keep_mask] + 0.5) * pixel_sizes, np.subtract(labels.shape, 1))
    return Detection(labels, candidates.confidence[keep_mask], centres.astype(np.int64))


def find_candidates(pixels: Array, calibration: Calibration) -> Candidates:
    """Run the network on each plane, cluster its votes, and rate the objects."""
    model = load_model(calibration.modality)

    def process_plane(plane: Array) -> tuple[Array, Array]:
        signal, features = calibration.compute_features(plane)
        return signal, run_network(model, features)

    planes = map_threads(process_plane, calibration.resample(pixels))
    signal, outputs = (np.stack(arrays) if len(planes) > 1 else arrays[0][None] for arrays in zip(*planes, strict=True))
    is_sparse_plane = bool(calibration.edge_width) and len(planes) == 1
    sliver_logit = is_sparse_plane * _SLIVER_EXPONENT * math.log(max(calibration.pixel_sizes[-1], 1))
    _raise_border_foreground(outputs[0], sliver_logit / 2)
    depth = calibration.depth / calibration.alignment[0]
    labels, sections, modes = decoding.cluster_votes(outputs, signal, _Z_SIGMA_DEPTHS * depth)
    logits = (decoding.compute_predictors(labels, sections, modes) * model.confidence_weights).sum(axis=-1)
    if calibration.edge_width:
        logits += _rate_focus(sections, calibration.edge_width * calibration.working_diameter_px)
    logits += sliver_logit * (sections[..., decoding.BORDER_AREA] > 0)
    confidence = (0.5 + 0.5 * np.tanh(logits / 2)) * calibration.is_plausible(sections)
    confidence = (
        confidence[:, 0] if len(labels) == 1 else _refine_along_z(outputs, labels, signal, sections, confidence, depth)
    )
    if calibration.edge_width and calibration.diameter_px[-1] >= _MIN_LOBED_DIAMETER_PX:
        # The volume of an ellipsoid.
        typical_size = calibration.typical_area_px * max(min(depth * 2 / 3, len(labels)), 1)
        _merge_lobes(labels, signal, sections.sum(axis=1), confidence, typical_size)
    return Candidates(outputs, labels, sections, modes, confidence)


def _refine_along_z(
    outputs: Array, labels: Array, signal: Array, sections: Array, confidence: Array, depth: float
) -> Array:
    """Remove out-of-focus voxels and sections in place, and reduce the (label, Z) `confidence` along Z.

    `depth` is the number of working planes that a typical nucleus spans.
    """
    light = np.maximum(sections[..., decoding.SUM_SIGNAL], 1e-9)
    levels = light / np.maximum(sections[..., decoding.AREA], 1)
    peak_levels = np.take_along_axis(levels, light.argmax(axis=1)[:, None], axis=1)
    thresholds = np.where(levels < _FOCUS_FRACTION * peak_levels, _EDGE_FRACTION * peak_levels, -np.inf)
    _remove_out_of_focus_voxels(outputs, labels, signal, thresholds.astype(np.float32))
    is_in_focus = levels >= peak_levels / 2
    sections[~is_in_focus] = 0
    is_clipped = is_in_focus[:, 0] | is_in_focus[:, -1]
    thickness = is_in_focus.sum(axis=1) * (1 + is_clipped) / (_MIN_DEPTH_FRACTION * depth)
    return np.average(confidence, axis=1, weights=light * is_in_focus) * np.minimum(thickness, 1)


def _raise_border_foreground(outputs: Array, logit: float) -> None:
    """Add `logit` to the two outermost pixels of (Y, X, 4) `outputs`, between which a sliver's outline lies."""
    foreground = outputs[..., FOREGROUND]
    is_border = np.ones(foreground.shape, bool)
    is_border[2:-2, 2:-2] = False
    foreground[is_border] = np.minimum(foreground[is_border], 100 * ACTIVATION_SCALE) + round(logit * ACTIVATION_SCALE)


def _merge_lobes(labels: Array, signal: Array, sections: Array, confidence: Array, typical_size: float) -> None:
    """Merge, in place, small low-confidence objects into their parent nuclei. Their confidence becomes 0."""
    areas = np.bincount(labels[labels > 0], minlength=len(sections))  # Without the out-of-focus voxels of a stack.
    is_small, is_counted = areas < _MAX_LOBE_AREA * typical_size, (confidence >= 0.5) & (areas > 0)
    is_lobe = is_small & is_counted & (confidence < _MAX_LOBE_CONFIDENCE)
    if is_lobe.any():
        # In a plane, two small objects may be daughter cells. In a stack they are more often slabs of one nucleus.
        is_parent = is_counted & ~is_small if len(labels) == 1 else confidence >= _MIN_SLAB_CONFIDENCE
        parents = decoding.find_lobe_parents(labels, signal, sections, is_lobe, is_parent)
        labels[:] = parents.take(labels)
        np.maximum.at(confidence, parents, confidence.copy())
        confidence[parents != np.arange(len(parents))] = 0


def _rate_focus(sections: Array, typical_edge_px: float) -> Array:
    """Return a logit of 0 for sections about as sharp as the image's nuclei, and less for out-of-focus debris.

    The network cannot tell these apart where it sees no other nucleus.
    """
    levels = np.maximum(sections[..., decoding.SUM_SIGNAL], 1e-9) / np.maximum(sections[..., decoding.AREA], 1)
    slopes = np.maximum(sections[..., decoding.SUM_DROP], 1e-9) / np.maximum(sections[..., decoding.OUTLINE], 1)
    blur = levels / slopes / math.hypot(typical_edge_px, _RESAMPLING_EDGE_PX)
    return -_BLUR_EXPONENT * np.log(np.maximum(blur / _MAX_SHARP_WIDTH, 1)) * (sections[..., decoding.OUTLINE] > 0)


def _remove_out_of_focus_voxels(outputs: Array, labels: Array, signal: Array, thresholds: Array) -> None:
    """Make background, in place, of the voxels under the (label, Z) `thresholds`."""
    for z, plane in enumerate(labels):
        margins = blur_gaussian(signal[z], 1) - thresholds[:, z].take(plane)
        plane[margins < 0] = 0
        # A logit that follows the margin keeps the outline smooth between working pixels.
        logits = np.floor(np.maximum(margins, -1) * (_LOGITS_PER_CONTRAST * ACTIVATION_SCALE))
        outputs[z, ..., FOREGROUND] = np.minimum(outputs[z, ..., FOREGROUND], logits)
