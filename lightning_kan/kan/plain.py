"""The FastKAN layer in stock PyTorch operations: the specification of every other backend."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def gaussian_basis(z: Tensor, grid: Tensor, spacing: float) -> Tensor:
    """Return ``exp(-((z - grid[k]) / spacing) ** 2)``, shaped (*z.shape, grids)."""
    return torch.exp(-(((z.unsqueeze(-1) - grid) / spacing) ** 2))


def layer(
    z: Tensor,
    x: Tensor,
    grid: Tensor,
    spacing: float,
    spline_weight: Tensor,
    base_weight: Tensor | None,
    base_bias: Tensor | None,
    activation: Callable[[Tensor], Tensor] = F.silu,
) -> Tensor:
    """Return ``spline_weight . basis(z) + base_weight . activation(x) + base_bias``, shaped (..., outputs).

    ``z`` and ``x`` are (..., inputs), ``grid`` is (grids), ``spline_weight`` is (outputs, inputs * grids) with the grid
    index fastest, and ``base_weight`` is (outputs, inputs), or None for no base branch.
    """
    y = F.linear(gaussian_basis(z, grid, spacing).flatten(-2), spline_weight)
    if base_weight is None:
        return y
    return y + F.linear(activation(x), base_weight, base_bias)
