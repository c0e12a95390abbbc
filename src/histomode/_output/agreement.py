"""Agreement between automatic and manual counts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histomode._core.errors import InputError
from histomode._output.csv_files import parse_number
from histomode._output.entries import Entry
from histomode._output.items import Item
from histomode._plotting.charts import Chart, ReferenceLine, Series
lazy from histomode._measure.reliability import compute_icc

MIN_PAIR_COUNT = 3


@dataclass(frozen=True)
class Agreement:
    """ICC(2,1) of Shrout and Fleiss (1979), and the limits of agreement of Bland and Altman (1986).

    Differences are automatic minus manual. The ICC and its 95% confidence interval are None if all counts are equal.
    """

    pairs: int
    icc: float | None
    mean_difference: float
    lower_limit: float
    upper_limit: float
    icc_lower: float | None
    icc_upper: float | None


def parse_manual_count(entry: Entry, column: str) -> float | None:
    """Return the number in an input's cell of `column`, or None if the cell is empty."""
    text, description = entry.columns.get(column, ""), f"{column} of {entry.image}"
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise InputError(f"{description} is {text!r}, which is ambiguous; write it with no thousands separator")
    return parse_number(text, description)


def list_count_pairs(items: Sequence[Item], column: str | None) -> list[tuple[float, float]]:
    """Return the (automatic, manual) counts of the items that have both."""
    if column is None:
        return []
    pairs = ((i.record.summary.get("count"), parse_manual_count(i.entry, column)) for i in items if i.record)
    return [(automatic, manual) for automatic, manual in pairs if automatic is not None and manual is not None]


def measure_agreement(pairs: Sequence[tuple[float, float]]) -> tuple[Agreement, Chart]:
    """Return the agreement of (automatic, manual) `pairs`, and their Bland-Altman plot."""
    automatic, manual = np.array(pairs, float).T
    means, differences = (automatic + manual) / 2, automatic - manual
    count, bias, deviation = len(means), float(differences.mean()), float(differences.std(ddof=1))
    icc, *interval = compute_icc(np.array(pairs, float)) or (None, None, None)
    limits = bias - 1.96 * deviation, bias + 1.96 * deviation
    lines = [ReferenceLine(bias, "mean", axis="y"), *(ReferenceLine(y, "95% limits", True, "y") for y in limits)]
    points = Series.from_arrays("points", means, differences)
    chart = Chart("Bland-Altman plot", "Mean of the two counts", "Automatic − manual", [points], lines)
    return Agreement(count, icc, bias, *limits, *interval), chart
