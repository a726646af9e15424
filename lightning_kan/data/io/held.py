"""Takes plain columns of a table in memory as they are held. Through Arrow, each would cost tens of microseconds.

Each function returns None for a column that is not plain, which is then read as any other table's is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_kan.data.errors import MAX_CELL_BYTES
from lightning_kan.data.io.table import Table

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
FEW_ROWS = 32
# Out of a pandas categorical, each cell takes microseconds.
_FEW_ROWS_ONE_BY_ONE = 8
_SURELY_SHORT = MAX_CELL_BYTES // 4
_NUMBERS = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
_MOMENTS = frozenset(np.dtype(f"datetime64[{unit}]") for unit in TICKS_PER_SECOND)


@dataclass(frozen=True, eq=False)
class HeldColumns:
    """The `read` of a table in memory. A table whose `read` has been replaced is thus no longer taken for one.

    Attributes:
        held: Gives the column at a position as it is held: a list, or an array of NumPy, pandas or Arrow.
        as_arrow: Gives the same column in Arrow's form.
    """

    held: Callable[[int], Any]
    as_arrow: Callable[[int], pa.Array | pa.ChunkedArray]

    def __call__(self, position: int) -> pa.Array | pa.ChunkedArray:
        return self.as_arrow(position)


def held_values(table: Table, name: str, kind: str) -> np.ndarray | None:
    """A column of numbers (n) in its own type and perhaps infinite, or of dates as seconds. A gap is NaN."""
    if not isinstance(table.read, HeldColumns):
        return None
    column = table.read.held(table.position(name))
    if kind == "number":
        return column if type(column) is np.ndarray and column.dtype in _NUMBERS and not table.options.missing else None
    # The base of pandas' type with a time zone is NumPy's, in UTC.
    base = getattr(getattr(column, "dtype", None), "base", None)
    return as_seconds(np.asarray(column, base)) if kind == "date" and base in _MOMENTS else None


def held_cells(table: Table, name: str) -> list[object] | None:
    """Each row's cell, where the rows are few and hold only numbers, or only text and gaps."""
    if table.rows > FEW_ROWS or not isinstance(table.read, HeldColumns):
        return None
    column = table.read.held(table.position(name))
    if type(column) is np.ndarray:
        if column.dtype in _NUMBERS:
            return column.tolist()
        cells = [*column]
    elif type(column) is list:
        cells = column
    elif hasattr(column, "__arrow_array__"):
        cells = column.__arrow_array__().to_pylist()
    elif isinstance(column, pa.ChunkedArray):
        cells = column.to_pylist()
    elif table.rows <= _FEW_ROWS_ONE_BY_ONE:
        cells = [column[row] for row in range(table.rows)]
    else:
        return None
    for cell in cells:
        if not (len(cell) <= _SURELY_SHORT if type(cell) is str else cell is None or _is_nan(cell)):
            return None
    return cells


def as_seconds(times: np.ndarray) -> np.ndarray:
    """NumPy's moments or durations as float64 seconds, with NaN for NaT."""
    ticks = TICKS_PER_SECOND[np.datetime_data(times.dtype)[0]]
    seconds, rest = np.divmod(times.view(np.int64), ticks)
    return np.where(np.isnat(times), np.nan, seconds + rest / ticks)


def _is_nan(cell: object) -> bool:
    return type(cell) is float and cell != cell
