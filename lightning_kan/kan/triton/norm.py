"""A layer with its LayerNorm inside the kernels, so that the normalised rows never reach memory."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_kan.kan import operators, plain
from lightning_kan.kan.triton import ops

MANY_ROWS = 8192
_WIDEST = 4096


def suits(norm: nn.Module, x: Tensor) -> bool:
    """Whether :func:`layer` would compute what ``norm(x)`` does. For few rows the module is called, with its hooks."""
    return (
        type(norm) is nn.LayerNorm
        and not torch.compiler.is_compiling()  # Inductor writes as good a one.
        and x.shape[-1] <= _WIDEST
        and x.numel() >= MANY_ROWS * x.shape[-1]
        and "weight" not in vars(norm)  # As pruning leaves it.
        and all(part is not None and part.shape == x.shape[-1:] for part in (norm.weight, norm.bias))
    )


def layer(dtype: torch.dtype, *arguments: Any) -> Tensor:
    """Return :func:`lightning_kan.kan.plain.normed_layer` of a matrix, with products of type ``dtype``."""
    y: Tensor = _NormedLayer.apply(dtype, *(each.contiguous() if torch.is_tensor(each) else each for each in arguments))
    return y


def _plain(*arguments: Any) -> Tensor:
    with torch.autocast(arguments[0].device.type, enabled=False):
        return plain.normed_layer(*operators.cast(arguments, torch.float32))


class _NormedLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *arguments: Any) -> Tensor:
        x, _, grid, spacing, spline, base, bias, gain, shift, epsilon = arguments

        def run(launch: Any) -> tuple[Tensor, Tensor]:
            norm = launch.Norm(moments := launch.moments(x, epsilon), gain, shift)
            return launch.forward(launch.Layer(x, x, grid, spacing, spline, base, dtype, norm), bias), moments

        y, ctx.moments = ops.attempt(run, x) or (_plain(*arguments).to(dtype), None)
        operators.keep(ctx, arguments)
        return y

    @staticmethod
    def backward(ctx: Any, *y_grads: Tensor) -> tuple[Tensor | None, ...]:
        arguments, needs, y_grad = operators.kept(ctx), ctx.needs_input_grad[1:], y_grads[0].contiguous()
        x, _, grid, spacing, spline, base, _, gain, shift, _ = arguments

        def run(launch: Any) -> list[Tensor | None]:
            layer = launch.Layer(x, x, grid, spacing, spline, base, y_grad.dtype, launch.Norm(ctx.moments, gain, shift))
            found: list[Tensor | None] = [None] * len(arguments)
            if needs[0] or needs[7] or needs[8]:
                found[0], (found[7], found[8]) = launch.normed_input_gradient(layer, y_grad, needs[0])
            if needs[4] or needs[5]:
                found[4:6] = torch.empty_like(spline), None if base is None else torch.empty_like(base)
                launch.weight_gradient(layer, y_grad, *found[4:6])
            found[6] = y_grad.sum(0, dtype=spline.dtype) if needs[6] else None
            return found

        is_ordinary = ctx.moments is not None and not operators.is_to_be_differentiated(y_grad)
        found = ops.attempt(run, x) if is_ordinary else None
        return None, *(found or operators.gradients_of(_plain, arguments, needs, y_grad))
