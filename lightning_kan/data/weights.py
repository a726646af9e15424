"""Sample weights."""

import numpy as np

from lightning_kan.data.errors import DataError
from lightning_kan.data.table import Table
from lightning_kan.data.values import read_values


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
