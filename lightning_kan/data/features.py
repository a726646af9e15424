"""Fits one column of a table, and encodes it as columns of the model's input."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lightning_kan.data.cells import (
    Parsed,
    categories,
    looks_like_dates,
    parse_dates,
    parse_numbers,
    typed_numbers,
)
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.table import Table

log = logging.getLogger(__name__)

# No row of a hundred million lies this many deviations from their mean, and its square is still far from overflow.
CLIP = 1e4

CATEGORY_TYPES = (types.is_dictionary, types.is_boolean, types.is_time, types.is_binary, types.is_large_binary)
DATE_TYPES = (types.is_date, types.is_timestamp)
NUMBER_TYPES = (types.is_floating, types.is_integer, types.is_decimal, types.is_boolean, types.is_duration)


@dataclass(frozen=True)
class Numeric:
    """A column of numbers, of dates, or of vectors of k numbers. Each value is standardised, and a gap becomes 0.

    Attributes:
        column: The column's name.
        kind: What its cells hold.
        mean: The training mean of each of the k values.
        scale: Their standard deviations. It is 0 for a constant, which is always encoded as 0.
        gaps: Those of the k values that training lacked in some rows. Each gets a missing-indicator.
        single: Whether the column was float32, so that its printed digits must be rounded back to that.
        style: The decimal mark or date format seen in training, for a later file that is ambiguous.
    """

    column: str
    kind: Literal["number", "date", "vector"]
    mean: list[float]
    scale: list[float]
    gaps: list[int]
    single: bool
    style: str | None

    @property
    def names(self) -> list[str]:
        """The names of the encoded columns."""
        names = [f"{self.column}[{i}]" for i in range(len(self.mean))] if self.kind == "vector" else [self.column]
        return names + [f"{names[i]} is missing" for i in self.gaps]

    def encode(self, table: Table, name: str, out: np.ndarray) -> None:
        """Writes column `name` into `out`, zeroed float32 (n, len(names)). Raises DataError for an unreadable cell."""
        if not any(self.scale) and not self.gaps:
            return
        size = len(self.mean)
        values = _read(table, name, self.kind, self.style, size)
        mean, scale = np.array(self.mean), np.array(self.scale)
        # Dividing by infinity sends every value of a constant column to 0.
        divisor = np.where(scale, scale, np.inf)
        step = 1 + (1 << 14) // size
        for start in range(0, len(values), step):
            block, target = values[start : start + step], out[start : start + step]
            with np.errstate(over="ignore", invalid="ignore"):
                scores = (block.astype(np.float32) if self.single else block) - mean
                scores /= divisor
            scores[np.isnan(scores)] = 0
            target[:, :size] = scores.clip(-CLIP, CLIP, out=scores)
            if self.gaps:
                target[:, size:] = np.isnan(block[:, self.gaps])


@dataclass(frozen=True)
class OneHot:
    """A column of categories.

    Attributes:
        column: The column's name.
        categories: The categories that get a column each. An empty one stands for a missing cell.
        other: Whether a last column takes every other category. Without it they are encoded as all zeros.
    """

    column: str
    categories: list[str]
    other: bool

    @property
    def names(self) -> list[str]:
        """The names of the encoded columns."""
        names = [f"{self.column}={value}" if value else f"{self.column} is missing" for value in self.categories]
        return names + [f"{self.column} is other"] * self.other

    def encode(self, table: Table, name: str, out: np.ndarray) -> None:
        """Writes column `name` into `out`, zeroed float32 (n, len(names)). Warns of many unseen categories."""
        found, codes = categories(table.column(name), name)
        positions = {value: i for i, value in enumerate(self.categories)}
        if {"false", "true"} <= positions.keys() <= {"", "false", "true"}:
            positions |= {"0": positions["false"], "1": positions["true"]}
        slots = np.array([positions.get(value, len(self.categories) if self.other else -1) for value in found])[codes]
        rows = np.flatnonzero(slots >= 0)
        out[rows, slots[rows]] = 1
        if len(rows) < 0.9 * len(slots):
            unseen = quoted([value for value in found if value not in positions])
            log.warning("column %r has values unseen in training in %d rows: %s", name, len(slots) - len(rows), unseen)


Feature = Numeric | OneHot


def fit_feature(table: Table, name: str, rows: np.ndarray, *, as_text: bool, max_categories: int) -> Feature:
    """Fits column `name` on the given rows. Only the choice of its kind looks at the other rows too.

    Raises DataError for an infinity, a type that cannot be encoded, or a stray word among numbers or dates.
    """
    column = table.column(name)
    kind = column.type
    if as_text or any(test(kind) for test in CATEGORY_TYPES):
        return _fit_one_hot(column, name, rows, max_categories)
    if _is_vector(kind):
        return _fit_numeric(name, "vector", _vectors(column, name, None), rows, kind.value_type == pa.float32(), None)
    if not types.is_large_string(kind):
        is_date = any(test(kind) for test in DATE_TYPES)
        values = _typed(column, name, is_date)
        return _fit_numeric(name, "date" if is_date else "number", values, rows, kind == pa.float32(), None)

    parsed = parse_numbers(column, name, table.options.decimal)
    if _is_meant(parsed, column) and not (table.typed and _is_code(parsed, column, max_categories)):
        return _fit_numeric(name, "number", _checked(parsed, column, name, "number", True), rows, False, parsed.style)
    if table.options.date_format or looks_like_dates(column):
        parsed = parse_dates(column, name, table.options.date_format)
        if _is_meant(parsed, column):
            return _fit_numeric(name, "date", _checked(parsed, column, name, "date", True), rows, False, parsed.style)
    return _fit_one_hot(column, name, rows, max_categories)


def _is_meant(parsed: Parsed, text: pa.Array) -> bool:
    """Whether a column is meant as numbers or dates: any other words in it are rare, or are a few placeholders."""
    words = int(parsed.unreadable.sum())
    if words == 0:
        return True
    values = parsed.values[~np.isnan(parsed.values)]
    if words < len(values) and words <= max(2, len(values) / 9):
        return True
    return len(np.unique(values)) > 20 and len(pc.unique(text.filter(pa.array(parsed.unreadable)))) <= 3


def _is_code(parsed: Parsed, text: pa.Array, max_categories: int) -> bool:
    """Whether a few whole numbers fill a column. Someone who stores those as text means them as codes."""
    present = parsed.values[np.isfinite(parsed.values)]
    if len(present) + text.null_count < len(text):  # then a word such as "?" is why they were stored as text
        return False
    return 0 < len(np.unique(present)) <= max_categories and bool((present == present.round()).all())


def _fit_numeric(
    name: str,
    kind: Literal["number", "date", "vector"],
    values: np.ndarray,
    rows: np.ndarray,
    single: bool,
    style: str | None,
) -> Numeric:
    means, scales, gaps = [], [], []
    for position in range(values.shape[1]):
        present = values[:, position][rows].astype(np.float64, copy=False)
        if (missing := np.isnan(present)).any():
            present = present[~missing]
            gaps += [position] if len(present) else []
        low, high = (present.min(), present.max()) if len(present) else (0.0, 0.0)
        mean, scale = low, 0.0
        if low < high:
            # Mapped to [-1, 1] first, so that neither a huge offset nor a huge or tiny unit spoils the squares.
            centre, radius = low / 2 + high / 2, max(high / 2 - low / 2, np.finfo(float).tiny)
            unit = (present - centre) / radius
            mean, scale = centre + radius * unit.mean(), radius * unit.std()
        means.append(float(mean))
        scales.append(float(scale))
    return Numeric(name, kind, means, scales, gaps, single, style)


def _fit_one_hot(column: pa.Array, name: str, rows: np.ndarray, max_categories: int) -> OneHot:
    found, codes = categories(column, name)
    counts = np.bincount(codes[rows], minlength=len(found))
    kept = np.flatnonzero(counts)
    other = len(kept) > max_categories
    if other:
        commonest = np.argsort(-counts, kind="stable")[: max_categories - 1]
        kept = np.sort(commonest[counts[commonest] > 1])
        if 2 * counts[kept].sum() < len(rows):
            log.warning(
                "column %r is text with %d distinct values (%s), so most rows share one 'other' category; "
                "raise max_categories, or list it in ignore_columns",
                *(name, np.count_nonzero(counts), quoted(found, 3)),
            )
    return OneHot(name, [found[i] for i in kept], other)


def _read(table: Table, name: str, kind: str, style: str | None, size: int) -> np.ndarray:
    """Column `name` as floats (n, size), whichever type this table stores it as."""
    column = table.column(name)
    if kind == "vector":
        return _vectors(column, name, size)
    if types.is_dictionary(column.type):
        column = column.dictionary.cast(pa.large_string()).take(column.indices)
    if not types.is_large_string(column.type):
        return _typed(column, name, kind == "date")
    if kind == "date":
        parsed = parse_dates(column, name, table.options.date_format or style)
    else:
        parsed = parse_numbers(column, name, table.options.decimal or style)
    return _checked(parsed, column, name, kind, False)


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
    if np.isinf(values).any():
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
