"""The demo's input as arrays."""

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._jobs.vessels.synthetic import make_stained_field


def make_demo_field() -> tuple[Image, Array]:
    """Draw the synthetic DAB-stained field of ``histomode demo``.

    Returns
    -------
    tuple of Image and ndarray
        The RGB field with its pixel size, and the labels of its true vessels.
    """
    field = make_stained_field()
    return field.image, field.labels
