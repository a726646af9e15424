"""Ranking the items for a sample of users after each step, against their held-out items."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan.matrix import Communicator
from lightning_kan.solvers.recommenders import ranking
from lightning_kan.solvers.recommenders.factors import Factors
from lightning_kan.solvers.recommenders.lists import Lists

log = logging.getLogger(__name__)

_MOST_USERS = 5000


@dataclass(frozen=True)
class Validation:
    """Its methods are collective. A pair is a user's place in the sample, and an item.

    Attributes:
        own_users: The rows of the sample's users that this rank holds.
        barred: The pairs that were fitted, with this rank's items only, as its own rows.
        relevant: All pairs that were held out and not fitted too.
    """

    communicator: Communicator
    own_users: Tensor
    barred: tuple[Tensor, Tensor]
    relevant: tuple[np.ndarray, np.ndarray]

    @classmethod
    def draw(cls, seen: Lists, held: Lists, communicator: Communicator, seed: int) -> Self | None:
        """Draw users who have both kinds of item, the same for any rank count. Return None if there are none."""
        ranks, rank, device = communicator.size, communicator.rank, communicator.device
        rows = np.flatnonzero((np.diff(held.starts) > 0) & (np.diff(seen.starts) > 0))
        draws = rng.as_share(rng.hashed(seed, rows * ranks + rank))
        lowest = np.sort(np.concatenate(communicator.gather_objects(np.sort(draws)[:_MOST_USERS])))[:_MOST_USERS]
        rows = rows[draws <= lowest.max(initial=0)]
        own = [[lists.columns[lists.starts[row] : lists.starts[row + 1]] for lists in (seen, held)] for row in rows]
        sample = [user for part in communicator.gather_objects(own) for user in part]
        relevant = [np.setdiff1d(new, known) for known, new in sample]
        if not any(map(len, relevant)):
            if rank == 0:
                log.warning("no user has both training and validation items, so nothing is validated")
            return None
        who, what = _pairs([known for known, _ in sample])
        here = what % ranks == rank
        barred = torch.from_numpy(who[here]).to(device), torch.from_numpy(what[here] // ranks).to(device)
        return cls(communicator, torch.from_numpy(rows).to(device), barred, _pairs(relevant))

    def quality(self, users: Factors, items: Factors, k: int) -> dict[str, float]:
        """Return `ranking.quality` of the sample's best k items."""
        communicator, k = self.communicator, min(k, items.total)
        sample = communicator.all_gather(users.own[self.own_users])
        with communicator.together():
            scores, rows = ranking.best_items(sample, items.own, self.barred, k)
        rows = rows * communicator.size + communicator.rank
        all_scores, all_rows = ([*communicator.all_gather(each[None])] for each in (scores, rows))
        return ranking.quality(ranking.merged(all_scores, all_rows, k)[1].cpu().numpy(), *self.relevant)


def _pairs(items: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(np.arange(len(items)), [*map(len, items)]), np.concatenate(items).astype(np.int64)
