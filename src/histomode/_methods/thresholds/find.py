"""The entry point to all thresholding methods."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.errors import InputError
from histomode._core.notes import Note
from histomode._core.options import require_number
from histomode._methods.thresholds.histogram import Histogram, as_histogram
from histomode._methods.thresholds.iterative import find_splits, threshold_cm, threshold_som
from histomode._methods.thresholds.names import TWO_CLASS_METHODS, require_method
from histomode._methods.thresholds.optimal import find_optimal_splits
from histomode._methods.thresholds.quantization import Quantization, quantize
from histomode._methods.thresholds.slmhq import threshold_slmhq
from histomode._methods.thresholds.two_class import TWO_CLASS_FUNCTIONS

_NOT_CONVERGED_TEXTS = {
    "slmhq": "The self-organizing rule did not reach its tolerance; Lloyd's iteration was used instead.",
    "minimum": "The histogram does not smooth to two peaks, so the threshold is the mean.",
    "intermodes": "The histogram does not smooth to two peaks, so the threshold is the mean.",
}


def find_thresholds(
    image: ArrayLike | Histogram,
    classes: int | None = None,
    method: str = "optimal",
    *,
    mask: ArrayLike | None = None,
    alpha: float | None = None,
    epsilon: float | None = None,
) -> Quantization:
    """Choose the thresholds that partition an image's values into classes.

    Parameters
    ----------
    image : array_like or Histogram
        Real numbers in any shape, of which those not finite are ignored; or a histogram, such as the sum of
        the histograms of a cohort.
    classes : int, optional
        From 1 to 256. The default is 3, or 2 for a two-class method. An image with too few distinct values
        gets fewer classes and a note.
    method : str
        ``"optimal"`` gives the minimum mean squared error. It is exact up to 65,536 distinct values;
        with more, its root mean squared error is within ``histogram.bin_width`` of the minimum.
        ``"slmhq"`` is the self-organizing rule of the paper, and ``"som"`` and ``"cm"`` are its baselines.
        The two-class methods are ``"otsu"`` (which also takes more classes), ``"li"``, ``"yen"``,
        ``"triangle"``, ``"isodata"``, ``"mean"``, ``"minimum"``, ``"intermodes"``, ``"huang"``,
        ``"max_entropy"``, ``"renyi"``, ``"min_error"``, ``"moments"``, ``"percentile"`` and ``"shanbhag"``.
    mask : array_like, optional
        Only pixels where this is not zero are counted.
    alpha, epsilon : float, optional
        For ``"slmhq"``: the learning rate (default 1/K³) and the tolerance in the image's units (default
        half a grey level).

    Returns
    -------
    Quantization
        With ``thresholds``, ``means``, ``variances``, ``weights``, ``mse``, ``compression_ratio`` and
        ``apply(image)``.

    References
    ----------
    Wang, Adalı and Lo (1997). ``docs/methods/thresholds.md`` says where we depart from it.

    Examples
    --------
    >>> import histomode as hm
    >>> values = [1, 2, 3, 11, 12, 13, 40, 42]
    >>> quantization = hm.find_thresholds(values, classes=3)
    >>> quantization.thresholds.tolist(), quantization.means.tolist()
    ([7, 26], [2.0, 12.0, 41.0])
    >>> quantization.apply(values).tolist()
    [1, 1, 1, 2, 2, 2, 3, 3]
    """
    require_method(method, classes)
    require_number("alpha", alpha, greater_than=0)
    require_number("epsilon", epsilon, greater_than=0)
    if method != "slmhq" and (alpha, epsilon) != (None, None):
        raise InputError(f"alpha and epsilon apply only to the method slmhq, not {method}; omit them")
    classes = int(classes or (2 if method in TWO_CLASS_METHODS else 3))
    histogram = as_histogram(image, mask)

    if len(histogram) <= classes or classes == 1:
        quantization = quantize(histogram, np.arange(1, min(len(histogram), classes)), method)
        return replace(quantization, notes=note_missing_classes(quantization.classes, classes))
    if method == "optimal" or (method == "otsu" and classes > 2):
        return quantize(histogram, find_optimal_splits(histogram, classes), method)
    if method == "slmhq":
        search = threshold_slmhq(histogram, classes, alpha, epsilon)
    elif method in TWO_CLASS_FUNCTIONS:
        search = TWO_CLASS_FUNCTIONS[method](histogram)
    else:
        search = (threshold_som if method == "som" else threshold_cm)(histogram, classes)
    text = _NOT_CONVERGED_TEXTS.get(method, f"Method {method} did not converge; the last iterate is used.")
    return replace(
        quantize(histogram, find_splits(histogram, search.offsets), method, search.offsets),
        iterations=search.iterations,
        converged=search.converged,
        notes=() if search.converged else (Note("thresholds_not_converged", text),),
    )


def note_missing_classes(actual: int, requested: int) -> tuple[Note, ...]:
    if actual == requested:
        return ()
    text = f"The image has only {actual} distinct values, so there are {actual} classes, not {requested}."
    if actual == 0:
        text = "No pixel is finite and inside the mask, so there are no classes."
    elif actual == 1:
        text = f"Every pixel has the same value, so there is one class, not {requested}."
    return (Note("too_few_values", text),)
