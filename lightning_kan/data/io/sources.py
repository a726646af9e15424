"""Chooses the reader for whatever a user gives, and joins the files of a folder, a glob or a list."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_kan._core.ahead import chained_ahead
from lightning_kan._core.files import AnyPath, as_path, is_path
from lightning_kan._core.partition import even_part
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.arrays import (
    NumpyFile,
    as_arrow,
    as_columns,
    held_whole,
    is_record,
    open_memory,
    open_memory_labels,
    open_record,
)
from lightning_kan.data.io.arrow import BatchFile, ParquetFile, in_chunks, read_json_lines
from lightning_kan.data.io.cache import cached_copy
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.delimited import read_delimited
from lightning_kan.data.io.files import File, find_files, open_file
from lightning_kan.data.io.formats import check_text, format_of
from lightning_kan.data.io.manifest import MANIFEST
from lightning_kan.data.io.shards import Store
from lightning_kan.data.io.sparse import SparseRows, is_libsvm, is_sparse, read_libsvm, read_sparse_npz
from lightning_kan.data.io.table import NO_OPTIONS, CsvOptions, Hints, Table, rows_in_a_chunk, untyped
from lightning_kan.data.io.text import in_blocks, read_text
from lightning_kan.data.io.workbook import read_workbook


@dataclass(frozen=True)
class Source:
    """A table that can be read again and again. Reading raises DataError where it cannot be read or has no rows.

    Attributes:
        origin: What messages call it.
        read_chunks, read_whole: The readers behind `chunks` and `whole`. Without the second, the chunks are joined.
        size: About how many bytes of memory reading it whole would add.
        rows: How many rows it has, where that is known without reading them.
        files: The files that hold it.
        converted: Whether those are shards.
        read_part: For a format that can skip the rest, what yields a run of rows with some or all of the columns.
        sparse: Its entries, if it is a sparse matrix. It then lists no files, so that it never becomes dense shards.
        read_runs: For a format that threads can read side by side, what gives its chunks in such runs.
        matrix: Its rows, if it is a file of one mapped matrix.
        read_share: For text, what parses only every so-manyth chunk, given the first and the stride.
    """

    origin: str
    read_chunks: Callable[[], Iterable[Table]]
    read_whole: Callable[[], Table] | None = None
    size: int = 0
    rows: int | None = None
    files: list[AnyPath] = field(default_factory=list)
    converted: bool = False
    read_part: Callable[[slice, list[str] | None], Iterator[Table]] | None = None
    sparse: SparseRows | None = None
    read_runs: Callable[[], Iterable[Iterable[Table]]] | None = None
    matrix: np.ndarray | None = None
    read_share: Callable[[int, int], Iterable[Table]] | None = None

    def whole(self) -> Table:
        table = _joined(list(self.chunks())) if self.read_whole is None else self.read_whole()
        if table.rows == 0:
            raise self._empty()
        return table

    def chunks(self, threads: int = 1) -> Generator[Table, None, None]:
        """Yields the rows in order, some tens of megabytes at a time. All chunks have the columns of the first.

        Several `threads` read files ahead of need.
        """
        runs, is_empty = self.read_runs or (lambda: [self.read_chunks()]), True
        for chunk in self._alike(chained_ahead(runs(), threads) if threads > 1 and self.files else self.read_chunks()):
            is_empty = False
            yield chunk
        if is_empty:
            raise self._empty()

    def share(self, rank: int, ranks: int) -> Iterator[Table]:
        """Yields one of so many shares of the rows, and reads as little of the others as the format allows."""
        if ranks == 1:
            return self.chunks()
        if self.read_part is not None and self.rows is not None:
            rows = even_part(self.rows, ranks, rank)
            return self.read_part(rows, None) if rows.stop > rows.start else iter(())
        if self.read_share is not None:
            return iter(self.read_share(rank, ranks))
        if not (self.files or self.converted):  # A query, or a shuffled frame, may have another order on each rank.
            return iter(()) if rank else self.chunks()
        if self.read_runs is None:
            return islice(self.chunks(), rank, None, ranks)
        own = chain.from_iterable(islice(self.read_runs(), rank, None, ranks))
        return self._alike(own, next(self.chunks()) if rank else None)

    def _alike(self, chunks: Iterable[Table], first: Table | None = None) -> Iterator[Table]:
        for chunk in chunks:
            if chunk.rows and (chunk.rows, chunk.origin) == (self.rows, self.origin):
                yield chunk
                return
            if chunk.rows:
                first = replace(first or chunk, read=lambda _: None)
                if {first.options.decimal, chunk.options.decimal} == {".", ","}:
                    raise DataError(f"{chunk.origin} and {first.origin} have different decimal marks; save them alike")
                yield replace(_in_the_order_of(first, chunk), origin=self.origin)

    def _empty(self) -> DataError:
        return DataError(f"{self.origin} has no rows; give a table with data in it")


def names_files(source: Any) -> bool:
    """Whether a source is a path or a URL, or a list of them."""
    return is_path(source) or (isinstance(source, list | tuple) and bool(source) and all(map(is_path, source)))


def open_source(source: Any, options: CsvOptions | None = None, hints: Hints | None = None) -> Source:
    """Opens files, folders and globs, by path or URL; a frame, a data set or a stream; or an (n, columns) array."""
    options, hints = options or NO_OPTIONS, hints or Hints()
    if is_sparse(source):
        return _sparse_source(SparseRows(source, "the sparse matrix"), options)
    if not names_files(source):
        return _open_memory(held_whole(source), options)
    paths = [as_path(each) for each in ([source] if is_path(source) else source)]
    origin = quoted([*map(str, paths)], 2) if len(paths) > 1 else repr(str(paths[0]))
    try:
        for path in paths:
            if not isinstance(path, Path):
                path.fs.invalidate_cache()  # A listing that fsspec remembers may be older than the files.
        if len(paths) == 1 and (paths[0] / MANIFEST).is_file():
            store = Store(paths[0])
            return Source(origin, store.chunks, store.whole, rows=store.manifest.rows, converted=True)
        found = [pair for path in paths for pair in find_files(path).items()]
        files, sizes, sparse = [file for file, _ in found], [], []
        for file in files:
            part = _open_file(open_file(file), options, hints)
            if files == paths[:1]:
                return part if part.sparse else replace(part, files=files)
            sizes.append((part.size, part.rows))
            sparse += [part.sparse] if part.sparse else []
    except OSError as error:
        raise DataError(
            f"cannot read {origin} ({error.strerror or error}); check the path and its permissions"
        ) from error
    if sparse:
        if len(sparse) < len(files):
            raise DataError(f"only some of the files of {origin} are sparse; give files of one kind")
        return _sparse_source(SparseRows.joined(sparse, origin), options)

    def run(file: AnyPath, partitions: dict[str, str | None]) -> Iterator[Table]:
        # Each is opened again, so that thousands of files are never open at once.
        for chunk in _open_file(open_file(file), options, hints).read_chunks():
            yield _with_partitions(chunk, partitions)

    def runs() -> Iterator[Iterator[Table]]:
        return starmap(run, found)

    known = [rows for _, rows in sizes if rows is not None]
    rows = sum(known) if len(known) == len(files) else None
    size = sum(size for size, _ in sizes)
    return Source(origin, lambda: chain.from_iterable(runs()), size=size, rows=rows, files=files, read_runs=runs)


def open_rows(source: Any, options: CsvOptions | None, hints: Hints, vectors: Iterable[str] = ()) -> Source:
    """Opens rows to predict for: what `open_source` does, a list of records, or a dict of columns, or one record.

    A record is a mapping or a pandas Series. In the columns that hold `vectors`, a list of numbers is one cell.
    """
    if (columns := as_columns(source, vectors)) is not None:
        return open_source(columns, options, hints)
    if not is_record(source):
        return open_source(source, options, hints)
    table = open_record(source, options or NO_OPTIONS)
    return Source(table.origin, lambda: [table], rows=1)


def open_labels(labels: Any, options: CsvOptions | None = None, hints: Hints | None = None) -> Table:
    """Opens a file of labels, or labels shaped (n) or (n, labels)."""
    return open_source(labels, options, hints).whole() if is_path(labels) else open_memory_labels(labels)


def _sparse_source(rows: SparseRows, options: CsvOptions) -> Source:
    return _with_options(Source(rows.origin, rows.chunks, rows.whole, rows=rows.rows, sparse=rows), options)


def _open_memory(source: Any, options: CsvOptions) -> Source:
    def lazy(origin: str, batches: Callable[[], Iterable[Any]]) -> Source:
        return _with_options(Source(origin, lambda: in_chunks(batches(), origin)), options)

    if hasattr(type(source), "collect_batches"):  # A polars LazyFrame.
        return lazy("the lazy frame", lambda: map(as_arrow, source.collect_batches()))
    if hasattr(type(source), "count_rows"):  # A pyarrow Dataset or Scanner.
        return lazy("the data set", source.to_batches)
    table = open_memory(source, options=options)

    def chunks() -> Iterable[Table]:
        if table.rows <= (step := rows_in_a_chunk(len(table.names))):
            return [table]
        return (open_memory(source, slice(start, start + step), options) for start in range(0, table.rows, step))

    return Source(table.origin, chunks, lambda: table, rows=table.rows)


def _open_file(file: File, options: CsvOptions, hints: Hints) -> Source:
    kind, origin = format_of(file), file.origin
    if kind == "text":
        return _open_text(file, options, hints)
    if kind == "Excel":
        return Source(origin, lambda: read_workbook(file, options, hints), size=8 * file.size)
    if kind in ("Arrow", "ORC"):
        batches = BatchFile(file, kind)
        return _with_options(Source(origin, batches.chunks, size=batches.size, rows=batches.rows), options)
    if {"format.npy", "shape.npy", "data.npy"} <= set(file.members):
        with file.open() as stream:
            if (rows := read_sparse_npz(stream, origin)) is not None:
                return _sparse_source(rows, options)
    typed = ParquetFile(file) if kind == "Parquet" else _open_numpy(file)
    source = Source(origin, typed.chunks, typed.whole, 4 * typed.rows * typed.values_in_a_row, typed.rows)
    if isinstance(typed, NumpyFile):
        return _with_options(replace(source, matrix=typed.matrix), options)
    part = typed.part if options == NO_OPTIONS else None
    return _with_options(replace(source, read_part=part, read_runs=typed.runs), options)


def _open_numpy(file: File) -> NumpyFile:
    if file.path.is_file() and not file.compression:
        return NumpyFile(cached_copy(file.path), file.origin)
    with file.open() as stream:
        return NumpyFile(stream, file.origin)


def _open_text(file: File, options: CsvOptions, hints: Hints) -> Source:
    def text() -> Iterator[str]:
        return read_text(file, options.encoding, hints.fallback.encoding or "cp1252")

    if options.delimiter is None and is_libsvm(file.head):
        return _sparse_source(read_libsvm(in_blocks(text(), quotes=False), file.origin), options)

    def chunks(rank: int = 0, ranks: int = 1) -> Iterator[Table]:
        check_text(start := next(pieces := text(), ""), file)
        if re.match(r'(\s*+(```|//).*+)*+\s*\{\s*["}]', start):
            records = read_json_lines(lambda: in_blocks(text(), quotes=False), file.origin)
            return (replace(chunk, options=options) for chunk in islice(records, rank, None, ranks))
        return read_delimited(in_blocks(chain([start], pieces)), file.origin, options, hints, rank, ranks)

    return Source(file.origin, chunks, size=2 * file.size, read_share=chunks)


def _with_options(source: Source, options: CsvOptions) -> Source:
    """Have the tables of a typed source carry the options, which say how their text cells write numbers and dates."""
    whole, runs = source.read_whole, source.read_runs

    def carrying(chunks: Iterable[Table]) -> Iterator[Table]:
        return (replace(chunk, options=options) for chunk in chunks)

    return replace(
        source,
        read_chunks=lambda: carrying(source.read_chunks()),
        read_runs=None if runs is None else lambda: map(carrying, runs()),
        read_whole=None if whole is None else lambda: replace(whole(), options=options),
    )


def _with_partitions(table: Table, cells: dict[str, str | None]) -> Table:
    """Adds the columns that Spark and Arrow move out of a file and into folder names, such as `split=train`."""
    names = [*table.names, *(name for name in cells if name not in table.names)]

    def read(position: int) -> pa.Array:
        if position < len(table.names):
            return table.read(position)
        return untyped(pa.repeat(pa.scalar(cells[names[position]], pa.string()), table.rows))

    return replace(table, names=names, read=read)


def _in_the_order_of(first: Table, table: Table) -> Table:
    if table.names == first.names:
        return table
    found = [table.find(name) for name in first.names]
    if None in found or len(table.names) != len(found):
        odd = [name for a, b in ((first, table), (table, first)) for name in a.names if b.find(name) is None]
        raise DataError(
            f"{table.origin} and {first.origin} differ in the columns {quoted(odd)}; give files with the same columns"
        )
    return replace(table, names=first.names, read=lambda position: table.read(table.position(found[position] or "")))


def _joined(chunks: list[Table]) -> Table:
    def read(position: int) -> pa.ChunkedArray:
        parts = [pa.table({"part": chunk.read(position)}) for chunk in chunks]
        try:
            return pa.concat_tables(parts, promote_options="permissive").column(0)
        except pa.ArrowException:  # Files that store a column as different types meet as text.
            return pa.chunked_array([untyped(as_text(part.column(0).combine_chunks())) for part in parts])

    return chunks[0] if len(chunks) == 1 else replace(chunks[0], rows=sum(chunk.rows for chunk in chunks), read=read)
