"""The stress and its gradient in plain torch, and the placing of new points in a fixed embedding by minimising it."""

import torch
from torch import Tensor

_MOST_STEPS, _NEIGHBOURS, _FEW_COORDINATES = 300, 3, 16


def distances(left: Tensor, right: Tensor) -> Tensor:
    """Return the float64 distances between rows. Both must be centred, since many coordinates go by a product."""
    if left.shape[1] <= _FEW_COORDINATES:
        return _by_differences(left.double(), right.double())
    return torch.cdist(left.double(), right.double(), compute_mode="use_mm_for_euclid_dist")


def _by_differences(left: Tensor, right: Tensor) -> Tensor:
    """As `cdist` with no matrix product, which on a GPU would launch a block of threads for each pair."""
    squares = left.new_zeros(len(left), len(right))
    differences = torch.empty_like(squares)
    for own, other in zip(left.T, right.T.contiguous(), strict=True):
        squares.addcmul_(torch.sub(own[:, None], other, out=differences), differences)
    return squares.sqrt_()


def of_rows(own: Tensor, embedding: Tensor, wanted: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the stress (m) of some points `own` (m, dim) against all (n, dim), and half its gradient (m, dim).

    `wanted` and `weights` are (m, n). A pair that coincides pulls in no direction.
    """
    found = _by_differences(own, embedding)
    errors = found - wanted
    weighted = errors if weights is None else errors * weights
    pulls = (weighted / found).masked_fill_(found == 0, 0)
    return (weighted * errors).sum(1), pulls.sum(1, keepdim=True) * own - pulls @ embedding


def place(embedding: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """Return the points (m, dim) of least stress against the embedding (n, dim). `wanted` and `weights` are (m, n).

    The stress has local minima, so each point starts from Gower's (1968) formula and from beside its nearest
    neighbours, and keeps the best result.
    """
    centred = embedding - (centre := embedding.mean(0))
    total = weights.sum(1, keepdim=True)
    squares = torch.where(weights > 0, wanted**2, (weights * wanted**2).sum(1, keepdim=True) / total)
    gower = ((centred**2).sum(1) - squares) @ torch.linalg.pinv(centred, rtol=1e-6).T / 2
    nearest = wanted.masked_fill(weights == 0, torch.inf).topk(min(_NEIGHBOURS, len(embedding)), largest=False).indices
    found = [_descend(start, centred, wanted, weights, total) for start in (gower, *centred[nearest.T])]
    points, stresses = (torch.stack(each) for each in zip(*found, strict=True))
    return points[stresses.argmin(0), torch.arange(len(wanted))] + centre


def _descend(x: Tensor, embedding: Tensor, wanted: Tensor, weights: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """Take SMACOF steps, made longer by the factor of 1.9 that they can bear, on the points that still move."""
    x, moving, least = x.clone(), torch.arange(len(x)), 1e-7 * float(embedding.abs().max())
    for step in range(_MOST_STEPS):
        moves = of_rows(x[moving], embedding, wanted[moving], weights[moving])[1] / total[moving]
        x[moving] -= moves * (1.9 if step % 2 else 1.0)
        if not len(moving := moving[moves.abs().amax(1) > least]):
            break
    return x, of_rows(x, embedding, wanted, weights)[0]
