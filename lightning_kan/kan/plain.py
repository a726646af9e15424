"""The FastKAN layer in stock PyTorch operations: the specification of every other backend."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def gaussian_basis(z: Tensor, grid: Tensor, spacing: float) -> Tensor:
    """Return ``exp(-((z - grid[k]) / spacing) ** 2)``, shaped (*z.shape, grids)."""
    return torch.exp(-(((z.unsqueeze(-1) - grid) / spacing) ** 2))


def layer(
    z: Tensor,
    x: Tensor | None,
    grid: Tensor,
    spacing: float,
    spline_weight: Tensor,
    base_weight: Tensor | None,
    base_bias: Tensor | None,
) -> Tensor:
    """Return ``spline_weight . basis(z) + base_weight . silu(x) + base_bias``, shaped (..., outputs).

    ``z`` is (..., inputs), and so is ``x``, or None where it is ``z`` too. ``grid`` is (grids). ``spline_weight`` is
    (outputs, inputs * grids), with the grid index fastest. ``base_weight`` is (outputs, inputs), or None for no base
    branch.
    """
    y = F.linear(gaussian_basis(z, grid, spacing).flatten(-2), spline_weight)
    if base_weight is None:
        return y
    return y + F.linear(F.silu(z if x is None else x), base_weight, base_bias)


def normed_layer(z: Tensor, x: None, *rest: Any) -> Tensor:
    """Return :func:`layer` with a LayerNorm of ``z`` for the Gaussians. Its weight, bias and epsilon come last."""
    return layer(F.layer_norm(z, z.shape[-1:], *rest[-3:]), z, *rest[:-3])


def layer_backward(
    y_grad: Tensor,
    z: Tensor,
    x: Tensor | None,
    grid: Tensor,
    spacing: float,
    spline_weight: Tensor,
    base_weight: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """Return the gradients of :func:`layer` for ``z`` (samples, inputs), ``x`` and the two weights, differentiably."""
    basis = gaussian_basis(z, grid, spacing)
    slopes = basis * (grid - z.unsqueeze(-1)) * (2 / spacing**2)
    z_grad = ((y_grad @ spline_weight).reshape(basis.shape) * slopes).sum(-1)
    spline_grad = y_grad.T @ basis.flatten(-2)
    if base_weight is None:
        return z_grad, None, spline_grad, None
    base_input = z if x is None else x
    gate = torch.sigmoid(base_input)
    x_grad = (y_grad @ base_weight) * gate * (1 + base_input * (1 - gate))
    base_grad = y_grad.T @ F.silu(base_input)
    return (z_grad + x_grad, None, spline_grad, base_grad) if x is None else (z_grad, x_grad, spline_grad, base_grad)
