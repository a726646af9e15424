"""A table's numeric columns as a matrix, with no scaling."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_kan.data.errors import DataError, Refusals, after_rows, quoted
from lightning_kan.data.io import Source
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.table import ROW_INDEX, Table, rows_in_a_chunk
from lightning_kan.data.io.values import Kind, interpret, read_values
from lightning_kan.data.matrices.indicators import Levels, indicators, levels_in, names_of
from lightning_kan.data.matrices.source import MatrixSource, Positions, assign

log = logging.getLogger(__name__)

ROW_NAMES = "id_column"
COPIES = "copies"
"""The option for names to leave out if the table has them."""


class TableSource(MatrixSource):
    """Reads a table as a matrix. `aside` maps option names to the columns that they take out of it.

    With no `id_column` among them, a first or last column of distinct words, or a saved row index, names the rows.
    With `only`, columns that are not among those names are left out, whatever they hold.
    Text is refused, unless there are `levels`. It then becomes indicators, by its levels there, or else by its own.
    """

    def __init__(
        self, source: Source, aside: Mapping[str, Any], only: list[str] | None = None, levels: Levels | None = None
    ) -> None:
        self._source = source
        chunks = source.chunks() if source.read_part is None else source.read_part(slice(0, 1024), None)
        first = self._first = next(chunks, None) or source.whole()
        rows = source.rows or first.rows + sum(chunk.rows for chunk in chunks)
        aside = {**aside, COPIES: [*filter(None, map(first.find, aside.get(COPIES, ())))] or None}
        if not (first.named or first.typed):
            log.info("%s is read as having no header; csv.header changes that", source.origin)
        self.chosen = {option: first.select(wanted, option) for option, wanted in aside.items() if wanted is not None}
        """The columns that each option stands for."""
        taken = {name for names in self.chosen.values() for name in names}
        names = [name for name in first.names if name not in taken]
        self.levels = {own: known for name, known in (levels or {}).items() if (own := first.find(name)) in names}
        unknown = [name for name in names if name not in self.levels]
        if ROW_NAMES not in self.chosen and names and (label := _row_labels(first, unknown)) is not None:
            log.info("column %r of %s is taken as the names of the rows", label, source.origin)
            self.chosen[ROW_NAMES] = [names.pop(names.index(label))]
        if only is not None and first.named:
            kept = {first.find(name) for name in only}
            names = [name for name in names if name in kept or name in self.levels] or names
        kinds, refusals = list[tuple[Kind, np.dtype, int]](), Refusals()
        self.shape = rows, len(names)
        for name in names:
            try:
                if levels is not None and only is None and name not in self.levels and is_text(first, name):
                    self.levels[name] = levels_in(self.columns([name]), name)
                if name in self.levels:
                    kinds.append(("number", np.dtype(np.float32), max(len(self.levels[name]) - 1, 0)))
                else:
                    kinds.append(_contents(first, name))
            except DataError as error:
                refusals.add(name, error)
        refusals.check()
        self._kinds, self._widths = [kind for kind, _, _ in kinds], [width for _, _, width in kinds]
        self._names, self._starts = names, np.cumsum([0, *self._widths])
        self._named = first.named
        dtype = np.result_type(np.int8, *{dtype for _, dtype, _ in kinds})
        super().__init__(source.origin, (rows, int(self._starts[-1])), dtype)

    def row_names(self) -> list[str] | None:
        if ROW_NAMES not in self.chosen:
            return None
        table = self.columns(self.chosen[ROW_NAMES][:1])
        return [(cell or "").strip() for cell in as_text(table.column(table.names[0])).to_pylist()]

    def column_names(self) -> list[str] | None:
        return self.names() if self._named else None

    def names(self) -> list[str]:
        found = []
        for name, width in zip(self._names, self._widths, strict=True):
            numbered = [name] if width == 1 else [f"{name}[{index}]" for index in range(width)]
            found += names_of(name, self.levels[name]) if name in self.levels else numbered
        return found

    def columns(self, names: list[str]) -> Table:
        """Return some whole columns, as they are stored."""
        pieces = [[chunk.column(name) for name in names] for _, chunk in self._chunks(slice(0, self.shape[0]), names)]

        def read(position: int) -> pa.ChunkedArray:
            parts = [piece[position] for piece in pieces]
            return pa.chunked_array(parts if len({part.type for part in parts}) == 1 else [*map(as_text, parts)])

        return replace(self._first, names=names, rows=self.shape[0], read=read)

    def fill(self, out: np.ndarray, rows: slice, columns: Positions) -> None:
        positions = np.arange(self.shape[1])[columns]
        for start, chunk in self._chunks(rows, self._holding(positions)):
            first, last = max(start, rows.start), min(start + chunk.rows, rows.stop)
            with after_rows(start):
                target = out[first - rows.start : last - rows.start]
                self._convert(chunk, slice(first - start, last - start), positions, target)

    def blocks(self, columns: np.ndarray | None = None) -> Iterator[Any]:
        positions = np.arange(self.shape[1]) if columns is None else columns
        for start, chunk in self._chunks(slice(0, self.shape[0]), self._holding(positions) or self._names[:1]):
            out = np.empty((chunk.rows, len(positions)))
            with after_rows(start):
                self._convert(chunk, slice(None), positions, out)
            yield out

    def _owners(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, positions, side="right") - 1

    def _holding(self, positions: np.ndarray) -> list[str]:
        return [self._names[index] for index in np.unique(self._owners(positions))]

    def _convert(self, chunk: Table, rows: slice, positions: np.ndarray, out: np.ndarray) -> None:
        values, held, owners = np.empty(0), -1, self._owners(positions).tolist()
        for place, (position, index) in enumerate(zip(positions.tolist(), owners, strict=True)):
            if index != held and (name := self._names[index]) in self.levels:
                values = indicators(chunk, name, self.levels[name])
            elif index != held:
                values = read_values(chunk, name, self._kinds[index], None, self._widths[index])
            held = index
            assign(out[:, place], values[rows, position - self._starts[index]], self.origin)

    def _chunks(self, rows: slice, names: list[str]) -> Iterator[tuple[int, Table]]:
        """Yield chunks that hold some of these rows, each after the number of its first row."""
        source, start = self._source, 0
        if self._first.rows == self.shape[0]:
            chunks = iter([self._first])
        elif source.read_part is not None:
            chunks, start = source.read_part(rows, names), rows.start
        else:
            chunks = source.chunks()
        for chunk in chunks:
            if start + chunk.rows > rows.start:
                yield start, chunk
            if (start := start + chunk.rows) >= rows.stop:
                return


def _row_labels(table: Table, names: list[str]) -> str | None:
    if (index := next(filter(ROW_INDEX.fullmatch, names), None)) is not None:
        return index
    # pandas writes its index first in a text file, and last in Parquet.
    for name in [name for name in (table.names[0], table.names[-1]) if name in names]:
        column = table.column(name)
        is_words = not pa.types.is_boolean(column.type) and interpret(table, name, 0) is None
        # Repeated words are more likely a category that was meant as a feature.
        if is_words and len(as_text(column).unique()) == len(column):
            return name
    return None


def is_text(table: Table, name: str) -> bool:
    kind = table.read(table.position(name)).type
    is_number = pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return not is_number and interpret(table, name, 0) is None


def _contents(table: Table, name: str) -> tuple[Kind, np.dtype, int]:
    """Return how to read a column, its type, and how many values it has in a row."""
    kind = table.read(table.position(name)).type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return "number", np.dtype(kind.to_pandas_dtype()), 1
    reading = interpret(table, name, 0)
    if reading is None or reading.kind == "date":
        some = as_text(table.column(name)[: rows_in_a_chunk(1 << 13)]).drop_null().unique().to_pylist()
        raise DataError(
            f"column {name!r} of {table.origin} holds {quoted(some[:3])}, not numbers; "
            "code it as numbers, or list it in ignore_columns"
        )
    return reading.kind, np.dtype(np.float32 if reading.single else np.float64), reading.values.shape[1]
