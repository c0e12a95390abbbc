"""The overlay of a vessel count: a field with outlines, or a slide next to its density map."""

import math
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont
lazy import shapely

from histomode._core.arrays import Array
from histomode._core.image import Image
from histomode._jobs.vessels.pipeline import SlideOverview
from histomode._jobs.vessels.statistics import DENSITY_RADIUS_UM, VesselStatistics
from histomode._plotting.density import choose_max_density, colourize_density
from histomode._plotting.overlays import OUTLINE_COLOUR, draw_objects, render_image

HOT_SPOT_COLOUR = (220, 30, 40)

_REGION_COLOUR = (20, 90, 230)
_INK_COLOUR = (255, 150, 0)
_MAX_PANEL_PX = 1800
_LEGEND_PX = 64
_MIN_WIDTH_PX = 760  # The width of the legend.
_TEXT_PX = 18


def draw_field(image: Image, labels: Array, statistics: VesselStatistics, region: Any) -> Array:
    """Draw the outlines of `labels`, the hot spots and the Shapely `region` of interest on `image`."""
    rendering = draw_objects(image, labels)
    if region is None and not statistics.hot_spots:
        return rendering
    return np.array(_draw_annotations(PIL.Image.fromarray(rendering), 1, statistics, region))


def draw_slide(overview: SlideOverview, statistics: VesselStatistics, region: Any) -> Array:
    """Draw the overview with the boundaries of tissue and ink, next to the density map."""
    (height, width), block_px = statistics.tissue.shape, overview.block_px
    scale = min(_MAX_PANEL_PX / max(height, width), 4 / block_px, 1)
    size = max(1, round(width * scale)), max(1, round(height * scale))

    def resize_blocks(
        blocks: Array, source_block_px: int, method: PIL.Image.Resampling = PIL.Image.Resampling.NEAREST
    ) -> Array:
        return np.array(
            PIL.Image.fromarray(blocks).resize(size, method, (0, 0, width / source_block_px, height / source_block_px))
        )

    slide = resize_blocks(render_image(overview.image), block_px, PIL.Image.Resampling.BILINEAR)
    density = resize_blocks(statistics.density_map, statistics.density_cell_px)
    on_tissue = np.isfinite(density)
    max_density = choose_max_density(density)
    density_panel = np.full_like(slide, 255)
    density_panel[on_tissue] = colourize_density(density[on_tissue] / max_density)
    slide[_find_boundary(resize_blocks(overview.ink, block_px))] = _INK_COLOUR
    slide[_find_boundary(on_tissue)] = OUTLINE_COLOUR

    offset = (0, size[1]) if width > height else (size[0], 0)
    figure_size = max(size[0] + offset[0], _MIN_WIDTH_PX), size[1] + offset[1] + _LEGEND_PX
    figure = PIL.Image.new("RGB", figure_size, "white")
    for panel, corner in ((slide, (0, 0)), (density_panel, offset)):
        figure.paste(_draw_annotations(PIL.Image.fromarray(panel), scale, statistics, region), corner)
    _draw_legend(figure, max_density, scale / (statistics.pixel_size_um or 1))
    return np.array(figure)


def _find_boundary(mask: Array) -> Array:
    padded = np.pad(mask, 1)
    return mask & ~(padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:])


def _draw_annotations(
    rendering: PIL.Image.Image, scale: float, statistics: VesselStatistics, region: Any
) -> PIL.Image.Image:
    draw, line_width = ImageDraw.Draw(rendering), max(2, max(rendering.size) // 900)
    if region is not None:
        for ring in shapely.get_rings(shapely.get_parts(region)):
            draw.line((shapely.get_coordinates(ring) * scale).ravel().tolist(), _REGION_COLOUR, line_width)
    font = ImageFont.load_default(_TEXT_PX * line_width // 2)
    for rank, hot_spot in enumerate(statistics.hot_spots, 1):
        x, y, radius = ((hot_spot.x_px + 0.5) * scale, (hot_spot.y_px + 0.5) * scale, hot_spot.radius_px * scale)
        draw.circle((x, y), radius, outline=HOT_SPOT_COLOUR, width=line_width)
        draw.text((x, y), str(rank), HOT_SPOT_COLOUR, font, "mm", stroke_width=2, stroke_fill="white")
    return rendering


def _draw_legend(figure: PIL.Image.Image, max_density: float, px_per_um: float) -> None:
    draw, font, y = ImageDraw.Draw(figure), ImageFont.load_default(_TEXT_PX), figure.height - _LEGEND_PX + 12
    figure.paste(PIL.Image.fromarray(colourize_density(np.tile(np.linspace(0, 1, 200), (16, 1)))), (16, y))
    draw.text((16, y + 20), "0", "black", font)
    draw.text((216, y + 20), f"{max_density:g}", "black", font, "ra")
    # Pillow's default font has no µ or ².
    draw.text((228, y - 3), f"vessels per sq. mm, within {DENSITY_RADIUS_UM / 1000:g} mm", "black", font)
    bar_mm = 10 ** math.floor(math.log10(0.2 / px_per_um))
    draw.rectangle((figure.width - 16 - bar_mm * 1000 * px_per_um, y + 6, figure.width - 16, y + 11), "black")
    draw.text((figure.width - 16, y + 20), f"{bar_mm:g} mm", "black", font, "ra")
