"""The solutions along a Cox model's path of penalties."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch

from lightning_kan.solvers.engine import State


@dataclass(frozen=True)
class Point:
    """One solution.

    Attributes:
        positions: Its features: first those of the matrix, in any order, then any covariates, numbered on from them.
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

    @classmethod
    def read_all(cls, state: State, prefix: str) -> list[Self]:
        columns = {each.name: state[f"{prefix}.{each.name}"].numpy() for each in fields(cls)}
        cuts = state[f"{prefix}.sizes"].cumsum(0).numpy()[:-1]
        lists = [np.split(column, cuts) if name in _LISTS else column.tolist() for name, column in columns.items()]
        return [cls(*values) for values in zip(*lists, strict=False)]


_LISTS = {"positions": np.int64, "values": np.float64}


def stored(points: list[Point], prefix: str) -> State:
    columns = {"sizes": np.array([len(point.positions) for point in points], np.int64)}
    for name in (each.name for each in fields(Point)):
        values = [getattr(point, name) for point in points]
        columns[name] = np.concatenate([np.empty(0, _LISTS[name]), *values]) if name in _LISTS else np.array(values)
    return {f"{prefix}.{name}": torch.from_numpy(column) for name, column in columns.items()}
