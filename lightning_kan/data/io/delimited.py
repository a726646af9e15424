"""Reads a delimited text file into columns of text. Arrow and the standard library do the parsing."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data.errors import MAX_CELL_BYTES, DataError, check_columns, quoted
from lightning_kan.data.io.layout import BLANK, SAMPLE_LINES, Layout, csv_reader, find_layout
from lightning_kan.data.io.table import CsvOptions, Hints, Table, fold

TOTALS = {"total", "totals", "grand total", "sum"}
CHUNK_CHARACTERS = 1 << 25


def read_delimited(lines: Iterator[str], origin: str, options: CsvOptions, hints: Hints) -> Iterator[Table]:
    """The table in the lines of a text file, in chunks. Every column is text, and an empty cell is null.

    Raises DataError, with the line where there is one, for a file that is empty, truncated or ragged.
    """
    sample = list(islice(lines, SAMPLE_LINES))
    for line in sample:
        check_columns(1 + max(map(line.count, "\t;|,")), origin)
    layout = find_layout(sample, origin, options, hints)
    options = replace(options, decimal=layout.decimal)
    number, rows, last = layout.skipped_lines + 1, 0, None
    for data, count in _blocks(chain(sample[layout.skipped_lines :], lines)):
        columns = _parse_quickly(data, layout)
        # Arrow lets two stray quotes swallow the lines between them, so cells that span lines get a strict reading.
        if columns is None or (b'"' in data and len(columns[0]) < count):
            columns = _parse_carefully(data, layout, origin, number)
        columns = _without_blank_rows(columns)
        number += count
        if len(columns[0]):
            rows, last = rows + len(columns[0]), columns
            yield Table(origin, layout.names, len(columns[0]), columns.__getitem__, layout.named, False, options)
    if last is not None and rows >= 3:
        _refuse_totals(last, origin)


def _blocks(lines: Iterable[str]) -> Iterator[tuple[bytes, int]]:
    """Yields runs of lines that end outside any quotes, in UTF-8, with the number of lines in each."""
    block: list[str] = []
    size = quotes = 0
    for line in lines:
        block.append(line)
        size, quotes = size + len(line), quotes + line.count('"')
        # A quote that is still open a whole cell's length later is only a character, as in 5" disk.
        if size >= CHUNK_CHARACTERS + quotes % 2 * MAX_CELL_BYTES:
            yield "".join(block).encode(), len(block)
            block, size, quotes = [], 0, 0
    if block:
        yield "".join(block).encode(), len(block)


def _parse_quickly(data: bytes, layout: Layout) -> list[pa.ChunkedArray] | None:
    """Arrow's parse, or None for what it refuses or would misread: runs of spaces, a padded or unclosed quote."""
    from pyarrow import csv as arrow_csv

    if layout.delimiter == " " or data.count(b'"') % 2 or f'{layout.delimiter} "'.encode() in data:
        return None
    names = [str(position) for position in range(layout.cells)]
    try:
        columns = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(column_names=names, block_size=len(data) + 1),
            arrow_csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        ).columns
    except pa.ArrowInvalid:
        return None
    width = len(layout.names)
    return columns[:width] if all(column.null_count == len(column) for column in columns[width:]) else None


def _parse_carefully(data: bytes, layout: Layout, origin: str, first_line: int) -> list[pa.ChunkedArray]:
    """The standard library's parse, which is slower, but takes more dialects and knows its line numbers."""
    rows = _checked_rows(data, layout, origin, first_line)
    chunks: list[list[pa.Array]] = [[] for _ in layout.names]
    while block := list(islice(rows, 1 + 1_000_000 // len(chunks))):
        for column, cells in zip(chunks, zip(*block, strict=True), strict=True):
            column.append(pa.array([cell or None for cell in cells], pa.string()))
    return [pa.chunked_array(column, pa.string()) for column in chunks]


def _checked_rows(data: bytes, layout: Layout, origin: str, first_line: int) -> Iterator[list[str]]:
    width = len(layout.names)
    reader = csv_reader(io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline=""), layout.delimiter, strict=True)
    line = first_line
    try:
        for row in reader:
            if not all(map(BLANK.fullmatch, row)) and row != ["```"]:
                if len(row) < width or any(cell.strip() for cell in row[width:]):
                    raise DataError(
                        f"line {line} of {origin} has {len(row)} cells where the table has {width} "
                        f"({quoted([layout.delimiter.join(row)])}); complete or remove it, or set csv.delimiter"
                    )
                yield row[:width]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"line {line} of {origin} has a stray or unclosed quote, or too long a cell ({error}); mend or remove it"
        ) from error


def _without_blank_rows(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= pc.match_substring_regex(column, f"^{BLANK.pattern}$").fill_null(True).to_numpy()
        if not blank.any():
            return columns
    keep = pa.array(~blank)
    return [column.filter(keep) for column in columns]


def _refuse_totals(columns: list[pa.ChunkedArray], origin: str) -> None:
    column = next(column for column in columns if column[-1].is_valid)
    word = column[-1].as_py()
    if fold(word).rstrip(":") in TOTALS and pc.sum(pc.equal(column, word)).as_py() == 1:
        raise DataError(f"the last row of {origin} starts with {word!r}, so it holds totals, not data; remove it")
