"""Passes of the filter over an image of levels."""

import math
import threading
from collections.abc import Iterator

import numpy as np

from histomode._compiler.simd import VECTOR_BYTES
from histomode._core.arrays import Array
from histomode._core.threads import get_thread_count, map_threads, split_range
from histomode._methods.mean_shift.bands import fill_bands, make_band_layout
from histomode._methods.mean_shift.graph import make_graph
from histomode._methods.mean_shift.levels import Levels
from histomode._methods.mean_shift.paths import TILE_SIZE, filter_tiles, make_workspace
from histomode._methods.mean_shift.rows import make_row_layout
from histomode._methods.mean_shift.window import make_window

# Initial graph capacity. A tile that exceeds it is restarted with a larger graph.
_VISITS_PER_PIXEL = 16
# Compact tiles minimize the paths that leave them. With a smaller window paths are short anyway, and wide
# tiles are faster because of hardware prefetching.
_SMALL_WINDOW_PIXELS = 100
_COMPACT_TILE_WIDTH, _LONG_TILE_WIDTH = 64, 512
# Copying fewer pixels is faster than waking a thread.
_MIN_COPY_PIXELS = 2**17
# The cost of a chunk is its pixel count times the window size. The minimum takes under a millisecond, which
# balances the threads; the maximum, this many times larger, still responds quickly to Ctrl-C.
_MIN_CHUNK_COST, _MAX_CHUNK_RATIO = 2**23, 16


def iterate_passes(levels: Levels, radii: tuple[float, ...]) -> Iterator[Array]:
    """Yield the levels after each successive pass, indefinitely."""
    values = levels.values
    window = make_window(radii, values.shape[1:])
    rows = make_row_layout(levels, window)
    bands = make_band_layout(levels, window, rows)
    band_count = math.prod(bands.pixels.shape[1:4])
    band_ranges = split_range(band_count, min_length=_MIN_COPY_PIXELS * band_count // rows.pixels.size)

    max_tile_width = _LONG_TILE_WIDTH if window.size < _SMALL_WINDOW_PIXELS else _COMPACT_TILE_WIDTH
    tile_width = min(max(VECTOR_BYTES, 2 ** (values.shape[-1] - 1).bit_length()), max_tile_width)
    tiles = _list_tiles(values.shape[1:], tile_width)
    tile_cost = TILE_SIZE * (window.size + _SMALL_WINDOW_PIXELS)
    chunks = _partition_tiles(tiles, max(1, _MIN_CHUNK_COST // tile_cost))
    buffers = threading.local()

    def filter_chunk(tiles: Array) -> None:
        if not hasattr(buffers, "scratch"):
            buffers.scratch = make_workspace(rows, tile_width)
            buffers.graph = make_graph(len(values), _VISITS_PER_PIXEL * TILE_SIZE)
        while len(tiles := tiles[filter_tiles(rows, bands, buffers.scratch, buffers.graph, tiles, values) :]):
            buffers.graph = make_graph(len(values), 4 * len(buffers.graph.modes))

    def fill_chunk(band_range: tuple[int, int]) -> None:
        fill_bands(rows, bands, values, *band_range)

    while True:
        map_threads(fill_chunk, band_ranges)
        values = np.empty_like(values)
        map_threads(filter_chunk, chunks)
        yield values


def _partition_tiles(tiles: Array, min_size: int) -> list[Array]:
    """Split `tiles` into chunks of decreasing size: few, since each takes the GIL, but short at the end."""
    chunks = []
    while len(tiles):
        size = min(max(len(tiles) // (3 * get_thread_count()), min_size), _MAX_CHUNK_RATIO * min_size)
        chunks.append(tiles[:size])
        tiles = tiles[size:]
    return chunks


def _list_tiles(shape: tuple[int, ...], tile_width: int) -> Array:
    """Return the z, y, x, height and width of each tile."""
    (depth, height, width), tile_height = shape, TILE_SIZE // tile_width
    z, y, x = np.mgrid[:depth, :height:tile_height, :width:tile_width].reshape(3, -1)
    return np.column_stack([z, y, x, np.minimum(height - y, tile_height), np.minimum(width - x, tile_width)])
