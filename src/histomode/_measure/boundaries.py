"""Boundary measurements: perimeter, surface area and convex hull."""

import functools
import itertools

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array
from histomode._ndimage.run_length import Runs


def count_crossings(runs: Runs) -> Array:
    """Count, per object and neighbour direction, how often lines in that direction enter the object."""
    # One pixel of margin keeps a shifted run from wrapping into the next row or plane.
    height, width = runs.shape[-2] + 1, runs.shape[-1] + 1
    origin = (runs.row + runs.row // runs.shape[-2]) * width
    shifts = _list_directions(len(runs.shape)) @ np.array([height * width, width, 1])[-len(runs.shape) :]
    crossings = np.zeros((runs.count, len(shifts)), np.int64)
    _count_uncovered(runs.bounds, origin + runs.start, origin + runs.stop, shifts, crossings)
    return crossings


def compute_boundary_size(crossings: Array, spacing: tuple[float, ...]) -> Array:
    """Return the perimeter or surface area from `count_crossings`, by Crofton's formula."""
    return (crossings * _compute_crofton_weights(spacing)).sum(axis=1)


def measure_hulls(runs: Runs, spacing: tuple[float, ...]) -> Array:
    """Return the convex hull area and the minimum and maximum Feret diameter of 2-D objects, as rows.

    Pixels are rectangles of size `spacing`.
    """
    hulls = np.zeros((3, runs.count))
    vertices = np.zeros((2, 4 * int(np.diff(runs.bounds).max(initial=0)) + 1), np.int64)
    dy, dx = map(float, spacing)
    _measure_hulls(runs.bounds, runs.row, runs.start, runs.stop, dy, dx, vertices, hulls)
    return hulls


def _list_directions(ndim: int) -> Array:
    return np.array([offset for offset in itertools.product((-1, 0, 1), repeat=ndim) if offset > (0,) * ndim])


@functools.lru_cache(maxsize=16)
def _compute_crofton_weights(spacing: tuple[float, ...]) -> Array:
    offsets = _list_directions(len(spacing)) * spacing
    lengths = np.linalg.norm(offsets, axis=1)
    # Weight each direction by the fraction of all orientations that are nearest to it.
    position = (np.arange(4000) + 0.5) / 4000
    if len(spacing) == 2:
        samples = np.stack([np.sin(np.pi * position), np.cos(np.pi * position)])
    else:
        azimuth = np.arange(len(position)) * np.pi * (3 - np.sqrt(5))  # Fibonacci lattice on a hemisphere.
        samples = np.stack([position, *(np.sqrt(1 - position**2) * [np.sin(azimuth), np.cos(azimuth)])])
    nearest = np.abs(np.einsum("ij,jk", offsets / lengths[:, None], samples)).argmax(axis=0)
    fractions = np.bincount(nearest, minlength=len(offsets)) / len(position)
    return (np.pi if len(spacing) == 2 else 4) * fractions * np.prod(spacing) / lengths


@kernel
def _count_uncovered(bounds: Array, start: Array, stop: Array, shifts: Array, counts: Array) -> None:
    """Count the pixels of each object that its shifted copy does not cover."""
    for index in range(len(bounds) - 1):
        end = bounds[index + 1]
        for direction in range(len(shifts)):
            shift = shifts[direction]
            total = 0
            for run in range(bounds[index], end):
                total += stop[run] - start[run]
            fixed_run = shifted_run = bounds[index]
            while fixed_run < end and shifted_run < end:
                total -= max(
                    0,
                    min(stop[fixed_run], stop[shifted_run] + shift) - max(start[fixed_run], start[shifted_run] + shift),
                )
                if stop[fixed_run] < stop[shifted_run] + shift:
                    fixed_run += 1
                else:
                    shifted_run += 1
            counts[index, direction] = total


@kernel
def _measure_hulls(
    bounds: Array, row: Array, start: Array, stop: Array, dy: float, dx: float, vertices: Array, hulls: Array
) -> None:
    ys, xs = vertices[0], vertices[1]
    for index in range(len(bounds) - 1):
        first, last = bounds[index], bounds[index + 1] - 1
        count = 0
        # Andrew's monotone chain: down the left ends of the rows, then up their right ends.
        for is_right in range(2):
            base = count
            for position in range(last - first + 1):
                run = last - position if is_right else first + position
                if position and row[run] == row[run + 1 if is_right else run - 1]:
                    continue
                x = stop[run] if is_right else start[run]
                for corner in range(2):
                    y = row[run] + (corner ^ is_right)
                    while count > base + 1:
                        edge_y, edge_x = ys[count - 1] - ys[count - 2], xs[count - 1] - xs[count - 2]
                        if edge_y * (x - xs[count - 2]) > edge_x * (y - ys[count - 2]):
                            break
                        count -= 1
                    ys[count], xs[count] = y, x
                    count += 1
        ys[count], xs[count] = ys[0], xs[0]

        twice_area, min_width, max_squared = 0, np.inf, 0.0
        for edge in range(count):
            edge_y, edge_x = ys[edge + 1] - ys[edge], xs[edge + 1] - xs[edge]
            twice_area += edge_y * (xs[edge + 1] + xs[edge])
            depth = 0
            for other in range(count):
                offset_y, offset_x = ys[other] - ys[edge], xs[other] - xs[edge]
                depth = max(depth, abs(edge_y * offset_x - edge_x * offset_y))
                max_squared = max(max_squared, (offset_y * dy) ** 2 + (offset_x * dx) ** 2)
            min_width = min(min_width, depth * dy * dx / np.sqrt((edge_y * dy) ** 2 + (edge_x * dx) ** 2))
        hulls[0, index] = abs(twice_area) * dy * dx / 2
        hulls[1, index] = min_width
        hulls[2, index] = np.sqrt(max_squared)
