"""Tells numbers, dates and vectors from categories, and reads the former as floats."""

from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lightning_kan.data.errors import DataError, check_columns, quoted
from lightning_kan.data.io.cells import missing_words, typed_numbers
from lightning_kan.data.io.held import held_values
from lightning_kan.data.io.parsing import Parsed, looks_like_dates, parse_dates, parse_numbers
from lightning_kan.data.io.table import Table

CATEGORY_TYPES = (types.is_dictionary, types.is_boolean, types.is_time, types.is_binary, types.is_large_binary)
DATE_TYPES = (types.is_date, types.is_timestamp)
NUMBER_TYPES = (types.is_floating, types.is_integer, types.is_decimal, types.is_boolean, types.is_duration)

Kind = Literal["number", "date", "vector"]


class Reading(NamedTuple):
    """A column as floats (n, k), with NaN for a gap. `encoders.Numeric` describes the other fields."""

    values: np.ndarray
    kind: Kind
    single: bool
    style: str | None


def needs_float64(mean: float, spread: float) -> bool:
    """Whether float32 would round away a noticeable part of the spread of such numbers."""
    return not (1e-30 < spread < 1e30 and abs(mean) < 1e3 * spread)


def interpret(table: Table, name: str, max_categories: int) -> Reading | None:
    """Works out what a column holds, and reads it. Returns None for categories.

    Raises DataError for an infinity, a type that cannot be encoded, or a stray word among numbers or dates.
    """
    column = _without_missing(table.column(name), table)
    kind = column.type
    if any(test(kind) for test in CATEGORY_TYPES):
        return None
    if _is_vector(kind):
        return Reading(_vectors(column, name, None), "vector", kind.value_type == pa.float32(), None)
    if not types.is_large_string(kind):
        is_date = any(test(kind) for test in DATE_TYPES)
        return Reading(_typed(column, name, is_date), "date" if is_date else "number", kind == pa.float32(), None)

    parsed = parse_numbers(column, name, table.options.decimal)
    if np.isnan(parsed.values).all() and not parsed.unreadable.any() and _has_words(column) and table.is_text(name):
        return None  # Words such as NA are gaps only among numbers.
    if _is_meant(parsed, column) and not (table.typed and _is_code(parsed, column, max_categories)):
        return Reading(_checked(parsed, column, name, "number", True), "number", False, parsed.style)
    if table.options.date_format or looks_like_dates(column):
        parsed = parse_dates(column, name, table.options.date_format)
        if _is_meant(parsed, column):
            return Reading(_checked(parsed, column, name, "date", True), "date", False, parsed.style)
    return None


def stays_text(table: Table, name: str) -> bool:
    """Whether our models take a column as categories whatever it looks like: it is typed as text.

    Whoever gives `csv.date_format` has said that such a column may hold dates.
    """
    return table.is_text(name) and not (table.options.date_format and looks_like_dates(table.column(name)))


def _without_missing(column: pa.Array, table: Table) -> pa.Array:
    """The column with a null for each cell that `csv.missing` lists, whether it is stored as text or as a number."""
    if not table.options.missing:
        return column
    if types.is_large_string(column.type):
        words = pa.array(sorted(missing_words(table.options.missing, False)), pa.large_string())
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(column))
        listed = pc.is_in(pc.replace_substring_regex(cells, r"^\+?(-?\d+)(\.0+|,00?)?$", r"\1"), words)
    elif types.is_floating(column.type) or types.is_integer(column.type) or types.is_decimal(column.type):
        listed = np.isin(typed_numbers(column), missing_numbers(table.options.missing, column.type == pa.float32()))
    else:
        return column
    return column.take(pa.array(np.arange(len(column)), mask=np.asarray(listed)))


@lru_cache(maxsize=16)
def missing_numbers(option: tuple[str, ...], single: bool) -> np.ndarray:
    """The numbers that `csv.missing` lists, as float32 stores them if `single`. A word gives NaN."""
    words = pa.array(sorted(missing_words(option, False)), pa.large_string())
    return parse_numbers(words, "csv.missing", ".").values.astype(np.float32 if single else np.float64)


def _has_words(text: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, r"\S")).as_py())


def _is_meant(parsed: Parsed, text: pa.Array) -> bool:
    """Whether a column is meant as numbers or dates: any other words in it are rare, or are a few placeholders."""
    words = int(parsed.unreadable.sum())
    if words == 0:
        return True
    values = parsed.values[~np.isnan(parsed.values)]
    distinct_words = len(pc.unique(text.filter(pa.array(parsed.unreadable))))
    return words_are_strays(words, len(values), distinct_words, len(np.unique(values)))


def words_are_strays(words: int, values: int, distinct_words: int, distinct_values: int) -> bool:
    return (words < values and words <= max(2, values / 9)) or (distinct_values > 20 and distinct_words <= 3)


def _is_code(parsed: Parsed, text: pa.Array, max_categories: int) -> bool:
    """Whether a few whole numbers fill a column. Someone who stores those as text means them as codes."""
    present = parsed.values[np.isfinite(parsed.values)]
    if len(present) + text.null_count < len(text):  # then a word such as "?" is why they were stored as text
        return False
    return 0 < len(np.unique(present)) <= max_categories and bool((present == present.round()).all())


def read_values(
    table: Table, name: str, kind: str, style: str | None, size: int, *, fitting: bool = False
) -> np.ndarray:
    """Column `name` as floats (n, size), whichever type this table stores it as."""
    if (held := held_values(table, name, kind)) is not None:
        return _finite(held.astype(np.float64, copy=False)[:, None], name)
    column = table.column(name)
    if kind == "vector":
        if column.null_count == len(column):
            return np.full((len(column), size), np.nan, np.float32)
        return _vectors(column, name, size)
    if types.is_dictionary(column.type):
        column = column.dictionary.cast(pa.large_string()).take(column.indices)
    column = _without_missing(column, table)
    if not types.is_large_string(column.type):
        return _typed(column, name, kind == "date")
    if kind == "date":
        parsed = parse_dates(column, name, table.options.date_format or style)
    else:
        parsed = parse_numbers(column, name, table.options.decimal or style)
    return _checked(parsed, column, name, kind, fitting)


def _typed(column: pa.Array, name: str, is_date: bool) -> np.ndarray:
    kind = column.type
    if column.null_count == len(column):
        return np.full((len(column), 1), np.nan)
    if not any(test(kind) for test in (DATE_TYPES if is_date else NUMBER_TYPES)):
        wanted = "dates" if is_date else "numbers"
        raise DataError(f"column {name!r} holds {kind}, not {wanted}; convert it, or train with it in ignore_columns")
    return _finite(typed_numbers(column)[:, None], name)


def _checked(parsed: Parsed, text: pa.Array, name: str, kind: str, fitting: bool) -> np.ndarray:
    if parsed.unreadable.any():
        row = int(parsed.unreadable.argmax())
        fix = ", or list the column in text_columns or ignore_columns" if fitting else ""
        raise DataError(
            f"column {name!r} holds {kind}s, but data row {row + 1} has {quoted([text[row].as_py()])}; "
            f"correct or empty that cell{fix}"
        )
    return _finite(parsed.values[:, None], name)


def _finite(values: np.ndarray, name: str) -> np.ndarray:
    if np.count_nonzero(np.isinf(values)):
        row = int(np.isinf(values).any(axis=1).argmax())
        raise DataError(f"column {name!r} is infinite in data row {row + 1}; give a finite number, or leave it empty")
    return values


def _is_vector(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _vectors(column: pa.Array, name: str, size: int | None) -> np.ndarray:
    """A list column as floats (n, size), with NaN for a null row. Without `size`, the first list sets it."""
    item = column.type.value_type if _is_vector(column.type) else pa.null()
    if not (types.is_floating(item) or types.is_integer(item) or types.is_boolean(item)):
        raise DataError(
            f"column {name!r} holds {column.type}, not lists of numbers; convert it, or train with it in ignore_columns"
        )
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    present = lengths > 0
    size = size or max(int(lengths[present.argmax()]), 1)
    check_columns(size, f"the vector in column {name!r}")
    if (wrong := present & (lengths != size)).any():
        row = int(wrong.argmax())
        raise DataError(
            f"column {name!r} has {lengths[row]} values in data row {row + 1}, not {size}; give every row {size}"
        )
    flat = column.flatten()
    if item.bit_width <= 16 or item == pa.float32():  # float32 holds these exactly, in half the memory
        values = flat.cast(pa.float32()).to_numpy(zero_copy_only=False).reshape(-1, size)
    else:
        values = typed_numbers(flat).reshape(-1, size)
    if not present.all():
        values, given = np.full((len(column), size), np.nan, values.dtype), values
        values[present] = given
    return _finite(values, name)
