"""The CPU twin of `bpr_steps.slopes`."""

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.jit import compiled
from lightning_kan.kan.cpu.simd import LANES, at, fma, load, prefetch, splat, store, total
from lightning_kan.solvers import threads
from lightning_kan.solvers.recommenders.vectors import dot, padded_width

_AHEAD = 4


def slopes(
    users: Tensor, items: Tensor, starts: np.ndarray, slots: np.ndarray, ridge: float
) -> tuple[Tensor, Tensor, float]:
    """`slots` holds the seen items and then the unseen ones, as `Fetched` numbers them."""
    width = users.shape[1]
    padding = padded_width(width) - width
    x, y = ((torch.nn.functional.pad(each, (0, padding)) if padding else each).numpy() for each in (users, items))
    for_users = np.zeros_like(x)

    def work(share: int, shares: int) -> tuple[np.ndarray, float]:
        return (own := np.zeros_like(y)), _slopes(x, y, starts, slots, np.float32(ridge), for_users, own, share, shares)

    (for_items, *others), losses = zip(*threads.spread(len(slots) * width, work), strict=True)
    for other in others:
        for_items += other
    return torch.from_numpy(for_users)[:, :width], torch.from_numpy(for_items)[:, :width], sum(losses)


@compiled
def _slopes(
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
            ahead = min(entry + _AHEAD, count - 1)
            for line in range(0, width, 16):
                for slot in (slots[ahead], slots[count + ahead]):
                    prefetch(table + ((-1 - slot) * width + line))
                    prefetch(ways + ((-1 - slot) * width + line))
            seen, unseen = (-1 - slots[entry]) * width, (-1 - slots[count + entry]) * width
            margins = norms = splat(0.0)
            for j in range(0, width, LANES):
                liked, other = load(table + (seen + j)), load(table + (unseen + j))
                margins, norms = fma(load(x + j), liked - other, margins), norms + fma(liked, liked, other * other)
            margin = total(margins)
            tail = np.exp(-abs(margin))
            pull = (tail if margin > 0 else np.float32(1)) / (np.float32(1) + tail)
            loss += max(-margin, np.float32(0)) + ridge * total(norms)
            # One logarithm serves for many triples.
            if (odds := odds * (1.0 + tail)) > 1e250:
                loss, odds = loss + np.log(odds), 1.0
            for j in range(0, width, LANES):
                own, liked, other = load(x + j), load(table + (seen + j)), load(table + (unseen + j))
                store(way + j, fma(liked - other, pull, fma(own, shrink, load(way + j))))
                store(ways + (seen + j), fma(own, pull, fma(liked, shrink, load(ways + (seen + j)))))
                store(ways + (unseen + j), fma(own, -pull, fma(other, shrink, load(ways + (unseen + j)))))
    return loss + np.log(odds)
