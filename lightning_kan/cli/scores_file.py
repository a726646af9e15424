"""The output of `lightning-kan predict`."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_kan._core.files import AnyPath, replacing

Write = Callable[[pa.Table], None]

_ROWS_AT_A_TIME = 1 << 16
_ROWS_IN_A_SHEET = 1_048_576
_FORMULA = re.compile(r"[\t\r]|\s*(?![-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)[-+=@]")


class ScoresWriter(Callback):
    """A callback that writes scores as they come: any id, then `score`, or a column for each target or class."""

    def __init__(self, write: Write, target_names: list[str], ids: tuple[str, Iterator[str | None]] | None) -> None:
        self.rows = 0
        self._write = write
        self._columns = ["score"] if len(target_names) == 1 else target_names
        self._ids = ids
        self._waiting: list[pa.Table] = []
        self._written = 0
        if ids is not None and ids[0] in self._columns:
            raise ValueError(f"the id column {ids[0]!r} has the name of a column of scores: rename it")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Tensor,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        scores = outputs.reshape(len(batch), -1)
        if scores.shape[1] != len(self._columns):
            raise ValueError(f"the model gave {scores.shape[1]} scores a row for {len(self._columns)} targets")
        columns = dict(zip(self._columns, scores.cpu().double().T.contiguous().numpy(), strict=True))
        if self._ids is not None:
            name, cells = self._ids
            columns = {name: pa.array(islice(cells, len(scores)), pa.string()), **columns}
        self._waiting.append(pa.table(columns))
        self.rows += len(scores)
        if self.rows - self._written >= _ROWS_AT_A_TIME:
            self._flush()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._write(pa.concat_tables(self._waiting))
        self._waiting, self._written = [], self.rows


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


def _rows(table: pa.Table, *, header: bool) -> Iterator[Any]:
    if header:
        yield table.column_names
    yield from zip(*(column.to_pylist() for column in table.columns), strict=True)


@contextmanager
def _csv(path: AnyPath) -> Iterator[Write]:
    def as_cell(value: Any) -> Any:
        # A spreadsheet would run this as a formula. After an apostrophe it stays text.
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    with replacing(path, text=True) as file:
        # Quoted, since a spreadsheet that splits at semicolons would otherwise find a formula within a cell.
        plain, quoting = (
            csv.writer(file, lineterminator="\n", quoting=how) for how in (csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC)
        )

        def write(table: pa.Table) -> None:
            for row in _rows(table, header=file.tell() == 0):
                splits = any(isinstance(value, str) and re.search("[;\t\r]", value) for value in row)
                (quoting if splits else plain).writerow(map(as_cell, row))

        yield write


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
        for row in _rows(table, header=rows == 0):
            sheet.append([*map(as_cell, row)])
        rows += len(table)

    yield write
    with replacing(path) as file:
        book.save(file)
