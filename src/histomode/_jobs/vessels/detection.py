"""The choice between in-memory and tiled detection, and the restriction to regions of interest."""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from histomode._core.errors import InputError
from histomode._core.files import resolve_path
from histomode._core.image import Image
from histomode._core.notes import Note
from histomode._io.pyramid import Pyramid, open_pyramid
from histomode._jobs.vessels.calibration import VesselCalibration, choose_binning
from histomode._jobs.vessels.fluorescence import FluorescenceCalibration
from histomode._jobs.vessels.options import VesselOptions
from histomode._jobs.vessels.pipeline import VesselDetection, find_vessels, get_pixel_size
from histomode._jobs.vessels.statistics import VesselStatistics
from histomode._jobs.vessels.summary import DetectionColumns
from histomode._jobs.vessels.validation import is_fluorescence
from histomode._measure.object_set import join_time_points
from histomode._results.sources import Source, open_image
from histomode._results.tiled_input import COMPUTE_PROGRESS_FRACTION
from histomode._tiling.plan import MAX_FIELD_PIXEL_COUNT
from histomode._tiling.tasks import TaskRunner
lazy from histomode._jobs.vessels.tiled import find_large_field_vessels, find_slide_vessels
lazy from histomode._results.roi import Roi, read_roi

_MIN_TILED_PIXEL_COUNT = 8_000_000  # Working pixels. In a smaller field, the halos cost more than threads save.


def detect_vessels(source: Source, options: VesselOptions, executor: Executor | None) -> tuple[Image, VesselDetection]:
    """Return the image (only the metadata of a slide) and its vessels inside the regions of interest."""
    path = resolve_path(source)
    pyramid = open_pyramid(path, options.series) if path else None
    if pyramid and _needs_tiles(pyramid, options):
        image = pyramid.metadata.with_pixel_size(options.pixel_size_um)
    else:
        image = open_image(source, options, colour=True).with_spacing({"Z": options.z_step_um}, "z_step_um")
        pyramid, executor = Pyramid.from_image(image), None  # In-memory pixels stay in this process.
    roi = read_roi(options, image) if options.roi else None
    if _needs_tiles(pyramid, options):
        runner = TaskRunner(executor, 0, COMPUTE_PROGRESS_FRACTION)
        detection = find_slide_vessels(pyramid, options, roi.get_included() if roi else None, runner)
        detection = _restrict_tissue(detection, roi)
    elif _is_large_field(image, options):
        detection = _restrict_tissue(find_large_field_vessels(image, options), roi, 0)
    else:
        detection = _find_in_frames(image, options, roi)
    return image, _restrict_vessels(detection, roi) if roi else detection


def _needs_tiles(pyramid: Pyramid, options: VesselOptions) -> bool:
    """Return whether the image is stored as a slide or is larger than any field."""
    image, (height, width) = pyramid.metadata, pyramid.levels[0]
    is_plane = image.label_axes == "YX"
    if height * width <= MAX_FIELD_PIXEL_COUNT:
        is_slide = len(pyramid.levels) > 1 or str(image.format).endswith(" slide")
        return is_slide and is_plane and options.method == "auto"
    if options.method != "auto":
        raise InputError(
            f"the image has {width}×{height} pixels, and the {options.method} method works on a whole field "
            f"of up to {MAX_FIELD_PIXEL_COUNT // 10**6} million; use the default method, or export fields"
        )
    if not is_plane:
        raise InputError(f"the slide has the axes {image.axes}; save a single plane, with Y before X")
    return True


def _is_large_field(image: Image, options: VesselOptions) -> bool:
    """Return whether `image` is a brightfield plane that is faster in parallel tiles."""
    # A field reports the entropy of its mean-shift passes, which tiles do not.
    if image.label_axes != "YX" or options.method != "auto" or options.spatial_radius or options.range_radius:
        return False
    height, width = (image.data.shape[image.axes.index(axis)] for axis in "YX")
    size_um = get_pixel_size(image)
    is_large = size_um is not None and height * width >= _MIN_TILED_PIXEL_COUNT * choose_binning(size_um) ** 2
    return is_large and not is_fluorescence(image, options)


def _find_in_frames(image: Image, options: VesselOptions, roi: Roi | None) -> VesselDetection:
    """Detect each time point separately. A series reports the calibration of its first one."""
    if "T" in image.axes and options.method == "auto":
        # A dark or empty time point must not change the modality.
        options = replace(options, modality="fluorescence" if is_fluorescence(image, options) else "brightfield")
    frames = [_restrict_tissue(find_vessels(frame, options), roi, n) for n, frame in enumerate(image.frames())]
    if "T" not in image.axes:
        return frames[0]
    counts = np.sum([frame.tissue.counts for frame in frames], axis=0, dtype=np.uint32)
    return replace(
        frames[0],
        vessels=join_time_points([frame.vessels for frame in frames], image.label_axes.index("T")),
        tissue=replace(frames[0].tissue, counts=counts),
        notes=tuple(note for frame in frames for note in frame.notes),
        frame_tissue_px=[frame.tissue.area_px for frame in frames],
    )


def make_statistics(image: Image, detection: VesselDetection, options: VesselOptions) -> VesselStatistics:
    """Return the statistics of `detection`."""
    return VesselStatistics(
        runs=detection.vessels.runs,
        objects=detection.vessels.table,
        whole_tissue=detection.tissue,
        pixel_size_um=detection.pixel_size_um,
        axes=image.label_axes,
        spacing_um=image.known_spacing_um,
        detection_columns=_make_detection_columns(detection.calibration),
        options=options,
        roi=detection.roi,
        frame_tissue_px=detection.frame_tissue_px,
    )


def _make_detection_columns(calibration: VesselCalibration | FluorescenceCalibration | None) -> DetectionColumns:
    if isinstance(calibration, FluorescenceCalibration):
        return {"modality": "fluorescence", "threshold_intensity": calibration.threshold}
    if calibration is None:
        return {"modality": "brightfield"}
    return {"modality": "brightfield", "chromogen": calibration.palette.staining, "threshold_od": calibration.cut_od}


def _restrict_tissue(detection: VesselDetection, roi: Roi | None, frame: int | None = None) -> VesselDetection:
    return replace(detection, tissue=detection.tissue.exclude_region(roi.get_excluded(frame))) if roi else detection


def _restrict_vessels(detection: VesselDetection, roi: Roi) -> VesselDetection:
    notes = detection.notes
    if not detection.tissue.area_px:
        notes += (Note("no_tissue_in_roi", "The regions of interest contain no tissue."),)
    if isinstance(detection.calibration, FluorescenceCalibration):
        is_inside = detection.tissue.count_overlap(detection.vessels.runs) > 0
    else:
        is_inside = roi.contains(detection.vessels.table)
    return replace(detection, vessels=detection.vessels.take(is_inside), notes=notes, roi=roi)
