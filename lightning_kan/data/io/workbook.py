"""Reads an Excel workbook as the lines of a CSV, so that its titles, header and cells are read as a CSV's are."""

import csv
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.layout import SAMPLE_LINES
from lightning_kan.data.io.table import fold

log = logging.getLogger(__name__)


def read_sheet(path: Path, origin: str, wanted: str | None) -> Iterator[str]:
    """Yields a line for each row. Raises DataError for a damaged file, or one of several tables with none `wanted`."""
    import openpyxl

    try:
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # They are about styles.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                sheet = _choose_sheet(book.worksheets, origin, wanted)
                yield from _lines(sheet.iter_rows(values_only=True))
    except DataError:
        raise
    except Exception as error:  # The zip, the XML and each part of a workbook all raise errors of their own.
        raise DataError(f"{origin} is a truncated or damaged workbook ({error}); save it again") from error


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


def _lines(rows: Iterator[tuple[Any, ...]]) -> Iterator[str]:
    # A workbook leaves out the empty cells at the end of a row.
    first = list(islice(rows, SAMPLE_LINES))
    width = max(map(len, first))
    for row in chain(first, rows):
        csv.writer(line := io.StringIO()).writerow([*row, *[None] * (width - len(row))])
        yield line.getvalue()
