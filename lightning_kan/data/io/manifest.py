"""The shard format. `shards.py` reads it, and `data.shards` writes it and trains from it. A folder holds:

| File | Holds |
|---|---|
| `shards.json` | a `Manifest`, and the format version |
| `rows-00000.npy`, ... | a record for each row: numbers in `values` or float64 `wide`, and categories in `codes` |
| `verbatim.parquet` | as text, the columns that a record cannot hold exactly, such as ids |
| `aside.npy` | for a large table, records of a few columns that may be targets, which spare a pass over the rest |
| `pieces.npy` | for a large table, the checksum of each few rows, as `pieces.py` defines it |

The field names of `Manifest`, `Column` and `CsvOptions` are the keys of `shards.json`.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from lightning_kan._core.files import AnyPath
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.cache import read_bytes
from lightning_kan.data.io.values import Kind

FORMAT = 2
MANIFEST = "shards.json"
VERBATIM = "verbatim.parquet"
ASIDE = "aside.npy"
PIECES = "pieces.npy"
LARGE_BYTES = 1 << 26


@dataclass
class Column:
    """How one column is stored.

    Attributes:
        name: Its name.
        kind: "text" is an index into `categories`, or -1 for an empty cell. "id" is stored only verbatim, and
            "omitted" not at all.
        start: Its place in a record's `values`, `codes` or `wide`.
        offset, scale: For each of its k values, the number is `offset + scale * stored`. NaN is a gap.
        single, style: As in `encoders.Numeric`.
        categories: The distinct cells of a text column, as written.
        verbatim: Whether `verbatim.parquet` has it too.
        wide: Whether it is stored in `wide`, as it is: it holds dates, or outliers that would blur the other values.
        reads_as: For a column that was typed as text, what the standard encoding takes it for, if not categories.
        typed: Whether the source gave the column a type, so that a word such as NA is no missing cell.
        placeholders: For numbers, how often each word that was read as a gap was written.
        empty: Whether it has no value at all, so that its kind is arbitrary.
        radius, gaps: Half the range of each of its values in all rows, and those that some rows lack. `radius` is empty
            where they were not recorded.
    """

    name: str
    kind: Kind | Literal["text", "id", "omitted"]
    start: int = 0
    offset: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    single: bool = False
    style: str | None = None
    categories: list[str] = field(default_factory=list)
    verbatim: bool = False
    wide: bool = False
    reads_as: Kind | None = None
    typed: bool = False
    placeholders: dict[str, int] = field(default_factory=dict)
    empty: bool = False
    radius: list[float] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        """How many places it takes in a record."""
        return len(self.offset) + (self.kind == "text")

    @property
    def is_scaled(self) -> bool:
        return any(self.offset) or any(scale != 1 for scale in self.scale)

    @property
    def is_exact(self) -> bool:
        return self.verbatim or not self.is_scaled

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.offset))

    @property
    def part(self) -> str:
        """The field of a record that holds it."""
        return "codes" if self.kind == "text" else "wide" if self.wide else "values"

    def numbers(self, records: np.ndarray) -> np.ndarray:
        """This column's values (n, k) in these records."""
        stored = records[self.part][:, self.span]
        if not self.is_scaled:
            return stored.astype(np.float64 if self.wide else np.float32)
        numbers: np.ndarray = stored * np.array(self.scale) + np.array(self.offset)
        return numbers


@dataclass
class Manifest:
    """A folder's `shards.json`. All shards but the last have `shard_rows` rows, and `checksums` are CRC-32s.

    Attributes:
        aside: The positions of the columns that `aside.npy` has too.
        lies_in: In the cache only: the path of a matrix that is the one shard. It has no checksum.
        piece_rows: Unless it is 0, the rows of a piece, which divides `shard_rows`. `checksums` then has one entry,
            that of the values in `pieces.npy`.
        counts: For a large table, how many rows have each code from -1 on, for each text column.
    """

    dtype: str
    rows: int
    shard_rows: int
    named: bool
    csv: dict[str, Any]
    columns: list[Column]
    checksums: list[int] = field(default_factory=list)
    aside: list[int] = field(default_factory=list)
    aside_checksums: list[int] = field(default_factory=list)
    lies_in: str | None = None
    piece_rows: int = 0
    counts: list[list[int]] = field(default_factory=list)

    @property
    def pieces(self) -> int:
        return self.piece_rows and -(-self.rows // self.piece_rows)

    def of_aside(self) -> "Manifest":
        """`aside.npy` as a table of one shard."""
        columns: list[Column] = []
        for column in (self.columns[position] for position in self.aside):
            columns.append(replace(column, start=sum(earlier.part == column.part for earlier in columns)))
        return Manifest(self.dtype, self.rows, self.rows, self.named, self.csv, columns, self.aside_checksums)

    @property
    def wide_values(self) -> int:
        return sum(len(column.offset) for column in self.columns if column.wide)

    @property
    def record(self) -> np.dtype:
        values = sum(len(column.offset) for column in self.columns if not column.wide)
        codes = sum(column.kind == "text" for column in self.columns)
        stored = np.dtype(self.dtype).newbyteorder("<")
        # Padded by hand, so that the codes and the next record are aligned.
        values += values * stored.itemsize % 4 // 2
        parts: list[Any] = [("values", stored, (values,)), ("codes", "<i4", (codes,))]
        return np.dtype(parts + [("wide", "<f8", (self.wide_values,))] * bool(self.wide_values))

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **vars(self)}, default=vars)

    @classmethod
    def read(cls, folder: AnyPath) -> Self:
        """Reads a folder's manifest. Raises DataError if it is damaged or of a newer format."""
        try:
            fields = json.loads(read_bytes(folder / MANIFEST))
            if (version := fields.pop("format")) <= FORMAT:
                return cls(**fields | {"columns": [Column(**column) for column in fields["columns"]]})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(folder / MANIFEST, str(error)) from error
        raise DataError(
            f"the shards in {str(folder)!r} have format {version}, but this version reads up to {FORMAT}; "
            "upgrade lightning-kan"
        )


def is_large(size: int) -> bool:
    """Whether a pass over so many bytes is worth sparing."""
    return size >= LARGE_BYTES


def shard_name(number: int) -> str:
    return f"rows-{number:05d}.npy"


def damaged(path: AnyPath, cause: str) -> DataError:
    return DataError(f"{str(path)!r} is missing, truncated or damaged ({cause}); copy or convert the table again")
