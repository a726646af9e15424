"""Applies a preprocessing to each batch of shards as that is read."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan.data.encoding.encoders import CLIP, Feature, Numeric, OneHot, Ordinal, Timestamp
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.cells import category
from lightning_kan.data.io.table import Table
from lightning_kan.data.shards.format import Column
from lightning_kan.data.shards.records import Records
from lightning_kan.data.shards.store import StoredTable

log = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float32).max)


def layout_of(records: Records) -> tuple[int, bool]:
    return records.dtype["values"].shape[0], records.dtype["values"].base.itemsize == 2


def cells_as_table(name: str, cells: pa.Array, table: Table) -> Table:
    """The distinct cells of a text column of `table`, to be read as a column of their own."""
    return Table(table.origin, [name], len(cells), lambda _: cells, options=table.options)


def not_stored_as(name: str, column: Column, wanted: str) -> DataError:
    if column.kind in ("id", "omitted"):
        return DataError(f"column {name!r} was not converted as a feature; convert the table again with it")
    fix = "convert it again with that column in text_columns" if wanted == "categories" else "convert a matching table"
    held = f"vectors of {len(column.offset)}" if column.kind == "vector" else f"{column.kind}s"
    return DataError(f"column {name!r} was converted as {held}, but is needed as {wanted}; {fix}")


def _checked_numeric(feature: Feature, name: str, column: Column) -> Numeric | Timestamp:
    """Raises DataError unless the feature is of the kind and size in which this column of numbers is stored."""
    if isinstance(feature, OneHot | Ordinal):
        raise not_stored_as(name, column, "categories")
    size = feature.size
    if (column.kind, len(column.offset)) != (feature.kind, size):
        raise not_stored_as(name, column, f"vectors of {size}" if feature.kind == "vector" else f"{feature.kind}s")
    if isinstance(feature, Timestamp) and not column.wide and column.is_scaled:
        log.warning(
            "these shards have rounded the dates of column %r; convert them into new ones to restore those", name
        )
    return feature


def _add_run(runs: list[list[int]], value: int, column: int, length: int) -> None:
    """Adds a run for `kernels.encode_values`, or lengthens the last one if this follows on from it."""
    if runs:
        last_value, last_column, last_length = runs[-1]
        if (value, column) == (last_value + last_length, last_column + last_length):
            runs[-1][2] += length
            return
    runs.append([value, column, length])


class EncodedShards:
    """Stands in for the encoded table, float32 (n, width), and holds none of it. It is light to pickle."""

    def __init__(self, table: StoredTable, features: Sequence[Feature], names: Sequence[str], width: int) -> None:
        self.records = table.store.records
        self.records.verify()
        self._layout = layout_of(self.records)
        shifts, factors = np.zeros((2, self._layout[0]))
        self._one_hots: list[tuple[int, np.ndarray]] = []
        """A place in `codes`, and the column that each code sets, or -1."""
        self._lookups: list[tuple[int, slice, np.ndarray]] = []
        """For other features of text: a place in `codes`, the columns, and their values by code."""
        self._uncompiled: list[tuple[Numeric | Timestamp, Column, slice]] = []
        """The numbers that the kernel does not scale, and their columns."""
        runs: list[list[int]] = []
        gaps: list[tuple[int, int]] = []
        self.width, end = width, 0
        for feature, name in zip(features, names, strict=True):
            column, at, end = table.stored(name), end, end + len(feature.names)
            if column.kind == "text":
                self._add_text(feature, column, at, table)
                continue
            feature = _checked_numeric(feature, name, column)
            if column.wide or isinstance(feature, Timestamp) or feature.tailed:
                self._uncompiled.append((feature, column, slice(at, end)))
                continue
            size = feature.size
            with np.errstate(over="ignore"):
                shifts[column.span] = np.subtract(feature.mean, column.offset) / column.scale
                factors[column.span] = column.scale / np.where(feature.scale, feature.scale, math.inf)
            _add_run(runs, column.start, at, size)
            gaps += [(column.start + value, at + size + place) for place, value in enumerate(feature.gaps)]
        self._needs_zeros = bool(self._one_hots or self._uncompiled or end < width)
        self._first_part = "values" if any(not column.wide for _, column, _ in self._uncompiled) else "codes"
        shifts, factors = np.clip([shifts, factors], -_LARGEST, _LARGEST)
        self._scaling = np.array([shifts, shifts - shifts.astype(np.float32), factors], np.float32)
        self._runs, self._gaps = np.array(runs, np.int64).reshape(-1, 3), np.array(gaps, np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return self.records.rows

    def index_select(self, dimension: int, rows: Tensor) -> Tensor:
        """As `Tensor.index_select`, along the rows."""
        assert dimension == 0
        return self.at(self.records.addresses(rows.numpy()))

    def at(self, addresses: np.ndarray) -> Tensor:
        """The rows whose records lie at these of `records.addresses`."""
        from lightning_kan.data.shards import kernels

        width, half = self._layout
        x = (np.zeros if self._needs_zeros else np.empty)((len(addresses), self.width), np.float32)
        kernels.encode_values(addresses, width, half, self._runs, self._scaling, self._gaps, CLIP, x)
        if self._one_hots or self._lookups or self._uncompiled:
            records = self.records.gather(addresses, self._first_part)
            codes = records["codes"] + 1
            for feature, column, span in self._uncompiled:
                feature.encode_values(column.numbers(records), x[:, span])
            for place, columns in self._one_hots:
                chosen = columns[codes[:, place]]
                known = np.flatnonzero(chosen >= 0)
                x[known, chosen[known]] = 1
            for place, span, values in self._lookups:
                x[:, span] = values[codes[:, place]]
        return torch.from_numpy(x)

    def _add_text(self, feature: Feature, column: Column, at: int, table: Table) -> None:
        if isinstance(feature, OneHot):
            slots = feature.slots(["", *map(category, column.categories)])
            self._one_hots.append((column.start, np.where(slots < 0, -1, slots + at)))
            return
        if isinstance(feature, Ordinal):
            self._lookups.append((column.start, slice(at, at + 1), feature.codes([None, *column.categories])[:, None]))
            return
        cells = pa.array([None, *column.categories], pa.large_string())
        values = np.zeros((len(cells), len(feature.names)), np.float32)
        try:
            feature.encode(cells_as_table(column.name, cells, table), column.name, values)
        except DataError as error:
            raise DataError(f"column {column.name!r} of {table.origin} holds text, not {feature.kind}s") from error
        self._lookups.append((column.start, slice(at, at + len(feature.names)), values))
