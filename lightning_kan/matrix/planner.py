"""The memory planner: what a rank will hold, how large its blocks may be, and what to change if that does not fit."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_kan._core.sizes import parse_bytes, show_bytes
from lightning_kan.matrix import memory
from lightning_kan.matrix.communicator import Communicator

_MOST_RANKS = 4096


class MemoryPlanError(ValueError):
    """A fit cannot be made within the memory that there is."""


@dataclass(frozen=True)
class Needs:
    """The bytes that a solver needs on the rank with the largest share, from which its memory is planned.

    Attributes:
        held: What cannot be done in blocks, by name.
        row: The working memory for each row of a block.
        rows: The rows in a block beyond which it is no faster.
        cache_row: The size of a row that is worth caching if there is room.
        cache_rows: The number of such rows.

    Example:
        >>> Needs({"the rows": 8000, "the centres": 400}, row=100, rows=500).least
        8500
    """

    held: dict[str, int]
    row: int = 0
    rows: int = 1
    cache_row: int = 0
    cache_rows: int = 0

    @property
    def least(self) -> int:
        return sum(self.held.values()) + self.row


@dataclass(frozen=True)
class MemoryPlan:
    """How one rank spends its memory budget, as `Solver.plan` returns it. Printing it gives a table.

    Attributes:
        needs: What the solver asked for.
        budget: The bytes that the rank may use. `peak` is how many it will.
        block_rows: The rows that it works on at a time.
        cached_rows: The rows that it keeps in a cache.

    Example:
        >>> from lightning_kan.solvers import NMF
        >>> plan = NMF(rank=4, memory="1GB").plan((100_000, 500), devices=2)
        >>> plan.peak < plan.budget == 10**9
        True
    """

    needs: Needs
    budget: int
    block_rows: int
    cached_rows: int

    @property
    def spare(self) -> int:
        return self.budget - self.peak

    @property
    def peak(self) -> int:
        return sum(self._lines().values())

    def __str__(self) -> str:
        lines = {name: size for name, size in self._lines().items() if size}
        lines |= {"peak": self.peak, "budget": self.budget}
        width = max(map(len, lines))
        return "\n".join(f"{name:<{width}}  {show_bytes(size):>10}" for name, size in lines.items())

    def _lines(self) -> dict[str, int]:
        needs = self.needs
        return needs.held | {
            f"a block of {self.block_rows:,}": self.block_rows * needs.row,
            f"a cache of {self.cached_rows:,} of {needs.cache_rows:,} rows": self.cached_rows * needs.cache_row,
        }


@dataclass(frozen=True)
class Problem:
    """A solver's `needs(ranks, value)`, where `value` is that of the option `setting`, which can shrink them."""

    name: str
    needs: Callable[[int, int], Needs]
    setting: str | None = None
    value: int = 1


def find_budget(
    communicator: Communicator, device: torch.device, given: int | str | None, slack: float, held: int = 0
) -> int:
    """Return this rank's budget: the given one, or `slack` of its share of what can be allocated now. Collective."""
    if given is not None:
        return parse_bytes(given)
    found = communicator.gather_objects((memory.device_identity(device), memory.shared_bytes(device)))
    sharing = [free for identity, free in found if identity == found[communicator.rank][0]]
    return int(slack * (held + memory.own_share(device, min(sharing) / len(sharing))))


def make_plan(problem: Problem, ranks: int, budget: int) -> MemoryPlan:
    """Fit blocks and a cache into the budget. Raises `MemoryPlanError`, naming what would fit, if none does."""
    needs = problem.needs(ranks, problem.value)
    if needs.least > budget:
        raise MemoryPlanError(_refusal(problem, ranks, budget))
    room = budget - sum(needs.held.values())
    block_rows = max(1, min(needs.rows, room // max(needs.row, 1)))
    # A cache is only for speed, so it leaves a third for what no plan counts: libraries' buffers, a fragmented heap.
    cached_rows = min(needs.cache_rows, (room - block_rows * needs.row) * 2 // 3 // max(needs.cache_row, 1))
    return MemoryPlan(needs, budget, block_rows, cached_rows)


def plan_together(problem: Problem, communicator: Communicator, budget: int) -> MemoryPlan:
    """Plan for this rank's budget, but refuse on all ranks what the poorest cannot hold. Collective."""
    make_plan(problem, communicator.size, int(communicator.reduce_numbers([budget], "min")[0]))
    return make_plan(problem, communicator.size, budget)


def _refusal(problem: Problem, ranks: int, budget: int) -> str:
    needs = problem.needs(ranks, problem.value)
    largest = max(needs.held, key=needs.held.__getitem__)
    remedies = []
    # A little is kept in hand, since free memory will not be quite the same at the next try.
    values = range(1, problem.value)
    if fits := bisect.bisect(values, False, key=lambda value: problem.needs(ranks, value).least > 0.97 * budget):
        remedies.append(f"{problem.setting}={values[fits - 1]}")
    counts = range(ranks + 1, _MOST_RANKS)
    enough = bisect.bisect(counts, False, key=lambda count: problem.needs(count, problem.value).least <= budget)
    if enough < len(counts):
        remedies.append(f"{counts[enough]} devices with as much memory each")
    remedies.append(f"a budget of {show_bytes(1.05 * needs.least)}")
    return (
        f"{problem.name} needs {needs.least:,} bytes ({show_bytes(needs.least)}) on each rank, "
        f"{show_bytes(needs.held[largest])} of it for {largest}, but the budget is {show_bytes(budget)}; "
        f"it would fit with {', or with '.join(remedies)}"
    )
