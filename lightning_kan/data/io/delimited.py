"""Reads a delimited text file into columns of text."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.layout import BLANK, SAMPLE_LINES, Layout, find_layout, first_lines, is_total, totals_error
from lightning_kan.data.io.records import Dialect
from lightning_kan.data.io.table import CsvOptions, Hints, Table
from lightning_kan.data.io.text import count_lines


def read_delimited(
    blocks: Iterator[str], origin: str, options: CsvOptions, hints: Hints, rank: int = 0, ranks: int = 1
) -> Iterator[Table]:
    """The table in blocks of text, a chunk for each. Every column is text, and an empty cell is null.

    Of several `ranks`, each parses the blocks that fall to it in turn.
    Raises DataError, with the line where there is one, for a file that is empty, truncated or ragged.
    """
    text, sample = "", list[str]()
    while len(sample) < SAMPLE_LINES and (block := next(blocks, "")):
        sample = first_lines(text := text + block)
    layout = find_layout(sample, origin, options, hints)
    options, line, rows, last = replace(options, decimal=layout.decimal), layout.skipped_lines + 1, 0, None
    text = block = text[sum(map(len, sample[: layout.skipped_lines])) :]
    turns = cycle(range(ranks))
    while text or (text := next(blocks, "")):
        lines = count_lines(text)
        if next(turns) != rank:
            line, rows, last, text, block = line + lines, rows + lines, None, "", ""
            continue
        columns = _without_blank_rows(_columns(Dialect(text, layout.delimiter), lines, layout, origin, line))
        line, text, block = line + lines, "", ""
        if len(columns[0]):
            rows, last = rows + len(columns[0]), columns
            yield Table(origin, layout.names, len(columns[0]), columns.__getitem__, layout.named, False, options)
    if last is not None and rows >= 3:
        column = next(column for column in last if column[-1].is_valid)
        if is_total(word := column[-1].as_py()) and pc.sum(pc.equal(column, word)).as_py() == 1:
            raise totals_error(word, origin)


def _columns(dialect: Dialect, lines: int, layout: Layout, origin: str, first_line: int) -> list[pa.ChunkedArray]:
    """Parse a block. A row may have more cells than the table has columns, as long as those are empty."""
    (columns, others), text, width = dialect.columns(layout.cells), dialect.text, len(layout.names)
    total = len(columns[0]) + len(others)
    # Arrow lets two stray quotes swallow the lines between them, and an unclosed one the rest.
    if '"' in text and (total < lines or text.count('"') % 2) and (at := dialect.first_stray_quote()) is not None:
        line = first_line + count_lines(text[:at])
        raise DataError(f"line {line} of {origin} has a stray or unclosed quote; mend or remove it")
    numbers = np.delete(np.arange(total), [*others]) if others or width < layout.cells else np.empty(0, int)
    others = {number: row for number, row in others.items() if not all(map(BLANK.fullmatch, row)) and row != ["```"]}
    wrong = {number: row for number, row in others.items() if len(row) < width or any(map(str.strip, row[width:]))}
    for column in columns[width:]:
        if (place := pc.index(pc.match_substring_regex(column, r"\S"), True).as_py()) >= 0:
            wrong[int(numbers[place])] = [each[place].as_py() or "" for each in columns]
    if wrong:
        row, before = wrong[number := min(wrong)], int(np.searchsorted(numbers, min(wrong)))
        within = sum(pc.sum(pc.count_substring(column[:before], "\n")).as_py() or 0 for column in columns)
        raise DataError(
            f"line {first_line + number + within} of {origin} has {len(row)} cells where the table has {width} "
            f"({quoted([layout.delimiter.join(row)])}); complete or remove it, or set csv.delimiter"
        )
    if not others:
        return columns[:width]
    order = np.argsort(np.concatenate([numbers, [*others]]))
    added = (pa.array([row[position] or None for row in others.values()], pa.string()) for position in range(width))
    return [pa.chunked_array([*own.chunks, more]).take(order) for own, more in zip(columns, added, strict=False)]


def _without_blank_rows(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= pc.match_substring_regex(column, f"^{BLANK.pattern}$").fill_null(True).to_numpy()
        if not blank.any():
            return columns
    keep = pa.array(~blank)
    return [column.filter(keep) for column in columns]
