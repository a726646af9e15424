"""Decides how each column of a conversion is stored."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data import errors
from lightning_kan.data.encoding.outliers import find_bulk
from lightning_kan.data.errors import DataError, check_categories, quoted
from lightning_kan.data.io.cells import as_text, dictionary_encoded, placeholders
from lightning_kan.data.io.manifest import Column
from lightning_kan.data.io.parsing import parse_dates, parse_numbers
from lightning_kan.data.io.table import Table
from lightning_kan.data.io.values import interpret, read_values, stays_text, words_are_strays
from lightning_kan.data.shards.writing import Kinds

# Stored values reach at most this power of two, which leaves float16 28 more below it.
_TOP_EXPONENT = 15
# How many times their spread the values may reach before the bulk of them would be rounded in the subnormal range.
_MOST_REACH = {"float16": 2.0**23, "float32": 2.0**80}
SAMPLE_ROWS = 1024


class Extent(NamedTuple):
    """The lowest and the highest of each of a column's k values in all rows, and whether it has a gap."""

    low: np.ndarray
    high: np.ndarray
    gaps: np.ndarray

    @property
    def is_extreme(self) -> bool:
        """Batches are scaled in float32, whose range must hold each difference and each reciprocal of a deviation."""
        reach = np.where(self.low <= self.high, np.fmax(abs(self.low), abs(self.high)), 0)
        return bool(((reach > 1e25) | ((reach > 0) & (reach < 1e-25))).any())

    def suits(self, column: Column, dtype: str, sample: np.ndarray | None = None) -> bool:
        """Whether a layout that was chosen beforehand keeps the values. If it rounds, give a `sample` of `values`."""
        with np.errstate(over="ignore", invalid="ignore"):
            ends = np.divide(np.array([self.low, self.high]) - column.offset, column.scale)[:, self.low <= self.high]
        if not (abs(ends) <= min(float(np.finfo(dtype).max), 1e25)).all():
            return False
        if sample is None:
            return not self.is_extreme
        centre, spread = np.array([find_bulk(values) for values in sample[:, column.span].T]).T
        is_near = abs(centre - column.offset) / 8 <= spread
        is_sharp = np.multiply(column.scale, 2.0**_TOP_EXPONENT / _MOST_REACH[dtype]) <= spread
        return bool(np.where(spread > 0, is_near & is_sharp, ~(self.low < self.high) | (centre == column.offset)).all())

    def describe(self, column: Column) -> None:
        column.radius = np.where(self.low < self.high, self.high / 2 - self.low / 2, 0).tolist()
        column.gaps = np.flatnonzero(self.gaps & (self.low <= self.high)).tolist()


def surveys_for(first: Table, kinds: Kinds, dtype: str, max_categories: int) -> list["ColumnSurvey"]:
    given = zip(first.names, kinds(first), strict=True)
    return [ColumnSurvey(name, dtype, max_categories, known) for name, known in given]


class ColumnSurvey:
    """Gathers the statistics that decide how one column is stored: `add` every chunk, then take `column`.

    Unless its kind is `known`, the first chunk in which the column has values decides that. Text that is
    typed as such is stored as text, unless it has too many values for that and reads as numbers or dates.
    """

    def __init__(self, name: str, dtype: str, max_categories: int, known: Column | None) -> None:
        self.codes: dict[str, int] = {}
        self._column = Column(name, "number", offset=[0.0])
        if known is not None:
            as_if_new = replace(known, start=0, scale=[], categories=[], wide=False)
            as_if_new.placeholders = {} if known.verbatim else dict(known.placeholders)
            self._column = replace(as_if_new, name=name, verbatim=known.kind == "id")
        self._decided, self._was_empty = known is not None, self._column.empty
        self._dtype = dtype
        self._max_categories = max_categories
        self._counts: np.ndarray | None = None
        """How often each of `codes` occurs, in a column that only looked like text."""
        self.is_exact = self.is_whole = True
        self._typings: set[tuple[bool, bool]] = set()
        """For the chunks that have cells, whether those are typed, and whether they are text."""
        self._low = self._high = np.full(1, np.nan)
        self._gaps = np.zeros(1, bool)
        self._sample: np.ndarray | None = None
        self._stride, self._rows = 1, 0
        self._as_read: ColumnSurvey | None = None
        """For text that reads as numbers or dates, the survey of those."""

    @property
    def final(self) -> "ColumnSurvey":
        """The survey by which the column is stored."""
        return self._as_read if self._as_read is not None and len(self.codes) > errors.MAX_CATEGORIES else self

    @property
    def has_only_typed_numbers(self) -> bool:
        """Whether more chunks of the same type could change nothing but the column's scaling."""
        return self._column.kind in ("number", "vector") and self._decided and self._typings == {(True, False)}

    def add(self, chunk: Table) -> None:
        column, values = self._column, None
        if column.kind in ("id", "omitted"):
            return
        chunk = _held(chunk, column.name)
        cells, typed = chunk.column_and_typing(column.name)
        if cells.null_count < len(cells):
            self._typings.add((typed, _is_text(cells.type)))
        if not self._decided and stays_text(chunk, column.name):
            if cells.null_count == len(cells):
                return
            self._keep_as_text(chunk)
        if self._as_read is not None:
            try:
                self._as_read.add(chunk)
            except DataError:
                self._as_read = None
        if self.final is not self:
            return
        if not self._decided:
            if (reading := interpret(chunk, column.name, self._max_categories)) is None:
                column.kind, column.offset = "text", []
                if pa.types.is_large_string(cells.type):
                    self._counts = np.zeros(0, np.int64)
            elif np.isnan(reading.values).all():
                self._add_placeholders(cells, reading.values)
                self._gaps = self._gaps | True
                return
            else:
                values, column.kind, column.single, column.style = reading
                column.offset = [0.0] * values.shape[1]
            self._decided = True
        if column.kind == "text":
            self._add_text(self.encode_text(chunk))
        elif column.offset:
            self._add_values(values := self.read(chunk) if values is None else values)
            self._add_placeholders(cells, values)
            if column.kind == "date" and column.style is None:
                if pa.types.is_large_string(cells.type):
                    column.style = parse_dates(cells, column.name, chunk.options.date_format).style
            elif column.kind == "number" and not column.verbatim and not chunk.typed:
                column.verbatim = bool(pc.any(pc.match_substring_regex(cells, r"^\s*0\d")).as_py())

    def _add_placeholders(self, cells: pa.Array, values: np.ndarray) -> None:
        if values.shape[1] == 1 and _is_text(cells.type) and (gaps := np.isnan(values[:, 0])).sum() > cells.null_count:
            self._column.placeholders = dict(Counter(self._column.placeholders) + placeholders(cells, gaps))

    def _keep_as_text(self, chunk: Table) -> None:
        column, self._decided = self._column, True
        column.kind, column.offset = "text", []
        with suppress(DataError):
            if (reading := interpret(chunk, column.name, self._max_categories)) is not None:
                column.reads_as, column.style = reading.kind, reading.style
                known = Column(column.name, reading.kind, offset=[0.0], style=reading.style)
                self._as_read = ColumnSurvey(column.name, self._dtype, self._max_categories, known)

    def read(self, chunk: Table) -> np.ndarray:
        column = self._column
        return read_values(chunk, column.name, column.kind, column.style, len(column.offset), fitting=True)

    def encode_text(self, chunk: Table) -> np.ndarray:
        """Each cell's place in `codes`, to which it is added if it is new, or -1 for an empty one."""
        cells = dictionary_encoded(chunk.column(self._column.name), self._column.name)
        distinct = as_text(cells.dictionary).to_pylist()
        places = [-1 if cell is None else self.codes.setdefault(cell, len(self.codes)) for cell in distinct]
        return np.array([*places, -1], np.int32)[cells.indices.cast(pa.int32()).fill_null(-1).to_numpy()]

    def column(self) -> Column:
        """How to store the column. Raises DataError if it began as text but turned out to hold numbers."""
        column = self._column
        # Chunks that store a column as different types meet as untyped text, as they do in memory.
        column.typed = len(self._typings) == 1 and all(typed for typed, _ in self._typings)
        column.empty = self._was_empty or not self._decided
        if self._counts is not None:
            self._refuse_numbers(self._counts)
        if not column.offset:
            return column
        offset, scale = np.zeros(len(column.offset)), np.ones(len(column.offset))
        extent = Extent(*np.broadcast_arrays(self._low, self._high, self._gaps, offset)[:3])
        extent.describe(column)
        self.is_exact &= not extent.is_extreme
        if not self.is_exact and self._sample is not None:
            centre, spread = np.array([find_bulk(values) for values in self._sample.T]).T
            # Centred, so that the stored digits go to what varies; but a column that starts near 0 keeps its sign.
            centre = np.where((self._low >= 0) & (self._low < centre / 100) & (centre / 8 <= spread), 0, centre)
            half_reach = np.nan_to_num(np.fmax(self._high / 2 - centre / 2, centre / 2 - self._low / 2))
            blurred = (spread > 0) & (half_reach / _MOST_REACH[self._dtype] > spread / 2)
            column.wide = column.kind == "date" or bool(blurred.any())
            if not column.wide:
                offset = centre
                scale = np.ldexp(1.0, np.maximum(np.frexp(half_reach)[1] + 1 - _TOP_EXPONENT, -1000))
        column.offset, column.scale = offset.tolist(), scale.tolist()
        column.verbatim |= column.kind == "date" or (column.kind == "number" and self.is_whole and not self.is_exact)
        return column

    def _add_text(self, codes: np.ndarray) -> None:
        if self._as_read is None:
            check_categories(len(self.codes), self._column.name)
        if (earlier := self._counts) is not None:
            self._counts = np.bincount(codes[codes >= 0], minlength=len(self.codes))
            self._counts[: len(earlier)] += earlier

    def _refuse_numbers(self, counts: np.ndarray) -> None:
        name, cells = self._column.name, pa.array(list(self.codes), pa.large_string())
        values, words, _ = parse_numbers(cells, name, ".")
        numbers = ~np.isnan(values)
        if words.any() and words_are_strays(counts[words].sum(), counts[numbers].sum(), words.sum(), numbers.sum()):
            strays = quoted(cells.filter(pa.array(words)).to_pylist())
            raise DataError(
                f"column {name!r} holds numbers, but also {strays}; correct that, or list it in text_columns"
            )

    def _add_values(self, values: np.ndarray) -> None:
        self._low = np.fmin(self._low, np.fmin.reduce(values))
        self._high = np.fmax(self._high, np.fmax.reduce(values))
        # Every n-th row that has a value, where n doubles as the table goes on.
        present = values[~np.isnan(values).all(1)]
        earlier = [] if self._sample is None else [self._sample]
        self._sample = np.concatenate([*earlier, present[-self._rows % self._stride :: self._stride]])
        self._rows += len(present)
        while len(self._sample) > SAMPLE_ROWS:
            self._sample, self._stride = self._sample[::2].copy(), 2 * self._stride
        self._gaps = self._gaps | (gaps := np.isnan(values)).any(0)
        with np.errstate(over="ignore"):
            self.is_exact = self.is_exact and bool(((values.astype(self._dtype) == values) | gaps).all())
        self.is_whole = self.is_whole and bool(((values == values.round()) | gaps).all())


def _held(chunk: Table, name: str) -> Table:
    """Column `name` of a chunk as a table of its own, which reads it only once."""
    cells = chunk.read(chunk.position(name))
    return Table(chunk.origin, [name], chunk.rows, lambda _: cells, chunk.named, chunk.typed, chunk.options)


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_large_string(kind) or pa.types.is_string(kind))
