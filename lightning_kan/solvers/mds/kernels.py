"""The compiled twin of `stress.of_rows`, summed over rows. It visits each pair once, and allocates one tile."""

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.jit import vectorised
from lightning_kan.solvers import threads

_TILE, _ROWS_AT_A_TIME = 512, 32


def stress(
    embedding: Tensor, part: slice, given: Tensor, weights: Tensor | None, *, points: bool
) -> tuple[float, Tensor]:
    """Return the stress and half its gradient (n, dim), over the pairs that fall to the rows `part`.

    `given` is all points, transposed (coordinates, n), or else the dissimilarities of those rows.
    """
    x, values = embedding.T.contiguous().numpy(), given.numpy()
    own_weights = values[:0] if weights is None else weights.numpy()

    def work(share: int, shares: int) -> tuple[float, np.ndarray]:
        gradient = np.zeros_like(x)
        return _stress(x, values, own_weights, points, part.start, part.stop, gradient, share, shares), gradient

    results = threads.spread((part.stop - part.start) * len(embedding) * 4, work)
    return sum(total for total, _ in results), torch.from_numpy(sum(gradient for _, gradient in results)).T


@vectorised
def _stress(
    x: np.ndarray,
    given: np.ndarray,
    weights: np.ndarray,
    points: bool,
    first: int,
    last: int,
    gradient: np.ndarray,
    share: int,
    shares: int,
) -> float:
    """Return the stress, and add to `gradient`. Row i takes the next n / 2 rows, cyclically, so all have equal work."""
    n, total = x.shape[1], 0.0
    wanted, ones, pulls = np.empty(_TILE, given.dtype), np.ones(_TILE, given.dtype), np.empty(_TILE)
    for top in range(first + share * _ROWS_AT_A_TIME, last, shares * _ROWS_AT_A_TIME):
        for left in range(0, n, _TILE):
            for i in range(top, min(top + _ROWS_AT_A_TIME, last)):
                reach = (n - 1) // 2 + (n % 2 == 0 and i < n // 2)
                for origin in (i + 1, i + 1 - n):
                    a, b = max(left, origin), min(left + _TILE, n, origin + reach)
                    if a < b:
                        if points:
                            _distances(given, i, a, wanted[: b - a])
                        row = wanted[: b - a] if points else given[i - first, a:b]
                        weight = weights[i - first, a:b] if len(weights) else ones[: b - a]
                        total += _pull(x, i, a, row, weight, pulls[: b - a], gradient)
    return total


@vectorised
def _distances(points: np.ndarray, i: int, start: int, out: np.ndarray) -> None:
    out[:] = 0
    whole, at = len(points) // 4 * 4, np.uint64(start)
    for k in range(0, whole, 4):
        p, q, r, s = points[k, i], points[k + 1, i], points[k + 2, i], points[k + 3, i]
        for j in range(len(out)):
            # An unsigned index spares the test for a negative one, which would stop the loop being vectorised.
            m = at + np.uint64(j)
            a, b, c, d = points[k, m] - p, points[k + 1, m] - q, points[k + 2, m] - r, points[k + 3, m] - s
            out[j] += a * a + b * b + c * c + d * d
    for k in range(whole, len(points)):
        p = points[k, i]
        for j in range(len(out)):
            a = points[k, at + np.uint64(j)] - p
            out[j] += a * a
    for j in range(len(out)):
        out[j] = np.sqrt(out[j])


@vectorised
def _pull(
    x: np.ndarray, i: int, start: int, wanted: np.ndarray, weight: np.ndarray, pulls: np.ndarray, gradient: np.ndarray
) -> float:
    total, at = 0.0, np.uint64(start)
    pulls[:] = 0
    for k in range(len(x)):
        own = x[k, i]
        for j in range(len(pulls)):
            gap = own - x[k, at + np.uint64(j)]
            pulls[j] += gap * gap
    for j in range(len(pulls)):
        found = np.sqrt(pulls[j])
        error = found - wanted[j]
        total += weight[j] * error * error
        pulls[j] = weight[j] * error / found if found > 0 else 0.0
    for k in range(len(x)):
        own, summed = x[k, i], 0.0
        for j in range(len(pulls)):
            pull = pulls[j] * (own - x[k, at + np.uint64(j)])
            summed += pull
            gradient[k, at + np.uint64(j)] -= pull
        gradient[k, i] += summed
    return total
