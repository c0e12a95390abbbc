"""Comparing a label file or a result with the truth."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from histomode._batch.annotation_comparison import Annotations, compare_annotations
from histomode._batch.loading import list_result_directories, load_result
from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._core.errors import InputError
from histomode._core.files import write_atomically
from histomode._core.image import Image
from histomode._core.options import format_option_name, require_number
from histomode._edits.axes import transpose_runs
from histomode._io.read import read_labels
from histomode._io.write import write_png
from histomode._measure.checks import as_labels
from histomode._measure.compare import compare_labels, label_if_mask
from histomode._measure.rasterize import rasterize_region
from histomode._ndimage.run_length import Runs
from histomode._output.csv_files import write_rows
from histomode._plotting.overlays import get_middle_plane
from histomode._results.object_result import ObjectResult
from histomode._tiling.plan import MAX_FIELD_PIXEL_COUNT

_GEOJSON_SUFFIXES = (".geojson", ".json", ".geojson.gz", ".json.gz", ".zip")


def compare_files(found: Path, truth: Path, min_iou: float, output: Path | None, overwrite: bool) -> dict[str, Any]:
    """Return the scores of `found` against `truth`, and write them and the XOR image to any `output`."""
    require_number("min_iou", min_iou, min_value=0, max_value=1)
    paths = [output / "comparison.csv", output / "xor.png"] if output else []
    for path in filter(Path.exists, paths):
        if any(source.exists() and path.samefile(source) for source in (found, truth)):
            raise InputError(f"{path}: is an input, and would be replaced; choose another output directory")
        if not overwrite:
            raise InputError(f"{path}: exists; choose another directory or pass {format_option_name('overwrite')}")
    if truth.is_file() and truth.name.lower().endswith(_GEOJSON_SUFFIXES) and ".zarr" not in truth.suffixes:
        scores, xor = _compare_with_geojson(found, truth, min_iou)
    else:
        labels = _read_labels(found)
        comparison = compare_labels(labels.data, _read_labels(truth).data, min_iou=min_iou)
        scores = {field.name: getattr(comparison, field.name) for field in fields(comparison) if field.repr}
        xor = get_middle_plane(comparison.xor, labels.axes)
    if output:
        output.mkdir(parents=True, exist_ok=True)
        write_rows(paths[0], [{"found": str(found), "truth": str(truth)} | scores])
        if xor is None:
            paths[1].unlink(missing_ok=True)  # It would belong to an earlier comparison.
        else:
            with write_atomically(paths[1]) as temporary:
                write_png(temporary, np.uint8(255) * ~xor)  # Black on white, as in Rodríguez (2008), figure 10.
    return scores


def _read_labels(path: Path) -> Image:
    return load_result(path).label_image if list_result_directories(path) else read_labels(path)


def _compare_with_geojson(found: Path, path: Path, min_iou: float) -> tuple[dict[str, Any], Array | None]:
    """Return the scores and, for polygons on a plane that fits in memory, the XOR mask."""
    result = load_result(found) if list_result_directories(found) else None
    labels = result.label_image if result else read_labels(found)
    runs = result.runs if isinstance(result, ObjectResult) else Runs.from_labels(label_if_mask(as_labels(labels.data)))
    axes = "".join(axis for axis in "TZYX" if axis in labels.axes)
    runs = transpose_runs(runs, labels.axes, axes)
    truth = Annotations(path, axes, runs.shape, result.record.qupath_origin_px if result else (0, 0))
    scores, xor = compare_annotations(runs, axes, truth, min_iou), None
    if not truth.has_points and axes == "YX" and np.prod(runs.shape) <= MAX_FIELD_PIXEL_COUNT:
        bounds = Box(0, 0, *runs.shape)
        xor = runs.to_mask() ^ rasterize_region(shapely.union_all(truth.objects[()]), bounds)
        xor &= True if truth.region is None else rasterize_region(truth.region, bounds)
    return scores | {"region_area_px": truth.region and truth.region.area}, xor
