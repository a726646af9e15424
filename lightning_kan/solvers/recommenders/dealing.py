"""Each rank reads its share of the interactions, once, and deals the pairs to the ranks that hold their rows."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lightning_kan._core.partition import even_part
from lightning_kan.data.ids import IdCollector, Ids, distinct
from lightning_kan.data.interactions_module import Chunk, Interactions
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.spill import Spool
from lightning_kan.solvers.recommenders.lists import Lists, Triples, sorted_lists
from lightning_kan.solvers.recommenders.numbering import SplitIds, numbered, of_one_kind

log = logging.getLogger(__name__)


class Pairs:
    """This rank's share of the interactions, set aside until `stack` closes. All but `chunks` is collective.

    Attributes:
        ids: The users and the items.
        rows: The rows of the table, on all ranks together.
    """

    def __init__(self, interactions: Interactions, communicator: Communicator, stack: ExitStack) -> None:
        self._interactions, self._communicator, self._stack = interactions, communicator, stack
        self._read, met, rows = Spool[Chunk](stack), (IdCollector(), IdCollector()), 0
        with communicator.together():
            for chunk in interactions.chunks(communicator.rank, communicator.size):
                if interactions.shape is None:
                    chunk = Chunk(distinct(chunk.users), distinct(chunk.items), chunk.weights, chunk.parts)
                    met[0].add(chunk.users[0])
                    met[1].add(chunk.items[0])
                self._read.add(chunk)
                rows += len(chunk.weights)
        self.rows = int(communicator.reduce_numbers([rows])[0])
        self._numbers: list[tuple[Ids, np.ndarray]] = []
        if interactions.shape is None:
            if not self.rows:
                next(interactions.chunks())  # It says why there are none.
            self.ids = self._number([each.ids() for each in met])
        else:
            runs = [even_part(count, communicator.size, communicator.rank) for count in interactions.shape]
            self.ids = [
                SplitIds(Ids(np.arange(run.start, run.stop)), count, communicator)
                for run, count in zip(runs, interactions.shape, strict=True)
            ]

    def chunks(self) -> Iterator[Chunk]:
        """Yield the rows that count, with numbers for ids, and the held-out pairs marked."""
        for chunk in self._read:
            users, items = self._as_numbers(0, chunk.users), self._as_numbers(1, chunk.items)
            yield self._interactions.marked(chunk._replace(users=users, items=items))

    def lists(self, wanted: Sequence[tuple[int, int]], *, on_disk: bool) -> list[Lists]:
        """For each part of the split and side (0 for users, 1 for items), return the lists of this rank's rows."""
        communicator, totals = self._communicator, [ids.total for ids in self.ids]
        index = np.int32 if max(totals) < 2**31 else np.int64
        record = np.dtype([("row", index), ("column", index), ("weight", np.float32)], align=True)
        spools, chunks = [Spool[Triples](self._stack) for _ in wanted], self.chunks()
        for _ in range(int(communicator.reduce_numbers([len(self._read)], "max")[0])):
            with communicator.together():
                chunk = next(chunks, None)
                hands = [_by_owner(chunk, *each, record, communicator.size) for each in wanted]
            got = [communicator.exchange(sent, to, communicator.counts_from(to)) for sent, to in hands]
            with communicator.together():
                for spool, records in zip(spools, (each.numpy().reshape(-1).view(record) for each in got), strict=True):
                    spool.add((records["row"].copy(), records["column"].copy(), records["weight"].copy()))
        self._numbers.clear()
        pa.default_memory_pool().release_unused()
        with communicator.together():
            counts = [len(range(communicator.rank, total, communicator.size)) for total in totals]
            return [
                sorted_lists(spool, counts[side], totals[1 - side], on_disk=on_disk)
                for spool, (_, side) in zip(spools, wanted, strict=True)
            ]

    def _as_numbers(self, side: int, held: Any) -> np.ndarray:
        if self._interactions.shape is not None:
            return np.asarray(held)
        (met, numbers), (keys, codes) = self._numbers[side], held
        found: np.ndarray = numbers[met.find_keys(keys)][codes]
        return found

    def _number(self, written: list[Ids]) -> list[SplitIds]:
        communicator, found, merges = self._communicator, [], []
        for side, ids in zip(("user", "item"), written, strict=True):
            kept = ids.merged() if self._interactions.merges_spellings else ids
            is_changed = any(communicator.gather_objects(kept is not ids))
            split, numbers = numbered(kept := of_one_kind(kept, communicator), communicator)
            found.append(split)
            self._numbers.append((kept, numbers))
            before = numbered(of_one_kind(ids, communicator), communicator)[0].total if is_changed else split.total
            merges += [f"{before:,} {side} ids into {split.total:,}"] * (split.total < before)
        if merges and communicator.rank == 0:
            log.warning(
                "%s has ids that differ only in padding or as 1 and 1.0 do, and are merged: %s; "
                "merge_spellings=False keeps them apart",
                self._interactions.origin,
                " and ".join(merges),
            )
        return found


def _by_owner(
    chunk: Chunk | None, part: int, side: int, record: np.dtype, ranks: int
) -> tuple[torch.Tensor, list[int]]:
    """Return a part's pairs as bytes (n, record), sorted by the rank that holds their row, and each rank's count."""
    if chunk is None:
        return torch.empty(0, record.itemsize, dtype=torch.uint8), [0] * ranks
    chosen = np.flatnonzero(chunk.parts == part)
    owners = (chunk[side][chosen] % ranks).astype(np.min_scalar_type(ranks))
    chosen, records = chosen[owners.argsort(kind="stable")], np.zeros(len(chosen), record)
    records["row"], records["column"] = chunk[side][chosen] // ranks, chunk[1 - side][chosen]
    records["weight"] = chunk.weights[chosen]
    sent = torch.from_numpy(records.view(np.uint8).reshape(len(records), record.itemsize))
    return sent, np.bincount(owners, minlength=ranks).tolist()
