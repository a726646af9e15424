"""How the server combines the workers' weights. Vectors in, vectors out: no transport, threads or Lightning.

A rule never changes a vector that it has returned, so that can be read with no lock. It keeps none that it is given.
"""

from collections.abc import Iterable
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating[Any]]

_ROUNDS_KEPT = 8


class Rule(Protocol):
    blend: ClassVar[float]
    """How far a worker moves from the weights that it sent towards the reply."""
    shares_gradients: ClassVar[bool]
    weights: Vector

    def __init__(self, weights: Vector, workers: int) -> None: ...

    def merge(self, rank: int, weights: Vector, gradient: Vector | None) -> Vector | None:
        """Take a worker's update into `self.weights`, and return the gradient that it should blend in, if any."""

    def join(self, rank: int) -> None:
        """A worker has come since the start."""

    def finish(self, rank: int) -> None:
        """The worker has done its share. Its work stays in the weights."""

    def lose(self, rank: int) -> None:
        """The worker has died."""


class RunningAverage:
    """On each arrival, `w = (w + w_worker) / 2`."""

    blend: ClassVar[float] = 1.0
    shares_gradients: ClassVar[bool] = False

    def __init__(self, weights: Vector, workers: int) -> None:
        self.weights = weights
        self._training = set(range(workers))
        self._last_sender: int | None = None

    def merge(self, rank: int, weights: Vector, gradient: Vector | None) -> Vector | None:
        # The last worker left must first take in what the others did, or it would overwrite their work.
        alone = self._training <= {rank} and self._last_sender in (None, rank)
        self.weights = weights.copy() if alone else _mean([self.weights, weights])
        self._last_sender = rank
        return None

    def join(self, rank: int) -> None:
        self._training.add(rank)

    def finish(self, rank: int) -> None:
        self._training.discard(rank)

    def lose(self, rank: int) -> None:
        self._training.discard(rank)


class EnsembleAverage:
    """The mean of each live worker's latest weights, and of their latest gradients.

    A worker that has frozen or finished would hold the others at its old weights for ever. So it is left out of the
    mean once they have exchanged about eight times each, by when they have blended its work in.
    """

    blend: ClassVar[float] = 0.5
    shares_gradients: ClassVar[bool] = True

    def __init__(self, weights: Vector, workers: int) -> None:
        self.weights = weights
        self._weights, self._gradients = _Latest(), _Latest()
        self._arrivals = 0
        self._arrived_at: dict[int, int] = {}

    def merge(self, rank: int, weights: Vector, gradient: Vector | None) -> Vector | None:
        self._arrivals += 1
        self._weights.put(rank, weights)
        self._arrived_at[rank] = self._arrivals
        oldest = self._arrivals - _ROUNDS_KEPT * (len(self._weights.by_rank) - 1)
        for silent in [other for other in self._weights.by_rank if self._arrived_at[other] < oldest]:
            self._forget(silent)
        self.weights = self._weights.mean()
        self._gradients.put(rank, gradient)
        return self._gradients.mean() if self._gradients.by_rank.keys() - {rank} else None

    def join(self, rank: int) -> None:
        pass

    def finish(self, rank: int) -> None:
        self._gradients.put(rank, None)

    def lose(self, rank: int) -> None:
        self._forget(rank)
        if self._weights.by_rank:
            self.weights = self._weights.mean()

    def _forget(self, rank: int) -> None:
        self._gradients.put(rank, None)
        self._weights.put(rank, None)


class _Latest:
    """Each worker's latest vector, and their mean, whose cost for an arrival does not grow with the workers."""

    def __init__(self) -> None:
        self.by_rank: dict[int, Vector] = {}
        self._mean: Vector | None = None
        self._corrections = 0

    def put(self, rank: int, vector: Vector | None) -> None:
        """Replace a worker's vector, or with None leave the worker out."""
        earlier = self.by_rank.pop(rank, None)
        if vector is not None:
            self.by_rank[rank] = vector.copy()
        count = len(self.by_rank)
        # Each correction leaves its rounding behind, so the mean is made afresh every other round.
        if self._mean is None or earlier is None or vector is None or count < 3 or self._corrections >= 2 * count:
            self._mean = None
        else:
            self._mean, self._corrections = _moved(self._mean, earlier, vector, 1 / count), self._corrections + 1

    def mean(self) -> Vector:
        if self._mean is None:
            self._mean, self._corrections = _mean(self.by_rank.values()), 0
        return self._mean


RULES: dict[str, type[Rule]] = {"running": RunningAverage, "ensemble": EnsembleAverage}


def is_stale(missed: int, workers: int) -> bool:
    """Tell whether a worker has missed so many updates that averaging it in would undo a good share of them."""
    return missed > _usually_missed(workers)


def faded(weights: Vector, server: Vector, missed: int, workers: int) -> Vector:
    """Return a stale worker's weights, moved most of the way to the server's."""
    return server + (weights - server) * (_usually_missed(workers) / missed) ** 2


def _usually_missed(workers: int) -> int:
    return _ROUNDS_KEPT * max(workers - 1, 1)


def _mean(vectors: Iterable[Vector]) -> Vector:
    mean, *others = vectors
    for count, vector in enumerate(others, start=2):
        mean = _moved(mean, mean, vector, 1 / count)
    return mean


def _moved(mean: Vector, old: Vector, new: Vector, share: float) -> Vector:
    # Unlike sum / n, this cannot overflow, and returns a value that all agree on (a frozen weight) exactly.
    step = new * share
    step -= old * share
    step += mean
    return step
