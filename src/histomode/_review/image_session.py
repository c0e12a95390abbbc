"""The server-side state of one open image."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from histomode._batch.loading import load_result
from histomode._core.arrays import Array
from histomode._core.errors import InputError
from histomode._core.options import RegionOptions, require_number
from histomode._core.tables import make_table
from histomode._edits.axes import choose_edit_axes
from histomode._edits.edit import Edit
from histomode._edits.replay import Replay
from histomode._edits.state import ObjectStatus
from histomode._io.pyramid import Pyramid
from histomode._output.record import Record
from histomode._output.review_status import describe_log, describe_unreadable_log, read_review_status
from histomode._output.source_search import SourceLocation
from histomode._results.object_result import ObjectResult
from histomode._results.object_statistics import ObjectStatistics
from histomode._results.roi import Roi, read_roi
from histomode._review import legends
from histomode._review.editor import ConflictError, Editor
from histomode._review.outlines import encode_polygons, encode_visible_objects, find_next_by_confidence
from histomode._review.pixels import Position, Window
from histomode._review.run_index import StatSignature, compute_digest
from histomode._review.tiles import EncodedTile, TileRenderer, TileRequest

_MAX_TOLERANCE_PX = 10_000
_MASK_COLOURS = ((255, 225, 77), (255, 59, 78))


class ImageSession:
    """Thread-safe. Tiles and edits use separate locks, so neither blocks the other."""

    def __init__(
        self, directory: Path, signature: StatSignature, find_source: Callable[[Record], SourceLocation]
    ) -> None:
        self.signature, self._directory, self._find_source = signature, directory, find_source
        self._result_id, self._result = compute_digest(signature), load_result(directory)
        self._job, self._record = self._result.job, self._result.record
        self._renderer: TileRenderer | None = None
        self._edit_lock, self._renderer_lock = threading.Lock(), threading.Lock()
        self._editor = Editor(directory, self._result, self._open_source)
        self._classes = [] if self._editor.replay else self._job.list_classes(self._record)
        self._overlay = "outlines" if self._editor.replay else "classes" if self._classes else "smoothed"
        self._last_corrected = self._record
        self._statistics: tuple[object, ObjectStatistics] | None = None  # Keyed by the excluded regions.

    @property
    def renderer(self) -> TileRenderer:
        axes = self._editor.replay.state.axes if self._editor.replay else None
        with self._renderer_lock:
            self._renderer = self._renderer or TileRenderer(self._directory, self._result, self._source, axes)
            return self._renderer

    def get_metadata(self) -> dict[str, Any]:
        """Return the properties that do not depend on the edits."""
        content = {
            "result_id": self._result_id,
            "is_editable": self._editor.replay is not None,
            "overlay": self._overlay,
            "image": self.renderer.get_metadata(),
            "masks": [
                {"name": name, "title": name.replace("_", " ").capitalize(), "colour": colour}
                for name, colour in self._mask_colours.items()
            ],
        }
        if not isinstance(self._result, ObjectResult):
            return content
        state, statistics = self._replay.state, self._result.statistics
        unit = None if statistics.extent is None else statistics.density_unit
        # Statistics take an excluded region in the labels' own last two axes.
        optional_tools = {"classify": state.has_classes, "exclude": not self._replay.edit_axes}
        return content | {
            "tools": ["select", "add", "merge", "split", *filter(optional_tools.get, optional_tools)],
            "count": self._result.count,
            "nouns": self._job.object_nouns,
            "density_unit": unit or f"no {'voxel' if 'Z' in state.axes else 'pixel'} size",
            "has_density": bool(statistics.has_density_map and unit and not self._replay.edit_axes),
            "has_confidence": "confidence" in (state.objects.dtype.names or ()),
        }

    def get_source(self, position: Position) -> dict[str, Any]:
        """Return what a blind count may show. The saved overlay must not replace a missing source."""
        if self._replay.state.axes != choose_edit_axes(self._record.axes, ()):
            raise InputError("this image's edits of format 1 fix another plane than the field's")
        image = self.renderer.get_metadata()
        if self.renderer.is_fallback:
            image |= {"has_source": False, "warning": self._source.warning or "the source image cannot be read"}
        return {"image": image} | self.get_plane(0, position)

    def get_plane(self, layout: int, position: Position) -> dict[str, Any]:
        """Return the regions, or the classes and the histogram, of the plane at `position`."""
        if self._editor.replay:
            return {"roi": legends.encode_roi(self._roi, position.get("T", 0))}
        record = self._job.select_plane(self._record, position)
        charts, thresholds = record.charts, record.summary.get("thresholds")
        if thresholds and (values := self.renderer.sample_plane(layout, position)) is not None:
            charts = [legends.make_log_histogram(values, thresholds)]
        classes = [label_class._asdict() for label_class in self._job.list_classes(record)]
        return {"classes": classes, "chart": next(map(legends.encode_chart, charts), None)}

    def get_state(self) -> dict[str, Any]:
        """Reload the edit log, and return the properties that depend on it."""
        with self._edit_lock:
            try:
                self._editor.reload_log()
            except InputError as error:
                notes = [*describe_unreadable_log(error, self._directory).notes, *self._record.notes]
                return self._encode_state() | {"is_locked": True, "notes": notes}
            return self._encode_state()

    def run_command(self, command: dict[str, Any]) -> dict[str, Any]:
        """Run a command from the page, and return the new state after it is on disk."""
        revision, index, tolerance_px = (command.get(key) or 0 for key in ("revision", "index", "tolerance_px"))
        require_number("tolerance_px", tolerance_px, min_value=0, max_value=_MAX_TOLERANCE_PX)
        ids = command.get("object_ids")
        if not isinstance(ids, list | None) or not all(isinstance(n, int) for n in (revision, index, *(ids or ()))):
            raise InputError("revision, index and object_ids must be integers")
        if command.get("result_id", self._result_id) != self._result_id:
            raise ConflictError("a run has replaced this result; check it and try again")
        with self._edit_lock:
            edit, is_discard = None, False
            match command.get("action"):
                case "undo":
                    edit, is_discard = self._editor.undo_edit(revision)
                case "redo":
                    edit = self._editor.redo_edit(revision)
                case "discard":
                    self._editor.discard_edit(revision, index)
                case "set_reviewed":
                    self._editor.set_reviewed(bool(command.get("is_reviewed")))
                case action:
                    points, is_positive = command.get("points"), command.get("is_positive")
                    self._editor.add_edit(action, points, tolerance_px, ids, is_positive)
            return self._encode_state() | {"edit": edit and _encode_edit(edit) | {"is_discard": is_discard}}

    def render_tile(self, layer: str, request: TileRequest) -> EncodedTile:
        """Render one tile of the source image, the overlay or a mask."""
        if layer == "image":
            return self.renderer.render_source(request)
        if layer == self._overlay == "smoothed":
            return self.renderer.render_output(request)
        if layer == self._overlay == "classes":
            return self.renderer.render_classes(request, [entry.colour for entry in self._classes])
        if colour := self._mask_colours.get(layer):
            return self.renderer.render_mask(request, getattr(self._result, layer), colour)
        raise InputError(f"this result has no layer {layer!r}")

    def get_objects(self, position: Position, window: Window, downsample: float) -> dict[str, Any]:
        """Return the objects in `window` of the plane at `position`."""
        plane = [position[axis] for axis in self._replay.state.axes[:-2]]
        with self._edit_lock:
            return encode_visible_objects(self._replay, plane, window, downsample)

    def find_low_confidence_object(self, rank: int, direction: int) -> dict[str, Any] | None:
        """Return the counted object after (`direction` 1) or before `rank`, by ascending confidence."""
        with self._edit_lock:
            return find_next_by_confidence(self._replay.state, self._confidence_order, rank, direction)

    def render_density_map(self) -> dict[str, Any]:
        """Return the density map of the currently counted objects."""
        with self._edit_lock:
            x, y = self._replay.state.centroids[:, self._replay.state.status == ObjectStatus.COUNTED] - 0.5
            statistics = self._get_statistics()
        density_map = replace(statistics, objects=make_table({"x_px": x, "y_px": y})).compute_density_map()
        if density_map is None:
            raise InputError("this job has no density map")
        return legends.encode_density_map(density_map)

    @property
    def _replay(self) -> Replay:
        if self._editor.replay is None:
            raise InputError("this result has no objects")
        return self._editor.replay

    @cached_property
    def _source(self) -> SourceLocation:
        return self._find_source(self._record)

    def _open_source(self) -> Pyramid | None:
        return None if self.renderer.warning else self.renderer.get_source_pyramid()

    @cached_property
    def _mask_colours(self) -> dict[str, tuple[int, int, int]]:
        pairs = zip(self._job.mask_names, _MASK_COLOURS, strict=False)
        return {name: colour for name, colour in pairs if getattr(self._result, name) is not None}

    @cached_property
    def _confidence_order(self) -> Array:
        if "confidence" not in ((objects := self._replay.state.objects).dtype.names or ()):
            raise InputError("these objects have no confidence")
        return np.argsort(objects["confidence"], kind="stable")

    @cached_property
    def _roi(self) -> Roi | None:
        if not isinstance(self._result, ObjectResult) or self._replay.edit_axes:
            return None
        options, roi = self._result.options, self._result.statistics.roi
        if not roi and isinstance(options, RegionOptions) and options.roi and self._source.roi_path:
            with contextlib.suppress(InputError):  # Format 1 did not store the regions.
                return read_roi(replace(options, roi=str(self._source.roi_path)), self._result.label_image)
        return roi

    def _get_statistics(self) -> ObjectStatistics:
        assert isinstance(self._result, ObjectResult)
        state = self._replay.state
        if self._statistics is None or self._statistics[0] is not state.excluded_regions:
            self._statistics = (state.excluded_regions, replace(self._result.statistics, excluded=state.excluded))
        return self._statistics[1]

    def _encode_state(self) -> dict[str, Any]:
        job, record, log, replay = self._job, self._record, self._editor.log, self._editor.replay
        current = read_review_status(job, self._directory, record, log).corrected
        # The hot spot search is slow, so the previous statistics are shown until the tables are updated.
        corrected = self._last_corrected = current or self._last_corrected
        status = describe_log(job, log, record)
        content = legends.encode_statistics(job, record, corrected) | {
            "result_id": self._result_id,
            "version": compute_digest([log.revision, len(log.edits)]),
            "revision": log.revision,
            "is_reviewed": status.reviewed,
            "edit_count": len(log.edits),
            "is_locked": False,
            "is_up_to_date": current is not None,
            "notes": [*status.notes, *(note for note in corrected.notes if note.code != "unapplied_edits")],
        }
        if replay is None:
            return content
        state = replay.state
        is_positive = replay.compute_classes()[state.status == ObjectStatus.COUNTED] if state.has_classes else None
        return content | {
            "can_undo": bool(log.edits or log.discarded),
            "can_redo": bool(log.undone),
            "count": state.count,
            "positive_count": None if is_positive is None else int(is_positive.sum()),
            "density": self._get_statistics().compute_density(state.count),
            "excluded_regions": encode_polygons(state.excluded_regions),
            "regions": legends.encode_region_table(corrected, self._roi),
            "chart": next(map(legends.encode_chart, corrected.charts), None),
            "hot_spots": [
                {"x": s["x_px"] + 0.5, "y": s["y_px"] + 0.5, "radius": s["radius_px"], "count": s["count"]}
                for s in corrected.details.get("hot_spots", ())
            ],
            "unapplied": [
                _encode_edit(edit) | {"index": index, "error": error}
                for index, (edit, error) in enumerate(zip(replay.edits, replay.errors, strict=True))
                if error
            ],
        }


def _encode_edit(edit: Edit) -> dict[str, Any]:
    return {"action": edit.action, "point": edit.points[0], "box": edit.compute_box()}
