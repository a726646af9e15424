"""Converts a table of known length in one reading, by the layout that its first chunk suggests.

Threads read and pack the chunks, and gather what would show that layout to be wrong for the later rows. The caller then
starts again with `two_passes.py`, which also words any mistake in the table.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lightning_kan._core.ahead import mapped_ahead, usable_cores
from lightning_kan.data.errors import DataError
from lightning_kan.data.io import Source
from lightning_kan.data.io.manifest import Column, Manifest
from lightning_kan.data.io.table import Table
from lightning_kan.data.shards.survey import SAMPLE_ROWS, ColumnSurvey, Extent, surveys_for
from lightning_kan.data.shards.writing import Create, Kinds, ShardWriter, laid_out

_HEADROOM = 64.0
"""How many times as far as the first chunk's values the later ones may reach."""
_SINGLE = pa.float32()


class _UnforeseenError(Exception):
    """The later rows do not suit the layout."""


class _Packed(NamedTuple):
    chunk: Table
    records: np.ndarray
    extent: np.ndarray
    flags: np.ndarray
    sample: np.ndarray


def write_in_one_pass(
    source: Source, create: Create, dtype: str, kinds: Kinds, max_categories: int, prepare: Callable[[Manifest], None]
) -> Manifest | None:
    """As `write_in_two_passes`, or None where that is needed. Some files may then have been begun."""
    if source.rows is None:
        return None
    with ExitStack() as stack:
        chunks = stack.enter_context(closing(source.chunks(usable_cores())))
        if (first := next(chunks)).rows == source.rows:
            return None
        try:
            conversion = _Conversion(first, surveys_for(first, kinds, dtype, max_categories), dtype, source.rows)
        except DataError:
            return None
        prepare(conversion.manifest)
        writer = ShardWriter(create, conversion.manifest, stack)
        try:
            for packed in mapped_ahead(conversion.pack, _numbered(chain([first], chunks)), usable_cores()):
                writer.write(packed.chunk, conversion.complete(packed))
            manifest = conversion.finish()
        except (DataError, _UnforeseenError):
            return None
        writer.finish()
        return manifest


def _numbered(chunks: Iterator[Table]) -> Iterator[tuple[int, Table]]:
    rows = 0
    for chunk in chunks:
        yield rows, chunk
        rows += chunk.rows


class _Conversion:
    """Columns that are typed as numbers are *plain*: past the first chunk, the compiled loop alone surveys them."""

    def __init__(self, first: Table, surveys: list[ColumnSurvey], dtype: str, rows: int) -> None:
        for survey in surveys:
            survey.add(first)
        self._surveys = surveys = [survey.final for survey in surveys]
        columns = [copy.deepcopy(survey.column()) for survey in surveys]
        self.manifest = laid_out(columns, [survey.is_whole for survey in surveys], first, dtype, rows)
        width = self.manifest.record["values"].shape[0]
        self._scaling, self._exact = np.stack([np.ones(width), np.zeros(width)]), np.zeros(width, bool)
        self._packed = [place for place, column in enumerate(columns) if column.part == "values" and column.offset]
        self._plain: dict[int, pa.DataType] = {}
        for place in self._packed:
            column, is_exact = columns[place], surveys[place].is_exact
            if not is_exact:
                column.scale = [scale * _HEADROOM for scale in column.scale]
            self._exact[column.span] = is_exact
            self._scaling[:, column.span] = np.array([[1.0] * column.size, column.offset]) / column.scale
            if surveys[place].has_only_typed_numbers and not first.options.missing:
                self._plain[place] = first.read(place).type
        self._extent = np.stack([np.full(width, np.inf), np.full(width, -np.inf)])
        self._flags, self._samples, self._rows = np.zeros(width, np.int32), list[np.ndarray](), 0

    def pack(self, numbered: tuple[int, Table]) -> _Packed:
        """Writes a chunk's `values`, on any thread."""
        from lightning_kan.data.shards import packing

        (start, chunk), manifest, width = numbered, self.manifest, len(self._flags)
        columns = [self._numbers(chunk, place) for place in self._packed]
        starts = (manifest.columns[place].start for place in self._packed)
        sources = [(x.ctypes.data, x.itemsize, x.size // chunk.rows, at) for x, at in zip(columns, starts, strict=True)]
        stride = 1 + manifest.rows // SAMPLE_ROWS
        sampled = np.append(np.arange(-start % stride, chunk.rows, stride), -1)
        extent, sample = (
            np.stack([np.full(width, np.inf), np.full(width, -np.inf)]),
            np.empty((len(sampled) - 1, width)),
        )
        # Arrow's allocator uses its memory again, where NumPy's would have the system clear new pages for each chunk.
        records = np.frombuffer(pa.allocate_buffer(chunk.rows * manifest.record.itemsize), manifest.record)
        packed = _Packed(chunk, records, extent, np.zeros(width, np.int32), sample)
        as_bytes, half = packed.records.view(np.uint8).reshape(chunk.rows, -1), manifest.dtype == "float16"
        table = np.array(sources, np.int64).reshape(-1, 4)
        packing.pack(table, self._scaling, half, as_bytes, extent, packed.flags, sampled, sample)
        if (self._exact & (packed.flags & packing.ROUNDED > 0)).any():
            raise _UnforeseenError
        packed.flags[:] &= packing.GAP
        return packed

    def _numbers(self, chunk: Table, place: int) -> np.ndarray:
        if (kind := self._plain.get(place)) is not None:
            if (cells := chunk.read(place)).type != kind:
                raise _UnforeseenError
            if kind == _SINGLE and isinstance(cells, pa.Array) and not cells.null_count:
                return cells.to_numpy()
        values = self._surveys[place].read(chunk)
        return np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else np.float64)

    def complete(self, packed: _Packed) -> np.ndarray:
        """Writes the rest of the next chunk's records, and returns them."""
        chunk, records, extent, gaps, sample = packed
        for place, (column, survey) in enumerate(zip(self.manifest.columns, self._surveys, strict=True)):
            if place in self._plain:
                continue
            if self._rows:
                survey.add(chunk)
            if survey.final is not survey:
                raise _UnforeseenError
            if column.kind == "text":
                records["codes"][:, column.start] = survey.encode_text(chunk)
            elif column.wide:
                records["wide"][:, column.span] = survey.read(chunk)
        self._extent = np.stack([np.fmin(self._extent[0], extent[0]), np.fmax(self._extent[1], extent[1])])
        self._flags |= gaps
        self._samples.append(sample)
        self._rows += chunk.rows
        if self._rows > self.manifest.rows:
            raise _UnforeseenError
        return records

    def finish(self) -> Manifest:
        columns, sample = self.manifest.columns, np.concatenate(self._samples)
        if self._rows != self.manifest.rows:
            raise _UnforeseenError
        for place, survey in enumerate(self._surveys):
            if place not in self._plain:
                columns[place] = _laid_out_as(survey.column(), columns[place])
                columns[place].categories = list(survey.codes)
        for column in (columns[place] for place in self._packed):
            extent = Extent(self._extent[0, column.span], self._extent[1, column.span], self._flags[column.span] > 0)
            if not extent.suits(column, self.manifest.dtype, None if self._exact[column.start] else sample):
                raise _UnforeseenError
            extent.describe(column)
        return self.manifest


def _laid_out_as(found: Column, written: Column) -> Column:
    is_lacking = found.wide > written.wide or found.verbatim > written.verbatim
    if is_lacking or (found.kind, found.size) != (written.kind, written.size):
        raise _UnforeseenError
    layout = {name: vars(written)[name] for name in ("start", "offset", "scale", "wide", "verbatim")}
    return replace(found, **layout)
