"""Reads an Excel workbook. Its titles and header are found as a CSV's are, and its cells keep their types."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from lightning_kan.data.errors import DataError, check_columns, quoted
from lightning_kan.data.io.files import File
from lightning_kan.data.io.layout import BLANK, NUMERIC, SAMPLE_LINES, Row, is_total, layout_of, totals_error
from lightning_kan.data.io.parsing import looks_like_dates
from lightning_kan.data.io.table import CsvOptions, Hints, Table, fold, rows_in_a_chunk, untyped

log = logging.getLogger(__name__)

Cells = tuple[Any, ...]


def read_workbook(file: File, options: CsvOptions, hints: Hints) -> Iterator[Table]:
    """The table in chunks. Raises DataError for a damaged file, or one of several tables with no `options.sheet`."""
    import openpyxl

    try:
        with file.open() as stream:
            with warnings.catch_warnings(action="ignore"):  # They are about styles.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(book):
                sheet = _choose_sheet(book.worksheets, file.origin, options.sheet)
                yield from _chunks(sheet.iter_rows(values_only=True), file.origin, options, hints)
    except DataError:
        raise
    except Exception as error:  # The zip, the XML and each part of a workbook all raise errors of their own.
        raise DataError(f"{file.origin} is a truncated or damaged workbook ({error}); save it again") from error


def _choose_sheet(sheets: list[Any], origin: str, wanted: str | None) -> Any:
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs record a wrong size, at which reading would stop.
    if wanted is None:
        # Beside a table there are often empty sheets, and a sheet of notes in one column.
        ranks = [min(_widest_two_rows(sheet), 2) for sheet in sheets]
        chosen = [sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max(ranks) > 0]
        if len(chosen) == 1 < sum(map(bool, ranks)):
            log.info("the table in %s is on sheet %r; set csv.sheet to read another", origin, chosen[0].title)
    else:
        chosen = [sheet for sheet in sheets if fold(sheet.title) == fold(wanted)]
    if len(chosen) == 1:
        return chosen[0]
    if wanted is None and not chosen:
        raise DataError(f"{origin} is empty; export the table again")
    problem = "has several sheets" if wanted is None else f"has no sheet {wanted!r}"
    titles = [sheet.title for sheet in chosen or sheets]
    raise DataError(f"{origin} {problem}; set csv.sheet to one of {quoted(titles, 12)}")


def _widest_two_rows(sheet: Any) -> int:
    """How many cells the second fullest of the first rows has, or 1 for a sheet with a lone row."""
    rows = islice(sheet.iter_rows(values_only=True), SAMPLE_LINES)
    counts = sorted(sum(cell is not None for cell in row) for row in rows)
    second = counts[-2] if len(counts) > 1 else 0
    return second or int(any(counts))


def _chunks(sheet: Iterator[Cells], origin: str, options: CsvOptions, hints: Hints) -> Iterator[Table]:
    first = list(islice(sheet, SAMPLE_LINES))
    check_columns(widest := max(map(len, first), default=0), origin)
    shown = (
        (n, ["" if cell is None else str(cell).strip() for cell in _fitted(row, widest)]) for n, row in enumerate(first)
    )
    sample = [Row(number, number + 1, cells) for number, cells in shown if not _is_blank(cells)]
    layout = layout_of(sample, ",", origin, options, replace(hints, fallback=replace(hints.fallback, decimal=".")))
    options, width, count, columns = replace(options, decimal=layout.decimal), len(layout.names), 0, []

    def rows() -> Iterator[Cells]:
        for number, row in islice(enumerate(chain(first, sheet), 1), layout.skipped_lines, None):
            if any(cell is not None and str(cell).strip() for cell in row[width:]) and not _is_blank(row):
                raise DataError(f"row {number} of {origin} has a value beyond the table's {width} columns; remove it")
            if not _is_blank(row):
                yield _fitted(row, width)

    data = rows()
    while block := list(islice(data, 1 + rows_in_a_chunk(width) // 8)):
        count, columns = count + len(block), [*zip(*block, strict=True)]
        yield Table(origin, layout.names, len(block), [*map(_column, columns)].__getitem__, layout.named, True, options)
    last = next((column for column in columns if column[-1] is not None), None)
    if last and count >= 3 and is_total(last[-1]) and last.count(last[-1]) == 1:
        raise totals_error(last[-1], origin)


def _fitted(row: Cells, width: int) -> Cells:
    return (*row[:width], *[None] * (width - len(row)))  # A workbook leaves out the empty cells at the end of a row.


def _is_blank(row: Sequence[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and BLANK.fullmatch(cell)) for cell in row)


def _column(cells: Cells) -> pa.Array:
    """Cells of one type stay that. A mix, or numbers and dates that were entered as text, read as a CSV's cells do."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if str not in kinds and (len(kinds) <= 1 or kinds == {int, float}):
        exact = kinds != {int} or all(cell is None or abs(cell) < 2**63 for cell in cells)
        return pa.array(
            cells if kinds != {int, float} and exact else [None if cell is None else float(cell) for cell in cells]
        )
    words = [None if cell in (None, "") else str(cell) for cell in cells]
    text = pa.array(words, pa.large_string())
    distinct = [word.strip() for word in set(words) if word]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,14}", word) for word in distinct):
        return pa.array([None if word is None else int(word) for word in words], pa.int64())
    are_numbers = any(map(NUMERIC.fullmatch, distinct)) and not any(re.fullmatch(r"0\d+", word) for word in distinct)
    if kinds == {str} and not (are_numbers or looks_like_dates(text)):
        return text
    return untyped(text)
