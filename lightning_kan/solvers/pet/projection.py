"""The E step, in plain torch."""

import torch
from torch import Tensor

from lightning_kan.matrix import sparse


def project(system: Tensor, counts: Tensor, background: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
    """For some bins, return the sum of `count * log(count / mean)`, and `count / mean` projected back (pixels)."""
    system = system.double()
    ratios = torch.where(counts > 0, counts / (sparse.times(system, image[:, None])[:, 0] + background), 0)
    return torch.xlogy(counts, ratios).sum(), sparse.transposed_times(system, ratios[:, None])[:, 0]
