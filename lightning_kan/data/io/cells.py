"""Takes the cells of a column as categories, text or floats, whichever type stores them."""

import re

import numpy as np
import pyarrow as pa

from lightning_kan.data.errors import DataError, check_categories
from lightning_kan.data.io.table import fold

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n"})
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def category(value: object) -> str:
    """The canonical spelling of a value, the same from a typed file and from a CSV. Empty for a missing value."""
    text = "" if value is None else fold(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    if re.fullmatch(r"-?\d\.\d+e\+[01]\d", text) and float(text).is_integer():  # As `numpy.savetxt` writes them.
        return str(int(float(text)))
    return "" if text in MISSING else re.sub(r"^\+?(-?\d+)(\.0+|,00?)?$", r"\1", text)


def dictionary_encoded(column: pa.Array, name: str) -> pa.DictionaryArray:
    if pa.types.is_nested(column.type):
        raise DataError(f"column {name!r} holds {column.type}, not single values; flatten it or choose another column")
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    return column if pa.types.is_dictionary(column.type) else column.dictionary_encode()


def distinct_cells(column: pa.Array, name: str, *, limited: bool = False) -> tuple[list[object], np.ndarray]:
    """A column's distinct cells, the last of which is None, and each row's index (n) among them.

    If `limited`, more than the limit for categories raises DataError.
    """
    encoded = dictionary_encoded(column, name)
    if limited:
        check_categories(len(encoded.dictionary), name)
    cells = [*encoded.dictionary.to_pylist(), None]
    return cells, encoded.indices.cast(pa.int32()).fill_null(len(cells) - 1).to_numpy()


def categories(column: pa.Array, name: str) -> tuple[list[str], np.ndarray]:
    """The sorted distinct categories of a column, and each row's index (n) among them."""
    cells, indices = distinct_cells(column, name, limited=True)
    spellings = [*map(category, cells)]
    found = sorted({spellings[i] for i in np.flatnonzero(np.bincount(indices))})
    positions = {spelling: i for i, spelling in enumerate(found)}
    return found, np.array([positions.get(spelling, -1) for spelling in spellings], np.int32)[indices]


def as_text(column: pa.Array) -> pa.Array:
    """A column's cells as they were written, or as they would be."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary_decode())
    if pa.types.is_large_string(column.type):
        return column
    if pa.types.is_integer(column.type) or pa.types.is_string(column.type):
        return column.cast(pa.large_string())
    return pa.array([None if value is None else _as_text(value) for value in column.to_pylist()], pa.large_string())


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # Whole numbers turn into floats beside a missing one.
        return str(int(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def typed_numbers(column: pa.Array) -> np.ndarray:
    """A numeric, boolean, date or duration column as float64 (n): NaN where it is null, and times in seconds."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"), safe=False)
    if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
        ticks = TICKS_PER_SECOND[column.type.unit]
        seconds, rest = np.divmod(column.cast(pa.int64()).fill_null(0).to_numpy(), ticks)
        return np.where(column.is_null().to_numpy(zero_copy_only=False), np.nan, seconds + rest / ticks)
    if pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
