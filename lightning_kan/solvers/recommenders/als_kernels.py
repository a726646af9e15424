"""The CPU twins of `als_plain`. A row's factors are gathered once, and stay in cache for all its steps."""

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.jit import compiled, vectorised
from lightning_kan.kan.cpu.simd import LANES, Pointer, at, fma, kernel, load, prefetch, splat, store, total
from lightning_kan.solvers import threads
from lightning_kan.solvers.recommenders.lists import Lists
from lightning_kan.solvers.recommenders.vectors import add, add_four, as_array, dot, four_dots, gather, padded_width

_HELD_ENTRIES, _ROWS_AT_A_TIME = 1024, 8


def solve(
    x: Tensor,
    gram: Tensor,
    lists: Lists,
    slots: np.ndarray,
    own: Tensor,
    fetched: Tensor,
    confidence: float,
    steps: int | None,
) -> float:
    """Overwrite the float32 rows `x`, exactly if `steps` is None. `slots` takes the place of the lists' columns."""
    padding = padded_width(len(gram)) - len(gram)
    square = torch.nn.functional.pad(gram.float(), (0, padding, 0, padding)).numpy()
    arrays = x.numpy(), square, lists.starts, slots, lists.weights, as_array(own), as_array(fetched)
    return sum(
        threads.spread(
            lists.cost * len(gram) * 4, lambda *share: _solve(*arrays, np.float32(confidence), steps or 0, *share)
        )
    )


def sums_by_column(
    vectors: Tensor, lists: Lists, factors: Tensor, confidence: float, base: float
) -> tuple[Tensor, float]:
    """As `weighted_sums`, for a vector for each column of the lists, whose rows have the `factors`."""
    padded = torch.nn.functional.pad(vectors, (0, padded_width(vectors.shape[1]) - vectors.shape[1])).numpy()
    arrays = padded, lists.starts, lists.columns, lists.weights, as_array(factors)

    def work(share: int, shares: int) -> tuple[np.ndarray, float]:
        out = np.zeros_like(padded)
        return out, _sums_by_column(*arrays, out, np.float32(confidence), np.float32(base), share, shares)

    (first, *others), totals = zip(*threads.spread(lists.cost * vectors.shape[1], work), strict=True)
    return torch.from_numpy(sum(others, first))[:, : vectors.shape[1]], sum(totals)


@compiled
def _sums_by_column(
    vectors: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    out: np.ndarray,
    confidence: float,
    base: float,
    share: int,
    shares: int,
) -> float:
    width, last, along_targets = vectors.shape[1], len(columns) - 1, 0.0
    held, slots = np.zeros((4 * _ROWS_AT_A_TIME, width), np.float32), np.zeros(4 * _ROWS_AT_A_TIME, np.int64)
    given, sums = at(vectors.ctypes.data), at(out.ctypes.data)
    for top in range(share * len(held), len(factors), shares * len(held)):
        count = min(len(held), len(factors) - top)
        for k in range(len(slots)):
            slots[k] = top + k
        gather(slots, 0, count, factors, factors, held)
        for k in range(count):
            y = at(held.ctypes.data) + k * width
            for entry in range(starts[top + k], starts[top + k + 1]):
                place, coming, products = columns[entry] * width, columns[min(entry + 6, last)] * width, splat(0.0)
                for j in range(0, width, LANES):
                    prefetch(given + (coming + j))
                    products = fma(load(y + j), load(given + (place + j)), products)
                product, extra = total(products), confidence * weights[entry]
                along_targets += product + extra * product
                for j in range(0, width, LANES):
                    prefetch(sums + (coming + j))
                    store(
                        sums + (place + j), fma(load(y + j), extra * (product + base) + base, load(sums + (place + j)))
                    )
    return along_targets


@compiled
def _solve(
    x: np.ndarray,
    gram: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    weights: np.ndarray,
    own: np.ndarray,
    fetched: np.ndarray,
    confidence: float,
    steps: int,
    share: int,
    shares: int,
) -> float:
    factors, width, loss = x.shape[1], len(gram), 0.0
    held, extras = np.zeros((_HELD_ENTRIES + 4, width), np.float32), np.zeros(_HELD_ENTRIES + 4, np.float32)
    work, system = np.zeros((5, width), np.float32), np.zeros((width, width), np.float32)
    factor = np.zeros((factors + 1, factors))
    rows, extra, point, square = (
        at(held.ctypes.data),
        at(extras.ctypes.data),
        at(work.ctypes.data),
        at(gram.ctypes.data),
    )
    target, residual, direction, bent = point + width, point + 2 * width, point + 3 * width, point + 4 * width
    for top in range(share * _ROWS_AT_A_TIME, len(x), shares * _ROWS_AT_A_TIME):
        for row in range(top, min(top + _ROWS_AT_A_TIME, len(x))):
            start, stop, first_size = starts[row], starts[row + 1], np.float32(0)
            for j in range(factors):
                work[0, j] = work[3, j] = x[row, j] if stop > start else np.float32(0)
                work[1, j] = work[2, j] = 0
            # Step 0 finds the residual, or for an exact solve the whole system.
            for step in range(steps + 1 if stop > start else 0):
                if steps:
                    _times_gram(bent, square, direction, width)
                else:
                    for j in range(0, width * width, LANES):
                        store(at(system.ctypes.data) + j, load(square + j))
                for first in range(start, stop, _HELD_ENTRIES):
                    count = min(_HELD_ENTRIES, stop - first)
                    if step == 0 or stop - start > _HELD_ENTRIES:
                        gather(slots, first, count, own, fetched, held)
                        for k in range(count + 3):
                            extras[k] = confidence * weights[first + k] if k < count else np.float32(0)
                    if step == 0:
                        _add_targets(target, rows, extra, count, width)
                    if steps:
                        _add_products(bent, rows, extra, count, direction, width)
                    else:
                        _add_outer_products(at(system.ctypes.data), rows, extra, count, width)
                if not steps:
                    _cholesky_solve(system, work[1], factor, work[0])
                elif step == 0:
                    first_size = _begin(point, width)
                elif _advance(point, width) <= np.float32(1e-12) * first_size:
                    break
            loss -= np.float64(dot(point, target, width)) + dot(point, residual, width)
            for j in range(factors):
                x[row, j] = work[0, j]
    # Numba frees an array after its last use, and a pointer does not count as one.
    held[0, 0] = extras[0] = work[0, 0] = system[0, 0] = 0
    return loss


@kernel
def _begin(point: Pointer, width: int) -> float:
    """The point is followed by its target, residual, direction and bent direction. Returns the squared residual."""
    target, residual, direction, bent = point + width, point + 2 * width, point + 3 * width, point + 4 * width
    for j in range(0, width, LANES):
        store(residual + j, load(target + j) - load(bent + j))
        store(direction + j, load(residual + j))
    return dot(residual, residual, width)


@kernel
def _advance(point: Pointer, width: int) -> float | np.float32:
    """Take a conjugate-gradient step, laid out as for `_begin`."""
    residual, direction, bent = point + 2 * width, point + 3 * width, point + 4 * width
    before, curvature = dot(residual, residual, width), dot(direction, bent, width)
    if not (before > 1e-30 and curvature > 0):
        return np.float32(0)
    add(point, before / curvature, direction, width)
    add(residual, -before / curvature, bent, width)
    size = dot(residual, residual, width)
    for j in range(0, width, LANES):
        store(direction + j, fma(load(direction + j), size / before, load(residual + j)))
    return size


@kernel
def _times_gram(out: Pointer, gram: Pointer, vector: Pointer, width: int) -> None:
    for j in range(0, width, LANES):
        store(out + j, splat(0.0))
    for k in range(0, width, 4):
        add_four(out, vector[k], vector[k + 1], vector[k + 2], vector[k + 3], gram + k * width, width, width)


@kernel
def _add_targets(out: Pointer, rows: Pointer, extra: Pointer, count: int, width: int) -> None:
    one = np.float32(1)
    for k in range(0, count - 3, 4):
        add_four(
            out,
            one + extra[k],
            one + extra[k + 1],
            one + extra[k + 2],
            one + extra[k + 3],
            rows + k * width,
            width,
            width,
        )
    for k in range(count // 4 * 4, count):
        add(out, one + extra[k], rows + k * width, width)


@kernel
def _add_products(out: Pointer, rows: Pointer, extra: Pointer, count: int, vector: Pointer, width: int) -> None:
    for k in range(0, count, 4):
        a, b, c, d = four_dots(rows + k * width, vector, width)
        add_four(
            out, a * extra[k], b * extra[k + 1], c * extra[k + 2], d * extra[k + 3], rows + k * width, width, width
        )


@kernel
def _add_outer_products(system: Pointer, rows: Pointer, extra: Pointer, count: int, width: int) -> None:
    """Only the lower triangle is kept up."""
    for k in range(0, count, 4):
        four = rows + k * width
        for i in range(width):
            a, b = extra[k] * four[i], extra[k + 1] * four[width + i]
            c, d = extra[k + 2] * four[2 * width + i], extra[k + 3] * four[3 * width + i]
            add_four(system + i * width, a, b, c, d, four, width, i + 1)


@vectorised
def _cholesky_solve(system: np.ndarray, target: np.ndarray, factor: np.ndarray, out: np.ndarray) -> None:
    """The target goes along as one more row, which makes the first of the two substitutions."""
    n, jitter = factor.shape[1], 1e-30
    for i in range(n):
        jitter = max(jitter, 1.2e-7 * system[i, i])
    for j in range(n):
        for i in range(j, n + 1):
            left = np.float64(system[i, j] if i < n else target[j])
            for k in range(j):
                left -= factor[i, k] * factor[j, k]
            # A pivot that is only rounding is made infinite, which leaves its direction out.
            factor[i, j] = left / factor[j, j] if i > j else np.sqrt(left + jitter) if left > -jitter / 2 else np.inf
    for j in range(n - 1, -1, -1):
        out[j] = value = factor[n, j] / factor[j, j]
        for k in range(j):
            factor[n, k] -= value * factor[j, k]
