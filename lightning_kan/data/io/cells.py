"""Takes the cells of a column as categories, text or floats, whichever type stores them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data.errors import DataError, check_categories
from lightning_kan.data.io.held import FEW_ROWS, as_seconds, held_cells
from lightning_kan.data.io.table import Table, fold

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n"})
_IN_ORDER = np.arange(FEW_ROWS)
_WHOLE_WITH_EXPONENT = re.compile(r"-?\d\.\d+e\+[01]\d")  # As `numpy.savetxt` writes them.
_WHOLE = re.compile(r"\+?(-?\d+)(\.0+|,00?)?")


def merged(value: object) -> str:
    """The canonical spelling of a value, the same from a typed file and from a CSV. Empty for a null or NaN."""
    if value is None or value != value:
        return ""
    if type(value) is str and value.isascii() and value.isdigit():  # A column of ids has thousands of these.
        return value
    text = fold(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    if _WHOLE_WITH_EXPONENT.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def category(value: object, missing: frozenset[str] = MISSING, *, exact: bool = False) -> str:
    """A cell as a category: `merged`, or if `exact` as it is written. Empty for a blank cell or a `missing` word."""
    if not (text := merged(value)) or text in missing:
        return ""
    return _as_text(value) if exact else text


def named_among(value: object, classes: Sequence[str]) -> str:
    """The class that an option's value means: the one written so, or else the only one that it merges with."""
    if (written := _as_text(value)) in classes:
        return written
    alike = [label for label in classes if merged(label) == merged(value)]
    return alike[0] if len(alike) == 1 else merged(value)


@lru_cache(maxsize=16)
def missing_words(option: tuple[str, ...] | None, typed: bool) -> frozenset[str]:
    """The `merged` cells that are missing in a column, given `csv.missing`. By default a typed one has none."""
    if option is None:
        return frozenset() if typed else MISSING
    return frozenset(map(merged, option))


def placeholders(column: pa.Array, rows: np.ndarray) -> Counter[str]:
    """How often each word is written in these rows (a mask) that have no value. Blank cells are left out."""
    found = pc.value_counts(as_text(column.filter(pa.array(rows))).drop_null()).to_pylist()
    return Counter({each["values"]: each["counts"] for each in found if each["values"].strip()})


def dictionary_encoded(column: pa.Array, name: str) -> pa.DictionaryArray:
    if pa.types.is_nested(column.type):
        raise DataError(f"column {name!r} holds {column.type}, not single values; flatten it or choose another column")
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    return column if pa.types.is_dictionary(column.type) else column.dictionary_encode()


class Cells(NamedTuple):
    """A column as its distinct cells, which include None, each row's index (n) among them, and its `missing_words`."""

    distinct: list[object]
    indices: np.ndarray
    missing: frozenset[str]

    @classmethod
    def of(cls, table: Table, name: str, *, limited: bool = False) -> "Cells":
        """Reads column `name`. If `limited`, more than the limit for categories raises DataError."""
        column, typed = table.column_and_typing(name)
        encoded = dictionary_encoded(column, name)
        if limited:
            check_categories(len(encoded.dictionary), name)
        cells = [*encoded.dictionary.to_pylist(), None]
        indices = encoded.indices if encoded.type.index_type == pa.int32() else encoded.indices.cast(pa.int32())
        indices = indices.fill_null(len(cells) - 1) if indices.null_count else indices
        return cls(cells, indices.to_numpy(), missing_words(table.options.missing, typed))

    @classmethod
    def of_few(cls, table: Table, name: str) -> "Cells | None":
        """A few rows' `held_cells`, with the repeats left in, as finding those would take longer than it saves."""
        if (cells := held_cells(table, name)) is None:
            return None
        return cls(cells, _IN_ORDER[: len(cells)], missing_words(table.options.missing, True))


def categories(cells: Cells, spell: Callable[[object], str] = category) -> tuple[list[str], np.ndarray]:
    """The sorted distinct categories of a column, and each row's index (n) among them."""
    spellings = [*map(spell, cells.distinct)]
    found = sorted({spellings[i] for i in np.flatnonzero(np.bincount(cells.indices))})
    positions = {spelling: i for i, spelling in enumerate(found)}
    return found, np.array([positions.get(spelling, -1) for spelling in spellings], np.int32)[cells.indices]


def as_text(column: pa.Array) -> pa.Array:
    """A column's cells as they were written, or as they would be."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary_decode())
    if pa.types.is_large_string(column.type):
        return column
    if pa.types.is_integer(column.type) or pa.types.is_string(column.type):
        return column.cast(pa.large_string())
    cells = [None if value is None or value != value else _as_text(value) for value in column.to_pylist()]
    return pa.array(cells, pa.large_string())


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # Whole numbers turn into floats beside a missing one.
        return str(int(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def typed_numbers(column: pa.Array) -> np.ndarray:
    """A numeric, boolean, date or duration column as float64 (n): NaN where it is null, and times in seconds."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"), safe=False)
    if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
        return as_seconds(column.to_numpy(zero_copy_only=False))
    if pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
