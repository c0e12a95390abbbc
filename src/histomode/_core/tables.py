"""Tables as structured arrays: `len` is the row count, and a name selects a column."""

from collections.abc import Mapping

import numpy as np

from histomode._core.arrays import Array


def make_table(columns: Mapping[str, Array]) -> Array:
    """Build a table from columns of equal length."""
    length = len(next(iter(columns.values())))
    table = np.empty(length, [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        table[name] = column
    return table


def get_columns(table: Array) -> dict[str, Array]:
    """Return a view of each column, by name."""
    return {name: table[name] for name in table.dtype.names or ()}
