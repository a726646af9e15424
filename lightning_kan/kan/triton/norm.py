"""LayerNorm for many rows. torch's own would be over a third of a step."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kan.kan.operators import is_transformed
from lightning_kan.kan.triton import ops

MANY_ROWS = 8192
_WIDEST = 4096


def suits(norm: nn.Module, x: Tensor) -> bool:
    """Whether :func:`layer_norm` would compute what ``norm(x)`` does, and sooner."""
    return (
        type(norm) is nn.LayerNorm
        and not torch.compiler.is_compiling()  # Inductor writes as good a one.
        and x.shape[-1] <= _WIDEST
        and x.numel() >= MANY_ROWS * x.shape[-1]
        and "weight" not in vars(norm)  # As pruning leaves it.
        and all(part is not None and part.shape == x.shape[-1:] for part in (norm.weight, norm.bias))
    )


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Normalise the last dimension. Under autocast the result is float32, as torch's is on a GPU."""
    dtype = torch.float32 if torch.is_autocast_enabled(x.device.type) else x.dtype
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    z: Tensor = _LayerNorm.apply(rows, weight.contiguous(), bias.contiguous(), epsilon, dtype)
    return z.view(x.shape) if x.dim() != 2 else z


def _plain(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return nn.functional.layer_norm(x.float(), x.shape[1:], weight.float(), bias.float(), epsilon)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.epsilon = epsilon
        z = ops.attempt(lambda launch: launch.layer_norm(torch.empty_like(x, dtype=dtype), x, weight, bias, epsilon), x)
        return _plain(x, weight, bias, epsilon).to(dtype) if z is None else z

    @staticmethod
    def backward(ctx: Any, *z_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        # Gradients are on within a backward pass only when it is to be differentiated in its turn.
        if not (torch.is_grad_enabled() or is_transformed(z_grad[0])):
            x_grad = torch.empty_like(x) if ctx.needs_input_grad[0] else None
            arguments = x_grad, z_grad[0].contiguous(), x, weight, ctx.epsilon
            if (sums := ops.attempt(lambda launch: launch.layer_norm_gradient(*arguments), x)) is not None:
                return x_grad, sums[0], sums[1], None, None
        pull_back = torch.func.vjp(functools.partial(_plain, epsilon=ctx.epsilon), x, weight, bias)[1]
        return *pull_back(z_grad[0].float()), None, None
