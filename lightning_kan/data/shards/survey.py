"""The first of a conversion's two passes, which decides how each column will be stored."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data import limits
from lightning_kan.data.cells import as_text
from lightning_kan.data.shards.format import Column
from lightning_kan.data.table import Table
from lightning_kan.data.values import interpret, read_values

# Stored values reach at most this power of two, which leaves float16 28 more below it.
_TOP_EXPONENT = 15


class ColumnSurvey:
    """`add` every chunk, then take `column`. The first chunk in which it has values decides what the column holds."""

    def __init__(self, name: str, dtype: str, max_categories: int, kind: Any = None) -> None:
        self.codes: dict[str, int] = {}
        self._column = Column(name, kind or "number", verbatim=kind == "id")
        self._decided = kind is not None
        self._dtype = dtype
        self._max_categories = max_categories
        self._exact = self._whole = True
        self._count = self._mean = self._low = self._high = np.zeros(1)

    def add(self, chunk: Table) -> None:
        column, values = self._column, None
        if not self._decided:
            if (reading := interpret(chunk, column.name, self._max_categories)) is None:
                column.kind = "text"
            elif np.isnan(reading.values).all():
                return
            else:
                values, column.kind, column.single, column.style = reading
                self._count, self._mean = np.zeros((2, values.shape[1]))
                self._low = self._high = np.full(values.shape[1], np.nan)
            self._decided = True
        if column.kind == "text":
            self.encode_text(chunk)
            if len(self.codes) > limits.CATEGORIES:
                raise limits.too_many_categories(column.name)
        elif column.kind not in ("id", "omitted"):
            self._add_values(self.read(chunk) if values is None else values)
            if column.kind == "number" and not column.verbatim and not chunk.typed:
                column.verbatim = bool(pc.any(pc.match_substring_regex(chunk.column(column.name), r"^\s*0\d")).as_py())

    def read(self, chunk: Table) -> np.ndarray:
        column = self._column
        return read_values(chunk, column.name, column.kind, column.style, len(self._mean), fitting=True)

    def encode_text(self, chunk: Table) -> np.ndarray:
        """Each cell's place in `codes`, to which it is added if it is new, or -1 for an empty one."""
        cells = chunk.column(self._column.name)
        if pa.types.is_null(cells.type) or pa.types.is_float16(cells.type):
            cells = as_text(cells)
        cells = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
        distinct = as_text(cells.dictionary).to_pylist()
        places = [-1 if cell is None else self.codes.setdefault(cell, len(self.codes)) for cell in distinct]
        codes: np.ndarray = np.array([*places, -1], np.int32)[cells.indices.cast(pa.int32()).fill_null(-1).to_numpy()]
        return codes

    def column(self) -> Column:
        column = self._column
        if column.kind in ("text", "id", "omitted"):
            return column
        offset, scale = np.zeros_like(self._mean), np.ones_like(self._mean)
        reach = np.fmax(abs(self._low), abs(self._high))
        # Batches are scaled in float32, whose range must hold each difference and each reciprocal of a deviation.
        self._exact &= not ((reach > 1e25) | ((reach > 0) & (reach < 1e-25))).any()
        if not self._exact:
            # Centred, so that the stored digits go to what varies, and scaled by a power of two, which is exact.
            offset = self._mean
            half_reach = np.nan_to_num(np.fmax(self._high / 2 - offset / 2, offset / 2 - self._low / 2))
            scale = np.ldexp(1.0, np.maximum(np.frexp(half_reach)[1] + 1 - _TOP_EXPONENT, -1000))
        column.offset, column.scale = offset.tolist(), scale.tolist()
        column.verbatim |= column.kind == "date" or (column.kind == "number" and self._whole and not self._exact)
        return column

    def _add_values(self, values: np.ndarray) -> None:
        gaps = np.isnan(values)
        count = len(values) - gaps.sum(0)
        self._low = np.fmin(self._low, np.fmin.reduce(values))
        self._high = np.fmax(self._high, np.fmax.reduce(values))
        values = np.where(gaps, 0, values) if gaps.any() else values
        earlier, self._count = self._count, self._count + count
        share = 1 / np.maximum(self._count, 1)
        # The shares are applied before the sum, which could otherwise overflow.
        self._mean = self._mean * (earlier * share) + (values * share).sum(0)
        with np.errstate(over="ignore"):
            self._exact = self._exact and bool((values.astype(self._dtype) == values).all())
        self._whole = self._whole and bool((values == values.round()).all())
