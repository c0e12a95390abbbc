"""First and second moments of run-length encoded objects."""

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._ndimage.run_length import Runs


def compute_moments(runs: Runs) -> tuple[Array, Array]:
    """Return the centroids (count, ndim) and covariances (count, ndim, ndim) of 2-D or 3-D objects.

    The covariance includes the variance of one pixel, 1/12, so that it is never singular.
    """
    ndim = len(runs.shape)
    centroids, covariances = np.empty((runs.count, 3)), np.empty((runs.count, 3, 3))
    _compute_moments(runs.bounds, runs.row, runs.start, runs.stop, runs.shape[-2], centroids, covariances)
    return centroids[:, -ndim:], covariances[:, -ndim:, -ndim:]


def fit_ellipses(runs: Runs) -> tuple[Array, Array, Array]:
    """Return the major and minor semi-axes, and the (y, x) unit major axis, of 2-D objects."""
    (yy, xy), (_, xx) = compute_moments(runs)[1].transpose(1, 2, 0)
    eigenvalue_gap, angle = np.hypot(xx - yy, 2 * xy), np.arctan2(2 * xy, xx - yy) / 2
    major, minor = np.sqrt(2 * (xx + yy + eigenvalue_gap)), np.sqrt(2 * (xx + yy - eigenvalue_gap))
    return major, minor, np.stack([np.sin(angle), np.cos(angle)], axis=1)


@kernel
def _compute_moments(
    bounds: Array, row: Array, start: Array, stop: Array, height: int, centroids: Array, covariances: Array
) -> None:
    for index in range(len(centroids)):
        first, last = bounds[index], bounds[index + 1]
        # Sums relative to the bounding box are exact, so the covariance is translation invariant.
        front, top, left = row[first] // height, height, start[first]
        is_planar = row[last - 1] // height == front
        for run in range(first, last):
            top = min(top, row[run] - front * height if is_planar else row[run] % height)
            left = min(left, start[run])
        area = sum_z = sum_y = sum_x = zz = yy = xx = zy = zx = yx = 0.0
        for run in range(first, last):
            plane, length = front if is_planar else row[run] // height, float(stop[run] - start[run])
            z, y, x = plane - front, row[run] - plane * height - top, start[run] - left + (length - 1) / 2
            area += length
            sum_z, sum_y, sum_x = sum_z + length * z, sum_y + length * y, sum_x + length * x
            zz, yy, xx = zz + length * z * z, yy + length * y * y, xx + length * x * x
            xx += (length * length * length - length) / 12
            zy, zx, yx = zy + length * z * y, zx + length * z * x, yx + length * y * x
        origin, mean = (front, top, left), (sum_z / area, sum_y / area, sum_x / area)
        products = (zz, zy, zx, zy, yy, yx, zx, yx, xx)
        for i in range(3):
            centroids[index, i] = origin[i] + mean[i]
            for j in range(3):
                covariances[index, i, j] = products[3 * i + j] / area - mean[i] * mean[j] + (i == j) / 12
