"""Converts any table to shards, in two streaming passes."""

import os
import re
import shutil
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa
from filelock import FileLock
from tqdm.auto import tqdm

from lightning_kan._core.files import AnyPath, as_path
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan.data.errors import DataError, Refusals, after_rows
from lightning_kan.data.io import Source, open_source
from lightning_kan.data.io.arrays import copy_slab
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.shards import MANIFEST, VERBATIM, Column, Manifest, shard_name
from lightning_kan.data.io.table import Columns, CsvOptions, Table
from lightning_kan.data.shards.survey import ColumnSurvey

SHARD_BYTES = 1 << 32
_LOCK, _PARTIAL = ".lock", ".partial"
_UNFINISHED = re.compile(rf"rows-\d+\.npy|{re.escape(VERBATIM)}")

Kinds = Callable[[Table], Sequence[Column | None]]
"""A function of the first chunk that gives what is known of each column: its kind, and its size and style."""
_Create = Callable[[str], IO[bytes]]
"""Opens the folder's file of this name for writing."""


def convert(
    source: str | Any,
    destination: str | os.PathLike[str],
    *,
    dtype: Literal["float32", "float16"] = "float32",
    id_column: str | int | None = None,
    text_columns: Columns = (),
    ignore_columns: Columns = (),
    csv: CsvOptions | None = None,
) -> int:
    """Write a table as memory-mapped shards, which train at any size, and return the number of rows.

    The folder can be read only once it is whole. The target is chosen later, when the shards are read.

    Args:
        source: Anything that `TableDataModule` reads.
        destination: A folder that is empty or does not exist yet, on this machine or at any fsspec URL.
        dtype: How numbers are stored. float16 halves the size, and keeps about three digits of a column's spread.
        id_column: A column to keep exactly as it is written, which is then no feature.
        text_columns: Columns to take as categories although they look like numbers or dates.
        ignore_columns: Columns to leave out.
        csv: Settles what a text file leaves ambiguous.

    Example:
        >>> import numpy as np
        >>> table = np.arange(12.0).reshape(4, 3)
        >>> convert(table, "shards", dtype="float16")
        4
    """
    if dtype not in ("float32", "float16"):
        raise DataError(f"dtype is {dtype!r}; give 'float32' or 'float16'")

    id_column, text_columns, ignore_columns = as_builtins((id_column, text_columns, ignore_columns))
    opened, folder = open_source(source, csv), as_path(destination)
    stored = Manifest.read(as_path(source)).columns if opened.converted else []
    earlier = {column.name: column for column in stored}

    def kinds(table: Table) -> list[Column | None]:
        return [*map((earlier | chosen_kinds(table, text_columns, ignore_columns, id_column)).get, table.names)]

    if not isinstance(folder, Path):
        return _upload_shards(opened, folder, str(dtype), kinds)
    if (folder := folder.resolve()).is_file():
        raise _occupied(destination)
    with _locked(folder):
        if set(os.listdir(folder)) - {_LOCK, _PARTIAL, "lost+found"}:
            raise _occupied(destination)
        return write_shards(opened, folder, str(dtype), kinds)


def _occupied(destination: object) -> DataError:
    return DataError(f"{str(destination)!r} exists and is not an empty folder; remove it, or choose another")


def chosen_kinds(table: Table, text: Columns, ignored: Columns, id_column: str | int | None) -> dict[str, Column]:
    ids = table.select(() if id_column is None else id_column, "id_column")
    return {
        **{name: Column(name, "text") for name in table.select(text, "text_columns")},
        **{name: Column(name, "omitted") for name in table.select(ignored, "ignore_columns")},
        **{name: Column(name, "id") for name in ids},
    }


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes `folder`, and waits for any other process that is writing it. A new one that stays empty is removed."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK):
            yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink(missing_ok=True)
            if is_new:
                folder.rmdir()


def write_shards(
    source: Source,
    folder: Path,
    dtype: str,
    kinds: Kinds,
    max_categories: int = 64,
    make_room: Callable[[int], None] = lambda _: None,
) -> int:
    """Writes a source as shards into a folder that nobody else writes. The manifest, which makes them a table, is last.

    `make_room` is told how many bytes the rows need, before any are written.
    """
    partial = folder / _PARTIAL
    shutil.rmtree(partial, ignore_errors=True)  # Left by a conversion that was killed.
    manifest, surveys = _survey(source, dtype, kinds, max_categories)
    make_room(needed := manifest.rows * manifest.record.itemsize)
    if needed > (free := shutil.disk_usage(folder).free):
        raise DataError(
            f"the shards need {needed / 1e9:.1f} GB, but {str(folder)!r} has {free / 1e9:.1f} GB free; "
            "convert the table to another disk, or as float16"
        )
    try:
        partial.mkdir(parents=True)
        _write(source, lambda name: (partial / name).open("wb"), manifest, surveys)
        (partial / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
        for path in partial.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        for path in sorted(partial.iterdir(), key=lambda path: path.name == MANIFEST):
            path.rename(folder / path.name)
    except OSError as error:
        raise OSError(error.errno, f"could not write {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return manifest.rows


def _upload_shards(source: Source, folder: AnyPath, dtype: str, kinds: Kinds) -> int:
    """Streams a source as shards to a remote folder, with nothing on local disk.

    An object store has no locks, and renames by copying. So the rows go straight to their own names, where they mean
    nothing without the manifest. A claim in `.partial` marks them as unfinished, and as this conversion's own.
    """
    assert not isinstance(folder, Path)
    partial, store = folder / _PARTIAL, folder.fs
    claim = partial / uuid.uuid4().hex

    def names() -> set[str]:
        store.invalidate_cache()
        return {path.name for path in folder.iterdir()} if folder.is_dir() else set()

    def create(name: str) -> IO[bytes]:
        store.invalidate_cache()
        if not claim.exists():
            raise DataError(f"another conversion has taken over {str(folder)!r}; give each its own folder")
        # Alone in the folder, the Parquet file would be read as a table.
        return ((partial if name in (VERBATIM, MANIFEST) else folder) / name).open("wb")

    def clear() -> None:
        for name in filter(_UNFINISHED.fullmatch, names()):
            (folder / name).unlink()
        store.rm(partial.path, recursive=True)

    try:
        found = names()
        unfinished = {_PARTIAL, *filter(_UNFINISHED.fullmatch, found)} if _PARTIAL in found else set()
        if folder.is_file() or found - unfinished:
            raise _occupied(folder)
        if found:  # Left by a conversion that was killed.
            clear()
        for each in [*reversed(partial.parents), partial][1:]:  # Not the root, or a mistyped bucket would be made.
            each.mkdir(exist_ok=True)
        claim.write_bytes(b"")
        try:
            manifest, surveys = _survey(source, dtype, kinds, 64)
            _write(source, create, manifest, surveys)
            with create(MANIFEST) as file:
                file.write(manifest.to_json().encode())
            for name in [VERBATIM] * any(column.verbatim for column in manifest.columns) + [MANIFEST]:
                (partial / name).rename(folder / name)
        except BaseException:
            with suppress(Exception):  # If the store is out of reach, the next try clears it.
                if MANIFEST not in names() and claim.exists():
                    clear()
            raise
        store.rm(partial.path, recursive=True)
    except DataError:
        raise
    except Exception as error:  # Each store's client has exceptions of its own.
        raise OSError(f"could not write {folder}: {error}") from error
    return manifest.rows


def _progress(action: str, rows: int | None) -> Any:
    return tqdm(desc=action, total=rows, unit=" rows", unit_scale=True)


def _survey(source: Source, dtype: str, kinds: Kinds, max_categories: int) -> tuple[Manifest, list[ColumnSurvey]]:
    surveys: list[ColumnSurvey] = []
    rows, refusals, bar = 0, Refusals(), None
    with ExitStack() as stack:
        for chunk in source.chunks():
            if rows == 0:
                first, given = replace(chunk, read=lambda _: None), zip(chunk.names, kinds(chunk), strict=True)
                surveys = [ColumnSurvey(name, dtype, max_categories, known) for name, known in given]
            refusals.rows_before = rows
            for name, survey in zip(chunk.names, surveys, strict=True):
                try:
                    if name not in refusals:
                        survey.add(chunk)
                except DataError as error:
                    refusals.add(name, error)
            rows += chunk.rows
            if bar is not None:
                bar.update(chunk.rows)
            elif not refusals or rows > chunk.rows:  # A mistake in a small table gets its one line and no bar.
                (bar := stack.enter_context(_progress("Reading", source.rows))).update(rows)
    surveys, columns, taken = [survey.final for survey in surveys], [], Counter[str]()
    for name, survey in zip(first.names, surveys, strict=True):
        try:
            columns += [] if name in refusals else [survey.column()]
        except DataError as error:
            refusals.add(name, error)
    refusals.check()
    for column in columns:
        column.start = taken[column.part]
        taken[column.part] += len(column.offset) + (column.kind == "text")
    if taken.total() == 0:
        raise DataError(f"{source.origin} has no columns left to store; ignore fewer")
    manifest = Manifest(dtype, rows, 0, first.named, asdict(first.options), columns)
    manifest.shard_rows = max(1, SHARD_BYTES // manifest.record.itemsize)
    return manifest, surveys


def _write(source: Source, create: _Create, manifest: Manifest, surveys: list[ColumnSurvey]) -> None:
    import pyarrow.parquet as pq

    kept = {str(position): column.name for position, column in enumerate(manifest.columns) if column.verbatim}
    with ExitStack() as stack:
        bar, shards = stack.enter_context(_progress("Writing", manifest.rows)), _ShardWriter(create, manifest, stack)
        if kept:
            schema = pa.schema(dict.fromkeys(kept, pa.large_string()))
            file = stack.enter_context(create(VERBATIM))
            verbatim = pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True)
            stack.enter_context(verbatim)
        rows = 0
        for chunk in source.chunks():
            if (rows := rows + chunk.rows) > manifest.rows:
                break
            with after_rows(rows - chunk.rows):
                shards.write(_records(chunk, manifest, surveys))
                if kept:
                    verbatim.write_table(pa.table({key: as_text(chunk.column(name)) for key, name in kept.items()}))
            bar.update(chunk.rows)
    if rows != manifest.rows:
        raise DataError(f"{source.origin} changed while it was being converted; convert it again")
    for column, survey in zip(manifest.columns, surveys, strict=True):
        column.categories = list(survey.codes)


def _records(chunk: Table, manifest: Manifest, surveys: list[ColumnSurvey]) -> np.ndarray:
    records = np.zeros(chunk.rows, manifest.record)
    by_column = np.zeros(records["values"].shape, manifest.dtype, order="F")
    for column, survey in zip(manifest.columns, surveys, strict=True):
        if column.kind == "text":
            records["codes"][:, column.start] = survey.encode_text(chunk)
        elif column.wide:
            records["wide"][:, column.span] = survey.read(chunk)
        elif column.offset:
            values = survey.read(chunk)
            if column.is_scaled:
                values = values / np.array(column.scale) - np.divide(column.offset, column.scale)
            by_column[:, column.span] = values
    copy_slab(records["values"], by_column)
    return records


class _ShardWriter:
    def __init__(self, create: _Create, manifest: Manifest, stack: ExitStack) -> None:
        self._create, self._manifest = create, manifest
        self._open = stack.enter_context(ExitStack())
        self._file: IO[bytes]
        self._rows = 0

    def write(self, records: np.ndarray) -> None:
        manifest = self._manifest
        while len(records):
            number, within = divmod(self._rows, manifest.shard_rows)
            if within == 0:
                self._open.close()
                self._file = self._open.enter_context(self._create(shard_name(number)))
                shape = (min(manifest.shard_rows, manifest.rows - self._rows),)
                header = {"descr": np.lib.format.dtype_to_descr(records.dtype), "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(self._file, header)
                manifest.checksums.append(0)
            part, records = np.split(records, [manifest.shard_rows - within])
            data = part.view(np.uint8).data
            self._file.write(data)
            manifest.checksums[-1] = zlib.crc32(data, manifest.checksums[-1])
            self._rows += len(part)
