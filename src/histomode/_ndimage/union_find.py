"""Union-find for kernels. ``parent[node]`` is the parent of `node`, and a root is its own parent."""

from histomode._compiler.jit import inline_kernel
from histomode._core.arrays import Array


@inline_kernel
def find_root(parent: Array, node: int) -> int:
    """Return the root of `node`, with path halving."""
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@inline_kernel
def union_sets(parent: Array, first: int, second: int) -> None:
    """Merge the sets of `first` and `second` under the smaller root."""
    first, second = find_root(parent, first), find_root(parent, second)
    parent[max(first, second)] = min(first, second)


@inline_kernel
def relabel_sets(parent: Array) -> int:
    """Overwrite `parent` with consecutive set indices, and return the set count.

    Every parent must precede its children, as `union_sets` ensures.
    """
    count = 0
    for node in range(len(parent)):
        if parent[node] == node:
            parent[node] = count
            count += 1
        else:
            parent[node] = parent[parent[node]]
    return count
