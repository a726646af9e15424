"""The base of ALS's and BPR's engines: it splits the interactions and factors over the ranks, and validates."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.interactions_module import ROWS_IN_A_CHUNK
from lightning_kan.data.splits import TRAIN, VAL
from lightning_kan.matrix import Communicator, memory
from lightning_kan.matrix.spill import collect
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State
from lightning_kan.solvers.recommenders import ranking
from lightning_kan.solvers.recommenders.factors import Factors
from lightning_kan.solvers.recommenders.lists import Lists, Triples, sorted_lists

log = logging.getLogger(__name__)

_BYTES_KEPT_BETWEEN_PASSES = 128 << 20
_MOST_USERS = 5000


def table_bytes(rows: int, options: Options) -> int:
    return rows * options["factors"] * getattr(torch, options["storage"]).itemsize


def shared_needs(size: Size, ranks: int, options: Options) -> dict[str, int]:
    """Return the bytes that both engines hold, but for the interactions, which go to disk if memory is short."""
    return {
        "the user factors": table_bytes(-(-size.rows // ranks), options),
        "the item factors": table_bytes(-(-size.columns // ranks), options),
        "the ids and the starts of their lists": (size.rows + size.columns) * (8 * ranks + 16) // ranks * size.on_host,
        "a chunk of the table": min(size.entries or 0, ROWS_IN_A_CHUNK) * 100 * size.on_host,
    }


def _signature(lists: Lists, users: range) -> float:
    """Return a sum over the entries that changes with who has which item, and with what weight."""
    numbers, total = np.arange(users.start, users.stop, users.step), 0.0
    for rows in lists.pieces():
        block = lists.take(rows)
        shares = rng.as_share(rng.hashed(0, numbers[rows][block.entry_rows()], block.columns))
        total += float((shares * block.weights).sum())
    return total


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
            *self._ids, rows = interactions.ids
        users, items = map(len, self._ids)
        self._size = Size(users, items, rows, on_host=job.kernels)
        plan = job.make_plan(self._size)
        shapes = [(users, items), (items, users)][: 1 + self._needs_lists_by_item()]
        room = plan.spare if job.kernels else memory.shared_bytes(torch.device("cpu")) / communicator.size
        on_disk = 8 * len(shapes) * rows / communicator.size > 0.8 * room if data.stream is None else data.stream
        with communicator.together():
            kept = [*interactions.numbered()] if 21 * rows < min(_BYTES_KEPT_BETWEEN_PASSES, room / 2) else None

            def lists_of(part: int, shapes: list[tuple[int, int]]) -> list[Lists]:
                def chunks() -> Iterator[Triples]:
                    for chunk in interactions.numbered() if kept is None else kept:
                        chosen = chunk.parts == part
                        yield chunk.users[chosen], chunk.items[chosen], chunk.weights[chosen]

                return sorted_lists(chunks, shapes, communicator.rank, communicator.size, on_disk=on_disk)

            self._lists = lists_of(TRAIN, shapes)
            held = lists_of(VAL, shapes[:1])[0] if data.has_split else None
            kept = None
            pa.default_memory_pool().release_unused()
            width, dtype = job.options["factors"], getattr(torch, job.options["storage"])
            self._users, self._items = (Factors(count, width, dtype, communicator) for count in (users, items))
        own = self._lists[0]
        liked = own.weights > 0
        sums = [len(own.columns), own.weights.sum(dtype=float, where=liked), _signature(own, self._users.numbers)]
        pairs, self._total_weight, mark, self._liked = communicator.reduce_numbers([*sums, np.count_nonzero(liked)])
        if not self._liked:
            raise DataError(
                f"{interactions.origin} has no interaction to fit; give training rows with a weight above 0"
            )
        self.rows, self.signature = int(pairs), [users, items, pairs, self._total_weight, mark]
        self.signature += [ids.checksum() for ids in self._ids]
        self._seen: State | None = None
        self._validation = None if held is None else Validation.draw(own, held, communicator, job.seed)

    def _needs_lists_by_item(self) -> bool:
        return False

    def state(self) -> State:
        if self._seen is None:
            communicator, own = self._communicator, self._lists[0]
            before = sum(communicator.gather_objects(len(own.columns))[: communicator.rank])
            spans = torch.from_numpy(np.stack([own.starts[:-1], own.starts[1:]], 1) + before)
            self._seen = {"seen_spans": collect(spans, communicator, interleaved=True)}
            self._seen["seen_items"] = collect(torch.from_numpy(own.columns), communicator)
        ids = {"user_ids": self._ids[0].to_tensor(), "item_ids": self._ids[1].to_tensor()}
        return {"user_factors": self._users.collected(), "item_factors": self._items.collected()} | ids | self._seen

    def _progress(self, objective: float, change: float) -> Progress:
        if self._validation is None:
            return Progress(objective, change)
        figures = self._validation.quality(self._users, self._items, self._job.options["k"])
        return Progress(objective, change, {f"val/{name}": x for name, x in figures.items()}, figures["ndcg"])


def _pairs(items: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(np.arange(len(items)), [*map(len, items)]), np.concatenate(items).astype(np.int64)
