"""Compiled loops over records, which are given by their addresses so that one call can span all the shards.

Importing this loads Numba. `width` is the length of a record's `values`, and `half` says that they are float16.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lightning_kan._core.jit import compiled

_ROWS_AHEAD, _BYTES_BETWEEN_PREFETCHES = 2, 1024
_STRETCHES, _BYTES_AHEAD = 8, 256


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), lower


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, number = context.get_value_type(types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into the second cache, as data.
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(2), number(1)])
        return context.get_dummy_value()

    return types.void(types.int64), lower


@intrinsic
def _copy_bytes(context: Any, target: Any, source: Any, count: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(each, context.get_value_type(types.voidptr)) for each in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), lower


@intrinsic
def _stream_line(context: Any, target: Any, source: Any) -> Any:
    """Copies 64 bytes to an aligned address, past the cache, which would first read what is about to be replaced."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(each, ir.VectorType(ir.IntType(64), 8).as_pointer()) for each in arguments)
        store = builder.store(builder.load(start, align=1), to, align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), lower


@intrinsic
def _fence(context: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), lower


@compiled
def _stream_bytes(target: int, source: int, count: int) -> None:
    """Several stretches at once keep more reads under way."""
    head = min(count, -target % 64)
    _copy_bytes(target, source, head)
    stretch = (count - head) // (64 * _STRETCHES) * 64
    for start in range(head, head + stretch, 64):
        for k in range(_STRETCHES):
            _prefetch(source + start + k * stretch + _BYTES_AHEAD)
            _stream_line(target + start + k * stretch, source + start + k * stretch)
    done = head + _STRETCHES * stretch
    _copy_bytes(target + done, source + done, count - done)


@compiled
def values_at(address: int, half: bool, scratch: np.ndarray) -> Any:
    if not half:
        return numba.carray(pointer(address), len(scratch), np.float32)
    halves, bits = numba.carray(pointer(address), len(scratch), np.uint16), scratch.view(np.uint32)
    for j in range(len(scratch)):
        bits[j] = (halves[j] & 0x8000) << 16 | (halves[j] & 0x7FFF) << 13
    for j in range(len(scratch)):
        # The factor makes up the difference between the two exponents' biases. An infinity comes out as 65,536.
        scratch[j] = np.float32(np.nan) if halves[j] & 0x7FFF > 0x7C00 else scratch[j] * np.float32(2.0**112)
    return scratch


@compiled
def _codes(address: int, width: int, half: bool, count: int) -> Any:
    return numba.carray(pointer(address + width * (2 if half else 4)), count, np.int32)


@compiled
def add_moments(addresses: np.ndarray, width: int, half: bool, moments: np.ndarray) -> None:
    """Adds to `moments` (4, width): each value's first (NaN to begin), count, and sum and squares about the first."""
    first, count, total, squares = moments[0], moments[1], moments[2], moments[3]
    scratch = np.empty(width, np.float32)
    for address in addresses:
        values = values_at(address, half, scratch)
        for j in range(width):
            value = np.float64(values[j])
            first[j] = first[j] if first[j] == first[j] else value
            step = value - first[j] if value == value else 0.0
            count[j] += 1.0 if value == value else 0.0
            total[j] += step
            squares[j] += step * step


@compiled
def add_counts(addresses: np.ndarray, width: int, half: bool, starts: np.ndarray, counts: np.ndarray) -> None:
    """Counts code `c` of text column `i` at `starts[i] + 1 + c`. `starts` has one more entry, for the end."""
    for address in addresses:
        for i, code in enumerate(_codes(address, width, half, len(starts) - 1)):
            counts[min(max(starts[i] + 1 + code, starts[i]), starts[i + 1] - 1)] += 1


@compiled
def encode_values(
    addresses: np.ndarray,
    width: int,
    half: bool,
    runs: np.ndarray,
    scaling: np.ndarray,
    gaps: np.ndarray,
    clip: float,
    x: np.ndarray,
) -> None:
    """Writes `(value - shift) * factor`, clipped and with 0 for NaN, and the missing-indicators.

    `scaling` (3, width) holds in float32 the shifts, what rounding took from them, and the factors.
    Each row of `runs` is a first value, a first column of `x` and a length. Each row of `gaps` is a value and a column.
    """
    scratch, most = np.empty(width, np.float32), np.float32(clip)
    for i in range(len(addresses)):
        # The processor cannot foresee the next row, and would wait for each of its pages in turn.
        for byte in range(0, width * (2 if half else 4), _BYTES_BETWEEN_PREFETCHES):
            _prefetch(addresses[min(i + _ROWS_AHEAD, len(addresses) - 1)] + byte)
        values = values_at(addresses[i], half, scratch)
        for run in range(len(runs)):
            start, to, length = runs[run, 0], runs[run, 1], runs[run, 2]
            source, target = values[start:], x[i, to:]
            shift, remainder, factor = scaling[0, start:], scaling[1, start:], scaling[2, start:]
            for j in range(length):
                score = (source[j] - shift[j] - remainder[j]) * factor[j]
                score = score if score == score else np.float32(0)
                score = score if score < most else most
                target[j] = score if score > -most else -most
        for gap in range(len(gaps)):
            x[i, gaps[gap, 1]] = np.isnan(values[gaps[gap, 0]])


def gather(addresses: np.ndarray, record: Any, first: str) -> np.ndarray:
    """Copies the records of dtype `record` at these addresses, with their fields from `first` on."""
    copied = np.empty(len(addresses), [(name, record[name]) for name in record.names[record.names.index(first) :]])
    words = copied.view(np.int32).reshape(len(addresses), copied.itemsize // 4)
    copy_words(addresses + record.fields[first][1], words)
    return copied


@compiled
def copy_words(addresses: np.ndarray, words: np.ndarray) -> None:
    """Fills each row of `words`, which are int32, from an address."""
    size, first = 4 * words.shape[1], 0
    for end in range(1, len(addresses) + 1):
        if end == len(addresses) or addresses[end] != addresses[end - 1] + size:  # Neighbours are copied together.
            _stream_bytes(np.int64(words.ctypes.data) + first * size, addresses[first], (end - first) * size)
            first = end
    _fence()
