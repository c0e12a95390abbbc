"""Charts as data. A result stores them; the report draws them as SVG, and `.plot()` with Matplotlib."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
lazy import PIL.Image

COLOURS = ("#2f6f9f", "#d9662c", "#3a9465", "#a04b9c", "#8a6d2f", "#c23b52")
FILL_COLOUR = "#b6c2cd"
REFERENCE_LINE_COLOUR = "#38424c"


@dataclass(frozen=True)
class Series:
    """Points, a line through them, or bars centred on them."""

    kind: Literal["line", "bars", "points"]
    x: list[float]
    y: list[float]
    label: str = ""
    colour: str = ""
    """A hexadecimal colour, for a line that must match the overlay."""

    @classmethod
    def from_arrays(cls, kind: Literal["line", "bars", "points"], x: ArrayLike, y: ArrayLike, label: str = "") -> Self:
        """Build a series from the finite points. Pass a few hundred at most, since reports embed them."""
        points = np.array([x, y], float)
        xs, ys = points[:, np.isfinite(points).all(axis=0)].tolist()
        return cls(kind, xs, [float(f"{value:.5g}") for value in ys], label)

    @property
    def edges(self) -> list[float]:
        """The edges of the bars."""
        x = np.array(self.x)
        first, last = (x[1] - x[0], x[-1] - x[-2]) if len(x) > 1 else (1, 1)
        return [x[0] - first / 2, *((x[1:] + x[:-1]) / 2), x[-1] + last / 2]


@dataclass(frozen=True)
class ReferenceLine:
    """A straight line across the chart at one value of an axis."""

    value: float
    label: str = ""
    dashed: bool = False
    axis: Literal["x", "y"] = "x"


@dataclass(frozen=True)
class Raster:
    """A base64 PNG behind the series, and the data coordinates of its edges."""

    png: str
    left: float
    right: float
    bottom: float
    top: float

    @classmethod
    def from_rgb(cls, rgb: ArrayLike, *edges: float) -> Self:
        PIL.Image.fromarray(np.asarray(rgb)).save(buffer := io.BytesIO(), "PNG")
        return cls(base64.b64encode(buffer.getvalue()).decode(), *map(float, edges))

    def get_range(self, axis: str) -> list[float]:
        return [self.left, self.right] if axis == "x" else [self.bottom, self.top]


@dataclass(frozen=True)
class Chart:
    """One pair of axes."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    reference_lines: Sequence[ReferenceLine] = ()
    raster: Raster | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        series = [Series(**one) for one in stored["series"]]
        lines = [ReferenceLine(**line) for line in stored["reference_lines"]]
        raster = Raster(**stored["raster"]) if stored.get("raster") else None
        return cls(stored["title"], stored["x_label"], stored["y_label"], series, lines, raster)

    @property
    def has_points(self) -> bool:
        """Whether there is anything to draw."""
        return any(series.x for series in self.series)

    def iterate_series(self) -> Iterable[tuple[Series, str]]:
        """Yield each non-empty series with its colour."""
        line_count = 0
        for series in self.series:
            if series.x:
                default = FILL_COLOUR if series.kind == "bars" else COLOURS[line_count % len(COLOURS)]
                yield series, series.colour or default
            line_count += series.kind != "bars"

    def draw(self, axes: Any) -> None:
        """Draw on Matplotlib axes."""
        if raster := self.raster:
            rgb = PIL.Image.open(io.BytesIO(base64.b64decode(raster.png)))
            axes.imshow(rgb, extent=raster.get_range("x") + raster.get_range("y"), aspect="auto")
        for series, colour in self.iterate_series():
            if series.kind == "bars":
                axes.stairs(series.y, series.edges, fill=True, color=colour, label=series.label)
            else:
                style = "-" if series.kind == "line" else "o"
                axes.plot(series.x, series.y, style, color=colour, markersize=4, label=series.label)
        for line in self.reference_lines:
            draw_line = axes.axvline if line.axis == "x" else axes.axhline
            draw_line(line.value, color=REFERENCE_LINE_COLOUR, lw=1, ls="--" if line.dashed else "-", label=line.label)
        axes.set(title=self.title, xlabel=self.x_label, ylabel=self.y_label)
        axes.spines[["top", "right"]].set_visible(False)
        handles, labels = axes.get_legend_handles_labels()
        if legend := dict(zip(labels, handles, strict=True)):
            axes.legend(legend.values(), legend.keys(), frameon=False, fontsize="small")

    def make_scale(self, axis: Literal["x", "y"], first_px: float, last_px: float) -> Scale:
        """Return the scale that maps the range of `axis` to the positions `first_px` to `last_px`."""
        values = [line.value for line in self.reference_lines if line.axis == axis]
        values += self.raster.get_range(axis) if self.raster else []
        for series, _ in self.iterate_series():
            if series.kind == "bars":
                values += series.edges if axis == "x" else [0, *series.y]
            else:
                values += getattr(series, axis)
        low, high = min(values, default=0), max(values, default=1)
        margin = (high - low) / 25 or 0.5
        return Scale(low - margin if low else 0, high + margin, first_px, last_px)


@dataclass(frozen=True)
class Scale:
    """Maps the values of an axis to positions in a drawing."""

    low: float
    high: float
    first_px: float
    last_px: float

    def __call__(self, value: float) -> str:
        fraction = (value - self.low) / (self.high - self.low)
        return f"{self.first_px + fraction * (self.last_px - self.first_px):.1f}"

    def list_ticks(self, max_characters: int) -> list[tuple[float, str]]:
        """Return up to seven round values with distinct labels, of at most `max_characters` in total."""
        span = self.high - self.low
        power = 10 ** math.floor(math.log10(span / 6))
        for interval in (power * factor for factor in (1, 2, 5, 10, 20, 50) if span / (power * factor) <= 6):
            values = [interval * n for n in range(math.ceil(self.low / interval), math.floor(self.high / interval) + 1)]
            # Enough digits to tell neighbours apart, however far from 0 they are.
            digits = max(6, math.ceil(math.log10(max(abs(self.low), abs(self.high)) / interval)) + 1)
            ticks = [(value, f"{value:.{digits}g}") for value in values]
            if len(ticks) * max((len(label) + 2 for _, label in ticks), default=0) <= max_characters:
                break
        return ticks


def make_distribution_chart(title: str, x_label: str, y_label: str, values: ArrayLike) -> Chart:
    """Return a histogram of the finite `values`, with their median."""
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    if not finite.size:
        return Chart(title, x_label, y_label, [])
    counts, edges = np.histogram(finite, min(60, math.ceil(2 * finite.size ** (1 / 3)) + 1))
    bars = Series.from_arrays("bars", (edges[1:] + edges[:-1]) / 2, counts)
    return Chart(title, x_label, y_label, [bars], [ReferenceLine(float(np.median(finite)), "median", dashed=True)])


def make_entropy_chart(entropies: ArrayLike) -> Chart:
    """Return the chart of entropy by pass, as in figure 2 of Rodríguez (2008)."""
    passes = np.arange(1, np.size(entropies) + 1)
    series = Series.from_arrays("line" if len(passes) > 1 else "points", passes, entropies)
    return Chart("Entropy by pass", "Mean-shift pass", "Entropy (bits)", [series])
