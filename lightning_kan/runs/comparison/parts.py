"""A table's training, validation and test rows, with the raw columns in the form that trees take."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_kan.data import DataError, TableDataModule
from lightning_kan.data.batches import TableRows
from lightning_kan.data.encoding.encoders import DAY, Feature, OneHot, Ordinal
from lightning_kan.data.io.sparse import is_sparse_table
from lightning_kan.data.io.table import Table
from lightning_kan.data.io.values import read_values
from lightning_kan.data.preprocessing import Preprocessing


class Part(NamedTuple):
    rows: Callable[[], TableRows]
    """Gives them as the table encodes them for its present model."""
    cells: np.ndarray
    """Float64 (n, columns): numbers as they are with NaN for a gap, dates in parts, and a category as an index."""
    y: Tensor
    weights: np.ndarray | None


class Parts(NamedTuple):
    train: Part
    val: Part
    test: Part
    categorical: list[int]
    """Which of the columns are categories."""
    fitted: Preprocessing


def read_parts(table: TableDataModule) -> Parts:
    """Hold all the rows in memory. Nothing that is fitted for our own models touches the trees' cells."""
    fitted, levels = table.preprocessing, dict[str, dict[str, int]]()
    cells: dict[str, np.ndarray] = {}
    categorical: list[int] = []

    def part(rows: Callable[[], TableRows], option: str) -> Part:
        held, option = rows(), option if getattr(table, option) is not None else "path"
        if option not in cells:
            raw, names = table.raw_columns(option)
            if is_sparse_table(raw):
                raise DataError(f"a comparison holds every cell, so it takes no sparse rows; give {raw.origin} dense")
            blocks = [_cells(raw, name, feature, levels) for name, feature in zip(names, fitted.features, strict=True)]
            starts = np.cumsum([0, *(block.shape[1] for block in blocks)]).tolist()
            categorical[:] = [at for at, each in zip(starts, fitted.features, strict=False) if each.column in levels]
            cells[option] = np.concatenate(blocks, 1, dtype=np.float64)
        assert held.y is not None
        weights = None if held.weights is None else held.weights[held.rows].numpy()
        return Part(rows, cells[option][held.rows.numpy()], held.y[held.rows], weights)

    train = part(table.encoded_train_rows, "path")
    val, test = part(table.encoded_val_rows, "val_path"), part(table.encoded_test_rows, "test_path")
    return Parts(train, val, test, categorical, fitted)


def _cells(table: Table, name: str, feature: Feature, levels: dict[str, dict[str, int]]) -> np.ndarray:
    """Return a column as (n, k). `levels` numbers each column's categories alike in every table."""
    if isinstance(feature, OneHot | Ordinal):
        (found, codes), known = feature.categories_in(table, name), levels.setdefault(feature.column, {})
        return np.array([known.setdefault(value, len(known)) for value in found])[codes, None]
    values = read_values(table, name, feature.kind, feature.style, feature.size)
    return _date_parts(values[:, 0]) if feature.kind == "date" else values


def _date_parts(seconds: np.ndarray) -> np.ndarray:
    """Return (n, 4): the seconds, the hour, the weekday from Monday, and the month."""
    days = seconds // DAY
    months = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    return np.stack(
        [seconds, seconds % DAY // 3600, (days + 3) % 7, np.where(np.isnan(days), np.nan, months % 12 + 1)], 1
    )
