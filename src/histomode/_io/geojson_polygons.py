"""GeoJSON text of pixel outlines. GEOS formats them ten times more slowly, and holds the GIL meanwhile."""

import itertools

import numpy as np

from histomode._compiler.jit import kernel
from histomode._core.arrays import Array

_OPEN, _CLOSE, _COMMA, _MINUS, _ZERO, _NEWLINE = b"[],-0\n"


def format_polygons(vertices: Array, offsets: tuple[Array, Array, Array]) -> list[str]:
    """Return a Polygon or a MultiPolygon per object, from integer `vertices` in Shapely's ragged layout."""
    ring_starts, polygon_starts, object_starts = offsets
    digit_count = len(str(np.abs(vertices).max()))
    buffer = np.empty(vertices.size * (digit_count + 3), np.uint8)  # A sign, a bracket and a comma.
    rings = buffer[: _format_rings(vertices, ring_starts, buffer)].tobytes().decode().split()
    polygons = [f"[[{'],['.join(rings[start:stop])}]]" for start, stop in itertools.pairwise(polygon_starts.tolist())]
    return [
        f'{{"type":"Polygon","coordinates":{polygons[start]}}}'
        if stop == start + 1
        else f'{{"type":"MultiPolygon","coordinates":[{",".join(polygons[start:stop])}]}}'
        for start, stop in itertools.pairwise(object_starts.tolist())
    ]


@kernel
def _format_rings(vertices: Array, ring_starts: Array, buffer: Array) -> int:
    """Write one line of ``[x,y],[x,y]`` per ring, and return the number of bytes."""
    length = 0
    for ring in range(len(ring_starts) - 1):
        for vertex in range(ring_starts[ring], ring_starts[ring + 1]):
            for axis in range(2):
                buffer[length] = _COMMA if axis else _OPEN
                value = vertices[vertex, axis]
                buffer[length + 1] = _MINUS
                length += 2 + (value < 0)
                magnitude, power, first = abs(value), 10, length - 1
                while magnitude >= power:
                    power, length = 10 * power, length + 1
                for position in range(length - 1, first - 1, -1):
                    buffer[position] = _ZERO + magnitude % 10
                    magnitude //= 10
            buffer[length], buffer[length + 1] = _CLOSE, _COMMA
            length += 2
        buffer[length - 1] = _NEWLINE
    return length
