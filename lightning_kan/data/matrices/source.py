"""`MatrixSource`, the base class of the matrix readers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lightning_kan._core.partition import even_counts, parts
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.table import fold, positional_names, rows_in_a_chunk

MISSING_GENOTYPE = -127
"""What stands for a missing value in int8, as in bed-reader."""

Positions = slice | np.ndarray


class MatrixSource:
    """A matrix that has been opened but not read. A subclass writes `fill`, or if it is sparse, `read`.

    Attributes:
        origin: What messages call it.
        dtype: The type in which it is stored.
        entries: How many entries it stores, if it is sparse.
    """

    def __init__(self, origin: str, shape: tuple[int, ...], dtype: Any, entries: int | None = None) -> None:
        if len(shape) != 2 or 0 in shape:
            raise DataError(f"{origin} is shaped {tuple(shape)}; give a matrix with at least one row and one column")
        if np.dtype(dtype).kind not in "biuf":
            raise DataError(f"{origin} holds {np.dtype(dtype)}; give real numbers")
        self.origin, self.shape, self.dtype, self.entries = origin, (shape[0], shape[1]), np.dtype(dtype), entries

    def row_names(self) -> list[str] | None:
        return None

    def column_names(self) -> list[str] | None:
        return None

    def alleles(self) -> list[list[str]] | None:
        """For genotypes, the allele that each column counts, and the other one."""
        return None

    @property
    def float_type(self) -> torch.dtype:
        """The narrower of float32 and float64 that holds every value."""
        return torch.float32 if np.can_cast(self.dtype, np.float32) else torch.float64

    def dealt(self, communicator: Any, axis: int | None) -> "MatrixSource":
        """Return a source from which each rank can read its even share along `axis`, or with None all. Collective."""
        return self

    def row_shares(self, ranks: int) -> list[slice]:
        """Return a run of rows for each rank, of about equal memory."""
        return parts(even_counts(self.shape[0], ranks))

    def fill(self, out: np.ndarray, rows: slice, columns: Positions) -> None:
        """Write those rows and columns into `out`, through `assign`."""
        raise NotImplementedError

    def read(self, part: slice, axis: int, dtype: torch.dtype | None = None) -> Any:
        """Return a run of rows, or with axis 1 of columns, one to a row: an array, or a SciPy CSR matrix if sparse.

        A missing value is NaN, or `MISSING_GENOTYPE` in int8. The result may be a view of the user's array.
        """
        out = np.empty((part.stop - part.start, self.shape[1 - axis]), numpy_type(dtype or self.float_type))
        everything = slice(0, self.shape[1 - axis])
        if len(out) and axis:
            self.fill(out.T, everything, part)
        elif len(out):
            self.fill(out, part, everything)
        return out

    def blocks(self, columns: np.ndarray | None = None) -> Iterator[Any]:
        """Yield all rows in order, some at a time, in float64. `columns` holds the positions to keep."""
        width = self.shape[1] if columns is None else len(columns)
        step = rows_in_a_chunk(width)
        for start in range(0, self.shape[0], step):
            out = np.empty((min(step, self.shape[0] - start), width))
            self.fill(out, slice(start, start + len(out)), slice(0, width) if columns is None else columns)
            yield out

    def find_columns(self, names: list[str] | None, width: int, wanted: np.ndarray | None = None) -> np.ndarray | None:
        """Return where the `wanted` columns of a fitted matrix lie in this one, or None for all of them in order.

        They are matched by name if both have names, and otherwise by position.
        """
        own = self.column_names()
        if own is None or names is None or own == names:
            if self.shape[1] != width:
                raise DataError(f"{self.origin} has {self.shape[1]:,} columns, but the fit had {width:,}; give as many")
            return wanted
        needed = names if wanted is None else [names[position] for position in wanted]
        positions = {fold(name): position for position, name in enumerate(own)} | {n: p for p, n in enumerate(own)}
        found = [positions.get(name, positions.get(fold(name))) for name in needed]
        if missing := [name for name, position in zip(needed, found, strict=True) if position is None]:
            raise DataError(f"{self.origin} lacks the fitted column {quoted(missing)}; add it")
        if len(set(found)) < len(found) or len(set(own)) < len(own):
            raise DataError(f"{self.origin} has repeated column names; give the columns of the fit, in their order")
        return np.array(found, np.int64)

    def names(self) -> list[str]:
        """The column names, made up where there are none."""
        return self.column_names() or positional_names(self.shape[1])

    def result_tables(self, blocks: Iterable[torch.Tensor], columns: list[str]) -> Iterator[pa.Table]:
        """Turn blocks (n, columns) of results for this matrix's rows into tables, with any row names as `id`."""
        first, names = 0, self.row_names()
        for block in blocks:
            ids = {} if names is None else {"id": pa.array(names[first : first + len(block)], pa.string())}
            yield pa.table(ids | dict(zip(columns, block.double().T.contiguous().numpy(), strict=True)))
            first += len(block)

    def place(self, row: int, column: int) -> str:
        """Name a cell, for a message."""
        down, across = self.row_names(), self.column_names()
        named = [f" ({names[index]!r})" if names else "" for names, index in ((down, row), (across, column))]
        return f"row {row}{named[0]}, column {column}{named[1]} of {self.origin}, counted from 0"


class RowReader:
    """Reads the rows of `blocks` in order, in runs of any length, since a text file cannot be entered in the middle."""

    def __init__(self, blocks: Iterator[Any]) -> None:
        self._blocks = blocks
        self._block: Any = np.empty(0)
        self._used = 0

    def take(self, count: int) -> Any:
        """Return the next `count` rows, of which there must be at least one."""
        from scipy import sparse

        pieces = []
        while count:
            if self._used == self._block.shape[0]:
                self._block, self._used = next(self._blocks), 0
            pieces.append(piece := self._block[self._used : self._used + count])
            self._used, count = self._used + piece.shape[0], count - piece.shape[0]
        return sparse.vstack(pieces, format="csr") if sparse.issparse(pieces[0]) else np.concatenate(pieces)


def in_another_order(names: list[str] | None, others: list[str] | None) -> bool:
    return bool(names and others and names != others and sorted(names) == sorted(others))


def numpy_type(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def assign(out: np.ndarray, values: np.ndarray, origin: str) -> None:
    """Copy values into `out`. Raises DataError where int8 cannot hold one."""
    if out.dtype == np.int8 and values.dtype != np.int8:
        missing = np.isnan(values)
        if (wrong := ~missing & ((values != np.round(values)) | (values > 127) | (values < -126))).any():
            raise DataError(f"{origin} holds {values[wrong][0]:g}, which int8 cannot; leave dtype out")
        values = np.where(missing, MISSING_GENOTYPE, values.astype(np.float32))
    with np.errstate(over="ignore"):  # The solver then names the cell.
        if out.ndim == 2 and (out.strides[0] < out.strides[1]) != (values.strides[0] < values.strides[1]):
            # A transposing copy in tiles stays in cache.
            for top in range(0, out.shape[0], 256):
                for left in range(0, out.shape[1], 256):
                    out[top : top + 256, left : left + 256] = values[top : top + 256, left : left + 256]
        else:
            out[...] = values
    if values.dtype == np.int8 and out.dtype != np.int8:
        out[values == MISSING_GENOTYPE] = np.nan
