"""Gathers from shards the statistics that encoders are fitted on, and encodes each batch as it is read."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.data.encoding.categorical import Placed
from lightning_kan.data.encoding.drift import DriftCheck, spread
from lightning_kan.data.encoding.encoders import Feature, Numeric, OneHot, Ordinal, Timestamp, type_of_x
from lightning_kan.data.encoding.fitting import sample_of, standardised
from lightning_kan.data.encoding.scaling import CLIP
from lightning_kan.data.errors import DataError, Refusals, quoted
from lightning_kan.data.io.cells import MISSING, Cells, missing_words
from lightning_kan.data.io.manifest import Column
from lightning_kan.data.io.mapped import Records
from lightning_kan.data.io.parsing import NO_VALUE
from lightning_kan.data.io.shards import StoredTable
from lightning_kan.data.io.table import CsvOptions, Table
from lightning_kan.data.io.values import Reading, read_values
from lightning_kan.data.shards.order import StratifiedOrder

log = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float32).max)
_ROWS_AT_A_TIME = 1 << 16
_MOST_WIDE_VALUES = 1 << 22
_MOST_ROWS_MEASURED = 1 << 20


def _layout_of(records: Records) -> tuple[int, bool]:
    return records.dtype["values"].shape[0], records.dtype["values"].base.itemsize == 2


def _cells_as_table(name: str, cells: pa.Array, table: Table) -> Table:
    """The distinct cells of a text column of `table`, to be read as a column of their own."""
    return Table(table.origin, [name], len(cells), lambda _: cells, options=table.options)


def with_missing_words(table: Table, csv: CsvOptions | None) -> Table:
    """Gives `csv.missing` to a table that was opened without it: shards, or labels from Python.

    Raises DataError for shards whose numbers would have had to be converted with it.
    """
    if csv is None or csv.missing is None or csv.missing == table.options.missing:
        return table
    if isinstance(table, StoredTable):
        new = missing_words(csv.missing, False) - missing_words(table.options.missing, False) - {*NO_VALUE}
        if numbers := sorted(word for word in new if re.fullmatch(r"[-+.,e\d]*\d", word)):
            raise DataError(
                f"csv.missing lists {quoted(numbers)}, which {table.origin} holds as numbers; "
                "convert the table again with that option"
            )
    return replace(table, options=replace(table.options, missing=csv.missing))


def _words_of(column: Column, table: Table) -> frozenset[str]:
    return missing_words(table.options.missing, column.typed)


def _is_all_gaps(feature: Feature, column: Column) -> bool:
    """Whether a column has nothing for this encoder, whatever kind it was stored as."""
    if column.empty and isinstance(feature, OneHot | Ordinal):
        return not any(feature.spell(word, MISSING) for word in column.placeholders)
    return column.empty


def _encode_gaps(feature: Feature, table: Table, rows: int) -> tuple[np.ndarray, np.ndarray | Placed | None]:
    """Encodes so many missing cells as (rows, len(feature.names)), and returns that with what `encode` does."""
    x = np.zeros((rows, len(feature.names)), np.float32)
    return x, feature.encode(_cells_as_table(feature.column, pa.nulls(rows), table), feature.column, x)


def _not_stored_as(name: str, column: Column, wanted: str) -> DataError:
    if column.kind in ("id", "omitted"):
        return DataError(f"column {name!r} was not converted as a feature; convert the table again with it")
    fix = "convert it again with that column in text_columns" if wanted == "categories" else "convert a matching table"
    held = f"vectors of {len(column.offset)}" if column.kind == "vector" else f"{column.kind}s"
    return DataError(f"column {name!r} was converted as {held}, but is needed as {wanted}; {fix}")


def _checked_numeric(feature: Feature, name: str, column: Column) -> Numeric | Timestamp:
    """Returns the encoder, or raises DataError if the column of numbers is stored in another kind or size."""
    if isinstance(feature, OneHot | Ordinal):
        raise _not_stored_as(name, column, "categories")
    size = feature.size
    if (column.kind, len(column.offset)) != (feature.kind, size):
        raise _not_stored_as(name, column, f"vectors of {size}" if feature.kind == "vector" else f"{feature.kind}s")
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
    """A lazy view of the encoded table, float32 (n, width), which holds none of it and is light to pickle.

    `decoding.py` does the same arithmetic in torch, from these attributes.
    """

    def __init__(self, table: StoredTable, features: Sequence[Feature], names: Sequence[str], width: int) -> None:
        self.records = table.store.records
        self.records.verify()
        self._layout = _layout_of(self.records)
        shifts, factors = np.zeros((2, self._layout[0]))
        self.one_hots: list[tuple[int, np.ndarray]] = []
        """A place in `codes`, and the column that each code sets, or -1."""
        self.lookups: list[tuple[int, slice, np.ndarray]] = []
        """For other features of text: a place in `codes`, the columns, and their values by code."""
        self.uncompiled: list[tuple[Numeric | Timestamp, Column, slice]] = []
        """The numbers that the kernel does not scale, and their columns."""
        self.constants: list[tuple[slice, np.ndarray]] = []
        """The columns of the features that are missing in every row, and their values."""
        runs: list[list[int]] = []
        gaps: list[tuple[int, int]] = []
        self.width, self._type, end = width, type_of_x(features), 0
        refusals = Refusals()
        for feature, name in zip(features, names, strict=True):
            column, at, end = table.stored(name), end, end + len(feature.names)
            if _is_all_gaps(feature, column):
                self.constants.append((slice(at, end), _encode_gaps(feature, table, 1)[0]))
                continue
            try:
                if column.kind == "text":
                    self._add_text(feature, column, at, table)
                    continue
                feature = _checked_numeric(feature, name, column)
            except DataError as error:
                refusals.add(column.name if column.kind == "text" else name, error)
                continue
            if column.wide or type(feature) is not Numeric or feature.tailed:
                self.uncompiled.append((feature, column, slice(at, end)))
                continue
            size = feature.size
            with np.errstate(over="ignore"):
                shifts[column.span] = np.subtract(feature.mean, column.offset) / column.scale
                factors[column.span] = column.scale / np.where(feature.scale, feature.scale, math.inf)
            _add_run(runs, column.start, at, size)
            gaps += [(column.start + value, at + size + place) for place, value in enumerate(feature.gaps)]
        refusals.check()
        self._needs_zeros = bool(self.one_hots or self.uncompiled or end < width)
        self._first_part = "values" if any(not column.wide for _, column, _ in self.uncompiled) else "codes"
        shifts, factors = np.clip([shifts, factors], -_LARGEST, _LARGEST)
        self.scaling = np.array([shifts, shifts - shifts.astype(np.float32), factors], np.float32)
        self.runs, self.gaps = np.array(runs, np.int64).reshape(-1, 3), np.array(gaps, np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return self.records.rows

    def index_select(self, dimension: int, rows: Tensor) -> Tensor:
        """Encodes these rows. The signature is that of `Tensor.index_select`."""
        assert dimension == 0
        with self.records.fetching(rows.numpy()):
            return self.at(self.records.addresses(rows.numpy()))

    def copy_records(self, rows: np.ndarray, words: np.ndarray) -> None:
        """Fills int32 `words` (n, a record's) with these rows as they are stored."""
        from lightning_kan.data.shards import kernels

        with self.records.fetching(rows):
            kernels.copy_words(self.records.addresses(rows), words)

    def at(self, addresses: np.ndarray) -> Tensor:
        """Encodes the rows at these addresses, which come from `records.addresses`."""
        from lightning_kan.data.shards import kernels

        width, half = self._layout
        x = (np.zeros if self._needs_zeros else np.empty)((len(addresses), self.width), self._type)
        kernels.encode_values(addresses, width, half, self.runs, self.scaling, self.gaps, CLIP, x)
        if self.one_hots or self.lookups or self.uncompiled:
            records = kernels.gather(addresses, self.records.dtype, self._first_part)
            codes = records["codes"] + 1
            for feature, column, span in self.uncompiled:
                feature.encode_values(column.numbers(records), x[:, span])
            for place, columns in self.one_hots:
                chosen = columns[codes[:, place]]
                known = np.flatnonzero(chosen >= 0)
                x[known, chosen[known]] = 1
            for place, span, values in self.lookups:
                x[:, span] = values[codes[:, place]]
        for span, values in self.constants:
            x[:, span] = values
        return torch.from_numpy(x)

    def _add_text(self, feature: Feature, column: Column, at: int, table: Table) -> None:
        if isinstance(feature, OneHot):
            slots = feature.slots(feature.places([None, *column.categories], _words_of(column, table)))
            self.one_hots.append((column.start, np.where(slots < 0, -1, slots + at)))
            return
        if isinstance(feature, Ordinal):
            codes = feature.codes(feature.places([None, *column.categories], _words_of(column, table)))
            self.lookups.append((column.start, slice(at, at + 1), codes[:, None]))
            return
        cells = pa.array([None, *column.categories], pa.large_string())
        values = np.zeros((len(cells), len(feature.names)), self._type)
        try:
            feature.encode(_cells_as_table(column.name, cells, table), column.name, values)
        except DataError as error:
            raise DataError(f"column {column.name!r} of {table.origin} holds text, not {feature.kind}s") from error
        self.lookups.append((column.start, slice(at, at + len(feature.names)), values))


def sample_for(drift: DriftCheck, table: StoredTable, features: Sequence[Feature], names: Sequence[str]) -> None:
    """Shows `drift` a sample of the rows of shards, which `EncodedShards` has accepted for these features."""
    from lightning_kan.data.shards import kernels

    records = table.store.records
    sample = kernels.gather(records.addresses(np.sort(spread(records.rows))), records.dtype, "values")
    for feature, name in zip(features, names, strict=True):
        if isinstance(feature, Numeric) and not feature.is_read:
            continue
        if _is_all_gaps(feature, column := table.stored(name)):
            drift.add(feature, _encode_gaps(feature, table, len(sample))[1])
            continue
        if column.kind != "text":
            drift.add(feature, column.numbers(sample))
            continue
        codes, indices = np.unique(sample["codes"][:, column.start], return_inverse=True)
        distinct: list[object] = [None if code < 0 else column.categories[code] for code in codes.tolist()]
        if isinstance(feature, OneHot | Ordinal):
            cells = Cells(distinct, indices, _words_of(column, table))
            drift.add(feature, Placed(cells, feature.places(distinct, cells.missing)))
        else:
            text = _cells_as_table(name, pa.array(distinct, pa.large_string()), table)
            drift.add(feature, read_values(text, name, feature.kind, feature.style, feature.size)[indices])


class StoredColumns:
    """`TrainingColumns` for the training `rows` of shards.

    Columns in a record's `wide` part are standardised on an even sample of four million of their values. Beyond a
    million rows all are standardised on a sample, and the manifest tells of gaps and rare values that it misses.
    """

    def __init__(self, table: StoredTable, rows: np.ndarray) -> None:
        from lightning_kan.data.shards import kernels

        self._table, self._all_rows, records = table, rows, table.store.records
        records.verify()
        (width, half), wide = _layout_of(records), table.store.manifest.wide_values
        self._sample = kernels.gather(records.addresses(sample_of(rows)), records.dtype, "values")
        is_summarised = all(column.radius for column in table.store.manifest.columns if column.offset)
        if is_summarised and len(rows) > _MOST_ROWS_MEASURED:
            rows = rows[np.sort(StratifiedOrder(len(rows), _MOST_ROWS_MEASURED // 4, 64, (0,)).places(0).numpy())]
        self._rows = rows
        self._moments = np.zeros((4, width))
        self._moments[0] = np.nan
        self._wide_gaps, kept = np.zeros(wide, np.int64), []
        step = min(_ROWS_AT_A_TIME, 1 + _MOST_WIDE_VALUES // max(wide, 1))
        stride = 1 + len(rows) * wide // _MOST_WIDE_VALUES
        for start in range(0, len(rows), step):
            addresses = records.addresses(rows[start : start + step])
            kernels.add_moments(addresses, width, half, self._moments)
            if wide:
                values = kernels.gather(addresses, records.dtype, "wide")["wide"]
                self._wide_gaps += np.isnan(values).sum(0)
                kept.append(values[::stride].copy())
        self._wide = np.concatenate(kept) if kept else np.empty((0, 0))

    @cached_property
    def _counts(self) -> list[np.ndarray]:
        """For each text column, the training rows of each code from -1 on.

        Where the manifest has those of all rows, only the rows that are held out are read, if they are fewer.
        """
        from lightning_kan.data.shards import kernels

        store, rows = self._table.store, self._all_rows
        texts = [column for column in store.manifest.columns if column.kind == "text"]
        starts = np.cumsum([0, *(len(column.categories) + 1 for column in texts)])
        counts, stored = np.zeros(starts[-1], np.int64), store.manifest.counts
        if by_the_rest := bool(stored) and 2 * len(rows) > store.manifest.rows:
            (is_held_out := np.ones(store.manifest.rows, bool))[rows] = False
            rows = np.flatnonzero(is_held_out)
        for part in steps(len(rows), _ROWS_AT_A_TIME):
            kernels.add_counts(store.records.addresses(rows[part]), *_layout_of(store.records), starts, counts)
        found = np.split(counts, starts[1:-1])
        if by_the_rest:  # Categories that no row has, as a typed file may list, come last.
            return [
                np.pad(every, (0, len(rest) - len(every))) - rest for every, rest in zip(stored, found, strict=True)
            ]
        return found

    def _completed(self, feature: Numeric, column: Column) -> Numeric:
        """Adds what a sample has missed. A value that never varied in it is scaled by how far any row strays."""
        if self._rows is self._all_rows:
            return feature
        scales = [scale or radius for scale, radius in zip(feature.scale, column.radius, strict=True)]
        return replace(feature, scale=scales, gaps=column.gaps)

    def is_text(self, name: str) -> bool:
        return self._table.stored(name).kind == "text"

    def numbers(self, name: str) -> tuple[Numeric, np.ndarray] | None:
        column = self._table.stored(name)
        if column.kind == "text":
            return self._text_as_numbers(name, column)
        assert column.kind != "id"
        assert column.kind != "omitted"
        if column.wide:
            reading = Reading(self._wide[:, column.span], column.kind, column.single, column.style)
            lacking = self._wide_gaps[column.span]
            gaps = np.flatnonzero((lacking > 0) & (lacking < len(self._rows))).tolist()
            feature = replace(standardised(name, reading, slice(None)), gaps=gaps)
            return self._completed(feature, column), column.numbers(self._sample)
        first, count, total, squares = self._moments[:, column.span]
        step = total / np.maximum(count, 1)
        mean = np.where(count, column.offset + np.multiply(column.scale, first + step), 0)
        scale = np.multiply(column.scale, np.sqrt(np.maximum(squares / np.maximum(count, 1) - step**2, 0)))
        gaps = np.flatnonzero((count > 0) & (count < len(self._rows))).tolist()
        feature = Numeric(name, column.kind, mean.tolist(), scale.tolist(), gaps, column.single, column.style)
        return self._completed(feature, column), column.numbers(self._sample)

    def tally(self, name: str) -> tuple[Sequence[object], np.ndarray, frozenset[str]]:
        column = self._table.stored(name)
        if column.kind != "text":
            raise _not_stored_as(name, column, "categories")
        return [None, *column.categories], self._counts[column.start], _words_of(column, self._table)

    def _text_as_numbers(self, name: str, column: Column) -> tuple[Numeric, np.ndarray] | None:
        if column.reads_as is None:
            return None
        cells, counts, _ = self.tally(name)
        distinct = _cells_as_table(name, pa.array(cells, pa.large_string()), self._table)
        values = read_values(distinct, name, column.reads_as, column.style, 1)[:, 0]
        known = np.where(np.isnan(values), 0, counts)
        present, shares = np.nan_to_num(values), known / max(known.sum(), 1)
        mean = float(shares @ present)
        scale = float(np.sqrt(shares @ (present - mean) ** 2)) if len(np.unique(present[known > 0])) > 1 else 0.0
        gaps = [0] if 0 < known.sum() < counts.sum() else []
        feature = Numeric(name, column.reads_as, [mean], [scale], gaps, False, column.style)
        return feature, values[self._sample["codes"][:, column.start] + 1, None]
