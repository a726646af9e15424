"""Lays out a table's records, and writes them and the files beside them."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict
from typing import IO, Any

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from lightning_kan.data.errors import DataError
from lightning_kan.data.io import pieces
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.manifest import ASIDE, PIECES, VERBATIM, Column, Manifest, is_large, shard_name
from lightning_kan.data.io.table import Table

SHARD_BYTES = 1 << 32
_MOST_ASIDE, _BYTES_TO_ONE_ASIDE = 8, 64

Kinds = Callable[[Table], Sequence[Column | None]]
"""A function of the first chunk that gives what is known of each column: its kind, and its size and style."""
Opened = AbstractContextManager[IO[bytes]]
Create = Callable[[str], Opened]
"""Opens the folder's file of this name for writing."""


def progress(action: str, rows: int | None) -> Any:
    return tqdm(desc=action, total=rows, unit=" rows", unit_scale=True)


def laid_out(columns: list[Column], are_whole: Sequence[bool], first: Table, dtype: str, rows: int) -> Manifest:
    """Gives each column its place in a record. `are_whole` tells those that hold no fractions, as labels do not."""
    taken = Counter[str]()
    for column in columns:
        column.start = taken[column.part]
        taken[column.part] += column.size
    if taken.total() == 0:
        raise DataError(f"{first.origin} has no columns left to store; ignore fewer")
    manifest = Manifest(dtype, rows, 0, first.named, asdict(first.options), columns)
    manifest.shard_rows = max(1, SHARD_BYTES // (size := manifest.record.itemsize))
    if is_large(rows * size):
        # The target is not known yet. It, a split and weights are most often among the first or the last columns.
        single = [place for place, column in enumerate(columns) if column.size == 1]
        single.sort(key=lambda place: (not are_whole[place], min(place + 0.5, len(columns) - 1 - place)))
        manifest.aside = sorted(single[: min(_MOST_ASIDE, size // _BYTES_TO_ONE_ASIDE)])
        manifest.piece_rows = min(max(1, pieces.PIECE_BYTES // size), manifest.shard_rows)
        manifest.shard_rows -= manifest.shard_rows % manifest.piece_rows
    return manifest


class ArrayWriter:
    """Writes records into `.npy` files of `file_rows` each, and keeps their checksums."""

    def __init__(self, create: Callable[[int], Opened], rows: int, file_rows: int, stack: ExitStack) -> None:
        self.checksums: list[int] = []
        self._create, self._total, self._file_rows = create, rows, file_rows
        self._open = stack.enter_context(ExitStack())
        self._summing = stack.enter_context(ThreadPoolExecutor(1))
        self._file: IO[bytes]
        self._rows = 0

    def write(self, records: np.ndarray) -> None:
        while len(records):
            number, within = divmod(self._rows, self._file_rows)
            if within == 0:
                self._open.close()
                self._file = self._open.enter_context(self._create(number))
                shape = (min(self._file_rows, self._total - self._rows),)
                header = {"descr": np.lib.format.dtype_to_descr(records.dtype), "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(self._file, header)
            part, records = np.split(records, [self._file_rows - within])
            summed = self._summing.submit(self._sum, part, within == 0)
            self._file.write(part.view(np.uint8).data)
            summed.result()
            self._rows += len(part)

    def _sum(self, records: np.ndarray, begin_a_file: bool) -> None:
        self.checksums.append(zlib.crc32(records.view(np.uint8).data, 0 if begin_a_file else self.checksums.pop()))


class PieceWriter(ArrayWriter):
    """Writes shards that have a checksum for each piece, in place of one for each file."""

    def __init__(self, create: Callable[[int], Opened], manifest: Manifest, stack: ExitStack) -> None:
        super().__init__(create, manifest.rows, manifest.shard_rows, stack)
        self.sums, self._piece_rows = np.zeros(manifest.pieces, "<u8"), manifest.piece_rows

    def _sum(self, records: np.ndarray, begin_a_file: bool) -> None:
        pieces.add_to_sums(records, self._rows, self._piece_rows, self.sums)


class AsideWriter(ArrayWriter):
    """Writes the second copy of the columns that a manifest sets aside, given whole records."""

    def __init__(self, create: Create, manifest: Manifest, stack: ExitStack) -> None:
        super().__init__(lambda _: create(ASIDE), manifest.rows, manifest.rows, stack)
        self._columns, self._aside = [manifest.columns[place] for place in manifest.aside], manifest.of_aside()
        manifest.aside_checksums = self.checksums

    def write(self, records: np.ndarray) -> None:
        if self._columns:
            narrow = np.zeros(len(records), self._aside.record)
            for column, moved in zip(self._columns, self._aside.columns, strict=True):
                narrow[moved.part][:, moved.start] = records[column.part][:, column.start]
            super().write(narrow)


class ShardWriter:
    """Writes all of a folder but its manifest, which `finish` completes. `stack` closes the files."""

    def __init__(self, create: Create, manifest: Manifest, stack: ExitStack) -> None:
        import pyarrow.parquet as pq

        self._bar = stack.enter_context(progress("Writing", manifest.rows))
        self._create, self._manifest, self._aside = create, manifest, AsideWriter(create, manifest, stack)
        self._shards = (
            PieceWriter(self._create_shard, manifest, stack)
            if manifest.piece_rows
            else ArrayWriter(self._create_shard, manifest.rows, manifest.shard_rows, stack)
        )
        texts = manifest.record["codes"].shape[0] if manifest.piece_rows else 0
        self._counts = [np.zeros(0, np.int64)] * texts
        self._kept = {str(place): column.name for place, column in enumerate(manifest.columns) if column.verbatim}
        if self._kept:
            schema = pa.schema(dict.fromkeys(self._kept, pa.large_string()))
            file = stack.enter_context(create(VERBATIM))
            self._verbatim = pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True)
            stack.enter_context(self._verbatim)

    def write(self, chunk: Table, records: np.ndarray) -> None:
        self._shards.write(records)
        self._aside.write(records)
        if self._kept:
            self._verbatim.write_table(pa.table({key: as_text(chunk.column(name)) for key, name in self._kept.items()}))
        for place, earlier in enumerate(self._counts):
            self._counts[place] = np.bincount(records["codes"][:, place] + 1, minlength=len(earlier))
            self._counts[place][: len(earlier)] += earlier
        self._bar.update(chunk.rows)

    def finish(self) -> None:
        manifest = self._manifest
        manifest.checksums, manifest.counts = self._shards.checksums, [counts.tolist() for counts in self._counts]
        if isinstance(self._shards, PieceWriter):
            manifest.checksums = [zlib.crc32(self._shards.sums.data)]
            with self._create(PIECES) as file:
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(self._shards.sums))
                file.write(self._shards.sums.view(np.uint8).data)

    def _create_shard(self, number: int) -> Opened:
        return self._create(shard_name(number))
