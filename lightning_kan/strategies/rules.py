"""How the server combines the workers' weights. Vectors in, vectors out: no transport, threads or Lightning.

A rule never changes a vector that it has been given or has returned, so a reply can be sent without a copy.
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
        self.weights = weights if alone else _mean([self.weights, weights])
        self._last_sender = rank
        return None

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
        self._weights: dict[int, Vector] = {}
        self._gradients: dict[int, Vector] = {}
        self._arrivals = 0
        self._arrived_at: dict[int, int] = {}

    def merge(self, rank: int, weights: Vector, gradient: Vector | None) -> Vector | None:
        self._arrivals += 1
        self._weights[rank], self._arrived_at[rank] = weights, self._arrivals
        oldest = self._arrivals - _ROUNDS_KEPT * (len(self._weights) - 1)
        for silent in [other for other in self._weights if self._arrived_at[other] < oldest]:
            self._forget(silent)
        self.weights = _mean(self._weights.values())
        if gradient is None:
            self._gradients.pop(rank, None)
        else:
            self._gradients[rank] = gradient
        return _mean(self._gradients.values()) if self._gradients.keys() - {rank} else None

    def finish(self, rank: int) -> None:
        self._gradients.pop(rank, None)

    def lose(self, rank: int) -> None:
        self._forget(rank)
        if self._weights:
            self.weights = _mean(self._weights.values())

    def _forget(self, rank: int) -> None:
        self._gradients.pop(rank, None)
        self._weights.pop(rank, None)


RULES: dict[str, type[Rule]] = {"running": RunningAverage, "ensemble": EnsembleAverage}


def faded(weights: Vector, server: Vector, missed: int, workers: int) -> Vector | None:
    """Return the weights of a worker that has missed many updates, moved most of the way to the server's.

    Averaged in as they are, they would undo a share of all that it missed. Returns None for one that has kept up.
    """
    usual = _ROUNDS_KEPT * (workers - 1)
    return None if missed <= usual else server + (weights - server) * (usual / missed) ** 2


def _mean(vectors: Iterable[Vector]) -> Vector:
    # Unlike sum / n, this cannot overflow, and returns a value that all agree on (a frozen weight) exactly.
    mean, *others = vectors
    for count, vector in enumerate(others, start=2):
        step = vector * (1 / count)
        step -= mean * (1 / count)
        step += mean
        mean = step
    return mean
