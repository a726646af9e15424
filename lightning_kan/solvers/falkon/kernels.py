"""The compiled twin of `products.plain`. A float32 tile of the kernel is used at once, with float64 sums."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.jit import compiled, vectorised
from lightning_kan.kan.cpu.basis import halve
from lightning_kan.kan.cpu.simd import LANES, Pointer, Vector, at, fma, inline_kernel, kernel, load, root, splat, store
from lightning_kan.solvers import threads
from lightning_kan.solvers.falkon.kernel_functions import Kernel

PANEL = 2 * LANES
_TILE_ROWS = 32
_GAUSSIAN, _MATERN, _POWER = range(3)
_LOG2_E = math.log2(math.e)


class PackedCentres:
    """Centres in panels (panels, width, PANEL), and a kernel as the numbers that the compiled code takes."""

    def __init__(self, function: Kernel, centres: Tensor) -> None:
        self.count, self.padded = len(centres), -(-len(centres) // PANEL) * PANEL
        padded = torch.nn.functional.pad(centres.float(), (0, 0, 0, self.padded - self.count))
        self._panels = padded.view(-1, PANEL, centres.shape[1]).transpose(1, 2).contiguous().numpy()
        nu, square = function.smoothness, function.sigma**2
        form = {
            "gaussian": (_GAUSSIAN, _LOG2_E / 2 / square, 0, 0),
            "polynomial": (_POWER, 1 / square, 1, function.degree),
            "linear": (_POWER, 1, 0, 1),
        }.get(function.kind, (_MATERN, 2 * nu / square, nu > 1, (nu > 2) / 3))
        self._form = np.array(form, np.float32)

    def products(
        self,
        x: Tensor,
        vectors: Tensor,
        weights: Tensor | None,
        shifts: Tensor | None,
        cache: Tensor | None = None,
        filled: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return what `plain` does. `cache` (m, padded) is for the first m rows' kernel, and holds it if `filled`."""
        nothing = np.empty((0, vectors.shape[1]))
        padded = np.zeros((vectors.shape[1], self.padded))
        padded[:, : self.count] = vectors.T
        forward = np.empty((len(x), vectors.shape[1]))
        kept = np.empty((0, self.padded), np.float32) if cache is None else cache.numpy()
        given = [nothing if each is None else each.contiguous().numpy() for each in (weights, shifts)]
        arrays = x.contiguous().numpy(), self._panels, self._form, kept, filled, padded, *given, forward

        def work(share: int, shares: int) -> np.ndarray:
            _products(*arrays, back := np.zeros_like(padded), share, shares)
            return back

        back = sum(threads.spread(len(x) * self.padded * 4, work))
        return torch.from_numpy(forward), torch.from_numpy(back)[:, : self.count].T


@compiled
def _products(
    x: np.ndarray,
    panels: np.ndarray,
    form: np.ndarray,
    cache: np.ndarray,
    filled: bool,
    vectors: np.ndarray,
    weights: np.ndarray,
    shifts: np.ndarray,
    forward: np.ndarray,
    back: np.ndarray,
    share: int,
    shares: int,
) -> None:
    scratch = np.empty((_TILE_ROWS, vectors.shape[1]), np.float32)
    centres, numbers = at(panels.ctypes.data), at(form.ctypes.data)
    for top in range(share * _TILE_ROWS, len(x), shares * _TILE_ROWS):
        rows = min(_TILE_ROWS, len(x) - top)
        is_cached = top + rows <= len(cache)
        tile = cache[top : top + rows] if is_cached else scratch[:rows]
        if not (is_cached and filled):
            _fill(at(x[top:].ctypes.data), rows, x.shape[1], centres, len(panels), numbers, at(tile.ctypes.data))
        for first in range(0, rows, 4):
            for target in range(len(vectors)):
                _use(tile[first : first + 4], top + first, target, vectors, weights, shifts, forward, back)


@vectorised
def _use(
    rows: np.ndarray,
    first: int,
    target: int,
    vectors: np.ndarray,
    weights: np.ndarray,
    shifts: np.ndarray,
    forward: np.ndarray,
    back: np.ndarray,
) -> None:
    """Multiply up to four rows by a target's vector, and add them, weighted by the results, to its row of `back`."""
    last, vector, sums = len(rows) - 1, vectors[target], back[target]
    p, q, r, s = rows[0], rows[min(1, last)], rows[min(2, last)], rows[last]
    a = b = c = d = 0.0
    for j in range(len(vector)):
        a, b, c, d = a + p[j] * vector[j], b + q[j] * vector[j], c + r[j] * vector[j], d + s[j] * vector[j]
    for k, total in enumerate((a, b, c, d)):
        if k <= last:
            forward[first + k, target] = total
    if len(weights) or len(shifts):
        given = last, first, target, weights, shifts, forward
        a, b, c, d = _amount(0, *given), _amount(1, *given), _amount(2, *given), _amount(3, *given)
        for j in range(len(vector)):
            sums[j] += a * p[j] + b * q[j] + c * r[j] + d * s[j]


@compiled
def _amount(
    k: int, last: int, first: int, target: int, weights: np.ndarray, shifts: np.ndarray, forward: np.ndarray
) -> float:
    if k > last:
        return 0.0
    return weights[first + k, target] * forward[first + k, target] if len(weights) else shifts[first + k, target]


@kernel
def _fill(x: Pointer, rows: int, width: int, panels: Pointer, count: int, form: Pointer, tile: Pointer) -> None:
    """Write a tile of the kernel. Distances are summed from differences, so that close points keep their digits."""
    for panel in range(count):
        centres = panels + panel * width * PANEL
        for i in range(0, rows, 4):
            j, k, m = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
            a = b = c = d = e = f = g = h = splat(0.0)
            if form[0] == _POWER:
                for n in range(width):
                    left, right = load(centres + n * PANEL), load(centres + (n * PANEL + LANES))
                    a, b = fma(left, x[i * width + n], a), fma(right, x[i * width + n], b)
                    c, d = fma(left, x[j * width + n], c), fma(right, x[j * width + n], d)
                    e, f = fma(left, x[k * width + n], e), fma(right, x[k * width + n], f)
                    g, h = fma(left, x[m * width + n], g), fma(right, x[m * width + n], h)
            else:
                for n in range(width):
                    left, right = load(centres + n * PANEL), load(centres + (n * PANEL + LANES))
                    a, b = _add_squares(left, right, x[i * width + n], a, b)
                    c, d = _add_squares(left, right, x[j * width + n], c, d)
                    e, f = _add_squares(left, right, x[k * width + n], e, f)
                    g, h = _add_squares(left, right, x[m * width + n], g, h)
            for row, first, second in ((i, a, b), (j, c, d), (k, e, f), (m, g, h)):
                store(tile + (row * count + panel) * PANEL, first)
                store(tile + ((row * count + panel) * PANEL + LANES), second)
    kind, scale, p, q = form[0], form[1], form[2], form[3]
    for place in range(0, rows * count * PANEL, LANES):
        value = load(tile + place) * scale
        if kind == _GAUSSIAN:
            value = halve(value)
        elif kind == _MATERN:
            r = root(value)
            value = halve(r * _LOG2_E) * fma(value, q, fma(r, p, 1.0))
        else:
            base = value = value + p
            for _ in range(int(q) - 1):
                value = value * base
        store(tile + place, value)


@inline_kernel
def _add_squares(left: Vector, right: Vector, value: float, first: Vector, second: Vector) -> tuple[Vector, Vector]:
    a, b = left - value, right - value
    return fma(a, a, first), fma(b, b, second)
