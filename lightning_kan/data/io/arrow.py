"""Reads the typed formats that Arrow parses: Parquet, Arrow IPC and Feather, ORC and JSON Lines."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.files import File
from lightning_kan.data.io.parsing import looks_like_dates
from lightning_kan.data.io.table import Table, rows_in_a_chunk, untyped
from lightning_kan.data.io.text import count_lines


def _seekable(file: File) -> Any:
    """Return what Arrow can read in any order, without reading ahead of what it asks for."""
    if file.compression or not file.path.is_file():
        with file.open() as stream:
            shutil.copyfileobj(stream, unpacked := tempfile.TemporaryFile())  # noqa: SIM115
        unpacked.seek(0)
        return unpacked
    return pa.OSFile(str(file.path)) if isinstance(file.path, Path) else file.path.open("rb", cache_type="none")


@contextmanager
def _reading(origin: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(
            f"{origin} is a truncated or damaged {kind} file ({str(error).strip()}); copy or export it again"
        ) from error


def in_chunks(batches: Iterable[pa.RecordBatch | pa.Table], origin: str) -> Iterator[Table]:
    """Regroup batches of any size into chunks of the usual one."""
    held: list[pa.Table] = []
    rows = step = 0
    for batch in batches:
        if len(batch):
            step = step or rows_in_a_chunk(max(batch.num_columns, batch.nbytes // len(batch) // 8))
            held.append(pa.table(batch))
            rows += len(batch)
        while rows >= step > 0:
            table = pa.concat_tables(held)
            held, rows = [table[step:]], rows - step
            yield Table(origin, table.column_names, step, table[:step].column)
    if rows:
        yield Table(origin, held[0].column_names, rows, pa.concat_tables(held).column)


class BatchFile:
    """An Arrow IPC file or stream, a Feather file or an ORC file. Reading raises DataError if it is damaged."""

    def __init__(self, file: File, kind: str) -> None:
        self._file, self._kind = file, kind
        with _reading(file.origin, kind):
            count, batches, count_rows = self._open()
            self.rows = count_rows()
            first = next(batches, None)
        # A stream does not say how many batches it has, and is taken to be compressed.
        self.size = 4 * file.size if count is None or first is None else max(count * first.nbytes, file.size)

    def chunks(self) -> Iterator[Table]:
        with _reading(self._file.origin, self._kind):
            yield from in_chunks(self._validated(self._open()[1]), self._file.origin)

    @staticmethod
    def _validated(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            batch.validate(full=True)  # These formats have no checksums, and a damaged offset would crash the process.
            yield batch

    def _open(self) -> tuple[int | None, Iterator[Any], Callable[[], int | None]]:
        """Return the number of batches, the batches, and what counts the rows without reading them."""
        from pyarrow import dataset, feather, orc

        source = _seekable(self._file)
        if self._kind == "ORC":
            stripes = orc.ORCFile(source)
            return stripes.nstripes, map(stripes.read_stripe, range(stripes.nstripes)), lambda: stripes.nrows
        if self._file.head.startswith(b"FEA1"):
            return 1, iter([table := feather.read_table(source)]), lambda: table.num_rows
        if not self._file.head.startswith(b"ARROW1"):
            return None, iter(pa.ipc.open_stream(source)), lambda: None
        reader = pa.ipc.open_file(source)
        count = reader.num_record_batches
        is_native = isinstance(source, pa.OSFile)  # Arrow's own threads must not be left holding a Python file.
        count_rows = dataset.IpcFileFormat().make_fragment(source).count_rows if is_native else lambda: None
        return count, map(reader.get_batch, range(count)), count_rows


def read_json_lines(blocks: Callable[[], Iterator[str]], origin: str) -> Iterator[Table]:
    """The records in chunks. A key that a record lacks is null, and a nested object's keys are columns named `a.b`."""
    names: dict[str, None] = {}
    count = 0
    for table in _json_tables(blocks(), origin):  # A later record may bring another key.
        names, count = names | dict.fromkeys(table.column_names), count + 1
    # An object that was null throughout one chunk has left a column of its own name there.
    parents = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
    for chunk in [table] * count if count <= 1 else _json_tables(blocks(), origin):
        kept = [name for name in names if count == 1 or name not in parents]
        columns = [_json_column(chunk, name) for name in kept]
        yield Table(origin, kept, len(chunk), columns.__getitem__)


def _json_tables(blocks: Iterator[str], origin: str) -> Iterator[pa.Table]:
    from pyarrow.json import ReadOptions, read_json

    line = 1
    for block in blocks:
        if "NaN" in block:  # Python's json writes that, but it is no JSON.
            block = re.sub(r'("(?:[^"\\]|\\.)*+")|NaN', lambda found: found[1] or "null", block)
        try:
            reading = ReadOptions(use_threads=False, block_size=len(data := block.encode()) + 1)
            table = read_json(pa.BufferReader(data), reading) if block.strip() else pa.table({})
        except pa.ArrowException as error:
            raise DataError(_json_fault(block, line, str(error), origin)) from error
        if line == len(table) == 1 and table.num_columns and _is_document(table):
            raise DataError(f"{origin} is one JSON document; write it as JSON Lines, with one record on each line")
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()
        yield table
        line += count_lines(block)


def _json_fault(block: str, first_line: int, cause: str, origin: str) -> str:
    """What is wrong with a block that Arrow refused, which seldom says where, and what to do."""
    if mixed := re.search(r"Column\(/(.*)\) changed from (\w+) to (\w+) in row (\d+)", cause):
        return (
            f"key {mixed[1]!r} of {origin} changes from {mixed[2]} to {mixed[3]} near line "
            f"{first_line + int(mixed[4])}; give it one type, and write null where it has no value"
        )
    for number, line in enumerate(re.split(r"\r\n?|\n", block), first_line):
        try:
            json.loads(line.strip() or "{}", parse_constant=(infinities := list[str]()).append)
        except (ValueError, RecursionError):
            cause = f"line {number} is {quoted([line])}"
            break
        if infinities:
            return f"line {number} of {origin} holds {infinities[0]}; give a finite number, or null"
    return f"{origin} is not valid JSON Lines ({cause}); write one record on each line"


def _is_document(record: pa.Table) -> bool:
    """Whether one record is a whole table, by columns or as a list of rows, as pandas' `to_json` writes one."""
    kinds = record.schema.types
    has_rows = any(pa.types.is_list(kind) and pa.types.is_nested(kind.value_type) for kind in kinds)
    return has_rows or all(map(pa.types.is_struct, kinds)) or (len(kinds) > 1 and all(map(pa.types.is_list, kinds)))


def _json_column(table: pa.Table, name: str) -> pa.Array:
    if table.schema.get_field_index(name) < 0:
        return pa.nulls(len(table))
    column = table.column(name).combine_chunks()
    # JSON has no type for dates.
    return untyped(column) if pa.types.is_string(column.type) and looks_like_dates(column) else column


class ParquetFile:
    """A Parquet file as a table. Every method raises DataError if it is truncated or damaged."""

    def __init__(self, file: File) -> None:
        self._given, self._origin = file, file.origin
        with _reading(self._origin, "Parquet"):
            self._file = self._open()
            self._names = self._file.schema_arrow.names
        metadata = self._file.metadata
        self.rows: int = metadata.num_rows
        self.values_in_a_row: int = metadata.num_columns
        if metadata.num_row_groups and (group := metadata.row_group(0)).num_rows:
            self.values_in_a_row = sum(group.column(i).num_values for i in range(group.num_columns)) // group.num_rows

    def whole(self) -> Table:
        # Fitting an encoder asks for its column several times running.
        return Table(self._origin, self._names, self.rows, lru_cache(1)(self._column))

    def chunks(self) -> Iterator[Table]:
        return self._chunks_of(lambda: self._file, None)

    def runs(self) -> Iterator[Iterator[Table]]:
        """Yields the chunks in runs of whole row groups, each with a reader of its own."""
        if self._given.compression or not self._given.path.is_file():  # Each reader would unpack it again.
            yield self.chunks()
            return
        metadata, groups, rows = self._file.metadata, list[int](), 0
        for group in range(metadata.num_row_groups):
            groups, rows = [*groups, group], rows + metadata.row_group(group).num_rows
            if rows >= rows_in_a_chunk(self.values_in_a_row) or group + 1 == metadata.num_row_groups:
                # A long run is read mostly alone, so the cores must share its columns.
                is_long = rows > 4 * rows_in_a_chunk(self.values_in_a_row) and isinstance(self._given.path, Path)
                yield self._chunks_of(lambda: self._open(metadata), groups, threaded=is_long)
                groups, rows = [], 0

    def _open(self, metadata: Any = None) -> Any:
        import pyarrow.parquet as pq

        # Unless it reads through small buffers, Arrow holds a whole row group, which may be the whole file.
        buffer = 1 << (16 if isinstance(self._given.path, Path) else 20)
        options = {"page_checksum_verification": True, "pre_buffer": False, "buffer_size": buffer}
        return pq.ParquetFile(_seekable(self._given), metadata=metadata, **options)

    def _chunks_of(self, file: Callable[[], Any], groups: list[int] | None, threaded: bool = False) -> Iterator[Table]:
        with _reading(self._origin, "Parquet"):
            for batch in file().iter_batches(rows_in_a_chunk(self.values_in_a_row), groups, use_threads=threaded):
                yield Table(self._origin, self._names, batch.num_rows, batch.column)

    def part(self, rows: slice, names: list[str] | None) -> Iterator[Table]:
        """Yields a run of rows with only these columns, and reads no row group that lies outside it."""
        metadata = self._file.metadata
        ends = np.cumsum([metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)])
        first = int(np.searchsorted(ends, rows.start, side="right"))
        start, groups = int(ends[first - 1]) if first else 0, range(first, len(ends))
        size = min(rows_in_a_chunk(self.values_in_a_row), rows.stop - start)
        with _reading(self._origin, "Parquet"):
            for batch in self._file.iter_batches(size, groups, names, use_threads=False) if groups else ():
                kept = batch[max(0, rows.start - start) : rows.stop - start]
                if kept.num_rows:
                    yield Table(self._origin, kept.schema.names, kept.num_rows, kept.column)
                if (start := start + batch.num_rows) >= rows.stop:
                    return

    def _column(self, position: int) -> pa.ChunkedArray:
        name = self._names[position]
        with _reading(self._origin, "Parquet"):
            # By name again, since asking for "a" also returns a column called "a.b".
            return self._file.read(columns=[name], use_threads=False).column(name)
