"""Works out from the first lines of a text file where its table starts, and how its cells are separated."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.cells import MISSING
from lightning_kan.data.io.table import CsvOptions, Hints, fold, positional_names

log = logging.getLogger(__name__)

SAMPLE_LINES = 200
# In the order that breaks a tie: commas also occur inside numbers, and spaces inside anything.
DELIMITERS = "\t;|, "
NUMERIC = re.compile(r"[-+\u2212($€£]*[.,]?\d[\d.,/:' \xa0\u202f-]*([eE][-+]?\d+|T[\d:.+Z-]+)?[)%€ ]*|[-+]?inf")
# A row of only these is a rule or a spacer.
BLANK = re.compile("[\\s\xa0-]*")
DECIMAL_COMMA = re.compile(r"-?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+|\d{1,3}([. \xa0\u202f]\d{3})+,\d+)")
DECIMAL_POINT = re.compile(r"-?(\d+\.(\d{1,2}|\d{4,})|(0|\d{4,})\.\d+|\d{1,3}(,\d{3})+\.\d+)")
POINT_OR_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True)
class Layout:
    """Where the table in a text file starts, and how it is written.

    Attributes:
        delimiter: The character between cells.
        skipped_lines: The number of lines above the first row of data.
        cells: The number of cells in a row, with any empty ones at its end.
        names: The column names.
        named: Whether those come from a header.
        decimal: The decimal mark, where the first rows leave no doubt.
    """

    delimiter: str
    skipped_lines: int
    cells: int
    names: list[str]
    named: bool
    decimal: str | None


class Row(NamedTuple):
    """A row that is not blank, which spans the lines from `start` up to `end`, counted from 0."""

    start: int
    end: int
    cells: list[str]

    @property
    def length(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return next(i + 1 for i in reversed(range(len(self.cells))) if self.cells[i])


def find_layout(lines: list[str], origin: str, options: CsvOptions, hints: Hints) -> Layout:
    """The layout of the file that starts with `lines`. Raises DataError where it is empty or ambiguous."""
    sample = list(lines)
    delimiter = options.delimiter
    if sample and (declared := re.fullmatch(r'"?sep=([\t -~])"?[,;\t]*\s*', sample[0], re.IGNORECASE)):
        delimiter, sample[0] = delimiter or declared[1], "\n"
    sample = ["\n" if line.startswith("```") else line for line in sample]
    try:
        delimiter = delimiter or _find_delimiter(sample)
        rows = _rows(sample, delimiter)
    except csv.Error as error:
        raise DataError(
            f"{origin} does not start like a table ({error}); give a table whose cells are within the limit"
        ) from error
    if not rows:
        raise DataError(f"{origin} is empty; export the table again")

    first, named = _find_start(rows, origin, options.header, hints)
    if first:
        log.info("the table in %s starts at line %d; the lines above it are skipped", origin, rows[first].start + 1)
    body = rows[first + named :]
    cells = _usual_width(body or rows[first:])
    if named:
        header = rows[first]
        # A column with neither a name nor values is only a separator at the end of each line.
        width = max(header.length, min(len(header.cells), max((row.length for row in body), default=0)))
        names = [name or f"Unnamed: {position}" for position, name in enumerate(header.cells[:width])]
    else:
        names = positional_names(cells - all(row.length < cells for row in body))
    skipped = rows[first].end if named else rows[first].start
    decimal = options.decimal or _find_decimal(body, delimiter, origin, hints.fallback.decimal)
    return Layout(delimiter, skipped, max(cells, len(names)), names, named, decimal)


def csv_reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    """A `csv.reader`, for which a space as the delimiter stands for any run of spaces and tabs."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _rows(sample: list[str], delimiter: str) -> list[Row]:
    reader = csv_reader(sample, delimiter)
    rows, start = [], 0
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if not all(map(BLANK.fullmatch, cells)):
            rows.append(Row(start, reader.line_num, cells))
        start = reader.line_num
    return rows


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _find_delimiter(sample: list[str]) -> str:
    """The delimiter under which most rows have the same number of cells."""
    shares: dict[str, float] = {}
    for delimiter in DELIMITERS:
        if not any(delimiter in line for line in sample):
            continue
        try:
            rows = _rows(sample, delimiter)
        except csv.Error:  # quotes pair up wrongly under the wrong delimiter
            continue
        if not rows:
            return delimiter
        width = _usual_width(rows)
        share = sum(len(row.cells) == width for row in rows) / len(rows)
        within_text = delimiter == " " and share < 1 and (bool(shares) or width < 3)
        if width > 1 and not within_text:
            shares[delimiter] = share
    return max(shares, key=shares.__getitem__, default=",")


def _find_start(rows: list[Row], origin: str, header: bool | None, hints: Hints) -> tuple[int, bool]:
    """Which row the table starts at, and whether that row is a header."""
    width = _usual_width(rows)
    length = max((row.length for row in rows[len(rows) // 2 :] if len(row.cells) == width), default=width)
    expected = {fold(name) for name in hints.names}
    words = {name for name in expected if not NUMERIC.fullmatch(name)}
    if header is not False:
        hits = [len(expected & folded) if words & folded else 0 for folded in map(_folded, rows[:30])]
        best = hits.index(max(hits))
        # In a row of data, a name such as "y" is only a value, which later rows have too.
        is_data = any(map(_is_number, rows[best].cells)) and any(words & _folded(row) for row in rows[best + 1 :])
        if hits[best] and 2 * rows[best].length > length and not is_data:
            return best, True

    first = next((i for i, row in enumerate(rows) if not _is_title(row, width, length)), 0)
    if header is None:
        numbered = len(expected) > 2 and expected <= _folded(rows[first])
        header = numbered or _is_header(rows[first], rows[first + 1 :], origin, hints.fallback.header)
    if not header:
        # With no header to end the titles, only a lone phrase is safe to skip: anything else may be a row of data.
        first = next((i for i, row in enumerate(rows[:first]) if row.length > 1 or _is_number(row.cells[0])), first)
    return first, header


def _folded(row: Row) -> set[str]:
    return {fold(cell) for cell in row.cells}


def _is_number(cell: str) -> bool:
    return NUMERIC.fullmatch(cell) is not None


def _is_title(row: Row, width: int, length: int) -> bool:
    """Whether a row is too short or too sparse for the table, as titles, export details and group names are."""
    too_short = len(row.cells) < width and row.length < length
    return too_short or (length > 2 and 2 * sum(map(bool, row.cells)) <= length) or row.length == 1 < length - 1


def _is_header(row: Row, body: list[Row], origin: str, fallback: bool | None) -> bool:
    # pandas numbers the columns that have no names, but a short row of data can count up by chance.
    filled = [cell for cell in row.cells if cell]
    counts_up = len(filled) > 2 and filled == [str(i) for i in range(len(filled))]
    if counts_up and len(filled) > 4:
        return True
    words = values = 0
    for position, cell in enumerate(row.cells):
        if fold(cell) in MISSING:
            continue
        below = [other.cells[position] for other in body[:50] if position < len(other.cells)]
        below = [other for other in below if fold(other) not in MISSING]
        if _is_number(cell) or any(other.cells[position : position + 1] == [cell] for other in body):
            values += 1
        elif 2 * sum(map(_is_number, below)) > len(below):
            words += 1
    if counts_up or 0 < words <= values:
        if fallback is not None:
            return fallback
        raise DataError(
            f"line {row.start + 1} of {origin} ({quoted(row.cells)}) could be column names or data; "
            "set csv.header to true or false"
        )
    return words > 0 or values == 0


def _find_decimal(rows: list[Row], delimiter: str, origin: str, fallback: str | None) -> str | None:
    cells = {cell for row in rows for cell in row.cells}
    marks = [mark for mark, form in ((",", DECIMAL_COMMA), (".", DECIMAL_POINT)) if any(map(form.fullmatch, cells))]
    if marks:
        return marks[0] if len(marks) == 1 else None
    for row in rows:
        for cell in filter(POINT_OR_THOUSANDS.fullmatch, row.cells):
            if delimiter != ";":
                return "."
            if fallback is not None:
                return fallback
            # Semicolons come from the countries that write a thousand as 1.000.
            raise DataError(
                f"line {row.start + 1} of {origin} holds {cell!r}, which could be {cell} or {cell.replace('.', '')}; "
                "set csv.decimal to '.' or ','"
            )
    return None
