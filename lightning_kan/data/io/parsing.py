"""Reads text cells as numbers or dates, in whichever way they were written."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.cells import MISSING, typed_numbers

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
    """The fast path, for numbers with no grouping or symbols. None for any other column."""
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
    """Whether any cell is shaped like a date. This cheap test spares most text columns the slow `parse_dates`."""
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
        if style != date_format:
            for rival in best:
                if len(differing := np.flatnonzero(np.abs(values - readings[rival]) > 0)):
                    raise DataError(
                        f"column {name!r} holds the date {cells[differing[0]]!r}, which reads with the day or the "
                        f"month first; set csv.date_format to one of {quoted([style, rival])}"
                    )
            if len(best) > 1:  # Dates such as 01/01/2024 show nothing about later ones.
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
