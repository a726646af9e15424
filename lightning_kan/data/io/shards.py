"""The shard format, and its reader. `data.shards` writes it and trains from it. A folder holds:

| File | Holds |
|---|---|
| `shards.json` | a `Manifest`, and the format version |
| `rows-00000.npy`, ... | a record for each row: numbers in `values` or float64 `wide`, and categories in `codes` |
| `verbatim.parquet` | as text, the columns that a record cannot hold exactly, such as ids |
| `aside.npy` | for a large table, records of a few columns that may be targets, which spare a pass over the rest |

The field names of `Manifest`, `Column` and `CsvOptions` are the keys of `shards.json`.
"""

import json
import mmap
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from lightning_kan._core.files import AnyPath
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.cache import cache_folder, cached_copy, digest, held, identity, read_bytes
from lightning_kan.data.io.table import CsvOptions, Table, marked_untyped, rows_in_a_chunk
from lightning_kan.data.io.values import Kind

FORMAT = 2
MANIFEST = "shards.json"
VERBATIM = "verbatim.parquet"
ASIDE = "aside.npy"
LARGE_BYTES = 1 << 26
"""From this size on, a pass over the rows is worth sparing."""
_NEAR_ROWS = 8


@dataclass
class Column:
    """How one column is stored.

    Attributes:
        name: Its name.
        kind: "text" is an index into `categories`, or -1 for an empty cell. "id" is stored only verbatim, and
            "omitted" not at all.
        start: Its place in a record's `values`, `codes` or `wide`.
        offset, scale: For each of its k values, the number is `offset + scale * stored`. NaN is a gap.
        single, style: As in `encoders.Numeric`.
        categories: The distinct cells of a text column, as written.
        verbatim: Whether `verbatim.parquet` has it too.
        wide: Whether it is stored in `wide`, as it is: it holds dates, or outliers that would blur the other values.
        reads_as: For a column that was typed as text, what the standard encoding takes it for, if not categories.
        typed: Whether the source gave the column a type, so that a word such as NA is no missing cell.
        placeholders: For numbers, how often each word that was read as a gap was written.
        empty: Whether it has no value at all, so that its kind is arbitrary.
        radius, gaps: Half the range of each of its values in all rows, and those that some rows lack. `radius` is empty
            where they were not recorded.
    """

    name: str
    kind: Kind | Literal["text", "id", "omitted"]
    start: int = 0
    offset: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    single: bool = False
    style: str | None = None
    categories: list[str] = field(default_factory=list)
    verbatim: bool = False
    wide: bool = False
    reads_as: Kind | None = None
    typed: bool = False
    placeholders: dict[str, int] = field(default_factory=dict)
    empty: bool = False
    radius: list[float] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        """How many places it takes in a record."""
        return len(self.offset) + (self.kind == "text")

    @property
    def is_scaled(self) -> bool:
        return any(self.offset) or any(scale != 1 for scale in self.scale)

    @property
    def is_exact(self) -> bool:
        return self.verbatim or not self.is_scaled

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.offset))

    @property
    def part(self) -> str:
        """The field of a record that holds it."""
        return "codes" if self.kind == "text" else "wide" if self.wide else "values"

    def numbers(self, records: np.ndarray) -> np.ndarray:
        """This column's values (n, k) in these records."""
        stored = records[self.part][:, self.span]
        if not self.is_scaled:
            return stored.astype(np.float64 if self.wide else np.float32)
        numbers: np.ndarray = stored * np.array(self.scale) + np.array(self.offset)
        return numbers


@dataclass
class Manifest:
    """A folder's `shards.json`. All shards but the last have `shard_rows` rows, and `checksums` are CRC-32s.

    Attributes:
        aside: The positions of the columns that `aside.npy` has too.
        lies_in: In the cache only: the path of a matrix that is the one shard. It has no checksum.
    """

    dtype: str
    rows: int
    shard_rows: int
    named: bool
    csv: dict[str, Any]
    columns: list[Column]
    checksums: list[int] = field(default_factory=list)
    aside: list[int] = field(default_factory=list)
    aside_checksums: list[int] = field(default_factory=list)
    lies_in: str | None = None

    def of_aside(self) -> "Manifest":
        """`aside.npy` as a table of one shard."""
        columns: list[Column] = []
        for column in (self.columns[position] for position in self.aside):
            columns.append(replace(column, start=sum(earlier.part == column.part for earlier in columns)))
        return Manifest(self.dtype, self.rows, self.rows, self.named, self.csv, columns, self.aside_checksums)

    @property
    def wide_values(self) -> int:
        return sum(len(column.offset) for column in self.columns if column.wide)

    @property
    def record(self) -> np.dtype:
        values = sum(len(column.offset) for column in self.columns if not column.wide)
        codes = sum(column.kind == "text" for column in self.columns)
        stored = np.dtype(self.dtype).newbyteorder("<")
        # Padded by hand, so that the codes and the next record are aligned.
        values += values * stored.itemsize % 4 // 2
        parts: list[Any] = [("values", stored, (values,)), ("codes", "<i4", (codes,))]
        return np.dtype(parts + [("wide", "<f8", (self.wide_values,))] * bool(self.wide_values))

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **vars(self)}, default=vars)

    @classmethod
    def read(cls, folder: AnyPath) -> Self:
        """Reads a folder's manifest. Raises DataError if it is damaged or of a newer format."""
        try:
            fields = json.loads(read_bytes(folder / MANIFEST))
            if (version := fields.pop("format")) <= FORMAT:
                return cls(**fields | {"columns": [Column(**column) for column in fields["columns"]]})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(folder / MANIFEST, str(error)) from error
        raise DataError(
            f"the shards in {str(folder)!r} have format {version}, but this version reads up to {FORMAT}; "
            "upgrade lightning-kan"
        )


def shard_name(number: int) -> str:
    return f"rows-{number:05d}.npy"


def note_as_checked(file: Path, checksum: int) -> None:
    """Remembers that a large file has this checksum, until it is changed or copied."""
    with suppress(OSError):  # With no cache to write to, it is checked each time.
        if file.stat().st_size >= LARGE_BYTES:
            (note := _note_of(file, checksum)).parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def _blocks_read() -> int:
    """How much this process has read from disks so far."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _note_of(file: Path, checksum: int) -> Path:
    return cache_folder() / "checked" / digest(identity(file), file.stat().st_ctime_ns, checksum)


def _damaged(path: AnyPath, cause: str) -> DataError:
    return DataError(f"{str(path)!r} is missing, truncated or damaged ({cause}); copy or convert the table again")


class Records:
    """A folder's memory-mapped rows, pickled as its path. A missing or cut shard raises DataError at first use.

    A remote file is fetched when it is first read. The copies that are kept travel in a pickle, so that every worker
    reads the bytes that were checked, whatever becomes of the remote ones.
    """

    is_cold = False
    """Whether the last rows came from the disk."""

    def __init__(self, folder: AnyPath, manifest: Manifest, name: str | None = None) -> None:
        """`name` is that of the only file, where that is not a shard's own."""
        if sys.byteorder != "little":  # The kernels take the records' bytes as they lie.
            raise DataError("shards cannot be read on a big-endian machine; give their source, with stream=False")
        self.folder = held(folder.absolute()) if isinstance(folder, Path) else folder
        self.rows = manifest.rows
        self.dtype = manifest.record
        self._shard_rows = manifest.shard_rows
        self._checksums = manifest.checksums
        self._name = name
        self._matrix = None if manifest.lies_in is None else Path(manifest.lies_in)
        self._verified: dict[int, Path] = {} if self._matrix is None else {0: self._matrix}
        """The local file of each shard that has passed its checksum and is kept."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_shards", "_starts")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        files = state["_verified"] if isinstance(state["_verified"], dict) else {}  # An earlier release kept a flag.
        vars(self).update(
            {"_name": None, "_matrix": None} | state,
            _verified={number: file for number, file in files.items() if file.exists()},
        )

    def addresses(self, rows: np.ndarray) -> np.ndarray:
        """Where each row's record lies in this process's memory, for as long as this object lives."""
        if len(rows) and not (rows.min() >= 0 and rows.max() < self.rows):
            raise IndexError(f"the shards have {self.rows} rows, but rows {rows.min()} to {rows.max()} were asked for")
        rows, size = rows.astype(np.int64, copy=False), self.dtype.itemsize
        zeros = self._starts - np.arange(len(self._starts)) * self._shard_rows * size  # Where row 0 would be for each.
        addresses: np.ndarray = zeros.take(rows // self._shard_rows) + rows * size
        return addresses

    @contextmanager
    def fetching(self, rows: np.ndarray) -> Iterator[None]:
        """Surrounds the reading of scattered runs of rows. While those come from the disk, all are asked for at once.

        The system would wait for each in turn, and read its neighbours too.
        """
        before = _blocks_read()
        if self.is_cold and len(rows) and rows.min() >= 0 and rows.max() < self.rows:
            self.ask_for(rows)
        yield
        self.is_cold = _blocks_read() > before

    def ask_for(self, rows: np.ndarray) -> bool:
        """Has the system start on these scattered runs of rows. Returns whether any has to come from the disk."""
        before, breaks = _blocks_read(), np.flatnonzero(abs(np.diff(rows) - _NEAR_ROWS / 2) > _NEAR_ROWS / 2)
        self.read_ahead(rows[np.append(0, breaks + 1)], rows[np.append(breaks, -1)])
        return _blocks_read() > before

    def read_ahead(self, firsts: np.ndarray, lasts: np.ndarray) -> None:
        """Asks the system to start reading these runs of rows from the disk, and returns at once."""
        if not hasattr(mmap, "MADV_WILLNEED"):
            return
        size, page, shards = self.dtype.itemsize, mmap.PAGESIZE, self._shards
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            memory, records = shards[first // self._shard_rows]
            start = len(memory) - records.nbytes + first % self._shard_rows * size
            memory.madvise(mmap.MADV_WILLNEED, start - start % page, start % page + (last - first + 1) * size)

    def blocks(self, *, keep: bool = True) -> Iterator[np.ndarray]:
        """Yields all records in order. Raises DataError at the end of a shard that is damaged.

        Without `keep`, the cache may drop each remote shard's copy once it has been read.
        """
        if isinstance(self.folder, Path):  # Looking costs nothing, so a missing shard is found before a long pass.
            for number in self._numbers:
                self._map(number, self._file(number))
        return (block for number in self._numbers for block in self._blocks_of(number, keep))

    def verify(self) -> None:
        if len(self._verified) < len(self._numbers):
            for _ in self.blocks():  # Those that were checked before are not touched.
                pass

    def damaged(self, file: Path, cause: str) -> DataError:
        """The error for one of the folder's files. A copy is removed, since the fault may be in the copy alone."""
        if not isinstance(self.folder, Path):
            file.unlink(missing_ok=True)
        return _damaged(self.folder / file.name, cause)

    @property
    def _numbers(self) -> range:
        return range(-(-self.rows // self._shard_rows))

    def _file(self, number: int) -> Path:
        return self._matrix or cached_copy(self.folder / (self._name or shard_name(number)))

    def _blocks_of(self, number: int, keep: bool) -> Iterator[np.ndarray]:
        file = self._verified[number] if number in self._verified else self._file(number)
        records, step, checksum = self._map(number, file)[1], rows_in_a_chunk(self.dtype.itemsize // 4), 0
        verified = number in self._verified or os.path.exists(_note_of(file, self._checksums[number]))
        for start in range(0, len(records), step):
            block = records[start : start + step]
            if not verified:
                checksum = zlib.crc32(block.view(np.uint8).data, checksum)
                if start + step >= len(records) and checksum != self._checksums[number]:
                    raise self.damaged(file, "its checksum has changed")
            yield block
        if not verified:
            note_as_checked(file, checksum)
        if keep or isinstance(self.folder, Path):
            self._verified[number] = file

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([records.ctypes.data for _, records in self._shards], np.int64)

    @cached_property
    def _shards(self) -> list[tuple[mmap.mmap, np.ndarray]]:
        self.verify()
        return [self._map(number, self._verified[number]) for number in self._numbers]

    def _map(self, number: int, path: Path) -> tuple[mmap.mmap, np.ndarray]:
        rows = min(self._shard_rows, self.rows - number * self._shard_rows)
        try:
            with path.open("rb") as file:
                is_short = np.lib.format.read_magic(file) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
                shape, _, dtype = header(file)
                memory, start = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell()
        except (OSError, ValueError, SyntaxError, TokenError) as error:
            raise self.damaged(path, str(error)) from error
        expected = start + rows * self.dtype.itemsize
        values = self.dtype["values"]
        layout = ((rows,), self.dtype) if self._matrix is None else ((rows, *values.shape), values.base)
        if (shape, dtype, len(memory)) != (*layout, expected):
            raise self.damaged(path, f"it should hold {rows:,} rows in {expected:,} bytes, and has {len(memory):,}")
        return memory, np.frombuffer(memory, self.dtype, rows, start)


class Store:
    """A folder of shards as a table. Reading a column takes a pass over all the rows, so read several together."""

    def __init__(self, folder: AnyPath) -> None:
        self.manifest = Manifest.read(folder)
        self.records = Records(folder, self.manifest)
        self._origin = repr(str(folder))
        self._names = [column.name for column in self.manifest.columns]
        self._categories = [pa.array(column.categories, pa.large_string()) for column in self.manifest.columns]

    def whole(self) -> "StoredTable":
        loaded: dict[int, pa.ChunkedArray] = {}

        def read(position: int) -> pa.ChunkedArray:
            return loaded[position] if position in loaded else self.columns([position])[position]

        manifest, options = self.manifest, CsvOptions(**self.manifest.csv)
        return StoredTable(
            self._origin, self._names, manifest.rows, read, manifest.named, True, options, store=self, loaded=loaded
        )

    def chunks(self) -> Iterator[Table]:
        options = CsvOptions(**self.manifest.csv)
        for block, verbatim in self._blocks(self.records, range(len(self._names)), keep=False):
            read = partial(self._decode, self.manifest.columns, block, verbatim)
            yield Table(self._origin, self._names, len(block), read, self.manifest.named, True, options)

    def columns(self, positions: Sequence[int]) -> dict[int, pa.ChunkedArray]:
        parts: dict[int, list[pa.Array]] = {position: [] for position in positions}
        records, columns = self.records, self.manifest.columns
        if {*positions} <= {*self.manifest.aside}:
            records, columns = Records(records.folder, aside := self.manifest.of_aside(), ASIDE), [*columns]
            for position, moved in zip(self.manifest.aside, aside.columns, strict=True):
                columns[position] = moved
        for block, verbatim in self._blocks(records, positions, keep=True):
            for position, column in parts.items():
                column.append(self._decode(columns, block, verbatim, position))
        return {position: pa.chunked_array(column) for position, column in parts.items()}

    def _decode(self, columns: list[Column], block: np.ndarray, verbatim: pa.Table | None, position: int) -> pa.Array:
        column = columns[position]
        as_it_was = (lambda cells: cells) if column.typed else marked_untyped
        if column.verbatim and verbatim is not None:
            return as_it_was(verbatim.column(str(position)).combine_chunks())
        if column.kind == "omitted":
            raise DataError(f"column {column.name!r} was left out of {self._origin}; convert the table again with it")
        if column.kind == "text":
            codes, categories = block["codes"][:, column.start].copy(), self._categories[position]
            if codes.max() >= len(categories):
                self.records.verify()
            return as_it_was(pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), categories))
        values = pa.array(column.numbers(block).ravel())
        return pa.FixedSizeListArray.from_arrays(values, len(column.offset)) if column.kind == "vector" else values

    def _blocks(
        self, records: Records, positions: Sequence[int], *, keep: bool
    ) -> Iterator[tuple[np.ndarray, pa.Table | None]]:
        """Yields each block of records with the same rows of those of the columns that are kept verbatim."""
        import pyarrow.parquet as pq

        names = [str(position) for position in positions if self.manifest.columns[position].verbatim]
        if not names:
            yield from ((block, None) for block in records.blocks(keep=keep))
            return
        path = cached_copy(self.records.folder / VERBATIM)
        try:
            file = pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False)
            batches = file.iter_batches(columns=names, use_threads=False)
            ahead = pa.Table.from_batches([next(batches)])
            for block in records.blocks(keep=keep):
                while len(ahead) < len(block):
                    ahead = pa.concat_tables([ahead, pa.Table.from_batches([next(batches)])])
                yield block, ahead[: len(block)]
                ahead = ahead[len(block) :]
        except (pa.ArrowException, OSError, StopIteration) as error:
            raise self.records.damaged(path, str(error).strip()) from error


@dataclass(frozen=True, kw_only=True)
class StoredTable(Table):
    """All the rows of a `Store`. Its names may be replaced, but its positions are those of the manifest."""

    store: Store
    loaded: dict[int, pa.ChunkedArray] = field(default_factory=dict)

    def preload(self, names: Sequence[str]) -> None:
        if wanted := [position for position in map(self.position, names) if position not in self.loaded]:
            self.loaded.update(self.store.columns(wanted))

    def stored(self, name: str) -> Column:
        return self.store.manifest.columns[self.position(name)]
