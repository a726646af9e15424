"""The stress and its gradient in plain torch, a block of rows at a time."""

import torch
from torch import Tensor


def distances(left: Tensor, right: Tensor) -> Tensor:
    """Return the float64 distances between rows. Both must be centred, since many coordinates go by a product."""
    mode = "donot_use_mm_for_euclid_dist" if left.shape[1] <= 16 else "use_mm_for_euclid_dist"
    return torch.cdist(left.double(), right.double(), compute_mode=mode)


def of_rows(own: Tensor, embedding: Tensor, wanted: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the stress (m) of some points `own` (m, dim) against all (n, dim), and half its gradient (m, dim).

    `wanted` and `weights` are (m, n). A pair that coincides pulls in no direction.
    """
    found = torch.cdist(own, embedding, compute_mode="donot_use_mm_for_euclid_dist")
    errors = found - wanted
    weighted = errors if weights is None else errors * weights
    pulls = (weighted / found).masked_fill_(found == 0, 0)
    return (weighted * errors).sum(1), pulls.sum(1, keepdim=True) * own - pulls @ embedding
