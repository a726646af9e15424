"""The history of a solver's steps, which its checkpoints hold."""

import math
from dataclasses import dataclass, field, fields
from itertools import filterfalse
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

PREFIX = "record."


@dataclass
class Record:
    """The objective, relative change and validation score of each step. NaN marks one that was not computed.

    Attributes:
        signature: The engine's, of the data.
        final: The objective of the result, once the fit has ended.
        ended_well: Whether it converged or stopped early, rather than ran out of steps.
        stops_early: Whether the result is that of the best score, and not of the last step.
    """

    objectives: list[float] = field(default_factory=list)
    changes: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    signature: list[float] = field(default_factory=list)
    final: float = math.nan
    ended_well: bool = False
    stops_early: bool = False

    def add(self, objective: float | None, change: float, score: float | None) -> None:
        self.objectives.append(math.nan if objective is None else objective)
        self.changes.append(change)
        self.scores.append(math.nan if score is None else score)
        self.final = math.nan

    @property
    def steps(self) -> int:
        return len(self.objectives)

    @property
    def objective(self) -> float:
        return next((value for value in (self.final, *reversed(self.objectives)) if not math.isnan(value)), math.nan)

    @property
    def best_step(self) -> int | None:
        """The first step, counted from 1, with the best validation score."""
        best = max(filterfalse(math.isnan, self.scores), default=None)
        return None if best is None else self.scores.index(best) + 1

    def is_calm(self, steps: int, tolerance: float) -> bool:
        changes = [change for change in self.changes[-20 * steps :] if not math.isnan(change)][-steps:]
        # A change of exactly 0 is a fixed point, after which more steps can do nothing.
        return bool(changes) and (changes[-1] == 0 or (len(changes) == steps and max(changes) <= tolerance))

    def stored(self) -> dict[str, Tensor]:
        return {PREFIX + name: torch.from_numpy(np.array(value)) for name, value in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        values: list[Any] = [state[PREFIX + each.name].tolist() for each in fields(cls)]
        return cls(*values)
