"""`torch.compile` of the plain layer, which `auto` takes on a GPU wherever it proves the fastest.

Compiling takes many seconds, so it is tried only for training a large layer, once the same batch has come twice.
"""

import types
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_kan.kan import operators
from lightning_kan.kan.triton import choice, tiles

Way = Callable[..., Tensor]
"""Takes the type of the products, and then the arguments of the plain layer."""

FEWEST_BASIS_VALUES = 1 << 20
_BYTES_FOR_A_BASIS_VALUE = 32  # Inductor keeps the basis and its gradient, and the rest of the model needs room too.
_MOST_COMPILED = 16

winners: dict[Hashable, Way | None] = {}
_last_met: dict[Hashable, Hashable] = {}


def fastest(incumbent: Way, dtype: torch.dtype, arguments: tuple[Any, ...]) -> Way:
    """Return `incumbent`, or the compiled plain layer if that agrees with it and is faster for these arguments."""
    z, _, grid, _, spline, *_ = arguments
    if z.numel() * len(grid) < FEWEST_BASIS_VALUES or torch.are_deterministic_algorithms_enabled():
        return incumbent
    kinds = tuple((x.shape, x.stride(), x.dtype, x.requires_grad) if torch.is_tensor(x) else x for x in arguments)
    key, layer = (z.device, dtype, tiles.products(dtype), kinds), (z.device, spline.shape)
    if key not in winners:
        is_repeated, _last_met[layer] = _last_met.get(layer) == key, key
        if not is_repeated or len(winners) >= _MOST_COMPILED or not _may_try(z, len(grid)):
            return incumbent
        copies = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments]
        if z.is_cuda:
            torch.cuda.current_stream(z.device).synchronize()
        trial = partial(_trial, incumbent, choice.plain_function(arguments), dtype, copies, choice.is_graphed())
        winners[key] = choice.apart(z.device, trial)
    return winners[key] or incumbent


def _may_try(z: Tensor, grids: int) -> bool:
    if not z.is_cuda:
        return True
    has_room = (
        z.numel() * grids * _BYTES_FOR_A_BASIS_VALUE <= torch.cuda.get_device_properties(z.device).total_memory / 2
    )
    return has_room and not torch.cuda.is_current_stream_capturing()


def _trial(
    incumbent: Way, function: Callable[..., Tensor], dtype: torch.dtype, arguments: list[Any], graphed: bool
) -> Way | None:
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]

    def both_passes(way: Way) -> list[Tensor]:
        y = way(dtype, *arguments)
        with torch.autograd.set_multithreading_enabled(False):
            return [y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y))]

    try:
        # Each shape gets code of its own, since torch compiles one function only a few times.
        own = types.FunctionType(function.__code__.replace(), function.__globals__)
        ours = partial(_Compiled.apply, torch.compile(own, fullgraph=True, dynamic=False), function)
        if not choice.distance(both_passes(ours), both_passes(incumbent)) <= 2 * choice.tolerance(dtype):
            return None
        times = [choice.seconds(partial(both_passes, way), graphed) for way in (ours, incumbent)]
    except Exception as error:  # Inductor raises many kinds, as for want of a C compiler.
        warnings.warn(f"torch.compile could not be tried for a FastKAN layer: {error!r}", RuntimeWarning, stacklevel=1)
        return None
    return ours if times[0] < times[1] else None


class _Compiled(torch.autograd.Function):
    """Compiled code has one backward pass, which cannot be differentiated. Any other is the plain function's."""

    @staticmethod
    def forward(ctx: Any, compiled: Way, function: Way, dtype: torch.dtype, *arguments: Any) -> Tensor:
        pairs = zip(arguments, ctx.needs_input_grad[3:], strict=True)
        leaves = [x.detach().requires_grad_(needed) if torch.is_tensor(x) else x for x, needed in pairs]
        with torch.enable_grad():
            y = choice.in_precision(compiled, dtype, *leaves)
        ctx.once, ctx.plain = (y, leaves), partial(choice.in_precision, function, dtype)
        operators.keep(ctx, arguments)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, *y_grads: Tensor) -> tuple[Tensor | None, ...]:
        once, ctx.once, needs = ctx.once, None, ctx.needs_input_grad[3:]
        if once is None or operators.is_to_be_differentiated(y_grads[0]):
            return None, None, None, *operators.gradients_of(ctx.plain, operators.kept(ctx), needs, y_grads[0])
        y, leaves = once
        found = iter(torch.autograd.grad(y, [x for x, needed in zip(leaves, needs, strict=True) if needed], y_grads))
        return None, None, None, *(next(found) if needed else None for needed in needs)
