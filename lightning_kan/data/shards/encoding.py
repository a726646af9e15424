"""Fits a preprocessing on shards in one pass, and applies it to each batch as that is read."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan.data.cells import category
from lightning_kan.data.errors import DataError
from lightning_kan.data.features import CLIP, Feature, Numeric, OneHot, fit_one_hot
from lightning_kan.data.shards.format import Column
from lightning_kan.data.shards.records import Records
from lightning_kan.data.shards.store import StoredTable
from lightning_kan.data.table import Table

_ROWS_AT_A_TIME = 1 << 16
_LARGEST = float(np.finfo(np.float32).max)


def _layout(records: Records) -> tuple[int, bool]:
    return records.dtype["values"].shape[0], records.dtype["values"].base.itemsize == 2


def _spellings(column: Column) -> list[str]:
    """The category of each code, from -1 on."""
    return ["", *map(category, column.categories)]


def _not_stored_as(name: str, column: Column, wanted: str) -> DataError:
    if column.kind in ("id", "omitted"):
        return DataError(f"column {name!r} was not converted as a feature; convert the table again with it")
    fix = "convert it again with that column in text_columns" if wanted == "categories" else "convert a matching table"
    held = f"vectors of {len(column.offset)}" if column.kind == "vector" else f"{column.kind}s"
    return DataError(f"column {name!r} was converted as {held}, but is needed as {wanted}; {fix}")


def _checked_numeric(feature: Feature, name: str, column: Column) -> Numeric:
    """Raises DataError unless the feature is of the kind and size in which this column of numbers is stored."""
    if isinstance(feature, OneHot):
        raise _not_stored_as(name, column, "categories")
    size = len(feature.mean)
    if (column.kind, len(column.offset)) != (feature.kind, size):
        raise _not_stored_as(name, column, f"vectors of {size}" if feature.kind == "vector" else f"{feature.kind}s")
    return feature


def _add_run(runs: list[list[int]], value: int, column: int, length: int) -> None:
    """Adds a run for `kernels.encode_values`, or lengthens the last one if this follows on from it."""
    if runs:
        last_value, last_column, last_length = runs[-1]
        if (value, column) == (last_value + last_length, last_column + last_length):
            runs[-1][2] += length
            return
    runs.append([value, column, length])


def feature_fitter(table: StoredTable, rows: np.ndarray, max_categories: int) -> Callable[[str, bool], Feature]:
    """Reads `rows`, and returns what fits a column, given its name and whether to take it as text."""
    from lightning_kan.data.shards import kernels

    records = table.store.records
    records.verify()
    width, half = _layout(records)
    texts = [column for column in table.store.manifest.columns if column.kind == "text"]
    starts = np.cumsum([0, *(len(column.categories) + 1 for column in texts)])
    moments, counts = np.zeros((4, width)), np.zeros(starts[-1], np.int64)
    moments[0] = np.nan
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        addresses = records.addresses(rows[start : start + _ROWS_AT_A_TIME])
        kernels.add_moments(addresses, width, half, moments)
        if texts:
            kernels.add_counts(addresses, width, half, starts, counts)

    def fit(name: str, as_text: bool) -> Feature:
        column = table.stored(name)
        if column.kind == "text":
            spellings, tally = _spellings(column), counts[starts[column.start] : starts[column.start + 1]]
            places = {spelling: place for place, spelling in enumerate(sorted(set(spellings)))}
            merged = np.bincount([places[spelling] for spelling in spellings], tally).astype(np.int64)
            return fit_one_hot(name, list(places), merged, max_categories)
        if column.kind == "id" or column.kind == "omitted" or as_text:
            raise _not_stored_as(name, column, "categories")
        first, count, total, squares = moments[:, column.span]
        step = total / np.maximum(count, 1)
        mean = np.where(count, column.offset + np.multiply(column.scale, first + step), 0)
        scale = np.multiply(column.scale, np.sqrt(np.maximum(squares / np.maximum(count, 1) - step**2, 0)))
        gaps = np.flatnonzero((count > 0) & (count < len(rows))).tolist()
        return Numeric(name, column.kind, mean.tolist(), scale.tolist(), gaps, column.single, column.style)

    return fit


class EncodedShards:
    """Stands in for the encoded table, float32 (n, width), and holds none of it. It is light to pickle."""

    def __init__(self, table: StoredTable, features: Sequence[Feature], names: Sequence[str]) -> None:
        self.records = table.store.records
        self.records.verify()
        self._layout = _layout(self.records)
        shifts, factors = np.zeros((2, self._layout[0]))
        self._one_hots: list[tuple[int, np.ndarray]] = []
        """A place in `codes`, and the column that each code sets, or -1."""
        self._lookups: list[tuple[int, slice, np.ndarray]] = []
        """For numbers that were stored as categories: a place in `codes`, the columns, and their values by code."""
        runs: list[list[int]] = []
        gaps: list[tuple[int, int]] = []
        self.width = 0
        for feature, name in zip(features, names, strict=True):
            column, at = table.stored(name), self.width
            self.width += len(feature.names)
            if column.kind == "text":
                self._add_text(feature, column, at, table)
                continue
            feature = _checked_numeric(feature, name, column)
            size = len(feature.mean)
            with np.errstate(over="ignore"):
                shifts[column.span] = np.subtract(feature.mean, column.offset) / column.scale
                factors[column.span] = column.scale / np.where(feature.scale, feature.scale, math.inf)
            _add_run(runs, column.start, at, size)
            gaps += [(column.start + value, at + size + place) for place, value in enumerate(feature.gaps)]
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
        x = (np.zeros if self._one_hots else np.empty)((len(addresses), self.width), np.float32)
        kernels.encode_values(addresses, width, half, self._runs, self._scaling, self._gaps, CLIP, x)
        if self._one_hots or self._lookups:
            codes = np.empty((len(addresses), self.records.dtype["codes"].shape[0]), np.int32)
            kernels.read_codes(addresses, width, half, codes)
            codes += 1
            for place, columns in self._one_hots:
                chosen = columns[codes[:, place]]
                known = np.flatnonzero(chosen >= 0)
                x[known, chosen[known]] = 1
            for place, span, values in self._lookups:
                x[:, span] = values[codes[:, place]]
        return torch.from_numpy(x)

    def _add_text(self, feature: Feature, column: Column, at: int, table: Table) -> None:
        if isinstance(feature, OneHot):
            slots = feature.slots(_spellings(column))
            self._one_hots.append((column.start, np.where(slots < 0, -1, slots + at)))
            return
        cells = pa.array([None, *column.categories], pa.large_string())
        values = np.zeros((len(cells), len(feature.names)), np.float32)
        try:
            distinct = Table(table.origin, [column.name], len(cells), lambda _: cells, options=table.options)
            feature.encode(distinct, column.name, values)
        except DataError as error:
            raise DataError(f"column {column.name!r} of {table.origin} holds text, not {feature.kind}s") from error
        self._lookups.append((column.start, slice(at, at + len(feature.names)), values))
