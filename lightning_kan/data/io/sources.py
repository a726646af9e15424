"""Chooses the reader for whatever a user gives, and joins the files of a folder or a glob."""

import difflib
import glob
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.arrays import NumpyFile, open_memory, open_memory_labels
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.delimited import GZIP, _open, read_delimited, read_lines
from lightning_kan.data.io.parquet import ParquetFile
from lightning_kan.data.io.shards import MANIFEST, Store
from lightning_kan.data.io.sparse import SparseRows, is_libsvm, is_sparse, read_libsvm, read_sparse_npz
from lightning_kan.data.io.table import CsvOptions, Hints, Table, rows_in_a_chunk, untyped
from lightning_kan.data.io.workbook import read_sheet

_BINARY_KINDS = {
    **dict.fromkeys((".parquet", ".pq"), "a Parquet file"),
    **dict.fromkeys((".npy", ".npz"), "a NumPy file"),
    ".xlsx": "an Excel workbook",
}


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
    """

    origin: str
    read_chunks: Callable[[], Iterable[Table]]
    read_whole: Callable[[], Table] | None = None
    size: int = 0
    rows: int | None = None
    files: list[Path] = field(default_factory=list)
    converted: bool = False
    read_part: Callable[[slice, list[str] | None], Iterator[Table]] | None = None

    def whole(self) -> Table:
        table = _joined(list(self.chunks())) if self.read_whole is None else self.read_whole()
        if table.rows == 0:
            raise self._empty()
        return table

    def chunks(self) -> Iterator[Table]:
        """Yields the rows in order, some tens of megabytes at a time. All chunks have the columns of the first."""
        first = None
        for chunk in self.read_chunks():
            if chunk.rows:
                first = first or replace(chunk, read=lambda _: None)
                if {first.options.decimal, chunk.options.decimal} == {".", ","}:
                    raise DataError(f"{chunk.origin} and {first.origin} have different decimal marks; save them alike")
                yield replace(_in_the_order_of(first, chunk), origin=self.origin)
        if first is None:
            raise self._empty()

    def _empty(self) -> DataError:
        return DataError(f"{self.origin} has no rows; give a table with data in it")


def open_source(source: Any, options: CsvOptions | None = None, hints: Hints | None = None) -> Source:
    """Opens a file, a folder, a glob, a pandas, polars or Arrow frame, or an (n, columns) array or tensor."""
    options, hints = options or CsvOptions(), hints or Hints()
    if is_sparse(source):
        return _sparse_source(SparseRows(source, "the sparse matrix"), "the sparse matrix")
    if not isinstance(source, str | os.PathLike):
        return _open_memory(source, options)
    path = Path(source).expanduser()
    origin = repr(str(path))
    try:
        if (path / MANIFEST).is_file():
            store = Store(path)
            return Source(origin, store.chunks, store.whole, rows=store.manifest.rows, converted=True)
        root, files = _find_files(path)
        if (first := _read_sparse(files[0], options)) is not None:
            if len(others := [*filter(None, (_read_sparse(file, options) for file in files[1:]))]) < len(files) - 1:
                raise DataError(f"only some of the files of {origin} are sparse; give files of one kind")
            return _sparse_source(SparseRows.joined([first, *others], origin) if others else first, origin)
        if files == [path]:
            return replace(_open_file(path, options, hints), files=files)
        sizes = [(part.size, part.rows) for part in (_open_file(file, options, hints) for file in files)]
    except OSError as error:
        raise DataError(f"cannot read {origin} ({error.strerror}); check the path and its permissions") from error

    def chunks() -> Iterator[Table]:
        for file in files:  # Each is opened again, so that thousands of files are never open at once.
            for chunk in _open_file(file, options, hints).read_chunks():
                yield _with_partitions(chunk, file.relative_to(root))

    known = [rows for _, rows in sizes if rows is not None]
    rows = sum(known) if len(known) == len(files) else None
    return Source(origin, chunks, size=sum(size for size, _ in sizes), rows=rows, files=files)


def open_labels(labels: Any, options: CsvOptions | None = None, hints: Hints | None = None) -> Table:
    """Opens a file of labels, or labels shaped (n) or (n, labels)."""
    if isinstance(labels, str | os.PathLike):
        return open_source(labels, options, hints).whole()
    return open_memory_labels(labels)


def _find_files(path: Path) -> tuple[Path, list[Path]]:
    """Returns the folder below which the files lie, and the files, with `part-2` before `part-10`.

    A folder stands for its Parquet files, at any depth. Raises DataError where there are none.
    """
    origin = repr(str(path))
    if path.is_dir():
        root, files = path, _parquet_files(path)
        if not files:
            held = quoted(sorted(os.listdir(path))) or "nothing"
            raise DataError(
                f"{origin} is a folder with no Parquet files and no finished shards (it holds {held}); "
                "name one file, or give a glob such as '*.csv'"
            )
    elif path.exists():
        return path.parent, [path]
    elif re.search(r"[*?\[]", str(path)):
        root = Path(*takewhile(lambda part: not re.search(r"[*?\[]", part), path.parts))
        files = [file for name in glob.glob(str(path), recursive=True) if _is_data(file := Path(name), root)]
        if not files:
            raise DataError(f"no file matches {origin}; check the pattern")
    else:
        close = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1) if path.parent.is_dir() else []
        advice = f"did you mean {str(path.with_name(close[0]))!r}?" if close else "check the path"
        raise DataError(f"file {origin} not found; {advice}")
    return root, sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(file)))


def _is_data(file: Path, root: Path) -> bool:
    # Spark and its kin mark their own files, such as _SUCCESS and .crc, in this way.
    marked = any(part.startswith((".", "_")) and "=" not in part for part in file.relative_to(root).parts)
    return not marked and file.is_file()


def _parquet_files(folder: Path) -> list[Path]:
    def is_parquet(file: Path) -> bool:
        with file.open("rb") as stream:
            return file.suffix.lower() in (".parquet", ".pq") or stream.read(4) == b"PAR1"

    return [file for file in folder.rglob("*") if _is_data(file, folder) and is_parquet(file)]


def _sparse_source(rows: SparseRows, origin: str) -> Source:
    """It lists no files, so that it is never converted to shards, which are dense."""
    return Source(origin, rows.chunks, rows.whole, rows.size, rows.rows)


def _read_sparse(path: Path, options: CsvOptions) -> SparseRows | None:
    origin, lines = repr(str(path)), []
    if not path.is_file() or options.delimiter is not None:
        return None
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return read_sparse_npz(file, origin)
    with suppress(DataError):
        lines = [*islice(read_lines(path, origin, "latin-1", "latin-1"), 200)]
    with _open(path) as stream:
        return read_libsvm(stream, origin) if is_libsvm([line.removeprefix("\xef\xbb\xbf") for line in lines]) else None


def _open_memory(source: Any, options: CsvOptions) -> Source:
    table = replace(open_memory(source), options=options)

    def chunks() -> Iterator[Table]:
        if not hasattr(source, "__getitem__"):  # A stream of Arrow batches, which has been read already.
            yield table
            return
        step = rows_in_a_chunk(len(table.names))
        for start in range(0, table.rows, step):
            yield replace(open_memory(source, slice(start, start + step)), options=options)

    return Source(table.origin, chunks, lambda: table, rows=table.rows)


def _open_file(path: Path, options: CsvOptions, hints: Hints) -> Source:
    origin = repr(str(path))
    with path.open("rb") as file:
        # A pipe can be read only once.
        head = file.read(12) if path.is_file() else file.read()
    size = path.stat().st_size
    if head.startswith(b"PK") and (_is_workbook(path) or path.suffix.lower() in (".xlsx", ".xlsm")):
        options, hints = replace(options, delimiter=","), replace(hints, fallback=replace(hints.fallback, decimal="."))
        return Source(
            origin,
            lambda: read_delimited(read_sheet(path, origin, options.sheet), origin, options, hints),
            size=size * 8,
        )
    if head.startswith(b"PK\x03\x04") and path.suffix.lower() != ".npz":
        raise DataError(f"{origin} is a zip archive but no whole Excel workbook; unpack it, or save it again")
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{origin} is an old or encrypted Excel workbook; save it as xlsx with no password")
    if head.startswith((b"PAR1", b"\x93NUMPY", b"PK\x03\x04")):
        typed = ParquetFile(path, origin) if head.startswith(b"PAR1") else NumpyFile(path, origin)
        return Source(
            origin,
            lambda: (replace(chunk, options=options) for chunk in typed.chunks()),
            lambda: replace(typed.whole(), options=options),
            size=4 * typed.rows * typed.values_in_a_row,
            rows=typed.rows,
            read_part=typed.part if isinstance(typed, ParquetFile) and options == CsvOptions() else None,
        )
    if head and (kind := _BINARY_KINDS.get(path.suffix.lower())):
        raise DataError(f"{origin} is not {kind}, as it starts with {head[:12]!r}; export it again or rename it")

    def chunks() -> Iterator[Table]:
        lines = read_lines(
            path if path.is_file() else head, origin, options.encoding, hints.fallback.encoding or "cp1252"
        )
        return read_delimited(lines, origin, options, hints)

    return Source(origin, chunks, size=size * (8 if head.startswith(GZIP) else 2))


def _is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _with_partitions(table: Table, path: Path) -> Table:
    """Adds the columns that Spark and Arrow move out of a file and into folder names, such as `split=train`."""
    pairs = [[*map(unquote, folder.split("=", 1))] for folder in path.parts[:-1] if "=" in folder]
    cells = {name: None if cell == "__HIVE_DEFAULT_PARTITION__" else cell for name, cell in pairs}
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
