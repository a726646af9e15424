"""A table whose columns are read on demand, and the ways in which a user names them."""

import difflib
import fnmatch
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan.data.errors import MAX_CELL_BYTES, DataError, check_columns, quoted

YAML_WORDS = {True: ("yes", "true", "on"), False: ("no", "false", "off")}
CHUNK_VALUES = 1 << 23
# What pandas and R leave when they save a frame's row numbers. In a sorted file those give the label away.
ROW_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")

Columns = str | int | Sequence[str | bool | int]


@dataclass(frozen=True)
class CsvOptions:
    r"""Options for reading a CSV, other delimited text or a workbook. Whatever is None is inferred from the file.

    Args:
        header: Whether the first row of the table holds the column names.
        delimiter: What stands between cells. A space stands for any run of spaces and tabs.
        encoding: The name of a Python codec, such as cp1251.
        decimal: The decimal mark, a point or a comma.
        date_format: A strptime format for the dates that are not in ISO order.
        sheet: The sheet to read, in a workbook that has several.
        missing: The cells that stand for no value besides an empty one, in any case and in any kind of table. By
            default a text file has NA, null, ? and the like, and a typed file or frame has none.

    Example:
        >>> from pathlib import Path
        >>> from lightning_kan.data import convert
        >>> _ = Path("prices.csv").write_text("price;sold\n1.250;3\n")  # 1.250 could be 1.25 or 1250.
        >>> convert("prices.csv", "prices", csv=CsvOptions(decimal=","))
        1
    """

    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    missing: Sequence[str | int | float] | None = None

    def __post_init__(self) -> None:
        vars(self).update(as_builtins(vars(self)))
        if (words := self.missing) is not None:
            vars(self)["missing"] = tuple(map(str, [words] if isinstance(words, str | int | float) else words))
        if self.delimiter == "\\t":  # as a shell passes it
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and not re.fullmatch(r'[^"\r\n]{1,8}', self.delimiter):
            raise DataError(f"csv.delimiter is {self.delimiter!r}; give what stands between cells, such as ';' or '::'")
        if self.decimal not in (None, ".", ","):
            raise DataError(f"csv.decimal is {self.decimal!r}; give '.' or ','")


NO_OPTIONS = CsvOptions()


@dataclass(frozen=True)
class Hints:
    """Expectations of a text file before it is read. Unlike options, they give way to what the file shows.

    Attributes:
        names: Column names that its header should hold.
        fallback: The options of the training table, for where this file is ambiguous.
    """

    names: Sequence[str] = ()
    fallback: CsvOptions = NO_OPTIONS


def names_among(options: Iterable[object]) -> list[str]:
    """The names, for `Hints`, in options that each give a column or a list of columns."""
    items = (item for option in options for item in (option if isinstance(option, list | tuple) else [option]))
    return [item for item in items if isinstance(item, str)]


def fold(text: str) -> str:
    """Normalises a name or a text cell for comparison: without case, padding or Unicode variants."""
    return unicodedata.normalize("NFKC", text).strip().strip("\0").casefold()


def rows_in_a_chunk(values_in_a_row: int) -> int:
    """How many rows to take at a time from a table that is not read whole."""
    return max(1, CHUNK_VALUES // max(values_in_a_row, 16))


def positional_names(count: int) -> list[str]:
    """Names for the columns of an array, or of a file with no header."""
    return [f"x{position}" for position in range(count)]


class _Untyped(pa.ExtensionType):
    def __init__(self, storage_type: pa.DataType) -> None:
        super().__init__(storage_type, "lightning_kan.untyped")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "_Untyped":
        return cls(storage_type)


def untyped(text: pa.Array) -> pa.Array:
    """Marks cells that a reader has made text of, such as a mix of numbers and words. They read as a CSV's do."""
    return marked_untyped(text.cast(pa.large_string()))


def marked_untyped(column: pa.Array) -> pa.Array:
    """The same mark on a column that keeps its own type."""
    return pa.ExtensionArray.from_storage(_Untyped(column.type), column)


@dataclass(frozen=True)
class Table:
    """Columns of equal length, read one at a time so that no second copy of a whole table is needed.

    Attributes:
        origin: What messages call the table.
        names: The column names. A repeated one raises DataError.
        rows: The number of rows.
        read: Gives the column at a position.
        named: False where the names are made up, so that only positions have meaning.
        typed: False where the source stores everything as text.
        options: How numbers and dates in text cells are written, where that is known.
    """

    origin: str
    names: list[str]
    rows: int
    read: Callable[[int], pa.Array | pa.ChunkedArray]
    named: bool = True
    typed: bool = True
    options: CsvOptions = NO_OPTIONS
    _positions: dict[str, int] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_columns(len(self.names), self.origin)
        object.__setattr__(self, "names", [*map(str, self.names)])  # A checkpoint with NumPy's strings does not load.
        object.__setattr__(self, "_positions", dict(zip(self.names, range(len(self.names)), strict=True)))
        if len(self._positions) < len(self.names):
            repeated = [name for name, count in Counter(self.names).items() if count > 1]
            raise DataError(f"{self.origin} has more than one column named {quoted(repeated)}; rename or remove one")

    @cached_property
    def _folded(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.names:
            groups.setdefault(fold(name), []).append(name)
        return groups

    def column(self, name: str) -> pa.Array:
        """The column with exactly this name, in one piece, and with any text as `large_string`."""
        return self.column_and_typing(name)[0]

    def column_and_typing(self, name: str) -> tuple[pa.Array, bool]:
        """`column`, and whether its source gave it a type. The cells of one that has none read as a CSV's do."""
        column = self.read(self._positions[name])
        typed = self.typed and not isinstance(column.type, _Untyped)
        if pa.types.is_string(column.type) or pa.types.is_string_view(column.type):
            column = column.cast(pa.large_string())
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        if pa.types.is_large_string(column.type) and len(column) > column.null_count and _may_be_long(column):
            lengths = pc.binary_length(column)
            if (longest := pc.max(lengths)).as_py() > MAX_CELL_BYTES:
                row = pc.index(lengths, longest).as_py() + 1
                raise DataError(
                    f"column {name!r} has {longest.as_py():,} bytes in data row {row}"
                    f", but the limit for a cell is {MAX_CELL_BYTES:,}; shorten it, or use ignore_columns"
                )
        return column, typed

    def take(self, name: str, rows: pa.Array) -> pa.Array:
        """These rows of a column, for another table's `read`."""
        column, typed = self.column_and_typing(name)
        return column.take(rows) if typed else marked_untyped(column.take(rows))

    def is_text(self, name: str) -> bool:
        """Whether the source types the column as text."""
        if not self.typed:
            return False
        kind = self.read(self._positions[name]).type
        return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))

    def position(self, name: str) -> int:
        return self._positions[name]

    def has(self, names: Iterable[str]) -> bool:
        """Whether there is a column with exactly each of these names."""
        return all(map(self._positions.__contains__, names))

    def preload(self, names: Sequence[str]) -> None:
        """Reads these columns ahead, in a subclass that reads several as fast as one. Here it does nothing."""

    def find(self, name: str) -> str | None:
        """The column called `name`, or else the only one that differs from it just by case or padding."""
        if name in self._positions:
            return str(name)
        matches = self._folded.get(fold(name), [])
        return matches[0] if len(matches) == 1 else None

    def select(self, wanted: str | int | Sequence[str | int], option: str) -> list[str]:
        """The columns that names, globs or positions stand for. Raises DataError, naming `option`, for a miss."""
        wanted = as_builtins(wanted)
        items = [wanted] if isinstance(wanted, str | int) else wanted
        return list(dict.fromkeys(name for item in items for name in self._select_one(item, option)))

    def _select_one(self, item: str | int, option: str) -> list[str]:
        if isinstance(item, bool):  # which is how YAML reads a bare yes or no
            matches = [name for name in self.names if fold(name) in YAML_WORDS[item]]
            if len(matches) != 1:
                raise DataError(f"{option} holds {item}, which is no column of {self.origin}; put the name in quotes")
            return matches
        if not isinstance(item, str):
            item = int(item)
            if self._positions.get(str(item), item) == item:
                return [self._at(item, option)]
            if item >= len(self.names):
                return [str(item)]
            raise DataError(
                f"{option} {item} could be a name or a position; write '{item}' in quotes for the column of that name, "
                f"or {item - len(self.names)} for the position"
            )
        if (name := self.find(item)) is not None:
            return [name]
        if re.fullmatch(r"-?\d+", item):
            return [self._at(int(item), option)]
        if matches := [name for name in self.names if fnmatch.fnmatchcase(fold(name), fold(item))]:
            return matches
        raise DataError(f"{option} column {item!r} not found in {self.origin}; {self.advice(item)}")

    def _at(self, position: int, option: str) -> str:
        count = len(self.names)
        if not -count <= position < count:
            raise DataError(
                f"{option} is position {position}, but {self.origin} has {count} columns; give 0 to {count - 1}"
            )
        return self.names[position]

    def advice(self, name: str) -> str:
        """What to tell a user who asked for a column that is not here."""
        if not self.named:
            return "it has no column names, so give a position (-1 is the last), or set csv.header if a file has them"
        if close := difflib.get_close_matches(fold(name), self._folded, n=1):
            return f"did you mean {self._folded[close[0]][0]!r}?"
        return f"its columns are {quoted(self.names, 12)}"


def _may_be_long(text: pa.Array) -> bool:
    """Whether some 64 cells in a row hold more than one may, which is far quicker to tell than the longest cell."""
    starts = np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset)
    return bool(max(np.diff(starts[::64]).max(initial=0), starts[-1] - starts[-min(64, len(starts))]) > MAX_CELL_BYTES)
