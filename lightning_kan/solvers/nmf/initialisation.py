"""NNDSVD initialisation (Boutsidis and Gallopoulos, 2008): the non-negative parts of the leading singular vectors.

The vectors come from a randomised range finder (Halko, Martinsson and Tropp, 2011).
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan.matrix import DistMatrix, sparse
from lightning_kan.matrix.blocks import Blocks
from lightning_kan.solvers import checks

_SPARE_VECTORS, _POWERS = 4, 2
_FLOOR = 0.01


class MeanImputed:
    """The matrix with its mean wherever a weight falls short of the greatest, for products only.

    Were the gaps left at 0, the start would fit their pattern, and with many of them end far from the truth.
    """

    def __init__(self, weighted: DistMatrix, weights: Tensor | None, blocks: Blocks) -> None:
        self.weighted, self._weights, self._blocks = weighted, weights, blocks
        if weights is not None:
            communicator = weighted.communicator
            ones = sparse.stored(weighted.local).new_ones(weighted.shape[1], 1)
            total = communicator.reduce_numbers([float(self._weights_times(ones).sum())])[0]
            self._mean = float(weighted.sum()) / (total or 1)
            self._greatest = communicator.reduce_numbers([checks.extremes(weights)[1]], "max")[0] or 1

    def times(self, basis: Tensor) -> DistMatrix:
        product = self.weighted @ basis
        if self._weights is not None:
            product.local.sub_(self._weights_times(basis), alpha=self._mean).div_(self._greatest)
            product.local.add_(basis.sum(0), alpha=self._mean)
        return product

    def transposed_times(self, images: DistMatrix) -> Tensor:
        product = self.weighted.T @ images
        if self._weights is None:
            return product
        terms = self._map_weights(lambda part, rows: sparse.transposed_times(rows.to(images.dtype), images.local[part]))
        covered = self.weighted.communicator.all_reduce(sum(terms, torch.zeros_like(product)))
        return (product - self._mean * covered) / self._greatest + self._mean * images.sum(0)

    def _weights_times(self, basis: Tensor) -> Tensor:
        return torch.cat([basis[:0], *self._map_weights(lambda _, rows: sparse.times(rows.to(basis.dtype), basis))])

    def _map_weights(self, work: Callable[[slice, Tensor], Tensor]) -> Iterator[Tensor]:
        weights = self._weights
        assert weights is not None
        return self._blocks.map(weights.shape[0], lambda part: work(part, sparse.take_rows(weights, part)))


def first_factors(filled: MeanImputed, rank: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return this rank's part of W's transpose (rank, rows), and H (rank, columns). Both grow as the root of X."""
    x = filled.weighted
    communicator, (_, columns) = x.communicator, x.shape
    basis = rng.draw(seed, range(columns), range(min(rank + _SPARE_VECTORS, columns)), normal=True).to(x.device)
    for _ in range(_POWERS):
        basis = torch.linalg.qr(filled.transposed_times(filled.times(basis.to(x.dtype))).double()).Q
    images = filled.times(basis.to(x.dtype)).to(torch.float64)
    turn = communicator.broadcast(torch.linalg.eigh(images.T @ images).eigenvectors.flip(1)[:, :rank].contiguous())
    left, right = (images @ turn).local.T, (basis @ turn).T
    lefts, rights = (torch.stack([factor, -factor]).clamp(min=0) for factor in (left, right))
    left_norms, right_norms = communicator.all_reduce(lefts.square().sum(2)).sqrt(), rights.norm(dim=2)
    chosen = (left_norms * right_norms).argmax(0), torch.arange(len(left), device=x.device)
    balance = (right_norms[chosen] / left_norms[chosen]).sqrt().nan_to_num(1, 1).clamp(min=1e-150)[:, None]
    norms = left_norms[chosen][0] * right_norms[chosen][0]

    def floored(factor: Tensor, own: slice, axis: int) -> Tensor:
        """Raise the factor to small random values, so that none starts at 0 and surplus components start apart."""
        draws = rng.draw(seed + 1 + axis, range(own.start, own.stop), range(rank)).T.to(x.device)
        padded = torch.nn.functional.pad(factor, (0, 0, 0, rank - len(factor)))
        return padded.maximum(_FLOOR * (norms / x.shape[axis]).sqrt() * draws).to(x.dtype).contiguous()

    left, right = floored(lefts[chosen] * balance, x.part, 0), floored(rights[chosen] / balance, slice(0, columns), 1)
    return left, communicator.broadcast(right)
