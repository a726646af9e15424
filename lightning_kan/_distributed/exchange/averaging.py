"""The server's weights, held in pieces that each have a lock, so that several workers' updates overlap."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lightning_kan._core.partition import steps
from lightning_kan._distributed.exchange.rules import Rule, Vector, faded, is_stale

_PIECE = 1 << 17  # Values. A piece and its temporaries stay in a core's cache.

Room = Callable[[int], list[Vector]]
"""Returns that many vectors, as long as the weights, in which to write a reply. They may be the update's own."""


class Update(NamedTuple):
    member: int
    vectors: Sequence[Vector]
    header: dict[str, Any]
    missed: int
    """The updates of others that the server has taken since it last replied to this worker."""
    workers: int
    """How many are alive."""


class Merger(Protocol):
    """The server's weights, and what an update does to them. Any number of threads may use it, except `settle`."""

    def merge(self, update: Update, room: Room) -> tuple[bool, list[Vector]]:
        """Take a finite update. Return whether the worker may carry on from what it sent, and the reply."""

    def read(self, out: Vector) -> None:
        """Write the weights that a worker should train from."""

    def settle(self, out: Vector) -> None:
        """Write the weights, with every update so far in them."""

    def join(self, member: int) -> None: ...

    def finish(self, member: int) -> None:
        """The worker has done its share. Its work stays in the weights."""

    def lose(self, member: int) -> None: ...


def is_finite(vector: Vector) -> bool:
    with np.errstate(all="ignore"):
        # A sum is several times as fast, but may overflow.
        return bool(np.isfinite(np.einsum("i->", vector)) or np.isfinite(vector).all())


class Averaging(Merger):
    """Applies a `Rule` to each piece."""

    def __init__(self, rule: type[Rule], weights: Vector, workers: int) -> None:
        self._shares_gradients = rule.shares_gradients
        parts = steps(len(weights), _PIECE)
        self._pieces = [(part, threading.Lock(), rule(weights[part].copy(), workers)) for part in parts]

    def merge(self, update: Update, room: Room) -> tuple[bool, list[Vector]]:
        weights, *gradients = update.vectors
        stale = is_stale(update.missed, update.workers)
        # Under a loss scaler a gradient overflows now and then while the weights stay sound.
        gradient = gradients[0] if gradients and not stale and is_finite(gradients[0]) else None
        reply, is_shared = room(1 + self._shares_gradients), not stale
        for part, lock, rule in self._pieces:
            with lock:
                own = faded(weights[part], rule.weights, update.missed, update.workers) if stale else weights[part]
                shared, merged = (
                    rule.merge(update.member, own, gradient if gradient is None else gradient[part]),
                    rule.weights,
                )
            reply[0][part] = merged
            if is_shared := is_shared and shared is not None:
                reply[1][part] = shared
        return not stale, reply if is_shared else reply[:1]

    def read(self, out: Vector) -> None:
        for part, _, rule in self._pieces:
            out[part] = rule.weights

    def settle(self, out: Vector) -> None:
        self.read(out)

    def join(self, member: int) -> None:
        self._tell_each(lambda rule: rule.join(member))

    def finish(self, member: int) -> None:
        self._tell_each(lambda rule: rule.finish(member))

    def lose(self, member: int) -> None:
        self._tell_each(lambda rule: rule.lose(member))

    def _tell_each(self, tell: Callable[[Rule], None]) -> None:
        for _, lock, rule in self._pieces:
            with lock:
                tell(rule)
