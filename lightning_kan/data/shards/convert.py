"""Converts any table to a folder of shards, which can be read only once it is whole."""

import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

from filelock import FileLock

from lightning_kan._core.files import AnyPath, as_path
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan.data.errors import DataError
from lightning_kan.data.io import Source, open_source
from lightning_kan.data.io.manifest import ASIDE, MANIFEST, PIECES, VERBATIM, Column, Manifest
from lightning_kan.data.io.mapped import Records
from lightning_kan.data.io.table import Columns, CsvOptions, Table
from lightning_kan.data.shards.one_pass import write_in_one_pass
from lightning_kan.data.shards.two_passes import write_in_two_passes
from lightning_kan.data.shards.writing import Create, Kinds

_LOCK, _PARTIAL = ".lock", ".partial"
_SECONDS_BETWEEN_FLUSHES = 0.1
_UNFINISHED = re.compile(rf"rows-\d+\.npy|{re.escape(VERBATIM)}|{re.escape(ASIDE)}|{re.escape(PIECES)}")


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

    def prepare(manifest: Manifest) -> None:
        shutil.rmtree(partial, ignore_errors=True)
        make_room(needed := manifest.rows * (manifest.record.itemsize + manifest.of_aside().record.itemsize))
        if needed > (free := shutil.disk_usage(folder).free):
            raise DataError(
                f"the shards need {needed / 1e9:.1f} GB, but {str(folder)!r} has {free / 1e9:.1f} GB free; "
                "convert the table to another disk, or as float16"
            )
        partial.mkdir(parents=True)

    try:
        manifest = _write(source, lambda name: _flushing(partial / name), dtype, kinds, max_categories, prepare)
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
    Records(folder, manifest).trust()
    return manifest.rows


@contextmanager
def _flushing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a new file whose bytes go to the disk meanwhile. The system would keep gigabytes for the last `fsync`."""
    ended = threading.Event()

    def flush() -> None:
        while not ended.wait(_SECONDS_BETWEEN_FLUSHES):
            os.fsync(file.fileno())

    with path.open("wb") as file, ThreadPoolExecutor(1) as thread:
        flushes = thread.submit(flush)
        try:
            yield file
        finally:
            ended.set()
        flushes.result()  # A disk reports a failed write only once.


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

    def check_claim() -> None:
        store.invalidate_cache()
        if not claim.exists():
            raise DataError(f"another conversion has taken over {str(folder)!r}; give each its own folder")

    def create(name: str) -> IO[bytes]:
        check_claim()
        # Alone in the folder, the Parquet file would be read as a table.
        return ((partial if name in (VERBATIM, MANIFEST) else folder) / name).open("wb")

    def clear_rows() -> None:
        for name in filter(_UNFINISHED.fullmatch, names()):
            (folder / name).unlink()

    def prepare(manifest: Manifest) -> None:
        check_claim()
        clear_rows()

    def clear() -> None:
        clear_rows()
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
            manifest = _write(source, create, dtype, kinds, 64, prepare)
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


def _write(
    source: Source, create: Create, dtype: str, kinds: Kinds, max_categories: int, prepare: Callable[[Manifest], None]
) -> Manifest:
    """`prepare` is called before each attempt writes anything, and must clear what an earlier one left."""
    arguments = source, create, dtype, kinds, max_categories, prepare
    return write_in_one_pass(*arguments) or write_in_two_passes(*arguments)
