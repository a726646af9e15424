"""A table of factors whose rows are dealt to the ranks in turn, so that each gets its share of the popular ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan._core.partition import even_counts, steps
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.parts import load_interleaved
from lightning_kan.matrix.shared_memory import shared_zeros
from lightning_kan.solvers.recommenders import indexing

_VALUES_AT_A_TIME = 1 << 19


class Fetched(NamedTuple):
    """Rows of factors that were fetched from their owners.

    `slots` (n) says where each row asked for is: at that row of the rank's own, or at `-1 - slot` of `rows`. The rest
    is for `hand_back`: the rows that others took from this rank, and the counts taken and given.
    """

    slots: np.ndarray
    rows: Tensor
    lent: Tensor
    taken: list[int]
    given: list[int]


class Factors:
    """A table (total, width), of which this rank holds `own`. A method that needs other ranks' rows is collective."""

    def __init__(self, total: int, width: int, dtype: torch.dtype, communicator: Communicator) -> None:
        self.total, self._communicator = total, communicator
        self.numbers = range(communicator.rank, total, communicator.size)
        shape, device = (len(self.numbers), width), communicator.device
        # NumPy's zeros take no time or memory until they are written, so `share` wastes neither.
        on_host = torch.from_numpy(np.zeros(shape, f"f{dtype.itemsize}")) if device.type == "cpu" else None
        self.own = torch.zeros(shape, dtype=dtype, device=device) if on_host is None else on_host
        self.shared: Tensor | None = None

    def share(self) -> None:
        """Before it is filled, move the table to memory that all ranks map, if they are CPUs of one machine."""
        communicator, width = self._communicator, self.own.shape[1]
        parts = shared_zeros(
            (communicator.size, -(-self.total // communicator.size), width), self.own.dtype, communicator
        )
        if parts is not None:
            self.own, self.shared = parts[communicator.rank, : len(self.own)], parts.flatten(0, 1)

    def shared_places(self, rows: np.ndarray) -> np.ndarray:
        """Return where these rows lie in `shared`."""
        places, owners = np.divmod(rows, ranks := self._communicator.size)
        found: np.ndarray = owners * np.int64(-(-self.total // ranks)) + places
        return found

    def pieces(self) -> list[slice]:
        return [*steps(len(self.own), max(1, _VALUES_AT_A_TIME // self.own.shape[1]))]

    def draw(self, seed: int, spread: float) -> None:
        for part in self.pieces():
            self.own[part] = (rng.draw(seed, self.numbers[part], range(self.own.shape[1])) - 0.5) * spread

    def load(self, whole: Tensor) -> None:
        load_interleaved(self.own, whole, self._communicator)

    def gram(self) -> Tensor:
        """Return the float64 sum over all ranks' rows of their outer products."""
        gram = self.own.new_zeros(2 * [self.own.shape[1]], dtype=torch.float64)
        for part in self.pieces():
            gram += (rows := self.own[part].float()).T @ rows
        return self._communicator.all_reduce(gram)

    def everywhere(self, own: Tensor) -> Tensor:
        """Return on every rank the whole of a small table that is dealt as this one is."""
        ranks = self._communicator.size
        if ranks == 1:
            return own
        counts, whole = even_counts(self.total, ranks), own.new_empty(self.total, own.shape[1])
        for rank, rows in enumerate(self._communicator.all_gather(own, counts).split(counts)):
            whole[rank::ranks] = rows
        return whole

    def fetch(self, rows: np.ndarray, *, own_too: bool) -> Fetched:
        """Get the distinct ones of these rows from their owners. If memory runs out, it does so on all ranks."""
        communicator = self._communicator
        with communicator.together():
            slots, wanted, counts = indexing.compact(rows, self.total, communicator.rank, communicator.size, own_too)
        given = communicator.counts_from(taken := counts.tolist())
        with communicator.together():
            lent, reply = torch.empty(sum(given), dtype=torch.int64), self.own.new_empty(sum(given), self.own.shape[1])
            fetched = None if communicator.size == 1 else self.own.new_empty(len(wanted), self.own.shape[1])
        lent = communicator.exchange(torch.from_numpy(wanted), taken, given, lent).to(self.own.device)
        torch.index_select(self.own, 0, lent, out=reply)
        return Fetched(slots, communicator.exchange(reply, given, taken, fetched), lent, taken, given)

    def hand_back(self, fetched: Fetched, values: Tensor) -> Tensor:
        """Send a row of values for each fetched row to its owner. Return those that came for `fetched.lent`."""
        with self._communicator.together():
            out = None if self._communicator.size == 1 else values.new_empty(len(fetched.lent), values.shape[1])
        return self._communicator.exchange(values, fetched.taken, fetched.given, out)
