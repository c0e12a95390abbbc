"""The closed surface at which rays from the brain's centre first leave brain-like tissue.

Each ray has a cost for ending at each radius, and neighbouring rays pay for differing. The radii of least
total cost are found together, so the surface spans a gap in the skull instead of leaking through it.
"""

from dataclasses import dataclass

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel
from histomode._core.arrays import Array
from histomode._core.threads import map_threads, split_range

_RADIUS_STEP_MM = 1.25
_MIN_RADIUS_MM = 15.0
_MAX_RADIUS_MM = 125.0  # More than the distance from the centre of any brain to its poles.
_SATURATING_DROP = 0.3  # In tissue likelihood. A faint but clear edge then counts nearly as much as the skin.
_LIKELIHOOD_TOLERANCE = 0.15  # Noise and unevenness this far under 1 are not a barrier.
_BARRIER_PER_RISE_MM = 5.0  # A thin dark line that the ray leaves again counts as this thickness of bone.
_BARRIER_MEMORY_MM = 20.0  # Skull and scalp lie within this of each other; ventricles lie further in.
_OPAQUE_BARRIER_MM = 6.0  # An edge behind this much barrier keeps 1/e of its reward.
_MAX_BARRIER_MM = 10.0  # At this thickness, the penalty for enclosing a barrier equals one edge's reward.
_REWARD_PER_MM = 0.01  # For extending a ray, so that the surface does not rest on a ventricle or a sulcus.
_MAX_REWARDED_RADIUS_MM = 70.0  # The mean radius of an adult brain.
_SMOOTHNESS_COST = 0.006  # Per mm of radius per radian: a step of 13 mm between rays costs about one edge.
_STEPS_PER_VOXEL = 4  # The resolution of the table of polar angles.
_SWEEP_COUNT = 4  # Pairs of forward and backward sweeps. The radii hardly change after the third.


@dataclass(frozen=True)
class Surface:
    """A surface that every ray from `center` crosses once.

    Attributes
    ----------
    center : ndarray
        In voxels, with three coordinates. The first is 0 for a slice.
    radii : ndarray
        In voxels, by polar angle from the first axis and by azimuth. A slice has one row, the equator.
    cost : float
        The mean cost of the rays: about -1.5 for a brain, and near 0 where there is no edge.
    """

    center: Array
    radii: Array
    cost: float

    def rasterize(self, shape: tuple[int, ...]) -> Array:
        """Return the mask of the voxels inside the surface."""
        mask = np.empty((1, *shape)[-3:], bool)
        row_count, column_count = self.radii.shape
        z, y, x = (np.arange(length) - offset for length, offset in zip(mask.shape, self.center, strict=True))
        columns = (np.arctan2(x, y[:, None]) % (2 * np.pi) * column_count / (2 * np.pi)).astype(np.float32)
        axis_distances = np.hypot(x, y[:, None]).astype(np.float32)
        # In one plane the polar angle depends only on the distance from the axis, so it is tabulated.
        steps = (np.arange(axis_distances.max() * _STEPS_PER_VOXEL + 1) + 0.5) / _STEPS_PER_VOXEL
        rows = (np.arctan2(steps, z[:, None]) * row_count / np.pi - 0.5).clip(0, row_count - 1).astype(np.float32)
        radii = np.pad(self.radii, ((0, 1), (0, 2)), "wrap").astype(np.float32)
        arguments = (radii, z.astype(np.float32), axis_distances, rows, columns, mask)
        map_threads(lambda span: _fill_interior(*arguments, *span), split_range(len(mask), 8, chunks_per_thread=2))
        return mask.reshape(shape)


def find_surface(likelihood: Array, voxel_mm: float, center: Array, azimuth_count: int) -> Surface:
    """Find the surface of least cost around `center`.

    Parameters
    ----------
    likelihood : ndarray of float32
        A slice or a volume: 1 where a voxel has the intensity of brain, down to 0 in bone, air and fat.
    voxel_mm : float
        The side of its cubic voxels.
    center : ndarray
        A point well inside the brain, in voxels.
    azimuth_count : int
        The number of rays around the equator.
    """
    angle_step = 2 * np.pi / azimuth_count
    row_count = azimuth_count // 2 if likelihood.ndim == 3 else 1
    polar = (np.arange(row_count)[:, None] + 0.5) * np.pi / row_count
    azimuth = np.arange(azimuth_count) * angle_step
    components = np.cos(polar), np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth)
    directions = np.stack(np.broadcast_arrays(*components), axis=-1) / voxel_mm
    radii_mm = np.arange(_MIN_RADIUS_MM, _MAX_RADIUS_MM, _RADIUS_STEP_MM)
    center = np.r_[0.0, center][-3:]
    volume = likelihood.reshape((1, *likelihood.shape)[-3:])

    costs = np.empty((row_count, azimuth_count, len(radii_mm)), np.float32)
    arguments = (volume, center, directions, radii_mm, costs)
    map_threads(lambda span: _compute_ray_costs(*arguments, *span), split_range(row_count, 8))
    solid_angles = np.sin(polar)
    costs *= solid_angles[..., None]
    weight = _SMOOTHNESS_COST * _RADIUS_STEP_MM / angle_step
    row_weights = (weight * np.sin(polar[:, 0] + angle_step / 2)).astype(np.float32)
    indices = minimize_total_variation(costs, row_weights, np.float32(weight), _SWEEP_COUNT)
    cost = np.take_along_axis(costs, indices[..., None], 2).sum() / (solid_angles.sum() * azimuth_count)
    return Surface(center, radii_mm[indices] / voxel_mm, float(cost))


@inline_kernel
def _split_coordinate(position: float, length: int) -> tuple[int, int, float]:
    """Return the two indices around `position`, clamped to the array, and the weight of the second."""
    position = min(max(position, 0.0), length - 1.0)
    index = int(position)
    return index, min(index + 1, length - 1), position - index


@inline_kernel
def _interpolate_plane(plane: Array, y: float, x: float) -> float:
    top, bottom, y_weight = _split_coordinate(y, plane.shape[0])
    left, right, x_weight = _split_coordinate(x, plane.shape[1])
    upper = plane[top, left] + x_weight * (plane[top, right] - plane[top, left])
    lower = plane[bottom, left] + x_weight * (plane[bottom, right] - plane[bottom, left])
    return upper + y_weight * (lower - upper)


@kernel
def _compute_ray_costs(
    volume: Array, center: Array, directions: Array, radii_mm: Array, costs: Array, start: int, stop: int
) -> None:
    """Reward a drop in likelihood, unless the ray has just crossed a barrier. The array's faces extend."""
    count = len(radii_mm)
    profile = np.empty(count + 4)
    decay = np.exp(-_RADIUS_STEP_MM / _BARRIER_MEMORY_MM)
    for row in range(start, stop):
        for column in range(directions.shape[1]):
            for index in range(count + 4):
                radius = radii_mm[0] + (index - 2) * _RADIUS_STEP_MM
                z = center[0] + radius * directions[row, column, 0]
                y = center[1] + radius * directions[row, column, 1]
                x = center[2] + radius * directions[row, column, 2]
                first, second, weight = _split_coordinate(z, len(volume))
                value = _interpolate_plane(volume[first], y, x)
                profile[index] = value + weight * (_interpolate_plane(volume[second], y, x) - value)
            barrier = 0.0
            for index in range(count):
                drop = (profile[index] + profile[index + 1] - profile[index + 3] - profile[index + 4]) / 2
                cost = min(barrier / _MAX_BARRIER_MM, 1.0)
                if drop > 0:
                    cost -= np.tanh(drop / _SATURATING_DROP) * np.exp(-barrier / _OPAQUE_BARRIER_MM)
                reward = _REWARD_PER_MM * min(radii_mm[index], _MAX_REWARDED_RADIUS_MM)
                costs[row, column, index] = cost - reward
                value = profile[index + 2]
                barrier *= decay
                barrier += max(1 - _LIKELIHOOD_TOLERANCE - value, 0.0) * _RADIUS_STEP_MM
                barrier += max(value - profile[index + 1], 0.0) * _BARRIER_PER_RISE_MM


@inline_kernel
def _send_message(belief: Array, incoming: Array, weight: np.float32, scratch: Array, outgoing: Array) -> None:
    """Write the lower envelope of cones of slope `weight` under ``belief - incoming``.

    With the slope subtracted, each side of the envelope is a running minimum, and the rest vectorizes.
    """
    count, rising, falling = len(belief), scratch[0], scratch[1]
    for index in range(count):
        value, ramp = belief[index] - incoming[index], weight * np.float32(np.int32(index))
        rising[index], falling[index] = value - ramp, value + ramp
    rising_minimum, falling_minimum = rising[0], falling[count - 1]
    for index in range(count):
        mirrored = np.uint64(count - 1 - index)
        rising[index] = rising_minimum = min(rising_minimum, rising[index])
        falling[mirrored] = falling_minimum = min(falling_minimum, falling[mirrored])
    for index in range(count):
        ramp = weight * np.float32(np.int32(index))
        # The first element is subtracted, so that messages stay bounded.
        outgoing[index] = min(rising[index] + ramp, falling[index] - ramp) - falling_minimum


@kernel(fastmath={"nnan", "nsz"})
def minimize_total_variation(costs: Array, row_weights: Array, column_weight: np.float32, sweeps: int) -> Array:
    """Choose an index for each node of a cylindrical grid, by tree-reweighted message passing.

    It minimizes the sum of ``costs[row, column, index]`` and of the weighted absolute differences between
    the indices of neighbours (Kolmogorov, 2006). ``row_weights[row]`` joins `row` to the next; columns wrap.
    """
    row_count, column_count, index_count = costs.shape
    # Messages from the previous column, the next column, the previous row and the next row.
    messages = np.zeros((row_count, column_count, 4, index_count), np.float32)
    belief, scratch = np.empty(index_count, np.float32), np.empty((2, index_count), np.float32)
    indices = np.empty((row_count, column_count), np.int64)
    for sweep in range(2 * sweeps):
        backward = sweep % 2
        stride = 1 - 2 * backward
        for node in range(indices.size):
            row, column = divmod(indices.size - 1 - node if backward else node, column_count)
            received = messages[row, column]
            for index in range(index_count):
                total = received[0, index] + received[1, index] + received[2, index] + received[3, index]
                belief[index] = np.float32(0.5) * (costs[row, column, index] + total)
            if sweep == 2 * sweeps - 1:
                indices[row, column] = belief.argmin()
            target = messages[row, (column + stride) % column_count, backward]
            _send_message(belief, received[1 - backward], column_weight, scratch, target)
            if 0 <= row + stride < row_count:
                target = messages[row + stride, column, 2 + backward]
                _send_message(belief, received[3 - backward], row_weights[row - backward], scratch, target)
    return indices


@kernel
def _fill_interior(
    radii: Array, heights: Array, axis_distances: Array, rows: Array, columns: Array, mask: Array, start: int, stop: int
) -> None:
    """Compare each voxel's distance from the centre with `radii`, interpolated at its row and column."""
    min_square, max_square = radii.min() ** 2, radii.max() ** 2
    for z in range(start, stop):
        for y in range(mask.shape[1]):
            for x in range(mask.shape[2]):
                square = axis_distances[y, x] * axis_distances[y, x] + heights[z] * heights[z]
                if not min_square <= square < max_square:
                    mask[z, y, x] = square < min_square
                    continue
                row = rows[z, np.uint32(axis_distances[y, x] * np.float32(_STEPS_PER_VOXEL))]
                top, left, one = np.uint32(row), np.uint32(columns[y, x]), np.uint32(1)
                weight = columns[y, x] - np.float32(left)
                upper = radii[top, left] + weight * (radii[top, left + one] - radii[top, left])
                lower = radii[top + one, left] + weight * (radii[top + one, left + one] - radii[top + one, left])
                radius = upper + (row - np.float32(top)) * (lower - upper)
                mask[z, y, x] = square < radius * radius
