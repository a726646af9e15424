"""The ids of users or items, which may be any whole numbers or text, and their row numbers."""

import zlib
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.cells import as_text

# Only the one spelling of each number, so that 007 stays text and apart from 7.
_WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,18})$"
_SORTED_FROM = 1 << 12  # So many are found sooner in their order, which spares the cache.
_INT64, _FLOAT64 = pa.int64(), pa.float64()
_BINARY_TYPES = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)


Keys = Any
"""Ids as an int64 array, or else as Arrow's large strings."""


class Ids:
    """Sorted, distinct ids: int64, or text unless all are whole numbers. 7 and "7" are one id."""

    def __init__(self, keys: Keys) -> None:
        self.keys, self.are_numbers = keys, isinstance(keys, np.ndarray)

    @classmethod
    def from_tensor(cls, stored: Tensor) -> Self:
        array = stored.numpy()
        if array.ndim == 2:  # Format 1 pads text to the longest.
            return cls(pa.array(array.view(f"S{array.shape[1]}")[:, 0].tolist(), pa.large_string()))
        if array.dtype == np.int64:
            return cls(array)
        both = pa.py_buffer(array)
        return cls(pa.LargeStringArray.from_buffers(int(array[:8].view(np.int64)[0]) // 8 - 1, both, both))

    def to_tensor(self) -> Tensor:
        """Text is bytes: the int64 place at which each id begins and the last one ends, and then the ids."""
        if self.are_numbers:
            return torch.from_numpy(self.keys)
        starts, text = self.text()
        return torch.cat([torch.from_numpy(starts + starts.nbytes).view(torch.uint8), text])

    def text(self) -> tuple[np.ndarray, Tensor]:
        """Return the place at which each text id begins and the last one ends, and their bytes."""
        starts, text = _buffers(self.keys)
        return starts - starts[0], torch.tensor(text[starts[0] : starts[-1]])

    def longest(self) -> int:
        return 8 if self.are_numbers else pc.max(pc.binary_length(self.keys)).as_py() or 1

    def checksum(self, total: int, width: int) -> int:
        """Carry a checksum on over the ids as format 1 has them, padded to `width`, so that its fits resume."""
        if self.are_numbers:
            return zlib.crc32(self.keys.data, total)
        for part in steps(len(self), 1 + (1 << 22) // width):
            total = zlib.crc32(np.array(self.keys[part].cast(pa.large_binary()).to_pylist(), f"S{width}").data, total)
        return total

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, column: pa.Array) -> np.ndarray:
        """Return the row of each id (n), or -1 for one that is not here as it is written, nor when it is merged."""
        keys, codes = distinct(column)
        return self.find_keys(keys)[codes]

    def row_of(self, number: int) -> int:
        """Return a whole number's row if the ids are numbers, and otherwise -1."""
        row = int(self.keys.searchsorted(number)) if self.are_numbers and abs(number) < 2**63 else len(self)
        return row if row < len(self) and self.keys[row] == number else -1

    def find_keys(self, keys: Keys) -> np.ndarray:
        rows = self.rows_of(keys)
        if not isinstance(keys, np.ndarray) and len(lacking := np.flatnonzero(rows < 0)):
            rows[lacking] = self.rows_of(_plainly_spelt(keys.take(lacking)))
        return rows

    def merged(self) -> "Ids":
        """Return these ids without padding, and whole numbers without a point: the same object, if none differs."""
        if self.are_numbers or _as_text(plain := _plainly_spelt(self.keys)).equals(self.keys):
            return self
        return Ids(_merged([plain]))

    def as_text(self) -> "Ids":
        return Ids(_as_text(self.keys).sort()) if self.are_numbers else self

    def run(self, rows: slice) -> "Ids":
        return Ids(self.keys[rows])

    @staticmethod
    def union(parts: "Iterable[Ids]") -> "Ids":
        return Ids(_merged([part.keys for part in parts]))

    def rows_of(self, keys: Keys) -> np.ndarray:
        if not self.are_numbers:
            from lightning_kan.data.text_search import find_sorted

            rows: np.ndarray = find_sorted(*_buffers(self.keys), *_buffers(_as_text(keys)))
            return rows
        valid: Any = True
        if not isinstance(keys, np.ndarray):
            numbers = _are_whole_numbers(keys)
            keys, valid = pc.if_else(numbers, keys, "0").cast(pa.int64()).to_numpy(), np.asarray(numbers)
        if len(keys) < _SORTED_FROM:
            rows = self.keys.searchsorted(keys)
        else:
            rows, order = np.empty(len(keys), np.int64), keys.argsort()
            rows[order] = self.keys.searchsorted(keys[order])
        rows = np.minimum(rows, len(self) - 1)
        return np.where(valid & (self.keys[rows] == keys), rows, -1)

    def take(self, rows: np.ndarray | slice) -> pa.Array:
        if self.are_numbers:
            return as_arrow(self.keys[rows])
        taken = pa.concat_arrays([self.keys[rows]]) if isinstance(rows, slice) else self.keys.take(rows)
        return taken.cast(pa.string()) if taken.nbytes < 2**31 else taken


class IdCollector:
    """Gathers the ids of many chunks, in not much more memory than the distinct ones take."""

    def __init__(self) -> None:
        self._held: list[Keys] = [np.empty(0, np.int64)]

    def add(self, keys: Keys) -> None:
        self._held.append(keys)
        if sum(map(len, self._held)) > 2 * len(self._held[0]):
            self._held = [_merged(self._held)]

    def ids(self) -> Ids:
        return Ids(_merged(self._held))


def as_arrow(values: np.ndarray) -> pa.Array:
    """Wrap int64 or float64 values, in half the time that `pa.array` takes over a few."""
    kind = _INT64 if values.dtype.kind == "i" else _FLOAT64
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])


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


def distinct(column: pa.Array) -> tuple[Keys, np.ndarray]:
    """Return the distinct keys of a column with no empty cell, and each row's index (n) among them."""
    encoded = (column.dictionary_decode() if pa.types.is_dictionary(column.type) else column).dictionary_encode()
    values, codes = encoded.dictionary, encoded.indices.to_numpy()
    if pa.types.is_integer(values.type) and (pc.max(values).as_py() or 0) < 2**63:
        return values.cast(pa.int64()).to_numpy(), codes
    if any(test(values.type) for test in _BINARY_TYPES):
        values = pa.array([_bytes_as_text(value) for value in values.to_pylist()])
    return _as_keys(as_text(values)), codes


def _plainly_spelt(text: pa.Array) -> Keys:
    # A column of whole numbers that once had a gap is written with points.
    return _as_keys(pc.replace_substring_regex(pc.utf8_trim_whitespace(text), r"^(0|-?[1-9]\d*)\.00?$", r"\1"))


def _as_keys(text: pa.Array) -> Keys:
    are_numbers = pc.all(_are_whole_numbers(text), min_count=0).as_py()
    return text.cast(pa.int64()).to_numpy() if are_numbers else text.cast(pa.large_string())


def _are_whole_numbers(text: pa.Array) -> pa.Array:
    digits = pc.utf8_ltrim(text, "-")
    within_range = pc.or_(pc.less(pc.utf8_length(digits), 19), pc.less(digits, str(2**63)))
    return pc.and_(pc.match_substring_regex(text, _WHOLE_NUMBER), within_range)


def _bytes_as_text(value: bytes) -> str:
    try:
        return text if (text := value.decode()).isprintable() else value.hex()
    except UnicodeDecodeError:
        return value.hex()


def _as_text(keys: Keys) -> pa.Array:
    return pa.array(keys).cast(pa.large_string()) if isinstance(keys, np.ndarray) else keys


def _buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return where each string begins and the last one ends, and their bytes."""
    _, starts, data = text.buffers()
    found = np.frombuffer(starts, np.int64, len(text) + 1, 8 * text.offset), np.frombuffer(data or b"", np.uint8)
    for array in found:
        array.flags.writeable = False  # Numba would compile each combination apart.
    return found


def _merged(parts: list[Keys]) -> Keys:
    if not all(isinstance(part, np.ndarray) for part in parts):
        return pa.chunked_array([*map(_as_text, parts)]).unique().sort()
    keys = np.sort(np.concatenate(parts))
    return keys[np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)]]
