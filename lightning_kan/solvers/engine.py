"""What a solver's arithmetic is given, and what it gives back. An engine knows nothing of Lightning."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_kan.matrix import Communicator
from lightning_kan.matrix.blocks import Blocks
from lightning_kan.matrix.planner import MemoryPlan, Needs, Problem, find_budget, plan_together

State = dict[str, Tensor]
Options = Mapping[str, Any]


@dataclass(frozen=True)
class Size:
    """The size of a problem, as far as memory depends on it.

    Attributes:
        entries: The stored entries, if the matrix is sparse.
        itemsize: The bytes in one value.
        targets: The outputs of a supervised solver.
        weighted: Whether a matrix of weights is held beside the data.
        on_host: Whether the device is a CPU, whose kernels need less working memory than batched torch.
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
    """One rank's surroundings in a fit.

    Attributes:
        options: The solver's own.
        problem: Gives the planner's view of a size.
        double: Whether the Trainer asks for float64, whatever the data's type.
        kernels: Whether to use the compiled CPU kernels. Otherwise their plain torch twins run, as on a GPU.
        plans_on_host: Whether the solver's memory is the host's on any device.
        plan: Set by `make_plan`.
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
        """Size `blocks`. Call it before any large allocation. Raises `MemoryPlanError` on all ranks. Collective.

        `held` is the bytes of the plan that are allocated already.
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
    """What a step has done. It is the same on every rank.

    Attributes:
        objective: None on a step that did not work it out.
        change: How far from converged it is, free of scale: usually the objective's relative fall.
        metrics: Other figures to log.
        score: A validation figure, for early stopping. Higher is better.
    """

    objective: float | None
    change: float
    metrics: dict[str, float] = field(default_factory=dict)
    score: float | None = None


class Engine(ABC):
    """One rank's share of a fit. The constructor plans and loads the data. It and every method are collective.

    Attributes:
        rows: The rows of the data on all ranks.
        signature: A few numbers that tell this data from other data, whatever the rank count.
    """

    calm_steps: ClassVar[int] = 3
    """For how many steps in a row `change` must be within the tolerance."""

    rows: int
    signature: list[float]

    @abstractmethod
    def __init__(self, data: Any, job: Job) -> None: ...

    @staticmethod
    @abstractmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs: ...

    @abstractmethod
    def start(self, state: State | None) -> None:
        """Start afresh, or take this rank's share of a whole state."""

    @abstractmethod
    def step(self) -> Progress: ...

    @abstractmethod
    def state(self) -> State:
        """Return the state on the host, which is whole on rank 0. It may share memory with the live one."""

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
