"""The result of the smooth job."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, TypedDict

import numpy as np

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._jobs.smooth.options import SmoothOptions
from histomode._jobs.smooth.pipeline import SubvolumeFit, smooth_image
from histomode._output.job import Job
from histomode._plotting.charts import make_entropy_chart
from histomode._plotting.overlays import get_middle_plane, render_image
from histomode._results.result import Result, make_record
from histomode._results.sources import Source, open_image


class SmoothSummary(TypedDict):
    """The job's columns of ``summary.csv``."""

    passes: int
    converged: bool | None
    entropy_bits: float
    range_radius: float | None


class SmoothDetails(TypedDict):
    parts: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SmoothResult(Result[SmoothOptions, SmoothSummary, SmoothDetails]):
    """One smoothed image. Its overlay shows the input on the left and the result on the right."""

    labels_stem = "smoothed"

    @property
    def image(self) -> Array:
        """The smoothed pixels, with the input's axes, type and units."""
        return self.label_image.data

    @property
    def parts(self) -> list[dict[str, Any]]:
        """For each channel of each frame: its range radius, entropies and whether they converged."""
        return self.record.details["parts"]

    @property
    def entropies(self) -> list[float]:
        """The entropy after each pass, in bits. With several `parts`, the longest sequence."""
        return max((part["entropies"] for part in self.parts), key=len)


def compute_result(
    job: Job[SmoothOptions], source: Source, options: SmoothOptions, channel_axis: int | None = None
) -> SmoothResult:
    """Smooth `source`."""
    smoothed = smooth_image(open_image(source, options, channel_axis=channel_axis), options)
    summary = _compute_summary(smoothed.parts)
    longest = max((part.entropies for part in smoothed.parts), key=len)
    record = make_record(
        job,
        source,
        options,
        smoothed.image,
        summary_line=f"smoothed in {summary['passes']} pass{'es' * (summary['passes'] > 1)}",
        summary=summary,
        notes=smoothed.notes,
        methods=_describe_methods(options),
        details=SmoothDetails(parts=[asdict(part) for part in smoothed.parts]),
        charts=[make_entropy_chart(longest)] if options.recursive else [],
    )
    draw = partial(_draw_comparison, smoothed.original, smoothed.image)
    return SmoothResult(job=job, options=options, record=record, label_image=smoothed.image, draw=draw)


def _compute_summary(parts: Sequence[SubvolumeFit]) -> SmoothSummary:
    radii = {part.range_radius for part in parts}
    return {
        "passes": max(len(part.entropies) for part in parts),
        "converged": None if parts[0].converged is None else all(part.converged for part in parts),
        "entropy_bits": sum(part.entropies[-1] for part in parts) / len(parts),
        "range_radius": radii.pop() if len(radii) == 1 else None,
    }


def _draw_comparison(before: Image, after: Image) -> Array:
    """Render both middle planes side by side, with one contrast range."""
    missing_axes = "".join(axis for axis in "YX" if axis not in before.axes)
    axes = missing_axes + before.axes.replace("T", "").replace("Z", "")
    shape = [before.sizes.get(axis, 1) for axis in axes]
    planes = [get_middle_plane(image.data, image.axes).reshape(shape) for image in (before, after)]
    pair = np.concatenate(planes, max(axes.index("Y"), axes.index("X")))
    return render_image(replace(after, data=pair, axes=axes, spacing_um=None))


def _describe_methods(options: SmoothOptions) -> str:
    range_radius = f"{options.range_radius:g}" if options.range_radius else "15/255 of the intensity range"
    repeats = (
        f"repeated until a pass changed the entropy by no more than {options.tolerance:g} bits, for at most "
        f"{options.max_passes} passes"
    )
    return (
        f"Images were smoothed by the mean-shift filter (Rodríguez 2008) with a uniform window of spatial "
        f"radius {options.spatial_radius:g} pixels and range radius {range_radius}, "
        f"{repeats if options.recursive else 'applied once'}. "
        f"Stacks were filtered {'slice by slice' if options.per_slice else 'in 3-D'}, and channels other "
        f"than red, green and blue {'together' if options.join_channels else 'one by one'}."
    )
