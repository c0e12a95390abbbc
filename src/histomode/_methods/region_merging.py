"""Region merging on the adjacency graph: steps 2 to 6 of the earlier algorithm in Rodríguez (2008)."""

import numpy as np
from scipy import sparse

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array


def merge_regions(image: Array, range_radius: float, min_size: int) -> Array:
    """Replace each pixel of a filtered 2-D image by the mean of its region.

    Adjacent pixels within ``range_radius / 2`` form a region. A region absorbs every region connected to it
    through regions within `range_radius` of its own mean. Each region smaller than `min_size` pixels then
    merges with the neighbour of nearest mean.
    """
    values = image.astype(np.float64).ravel()
    index = np.arange(image.size).reshape(image.shape)
    pairs = np.array([np.append(index[:, :-1], index[:-1]), np.append(index[:, 1:], index[1:])])
    sizes: Array = np.ones(image.size)
    region_indices = np.arange(image.size)

    def merge_groups(groups: Array) -> None:
        nonlocal region_indices, values, sizes, pairs
        totals, sizes = np.bincount(groups, values * sizes), np.bincount(groups, sizes)
        region_indices, values, pairs = groups[region_indices], totals / sizes, groups[pairs]
        pairs = pairs[:, pairs[0] != pairs[1]]

    is_similar = np.abs(values[pairs[0]] - values[pairs[1]]) <= range_radius / 2
    merge_groups(_label_components(pairs[:, is_similar], len(values)))

    graph = _build_graph(np.concatenate([pairs, pairs[::-1]], axis=1), len(values))
    groups = np.full(len(values), -1)
    edge_starts, neighbours = graph.indptr.astype(np.intp), graph.indices.astype(np.intp)
    _search_depth_first(edge_starts, neighbours, values, float(range_radius), np.empty_like(groups), groups)
    merge_groups(groups)

    while pairs.size and sizes.min() < min_size:
        edges = np.concatenate([pairs, pairs[::-1]], axis=1)
        edges = edges[:, sizes[edges[0]] < min_size]
        edges = edges[:, np.lexsort([np.abs(values[edges[0]] - values[edges[1]]), edges[0]])]
        merge_groups(_label_components(edges[:, np.diff(edges[0], prepend=-1) > 0], len(values)))
    return values[region_indices].reshape(image.shape)


def _build_graph(pairs: Array, count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(pairs.shape[1], bool), (pairs[0], pairs[1])), (count, count))


def _label_components(pairs: Array, count: int) -> Array:
    return sparse.csgraph.connected_components(_build_graph(pairs, count), directed=False)[1]


@kernel
def _search_depth_first(
    edge_starts: Array, neighbours: Array, means: Array, range_radius: float, stack: Array, groups: Array
) -> None:
    count = 0
    for parent in range(len(means)):
        if groups[parent] >= 0:
            continue
        groups[parent], stack[0], stack_size = count, parent, 1
        while stack_size:
            stack_size -= 1
            node = stack[stack_size]
            for edge in range(edge_starts[node], edge_starts[node + 1]):
                child = neighbours[edge]
                if groups[child] < 0 and abs(means[child] - means[parent]) <= range_radius:
                    groups[child], stack[stack_size] = count, child
                    stack_size += 1
        count += 1
