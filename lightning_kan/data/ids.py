"""The ids of users or items, which may be any whole numbers or text, and their row numbers."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_kan.data.errors import DataError
from lightning_kan.data.io.cells import as_text

# Only the one spelling of each number, so that 007 stays text and apart from 7.
_WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,18})$"
_BINARY_TYPES = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)


class Ids:
    """Sorted, distinct ids: int64, or UTF-8 bytes unless all are whole numbers. 7 and "7" are one id."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = keys

    @classmethod
    def from_tensor(cls, stored: Tensor) -> Self:
        array = stored.numpy()
        return cls(array if array.ndim == 1 else array.view(f"S{array.shape[1]}")[:, 0])

    def to_tensor(self) -> Tensor:
        keys = self._keys
        return torch.from_numpy(keys if keys.dtype == np.int64 else keys.view(np.uint8).reshape(len(keys), -1))

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, column: pa.Array) -> np.ndarray:
        """Return the row of each id (n), or -1 for one that is not here as it is written, nor when it is merged."""
        keys, codes = distinct(column)
        rows = self._rows_of(keys)
        if keys.dtype != np.int64 and len(lacking := np.flatnonzero(rows < 0)):
            rows[lacking] = self._rows_of(_plainly_spelt(keys[lacking]))
        return rows[codes]

    def merged(self) -> "Ids":
        """Return these ids without padding, and whole numbers without a point."""
        return self if self._keys.dtype == np.int64 else Ids(_merged([_plainly_spelt(self._keys)]))

    def _rows_of(self, keys: np.ndarray) -> np.ndarray:
        valid = np.ones(len(keys), bool)
        if self._keys.dtype != np.int64:
            keys = _as_bytes(keys)
        elif keys.dtype != np.int64:
            text = pa.array(keys.tolist(), pa.binary()).cast(pa.string())
            numbers = _are_whole_numbers(text)
            keys = pc.if_else(numbers, text, "0").cast(pa.int64()).to_numpy()
            valid = numbers.to_numpy(zero_copy_only=False)
        # Cut to the stored width, so that NumPy does not widen a copy of all the ids.
        rows = np.minimum(np.searchsorted(self._keys, keys.astype(self._keys.dtype)), len(self) - 1)
        return np.where(valid & (self._keys[rows] == keys), rows, -1)

    def take(self, rows: np.ndarray | slice) -> pa.Array:
        keys = self._keys[rows]
        return pa.array(keys) if keys.dtype == np.int64 else pa.array(keys.tolist(), pa.binary()).cast(pa.string())


class IdCollector:
    """Gathers the ids of many chunks, in not much more memory than the distinct ones take."""

    def __init__(self) -> None:
        self._held: list[np.ndarray] = []

    def add(self, column: pa.Array) -> None:
        self._held.append(distinct(column)[0])
        if sum(map(len, self._held)) > 2 * len(self._held[0]):
            self._held = [_merged(self._held)]

    def ids(self) -> Ids:
        return Ids(_merged(self._held))


def as_id_column(given: Any) -> pa.Array:
    """Turn one id, or a sequence of ids, into a column."""
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return given.combine_chunks() if isinstance(given, pa.ChunkedArray) else given
    values = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
    try:
        return pa.array(values, None if values else pa.int64())
    except (pa.ArrowException, OverflowError):
        return pa.array([*map(str, values)])


def trimmed(column: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(column) if pa.types.is_large_string(column.type) else column


def check_present(column: pa.Array, name: str) -> pa.Array:
    """Return an id column. Raises DataError for an empty cell."""
    if pa.types.is_nested(column.type):
        raise DataError(f"column {name!r} holds {column.type}, not single ids; flatten it")
    empty = column.is_null(nan_is_null=True)
    if pa.types.is_large_string(column.type):
        empty = pc.equal(trimmed(column), "").fill_null(True)
    if (row := pc.index(empty, True).as_py()) >= 0:
        raise DataError(f"column {name!r} is empty in data row {row + 1}; give an id, or remove the row")
    return column


def distinct(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys of a column with no empty cell, and each row's index (n) among them."""
    encoded = (column.dictionary_decode() if pa.types.is_dictionary(column.type) else column).dictionary_encode()
    values, codes = encoded.dictionary, encoded.indices.to_numpy()
    if pa.types.is_integer(values.type) and (pc.max(values).as_py() or 0) < 2**63:
        return values.cast(pa.int64()).to_numpy(), codes
    if any(test(values.type) for test in _BINARY_TYPES):
        values = pa.array([_bytes_as_text(value) for value in values.to_pylist()])
    return _as_keys(as_text(values)), codes


def _plainly_spelt(keys: np.ndarray) -> np.ndarray:
    text = pa.array(keys.tolist(), pa.large_binary()).cast(pa.large_string())
    # A column of whole numbers that once had a gap is written with points.
    return _as_keys(pc.replace_substring_regex(pc.utf8_trim_whitespace(text), r"^(0|-?[1-9]\d*)\.00?$", r"\1"))


def _as_keys(text: pa.Array) -> np.ndarray:
    keys: np.ndarray
    if pc.all(_are_whole_numbers(text), min_count=0).as_py():
        keys = text.cast(pa.int64()).to_numpy()
    else:
        keys = np.array(text.cast(pa.large_binary()).to_pylist(), np.bytes_)
    return keys


def _are_whole_numbers(text: pa.Array) -> pa.Array:
    digits = pc.utf8_ltrim(text, "-")
    within_range = pc.or_(pc.less(pc.utf8_length(digits), 19), pc.less(digits, str(2**63)))
    return pc.and_(pc.match_substring_regex(text, _WHOLE_NUMBER), within_range)


def _bytes_as_text(value: bytes) -> str:
    try:
        return text if (text := value.decode()).isprintable() else value.hex()
    except UnicodeDecodeError:
        return value.hex()


def _as_bytes(keys: np.ndarray) -> np.ndarray:
    return keys.astype("S20") if keys.dtype == np.int64 else keys


def _merged(parts: list[np.ndarray]) -> np.ndarray:
    mixed = any(part.dtype != np.int64 for part in parts)
    keys = np.sort(np.concatenate([*map(_as_bytes, parts)] if mixed else parts))
    return keys[np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)]]
