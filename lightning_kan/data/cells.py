"""Reads the cells of a column as categories, numbers or dates, however they were typed."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data import limits
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.table import fold

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n"})
# Among words these can be categories; among numbers or dates they cannot.
NO_VALUE = sorted(MISSING | {"none", "-", "--", "\u2013", "\u2014", "."})

NUMBER_FORMS = {
    ".": r"^[+-]?((\d+|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?|\.\d+)(e[+-]?\d+)?$|^[+-]?inf(inity)?$",
    ",": r"^[+-]?((\d+|[1-9]\d{0,2}([. ']\d{3})+)(,\d+)?|,\d+)(e[+-]?\d+)?$|^[+-]?inf(inity)?$",
}
# Typographic minus, currency signs, and the two ways in which accountants write a negative number.
NUMBER_REWRITES = (("\u2212", "-"), (r" ?[$€£¥] ?| ?%$", ""), (r"^\((.+)\)$", r"-\1"), (r"^(.+)-$", r"-\1"))

DATE_SHAPE = r"^\s*(\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{1,4}|[A-Za-z]{3,9} \d{1,2},? \d{4})"
DATE_FORMATS = (
    *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d.%m.%Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
CLOCK = re.compile(r"[ ,T]+(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?$", re.IGNORECASE)
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class Parsed(NamedTuple):
    """Text read as numbers or dates.

    Attributes:
        values: float64 (n), NaN where a cell is empty or unreadable.
        unreadable: bool (n), true where a cell holds something else.
        style: The decimal mark or date format that the cells showed, if they showed one.
    """

    values: np.ndarray
    unreadable: np.ndarray
    style: str | None = None


def category(value: object) -> str:
    """One spelling for a value, the same from a typed file and from a CSV. It is empty for a missing value."""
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


def categories(column: pa.Array, name: str) -> tuple[list[str], np.ndarray]:
    """The sorted distinct categories of a column, and each row's index (n) among them."""
    encoded = dictionary_encoded(column, name)
    if len(encoded.dictionary) > limits.CATEGORIES:
        raise limits.too_many_categories(name)
    spellings = [*map(category, encoded.dictionary.to_pylist()), ""]
    indices = encoded.indices.cast(pa.int32()).fill_null(len(spellings) - 1).to_numpy()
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


def parse_numbers(text: pa.Array, name: str, decimal: str | None) -> Parsed:
    """Reads text as numbers, with the decimal mark that suits most cells.

    `decimal` settles a column that reads both ways, such as 1,234. Without it that raises DataError.
    """
    if (plain := _plain_numbers(text, decimal)) is not None:
        return Parsed(plain, np.zeros(len(text), bool), decimal)
    cells, indices, empty = _distinct(text)
    divisor = np.where(pc.ends_with(cells, "%").to_numpy(zero_copy_only=False), 100, 1)
    for pattern, replacement in NUMBER_REWRITES:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    readings = {mark: _with_mark(cells, mark) / divisor for mark in NUMBER_FORMS}
    best = _best_readings(readings, indices)
    if len(best) == 2 and decimal is None:
        point, comma = readings["."], readings[","]
        unreadable = np.isnan(point) | np.isnan(comma)
        differing = np.flatnonzero(~unreadable & (point != comma))
        # A column that is mostly words is text, however its few numbers read.
        if len(differing) and (unreadable & ~empty)[indices].sum() < (~unreadable)[indices].sum():
            first = differing[0]
            raise DataError(
                f"column {name!r} holds {cells[first].as_py()!r}, which could be {point[first]:g} or "
                f"{comma[first]:g}; set csv.decimal to '.' or ','"
            )
    mark = decimal if decimal in best else best[0]
    values = readings[mark]
    return Parsed(values[indices], (np.isnan(values) & ~empty)[indices], mark if len(best) == 1 else decimal)


def _plain_numbers(text: pa.Array, decimal: str | None) -> np.ndarray | None:
    """The usual column, with no grouping or symbols, many times as fast as the general way. None for any other."""
    if decimal == ",":
        if pc.any(pc.match_substring(text, ".")).as_py():
            return None
        text = pc.replace_substring(text, ",", ".")
    if (values := _cast(text)) is not None:
        return values
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    return _cast(pc.if_else(pc.is_in(text, pa.array(NO_VALUE, text.type)), None, text))


def _cast(text: pa.Array) -> np.ndarray | None:
    try:
        # A cast goes on to the end after a failure, slowly, so a few cells go first.
        text[:64].cast(pa.float64())
        return typed_numbers(text)
    except pa.ArrowInvalid:
        return None


def _distinct(text: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The distinct cells, tidied; each row's index among them; and which of them mean that there is no value."""
    encoded = text.fill_null("").dictionary_encode()
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(encoded.dictionary, "NFKC")))
    empty = pc.is_in(cells, pa.array(NO_VALUE, cells.type)).to_numpy(zero_copy_only=False)
    return cells, encoded.indices.to_numpy(), empty


def _with_mark(cells: pa.Array, mark: str) -> np.ndarray:
    cells = pc.if_else(pc.match_substring_regex(cells, NUMBER_FORMS[mark]), cells, None)
    cells = pc.replace_substring_regex(cells, r"^\+|[, ']" if mark == "." else r"^\+|[. ']", "")
    return typed_numbers(pc.replace_substring(cells, ",", "."))


def _best_readings(readings: dict[str, np.ndarray], indices: np.ndarray) -> list[str]:
    """The styles under which the fewest rows are unreadable."""
    counts = np.bincount(indices)
    failures = {style: counts[np.isnan(values)].sum() for style, values in readings.items()}
    return [style for style in readings if failures[style] == min(failures.values())]


def looks_like_dates(text: pa.Array) -> bool:
    """A cheap test that spares most text columns the slow `parse_dates`."""
    return bool(pc.any(pc.match_substring_regex(text, DATE_SHAPE)).as_py())


def parse_dates(text: pa.Array, name: str, date_format: str | None) -> Parsed:
    """Reads text as seconds since 1970, in UTC unless a cell has an offset, with the format that suits most cells.

    `date_format` settles a column that reads two ways, such as 01/02/2024. Without it that raises DataError.
    """
    distinct, indices, empty = _distinct(text)
    cells = pc.utf8_upper(distinct).to_pylist()
    iso = np.array([_iso_seconds(cell) for cell in cells])
    others = np.flatnonzero(np.isnan(iso) & ~empty)
    readings = {}
    for candidate in _plausible_formats([cells[i] for i in others[:200]], date_format):
        readings[candidate] = iso.copy()
        readings[candidate][others] = [_seconds(cells[i], candidate) for i in others]
    style, values = None, iso
    if readings:
        best = _best_readings(readings, indices)
        style = date_format if date_format in best else best[0]
        values = readings[style]
        for rival in best if style != date_format else ():
            if len(differing := np.flatnonzero(np.abs(values - readings[rival]) > 0)):
                raise DataError(
                    f"column {name!r} holds the date {cells[differing[0]]!r}, which reads with the day or the month "
                    f"first; set csv.date_format to one of {quoted([style, rival])}"
                )
        if style != date_format and len(best) > 1:  # Dates such as 01/01/2024 show nothing about later ones.
            style = None
    return Parsed(values[indices], (np.isnan(values) & ~empty)[indices], style)


def _plausible_formats(cells: Sequence[str], given: str | None) -> list[str]:
    formats = dict.fromkeys([given, *DATE_FORMATS] if given else DATE_FORMATS)
    return [candidate for candidate in formats if any(not np.isnan(_seconds(cell, candidate)) for cell in cells)]


def _timestamp(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _iso_seconds(cell: str) -> float:
    try:
        return _timestamp(datetime.fromisoformat(cell.removesuffix(" UTC")))
    except ValueError:
        return np.nan


def _seconds(cell: str, date_format: str) -> float:
    if "%M" in date_format or not (clock := CLOCK.search(cell)):
        return _day_seconds(cell, date_format)
    hours = int(clock[1]) % 12 + 12 * (clock[4] == "PM") if clock[4] else int(clock[1])
    return _day_seconds(cell[: clock.start()], date_format) + hours * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)


@lru_cache(maxsize=1 << 14)
def _day_seconds(cell: str, date_format: str) -> float:
    try:
        return _timestamp(datetime.strptime(cell, date_format))
    except ValueError:
        return np.nan
