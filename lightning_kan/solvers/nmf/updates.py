"""NMF's update rules, in plain torch. Each returns a new factor (rank, n).

They lower `f.G.f / 2 - c.f` over `f >= 0`, for each column `f` of the factor and `c` of `cross`. `gram` is G:
(rank, rank), or (n, rank, rank) where each column has its own.
"""

import torch
from torch import Tensor


def hals(factor: Tensor, gram: Tensor, cross: Tensor, sweeps: int) -> Tensor:
    """Minimise over one component at a time, after Cichocki, Zdunek and Amari (2007)."""
    factor = factor.clone()
    for k in [*range(len(factor))] * sweeps:
        slope = cross[k] - (gram[k] @ factor if gram.ndim == 2 else (gram[:, k].T * factor).sum(0))
        curvature = gram[..., k, k]
        # With no curvature the value is free, unless a penalty pulls it down.
        factor[k] = torch.where(curvature > 0, factor[k] + slope / curvature, factor[k] * (slope >= 0)).clamp(min=0)
    return factor


def multiplicative(factor: Tensor, gram: Tensor, cross: Tensor, sweeps: int) -> Tensor:
    """The updates of Lee and Seung (2001), kept just above 0, from where they could never return."""
    floor = torch.finfo(factor.dtype).eps ** 2 * factor.amax(0)
    for _ in range(sweeps):
        fitted = _times(gram, factor)
        factor = torch.where(fitted > 0, factor * (cross / fitted), factor * (cross >= 0)).maximum(floor)
    return factor


def projected_gradient(factor: Tensor, gram: Tensor, cross: Tensor, sweeps: int) -> Tensor:
    """Take gradient steps that the Gram matrix's row sums make safe, as it has no negative entry."""
    bound = gram.sum(-1).reshape(-1, len(factor)).T
    for _ in range(sweeps):
        slope = cross - _times(gram, factor)
        factor = torch.where(bound > 0, factor + slope / bound, factor * (slope >= 0)).clamp(min=0)
    return factor


def quadratic(factor: Tensor, gram: Tensor, cross: Tensor) -> float:
    """Return twice the sum of what the updates lower."""
    return float((factor * (_times(gram, factor) - 2 * cross)).sum())


def _times(gram: Tensor, factor: Tensor) -> Tensor:
    return gram @ factor if gram.ndim == 2 else (gram @ factor.T[:, :, None])[:, :, 0].T


METHODS = {"hals": hals, "multiplicative": multiplicative, "projected_gradient": projected_gradient}
