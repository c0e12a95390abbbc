"""Curve skeletons of labelled 2-D and 3-D objects, by homotopic thinning."""

import functools

import numpy as np

from histomode._compiler.jit import inline_kernel, kernel, to_int64
from histomode._compiler.simd import count_set_bits, find_lowest_set_bit
from histomode._core.arrays import Array

# A 3 × 3 × 3 neighbourhood is a bit mask, with bit 9 z + 3 y + x for the position (z, y, x).
_POSITIONS = np.indices((3, 3, 3)).reshape(3, -1)
_BITS = 1 << np.arange(27)
_X_LOW, _X_HIGH, _Y_LOW, _Y_HIGH = (int(_BITS[_POSITIONS[axis] == end].sum()) for axis in (2, 1) for end in (0, 2))
_FACES, _EDGES = (int(_BITS[np.abs(_POSITIONS - 1).sum(axis=0) == distance].sum()) for distance in (1, 2))
_QUEUED = 1 << 15  # A flag in the depth of a pixel.


def thin_labels(labels: Array) -> Array:
    """Thin each object of `labels` in place, and return the ascending flat indices of the skeleton.

    The skeleton is 8- or 26-connected and has the object's topology. An end branch that is not much longer
    than the object is thick is a bump in the outline, and is removed.

    Parameters
    ----------
    labels : ndarray of int32
        A C-contiguous 2-D or 3-D label image whose outermost pixels are 0.
    """
    flat, offsets = labels.ravel(), compute_neighbour_offsets(labels.shape)
    faces = _compute_face_offsets(labels.shape)
    pixels, depths = np.flatnonzero(flat > 0), np.zeros(flat.size, np.uint16)
    scratch = np.empty((2, len(pixels)), np.intp)
    # Numba prunes the branch for None at compile time, so a 2-D image does not compile the 3-D test.
    table, plane_count = _tabulate_simple_pixels(), len(labels) if labels.ndim == 3 else None
    _thin(flat, pixels, offsets, faces, table, plane_count, depths, scratch)
    pixels = pixels[flat[pixels] > 0]
    _prune(flat, pixels, offsets, depths, scratch[0])
    _thin(flat, pixels[flat[pixels] > 0], offsets, faces, table, plane_count, np.zeros_like(depths), scratch)
    return pixels[flat[pixels] > 0]


def compute_neighbour_offsets(shape: tuple[int, ...]) -> Array:
    """Return the flat offsets of the 9 or 27 pixels around and including a pixel, in ascending order."""
    return np.ravel_multi_index(tuple(np.indices((3,) * len(shape))), shape).ravel() - np.ravel_multi_index(
        (1,) * len(shape), shape
    )


def _compute_face_offsets(shape: tuple[int, ...]) -> Array:
    strides = np.cumprod([1, *shape[:0:-1]])
    return np.outer(strides, [1, -1]).ravel()


@functools.cache
def _tabulate_simple_pixels() -> Array:
    """Return whether the centre of each 3 × 3 bit mask is simple. In 2-D a table is faster than the test."""
    ring = (np.arange(512)[:, None] >> np.array([1, 2, 5, 8, 7, 6, 3, 0]) & 1) == 0
    # Yokoi's connectivity number: the open sides, less those that an open corner joins to the next one.
    sides, corners = ring[:, ::2], ring[:, 1::2]
    return np.asarray((sides & ~(corners & np.roll(sides, -1, axis=1))).sum(axis=1) == 1)


@inline_kernel
def _flood(seed: int, region: int, diagonal: bool) -> int:
    """Return the 6- or 26-connected component of the bit mask `region` that contains `seed`."""
    previous = 0
    while seed != previous:
        previous = seed
        along_x = seed | (seed & ~_X_HIGH) << 1 | (seed & ~_X_LOW) >> 1
        source = along_x if diagonal else seed
        in_plane = along_x | (source & ~_Y_HIGH) << 3 | (source & ~_Y_LOW) >> 3
        source = in_plane if diagonal else seed
        seed = (in_plane | source << 9 | source >> 9) & region
    return seed


@inline_kernel
def _is_simple(neighbours: int) -> bool:
    """Test whether removing the centre keeps the topology."""
    open_faces = _FACES & ~neighbours
    if neighbours == 0 or open_faces == 0 or _flood(neighbours & -neighbours, neighbours, True) != neighbours:
        return False
    return open_faces & ~_flood(open_faces & -open_faces, (_FACES | _EDGES) & ~neighbours, False) == 0


@inline_kernel
def _get_neighbours(labels: Array, pixel: int, offsets: Array) -> int:
    """Return the bit mask of the `offsets` at which another pixel has the label of `pixel`."""
    neighbours, label = 0, labels[np.uint64(pixel)]
    for row in range(0, len(offsets), 3):
        first = np.uint64(pixel + offsets[np.uint64(row)])
        for x in range(3):
            neighbours |= to_int64(labels[first + np.uint64(x)] == label) << row + x
    return neighbours & ~(1 << len(offsets) // 2)


@kernel(_nrt=False)
def _thin(
    labels: Array,
    pixels: Array,
    offsets: Array,
    faces: Array,
    table: Array,
    plane_count: int | None,
    depths: Array,
    scratch: Array,
) -> None:
    """Remove simple border pixels from each side in turn. `depths` gets the round that exposed a pixel.

    A pixel that cannot be removed leaves the queue until one of its neighbours is removed.
    """
    queue, candidates, count = scratch[0], scratch[1], 0
    for pixel in pixels:
        is_border = False
        for face in faces:
            is_border |= labels[np.uint64(pixel + face)] != labels[pixel]
        if is_border:
            queue[count], depths[pixel] = pixel, 1 | _QUEUED
            count += 1
    depth, face_bits = 1, _FACES >> 9 & 511 if plane_count is None else _FACES
    while count:
        depth += 1
        for side in faces:
            kept_count = candidate_count = 0
            for index in range(count):
                pixel = queue[index]
                is_candidate = labels[np.uint64(pixel + side)] != labels[np.uint64(pixel)]
                queue[np.uint64(kept_count)] = candidates[np.uint64(candidate_count)] = pixel
                candidate_count += is_candidate
                kept_count += not is_candidate
            count = kept_count
            for index in range(candidate_count):
                pixel = candidates[np.uint64(index)]
                depths[np.uint64(pixel)] &= ~_QUEUED
                neighbours = _get_neighbours(labels, pixel, offsets)
                if count_set_bits(neighbours) < 2:
                    continue
                if not (table[np.uint64(neighbours)] if plane_count is None else _is_simple(neighbours)):
                    continue
                labels[np.uint64(pixel)] = 0
                while neighbours:
                    direction = find_lowest_set_bit(neighbours)
                    neighbours &= neighbours - 1
                    other = np.uint64(pixel + offsets[np.uint64(direction)])
                    # Only a face neighbour becomes a border pixel.
                    if depths[other] < _QUEUED and (depths[other] or face_bits >> direction & 1):
                        queue[np.uint64(count)], depths[other] = other, (depths[other] or depth) | _QUEUED
                        count += 1


@kernel(_nrt=False)
def _prune(labels: Array, pixels: Array, offsets: Array, depths: Array, spurs: Array) -> None:
    """Remove the end branches that are shorter than the object's thickness at their junction."""
    count = 0
    for end in pixels:
        neighbours = _get_neighbours(labels, end, offsets)
        if count_set_bits(neighbours) != 1:
            continue
        pixel, length = end, 0
        while count_set_bits(neighbours) == 1:
            spurs[count + length] = pixel
            length += 1
            direction = find_lowest_set_bit(neighbours)
            pixel += offsets[direction]
            neighbours = _get_neighbours(labels, pixel, offsets) & ~(1 << len(offsets) - 1 - direction)
        if neighbours and length <= 2 * depths[pixel]:
            count += length
    for index in range(count):
        labels[spurs[index]] = 0
