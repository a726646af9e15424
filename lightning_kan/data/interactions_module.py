"""The LightningDataModule for what users did with items."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from lightning.pytorch import LightningDataModule

from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import internal
from lightning_kan._core.rng import as_share, hashed
from lightning_kan.data.errors import DataError, after_rows
from lightning_kan.data.ids import check_present
from lightning_kan.data.io import open_source
from lightning_kan.data.io.table import CsvOptions, Hints, Table, names_among
from lightning_kan.data.io.values import read_values
from lightning_kan.data.matrices.opening import open_array
from lightning_kan.data.matrices.shared import SharedSource
from lightning_kan.data.matrices.sparse import SparseSource
from lightning_kan.data.splits import TRAIN, VAL, read_parts

ROWS_IN_A_CHUNK = 1 << 19


class Chunk(NamedTuple):
    """Some interactions (n): ids or row numbers, float32 weights, and each one's part of the split."""

    users: Any
    items: Any
    weights: np.ndarray
    parts: np.ndarray


class InteractionsDataModule(LightningDataModule):
    """Implicit feedback for `ALS` or `BPR`. Each rank reads a share, and keeps its own users' and items' pairs.

    The weights of a repeated pair are added up, and a pair whose weight is 0 counts as not seen.

    Args:
        path: Any table that `TableDataModule` reads, with a row for each interaction; or a sparse matrix of users by
            items (SciPy's, or an npz or mtx file), whose ids are its row and column numbers.
        user: The column of user ids, which are whole numbers or text.
        item: The column of item ids.
        weight: The column of weights, such as counts. By default `weight` if there is one; otherwise each is 1.
        split_column: A column that holds train, val or test. Only train rows are fitted.
        val_fraction: The share of pairs to hold out for the ranking metrics, which are then what stops the fit.
        seed: Chooses those pairs.
        stream: Whether to keep the sorted interactions on disk, in `TMPDIR`. By default, if memory is short.
        csv: Settles what a text file leaves ambiguous.
        merge_spellings: Whether ids that differ only in padding, or as 1 and 1.0 do, are one. Case always counts.
        dislikes: Whether a negative weight says that the user does not want the item, for `ALS`. Else it is refused.

    Example:
        >>> data = InteractionsDataModule(pa.table({"user": [1, 1, 2], "item": ["tea", "jam", "tea"]}))
        >>> plays = InteractionsDataModule("plays.parquet", item="song", weight="count", val_fraction=0.1)
    """

    def __init__(
        self,
        path: str | Any,
        *,
        user: str | int = "user",
        item: str | int = "item",
        weight: str | int | None = None,
        split_column: str | int | None = None,
        val_fraction: float = 0.0,
        seed: int = 0,
        stream: bool | None = None,
        csv: CsvOptions | None = None,
        merge_spellings: bool = True,
        dislikes: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= val_fraction < 1:
            raise DataError(f"val_fraction is {val_fraction}; give a share from 0 to below 1, such as 0.1")
        self.path, self.csv, self.stream, self.dislikes = path, csv, as_builtins(stream), bool(dislikes)
        self._columns = as_builtins({"user": user, "item": item, "weight": weight, "split_column": split_column})
        self.val_fraction, self.seed, self.merge_spellings = as_builtins((val_fraction, seed, merge_spellings))

    @property
    @internal
    def has_split(self) -> bool:
        """Whether any pairs may be held out, by a share or by a column."""
        return self.val_fraction > 0 or self._columns["split_column"] is not None

    @internal
    def open_interactions(self) -> "Interactions":
        return Interactions(self)


class Interactions:
    """An opened table of interactions, which can be read again and again."""

    def __init__(self, data: InteractionsDataModule) -> None:
        self._data = data
        matrix = None if isinstance(data.path, np.ndarray | list) else open_array(data.path)
        self._matrix = matrix if isinstance(matrix, SparseSource | SharedSource) else None
        if self._matrix is None:
            self._source = open_source(data.path, data.csv, Hints(names_among(data._columns.values())))
        elif data._columns["split_column"] is not None:
            raise DataError("a sparse matrix has no split column; use val_fraction")
        self.shape = None if self._matrix is None else self._matrix.shape
        self.origin = self._source.origin if self._matrix is None else self._matrix.origin

    @property
    def merges_spellings(self) -> bool:
        return bool(self._data.merge_spellings)

    def chunks(self, rank: int = 0, ranks: int = 1) -> Iterator[Chunk]:
        """Yield one rank's share of the rows, with their ids as Arrow columns."""
        if (matrix := self._matrix) is not None:
            for users, items, values in matrix.entry_chunks(rank, ranks):
                weights = self._as_weights(values, lambda k: matrix.place(users[k], items[k]))  # noqa: B023
                yield Chunk(pa.array(users), pa.array(items), weights, np.full(len(weights), TRAIN, np.int8))
            return
        rows = 0
        try:
            for table in self._source.share(rank, ranks):
                with after_rows(rows):
                    chunk = self._chunk(table)
                rows += table.rows
                for start in range(0, table.rows, ROWS_IN_A_CHUNK):
                    yield Chunk(*(part[start : start + ROWS_IN_A_CHUNK] for part in chunk))
        except DataError:
            for _ in self.chunks() if ranks > 1 else ():  # Only a read from the start can name the row.
                pass
            raise

    def marked(self, chunk: Chunk) -> Chunk:
        """Given a chunk with numbers for ids, return the rows that count, with the held-out pairs marked."""
        parts = chunk.parts
        if self._data.val_fraction:
            held = as_share(hashed(self._data.seed, chunk.users, chunk.items)) < self._data.val_fraction
            parts = np.where(held & (parts == TRAIN), np.int8(VAL), parts)
        counts = (chunk.weights > 0) | ((chunk.weights < 0) & (parts == TRAIN))  # A dislike is no hit to score.
        kept = slice(None) if counts.all() else counts
        return Chunk(chunk.users[kept], chunk.items[kept], chunk.weights[kept], parts[kept])

    def _chunk(self, table: Table) -> Chunk:
        asked = dict(self._data._columns)
        if asked["weight"] is None:
            asked["weight"] = table.find("weight")
        names = {option: table.select(wanted, option)[0] for option, wanted in asked.items() if wanted is not None}
        if len(set(names.values())) < len(names):
            raise DataError(f"one column is named for two purposes ({names}); give each its own")
        users, items = (check_present(table.column(names[option]), names[option]) for option in ("user", "item"))
        weights, parts = np.ones(table.rows, np.float32), np.full(table.rows, TRAIN, np.int8)
        if "weight" in names:
            values = read_values(table, names["weight"], "number", None, 1)[:, 0]
            weights = self._as_weights(values, lambda row: f"data row {row + 1} of column {names['weight']!r}")
        if "split_column" in names:
            parts = read_parts(table, names["split_column"])
        return Chunk(users, items, weights, parts)

    def _as_weights(self, values: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
        """Return the values in float32. Raises DataError, naming its `place`, for the first that is no weight."""
        if (wrong := ~(((values >= 0) | self._data.dislikes) & (abs(values) < 1e30))).any():
            held = "empty" if np.isnan(value := values[wrong][0]) else f"{value:g}"
            advice = "give one of 0 or more" + ", or set dislikes=True" * bool(-1e30 < value < 0)
            raise DataError(f"the weight is {held} in {place(int(wrong.argmax()))}; {advice}")
        return values.astype(np.float32)
