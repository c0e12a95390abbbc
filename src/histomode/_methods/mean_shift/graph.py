"""The directed graph of the points on a tile's paths.

A point is a position and its levels. Every visit to a point is logged. A visit that repeats an earlier one
gets the same point ID and is not shifted again, so paths that meet share their remaining iterations.
"""

from typing import NamedTuple

import numpy as np

from histomode._compiler import simd
from histomode._compiler.jit import inline_kernel
from histomode._core.arrays import Array

_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
NO_HINT = np.uint32(2**32 - 1)
_UNKNOWN, _ON_PATH = np.uint32(2**32 - 2), np.uint32(2**32 - 1)
# In visits. Vector stores overrun the last one, and the padding keeps the fields in different cache sets.
_PADDING = 24
_SLOT_BITS = 13


class Graph(NamedTuple):
    """Preallocated buffers; only the pages that the paths need are touched."""

    fields: tuple[int, ...]
    """One entry for the position and one per channel. Kernels are specialized on its length."""
    visits: Array
    """One column per path start, then one per shifted point."""
    point_ids: Array
    """The point ID of each visit. Until it is assigned: the index of an equal visit, or `NO_HINT`."""
    first_visits: Array
    """The first visit to each point."""
    modes: Array
    """For each point, the visit that has its final levels."""
    hash_table: Array
    """The latest visit in each hash slot.

    The table fits in the L1 cache, so collisions evict entries. A missed repeat costs time but does not
    change the result.
    """


def make_graph(channels: int, capacity: int) -> Graph:
    """Allocate a graph for `capacity` visits."""
    return Graph(
        fields=tuple(range(1 + channels)),
        visits=np.empty((1 + channels, capacity + _PADDING), np.uint64),
        point_ids=np.empty(capacity + _PADDING, np.uint32),
        first_visits=np.empty(capacity + _PADDING, np.uint32),
        modes=np.empty(capacity, np.uint32),
        hash_table=np.empty(2**_SLOT_BITS, np.uint32),
    )


@inline_kernel
def reset_graph(graph: Graph) -> int:
    """Clear the graph except for the first visit, which becomes point 0. Return the point count."""
    for slot in range(2**_SLOT_BITS):
        graph.hash_table[slot] = 0
    graph.point_ids[0] = graph.first_visits[0] = 0
    return 1


@inline_kernel
def assign_point_ids(graph: Graph, start: int, stop: int, count: int, salt: int) -> int:
    """Assign point IDs to the visits from `start` to `stop`, and return the new point count.

    The loops are branch-free. A load can stall until the addresses of all earlier stores are known, so each
    store with a slow address computation has a separate loop.
    """
    first, length, scratch = np.uint64(start), np.uint64(stop - start), graph.modes
    factor = _HASH_FACTOR * np.uint64(2 * salt + 1)
    for index in range(length):
        key = np.uint64(0)
        for field in range(len(graph.fields)):
            key = (key + graph.visits[field, first + index]) * factor
        scratch[index] = key >> np.uint64(64 - _SLOT_BITS)
    for index in range(length):
        slot, hint = scratch[index], graph.point_ids[first + index]
        scratch[index] = simd.select(hint == NO_HINT, graph.hash_table[slot], hint)
        graph.hash_table[slot] = first + index
    total = count
    for index in range(length):
        earlier, difference = scratch[index], np.uint64(0)
        for field in range(len(graph.fields)):
            difference |= graph.visits[field, earlier] ^ graph.visits[field, first + index]
        graph.point_ids[first + index] = simd.select(difference, total, graph.point_ids[earlier])
        scratch[index] = total
        total += difference != 0
    for index in range(length):
        graph.first_visits[scratch[index]] = first + index  # A repeat is overwritten by the next new point.
    return total


@inline_kernel
def find_modes(graph: Graph, path_count: int, count: int) -> None:
    """Find the mode of each point's path."""
    successors, modes = graph.point_ids[path_count:], graph.modes
    for index in range(np.uint64(count)):
        modes[index] = simd.select(successors[index] == index, graph.first_visits[index], _UNKNOWN)
    for index in range(count - 1, -1, -1):  # Most points lead to a later one.
        start = np.uint32(index)
        mode = modes[successors[start]]
        if mode == _UNKNOWN:
            point = start
            while modes[point] == _UNKNOWN:
                modes[point] = _ON_PATH
                point = successors[point]
            mode = _find_cycle_minimum(graph, successors, point) if modes[point] == _ON_PATH else modes[point]
            point = start
            while modes[point] == _ON_PATH:
                modes[point] = mode
                point = successors[point]
        modes[start] = mode


@inline_kernel
def _find_cycle_minimum(graph: Graph, successors: Array, start: np.uint32) -> np.uint32:
    """Return the visit with the lowest level in a cycle, comparing channels lexicographically."""
    lowest, point = graph.first_visits[start], successors[start]
    while point != start:
        field, other = 1, graph.first_visits[point]
        while field < len(graph.fields) - 1 and graph.visits[field, other] == graph.visits[field, lowest]:
            field += 1
        if graph.visits[field, other] < graph.visits[field, lowest]:
            lowest = other
        point = successors[point]
    return lowest
