"""Reads data frames, arrays and tensors, and NumPy's files."""

import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import pyarrow as pa
import torch

from lightning_kan._core.internals import pandas_columns
from lightning_kan.data.errors import DataError, check_columns
from lightning_kan.data.io.held import HeldColumns
from lightning_kan.data.io.sparse import is_sparse
from lightning_kan.data.io.table import NO_OPTIONS, CsvOptions, Table, positional_names, rows_in_a_chunk, untyped

# A cache line of float32: taking this many columns of a row-major matrix costs no more than taking one.
_SLAB = 16
_ALL = slice(None)


def copy_slab(target: np.ndarray, source: np.ndarray) -> None:
    """Copies (n, columns) between row-major and column-major order, a few rows at a time so that they stay in cache."""
    for start in range(0, len(source), 256):
        target[start : start + 256] = source[start : start + 256]


def open_memory(source: Any, part: slice = _ALL, options: CsvOptions = NO_OPTIONS) -> Table:
    """Opens some rows of a pandas, polars or Arrow frame, or of an (n, columns) array or tensor."""
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        frame = source if part == _ALL else source.iloc[part]
        return Table("the data frame", _labels(frame.columns), len(frame), _frame_columns(frame), options=options)
    if hasattr(source, "__arrow_c_stream__") and (hasattr(source, "schema") or not hasattr(source, "__array__")):
        arrow = as_arrow(source[part] if hasattr(source, "slice") else source)
        read = HeldColumns(lambda position: _numpy_if_plain(arrow.column(position)), arrow.column)
        return Table("the data frame", arrow.column_names, arrow.num_rows, read, options=options)
    if not isinstance(source, list | tuple) and not hasattr(source, "__array__"):
        raise DataError(f"cannot read a {type(source).__name__} as a table; give a path, a data frame or a 2-D array")
    array = as_array(source)
    if array.ndim != 2 and not (array.ndim == 1 and array.dtype.names):
        raise DataError(f"the array is shaped {array.shape}; reshape it to (rows, columns)")
    return _open_array(array[part], options)


def is_record(source: Any) -> bool:
    """Whether this is one row by its columns' names: a mapping, or a pandas Series."""
    kind = type(source)
    return (
        not hasattr(kind, "columns") if hasattr(kind, "iloc") else isinstance(source, Mapping) and not is_sparse(source)
    )


def as_columns(source: Any, vectors: Iterable[str]) -> pa.Table | None:
    """Returns a list of records, or a mapping of columns, as a table. A key that a record lacks is an empty cell."""
    if isinstance(source, list | tuple) and source and all(map(is_record, source)):
        names = dict.fromkeys(name for record in source for name in record.keys())  # noqa: SIM118
        source = {name: [record.get(name) for record in source] for name in names}
    elif (
        not (isinstance(source, Mapping) and is_record(source) and source)
        or not all(
            hasattr(cells, "__len__") and not isinstance(cells, str | bytes) and np.ndim(cells)
            for cells in source.values()
        )
        or any(
            np.ndim(source[name]) == 1 and np.asarray(source[name]).dtype != object
            for name in vectors
            if name in source
        )
    ):
        return None
    if len({*map(len, source.values())}) > 1:
        raise DataError("the dict's columns differ in length; give each the same number of cells")
    cells = (each if isinstance(each, list) or np.ndim(each) == 1 else [*each] for each in source.values())
    return pa.table([*map(_as_column, cells)], [*map(str, source)])


def open_record(record: Any, options: CsvOptions) -> Table:
    """Opens a mapping or a pandas Series as a table of one row."""
    names, cells = (
        ([*record], [*record.values()]) if isinstance(record, Mapping) else (_labels(record.index), record.tolist())
    )

    def held(position: int) -> Any:
        cell = np.nan if cells[position] is None else cells[position]
        return np.array([cell]) if isinstance(cell, float | int | np.number) else [cell]

    read = HeldColumns(held, lambda position: _as_column([cells[position]]))
    return Table("the record", names, 1, read, options=options)


def _labels(index: Any) -> list[Any]:
    held = index.values
    is_arrow_text = getattr(held.dtype, "storage", None) == "pyarrow" and held.dtype.type is str
    labels = held.__arrow_array__().to_pylist() if is_arrow_text else [None]
    return [*index] if None in labels else labels


def _frame_columns(frame: Any) -> Callable[[int], pa.Array | pa.ChunkedArray]:
    if (pandas := sys.modules.get("pandas")) is None or not isinstance(frame, pandas.DataFrame):
        return lambda position: _as_column(frame.iloc[:, position])
    held = pandas_columns(frame)

    def read(position: int) -> pa.Array | pa.ChunkedArray:
        column = held[position]
        converts_itself = hasattr(column, "__arrow_array__")
        return _as_column(column if converts_itself else pandas.Series(column, dtype=column.dtype, copy=False))

    return HeldColumns(held.__getitem__, read)


def _numpy_if_plain(column: pa.ChunkedArray) -> Any:
    is_numbers = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
    return column.chunk(0).to_numpy() if is_numbers and column.num_chunks == 1 and not column.null_count else column


def as_arrow(frame: Any) -> pa.Table:
    # Through the stream interface polars gives its text in a type that older versions of pyarrow cannot convert.
    return pa.table(frame.to_arrow() if hasattr(frame, "to_arrow") else frame)


def held_whole(source: Any) -> Any:
    """Return a stream of Arrow batches as a table, since it may be readable only once, and anything else as it is."""
    is_stream = hasattr(source, "__arrow_c_stream__") and not any(hasattr(source, name) for name in ("iloc", "slice"))
    return pa.table(source) if is_stream else source


def open_memory_labels(labels: Any) -> Table:
    """Opens a frame, or labels shaped (n) or (n, labels)."""
    if hasattr(labels, "columns"):
        return open_memory(labels)
    if (array := as_array(labels)).ndim == 1:
        name = getattr(labels, "name", None)
        names = [name if isinstance(name, str) and name else "label"]
        return Table("target", names, len(array), lambda _: _as_column(array))
    if array.ndim != 2:
        raise DataError(
            f"target is a {type(labels).__name__} shaped {array.shape}; "
            "give column names, or labels shaped (n) or (n, labels)"
        )
    return replace(_open_array(array), names=[f"label{i}" for i in range(array.shape[1])])


class NumpyFile:
    """An `.npy` file, which is mapped, or an `.npz` file, whose arrays are read whole and set side by side.

    In an `.npz`, a 1-D array is a column named by its key, and a 2-D array `x` is the columns `x0`, `x1` and so on.
    """

    def __init__(self, path: Path | IO[bytes], origin: str) -> None:
        self._origin, self._arrays = origin, self.load(path, origin)
        shapes = {key: np.shape(array) for key, array in self._arrays.items()}
        if len({shape[:1] for shape in shapes.values()}) != 1 or any(len(s) not in (1, 2) for s in shapes.values()):
            held = ", ".join(f"{key or 'an array'} shaped {shape}" for key, shape in shapes.items())
            raise DataError(
                f"{origin} holds {held}; save 1-D or 2-D arrays that have one row for each row of the table"
            )
        self.rows = next(iter(shapes.values()))[0]
        self.values_in_a_row = len(self.whole().names)
        only = self._arrays.get("")
        self.matrix = only if isinstance(only, np.memmap) and only.ndim == 2 else None

    @staticmethod
    def load(path: Path | IO[bytes], origin: str) -> dict[str, np.ndarray]:
        """Returns the arrays by their keys. That of an `.npy` file is empty."""
        try:
            loaded = np.load(path, mmap_mode="r" if isinstance(path, Path) else None, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"": loaded}
            with loaded:
                return dict(loaded)
        except (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            cause = "holds Python objects, which are not safe to load" if "bject" in str(error) else "is damaged"
            raise DataError(f"{origin} is truncated, or {cause} ({error}); save plain arrays again") from error

    def whole(self, part: slice = slice(None)) -> Table:
        columns: list[tuple[str, Table, int]] = []
        for key, array in self._arrays.items():
            plain = array.dtype.names is None
            table = _open_array(array[part, None] if plain and array.ndim == 1 else array[part])
            if len(self._arrays) == 1 and (not key or array.ndim == 2):
                return replace(table, origin=self._origin)
            names = [key] if array.ndim == 1 else [f"{key}{i}" for i in range(len(table.names))]
            columns += [(name, table, i) for i, name in enumerate(names if plain else table.names)]
        return Table(
            self._origin, [name for name, _, _ in columns], table.rows, lambda i: columns[i][1].read(columns[i][2])
        )

    def chunks(self) -> Iterator[Table]:
        step = rows_in_a_chunk(self.values_in_a_row)
        return (self.whole(slice(start, start + step)) for start in range(0, self.rows, step))


def _open_array(array: np.ndarray, options: CsvOptions = NO_OPTIONS) -> Table:
    if (fields := array.dtype.names) is not None:
        return Table("the array", [*fields], len(array), lambda i: _as_column(array[fields[i]].copy()), options=options)
    check_columns(array.shape[1], "the array")

    @lru_cache(maxsize=1)
    def slab(start: int) -> np.ndarray:
        columns = array[:, start : start + _SLAB]
        by_column = np.empty(columns.shape, columns.dtype.newbyteorder("="), order="F")
        copy_slab(by_column, columns)
        return by_column.T

    def held(position: int) -> np.ndarray:
        return slab(position - position % _SLAB)[position % _SLAB]

    def read(position: int) -> pa.Array:
        column = _as_column(held(position))
        # NumPy makes text of every cell of a matrix that has a word in it.
        return untyped(column) if array.dtype.kind == "U" else column

    names = positional_names(array.shape[1])
    return Table("the array", names, len(array), HeldColumns(held, read), named=False, options=options)


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().to_dense()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = values if np.ma.isMaskedArray(values) else np.asarray(values)
    except ValueError as error:
        raise DataError("the rows of the list differ in length; give each the same number of values") from error
    if np.ma.is_masked(array):
        return np.where(array.mask, np.nan if array.dtype.kind in "biuf" else None, array.data)  # type: ignore[attr-defined, arg-type]
    return np.asarray(array)


def _as_column(values: Any) -> pa.Array | pa.ChunkedArray:
    """A 1-D array or a pandas series in Arrow's form. One of mixed types becomes text, to be read as a CSV's is."""
    try:
        # Marking each NaN as null is slow, and plain floats do not need it.
        plain = isinstance(values, np.ndarray) and values.dtype.kind == "f"
        return pa.array(values, from_pandas=not plain)
    except (pa.ArrowException, OverflowError, TypeError):
        if np.iscomplexobj(values):
            raise DataError("the table holds complex numbers; give their real and imaginary parts as columns") from None
    try:
        return pa.array(np.asarray(values, np.float64))
    except (TypeError, ValueError, OverflowError):
        return untyped(pa.array([None if value is None else str(value) for value in values], pa.large_string()))
