"""The solutions along a Cox model's path of penalties."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from lightning_kan.solvers.engine import State

# A checkpoint has a column for each: one number for each point, or the points' arrays end to end, cut by "sizes".
_NUMBERS = ("regularization", "loss", "norm", "concordance")
_ARRAYS = {"positions": np.int64, "values": np.float64}


@dataclass(frozen=True)
class Point:
    """The solution at one penalty.

    Attributes:
        positions: Its features, in any order. The covariates are numbered on from the matrix's columns.
        values: Their coefficients, in the input's units.
        loss: Minus the log partial likelihood over n.
        norm: The L1 norm of the penalised coefficients.
        concordance: On the held-out rows, or NaN.
    """

    regularization: float
    positions: np.ndarray
    values: np.ndarray
    loss: float
    norm: float
    concordance: float

    @property
    def objective(self) -> float:
        return self.loss + self.regularization * self.norm

    def values_at(self, positions: np.ndarray) -> np.ndarray:
        known = dict(zip(self.positions.tolist(), self.values.tolist(), strict=True))
        return np.array([known.get(position, 0.0) for position in positions.tolist()])

    def without_zeros(self) -> Self:
        used = self.values != 0
        return replace(self, positions=self.positions[used], values=self.values[used])

    @classmethod
    def read_all(cls, state: State, prefix: str) -> list[Self]:
        sizes = state[f"{prefix}.sizes"].numpy()
        columns: dict[str, list[Any]] = {name: state[f"{prefix}.{name}"].tolist() for name in _NUMBERS}
        columns |= {name: np.split(state[f"{prefix}.{name}"].numpy(), sizes.cumsum()[:-1]) for name in _ARRAYS}
        return [cls(**{name: column[k] for name, column in columns.items()}) for k in range(len(sizes))]


def stored(points: list[Point], prefix: str) -> State:
    columns = {"sizes": np.array([len(point.positions) for point in points], np.int64)}
    for name in _NUMBERS:
        columns[name] = np.array([getattr(point, name) for point in points], np.float64)
    for name, dtype in _ARRAYS.items():
        columns[name] = np.concatenate([np.empty(0, dtype), *(getattr(point, name) for point in points)])
    return {f"{prefix}.{name}": torch.from_numpy(column) for name, column in columns.items()}
