"""Arithmetic on statistics in which None means unknown."""

from collections.abc import Sequence
from typing import Any

from histomode._output.record import Record


def sum_column(records: Sequence[Record], column: str) -> Any:
    """Return the sum of a summary column, or None if there are no records or any value is unknown."""
    values = [record.summary.get(column) for record in records]
    return None if not values or None in values else sum(values)


def divide_or_none(numerator: float | None, denominator: float | None) -> float | None:
    """Return the quotient, or None if either operand is unknown or the denominator is 0."""
    return numerator / denominator if numerator is not None and denominator else None
