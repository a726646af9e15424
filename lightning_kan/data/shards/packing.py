"""The compiled loop that turns a chunk's columns of numbers into records. Importing this loads Numba."""

from typing import Any

import numba
import numpy as np

from lightning_kan._core.jit import compiled
from lightning_kan.data.shards.kernels import pointer, values_at

GAP, ROUNDED = 1, 2
_TILE_ROWS = 64
_SMALLEST_NORMAL_HALF = 0x38800000  # As a float32's bits.


@compiled
def _transpose(source: Any, place: int, tile: np.ndarray) -> None:
    if source.shape[1] == 1:
        for i in range(len(source)):
            tile[i, place] = source[i, 0]
        return
    for i in range(len(source)):
        row, target = source[i], tile[i, place:]
        for j in range(len(row)):
            target[j] = row[j]


@compiled
def _extend(values: np.ndarray, low: np.ndarray, high: np.ndarray, flags: np.ndarray) -> None:
    """Takes one row into each value's lowest and highest so far, and its flag `GAP`."""
    for j in range(len(values)):
        low[j] = values[j] if values[j] < low[j] else low[j]
        high[j] = values[j] if values[j] > high[j] else high[j]
    for j in range(len(values)):
        flags[j] |= GAP if values[j] != values[j] else 0


@compiled
def _as_halves(singles: np.ndarray, halves: np.ndarray, flags: np.ndarray) -> None:
    """Rounds to the nearest float16, with ties to even. What is too large for one must be refused by its extent."""
    bits = singles.view(np.int32)
    for j in range(len(halves)):
        size = np.int32(bits[j] & 0x7FFFFFFF)
        normal = np.int32((size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13)
        units = min(abs(singles[j]), np.float32(1)) * np.float32(2.0**24)
        tiny = np.int32(np.rint(units))
        is_tiny, is_gap = size < _SMALLEST_NORMAL_HALF, size > 0x7F800000
        halves[j] = 0x7E00 if is_gap else (tiny if is_tiny else normal) | (bits[j] >> 16 & 0x8000)
        is_rounded = np.float32(tiny) != units if is_tiny else size & 0x1FFF != 0
        flags[j] |= ROUNDED if is_rounded and not is_gap else 0


@compiled
def pack(
    sources: np.ndarray,
    scaling: np.ndarray,
    half: bool,
    records: np.ndarray,
    extent: np.ndarray,
    flags: np.ndarray,
    sampled: np.ndarray,
    sample: np.ndarray,
) -> None:
    """Writes `value * factor - shift` at the start of each row of `records`, which are bytes.

    Each row of `sources` is the address of a row-major matrix, the bytes of its floats, its width, and the place of its
    first value. `scaling` (2, width) holds the factors and the shifts. The values as they were given extend `extent`
    (2, width), and those of the rows in `sampled`, which ends in -1, fill `sample`.
    """
    width, taken = scaling.shape[1], 0
    tile, singles, factors, shifts = np.zeros((_TILE_ROWS, width)), np.empty(width, np.float32), scaling[0], scaling[1]
    for start in range(0, len(records), _TILE_ROWS):
        rows = min(_TILE_ROWS, len(records) - start)
        for k in range(len(sources)):
            size, place = sources[k, 2], sources[k, 3]
            first = pointer(sources[k, 0] + start * size * sources[k, 1])
            if sources[k, 1] == 4:
                _transpose(numba.carray(first, (rows, size), np.float32), place, tile)
            else:
                _transpose(numba.carray(first, (rows, size), np.float64), place, tile)
        for i in range(rows):
            values, record = tile[i], pointer(np.int64(records[start + i].ctypes.data))
            _extend(values, extent[0], extent[1], flags)
            if start + i == sampled[taken]:
                sample[taken] = values
                taken += 1
            stored = singles if half else numba.carray(record, width, np.float32)
            for j in range(width):
                stored[j] = values[j] * factors[j] - shifts[j]
            for j in range(width):
                flags[j] |= ROUNDED if stored[j] != values[j] and values[j] == values[j] else 0
            if half:
                _as_halves(singles, numba.carray(record, width, np.uint16), flags)


@compiled
def survey(address: int, rows: int, half: bool, extent: np.ndarray, flags: np.ndarray) -> None:
    """Takes the rows of a matrix into `extent` and `flags`, as `pack` does."""
    scratch = np.empty(len(flags), np.float32)
    for i in range(rows):
        _extend(values_at(address + i * len(flags) * (2 if half else 4), half, scratch), extent[0], extent[1], flags)
