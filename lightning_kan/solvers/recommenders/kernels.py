"""Compiled CPU twins of `plain`, on factors that are padded to whole SIMD vectors."""

from functools import partial

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from lightning_kan._core.jit import compiled, vectorised
from lightning_kan.kan.cpu import simd
from lightning_kan.kan.cpu.simd import LANES, Pointer, at, fma, inline_kernel, kernel, load, prefetch, splat, store
from lightning_kan.solvers import threads
from lightning_kan.solvers.recommenders.lists import Lists

_HELD_ENTRIES, _ROWS_AT_A_TIME = 1024, 8
_ROWS_AHEAD, _TRIPLES_AHEAD = 12, 4


# ALS. A row's factors are gathered once, and stay in cache for all its steps.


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
    padding = -len(gram) % LANES
    square = torch.nn.functional.pad(gram.float(), (0, padding, 0, padding)).numpy()
    arrays = x.numpy(), square, lists.starts, slots, lists.weights, as_array(own), as_array(fetched)
    work = partial(_solve, *arrays, np.float32(confidence), steps or 0)
    return sum(threads.spread(lists.cost * len(gram) * 4, work))


def sums_by_column(
    vectors: Tensor, lists: Lists, factors: Tensor, confidence: float, base: float
) -> tuple[Tensor, float]:
    """Return `plain.weighted_sums`, given a vector for each column of the lists, whose rows have the `factors`."""
    padded = torch.nn.functional.pad(vectors, (0, -vectors.shape[1] % LANES)).numpy()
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
                product, extra = simd.total(products), confidence * abs(weights[entry])
                target = np.float32(1) + extra if weights[entry] > 0 else np.float32(0)
                along_targets += target * product
                amount = extra * product + base * target
                for j in range(0, width, LANES):
                    prefetch(sums + (coming + j))
                    store(sums + (place + j), fma(load(y + j), amount, load(sums + (place + j))))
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
    factor, aims = np.zeros((factors + 1, factors)), np.zeros(_HELD_ENTRIES, np.float32)
    rows, extra = at(held.ctypes.data), at(extras.ctypes.data)
    point, square = at(work.ctypes.data), at(gram.ctypes.data)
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
                            extras[k] = confidence * abs(weights[first + k]) if k < count else np.float32(0)
                    if step == 0:
                        for k in range(count):
                            aims[k] = np.float32(1) + extras[k] if weights[first + k] > 0 else np.float32(0)
                        _add_targets(target, rows, at(aims.ctypes.data), count, width)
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
    held[0, 0] = aims[0] = extras[0] = work[0, 0] = system[0, 0] = 0
    return loss


@kernel
def _begin(point: Pointer, width: int) -> float:
    """Start conjugate gradients, and return the squared residual. The other four vectors follow `point` in memory."""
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
def _add_targets(out: Pointer, rows: Pointer, aims: Pointer, count: int, width: int) -> None:
    for k in range(0, count - 3, 4):
        add_four(out, aims[k], aims[k + 1], aims[k + 2], aims[k + 3], rows + k * width, width, width)
    for k in range(count // 4 * 4, count):
        add(out, aims[k], rows + k * width, width)


@kernel
def _add_products(out: Pointer, rows: Pointer, extra: Pointer, count: int, vector: Pointer, width: int) -> None:
    for k in range(0, count, 4):
        four = rows + k * width
        a, b, c, d = four_dots(four, vector, width)
        add_four(out, a * extra[k], b * extra[k + 1], c * extra[k + 2], d * extra[k + 3], four, width, width)


@kernel
def _add_outer_products(system: Pointer, rows: Pointer, extra: Pointer, count: int, width: int) -> None:
    """Add the rows' weighted outer products to the lower triangle of `system`."""
    for k in range(0, count, 4):
        four = rows + k * width
        for i in range(width):
            a, b = extra[k] * four[i], extra[k + 1] * four[width + i]
            c, d = extra[k + 2] * four[2 * width + i], extra[k + 3] * four[3 * width + i]
            add_four(system + i * width, a, b, c, d, four, width, i + 1)


@vectorised
def _cholesky_solve(system: np.ndarray, target: np.ndarray, factor: np.ndarray, out: np.ndarray) -> None:
    """Solve by a Cholesky factor. The target goes along as one more row, which makes the forward substitution."""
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


# BPR.


def bpr_gradients(
    users: Tensor, items: Tensor, starts: np.ndarray, slots: np.ndarray, ridge: float
) -> tuple[Tensor, Tensor, float]:
    """Return what `plain.bpr_gradients` does. `slots` holds the seen items and then the unseen, as in `Fetched`."""
    width, padding = users.shape[1], -users.shape[1] % LANES
    x, y = ((torch.nn.functional.pad(each, (0, padding)) if padding else each).numpy() for each in (users, items))
    for_users = np.zeros_like(x)

    def work(share: int, shares: int) -> tuple[np.ndarray, float]:
        return (own := np.zeros_like(y)), _bpr_gradients(
            x, y, starts, slots, np.float32(ridge), for_users, own, share, shares
        )

    (for_items, *others), losses = zip(*threads.spread(len(slots) * width, work), strict=True)
    for other in others:
        for_items += other
    return torch.from_numpy(for_users)[:, :width], torch.from_numpy(for_items)[:, :width], sum(losses)


@compiled
def _bpr_gradients(
    users: np.ndarray,
    items: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    ridge: float,
    for_users: np.ndarray,
    for_items: np.ndarray,
    share: int,
    shares: int,
) -> float:
    width, count, loss, shrink = users.shape[1], len(slots) // 2, 0.0, -ridge - ridge
    table, ways, odds = at(items.ctypes.data), at(for_items.ctypes.data), 1.0
    for user in range(len(users)):
        if not count * share <= starts[user] * shares < count * (share + 1):
            continue
        x, way = at(users.ctypes.data) + user * width, at(for_users.ctypes.data) + user * width
        loss += ridge * dot(x, x, width) * (starts[user + 1] - starts[user])
        for entry in range(starts[user], starts[user + 1]):
            ahead = min(entry + _TRIPLES_AHEAD, count - 1)
            for line in range(0, width, 16):
                for slot in (slots[ahead], slots[count + ahead]):
                    prefetch(table + ((-1 - slot) * width + line))
                    prefetch(ways + ((-1 - slot) * width + line))
            seen, unseen = (-1 - slots[entry]) * width, (-1 - slots[count + entry]) * width
            margins = norms = splat(0.0)
            for j in range(0, width, LANES):
                liked, other = load(table + (seen + j)), load(table + (unseen + j))
                margins, norms = fma(load(x + j), liked - other, margins), norms + fma(liked, liked, other * other)
            margin = simd.total(margins)
            tail = np.exp(-abs(margin))
            pull = (tail if margin > 0 else np.float32(1)) / (np.float32(1) + tail)
            loss += max(-margin, np.float32(0)) + ridge * simd.total(norms)
            # One logarithm serves for many triples.
            if (odds := odds * (1.0 + tail)) > 1e250:
                loss, odds = loss + np.log(odds), 1.0
            for j in range(0, width, LANES):
                own, liked, other = load(x + j), load(table + (seen + j)), load(table + (unseen + j))
                store(way + j, fma(liked - other, pull, fma(own, shrink, load(way + j))))
                store(ways + (seen + j), fma(own, pull, fma(liked, shrink, load(ways + (seen + j)))))
                store(ways + (unseen + j), fma(own, -pull, fma(other, shrink, load(ways + (unseen + j)))))
    return loss + np.log(odds)


# Loading factors, and vector arithmetic on up to four of them at a time.


def _widened(builder: ir.IRBuilder, address: ir.Value, lanes: int) -> ir.Value:
    """Load float16 as float32 by shifting and rescaling, which needs no instruction that a processor may lack."""
    narrow, wide, floats = (ir.VectorType(kind, lanes) for kind in (ir.IntType(16), ir.IntType(32), ir.FloatType()))
    bits = builder.sext(builder.load(builder.inttoptr(address, narrow.as_pointer()), align=2), wide)
    bits = builder.and_(builder.shl(bits, wide([13] * lanes)), wide([0x8FFFE000 - 2**32] * lanes))
    return builder.fmul(builder.bitcast(bits, floats), floats([2.0**112] * lanes))


@simd.instruction(simd.vector, types.int64)
def load_halves(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return _widened(builder, address, LANES)


@simd.instruction(types.float32, types.int64)
def half_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.extract_element(_widened(builder, address, 1), ir.IntType(32)(0))


def as_array(table: Tensor) -> np.ndarray:
    """Return the table as an array. Numba has no float16, so that goes as its bits."""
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
    return simd.total(sums)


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
    return simd.total(a), simd.total(b), simd.total(c), simd.total(d)


@inline_kernel
def add_four(out: Pointer, a: float, b: float, c: float, d: float, rows: Pointer, width: int, length: int) -> None:
    """Add those amounts of four rows that lie `width` apart to the first `length` of `out`."""
    for j in range(0, length, LANES):
        first = fma(load(rows + (width + j)), b, fma(load(rows + j), a, load(out + j)))
        store(out + j, first + fma(load(rows + (3 * width + j)), d, load(rows + (2 * width + j)) * c))
