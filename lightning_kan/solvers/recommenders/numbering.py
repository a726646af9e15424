"""Numbers the ids that the ranks have read between them, in sorted order, by a sample sort. No rank holds them all."""

import bisect
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from lightning_kan.data.ids import Ids
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.parts import Part

_SAMPLES = 256


@dataclass(frozen=True)
class SplitIds:
    """All `total` ids, of which each rank holds a run. The methods are collective."""

    own: Ids
    total: int
    communicator: Communicator

    def part(self) -> Part:
        """Return this rank's part of what `Ids.to_tensor` gives for the whole."""
        if self.own.are_numbers:
            return Part([self.own.to_tensor()])
        (starts, text), ranks = self.own.text(), self.communicator
        before = sum(ranks.gather_objects(len(text))[: ranks.rank]) + 8 * (self.total + 1)
        places = starts[: len(self.own) + (ranks.rank == ranks.size - 1)] + before
        return Part([torch.from_numpy(places).view(torch.uint8) if len(places) else text[:0], text])

    def checksum(self) -> float:
        ranks, total = self.communicator, 0
        width = max(ranks.gather_objects(self.own.longest()))
        for rank in range(ranks.size):
            total = ranks.gather_objects(self.own.checksum(total, width) if rank == ranks.rank else 0)[rank]
        return float(total)


def of_one_kind(met: Ids, communicator: Communicator) -> Ids:
    """Return a rank's ids as text if any rank has text."""
    return met if all(communicator.gather_objects(met.are_numbers)) else met.as_text()


def numbered(met: Ids, communicator: Communicator) -> tuple[SplitIds, np.ndarray]:
    """Return all ranks' ids, which are of one kind, and the number among them of each that this rank has met."""
    if communicator.size == 1:
        return SplitIds(met, len(met), communicator), np.arange(len(met))
    sample = met.take(np.linspace(0, len(met) - 1, min(_SAMPLES, len(met))).astype(int)).to_pylist()
    sample = sorted(each for theirs in communicator.gather_objects(sample) for each in theirs)
    bounds = [sample[len(sample) * rank // communicator.size] for rank in range(1, communicator.size)]
    cuts = [
        bisect.bisect_left(range(len(met)), at, key=lambda k: met.take(slice(k, k + 1))[0].as_py()) for at in bounds
    ]
    runs = [met.run(slice(*ends)) for ends in pairwise([0, *cuts, len(met)])]
    sent = [run.to_tensor() for run in runs]
    sizes = communicator.counts_from([*map(len, sent)])
    received = communicator.exchange(torch.cat(sent), [*map(len, sent)], sizes)
    asked = [Ids.from_tensor(each.clone()) for each in received.split(sizes)]
    counts = communicator.gather_objects(len(own := Ids.union(asked)))
    answers = torch.from_numpy(
        np.concatenate([own.rows_of(each.keys) for each in asked]) + sum(counts[: communicator.rank])
    )
    numbers = communicator.exchange(answers, [*map(len, asked)], [*map(len, runs)])
    return SplitIds(own, sum(counts), communicator), numbers.numpy()
