"""The base of ALS's and BPR's engines: it splits the interactions and factors over the ranks, and validates."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.interactions_module import ROWS_IN_A_CHUNK
from lightning_kan.data.splits import TRAIN, VAL
from lightning_kan.matrix import Communicator, memory
from lightning_kan.matrix.parts import Part, collected
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State
from lightning_kan.solvers.recommenders import ranking
from lightning_kan.solvers.recommenders.dealing import Pairs
from lightning_kan.solvers.recommenders.factors import Factors
from lightning_kan.solvers.recommenders.lists import Lists

log = logging.getLogger(__name__)

_MOST_USERS = 5000


def table_bytes(rows: int, options: Options) -> int:
    return rows * options["factors"] * getattr(torch, options["storage"]).itemsize


def shared_needs(size: Size, ranks: int, options: Options) -> dict[str, int]:
    """Return the bytes that both engines hold, but for the interactions, which go to disk if memory is short."""
    return {
        "the user factors": table_bytes(-(-size.rows // ranks), options),
        "the item factors": table_bytes(-(-size.columns // ranks), options),
        "the ids and the starts of their lists": (size.rows + size.columns) * 24 // ranks * size.on_host,
        "a chunk of the table": min(size.entries or 0, ROWS_IN_A_CHUNK) * 100 * size.on_host,
    }


def _sums(lists: Lists, users: range) -> list[float]:
    """Return the likes' weight, a sum that changes with who has which item and with what weight, and the likes."""
    numbers, totals = np.arange(users.start, users.stop, users.step), np.zeros(3)
    for rows in lists.pieces():
        block = lists.take(rows)
        shares = rng.as_share(rng.hashed(0, numbers[rows][block.entry_rows()], block.columns))
        liked = block.weights > 0
        totals += block.weights.sum(dtype=float, where=liked), (shares * block.weights).sum(), liked.sum()
    return [*map(float, totals)]


@dataclass(frozen=True)
class Validation:
    """A fixed sample of users, whose rankings are scored against their held-out items after each step.

    The methods are collective. A pair is a user's place in the sample, and an item.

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


class FactorEngine(Engine):
    def __init__(self, data: InteractionsDataModule, job: Job) -> None:
        self._job, self._communicator, communicator = job, job.communicator, job.communicator
        if job.double:
            raise ValueError("ALS and BPR compute in float32: leave the Trainer's precision as it is")
        with communicator.together():
            interactions = data.open_interactions()
        with ExitStack() as stack:
            read = Pairs(interactions, communicator, stack)
            self._ids, (users, items) = read.ids, (ids.total for ids in read.ids)
            self._size = Size(users, items, read.rows, on_host=job.kernels)
            plan, sides = job.make_plan(self._size), range(1 + self._needs_lists_by_item())
            room = plan.spare if job.kernels else memory.shared_bytes(torch.device("cpu")) / communicator.size
            is_short = 8 * len(sides) * read.rows / communicator.size > 0.8 * room
            wanted = [(TRAIN, side) for side in sides] + [(VAL, 0)] * data.has_split
            self._lists = read.lists(wanted, on_disk=is_short if data.stream is None else data.stream)
        held = self._lists.pop() if data.has_split else None
        memory.return_freed_memory()
        with communicator.together():
            width, dtype = job.options["factors"], getattr(torch, job.options["storage"])
            self._users, self._items = (Factors(count, width, dtype, communicator) for count in (users, items))
        own = self._lists[0]
        sums = communicator.reduce_numbers([len(own.columns), *_sums(own, self._users.numbers)])
        pairs, self._total_weight, mark, self._liked = sums
        if not self._liked:
            raise DataError(
                f"{interactions.origin} has no interaction to fit; give training rows with a weight above 0"
            )
        self.rows, self.signature = int(pairs), [users, items, pairs, self._total_weight, mark]
        self.signature += [ids.checksum() for ids in self._ids]
        self._validation = None if held is None else Validation.draw(own, held, communicator, job.seed)

    def _needs_lists_by_item(self) -> bool:
        return False

    def state(self) -> State:
        return collected(self.state_in_parts(), self._communicator)

    def state_in_parts(self) -> dict[str, Tensor | Part]:
        communicator, own = self._communicator, self._lists[0]
        before = sum(communicator.gather_objects(len(own.columns))[: communicator.rank])
        spans = torch.from_numpy(np.stack([own.starts[:-1], own.starts[1:]], 1)).add_(before)
        return {
            "user_factors": Part([self._users.own], interleaved=True),
            "item_factors": Part([self._items.own], interleaved=True),
            "user_ids": self._ids[0].part(),
            "item_ids": self._ids[1].part(),
            "seen_spans": Part([spans], interleaved=True),
            "seen_items": Part([torch.from_numpy(own.columns)]),
        }

    def _progress(self, objective: float, change: float) -> Progress:
        if self._validation is None:
            return Progress(objective, change)
        figures = self._validation.quality(self._users, self._items, self._job.options["k"])
        return Progress(objective, change, {f"val/{name}": x for name, x in figures.items()}, figures["ndcg"])


def _pairs(items: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(np.arange(len(items)), [*map(len, items)]), np.concatenate(items).astype(np.int64)
