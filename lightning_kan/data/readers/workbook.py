"""Reads an Excel workbook as the lines of a CSV, so that its titles, header and cells are read as a CSV's are."""

import csv
import io
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.readers.layout import SAMPLE_LINES
from lightning_kan.data.table import fold


def read_sheet(path: Path, origin: str, wanted: str | None) -> Iterator[str]:
    """Yields a line for each row. Raises DataError for a damaged file, or one of several sheets with none `wanted`."""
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
        chosen = [sheet for sheet in sheets if any(any(map(_text, row)) for row in sheet.iter_rows(values_only=True))]
    else:
        chosen = [sheet for sheet in sheets if fold(sheet.title) == fold(wanted)]
    if len(chosen) == 1:
        return chosen[0]
    if wanted is None and not chosen:
        raise DataError(f"{origin} is empty; export the table again")
    problem = "has several sheets" if wanted is None else f"has no sheet {wanted!r}"
    titles = [sheet.title for sheet in chosen or sheets]
    raise DataError(f"{origin} {problem}; set csv.sheet to one of {quoted(titles, 12)}")


def _lines(rows: Iterator[tuple[Any, ...]]) -> Iterator[str]:
    # A workbook leaves out the empty cells at the end of a row.
    first = list(islice(rows, SAMPLE_LINES))
    width = max(map(len, first))
    for part in (first, rows):
        for row in part:
            csv.writer(line := io.StringIO()).writerow([*map(_text, row), *[""] * (width - len(row))])
            yield line.getvalue()


def _text(value: Any) -> str:
    # One line for each row, so that a line number in a message is the sheet's row number.
    return "" if value is None else " ".join(str(value).splitlines())
