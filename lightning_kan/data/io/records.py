"""Splitting delimited text into cells. Arrow's CSV parser does that, for every dialect."""

import re
from collections import defaultdict
from typing import Any

import pyarrow as pa

_QUOTED = r'"(?:[^"]|"")*+"'
# Arrow takes one ASCII character as its delimiter, and this one is made for that.
_UNIT_SEPARATOR = "\x1f"


class Dialect:
    """Text with one delimiter, in the form that Arrow reads. A space stands for any run of spaces and tabs."""

    def __init__(self, text: str, delimiter: str) -> None:
        self._mark = delimiter if len(delimiter.encode()) == 1 else _UNIT_SEPARATOR
        self._given = delimiter
        self.text = text
        is_padded = ' "' in text and re.search(f'{re.escape(delimiter)} +"', text)
        if delimiter == " " or delimiter != self._mark or is_padded:
            # What lies between quoted cells is tidied, and the cells are left as they are.
            parts = re.split(rf"(?<![^\s{re.escape(delimiter[-1])}])({_QUOTED})", f"\n{text}\n")
            parts[::2] = map(self._tidied, parts[::2])
            self.text = "".join(parts)[1:-1]

    def _tidied(self, text: str) -> str:
        if self._given == " ":
            return re.sub(r" ?([\r\n]) ?", r"\1", re.sub(r"[ \t]{2,}|\t", " ", text)) if text != " " else text
        text = text.replace(self._given, self._mark)
        return bare if (bare := text.rstrip(" ")).endswith((self._mark, "\n", "\r")) else text

    def columns(self, width: int) -> tuple[list[pa.ChunkedArray], dict[int, list[str]]]:
        """Return the records of `width` cells as columns, with null for an empty cell, and the others by number.

        Records are counted from 0, and an empty line is one of any width.
        """
        others: dict[int, dict[int, str]] = defaultdict(dict)

        def set_aside(row: Any) -> str:
            others[row.actual_columns][row.number - 1] = row.text
            return "skip"

        columns, records = self._parse(self.text, width, set_aside), dict[int, list[str]]()
        for count, texts in others.items():
            records.update(zip(texts, _as_rows(self._parse("\n".join(texts.values()), count, None)), strict=True))
        return columns, dict(sorted(records.items()))

    def records(self) -> list[list[str]]:
        """Return every record's cells."""
        columns, others = self.columns(1)
        singles = iter(_as_rows(columns))
        return [others.get(number) or next(singles) for number in range(len(columns[0]) + len(others))]

    def first_stray_quote(self) -> int | None:
        """Return where the first cell starts that opens a quote, and does not end where that is closed."""
        mark = re.escape(self._mark)
        found = re.match(rf'(?:(?:{_QUOTED}|(?!")[^{mark}\r\n]*+)(?:[{mark}\r\n]|\Z))*+', self.text)
        assert found is not None
        return None if found.end() == len(self.text) else found.end()

    def _parse(self, text: str, width: int, set_aside: Any) -> list[pa.ChunkedArray]:
        from pyarrow import csv

        names, data = [*map(str, range(width))], text.encode() or b"\n"
        columns: list[pa.ChunkedArray] = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=self._mark, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        ).columns
        return columns


def _as_rows(columns: list[pa.ChunkedArray]) -> list[list[str]]:
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string()).combine_chunks()
    rows: list[list[str]] = cells.fill_null("").to_numpy(zero_copy_only=False).reshape(len(columns), -1).T.tolist()
    return rows
