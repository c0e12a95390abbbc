"""Running the segment job on one input."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._jobs.segment import statistics
from histomode._jobs.segment.options import SegmentOptions
from histomode._jobs.segment.pipeline import Subvolume, segment_image
from histomode._jobs.segment.plots import draw_all_methods, draw_classes, make_histogram_chart
from histomode._jobs.segment.result import SegmentResult
from histomode._output.job import Job
from histomode._results.masks import open_mask
from histomode._results.result import make_label_image, make_record
from histomode._results.sources import Source, open_image
from histomode._results.tiled_input import open_if_large
from histomode._tiling.tasks import TaskRunner
lazy from histomode._jobs.segment.object_result import add_objects
lazy from histomode._jobs.segment.tiled import segment_in_tiles

_MAX_IN_MEMORY_VOXELS = 250_000_000  # This many take about 1 GB in memory, with one channel.


def compute_result(
    job: Job[SegmentOptions],
    source: Source,
    options: SegmentOptions,
    executor: Executor | None,
    mask: Source | None,
    channel_axis: int | None = None,
) -> SegmentResult:
    """Segment `source` inside `mask`."""
    pyramid = open_if_large(source, options, _MAX_IN_MEMORY_VOXELS // (8 if options.channels else 1))
    image = _open_source(pyramid.metadata if pyramid else source, options, channel_axis)
    valid_mask = None if mask is None else open_mask(mask, image, options.size_limit_gb, repeat=True)
    if pyramid:
        # A mask is in memory, and would be serialized with every task.
        runner = TaskRunner(executor if valid_mask is None else None, 0, 0.5)
        segmentation, preview_labels = segment_in_tiles(pyramid, image, valid_mask, options, runner)
    else:
        segmentation = segment_image(image, valid_mask, options)
        preview_labels = segmentation.labels
    label_image = replace(make_label_image(image, segmentation.labels), inverted=False)
    subvolumes, names = segmentation.subvolumes, segmentation.channel.channel_names
    summary, details = statistics.compute_statistics(subvolumes, names, label_image)
    record = make_record(
        job,
        source,
        options,
        label_image,
        summary_line=statistics.format_summary_line(summary, subvolumes),
        summary=summary,
        notes=segmentation.notes,
        methods=statistics.describe_methods(options),
        details=details,
        charts=[make_histogram_chart(_get_displayed_subvolume(subvolumes), names)],
    )
    result = SegmentResult(
        job=job,
        options=options,
        record=record,
        label_image=label_image,
        draw=partial(draw_classes, segmentation.channel, preview_labels, summary["classes"]),
        draw_methods=None if names else partial(draw_all_methods, segmentation.channel, summary["classes"], options),
    )
    return add_objects(result, image, pyramid, segmentation) if options.objects else result


def _open_source(source: Source, options: SegmentOptions, channel_axis: int | None) -> Image:
    is_ambiguous = isinstance(source, np.ndarray) and source.ndim == 3 and source.shape[-1] in (3, 4)
    image = open_image(source, options, channel_axis=channel_axis)
    if is_ambiguous and image.axes == "ZYX":
        text = f"The array of shape {image.data.shape} is read as a stack; pass channel_axis=-1 for channels."
        image = replace(image, notes=(Note("channels_read_as_stack", text),))
    return image.with_spacing({"Z": options.z_step_um}, "z_step_um")


def _get_displayed_subvolume(subvolumes: Sequence[Subvolume]) -> Subvolume:
    """Return the subvolume that the overlay shows: the middle slice of the first frame."""
    first_frame = [subvolume for subvolume in subvolumes if not subvolume.position.get("frame")]
    return first_frame[len(first_frame) // 2]
