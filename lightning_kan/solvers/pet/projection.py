"""The E step, in plain torch."""

import torch
from torch import Tensor

from lightning_kan.matrix import sparse


def project(system: Tensor, counts: Tensor, background: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
    """For some bins, return the sum of `count * log(count / mean)`, and `count / mean` projected back (pixels)."""
    system = system.double()
    ratios = torch.where(counts > 0, counts / (sparse.times(system, image[:, None])[:, 0] + background), 0)
    return torch.xlogy(counts, ratios).sum(), sparse.transposed_times(system, ratios[:, None])[:, 0]


def sums(system: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float64 sums of the rows and of the columns."""
    system = system.double()
    down, across = (sparse.stored(system).new_ones(count, 1) for count in system.shape)
    return sparse.times(system, across)[:, 0], sparse.transposed_times(system, down)[:, 0]
