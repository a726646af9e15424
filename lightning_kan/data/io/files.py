"""The files that a path, URL, folder or glob stands for, and their bytes after any decompression."""

import difflib
import glob
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.compression import compr

from lightning_kan._core.files import AnyPath
from lightning_kan.data.errors import DataError, quoted

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_IN_A_FOLDER = ((".parquet", ".pq"), (".arrow", ".feather", ".ipc"), (".orc",))
_HEAD_BYTES, _SAMPLE_BYTES = 1 << 16, 1 << 22


@dataclass(frozen=True)
class File:
    """One file, which can be opened again and again.

    Attributes:
        head: Its first bytes, after decompression.
        size: Its bytes, after decompression. For a compressed file that is an estimate, on the high side.
        compression: What it was unpacked from, if anything.
        members: The names of the files in it, if it is a zip archive that was left packed.
    """

    path: AnyPath
    opener: Callable[[], AbstractContextManager[IO[bytes]]]
    head: bytes
    size: int
    compression: str | None = None
    members: list[str] = field(default_factory=list)

    @property
    def origin(self) -> str:
        return repr(str(self.path))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield its bytes. A failure to read or decompress them, within the block too, raises DataError."""
        try:
            with self.opener() as stream:
                yield stream
        except Exception as error:
            if not isinstance(error, EOFError | OSError | zlib.error | lzma.LZMAError | zipfile.BadZipFile) and (
                type(error).__name__ != "ZstdError"  # Its module depends on the version of Python.
            ):
                raise
            problem = f"is a truncated or damaged {self.compression} file" if self.compression else "could not be read"
            raise DataError(f"{self.origin} {problem} ({error}); copy it again") from error


def open_file(path: AnyPath) -> File:
    """Open a file, and unpack it if it is compressed, whatever its name. A zip archive must hold one data file."""

    def opener() -> IO[bytes]:
        return path.open("rb") if isinstance(path, Path) else path.open("rb", block_size=_SAMPLE_BYTES)

    with opener() as stream:
        head = stream.read(_HEAD_BYTES if path.is_file() else -1)
    if path.is_file():
        file = File(path, opener, head, path.stat().st_size)
    else:  # A pipe can be read only once.
        file = File(path, lambda: io.BytesIO(head), head[:_HEAD_BYTES], len(head))
    if head.startswith(b"PK\x03\x04"):
        return _unzipped(file)
    name = next((name for name, start in _COMPRESSIONS.items() if re.match(start, head)), None)
    return file if name is None else _unpacked(file, name)


def _unzipped(file: File) -> File:
    try:
        with file.opener() as stream, zipfile.ZipFile(stream) as archive:
            members = [each for each in archive.infolist() if not each.is_dir() and _is_data(each.filename)]
    except zipfile.BadZipFile as error:
        problem = "a truncated or damaged workbook" if file.path.suffix.lower() == ".xlsx" else "truncated or damaged"
        raise DataError(
            f"{file.origin} is {problem}; it starts as Excel, npz and zip files do. Save it again"
        ) from error
    if len(members) != 1 or members[0].filename.endswith(".npy"):
        return replace(file, members=[each.filename for each in members])
    if members[0].flag_bits & 1:
        raise DataError(f"{file.origin} is an encrypted zip archive; unpack it")
    return _unpacked(file, "zip", filename=members[0].filename)


def _unpacked(packed: File, compression: str, **options: Any) -> File:
    @contextmanager
    def opener() -> Iterator[IO[bytes]]:
        with packed.opener() as raw, compr[compression](raw, mode="rb", **options) as stream:
            yield stream

    file = replace(packed, opener=opener, compression=compression)
    with replace(file, opener=packed.opener).open() as raw, compr[compression](raw, mode="rb", **options) as stream:
        sample = stream.read(_SAMPLE_BYTES)
        size = len(sample) if len(sample) < _SAMPLE_BYTES else packed.size * max(4, 2 * len(sample) // raw.tell())
    return replace(file, head=sample[:_HEAD_BYTES], size=size)


def find_files(path: AnyPath) -> dict[AnyPath, dict[str, str | None]]:
    """Return the files, with `part-2` before `part-10`, and for each the columns in folder names such as `split=train`.

    A folder stands for its Parquet files at any depth, or else its Arrow or ORC files. Raises DataError for no files.
    """
    if path.exists() and not path.is_dir():
        return {path: {}}
    import pyarrow.dataset as ds

    system, name = (
        (fsspec.filesystem("file"), path.absolute().as_posix()) if isinstance(path, Path) else (path.fs, path.path)
    )
    if path.is_dir():
        root, found = path, ds.dataset(name, pa.schema([]), filesystem=system, ignore_prefixes=[]).files
    elif glob.has_magic(name):
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)) or parent.is_dir())
        pattern = "/".join(path.parts[len(root.parts) :])
        name = glob.escape(top := name.removesuffix(pattern).rstrip("/"))
        found = [
            each for each, info in system.glob(f"{name}/{pattern}", detail=True).items() if info["type"] != "directory"
        ]
        name = top
    else:
        beside = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        close = difflib.get_close_matches(path.name, beside, n=1)
        advice = f"did you mean {str(path.with_name(close[0]))!r}?" if close else "check the path"
        raise DataError(f"file '{path}' not found; {advice}")
    names = [*filter(_is_data, (each.removeprefix(name).lstrip("/") for each in found))]
    if root is path:
        names = _tables_among(names, root)
    elif not names:
        raise DataError(f"no file matches '{path}'; check the pattern")
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(24), name))
    keys = [*dict.fromkeys(key for name in names for key in re.findall(r"([^/=]+)=[^/]*/", name))]
    hive = ds.partitioning(pa.schema([(unquote(key), pa.string()) for key in keys]), flavor="hive")
    return {root / name: _in_order(ds.get_partition_keys(hive.parse(name)), hive.schema.names) for name in names}


def _in_order(cells: dict[str, str | None], names: list[str]) -> dict[str, str | None]:
    return {name: cells[name] for name in names if name in cells}


def _tables_among(names: list[str], folder: AnyPath) -> list[str]:
    def is_table(name: str, suffixes: tuple[str, ...]) -> bool:
        # Hive and Athena give their Parquet files no suffix.
        return name.lower().endswith(suffixes) or (".pq" in suffixes and _starts_as_parquet(folder / name))

    for suffixes in _IN_A_FOLDER:
        if tables := [name for name in names if is_table(name, suffixes)]:
            return tables
    raise DataError(
        f"'{folder}' is a folder with no Parquet, Arrow or ORC files and no finished shards (it holds "
        f"{quoted(sorted(each.name for each in folder.iterdir())) or 'nothing'}); "
        "name one file, or give a glob such as '*.csv'"
    )


def _starts_as_parquet(path: AnyPath) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"PAR1"


def _is_data(name: str) -> bool:
    # Spark and macOS mark their own files, such as _SUCCESS, .crc and __MACOSX, in this way.
    return not any(part.startswith((".", "_")) and "=" not in part for part in name.split("/"))
