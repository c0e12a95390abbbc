"""Windowed RGB reading of one pyramid level of a slide, with ink masked out."""

import math
from dataclasses import dataclass

import numpy as np

from histomode._core.arrays import Array
from histomode._core.boxes import Box
from histomode._histology.pixels import reduce_pixels
from histomode._io.pyramid import Pyramid
from histomode._ndimage.lazy_labels import LazyLabels
from histomode._ndimage.run_length import Runs

_MAX_LEVEL_PIXEL_UM = 0.67  # The largest working pixel that binning a finer image produces.
_BAND_HEIGHT_PX = 512  # Output rows per read when the level is downsampled, which bounds memory.


def choose_level(pyramid: Pyramid, pixel_size_um: float) -> int:
    """Return the coarsest level that has an integer downsample factor and resolves a capillary wall."""
    return max(
        level
        for level, scale in enumerate(pyramid.downsamples)
        if level == 0 or (scale.is_integer() and scale * pixel_size_um <= _MAX_LEVEL_PIXEL_UM)
    )


@dataclass(frozen=True, eq=False)
class SlideReader:
    """A picklable reader that stores no pixels. All boxes are in full-resolution pixels."""

    pyramid: Pyramid
    level: int
    ink: Runs
    ink_block_px: int

    @property
    def downsample(self) -> int:
        return int(self.pyramid.downsamples[self.level])

    def read_window(self, box: Box) -> tuple[Array, Array | None]:
        """Return the (Y, X, 3) pixels of `box` at `level`, and their valid mask or None if all are valid."""
        box = self._to_level_box(box)
        image = self.pyramid.read(self.level, box)
        rgb = np.moveaxis(image.data, max(image.axes.find("S"), image.axes.find("C")), -1)
        ink_box = box.upscale(self.downsample).downscale(self.ink_block_px)
        is_ink_free = LazyLabels(self.ink)[ink_box.slices] == 0
        if is_ink_free.all():
            return rgb, image.mask
        for axis, pixel_range in enumerate(box.slices):
            indices = (
                np.arange(pixel_range.start, pixel_range.stop) * self.downsample // self.ink_block_px - ink_box[axis]
            )
            is_ink_free = is_ink_free.take(indices, axis, mode="clip")
        return rgb, is_ink_free if image.mask is None else is_ink_free & image.mask

    def read_reduced(self, box: Box, full_scale: float, binning: int) -> tuple[Array, Array | None]:
        """Return `read_window` in 8 bits, averaged over blocks of `binning` full-resolution pixels."""
        factor = binning // self.downsample
        if factor == 1:
            return reduce_pixels(*self.read_window(box), full_scale, 1)
        box = self._to_level_box(box).upscale(self.downsample)
        tops = range(box.top, box.bottom, _BAND_HEIGHT_PX * binning)
        bands = [box._replace(top=top, bottom=min(top + tops.step, box.bottom)) for top in tops]
        reduced_bands = [reduce_pixels(*self.read_window(band), full_scale, factor) for band in bands]
        masks = [np.ones(rgb.shape[:2], bool) if mask is None else mask for rgb, mask in reduced_bands]
        is_masked = any(mask is not None for _, mask in reduced_bands)
        return np.concatenate([rgb for rgb, _ in reduced_bands]), np.concatenate(masks) if is_masked else None

    @property
    def bounds(self) -> Box:
        """The extent of the level, which may be a few pixels smaller than the full-resolution image."""
        level = Box(0, 0, *self.pyramid.levels[self.level])
        return level.upscale(self.downsample).clip(Box(0, 0, *self.pyramid.levels[0]))

    def _to_level_box(self, box: Box) -> Box:
        return box.clip(self.bounds).downscale(self.downsample)

    def sample_patches(self, candidate_mask: Array, patch_um: float, pixel_size_um: float, count: int) -> list[Box]:
        """Return up to `count` squares of about `patch_um`, distributed evenly over `candidate_mask`.

        `candidate_mask` has blocks of `ink_block_px`. Changing `count` does not move the other squares.
        """
        patch_px = self.downsample << max(3, round(math.log2(patch_um / pixel_size_um / self.downsample)))
        rows, columns = (np.arange(-(-length // patch_px)) for length in self.bounds.shape)
        centres = [(index * patch_px + patch_px // 2) // self.ink_block_px for index in (rows, columns)]
        row, column = np.nonzero(candidate_mask.take(centres[0], 0, mode="clip").take(centres[1], 1, mode="clip"))
        # R2 low-discrepancy sequence: its `count` smallest values are uniform over the plane.
        selected = np.sort(np.argsort((0.7548776662 * row + 0.5698402910 * column) % 1)[:count])
        corners = zip(row[selected].tolist(), column[selected].tolist(), strict=True)
        return [Box(y, x, y + 1, x + 1).upscale(patch_px) for y, x in corners] or [Box(0, 0, patch_px, patch_px)]
