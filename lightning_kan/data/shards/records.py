"""The mapped records of a folder of shards."""

import mmap
import sys
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from lightning_kan.data.errors import DataError
from lightning_kan.data.io.table import rows_in_a_chunk
from lightning_kan.data.shards.format import Manifest, damaged, shard_name


class Records:
    """Pickles as the folder's path. A shard that is missing or of the wrong size raises DataError at first use."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if sys.byteorder != "little":  # The kernels take the records' bytes as they lie.
            raise DataError("shards cannot be read on a big-endian machine; give their source, with stream=False")
        self.folder = folder.absolute()
        self.rows = manifest.rows
        self.dtype = manifest.record
        self._shard_rows = manifest.shard_rows
        self._checksums = manifest.checksums
        self._verified = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_shards", "_starts")}

    def addresses(self, rows: np.ndarray) -> np.ndarray:
        """Where each row's record lies in this process's memory, for as long as this object lives."""
        if len(rows) and not (rows.min() >= 0 and rows.max() < self.rows):
            raise IndexError(f"the shards have {self.rows} rows, but rows {rows.min()} to {rows.max()} were asked for")
        shards, within = np.divmod(rows.astype(np.int64, copy=False), self._shard_rows)
        addresses: np.ndarray = self._starts[shards] + within * self.dtype.itemsize
        return addresses

    def gather(self, addresses: np.ndarray, first: str) -> np.ndarray:
        """A copy of the records at these addresses, with their fields from `first` on."""
        from lightning_kan.data.shards import kernels

        assert self.dtype.names is not None
        assert self.dtype.fields is not None
        names = self.dtype.names[self.dtype.names.index(first) :]
        copied = np.empty(len(addresses), [(name, self.dtype[name]) for name in names])
        words = copied.view(np.int32).reshape(len(addresses), copied.itemsize // 4)
        kernels.copy_words(addresses + self.dtype.fields[first][1], words)
        return copied

    def read_ahead(self, firsts: np.ndarray, lasts: np.ndarray) -> None:
        """Asks the system to start reading these runs of rows from the disk, and returns at once."""
        if not hasattr(mmap, "MADV_WILLNEED"):
            return
        size, page, shards = self.dtype.itemsize, mmap.PAGESIZE, self._shards
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            memory, records = shards[first // self._shard_rows]
            start = len(memory) - records.nbytes + first % self._shard_rows * size
            memory.madvise(mmap.MADV_WILLNEED, start - start % page, start % page + (last - first + 1) * size)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields all records in order. The first whole pass raises DataError at the end of a shard that is damaged."""
        step = rows_in_a_chunk(self.dtype.itemsize // 4)
        for number, (_, records) in enumerate(self._shards):
            checksum = 0
            for start in range(0, len(records), step):
                block = records[start : start + step]
                if not self._verified:
                    checksum = zlib.crc32(block.view(np.uint8).data, checksum)
                    if start + step >= len(records) and checksum != self._checksums[number]:
                        raise damaged(self.folder / shard_name(number), "its checksum has changed")
                yield block
        self._verified = True

    def verify(self) -> None:
        if not self._verified:
            for _ in self.blocks():
                pass

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([records.ctypes.data for _, records in self._shards], np.int64)

    @cached_property
    def _shards(self) -> list[tuple[mmap.mmap, np.ndarray]]:
        firsts = range(0, self.rows, self._shard_rows)
        return [self._map(number, min(self._shard_rows, self.rows - first)) for number, first in enumerate(firsts)]

    def _map(self, number: int, rows: int) -> tuple[mmap.mmap, np.ndarray]:
        path = self.folder / shard_name(number)
        try:
            with path.open("rb") as file:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                memory, start = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell()
        except (OSError, ValueError, SyntaxError, TokenError) as error:
            raise damaged(path, str(error)) from error
        expected = start + rows * self.dtype.itemsize
        if (shape, dtype, len(memory)) != ((rows,), self.dtype, expected):
            raise damaged(path, f"it should hold {rows:,} rows in {expected:,} bytes, and has {len(memory):,}")
        return memory, np.frombuffer(memory, self.dtype, rows, start)
