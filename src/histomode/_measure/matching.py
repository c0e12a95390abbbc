"""One-to-one matching of points and polygons to detected objects."""

import numpy as np
import shapely
from scipy import sparse

from histomode._core.arrays import Array

_TOLERANCE_FRACTION = 0.25  # Of the median diameter: a click may miss an outline, but not reach a neighbour's centre.
_MAX_WEIGHTED_COUNT = 2000  # The time of a weighted matching is quadratic in the number of elements.

type Pairs = tuple[Array, Array, Array]  # The index in the first set, the index in the second, and the cost.


def compute_median_diameter(outlines: Array) -> float:
    """Return the median equivalent diameter of the polygons `outlines`, or 0 without any."""
    return float(np.sqrt(4 * np.median(shapely.area(outlines)) / np.pi)) if len(outlines) else 0.0


def pair_points_with_outlines(points: Array, outlines: Array, diameter_px: float) -> Pairs:
    """Pair each Shapely point with the outlines that enclose it or, for objects of `diameter_px`, are near it.

    The cost is the distance. A hole, such as a lumen, belongs to its object.
    """
    components, owners = shapely.get_parts(outlines, return_index=True)
    filled = shapely.polygons(shapely.get_exterior_ring(components))
    rows, columns = shapely.STRtree(filled).query(points, "dwithin", _TOLERANCE_FRACTION * diameter_px)
    return rows, owners[columns], shapely.distance(points[rows], filled[columns])


def match_pairs(pairs: Pairs, first_count: int) -> Array:
    """Return, for each element of the first set, the index of its match in the second, or -1.

    Of the matchings with the most `pairs`, the one with the least total cost is chosen, unless the sets are large.
    """
    order = np.argsort(pairs[2], kind="stable")
    rows, columns, costs = (values[order] for values in pairs)
    second_count = int(columns.max(initial=-1)) + 1
    cheapest = np.unique(rows * second_count + columns, return_index=True)[1]
    weights = 1 + costs[cheapest] / (costs.max(initial=0) + 1) / max(first_count, 1)
    graph = sparse.csr_array((weights, (rows[cheapest], columns[cheapest])), (first_count, second_count))
    if first_count > _MAX_WEIGHTED_COUNT:
        return sparse.csgraph.maximum_bipartite_matching(graph, perm_type="column")
    # A full matching always exists with one more column per row, which stands for no match.
    graph = sparse.hstack([graph, 3 * sparse.eye_array(first_count)], format="csr")
    matches = sparse.csgraph.min_weight_full_bipartite_matching(graph)[1]
    return np.where(matches < second_count, matches, -1)
