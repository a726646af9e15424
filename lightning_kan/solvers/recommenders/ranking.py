"""Top-k retrieval of items, and the ranking metrics: recall, MAP and NDCG."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.partition import steps

SCORES_AT_A_TIME = 1 << 21
_ITEMS_AT_A_TIME = 1 << 14


class Barred(NamedTuple):
    """What each query may not get: the sorted rows `rows[first:end]`, for its pair in `spans` (queries, 2)."""

    spans: np.ndarray
    rows: np.ndarray


def best_items(users: Tensor, items: Tensor, barred: tuple[Tensor, Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Return the k best scores and their rows in `items`, both (users, k). Where there are too few, -inf and -1.

    `barred` holds the pairs to leave out, as rows of `users`, which must be sorted, and of `items`. The items
    may be on the host, and then pass through the users' device.
    """
    scores = torch.full((len(users), k), -torch.inf, dtype=torch.float32, device=users.device)
    rows = torch.full((len(users), k), -1, device=users.device)
    for part in steps(len(items), _ITEMS_AT_A_TIME):
        block = items[part].to(users.device).float()
        for some in steps(len(users), max(1, SCORES_AT_A_TIME * (32 if users.is_cuda else 1) // len(block))):
            found = users[some].float() @ block.T
            first, last = torch.searchsorted(barred[0], barred[0].new_tensor([some.start, some.stop])).tolist()
            who, what = barred[0][first:last] - some.start, barred[1][first:last] - part.start
            inside = (what >= 0) & (what < len(block))
            found[who[inside], what[inside]] = -torch.inf
            top = found.topk(min(k, len(block)))
            scores[some], rows[some] = merged([scores[some], top.values], [rows[some], top.indices + part.start], k)
    return scores, rows


def merged(scores: list[Tensor], rows: list[Tensor], k: int) -> tuple[Tensor, Tensor]:
    top = torch.cat(scores, 1).topk(k)
    return top.values, torch.cat(rows, 1).gather(1, top.indices).masked_fill(top.values == -torch.inf, -1)


def quality(lists: np.ndarray, users: np.ndarray, items: np.ndarray) -> dict[str, float]:
    """Return the mean recall, MAP and NDCG of lists (n, k), given the distinct relevant pairs of their rows and items.

    Recall divides by a user's relevant items, and the other two by the best that k places could do.
    """
    (count, k), found = lists.shape, lists[users] == items[:, None]
    hits = np.zeros((count, k))
    np.add.at(hits, users, found)
    relevant = np.bincount(users, minlength=count)
    hits, relevant, places = hits[relevant > 0], relevant[relevant > 0], np.arange(1, k + 1)
    discounts, possible = 1 / np.log2(places + 1), np.minimum(relevant, k)
    return {
        "recall": float(np.mean(hits.sum(1) / relevant)),
        "map": float(np.mean((hits * hits.cumsum(1) / places).sum(1) / possible)),
        "ndcg": float(np.mean(hits @ discounts / discounts.cumsum()[possible - 1])),
    }


def entries(spans: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the pairs (2, n) of a span's number and each column within it."""
    counts = spans[:, 1] - spans[:, 0]
    who = np.repeat(np.arange(len(spans)), counts)
    return np.stack([who, columns[np.arange(len(who)) + (spans[:, 1] - counts.cumsum())[who]]])
