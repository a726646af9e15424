"""Reads a delimited text file into columns of text. Arrow and the standard library do the parsing."""

import codecs
import csv
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.layout import BLANK, Layout, find_layout
from lightning_kan.data.table import CsvOptions, Hints, Table, fold

log = logging.getLogger(__name__)

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUMPY": "a NumPy file",
}
TOTALS = {"total", "totals", "grand total", "sum"}


def read_delimited(data: bytes, origin: str, options: CsvOptions, hints: Hints) -> Table:
    """The table in the bytes of a text file, which may be gzipped. Every column is text, and an empty cell is null.

    Raises DataError, with the line where there is one, for a file that is empty, binary, truncated or ragged.
    """
    data = _as_utf8(_decompressed(data, origin), origin, options.encoding, hints.fallback.encoding or "cp1252")
    layout = find_layout(_lines(data), origin, options, hints)
    columns = _parse_quickly(data, layout) or _parse_carefully(data, layout, origin)
    columns = _without_blank_rows(columns)
    _refuse_totals(columns, origin)
    return Table(
        origin,
        layout.names,
        len(columns[0]),
        columns.__getitem__,
        named=layout.named,
        typed=False,
        options=replace(options, decimal=layout.decimal),
    )


def _decompressed(data: bytes, origin: str) -> bytes:
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise DataError(f"{origin} is a truncated or damaged gzip file ({error}); copy it again") from error


def _as_utf8(data: bytes, origin: str, encoding: str | None, fallback: str) -> bytes:
    for signature, kind in OTHER_FORMATS.items():
        if data.startswith(signature):
            raise DataError(f"{origin} is {kind}; save the table as CSV or Parquet")
    head = data[:4096]
    encoding = encoding or next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    if encoding is None and head.count(0) > len(head) / 3:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        if encoding is not None:
            data = data.decode(encoding).encode()
        elif not _is_utf8(data):
            data = data.decode(fallback).encode()
            log.info("%s is not UTF-8, so it is read as %s; set csv.encoding to change that", origin, fallback)
    except LookupError as error:
        raise DataError(f"csv.encoding {encoding!r} is unknown; give a Python codec, such as 'cp1251'") from error
    except UnicodeError as error:
        raise DataError(
            f"{origin} is not readable text ({error}); give a CSV or Parquet file, or set csv.encoding"
        ) from error
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", data[:4096])) > len(head) / 20:
        raise DataError(f"{origin} is a binary file that starts with {head[:8]!r}; give a CSV or Parquet file")
    # DOS programs end a file with Ctrl-Z.
    return data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")


def _is_utf8(data: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        # In pieces, as the decoded whole can be four times the size of the file.
        for start in range(0, len(data), 1 << 20):
            decoder.decode(data[start : start + (1 << 20)])
    except UnicodeDecodeError:
        return False
    return True


def _lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")


def _parse_quickly(data: bytes, layout: Layout) -> list[pa.ChunkedArray] | None:
    """Arrow's parse, or None for what it refuses or would misread: runs of spaces, a padded or unclosed quote."""
    from pyarrow import csv as arrow_csv

    if layout.delimiter == " " or data.count(b'"') % 2 or f'{layout.delimiter} "'.encode() in data:
        return None
    start = sum(len(line.encode()) for line in islice(_lines(data), layout.skipped_lines))
    names = [str(position) for position in range(layout.cells)]
    try:
        columns = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(data).slice(start)),
            arrow_csv.ReadOptions(column_names=names, block_size=1 << 24),
            arrow_csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        ).columns
    except pa.ArrowInvalid:
        return None
    width = len(layout.names)
    return columns[:width] if all(column.null_count == len(column) for column in columns[width:]) else None


def _parse_carefully(data: bytes, layout: Layout, origin: str) -> list[pa.ChunkedArray]:
    """The standard library's parse, which is slower, but takes more dialects and knows its line numbers."""
    rows = _checked_rows(data, layout, origin)
    chunks: list[list[pa.Array]] = [[] for _ in layout.names]
    while block := list(islice(rows, 1 + 1_000_000 // len(chunks))):
        for column, cells in zip(chunks, zip(*block, strict=True), strict=True):
            column.append(pa.array([cell or None for cell in cells], pa.string()))
    return [pa.chunked_array(column, pa.string()) for column in chunks]


def _checked_rows(data: bytes, layout: Layout, origin: str) -> Iterator[list[str]]:
    width = len(layout.names)
    reader = layout.reader(islice(_lines(data), layout.skipped_lines, None), strict=True)
    line = layout.skipped_lines + 1
    try:
        for row in reader:
            if not all(map(BLANK.fullmatch, row)) and row != ["```"]:
                if len(row) < width or any(cell.strip() for cell in row[width:]):
                    raise DataError(
                        f"line {line} of {origin} has {len(row)} cells where the table has {width} "
                        f"({quoted([layout.delimiter.join(row)])}); complete or remove it, or set csv.delimiter"
                    )
                yield row[:width]
            line = layout.skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"line {line} of {origin} has a stray or unclosed quote ({error}); mend or remove it"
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
    if len(columns[0]) < 3:
        return
    column = next(column for column in columns if column[-1].is_valid)
    word = column[-1].as_py()
    if fold(word).rstrip(":") in TOTALS and pc.sum(pc.equal(column, word)).as_py() == 1:
        raise DataError(f"the last row of {origin} starts with {word!r}, so it holds totals, not data; remove it")
