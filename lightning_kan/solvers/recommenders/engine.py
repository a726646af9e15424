"""What ALS and BPR share: the sharded interactions and factors, and the validation of their rankings."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.interactions import ROWS_IN_A_CHUNK
from lightning_kan.data.splits import TRAIN, VAL
from lightning_kan.matrix import memory, seeded
from lightning_kan.matrix.spill import collect
from lightning_kan.solvers import signatures
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State
from lightning_kan.solvers.recommenders import ranking
from lightning_kan.solvers.recommenders.factors import Factors
from lightning_kan.solvers.recommenders.lists import Lists, Triples, sorted_lists

log = logging.getLogger(__name__)

_VALIDATED_USERS = 5000
_BYTES_KEPT_BETWEEN_PASSES = 128 << 20


def table_bytes(rows: int, options: Options) -> int:
    return rows * options["factors"] * getattr(torch, options["storage"]).itemsize


def shared_needs(size: Size, ranks: int, options: Options) -> dict[str, int]:
    """The interactions themselves are not counted, since they go to disk when the host is short of memory."""
    return {
        "the user factors": table_bytes(-(-size.rows // ranks), options),
        "the item factors": table_bytes(-(-size.columns // ranks), options),
        "the ids and the starts of their lists": (size.rows + size.columns) * (8 + 16 // ranks) * size.on_host,
        "a chunk of the table": min(size.entries or 0, ROWS_IN_A_CHUNK) * 100 * size.on_host,
    }


class FactorEngine(Engine):
    def __init__(self, data: InteractionsDataModule, job: Job) -> None:
        self._job, self._communicator, communicator = job, job.communicator, job.communicator
        if job.double:
            raise ValueError("ALS and BPR compute in float32: leave the Trainer's precision as it is")
        with communicator.together():
            interactions = data._open()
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
                        yield tuple(np.ascontiguousarray(each[chunk.parts == part]) for each in chunk[:3])  # type: ignore[misc]

                return sorted_lists(chunks, shapes, communicator.rank, communicator.size, on_disk=on_disk)

            self._lists = lists_of(TRAIN, shapes)
            held = lists_of(VAL, shapes[:1])[0] if data._is_split else None
            kept = None
            pa.default_memory_pool().release_unused()
            dtype = getattr(torch, job.options["storage"])
            self._users, self._items = (
                Factors(count, job.options["factors"], dtype, communicator) for count in (users, items)
            )
        own = self._lists[0]
        sums = communicator.reduce_numbers(
            [len(own.columns), own.weights.sum(dtype=float), own.columns.sum(dtype=float)]
        )
        if not sums[0]:
            raise DataError(
                f"{interactions.origin} has no interaction to fit; give training rows with a weight above 0"
            )
        self.rows, self.signature = int(sums[0]), [users, items, *sums]
        self.signature += [signatures.of_names(ids.to_tensor()) for ids in self._ids]
        self._seen: State | None = None
        self._validation = None if held is None else self._choose_validation(held)

    def _needs_lists_by_item(self) -> bool:
        return False

    def state(self) -> State:
        if self._seen is None:
            communicator, own = self._communicator, self._lists[0]
            before = sum(communicator.gather_objects(len(own.columns))[: communicator.rank])
            spans = torch.from_numpy(np.stack([own.starts[:-1], own.starts[1:]], 1) + before)
            items = torch.from_numpy(own.columns)
            self._seen = {
                "seen_spans": collect(spans, communicator, dealt=True),
                "seen_items": collect(items, communicator),
            }
        ids = {"user_ids": self._ids[0].to_tensor(), "item_ids": self._ids[1].to_tensor()}
        return {"user_factors": self._users.collected(), "item_factors": self._items.collected()} | ids | self._seen

    def _progress(self, objective: float, change: float) -> Progress:
        if self._validation is None:
            return Progress(objective, change)
        communicator, (own_rows, barred, relevant), k = (
            self._communicator,
            self._validation,
            min(self._job.options["k"], self._items.total),
        )
        users = communicator.all_gather(self._users.own[own_rows])
        with communicator.together():
            scores, rows = ranking.best_items(users, self._items.own, barred, k)
        rows = rows * communicator.size + communicator.rank
        all_scores, all_rows = ([*communicator.all_gather(each[None])] for each in (scores, rows))
        figures = ranking.quality(ranking.merged(all_scores, all_rows, k)[1].cpu().numpy(), *relevant)
        return Progress(objective, change, {f"val/{name}": x for name, x in figures.items()}, figures["ndcg"])

    def _choose_validation(
        self, held: Lists
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor], tuple[np.ndarray, np.ndarray]] | None:
        """Draw users with held-out items. Return this rank's; and for all, the seen pairs here and the relevant."""
        communicator, seen = self._communicator, self._lists[0]
        rows = np.flatnonzero((np.diff(held.starts) > 0) & (np.diff(seen.starts) > 0))
        draws = seeded.as_share(seeded.hashed(self._job.seed, rows * communicator.size + communicator.rank))
        lowest = np.sort(np.concatenate(communicator.gather_objects(np.sort(draws)[:_VALIDATED_USERS])))[
            :_VALIDATED_USERS
        ]
        rows = rows[draws <= lowest.max(initial=0)]
        own = [[lists.columns[lists.starts[row] : lists.starts[row + 1]] for lists in (seen, held)] for row in rows]
        everyones = [
            (known, np.setdiff1d(new, known)) for part in communicator.gather_objects(own) for known, new in part
        ]
        if not any(len(new) for _, new in everyones):
            if communicator.rank == 0:
                log.warning("no user has both training and validation items, so nothing is validated")
            return None
        (who, what), relevant = (
            (np.repeat(np.arange(len(side)), [*map(len, side)]), np.concatenate(side).astype(np.int64))
            for side in zip(*everyones, strict=True)
        )
        here = what % communicator.size == communicator.rank
        barred = (
            torch.from_numpy(each).to(communicator.device) for each in (who[here], what[here] // communicator.size)
        )
        return torch.from_numpy(rows).to(communicator.device), (next(barred), next(barred)), relevant
