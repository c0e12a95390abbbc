"""Quantization of several channels at once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.notes import Note
from histomode._core.options import require_number
from histomode._methods.thresholds.find import note_missing_classes
from histomode._methods.thresholds.names import MAX_CLASSES
from histomode._methods.vector_quantization.joint_histogram import JointHistogram
from histomode._methods.vector_quantization.lloyd import find_centers
from histomode._methods.vector_quantization.nearest import label_nearest
from histomode._methods.vector_quantization.pixels import flatten_pixels

# With this many bins per squared class count, binning adds less than 0.5% to the squared error.
_BIN_FACTOR, _MIN_BIN_COUNT, _MAX_BIN_COUNT = 192, 2048, 1 << 17


@dataclass(frozen=True, eq=False, kw_only=True)
class ChannelQuantization:
    """Class centres in the space of several channels. A pixel belongs to the nearest centre.

    Attributes
    ----------
    centers : ndarray of shape (classes, channels)
        The centres, in the image's units, by ascending sum over the channels.
    mse : float
        The mean over pixels of the squared Euclidean distance to the nearest centre: the distortion D.
    channel_axis : int
        The channel axis of the images that `apply` takes.
    notes : tuple of str
        Messages about the result, such as why there are fewer classes than requested.
    """

    centers: Array
    mse: float
    channel_axis: int
    notes: tuple[Note, ...] = ()

    @property
    def classes(self) -> int:
        """The number of classes."""
        return len(self.centers)

    def apply(self, image: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Label an image 1 to K, and 0 where a channel is not finite or `mask` is zero.

        The labels, and `mask`, have the image's shape without the channel axis.
        """
        pixels, shape = flatten_pixels(image, mask, self.channel_axis, np.ones(self.centers.shape[1]))
        return label_nearest(pixels, self.centers)[0].reshape(shape)


def quantize_channels(
    image: ArrayLike, classes: int = 3, *, channel_axis: int = -1, mask: ArrayLike | None = None
) -> ChannelQuantization:
    """Partition the pixels of a multichannel image into classes of minimal squared error.

    This is k-means on the joint histogram of the channels, with a deterministic start.

    Parameters
    ----------
    image : array_like
        Real numbers in any shape, with 2 to 4 channels. Pixels with a non-finite channel are ignored.
        Distances are in the image's own units, so the channels should have comparable scales.
    classes : int
        From 1 to 256. An image with too few distinct pixels gets fewer classes and a note.
    channel_axis : int
        The axis of the channels.
    mask : array_like, optional
        Only pixels where this is not zero are counted. It has the image's shape without the channel axis.

    Returns
    -------
    ChannelQuantization
        With ``centers``, ``mse`` and ``apply(image)``.

    References
    ----------
    Wang, Adalı and Lo (1997). ``docs/methods/channels.md`` describes the algorithm.

    Examples
    --------
    >>> import histomode as hm
    >>> pixels = [[0, 0], [0, 2], [10, 1], [10, 3], [1, 20], [3, 20]]
    >>> quantization = hm.quantize_channels(pixels, classes=3)
    >>> quantization.centers.tolist(), quantization.mse
    ([[0.0, 1.0], [10.0, 2.0], [2.0, 20.0]], 1.0)
    >>> quantization.apply(pixels).tolist()
    [1, 1, 2, 2, 3, 3]
    """
    require_number("classes", classes or 0, min_value=1, max_value=MAX_CLASSES, integer=True)
    pixels, _ = flatten_pixels(image, mask, channel_axis)
    histogram = JointHistogram.from_pixels(pixels, get_bin_count(classes))
    centers = quantize_histogram(histogram, classes)
    mse = label_nearest(pixels, centers)[1] / max(histogram.counts.sum(), 1)
    notes = note_missing_classes(len(centers), classes)
    return ChannelQuantization(centers=centers, mse=float(mse), channel_axis=channel_axis, notes=notes)


def get_bin_count(classes: int) -> int:
    """Return the maximum number of bins of the joint histogram for this many classes."""
    return min(max(_BIN_FACTOR * int(classes) ** 2, _MIN_BIN_COUNT), _MAX_BIN_COUNT)


def quantize_histogram(histogram: JointHistogram, classes: int) -> Array:
    """Return the centres of up to `classes` classes, in label order."""
    centers = histogram.means if len(histogram) <= classes else find_centers(histogram, classes)
    return centers[order_classes(centers)]


def order_classes(centers: Array) -> Array:
    """Return the indices that sort `centers` by their sum, and then by channel."""
    return np.lexsort([*centers.T[::-1], centers.sum(axis=1)])
