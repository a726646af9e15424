"""The interface of a solver's arithmetic: an `Engine` is given a `Job`, and reports `Progress`. No Trainer is used."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_kan._core.protocols import internal
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.blocks import Blocks
from lightning_kan.matrix.parts import Part
from lightning_kan.matrix.planner import MemoryPlan, Needs, Problem, find_budget, plan_together

State = dict[str, Tensor]
Options = Mapping[str, Any]


@dataclass(frozen=True)
class Size:
    """The size of a problem, as far as memory depends on it.

    Attributes:
        rows: The rows of the data, on all ranks together.
        columns: Its columns.
        entries: The stored entries, if the matrix is sparse.
        itemsize: The bytes in one value.
        targets: The outputs of a supervised solver.
        weighted: Whether a matrix of weights is held beside the data.
        on_host: Whether the device is a CPU, whose kernels need less working memory than batched torch.

    Example:
        >>> Size(rows=1000, columns=10).share(ranks=4)
        10000
    """

    rows: int
    columns: int
    entries: int | None = None
    itemsize: int = 4
    targets: int = 1
    weighted: bool = False
    on_host: bool = True

    def share(self, ranks: int) -> int:
        """Return the bytes of one rank's rows."""
        if self.entries is None:
            return -(-self.rows // ranks) * self.columns * self.itemsize
        index = 4 if self.entries < ranks * 2**31 else 8
        return (self.entries * (self.itemsize + index) + self.rows * index) // ranks


@dataclass
class Job:
    """What an `Engine` is given on one rank, beside the data: its communicator, options and memory plan.

    Attributes:
        communicator: The ranks of the fit, and this one's device.
        options: The arguments of the solver's constructor.
        problem: Maps a `Size` to the memory needs that the planner weighs.
        seed: The same on every rank.
        double: Whether the Trainer asks for float64, whatever the data's type.
        kernels: Whether to use the compiled CPU kernels. Otherwise their plain torch twins run, as on a GPU.
        plans_on_host: Whether the solver's memory is the host's on any device.
        plan: The memory plan, once `make_plan` has made it.
        blocks: Runs work on blocks of rows, of the size that the plan allows.

    Example:
        >>> problem = Problem("Toy", lambda ranks, _: Needs({"the rows": 8000}, row=100, rows=500))
        >>> job = Job(Communicator(), {"memory": "10kB", "memory_slack": 0.9}, lambda size: problem)
        >>> job.make_plan(Size(1000, 2)).block_rows
        20
    """

    communicator: Communicator
    options: Options
    problem: Callable[[Size], Problem]
    seed: int = 0
    double: bool = False
    kernels: bool = True
    plans_on_host: bool = False
    plan: MemoryPlan | None = None
    blocks: Blocks = field(default_factory=lambda: Blocks(1))

    def make_plan(self, size: Size, *, held: int = 0) -> MemoryPlan:
        """Plan this rank's memory, and size `blocks`. Raises `MemoryPlanError` on all ranks. Collective.

        Call it before any large allocation, or else give as `held` the bytes of the plan that are allocated already.
        """
        device = torch.device("cpu") if self.plans_on_host else self.communicator.device
        budget = find_budget(self.communicator, device, self.options["memory"], self.options["memory_slack"], held)
        self.plan = plan_together(self.problem(size), self.communicator, budget)
        self.blocks.rows = self.plan.block_rows
        return self.plan

    def float_type(self, asked: str | None, natural: torch.dtype) -> torch.dtype:
        return torch.float64 if self.double else getattr(torch, asked) if asked else natural


@dataclass(frozen=True)
class Progress:
    """The result of one `Engine.step`. It must be the same on every rank.

    Attributes:
        objective: The value being minimised, or None on a step that did not compute it.
        change: How far from converged it is, free of scale: usually the objective's relative fall.
        metrics: Other figures to log.
        score: A validation figure, for early stopping. Higher is better.

    Example:
        >>> Progress(objective=8.0, change=relative_fall(10.0, 8.0))
        Progress(objective=8.0, change=0.25, metrics={}, score=None)
    """

    objective: float | None
    change: float
    metrics: dict[str, float] = field(default_factory=dict)
    score: float | None = None


class Engine(ABC):
    """A solver's arithmetic on one rank: the base class to subclass for a new solver.

    The constructor plans the memory and loads this rank's data. Then come `start`, and `step` until it has converged.
    All are collective: every rank must call them, in the same order.

    Args:
        data: The solver's data module, or what the solver has made of it.
        job: This rank's communicator, options and memory plan.

    Attributes:
        rows: The rows of the data on all ranks.
        signature: A few numbers that tell this data from other data, whatever the rank count.

    Example:
        >>> from lightning_kan.solvers import NMF
        >>> needs = NMF.engine_class().needs(Size(1000, 50), 2, {"rank": 4})
        >>> needs.held["the matrix"]
        100000
    """

    calm_steps: ClassVar[int] = 3
    """The number of steps in a row for which `change` must be within the tolerance."""

    rows: int
    signature: list[float]

    @abstractmethod
    def __init__(self, data: Any, job: Job) -> None: ...

    @staticmethod
    @abstractmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        """Return the memory that the rank with the largest share needs."""

    @abstractmethod
    def start(self, state: State | None) -> None:
        """Start afresh, or take this rank's share of a whole state."""

    @abstractmethod
    def step(self) -> Progress:
        """Take one iteration."""

    @abstractmethod
    def state(self) -> State:
        """Return the state on the host, which is whole on rank 0. It may share memory with the live one."""

    @internal
    def state_in_parts(self) -> dict[str, Tensor | Part] | None:
        """Return the state with this rank's `Part` in place of each tensor that may be too large to gather."""
        return None

    def final_objective(self) -> float | None:
        """Return the objective of the result, where the last step's is not quite that."""
        return None

    def validate(self) -> dict[str, float]:
        """Return the validation figures, where `step` leaves them out because they are costly."""
        return {}


def relative_fall(before: float, after: float, floor: float = 0.0) -> float:
    """Return an objective's fall as a share of what is left. At or below `floor` it is only rounding."""
    return 0.0 if after <= floor else math.inf if math.isinf(before) else abs(before - after) / after


def number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def pack_json(value: Any) -> Tensor:
    """Encode names or other text as bytes, so that a solver's whole state is one dict of tensors."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpack_json(stored: Tensor) -> Any:
    return json.loads(stored.cpu().numpy().tobytes())
