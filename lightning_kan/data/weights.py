"""Sample weights."""

import numpy as np

from lightning_kan.data.errors import DataError
from lightning_kan.data.io.table import Table
from lightning_kan.data.io.values import read_values


def read_weights(table: Table, train: np.ndarray) -> np.ndarray:
    """A table's only column as float32 (n), scaled to a mean of 1 over the rows `train`, and 0 in the others.

    Raises DataError for a training row's weight that is missing or negative, or if all are 0.
    """
    name = table.names[0]
    given = read_values(table, name, "number", None, 1)[train, 0]
    if not (given >= 0).all():
        place = int((given >= 0).argmin())
        held = "is empty" if np.isnan(given[place]) else f"is {given[place]:g}"
        raise DataError(f"sample_weight {name!r} {held} in data row {train[place] + 1}; give a weight of 0 or more")
    if not given.any():
        raise DataError(f"sample_weight {name!r} is 0 in every training row; give some of them a weight")
    given /= given.max()
    weights = np.zeros(table.rows, np.float32)
    weights[train] = given / given.mean()
    return weights


def weightless_rows(table: Table, parts: np.ndarray | None) -> np.ndarray | None:
    """Which rows (n) have a weight of 0 in a table's only column, or None if none has.

    Where a whole part of the split has 0, the weights were only filled in for training, and its rows do not count.
    """
    zero: np.ndarray = read_values(table, table.names[0], "number", None, 1)[:, 0] == 0
    for rows in [slice(None)] if parts is None else [parts == part for part in np.unique(parts)]:
        if zero[rows].all():
            zero[rows] = False
    return zero if zero.any() else None
