"""The shard format. A folder holds:

| File | Holds |
|---|---|
| `shards.json` | a `Manifest`, and the format version |
| `rows-00000.npy`, ... | a record for each row: numbers in `values` or float64 `wide`, and categories in `codes` |
| `verbatim.parquet` | as text, the columns that a record cannot hold exactly, such as ids |

The field names of `Manifest`, `Column` and `CsvOptions` are the keys of `shards.json`.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from lightning_kan.data.errors import DataError
from lightning_kan.data.io.values import Kind

FORMAT = 2
MANIFEST = "shards.json"
VERBATIM = "verbatim.parquet"


@dataclass
class Column:
    """How one column is stored.

    Attributes:
        name: Its name.
        kind: "text" is an index into `categories`, or -1 for an empty cell. "id" is stored only verbatim, and
            "omitted" not at all.
        start: Its place in a record's `values`, `codes` or `wide`.
        offset, scale: For each of its k values, the number is `offset + scale * stored`. NaN is a gap.
        single, style: As in `features.Numeric`.
        categories: The distinct cells of a text column, as written.
        verbatim: Whether `verbatim.parquet` has it too.
        wide: Whether it is stored in `wide`, as it is: it holds dates, or outliers that would blur the other values.
        reads_as: For a column that was typed as text, what the standard encoding takes it for, if not categories.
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
        """Its values (n, k) in these records."""
        stored = records[self.part][:, self.span]
        if not self.is_scaled:
            return stored.astype(np.float64 if self.wide else np.float32)
        numbers: np.ndarray = stored * np.array(self.scale) + np.array(self.offset)
        return numbers


@dataclass
class Manifest:
    """`shard_rows` is the length of every shard but the last, and `checksums` the CRC-32 of each one's records."""

    dtype: str
    rows: int
    shard_rows: int
    named: bool
    csv: dict[str, Any]
    columns: list[Column]
    checksums: list[int] = field(default_factory=list)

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
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises DataError for a manifest that is damaged or of a newer format."""
        try:
            fields = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            if (version := fields.pop("format")) <= FORMAT:
                return cls(**fields | {"columns": [Column(**column) for column in fields["columns"]]})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(folder / MANIFEST, str(error)) from error
        raise DataError(
            f"the shards in {str(folder)!r} have format {version}, but this version reads up to {FORMAT}; "
            "upgrade lightning-kan"
        )


def shard_name(number: int) -> str:
    return f"rows-{number:05d}.npy"


def damaged(path: Path, cause: str) -> DataError:
    return DataError(f"{str(path)!r} is missing, truncated or damaged ({cause}); copy or convert the table again")
