"""The network columns of a vessel count."""

import math
from collections.abc import Sequence

import numpy as np

from histomode._jobs.vessels.network import Network
from histomode._jobs.vessels.summary import NetworkColumns
from histomode._measure.tissue_map import TissueMap
from histomode._ndimage.run_length import Runs

_DISTANCE_BLOCK_UM = 4.0  # Distances in brightfield are tens of µm, and their mean is accurate to 1 µm.


def make_networks(
    runs: Runs, axes: str, spacing_um: Sequence[float] | None, tissue: TissueMap, *, is_brightfield: bool
) -> list[Network]:
    """Return one network per time point, in units of the last axis's pixels; none if T is not the first axis."""
    frames = [runs]
    if "T" in axes[1:]:
        return []
    if "T" in axes:
        frame, row = np.divmod(runs.row, math.prod(runs.shape[1:-1]))
        columns = runs.label, row, runs.start, runs.stop
        frames = [Runs(runs.shape[1:], *(each[frame == n] for each in columns)) for n in range(runs.shape[0])]
    spacing = tuple(each / spacing_um[-1] for each in spacing_um) if spacing_um else (1.0,) * len(frames[0].shape)
    skeleton_block_px, distance_block_px = 1, tissue.block_px
    if spacing_um and is_brightfield:
        skeleton_block_px = max(1, round(1 / spacing_um[-1]))
        distance_block_px *= max(1, round(_DISTANCE_BLOCK_UM / spacing_um[-1] / tissue.block_px))
    return [Network(frame_runs, spacing, skeleton_block_px, distance_block_px) for frame_runs in frames]


def measure_networks(
    networks: Sequence[Network], tissue: TissueMap, spacing_um: Sequence[float] | None
) -> NetworkColumns:
    """Return the columns of the parts of `networks` that are in `tissue`."""
    length_px = branch_point_count = mean_px = p95_px = None
    if networks:
        length_px, branch_point_count = map(
            sum, zip(*(each.measure_skeleton(tissue) for each in networks), strict=True)
        )
        distances, areas = map(np.concatenate, zip(*(each.sample_distances(tissue) for each in networks), strict=True))
        if len(distances):
            mean_px = float(np.average(distances, weights=areas))
            # Bins of a quarter of a pixel avoid sorting millions of distances.
            cumulative = np.cumsum(np.bincount(np.rint(4 * distances).astype(np.intp), areas))
            p95_px = float(np.searchsorted(cumulative, 0.95 * cumulative[-1]) / 4)

    def to_physical(value_px: float | None, unit_um: float = 1) -> float | None:
        return value_px * spacing_um[-1] / unit_um if spacing_um and value_px is not None else None

    return {
        "skeleton_length_mm": to_physical(length_px, 1000),
        "skeleton_length_px": length_px,
        "branch_point_count": branch_point_count,
        "mean_distance_um": to_physical(mean_px),
        "mean_distance_px": mean_px,
        "p95_distance_um": to_physical(p95_px),
        "p95_distance_px": p95_px,
    }
