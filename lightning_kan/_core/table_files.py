"""Writes tables as CSV, Parquet or xlsx, in which no text of a user's can become a formula."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan._core.files import AnyPath, replacing

Write = Callable[[pa.Table], None]

_CELLS_AT_A_TIME = 1 << 20
_ROWS_IN_A_SHEET = 1_048_576
_FORMULA = r"^([\t\r]|[\s\pZ\v\x1c-\x1f\x85]*[-+=@])"
_NUMBER = r"^ *[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def open_scores(path: AnyPath) -> AbstractContextManager[Write]:
    """Yield what appends rows to a Parquet, xlsx or CSV file, by its suffix. The file appears only once it is whole."""
    writers = {".csv": _csv, ".parquet": _parquet, ".pq": _parquet, ".xlsx": _workbook}
    if path.suffix.lower() not in writers:
        raise ValueError(f"'{path}' must end in .csv, .parquet or .xlsx")
    return writers[path.suffix.lower()](path)


def write_tables(path: AnyPath, tables: pa.Table | Iterable[pa.Table]) -> int:
    """Write them as one file, and return its number of rows."""
    rows = 0
    with open_scores(path) as write:
        for table in [tables] if isinstance(tables, pa.Table) else tables:
            write(table)
            rows += len(table)
    return rows


@contextmanager
def _csv(path: AnyPath) -> Iterator[Write]:
    with replacing(path) as file:

        def write(table: pa.Table) -> None:
            if file.tell() == 0:
                file.write(_lines([pa.array([name]) for name in table.column_names]))
            for batch in table.combine_chunks().to_batches(1 + _CELLS_AT_A_TIME // table.num_columns):
                file.write(_lines(batch.columns))

        yield write


def _lines(columns: list[pa.Array]) -> pa.Buffer:
    """Return rows as CSV. Arrow's own writer would quote all text or none."""
    cells = [column.cast(pa.string()).fill_null("") for column in columns]
    is_number = (pa.types.is_integer(column.type) or pa.types.is_floating(column.type) for column in columns)
    texts, splits = [place for place, numeric in enumerate(is_number) if not numeric], pa.scalar(False)
    for place in texts:
        # Such a row's text is quoted, since a spreadsheet that splits at semicolons would find a formula within a cell.
        splits = pc.or_(splits, pc.match_substring_regex(cells[place], r"[;\t\r]"))
    for place in texts:
        cell = _defused(cells[place])
        quoted = pc.or_(splits, pc.match_substring_regex(cell, r'[,"\n]'))
        cells[place] = _wrapped(pc.replace_substring(cell, '"', '""'), quoted, '"', '"')
    rows = pc.binary_join_element_wise(*cells, ",")
    rows = _wrapped(rows, pc.equal(rows, ""), '"', '"')  # A reader would skip an empty line.
    lines = pa.ListArray.from_arrays([0, len(rows)], pc.binary_join_element_wise(rows, "\n", ""))
    return pc.binary_join(lines, "")[0].as_buffer()


def _defused(text: pa.Array) -> pa.Array:
    """Put an apostrophe before what a spreadsheet would run as a formula, so that it stays text."""
    runs = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    return _wrapped(text, runs, "'", "")


def _wrapped(text: pa.Array, chosen: pa.Array, before: str, after: str) -> pa.Array:
    return pc.replace_with_mask(text, chosen, pc.binary_join_element_wise(before, text.filter(chosen), after, ""))


@contextmanager
def _parquet(path: AnyPath) -> Iterator[Write]:
    import pyarrow.parquet as pq

    with replacing(path) as file, ExitStack() as stack:
        writers: list[Any] = []

        def write(table: pa.Table) -> None:
            if not writers:
                writers.append(stack.enter_context(pq.ParquetWriter(file, table.schema)))
            writers[0].write_table(table)

        yield write


@contextmanager
def _workbook(path: AnyPath) -> Iterator[Write]:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet, rows = book.create_sheet("scores"), 0

    def as_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if ILLEGAL_CHARACTERS_RE.search(value):
            raise ValueError(f"a workbook cannot hold the control character in {value!r}: write CSV or Parquet")
        cell = WriteOnlyCell(sheet, value)
        cell.data_type = "s"
        return cell

    def write(table: pa.Table) -> None:
        nonlocal rows
        if rows + len(table) >= _ROWS_IN_A_SHEET:
            raise ValueError(f"a sheet holds at most {_ROWS_IN_A_SHEET:,} rows: write CSV or Parquet")
        if rows == 0:
            sheet.append([*map(as_cell, table.column_names)])
        for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
            sheet.append([*map(as_cell, row)])
        rows += len(table)

    yield write
    with replacing(path) as file:
        book.save(file)
