"""The weighted matrix that NMF fits, and the normal equations of either factor."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.data import DataError
from lightning_kan.data.matrices import MatrixSource
from lightning_kan.matrix import elementwise, sparse
from lightning_kan.solvers import checks

_VALUES_IN_CACHE = 1 << 18


class Entries(NamedTuple):
    """A run of rows of X. `weighted` is the weights times the values, and `weights` is None where all are 1."""

    weighted: Tensor
    weights: Tensor | None

    def take(self, part: slice) -> "Entries":
        weights = None if self.weights is None else sparse.take_rows(self.weights, part)
        return Entries(sparse.take_rows(self.weighted, part), weights)

    def with_weights(self) -> "Entries":
        """Return the same dense rows with weights, if only ones that take no memory."""
        if self.weights is not None:
            return self
        one = torch.ones(1, 1, dtype=torch.bool, device=self.weighted.device)
        return Entries(self.weighted, one.expand(self.weighted.shape))

    def in_float64(self) -> Iterator[tuple[slice, "Entries"]]:
        """Yield the rows in float64, in pieces that stay in cache."""
        rows, stored = self.weighted.shape[0], sparse.stored(self.weighted)
        is_whole = stored.dtype == torch.float64 or not stored.is_cpu or sparse.is_sparse(self.weighted)
        for part in steps(rows, rows if is_whole else max(64, _VALUES_IN_CACHE // self.weighted.shape[1])):
            weighted, weights = self.take(part)
            yield part, Entries(weighted.double(), None if weights is None else weights.double())

    def precise_equations_of_columns(self, left: Tensor) -> tuple[Tensor, Tensor]:
        terms = (piece.equations_of_columns(left[:, part].double()) for part, piece in self.in_float64())
        return functools.reduce(lambda sums, more: (sums[0].add_(more[0]), sums[1].add_(more[1])), terms)

    def squared_norm(self) -> float:
        """Return the weighted sum of squares of the values."""
        return sum(_squared_norm(*piece) for _, piece in self.in_float64())

    def equations_of_rows(self, right: Tensor) -> tuple[Tensor, Tensor]:
        """Given H (rank, columns), return the Gram matrices and the cross products (rank, rows) of W's rows."""
        cross = sparse.times(self.weighted, right.T).T
        if self.weights is None:
            return right @ right.T, cross
        return sparse.times(self.weights.to(right.dtype), _pairs(right)).unflatten(1, (len(right), -1)), cross

    def equations_of_columns(self, left: Tensor) -> tuple[Tensor, Tensor]:
        """Given W's transpose (rank, rows), return these rows' terms of the same for H's columns."""
        cross = sparse.transposed_times(self.weighted, left.T).T
        if self.weights is None:
            return (precise := left.double()) @ precise.T, cross
        return sparse.transposed_times(self.weights.to(left.dtype), _pairs(left)).unflatten(1, (len(left), -1)), cross


def read(
    source: MatrixSource, weighing: MatrixSource | None, part: slice, dtype: torch.dtype, device: torch.device
) -> Entries:
    """Read a run of rows of a matrix and of its weights, and check them."""
    values = sparse.as_matrix(source.read(part, 0, dtype)).to(device)
    weights = None if weighing is None else sparse.as_matrix(weighing.read(part, 0, dtype)).to(device)
    return checked(values, weights, part.start, source, weighing)


def checked(
    values: Tensor, weights: Tensor | None, first: int, source: MatrixSource, weighing: MatrixSource | None
) -> Entries:
    """Weight rows of `source`, from row `first` on. NaN gets weight 0. Raises DataError for a bad value or weight."""
    if weights is not None and weighing is not None:
        checks.refuse_weights(weights, first, weighing)
        values = elementwise.combine(lambda value, weight: torch.where(weight > 0, value, 0), values, weights)
    advice = "NMF needs finite values of 0 or more, so correct it, or leave it empty to count it as missing"
    if checks.refuse_entries(values, first, source, advice, gaps=True):
        if sparse.is_sparse(values):
            raise DataError(f"{source.origin} is sparse and holds NaN; give weights that are 0 for the missing entries")
        present = ~values.isnan()
        values, weights = values.nan_to_num(0), present if weights is None else sparse.dense(weights) * present
    if weights is None or weights.dtype == torch.bool:
        return Entries(values, weights)
    return Entries(elementwise.combine(torch.mul, values, weights), weights)


def _pairs(factor: Tensor) -> Tensor:
    """Return the products of each pair of components, (n, rank * rank)."""
    return (factor.T[:, :, None] * factor.T[:, None, :]).flatten(1)


def _squared_norm(weighted: Tensor, weights: Tensor | None) -> float:
    if weights is None:
        return float(torch.dot(flat := sparse.stored(weighted).flatten(), flat))
    return float(sparse.stored(elementwise.combine(lambda a, w: (a * a / w).nan_to_num(0), weighted, weights)).sum())
