"""Reads a delimited text file, gzipped or not and in any usual encoding, into columns of text."""

import codecs
import csv
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data.errors import MAX_CELL_BYTES, MAX_LINE_CHARACTERS, DataError, check_columns, quoted
from lightning_kan.data.io.layout import BLANK, SAMPLE_LINES, Layout, csv_reader, find_layout
from lightning_kan.data.io.table import CsvOptions, Hints, Table, fold

log = logging.getLogger(__name__)

TOTALS = {"total", "totals", "grand total", "sum"}
CHUNK_CHARACTERS = 1 << 25
GZIP = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_lines(file: Path | bytes, origin: str, encoding: str | None, fallback: str) -> Iterator[str]:
    """Yields each line with its ending. `fallback` is the encoding of a file that is not Unicode.

    Raises DataError for a file that is binary, damaged or not in that encoding.
    """
    try:
        with _open(file) as stream:
            head = stream.read(4096)
        encoding = encoding or _wide_encoding(head)
        start = head.decode(encoding or "latin-1", errors="replace")
        if len(_CONTROL_CHARACTER.findall(start)) > len(start) / 20:
            raise DataError(f"{origin} is a binary file that starts with {head[:8]!r}; give a CSV or Parquet file")
        encoding = encoding or _narrow_encoding(file, origin, fallback)
        with io.TextIOWrapper(_open(file), encoding, newline="") as text:
            line = text.readline(MAX_LINE_CHARACTERS).removeprefix("\ufeff")
            while line:
                if len(line) >= MAX_LINE_CHARACTERS:
                    raise DataError(
                        f"{origin} has a line of over {MAX_LINE_CHARACTERS:,} characters, which is the limit; "
                        "give a table with one row on each line"
                    )
                yield line.removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z.
                line = text.readline(MAX_LINE_CHARACTERS)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{origin} is a truncated or damaged gzip file ({error}); copy it again") from error
    except LookupError as error:
        raise DataError(f"csv.encoding {encoding!r} is unknown; give a Python codec, such as 'cp1251'") from error
    except UnicodeError as error:
        raise DataError(f"{origin} is not readable text ({error}); give a table, or set csv.encoding") from error


def _open(file: Path | bytes) -> IO[bytes]:
    if isinstance(file, bytes):
        return cast(IO[bytes], gzip.open(io.BytesIO(file))) if file.startswith(GZIP) else io.BytesIO(file)
    with file.open("rb") as stream:
        zipped = stream.read(2) == GZIP
    return cast(IO[bytes], gzip.open(file)) if zipped else file.open("rb")


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file's first bytes show either."""
    if marked := next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None):
        return marked
    if head.count(0) > len(head) / 3:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return None


def _narrow_encoding(file: Path | bytes, origin: str, fallback: str) -> str:
    """UTF-8 if the whole file is valid as that, and otherwise `fallback`."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    with _open(file) as stream:
        try:
            while block := stream.read(1 << 20):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            log.info("%s is not UTF-8, so it is read as %s; set csv.encoding to change that", origin, fallback)
            return fallback
    return "utf-8"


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
    """Parses with Arrow. None for what it refuses or would misread: runs of spaces, a padded or unclosed quote."""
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
    """Parses with the standard library, which is slower, but takes more dialects and knows its line numbers."""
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
