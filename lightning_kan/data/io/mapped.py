"""The records of a folder of shards, mapped into memory and verified."""

import mmap
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from lightning_kan._core.files import AnyPath
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.cache import cached_copy, held
from lightning_kan.data.io.manifest import PIECES, Manifest, damaged, is_large, shard_name
from lightning_kan.data.io.pieces import have_their_sums, note_of, shared_flags
from lightning_kan.data.io.table import rows_in_a_chunk

_NEAR_ROWS = 8
_MAPPED = "_shards", "_starts", "_sums", "_is_checked"


def _note_as_checked(file: Path, checksum: int) -> None:
    """Remembers that a large file has this checksum, until it is changed or copied."""
    with suppress(OSError):  # With no cache to write to, it is checked each time.
        if is_large(file.stat().st_size):
            (note := note_of([file], [checksum])).parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def _blocks_read() -> int:
    """How much this process has read from disks so far."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class Records:
    """A folder's memory-mapped rows, pickled as its path. A missing or cut shard raises DataError at first use.

    A remote file is fetched when it is first read. The copies that are kept travel in a pickle, so that every worker
    reads the bytes that were checked, whatever becomes of the remote ones. A table with pieces is verified as it is
    read, and any other whole at its first use.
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
        self._piece_rows, self._pieces = manifest.piece_rows, manifest.pieces
        self._sums_file: Path | None = None
        self._discarded: list[Any] = []
        """Maps that are no longer used, into which an address may still point."""
        self._name = name
        self._matrix = None if manifest.lies_in is None else Path(manifest.lies_in)
        self._verified: dict[int, Path] = {} if self._matrix is None else {0: self._matrix}
        """The local file of each shard that is kept. Unless it has pieces, it has passed its checksum."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _MAPPED} | {"_discarded": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_lost_files()

    def _forget_lost_files(self) -> None:
        self._verified = {number: file for number, file in self._verified.items() if file.exists()}

    def addresses(self, rows: np.ndarray) -> np.ndarray:
        """Where each row's record lies in this process's memory, for as long as this object lives."""
        if len(rows) and not (rows.min() >= 0 and rows.max() < self.rows):
            raise IndexError(f"the shards have {self.rows} rows, but rows {rows.min()} to {rows.max()} were asked for")
        rows, size = rows.astype(np.int64, copy=False), self.dtype.itemsize
        if self._is_checked is not None:
            self._check_pieces_of(rows, self._is_checked)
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
        if self._is_checked is not None:  # Verifying a row reads all of its piece.
            firsts, lasts = firsts - firsts % self._piece_rows, lasts + -(lasts + 1) % self._piece_rows
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            memory, records = shards[first // self._shard_rows]
            start = len(memory) - records.nbytes + first % self._shard_rows * size
            memory.madvise(mmap.MADV_WILLNEED, start - start % page, start % page + (last - first + 1) * size)

    def blocks(self, *, keep: bool = True) -> Iterator[np.ndarray]:
        """Yields all records in order. Raises DataError for a damaged shard, at the latest at its end.

        Without `keep`, the cache may drop each remote shard's copy once it has been read.
        """
        if isinstance(self.folder, Path):  # Looking costs nothing, so a missing shard is found before a long pass.
            for number in self._numbers:
                self._map(number, self._file(number))
        return (block for number in self._numbers for block in self._blocks_of(number, keep))

    def verify(self) -> None:
        """Fetches the shards and checks their sizes. Those that have no pieces are verified whole."""
        if len(self._verified) == len(self._numbers):
            return
        if not self._piece_rows:
            for _ in self.blocks():  # Those that were checked before are not touched.
                pass
            return
        for number in self._numbers:
            self._map(number, file := self._verified.get(number) or self._file(number))
            self._verified[number] = file
        _ = self._sums

    def trust(self) -> None:
        """Notes that every piece is sound, as whoever has just written them knows."""
        if self._is_checked is not None:
            self._is_checked[:] = True

    def damaged(self, file: Path, cause: str) -> DataError:
        """The error for one of the folder's files. A copy is removed, since the fault may be in the copy alone."""
        if not isinstance(self.folder, Path):
            file.unlink(missing_ok=True)
            self._forget_lost_files()
            self._discarded += [vars(self).pop(name, None) for name in _MAPPED]
        return damaged(self.folder / file.name, cause)

    @property
    def _numbers(self) -> range:
        return range(-(-self.rows // self._shard_rows))

    def _file(self, number: int) -> Path:
        return self._matrix or cached_copy(self.folder / (self._name or shard_name(number)))

    def _blocks_of(self, number: int, keep: bool) -> Iterator[np.ndarray]:
        file = self._verified[number] if number in self._verified else self._file(number)
        records, step = self._map(number, file)[1], rows_in_a_chunk(self.dtype.itemsize // 4)
        yield from (self._checked_by_piece if self._piece_rows else self._checked_whole)(number, file, records, step)
        if keep or isinstance(self.folder, Path):
            self._verified[number] = file

    def _checked_whole(self, number: int, file: Path, records: np.ndarray, step: int) -> Iterator[np.ndarray]:
        verified, checksum = number in self._verified or os.path.exists(note_of([file], [self._checksums[number]])), 0
        for start in range(0, len(records), step):
            block = records[start : start + step]
            if not verified:
                checksum = zlib.crc32(block.view(np.uint8).data, checksum)
                if start + step >= len(records) and checksum != self._checksums[number]:
                    raise self.damaged(file, "its checksum has changed")
            yield block
        if not verified:
            _note_as_checked(file, checksum)

    def _checked_by_piece(self, number: int, file: Path, records: np.ndarray, step: int) -> Iterator[np.ndarray]:
        size, first = self._piece_rows, number * self._shard_rows
        for start in range(0, len(records), step := step + -step % size):
            block = records[start : start + step]
            rows = np.arange(first + start, first + start + len(block), size)
            if not isinstance(self.folder, Path):  # The notes are of all shards, which would have to be fetched.
                self._check(number, file, records, rows // size)
            elif self._is_checked is not None:
                self._check_pieces_of(rows, self._is_checked)
            yield block

    def _check_pieces_of(self, rows: np.ndarray, is_checked: np.ndarray) -> None:
        pieces = rows // self._piece_rows
        if len(pieces := np.unique(pieces[~is_checked[pieces]])):
            numbers, starts = np.unique(pieces * self._piece_rows // self._shard_rows, return_index=True)
            for number, own in zip(numbers.tolist(), np.split(pieces, starts[1:]), strict=True):
                self._check(number, self._verified[number], self._shards[number][1], own)
            is_checked[pieces] = True

    def _check(self, number: int, file: Path, records: np.ndarray, pieces: np.ndarray) -> None:
        if not have_their_sums(records, number * self._shard_rows, self._piece_rows, self._sums, pieces):
            raise self.damaged(file, "its checksum has changed")

    @cached_property
    def _sums(self) -> np.ndarray:
        if self._sums_file is None or not self._sums_file.exists():
            self._sums_file = cached_copy(self.folder / PIECES)
        sums = self._mapped(self._sums_file, self._pieces, np.dtype("<u8"))[1]
        if zlib.crc32(sums.data) != self._checksums[0]:
            raise self.damaged(self._sums_file, "its checksum has changed")
        return sums

    @cached_property
    def _is_checked(self) -> np.ndarray | None:
        """For each piece, whether it has been verified on this machine. None where nothing is left to verify."""
        if not self._piece_rows:
            return None
        self._forget_lost_files()
        self.verify()
        flags = shared_flags(note_of([self._verified[each] for each in self._numbers], self._checksums), self._pieces)
        return None if flags.all() else flags

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([records.ctypes.data for _, records in self._shards], np.int64)

    @cached_property
    def _shards(self) -> list[tuple[mmap.mmap, np.ndarray]]:
        self.verify()
        return [self._map(number, self._verified[number]) for number in self._numbers]

    def _map(self, number: int, path: Path) -> tuple[mmap.mmap, np.ndarray]:
        return self._mapped(path, min(self._shard_rows, self.rows - number * self._shard_rows), self.dtype)

    def _mapped(self, path: Path, rows: int, record: np.dtype) -> tuple[mmap.mmap, np.ndarray]:
        try:
            with path.open("rb") as file:
                is_short = np.lib.format.read_magic(file) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
                shape, _, dtype = header(file)
                memory, start = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell()
        except (OSError, ValueError, SyntaxError, TokenError) as error:
            raise self.damaged(path, str(error)) from error
        expected = start + rows * record.itemsize
        values = self.dtype["values"]
        layout = ((rows,), record) if self._matrix is None else ((rows, *values.shape), values.base)
        if (shape, dtype, len(memory)) != (*layout, expected):
            raise self.damaged(path, f"it should hold {rows:,} rows in {expected:,} bytes, and has {len(memory):,}")
        return memory, np.frombuffer(memory, record, rows, start)
