"""The compiled twin of `updates.hals`, which keeps a tile of the factor in cache for all sweeps."""

import numpy as np
from torch import Tensor

from lightning_kan._core.jit import vectorised
from lightning_kan.solvers import threads
from lightning_kan.solvers.nmf import updates

_TILE = 256


def hals(factor: Tensor, gram: Tensor, cross: Tensor, sweeps: int) -> Tensor:
    if gram.ndim == 3:
        return updates.hals(factor, gram, cross, sweeps)
    out = factor.new_empty(factor.shape).copy_(factor)
    arrays = out.numpy(), gram.contiguous().numpy(), cross.contiguous().numpy()
    threads.spread(sweeps * factor.numel() * len(factor) / 4, lambda *share: _sweep(*arrays, sweeps, *share))
    return out


@vectorised
def _sweep(factor: np.ndarray, gram: np.ndarray, cross: np.ndarray, sweeps: int, share: int, shares: int) -> None:
    rank, count = factor.shape
    padded = -(-rank // 4) * 4
    tile, slope = np.zeros((padded, _TILE), factor.dtype), np.zeros(_TILE, factor.dtype)
    weights, zero = np.zeros((rank, padded), factor.dtype), slope[0]
    for k in range(rank):
        for other in range(rank):
            weights[k, other] = zero if other == k else gram[k, other]
    for start in range(share * _TILE, count, shares * _TILE):
        width = min(_TILE, count - start)
        for k in range(rank):
            given = factor[k, start:]
            for j in range(width):
                tile[k, j] = given[j]
        for _ in range(sweeps):
            for k in range(rank):
                given = cross[k, start:]
                for j in range(width):
                    slope[j] = given[j]
                for m in range(0, padded, 4):
                    a, b, c, d = weights[k, m], weights[k, m + 1], weights[k, m + 2], weights[k, m + 3]
                    for j in range(width):
                        slope[j] -= a * tile[m, j] + b * tile[m + 1, j] + c * tile[m + 2, j] + d * tile[m + 3, j]
                curvature = gram[k, k]
                if curvature > 0:
                    for j in range(width):
                        tile[k, j] = slope[j] / curvature if slope[j] > 0 else zero
                else:
                    for j in range(width):
                        tile[k, j] = tile[k, j] if slope[j] >= 0 else zero
        for k in range(rank):
            given = factor[k, start:]
            for j in range(width):
                given[j] = tile[k, j]
