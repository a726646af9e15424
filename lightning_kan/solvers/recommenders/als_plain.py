"""The least squares of Hu, Koren and Volinsky (2008) for a batch of rows, in plain torch.

Each row solves `(gram + sum(extra y y^T)) x = sum((1 + extra) y)`, over its entries' factors `y` and their confidence
above 1, `extra`. Entries are sorted by `owners`, the row to which each belongs. The functions return the new rows, and
the float64 sum of `x.A.x - 2 b.x`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_SEGMENT = 32


def conjugate_gradients(
    x: Tensor, residual: Tensor, times: Callable[[Tensor], Tensor], steps: int
) -> tuple[Tensor, Tensor]:
    """Take steps from `x` for all rows at once (Takacs, Pilaszy and Tikk, 2011). Return them, and their residuals."""
    direction, size = residual, residual.square().sum(1, keepdim=True)
    least = 1e-12 * size + 1e-30
    for _ in range(steps):
        bent = times(direction)
        curvature = (direction * bent).sum(1, keepdim=True)
        length = torch.where((size > least) & (curvature > 0), size / curvature, 0)
        x, residual = x.addcmul(length, direction), residual.addcmul(length, bent, value=-1)
        before, size = size, residual.square().sum(1, keepdim=True)
        direction = residual.addcmul(torch.where(length > 0, size / before, 0), direction)
    return x, residual


def weighted_sums(vectors: Tensor, owners: Tensor, factors: Tensor, extra: Tensor, base: float) -> Tensor:
    """Return for each row `sum((extra (y . vector) + base (1 + extra)) y)`, which is `(A - gram) vector + base b`."""
    amounts = extra * (factors * vectors[owners]).sum(1) + base * (1 + extra)
    return torch.zeros_like(vectors).index_add_(0, owners, amounts[:, None] * factors)


def iterate(x: Tensor, gram: Tensor, sums: Callable[[Tensor, float], Tensor], steps: int) -> tuple[Tensor, float]:
    """`sums(vectors, base)` is `weighted_sums` over the rows' entries."""
    x, residual = conjugate_gradients(x, -sums(x, -1.0) - x @ gram, lambda p: sums(p, 0.0) + p @ gram, steps)
    return x, -float((x * (sums(torch.zeros_like(x), 1.0) + residual)).sum(dtype=torch.float64))


def solve(rows: int, gram: Tensor, owners: Tensor, factors: Tensor, extra: Tensor) -> tuple[Tensor, float]:
    """Solve exactly. Each row's entries are cut into padded segments, so that one batched product serves all."""
    counts = owners.bincount(minlength=rows)
    segments = -(-counts // _SEGMENT)
    places = (
        torch.arange(len(owners), device=owners.device)
        + ((segments * _SEGMENT - counts).cumsum(0) - (segments * _SEGMENT - counts))[owners]
    )
    padded = factors.new_zeros(int(segments.sum()) * _SEGMENT, len(gram)).index_put_(
        (places,), factors * extra.sqrt()[:, None]
    )
    padded = padded.view(-1, _SEGMENT, len(gram))
    systems = (
        gram.double().repeat(rows, 1, 1).index_add_(0, torch.repeat_interleave(segments), (padded.mT @ padded).double())
    )
    targets = factors.new_zeros(rows, len(gram)).index_add_(0, owners, (1 + extra)[:, None] * factors).double()
    # What float32 has rounded could otherwise leave a system indefinite.
    diagonals = systems.diagonal(dim1=1, dim2=2)
    diagonals += torch.finfo(factors.dtype).eps * diagonals.amax(1, keepdim=True) + 1e-30
    x = torch.linalg.solve(systems, targets)
    return x.to(factors.dtype), -float((x * targets).sum())
