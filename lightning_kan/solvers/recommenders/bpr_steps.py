"""The gradient of BPR's loss for a batch of users, in plain torch, and the step that follows it."""

import torch
from torch import Tensor


def slopes(
    users: Tensor, items: Tensor, owners: Tensor, seen: Tensor, unseen: Tensor, ridge: float
) -> tuple[Tensor, Tensor, float]:
    """Return the ways down for the users and the items, and the sum of the loss, over triples of their rows."""
    x, liked, other = users[owners], items[seen], items[unseen]
    margins = (x * (liked - other)).sum(1, keepdim=True)
    pulls = torch.sigmoid(-margins)
    for_users = torch.zeros_like(users).index_add_(0, owners, pulls * (liked - other) - 2 * ridge * x)
    for_items = torch.zeros_like(items).index_add_(0, seen, pulls * x - 2 * ridge * liked)
    for_items.index_add_(0, unseen, -pulls * x - 2 * ridge * other)
    losses = torch.nn.functional.softplus(-margins[:, 0]) + ridge * (x * x + liked * liked + other * other).sum(1)
    return for_users, for_items, float(losses.sum(dtype=torch.float64))


def descend(table: Tensor, history: Tensor, rows: Tensor | slice, ways: Tensor, rate: float) -> None:
    """Take an AdaGrad step (Duchi, Hazan and Singer, 2011) on distinct rows, with one running sum for each."""
    history[rows] = sums = history[rows] + torch.linalg.vector_norm(ways, dim=1).square_()
    table[rows] = table[rows].float().addcmul_(ways, (sums[:, None] + 1e-12).rsqrt_(), value=rate).to(table.dtype)
