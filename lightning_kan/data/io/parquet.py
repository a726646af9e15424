"""Reads a Parquet file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from lightning_kan.data.errors import DataError
from lightning_kan.data.io.table import Table, rows_in_a_chunk


class ParquetFile:
    """A Parquet file as a table. Every method raises DataError if it is truncated or damaged."""

    def __init__(self, path: Path, origin: str) -> None:
        import pyarrow.parquet as pq

        self._origin = origin
        with self._reading():
            # Unless it reads through small buffers, Arrow holds a whole row group, which may be the whole file.
            self._file = pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 16)
            self._names = self._file.schema_arrow.names
        metadata = self._file.metadata
        self.rows: int = metadata.num_rows
        self.values_in_a_row: int = metadata.num_columns
        if metadata.num_row_groups and (group := metadata.row_group(0)).num_rows:
            self.values_in_a_row = sum(group.column(i).num_values for i in range(group.num_columns)) // group.num_rows

    def whole(self) -> Table:
        return Table(self._origin, self._names, self.rows, self._column)

    def chunks(self) -> Iterator[Table]:
        with self._reading():
            for batch in self._file.iter_batches(rows_in_a_chunk(self.values_in_a_row), use_threads=False):
                yield Table(self._origin, self._names, batch.num_rows, batch.column)

    def part(self, rows: slice, names: list[str] | None) -> Iterator[Table]:
        """Yields a run of rows with only these columns, and reads no row group that lies outside it."""
        metadata = self._file.metadata
        ends = np.cumsum([metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)])
        first = int(np.searchsorted(ends, rows.start, side="right"))
        start, groups = int(ends[first - 1]) if first else 0, range(first, len(ends))
        size = min(rows_in_a_chunk(self.values_in_a_row), rows.stop - start)
        with self._reading():
            for batch in self._file.iter_batches(size, groups, names, use_threads=False) if groups else ():
                kept = batch[max(0, rows.start - start) : rows.stop - start]
                if kept.num_rows:
                    yield Table(self._origin, kept.schema.names, kept.num_rows, kept.column)
                if (start := start + batch.num_rows) >= rows.stop:
                    return

    def _column(self, position: int) -> pa.ChunkedArray:
        name = self._names[position]
        with self._reading():
            # By name again, since asking for "a" also returns a column called "a.b".
            return self._file.read(columns=[name], use_threads=False).column(name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(
                f"{self._origin} is a truncated or damaged Parquet file ({str(error).strip()}); copy or export it again"
            ) from error
