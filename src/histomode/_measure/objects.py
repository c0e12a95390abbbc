"""The object table: position, size, shape and intensity."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.options import require_number
from histomode._core.tables import make_table
from histomode._core.threads import map_threads
from histomode._measure.boundaries import compute_boundary_size, count_crossings, measure_hulls
from histomode._measure.checks import as_labels
from histomode._ndimage.components import find_components
from histomode._ndimage.moments import compute_moments
from histomode._ndimage.run_length import Runs

_RUNS_PER_CHUNK = 25_000  # Keeps the temporary arrays of one thread in cache.


def measure_objects(
    labels: ArrayLike,
    *,
    spacing_um: float | Sequence[float] | None = None,
    intensities: Mapping[str, ArrayLike] | None = None,
) -> Array:
    """Measure the position, size, shape and intensity of every labelled object.

    Parameters
    ----------
    labels : array_like
        A 2-D or 3-D image of integers. All pixels of one value are one object; 0 is background. In a
        boolean mask, each 8- or 26-connected component is one object, labelled in raster order.
    spacing_um : float or sequence of float, optional
        The pixel spacing along each axis. Without it, the physical columns are NaN.
    intensities : mapping of str to array_like, optional
        Images of the same shape. Each adds the columns ``mean_NAME``, ``max_NAME`` and ``total_NAME``.

    Returns
    -------
    ndarray
        A structured array with one row per object, in ascending label order. ``pandas.DataFrame`` accepts it.
        The columns are described in ``docs/results.md``.

    References
    ----------
    Perimeter and surface area follow Crofton's formula on 4 and 13 directions.

    Examples
    --------
    >>> import histomode as hm
    >>> objects = hm.measure_objects([[1, 1, 0], [0, 0, 2]], spacing_um=0.5)
    >>> objects["area_um2"].tolist()
    [0.5, 0.25]
    """
    labels = as_labels(labels)
    spacing = _validate_spacing(spacing_um, labels.ndim)
    for name, image in (intensities or {}).items():
        if np.shape(image) != labels.shape:
            raise InputError(f"intensities[{name!r}] has shape {np.shape(image)}, not {labels.shape}")
    runs = find_components(labels, diagonal=True) if labels.dtype == bool else Runs.from_labels(labels)
    return make_table(measure_runs(runs, spacing, intensities))


def measure_runs(
    runs: Runs, spacing_um: tuple[float, ...] | None, intensities: Mapping[str, ArrayLike] | None = None
) -> dict[str, Array]:
    """Return the columns of `measure_objects` for run-length encoded objects."""
    flat = {name: np.ravel(image) for name, image in (intensities or {}).items()}
    size_column = "area_px" if len(runs.shape) == 2 else "volume_px"

    def measure_chunk(chunk: Runs) -> dict[str, Array]:
        columns, pixels = _measure_shapes(chunk, spacing_um), chunk.list_pixel_indices() if flat else None
        for name, values in flat.items():
            columns |= _measure_intensity(name, values[pixels], columns[size_column])
        return columns

    chunks = map_threads(measure_chunk, runs.split(_RUNS_PER_CHUNK))
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _measure_shapes(runs: Runs, spacing_um: tuple[float, ...] | None) -> dict[str, Array]:
    ndim = len(runs.shape)
    centroids, covariance = compute_moments(runs)
    size, centre, (low, high) = runs.areas(), centroids.T, np.split(runs.boxes, 2)
    crossings = count_crossings(runs)
    unit = (1.0,) * ndim
    in_pixels, shape = _compute_size_columns(runs, size, covariance, crossings, unit)
    if spacing_um is None:
        physical = {name: np.full(len(size), np.nan) for name in in_pixels}
    else:
        physical, shape = _compute_size_columns(runs, size, covariance, crossings, spacing_um)
    in_pixels["area" if ndim == 2 else "volume"] = size

    axes = list(enumerate("zyx"[-ndim:]))[::-1]
    powers = {"area": "2", "surface_area": "2", "volume": "3"}
    return {
        "label": runs.label[runs.bounds[:-1]],
        **{f"{name}_px": centre[axis] for axis, name in axes},
        **{f"{name}_um": centre[axis] * (spacing_um[axis] if spacing_um else np.nan) for axis, name in axes},
        **{f"{name}_um{powers.get(name, '')}": column for name, column in physical.items()},
        **{f"{name}_px": column for name, column in in_pixels.items()},
        **shape,
        "touches_border": ((low == 0) | (high == np.array(runs.shape)[:, None])).any(axis=0),
        **{f"{name}_start_px": low[axis] for axis, name in axes},
        **{f"{name}_stop_px": high[axis] for axis, name in axes},
    }


def _validate_spacing(spacing_um: float | Sequence[float] | None, ndim: int) -> tuple[float, ...] | None:
    if spacing_um is None:
        return None
    spacings = np.ravel(spacing_um).tolist()
    if None in spacings:
        return None
    if len(spacings) not in (1, ndim):
        raise InputError(f"spacing_um has {len(spacings)} values; expected 1 or {ndim}")
    for spacing_value in spacings:
        require_number("spacing_um", spacing_value, greater_than=0)
    return tuple(float(spacing_value) for spacing_value in spacings) * (ndim // len(spacings))


def _compute_size_columns(
    runs: Runs, size: Array, covariance: Array, crossings: Array, spacing: tuple[float, ...]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the size columns, in the unit of `spacing`, and the dimensionless shape columns."""
    ndim = len(spacing)
    extent = size * np.prod(spacing)
    boundary = compute_boundary_size(crossings, spacing)
    eigenvalues = np.linalg.eigvalsh(covariance * np.outer(spacing, spacing))
    minor, major = 2 * np.sqrt((ndim + 2) * eigenvalues[:, [0, -1]].T)
    ellipse = {"major_axis": major, "minor_axis": minor}
    eccentricity = {"eccentricity": np.sqrt(1 - (minor / major) ** 2)}
    if ndim == 3:
        diameter = np.cbrt(6 * extent / np.pi)
        sizes = {"volume": extent, "surface_area": boundary, "equivalent_diameter": diameter, **ellipse}
        return sizes, {"sphericity": np.minimum(np.pi * diameter**2 / boundary, 1), **eccentricity}
    hull_area, min_feret, max_feret = measure_hulls(runs, spacing)
    sizes = {"area": extent, "perimeter": boundary, "equivalent_diameter": np.sqrt(4 * extent / np.pi)}
    sizes |= {"min_feret_diameter": min_feret, "max_feret_diameter": max_feret, **ellipse}
    circularity = np.minimum(4 * np.pi * extent / boundary**2, 1)
    return sizes, {"circularity": circularity, "solidity": extent / hull_area, **eccentricity}


def _measure_intensity(name: str, values: Array, sizes: Array) -> dict[str, Array]:
    """Return the mean, maximum and total of `values`, which has `sizes[i]` consecutive values per object."""
    starts = np.cumsum(sizes) - sizes
    total = np.add.reduceat(values, starts, dtype=np.float64)
    maximum = np.maximum.reduceat(values, starts).astype(np.float64)
    return {f"mean_{name}": total / sizes, f"max_{name}": maximum, f"total_{name}": total}
