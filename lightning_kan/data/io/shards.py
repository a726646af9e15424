"""Reads a folder of shards as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from lightning_kan._core.files import AnyPath
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.cache import cached_copy
from lightning_kan.data.io.manifest import ASIDE, VERBATIM, Column, Manifest
from lightning_kan.data.io.mapped import Records
from lightning_kan.data.io.table import CsvOptions, Table, marked_untyped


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
