"""Opens a file, a data frame or an array as a Table."""

import difflib
import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lightning_kan.data.delimited import read_delimited
from lightning_kan.data.errors import DataError
from lightning_kan.data.table import CsvOptions, Hints, Table, positional_names

# A cache line of float32: taking this many columns of a row-major matrix costs no more than taking one.
SLAB = 16


def open_table(source: Any, options: CsvOptions | None = None, hints: Hints | None = None) -> Table:
    """Opens a path, a pandas, polars or Arrow frame, or an (n, columns) array or tensor.

    Raises DataError for a source that cannot be read or has no rows.
    """
    options = options or CsvOptions()
    if isinstance(source, str | os.PathLike):
        table = _open_file(Path(source).expanduser(), options, hints or Hints())
    else:
        table = replace(_open_memory(source), options=options)
    if table.rows == 0:
        raise DataError(f"{table.origin} has no rows; give a table with data in it")
    return table


def open_labels(labels: Any, rows: int) -> Table:
    """Opens labels shaped (n) or (n, labels). Raises DataError unless n is `rows`."""
    if hasattr(labels, "columns"):
        table = _open_memory(labels)
    elif (array := _as_array(labels)).ndim == 1:
        name = getattr(labels, "name", None)
        table = Table(
            "target", [name if isinstance(name, str) and name else "label"], len(array), lambda _: _as_column(array)
        )
    elif array.ndim == 2:
        table = replace(_open_array(array), names=[f"label{i}" for i in range(array.shape[1])])
    else:
        raise DataError(
            f"target is a {type(labels).__name__} shaped {array.shape}; "
            "give column names, or labels shaped (n) or (n, labels)"
        )
    if table.rows != rows:
        raise DataError(f"the table has {rows} rows but target has {table.rows} labels; give one for each row")
    return table


def copy_slab(target: np.ndarray, source: np.ndarray) -> None:
    """Copies (n, columns) between row-major and column-major order, a few rows at a time so that they stay in cache."""
    for start in range(0, len(source), 256):
        target[start : start + 256] = source[start : start + 256]


def _open_file(path: Path, options: CsvOptions, hints: Hints) -> Table:
    origin = repr(str(path))
    try:
        if path.is_dir():
            raise DataError(f"{origin} is a folder; give the path of one CSV or Parquet file")
        if not path.exists():
            close = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1) if path.parent.is_dir() else []
            advice = f"did you mean {str(path.with_name(close[0]))!r}?" if close else "check the path"
            raise DataError(f"file {origin} not found; {advice}")
        with path.open("rb") as file:
            if file.peek(4)[:4] == b"PAR1":
                return replace(_open_parquet(path, origin), options=options)
            data = file.read()
    except OSError as error:
        raise DataError(f"cannot read {origin} ({error.strerror}); check the path and its permissions") from error
    if data and path.suffix.lower() in (".parquet", ".pq"):
        raise DataError(
            f"{origin} is not a Parquet file, as it starts with {data[:12]!r}; export it again or rename it"
        )
    return read_delimited(data, origin, options, hints)


def _open_parquet(path: Path, origin: str) -> Table:
    import pyarrow.parquet as pq

    def damaged(error: Exception) -> DataError:
        return DataError(
            f"{origin} is a truncated or damaged Parquet file ({str(error).strip()}); copy or export it again"
        )

    def read(position: int) -> pa.ChunkedArray:
        try:
            # By name again, since asking for "a" also returns a column called "a.b".
            return file.read(columns=[names[position]], use_threads=False).column(names[position])
        except (pa.ArrowException, OSError) as error:
            raise damaged(error) from error

    try:
        file = pq.ParquetFile(path, page_checksum_verification=True)
        names = file.schema_arrow.names
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(error) from error
    return Table(origin, names, file.metadata.num_rows, read)


def _open_memory(source: Any) -> Table:
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        names = [str(name) for name in source.columns]
        return Table("the data frame", names, len(source), lambda position: _as_column(source.iloc[:, position]))
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema"):
        arrow = pa.table(source)
        return Table("the data frame", arrow.column_names, arrow.num_rows, arrow.column)
    if not isinstance(source, list | tuple) and not hasattr(source, "__array__"):
        raise DataError(
            f"cannot read a {type(source).__name__} as a table; give a path, a data frame or a dense 2-D array"
        )
    array = _as_array(source)
    if array.ndim != 2:
        raise DataError(f"the array is shaped {array.shape}; reshape it to (rows, columns)")
    return _open_array(array)


def _open_array(array: np.ndarray) -> Table:
    @lru_cache(maxsize=1)
    def slab(start: int) -> np.ndarray:
        columns = array[:, start : start + SLAB]
        by_column = np.empty(columns.shape, columns.dtype, order="F")
        copy_slab(by_column, columns)
        return by_column.T

    def read(position: int) -> pa.Array:
        return _as_column(slab(position - position % SLAB)[position % SLAB])

    return Table("the array", positional_names(array.shape[1]), len(array), read, named=False)


def _as_array(values: Any) -> np.ndarray:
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
        return pa.array([None if value is None else str(value) for value in values], pa.large_string())
