"""The arithmetic of ALS and BPR for a batch of rows, in plain torch.

In ALS (Hu, Koren and Volinsky, 2008) each row solves `A x = b`, with `A = gram + sum(extra y y^T)` and
`b = sum((1 + extra) y)` over its entries' factors `y` and their confidence above 1, `extra`. A dislike, which is
marked by the sign of its `extra`, adds nothing to `b`. Entries are sorted by `owners`, the row to which each belongs.
The solvers return the new rows, and the float64 sum of `x.A.x - 2 b.x`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_SEGMENT = 32


def signed_extra(weights: Tensor, confidence: float) -> Tensor:
    return (confidence * weights.abs()).copysign_(torch.where(weights > 0, 1.0, -1.0))


def _targets(extra: Tensor) -> Tensor:
    return (1 + extra).masked_fill_(extra.signbit(), 0)


def weighted_sums(owners: Tensor, factors: Tensor, extra: Tensor, vectors: Tensor, base: float) -> tuple[Tensor, float]:
    """Return `(A - gram) vector + base b` for each row, and the sum over the rows of `b . vector`."""
    products = (factors * vectors[owners]).sum(1)
    amounts = extra.abs() * products + base * (targets := _targets(extra))
    sums = torch.zeros_like(vectors).index_add_(0, owners, amounts[:, None] * factors)
    return sums, float((targets * products).sum(dtype=torch.float64)) if base else 0.0


def conjugate_gradients(
    x: Tensor, gram: Tensor, sums: Callable[[Tensor, float], tuple[Tensor, float]], steps: int
) -> tuple[Tensor, float]:
    """Take conjugate-gradient steps from `x` (Takacs, Pilaszy and Tikk, 2011). `sums` is as `weighted_sums`."""
    first, along_targets = sums(x, -1.0)
    direction = residual = -torch.addmm(first, x, gram)
    loss, size = -(x * residual).sum(dtype=torch.float64), residual.square().sum(1, keepdim=True)
    least = 1e-12 * size + 1e-30
    for _ in range(steps):
        bent = torch.addmm(sums(direction, 0.0)[0], direction, gram)
        curvature = (direction * bent).sum(1, keepdim=True)
        length = torch.where((size > least) & (curvature > 0), size / curvature, 0)
        x, residual = x.addcmul(length, direction), residual.addcmul(length, bent, value=-1)
        loss -= (length * size).sum(dtype=torch.float64)
        before, size = size, residual.square().sum(1, keepdim=True)
        direction = residual.addcmul(torch.where(length > 0, size / before, 0), direction)
    return x, float(loss) - along_targets


def solve(rows: int, gram: Tensor, owners: Tensor, factors: Tensor, extra: Tensor) -> tuple[Tensor, float]:
    """Solve exactly. Each row's entries are cut into padded segments, so that one batched product serves all."""
    counts = owners.bincount(minlength=rows)
    segments = -(-counts // _SEGMENT)
    gaps = segments * _SEGMENT - counts
    places = torch.arange(len(owners), device=owners.device) + (gaps.cumsum(0) - gaps)[owners]
    padded = factors.new_zeros(int(segments.sum()) * _SEGMENT, len(gram))
    padded = padded.index_put_((places,), factors * extra.abs().sqrt()[:, None]).view(-1, _SEGMENT, len(gram))
    systems = gram.double().repeat(rows, 1, 1)
    systems.index_add_(0, torch.repeat_interleave(segments), (padded.mT @ padded).double())
    targets = factors.new_zeros(rows, len(gram)).index_add_(0, owners, _targets(extra)[:, None] * factors).double()
    # What float32 has rounded could otherwise leave a system indefinite.
    diagonals = systems.diagonal(dim1=1, dim2=2)
    diagonals += torch.finfo(factors.dtype).eps * diagonals.amax(1, keepdim=True) + 1e-30
    x = torch.linalg.solve(systems, targets)
    return x.to(factors.dtype), -float((x * targets).sum())


def bpr_gradients(
    users: Tensor, items: Tensor, owners: Tensor, seen: Tensor, unseen: Tensor, ridge: float
) -> tuple[Tensor, Tensor, float]:
    """Return minus BPR's gradient for the users and for the items, and the summed loss, over triples of their rows."""
    x, liked, other = users[owners], items[seen], items[unseen]
    margins = (x * (liked - other)).sum(1, keepdim=True)
    pulls = torch.sigmoid(-margins)
    for_users = torch.zeros_like(users).index_add_(0, owners, pulls * (liked - other) - 2 * ridge * x)
    for_items = torch.zeros_like(items).index_add_(0, seen, pulls * x - 2 * ridge * liked)
    for_items.index_add_(0, unseen, -pulls * x - 2 * ridge * other)
    losses = torch.nn.functional.softplus(-margins[:, 0]) + ridge * (x * x + liked * liked + other * other).sum(1)
    return for_users, for_items, float(losses.sum(dtype=torch.float64))


def adagrad_step(table: Tensor, history: Tensor, rows: Tensor | slice, descent: Tensor, rate: float) -> None:
    """Take an AdaGrad step (Duchi, Hazan and Singer, 2011) on distinct rows, with one running sum for each."""
    history[rows] = sums = history[rows] + torch.linalg.vector_norm(descent, dim=1).square_()
    table[rows] = table[rows].float().addcmul_(descent, (sums[:, None] + 1e-12).rsqrt_(), value=rate).to(table.dtype)
