"""Works out from the first lines of a text file where its table starts, and how its cells are separated."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from lightning_kan.data.errors import DataError, check_columns, quoted
from lightning_kan.data.io.cells import MISSING
from lightning_kan.data.io.records import Dialect
from lightning_kan.data.io.table import CsvOptions, Hints, fold, positional_names
from lightning_kan.data.io.text import count_lines

log = logging.getLogger(__name__)

SAMPLE_LINES = 200
# In the order that breaks a tie: commas also occur inside numbers, and spaces inside anything.
DELIMITERS = ("\t", ";", "|", ",", "::", " ")
TOTALS = {"total", "totals", "grand total", "sum"}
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
        delimiter: What stands between cells.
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
    for line in sample:
        check_columns(1 + max(map(line.count, {*DELIMITERS[:-1], delimiter or ","} - {" "})), origin)
    delimiter, rows = _find_delimiter(sample) if delimiter is None else (delimiter, _rows(sample, delimiter))
    # Between bare commas, a cell too many in each row is more likely a decimal comma than R's row name.
    from_r = delimiter != "," or any(line.startswith('"') for line in sample)
    return layout_of(rows, delimiter, origin, options, hints, row_names=from_r)


def layout_of(
    rows: list[Row], delimiter: str, origin: str, options: CsvOptions, hints: Hints, *, row_names: bool = False
) -> Layout:
    """The layout of a file or a sheet that starts with these rows. With `row_names`, the header may be a cell short."""
    if not rows:
        raise DataError(f"{origin} is empty; export the table again")

    first, named = _find_start(rows, origin, options.header, hints)
    if row_names and (options.header or (options.header is None and not named)) and (short := _short_header(rows)) >= 0:
        first, named = short, True
    if first:
        log.info("the table in %s starts at line %d; the lines above it are skipped", origin, rows[first].start + 1)
    body = rows[first + named :]
    cells = _usual_width(body or rows[first:])
    if named:
        header = rows[first]
        if row_names and _lacks_row_names(header, body):
            log.info("the header of %s is one cell short, so each row's first cell is taken as its name", origin)
            header = header._replace(cells=["", *header.cells])
        # A column with neither a name nor values is only a separator at the end of each line.
        width = max(header.length, min(len(header.cells), max((row.length for row in body), default=0)))
        names = [name or f"Unnamed: {position}" for position, name in enumerate(header.cells[:width])]
    else:
        names = positional_names(cells - all(row.length < cells for row in body))
    skipped = rows[first].end if named else rows[first].start
    decimal = options.decimal or _find_decimal(body, delimiter, origin, hints.fallback.decimal)
    return Layout(delimiter, skipped, max(cells, len(names)), names, named, decimal)


def first_lines(text: str) -> list[str]:
    """The lines from which the layout is worked out, each with its ending."""
    return [line[0] for line in islice(re.finditer(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+", text), SAMPLE_LINES)]


def is_total(word: object) -> bool:
    return isinstance(word, str) and fold(word).rstrip(":") in TOTALS


def totals_error(word: object, origin: str) -> DataError:
    return DataError(f"the last row of {origin} starts with {word!r}, so it holds totals, not data; remove it")


def _rows(sample: list[str], delimiter: str) -> list[Row]:
    rows, start = [], 0
    for cells in Dialect("".join(sample), delimiter).records():
        end = start + 1 + count_lines(" ".join(cells))
        if not all(map(BLANK.fullmatch, cells)):
            rows.append(Row(start, end, [*map(str.strip, cells)]))
        start = end
    return rows


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _find_delimiter(sample: list[str]) -> tuple[str, list[Row]]:
    """The delimiter under which most rows have the same number of cells, and those rows."""
    best: tuple[float, str, list[Row]] | None = None
    for delimiter in DELIMITERS:
        if (best and best[0] == 1) or not any(delimiter in line for line in sample):
            continue
        if not (rows := _rows(sample, delimiter)):
            return delimiter, rows
        width = _usual_width(rows)
        share = sum(len(row.cells) == width for row in rows) / len(rows)
        within_text = delimiter == " " and share < 1 and (best is not None or width < 3)
        if width > 1 and not within_text and (best is None or share > best[0]):
            best = share, delimiter, rows
    return (",", _rows(sample, ",")) if best is None else best[1:]


def _lacks_row_names(header: Row, body: list[Row]) -> bool:
    """Whether a row is a header as R's `write.table` leaves it: one cell short, above rows that start with a name."""
    width, names = len(header.cells) + 1, [row.cells[0] for row in body]
    return (
        all(header.cells)
        and len(set(names)) == len(names) > 1
        and all(len(row.cells) == width for row in body[:-1])
        and any(row.length == width for row in body)
        and not any(map(DECIMAL_POINT.fullmatch, names))
    )


def _short_header(rows: list[Row]) -> int:
    """Which row is a header that lacks the row names, or -1. A title can be one cell short by chance."""
    width = _usual_width(rows)
    first = next(i for i, row in enumerate(rows) if len(row.cells) == width)
    are_names = rows[first].cells[0] == "1" or not any(_is_number(row.cells[0]) for row in rows[first:])
    is_header = first and rows[first - 1].length > 1 and are_names and _lacks_row_names(rows[first - 1], rows[first:])
    return first - 1 if is_header else -1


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
