"""What ALS and BPR share: the sharded interactions and factors, and the validation of their rankings."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from lightning_kan._core import rng
from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.interactions_module import ROWS_IN_A_CHUNK
from lightning_kan.data.splits import TRAIN, VAL
from lightning_kan.matrix import memory
from lightning_kan.matrix.spill import collect
from lightning_kan.solvers import signatures
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State
from lightning_kan.solvers.recommenders.factors import Factors
from lightning_kan.solvers.recommenders.lists import Lists, Triples, sorted_lists
from lightning_kan.solvers.recommenders.validation import Validation

_BYTES_KEPT_BETWEEN_PASSES = 128 << 20


def table_bytes(rows: int, options: Options) -> int:
    return rows * options["factors"] * getattr(torch, options["storage"]).itemsize


def shared_needs(size: Size, ranks: int, options: Options) -> dict[str, int]:
    """The interactions themselves are not counted, since they go to disk when the host is short of memory."""
    return {
        "the user factors": table_bytes(-(-size.rows // ranks), options),
        "the item factors": table_bytes(-(-size.columns // ranks), options),
        "the ids and the starts of their lists": (size.rows + size.columns) * (8 * ranks + 16) // ranks * size.on_host,
        "a chunk of the table": min(size.entries or 0, ROWS_IN_A_CHUNK) * 100 * size.on_host,
    }


def _mark(lists: Lists, users: range) -> float:
    """Return a sum over the entries that changes with who has which item, and with what weight."""
    numbers, total = np.arange(users.start, users.stop, users.step), 0.0
    for rows in lists.pieces():
        block = lists.take(rows)
        shares = rng.as_share(rng.hashed(0, numbers[rows][block.entry_rows()], block.columns))
        total += float((shares * block.weights).sum())
    return total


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
                        chosen = chunk.parts == part
                        yield chunk.users[chosen], chunk.items[chosen], chunk.weights[chosen]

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
        pairs, self._total_weight, mark = communicator.reduce_numbers(
            [len(own.columns), own.weights.sum(dtype=float), _mark(own, self._users.numbers)]
        )
        if not pairs:
            raise DataError(
                f"{interactions.origin} has no interaction to fit; give training rows with a weight above 0"
            )
        self.rows, self.signature = int(pairs), [users, items, pairs, self._total_weight, mark]
        self.signature += [signatures.of_names(ids.to_tensor()) for ids in self._ids]
        self._seen: State | None = None
        self._validation = None if held is None else Validation.draw(own, held, communicator, job.seed)

    def _needs_lists_by_item(self) -> bool:
        return False

    def state(self) -> State:
        if self._seen is None:
            communicator, own = self._communicator, self._lists[0]
            before = sum(communicator.gather_objects(len(own.columns))[: communicator.rank])
            spans = torch.from_numpy(np.stack([own.starts[:-1], own.starts[1:]], 1) + before)
            items = torch.from_numpy(own.columns)
            self._seen = {
                "seen_spans": collect(spans, communicator, interleaved=True),
                "seen_items": collect(items, communicator),
            }
        ids = {"user_ids": self._ids[0].to_tensor(), "item_ids": self._ids[1].to_tensor()}
        return {"user_factors": self._users.collected(), "item_factors": self._items.collected()} | ids | self._seen

    def _progress(self, objective: float, change: float) -> Progress:
        if self._validation is None:
            return Progress(objective, change)
        figures = self._validation.quality(self._users, self._items, self._job.options["k"])
        return Progress(objective, change, {f"val/{name}": x for name, x in figures.items()}, figures["ndcg"])
