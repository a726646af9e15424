"""What fitting a preprocessing needs to know of shards, found in one pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lightning_kan.data.encoding.encoders import Numeric
from lightning_kan.data.encoding.fitting import sample_of, standardised
from lightning_kan.data.io.values import Reading, read_values
from lightning_kan.data.shards.encoding import cells_as_table, layout_of, not_stored_as
from lightning_kan.data.shards.format import Column
from lightning_kan.data.shards.store import StoredTable

_ROWS_AT_A_TIME = 1 << 16
_MOST_WIDE_VALUES = 1 << 22


class StoredColumns:
    """`fitting.TrainingColumns` for the training `rows` of shards.

    Columns in a record's `wide` part are standardised on an even sample of four million of their values.
    """

    def __init__(self, table: StoredTable, rows: np.ndarray) -> None:
        from lightning_kan.data.shards import kernels

        self._table, self._rows, records = table, rows, table.store.records
        records.verify()
        (width, half), wide = layout_of(records), table.store.manifest.wide_values
        texts = [column for column in table.store.manifest.columns if column.kind == "text"]
        self._starts = np.cumsum([0, *(len(column.categories) + 1 for column in texts)])
        self._moments, self._counts = np.zeros((4, width)), np.zeros(self._starts[-1], np.int64)
        self._moments[0] = np.nan
        self._wide_gaps, kept = np.zeros(wide, np.int64), []
        step, stride = (
            min(_ROWS_AT_A_TIME, 1 + _MOST_WIDE_VALUES // max(wide, 1)),
            1 + len(rows) * wide // _MOST_WIDE_VALUES,
        )
        for start in range(0, len(rows), step):
            addresses = records.addresses(rows[start : start + step])
            kernels.add_moments(addresses, width, half, self._moments)
            if texts:
                kernels.add_counts(addresses, width, half, self._starts, self._counts)
            if wide:
                values = records.gather(addresses, "wide")["wide"]
                self._wide_gaps += np.isnan(values).sum(0)
                kept.append(values[::stride].copy())
        self._wide = np.concatenate(kept) if kept else np.empty((0, 0))
        self._sample = records.gather(records.addresses(sample_of(rows)), "values")

    def is_text(self, name: str) -> bool:
        return self._table.stored(name).kind == "text"

    def numbers(self, name: str) -> tuple[Numeric, np.ndarray] | None:
        column = self._table.stored(name)
        if column.kind == "text":
            return self._text_as_numbers(name, column)
        assert column.kind != "id"
        assert column.kind != "omitted"
        if column.wide:
            reading = Reading(self._wide[:, column.span], column.kind, column.single, column.style)
            lacking = self._wide_gaps[column.span]
            gaps = np.flatnonzero((lacking > 0) & (lacking < len(self._rows))).tolist()
            return replace(standardised(name, reading, slice(None)), gaps=gaps), column.numbers(self._sample)
        first, count, total, squares = self._moments[:, column.span]
        step = total / np.maximum(count, 1)
        mean = np.where(count, column.offset + np.multiply(column.scale, first + step), 0)
        scale = np.multiply(column.scale, np.sqrt(np.maximum(squares / np.maximum(count, 1) - step**2, 0)))
        gaps = np.flatnonzero((count > 0) & (count < len(self._rows))).tolist()
        feature = Numeric(name, column.kind, mean.tolist(), scale.tolist(), gaps, column.single, column.style)
        return feature, column.numbers(self._sample)

    def tally(self, name: str) -> tuple[Sequence[object], np.ndarray]:
        column = self._table.stored(name)
        if column.kind != "text":
            raise not_stored_as(name, column, "categories")
        return [None, *column.categories], self._counts[self._starts[column.start] : self._starts[column.start + 1]]

    def _text_as_numbers(self, name: str, column: Column) -> tuple[Numeric, np.ndarray] | None:
        if column.reads_as is None:
            return None
        cells, counts = self.tally(name)
        distinct = cells_as_table(name, pa.array(cells, pa.large_string()), self._table)
        values = read_values(distinct, name, column.reads_as, column.style, 1)[:, 0]
        known = np.where(np.isnan(values), 0, counts)
        present, shares = np.nan_to_num(values), known / max(known.sum(), 1)
        mean = float(shares @ present)
        scale = float(np.sqrt(shares @ (present - mean) ** 2)) if len(np.unique(present[known > 0])) > 1 else 0.0
        gaps = [0] if 0 < known.sum() < counts.sum() else []
        feature = Numeric(name, column.reads_as, [mean], [scale], gaps, False, column.style)
        return feature, values[self._sample["codes"][:, column.start] + 1, None]
