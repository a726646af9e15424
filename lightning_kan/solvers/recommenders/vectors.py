"""The pieces of the compiled kernels: factors padded to whole vectors, taken four at a time."""

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from lightning_kan._core.jit import compiled
from lightning_kan.kan.cpu.simd import (
    LANES,
    Pointer,
    at,
    fma,
    inline_kernel,
    instruction,
    load,
    prefetch,
    splat,
    store,
    total,
    vector,
)

_ROWS_AHEAD = 12


def _widened(builder: ir.IRBuilder, address: ir.Value, lanes: int) -> ir.Value:
    """Move float16 bits into place and rescale them, which needs no instruction that a processor may lack."""
    narrow, wide, floats = (ir.VectorType(kind, lanes) for kind in (ir.IntType(16), ir.IntType(32), ir.FloatType()))
    bits = builder.sext(builder.load(builder.inttoptr(address, narrow.as_pointer()), align=2), wide)
    bits = builder.and_(builder.shl(bits, wide([13] * lanes)), wide([0x8FFFE000 - 2**32] * lanes))
    return builder.fmul(builder.bitcast(bits, floats), floats([2.0**112] * lanes))


@instruction(vector, types.int64)
def load_halves(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return _widened(builder, address, LANES)


@instruction(types.float32, types.int64)
def half_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.extract_element(_widened(builder, address, 1), ir.IntType(32)(0))


def padded_width(width: int) -> int:
    return -(-width // LANES) * LANES


def as_array(table: Tensor) -> np.ndarray:
    """Numba has no float16, so that goes as its bits."""
    return (table.view(torch.uint16) if table.dtype == torch.float16 else table).numpy()


@compiled
def gather(slots: np.ndarray, first: int, count: int, own: np.ndarray, fetched: np.ndarray, out: np.ndarray) -> None:
    """Copy the factors at some slots, as `Fetched` numbers them, into the float32 rows of `out`."""
    width, size, last = own.shape[1], own.shape[1] * own.itemsize, len(slots) - 1
    # By addresses, since choosing between two arrays would count references to them for every row.
    here, there, targets = np.int64(own.ctypes.data), np.int64(fetched.ctypes.data), at(out.ctypes.data)
    stride, whole, is_half = out.shape[1], width // LANES * LANES, own.itemsize == 2
    for k in range(count):
        ahead, slot = np.int64(slots[min(first + k + _ROWS_AHEAD, last)]), np.int64(slots[first + k])
        coming = here + ahead * size if ahead >= 0 else there + (-1 - ahead) * size
        source, target = here + slot * size if slot >= 0 else there + (-1 - slot) * size, targets + k * stride
        if is_half:
            for j in range(0, whole, LANES):
                prefetch(at(coming + 2 * j))
                store(target + j, load_halves(source + 2 * j))
        else:
            for j in range(0, whole, LANES):
                prefetch(at(coming) + j)
                store(target + j, load(at(source) + j))
        for j in range(whole, width):
            target[j] = half_at(source + 2 * j) if is_half else at(source)[j]


@inline_kernel
def dot(a: Pointer, b: Pointer, width: int) -> float:
    sums = splat(0.0)
    for j in range(0, width, LANES):
        sums = fma(load(a + j), load(b + j), sums)
    return total(sums)


@inline_kernel
def add(out: Pointer, amount: float, row: Pointer, width: int) -> None:
    for j in range(0, width, LANES):
        store(out + j, fma(load(row + j), amount, load(out + j)))


@inline_kernel
def four_dots(rows: Pointer, other: Pointer, width: int) -> tuple[float, float, float, float]:
    a = b = c = d = splat(0.0)
    for j in range(0, width, LANES):
        v = load(other + j)
        a, b = fma(load(rows + j), v, a), fma(load(rows + (width + j)), v, b)
        c, d = fma(load(rows + (2 * width + j)), v, c), fma(load(rows + (3 * width + j)), v, d)
    return total(a), total(b), total(c), total(d)


@inline_kernel
def add_four(out: Pointer, a: float, b: float, c: float, d: float, rows: Pointer, width: int, length: int) -> None:
    """Add those amounts of four rows that lie `width` apart to the first `length` of `out`."""
    for j in range(0, length, LANES):
        first = fma(load(rows + (width + j)), b, fma(load(rows + j), a, load(out + j)))
        store(out + j, first + fma(load(rows + (3 * width + j)), d, load(rows + (2 * width + j)) * c))
