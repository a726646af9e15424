"""Fixed transforms of single columns, which are the inputs of the first layer of the `tabular` recipe.

Each maps x (n, features) to (n, its columns).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightning_kan.data.encoding.outliers import moments
from lightning_kan.kan.backends import is_exporting
from lightning_kan.models.columns import knots
from lightning_kan.models.ordering import SortedColumn, quantiles

CLIP = 3.0
MOST_STEPS = 64.0
_REACH = 2.0


class Term(nn.Module, ABC):
    columns: Tensor

    def __init__(self, columns: list[int], features: int) -> None:
        super().__init__()
        self.width = len(columns)
        self._takes_all = columns == list(range(features))
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.int64), persistent=False)

    @abstractmethod
    def fit(self, columns: Sequence[SortedColumn], inliers: Sequence[np.ndarray]) -> None:
        """Set the buffers from all columns of some training rows. `inliers` has each without outliers, in order."""

    def _chosen(self, x: Tensor) -> Tensor:
        return x if self._takes_all else x.gather(1, self.columns.expand(x.shape[0], -1))


class ScaledTerm(Term):
    """A term that is a function of `(x - shift) * scale`."""

    shift: Tensor
    scale: Tensor

    def __init__(self, columns: list[int], features: int) -> None:
        super().__init__(columns, features)
        self.register_buffer("shift", torch.zeros(self.width))
        self.register_buffer("scale", torch.ones(self.width))


class Standardised(ScaledTerm):
    """The z-score, clipped smoothly at 3, as in RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024).

    A `robust` one measures from the median in interquartile ranges, so that it resolves the bulk of a skewed column.
    """

    def __init__(self, columns: list[int], features: int, *, robust: bool = False) -> None:
        super().__init__(columns, features)
        self._robust = robust

    def fit(self, columns: Sequence[SortedColumn], inliers: Sequence[np.ndarray]) -> None:
        measure = _quartiles if self._robust else moments
        centre, spread = torch.tensor([measure(inliers[i]) for i in self.columns.tolist()], dtype=torch.float64).T
        self.shift.copy_(centre)
        self.scale.copy_((1 / (CLIP * spread)).clamp(max=torch.finfo(self.scale.dtype).max))

    def forward(self, x: Tensor) -> Tensor:
        return (self._chosen(x) - self.shift).mul_(self.scale).tanh() * CLIP


class Counted(ScaledTerm):
    """Log counts: `log(1 + steps)`, where a step is from the lowest value to the next. A flag is 0 or log 2."""

    def fit(self, columns: Sequence[SortedColumn], inliers: Sequence[np.ndarray]) -> None:
        found = []
        for i in self.columns.tolist():
            low, distinct = inliers[i][0], columns[i].distinct
            above = distinct[distinct.searchsorted(low, "right") :]
            found.append((low, inliers[i][-1] - low, above[0] - low if len(above) else np.inf))
        lowest, span, step = torch.from_numpy(np.array(found)).T
        self.shift.copy_(lowest)
        # A column that is constant in these rows may be a rare flag.
        self.scale.copy_(torch.where(span > 0, 1 / step.maximum(span / 64), 1.0))

    def forward(self, x: Tensor) -> Tensor:
        steps = (self._chosen(x) - self.shift).mul_(self.scale)
        return (steps.abs().clamp(max=MOST_STEPS) + 1).log() * steps.sign()


class Ranked(Term):
    """A quantile transform to [-2, 2], linear between `count` knots. See `columns.knots` for `by_rows`."""

    knots: Tensor
    ranks: Tensor

    def __init__(self, columns: list[int], features: int, count: int, by_rows: float) -> None:
        super().__init__(columns, features)
        self._by_rows = by_rows
        self.register_buffer("knots", torch.zeros(self.width, count))
        self.register_buffer("ranks", torch.zeros(self.width, count))

    def fit(self, columns: Sequence[SortedColumn], inliers: Sequence[np.ndarray]) -> None:
        found = np.stack([knots(columns[i], self.knots.shape[1], self._by_rows) for i in self.columns.tolist()])
        self.knots.copy_(torch.from_numpy(found[:, 0]))
        self.ranks.copy_(torch.from_numpy(found[:, 1]) * 2 * _REACH - _REACH)

    def forward(self, x: Tensor) -> Tensor:
        values, inner = self._chosen(x).T.contiguous(), self.knots[:, 1:-1].contiguous()
        if is_exporting():  # ONNX has no search.
            below = (values[:, :, None] >= inner[:, None, :]).sum(2)
        else:
            below = torch.searchsorted(inner, values, right=True)
        start, length = self.knots.gather(1, below), (self.knots[:, 1:] - self.knots[:, :-1]).gather(1, below)
        along = ((values - start) / torch.where(length > 0, length, 1.0)).clamp(0, 1)
        return (self.ranks.gather(1, below) + along * (self.ranks[:, 1:] - self.ranks[:, :-1]).gather(1, below)).T


def _quartiles(ordered: np.ndarray) -> tuple[float, float]:
    low, middle, high = quantiles(ordered, [0.25, 0.5, 0.75])
    return middle, high - low if high > low else (ordered[-1] - ordered[0]) / 2
