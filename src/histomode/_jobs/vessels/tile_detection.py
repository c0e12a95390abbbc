"""Vessel detection in one window of a slide, with the same steps as for a field."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._histology.slide_reader import SlideReader
from histomode._io.pyramid import Pyramid
from histomode._jobs.vessels.calibration import VesselCalibration
from histomode._jobs.vessels.fluorescence import FluorescenceCalibration, Plane, segment_plane
from histomode._jobs.vessels.lumens import MAX_LUMEN_UM
from histomode._jobs.vessels.measurement import measure_fluorescent_vessels, measure_vessels, merge_vessel_fragments
from histomode._jobs.vessels.segmentation import segment_vessels
from histomode._jobs.vessels.walls import detect_walls
from histomode._measure.object_set import ObjectSet
from histomode._measure.padding import exclude_padding
from histomode._measure.tissue_map import choose_block_px, count_in_blocks
from histomode._ndimage.components import find_components
from histomode._tiling.holes import Holes
from histomode._tiling.plan import Tile, Tiling
from histomode._tiling.seams import TileDetections, partition_objects

_MARGIN_PX = 8  # Working pixels. The gap must survive the coarse grid on which lumens are closed.
_MAX_TUBE_ASPECT = 0.15  # Mean width over length. A wider hole in an oversized object is a mesh of a network.


@dataclass(frozen=True, eq=False)
class TileDetector(ABC):
    """The picklable state with which a worker detects vessels in any window of a slide."""

    pyramid: Pyramid
    spacing_um: tuple[float, ...] | None
    tiling: Tiling

    @property
    def tissue_block_px(self) -> int:
        return choose_block_px(self.pyramid.levels[0])

    def detect_tile(self, tile: Tile) -> tuple[TileDetections, Box, Array]:
        """Return the vessels of `tile`, and the tissue of its core as a box of blocks and their counts."""
        vessels, tissue, binning = self._process_window(tile.window)
        core = tissue[tile.core.relative_to(tile.window).downscale(binning).slices]
        core_tissue = find_components(core, diagonal=False).upscale(binning, tile.core.shape)
        tissue_counts = count_in_blocks(core_tissue, self.tissue_block_px, tile.core[:2])
        return partition_objects(vessels, tile, self.tiling), *tissue_counts

    def detect_vessels(self, window: Box) -> ObjectSet:
        """Return the vessels of `window` in slide coordinates."""
        return self._process_window(window)[0]

    def merge_fragments(self, fragments: ObjectSet, holes: Holes) -> ObjectSet:
        """Merge `fragments` and the `holes` that are lumens into one vessel."""
        return merge_vessel_fragments(fragments, holes.runs.take(self._select_lumens(holes)), self.spacing_um)

    def _select_lumens(self, holes: Holes) -> Array:
        return holes.is_filled

    def _translate(self, vessels: ObjectSet, window: Box) -> ObjectSet:
        return vessels.translate(window, Box(0, 0, *self.pyramid.levels[0]), self.spacing_um)

    @abstractmethod
    def _process_window(self, window: Box) -> tuple[ObjectSet, Array, int]:
        """Return the vessels in slide coordinates, the window's tissue mask, and the binning of that mask."""


@dataclass(frozen=True, eq=False)
class BrightfieldDetector(TileDetector):
    """Detects stained vessels."""

    reader: SlideReader
    calibration: VesselCalibration

    def _process_window(self, window: Box) -> tuple[ObjectSet, Array, int]:
        calibration = self.calibration
        maps = detect_walls(self.reader.read_reduced(window, calibration.full_scale, calibration.binning), calibration)
        self._clear_window_margins(maps.walls, window)
        masks = segment_vessels(maps, calibration)
        vessels = self._translate(measure_vessels(masks, maps, calibration, window.shape), window)
        complete = masks.components.take(vessels.is_inside(self.tiling.get_valid_region(window)))
        return vessels, complete.rasterize(np.array(maps.tissue), True), calibration.binning

    def _clear_window_margins(self, walls: Array, window: Box) -> None:
        """Clear `walls` along interior window edges, so that only the slide border can close a lumen."""
        margins = walls[:_MARGIN_PX], walls[:, :_MARGIN_PX], walls[-_MARGIN_PX:], walls[:, -_MARGIN_PX:]
        for margin, edge, limit in zip(margins, window, self.tiling.bounds, strict=True):
            margin &= edge == limit

    def _select_lumens(self, holes: Holes) -> Array:
        """Count an unresolved hole as a lumen if it is a narrow tube."""
        areas, boxes = holes.runs.areas(), holes.runs.boxes
        is_tube = areas < _MAX_TUBE_ASPECT * (boxes[2:] - boxes[:2]).max(axis=0) ** 2
        is_tube &= areas <= np.pi / 4 * (MAX_LUMEN_UM / self.calibration.pixel_size_um) ** 2
        return holes.is_filled | (holes.is_unresolved & is_tube)


@dataclass(frozen=True, eq=False)
class FluorescenceDetector(TileDetector):
    """Detects fluorescent vessels."""

    calibration: FluorescenceCalibration

    def _process_window(self, window: Box) -> tuple[ObjectSet, Array, int]:
        intensities, valid_mask = plane = read_plane(self.pyramid, self.calibration.channel, window)
        vessels = measure_fluorescent_vessels(*segment_plane(plane, self.calibration, estimate=False), self.spacing_um)
        tissue = np.ones(intensities.shape, bool) if valid_mask is None else valid_mask
        return self._translate(vessels, window), tissue, 1


def read_plane(pyramid: Pyramid, channel: int, window: Box) -> Plane:
    """Read `window` of one channel at full resolution."""
    image = exclude_padding(pyramid.read(0, window), is_tile=True)
    return image.select_channel(channel).data, image.mask
