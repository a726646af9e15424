"""The pieces of the compiled kernels: factors padded to whole vectors, taken four at a time."""

import numpy as np
import torch
from torch import Tensor

from lightning_kan.compiling import vectorised
from lightning_kan.kan.cpu.simd import LANES, Pointer, at, fma, inline_kernel, load, prefetch, splat, store, total

_ROWS_AHEAD = 12


def padded_width(width: int) -> int:
    return -(-width // LANES) * LANES


def as_array(table: Tensor) -> np.ndarray:
    """Numba has no float16, so that goes as its bits."""
    return (table.view(torch.uint16) if table.dtype == torch.float16 else table).numpy()


@vectorised
def gather(slots: np.ndarray, first: int, count: int, own: np.ndarray, fetched: np.ndarray, out: np.ndarray) -> None:
    """Copy the factors at some slots, as `Fetched` numbers them, into the float32 rows of `out`."""
    width = own.shape[1]
    for k in range(count):
        ahead = slots[min(first + k + _ROWS_AHEAD, len(slots) - 1)]
        address = (
            np.int64(own.ctypes.data) + ahead * own.strides[0]
            if ahead >= 0
            else np.int64(fetched.ctypes.data) + (-1 - ahead) * own.strides[0]
        )
        for line in range(0, own.strides[0], 64):
            prefetch(at(address + line))
        slot = slots[first + k]
        table, row, target = own if slot >= 0 else fetched, np.uint64(slot if slot >= 0 else -1 - slot), np.uint64(k)
        if own.itemsize == 4:
            for j in range(width):
                out[target, j] = table[row, j]
        else:
            for j in range(width):
                bits = np.uint32(table[row, j])
                moved = np.uint32(np.uint32(bits & 0x7FFF) << 13 | np.uint32(bits & 0x8000) << 16)
                out[target, j] = np.uint32(moved).view(np.float32) * np.float32(2.0**112)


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
def four_dots(rows: Pointer, vector: Pointer, width: int) -> tuple[float, float, float, float]:
    a = b = c = d = splat(0.0)
    for j in range(0, width, LANES):
        v = load(vector + j)
        a, b = fma(load(rows + j), v, a), fma(load(rows + (width + j)), v, b)
        c, d = fma(load(rows + (2 * width + j)), v, c), fma(load(rows + (3 * width + j)), v, d)
    return total(a), total(b), total(c), total(d)


@inline_kernel
def add_four(out: Pointer, a: float, b: float, c: float, d: float, rows: Pointer, width: int, length: int) -> None:
    """Add those amounts of four rows that lie `width` apart to the first `length` of `out`."""
    for j in range(0, length, LANES):
        first = fma(load(rows + (width + j)), b, fma(load(rows + j), a, load(out + j)))
        store(out + j, first + fma(load(rows + (3 * width + j)), d, load(rows + (2 * width + j)) * c))
