"""Registers a backend's two passes as torch operators, with their shapes and their derivative.

Both take ``z`` (samples, inputs) for the Gaussians, and ``x`` of the same shape for the SiLU, or None where that is
``z`` too. The other arguments are those of :func:`lightning_kan.kan.plain.layer`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lightning_kan.kan import plain

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]
Tensors = dict[str, Any]  # By name, with None for one that is absent.

_GRADIENTS = ("z_grad", "x_grad", "spline_grad", "base_grad")
_LAYER = "Tensor z, Tensor? x, Tensor grid, float spacing, Tensor spline_weight, Tensor? base_weight"

# Not torch.library.custom_op: its checks and wrappers add to the cost of every call.
library = torch.library.Library("lightning_kan", "FRAGMENT")


def register(
    name: str,
    forward: Callable[[Tensors, float, torch.dtype], Tensor | None],
    backward: Callable[[Tensors, float, Tensors], bool],
    types: Sequence[torch.dtype],
    devices: Sequence[str],
    *,
    takes_dtype: bool = False,
) -> tuple[Any, Any]:
    """Define and return the operators ``name`` and ``name_backward``, for tensors of ``types`` on ``devices``.

    ``forward(tensors, spacing, dtype)`` returns the output, and ``backward(tensors, spacing, gradients)`` fills the
    gradients that are not None and returns True. Both get checked, contiguous tensors with at least one row. If they
    return None or False, plain PyTorch does their work. With ``takes_dtype``, the output's type is a last argument.
    """
    more = ", ScalarType dtype" if takes_dtype else ""
    tags = [torch.Tag.pt2_compliant_tag]
    library.define(f"{name}({_LAYER}, Tensor? base_bias{more}) -> Tensor", tags=tags)
    library.define(
        f"{name}_backward(Tensor y_grad, {_LAYER}, bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor)", tags=tags
    )
    layer, layer_backward = (getattr(torch.ops.lightning_kan, each).default for each in (name, f"{name}_backward"))

    def run_forward(*arguments: Any) -> Tensor:
        z, x, grid, spacing, spline_weight, base_weight, bias = arguments[:7]
        dtype = arguments[7] if takes_dtype else torch.float32
        tensors = _checked(types, z=z, x=x, grid=grid, spline_weight=spline_weight, base_weight=base_weight, bias=bias)
        if len(z) and (y := forward(tensors, spacing, dtype)) is not None:
            return y
        with torch.autocast(z.device.type, enabled=False):
            return plain.layer(*cast(arguments[:7], torch.float32)).to(dtype)

    def run_backward(*arguments: Any) -> Gradients:
        y_grad, z, x, grid, spacing, spline, base, _ = arguments
        tensors = _checked(types, y_grad=y_grad, z=z, x=x, grid=grid, spline_weight=spline, base_weight=base)
        gradients = _empty_gradients(*arguments)
        wanted = {key: room if room.numel() else None for key, room in zip(_GRADIENTS, gradients, strict=True)}
        if not (len(z) and backward(tensors, spacing, wanted)):
            with torch.autocast(z.device.type, enabled=False):
                values = plain.layer_backward(*cast(arguments[:-1], torch.float32))
            for room, value in zip(wanted.values(), values, strict=True):
                if room is not None and value is not None:
                    room.copy_(value)
        return gradients

    def differentiate(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        z, x, grid, spline_weight, base_weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        arguments = (y_grad, z, x, grid, ctx.spacing, spline_weight, base_weight)
        if is_to_be_differentiated(y_grad):
            z_grad, x_grad, spline_grad, base_grad = plain.layer_backward(*cast(arguments, spline_weight.dtype))
        else:
            wanted = [needs[0], needs[1], needs[4] or needs[5]]
            z_grad, x_grad, spline_grad, base_grad = layer_backward(*arguments, wanted)
        bias_grad = y_grad.sum(0, dtype=spline_weight.dtype) if needs[6] else None
        gradients = (z_grad, x_grad, None, None, spline_grad, base_grad, bias_grad, None)
        return tuple(gradient if needed else None for gradient, needed in zip(gradients, needs, strict=False))

    for device in devices:
        library.impl(name, run_forward, device)
        library.impl(f"{name}_backward", run_backward, device)
    torch.library.register_fake(layer, _empty_output, lib=library)
    torch.library.register_fake(layer_backward, _empty_gradients, lib=library)
    torch.library.register_autograd(layer, differentiate, setup_context=_save, lib=library)
    return layer, layer_backward


def _checked(types: Sequence[torch.dtype], **tensors: Tensor | None) -> Tensors:
    """Return the tensors contiguous, after the checks that keep the kernels, which take bare addresses, in bounds."""
    z, grid, weight = tensors["z"], tensors["grid"], tensors["spline_weight"]
    if z is None or grid is None or weight is None or z.dim() != 2 or weight.dim() != 2:
        raise ValueError("z and spline_weight must be matrices, and grid must be given")
    (samples, inputs), outputs, grids = z.shape, weight.shape[0], grid.numel()
    if 0 in (inputs, outputs, grids):
        raise ValueError(f"a layer needs inputs, outputs and grid points, got {inputs}, {outputs} and {grids}")
    if tensors["base_weight"] is None and (tensors["x"] is not None or tensors.get("bias") is not None):
        raise ValueError("x and base_bias belong to the base branch, but there is no base_weight")
    shapes = {
        "z": (samples, inputs),
        "x": (samples, inputs),
        "grid": (grids,),
        "spline_weight": (outputs, inputs * grids),
        "base_weight": (outputs, inputs),
        "bias": (outputs,),
        "y_grad": (samples, outputs),
    }
    device = z.device
    for name, tensor in tensors.items():
        if tensor is not None:
            if tensor.shape != shapes[name] or tensor.dtype not in types:
                wanted = " or ".join(str(kind).removeprefix("torch.") for kind in types)
                raise ValueError(f"{name} must be {wanted} {shapes[name]}, got {tensor.dtype} {tuple(tensor.shape)}")
            if tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, but z is on {device}")
            tensors[name] = tensor.contiguous()
    return tensors


def cast(values: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [value.to(dtype) if isinstance(value, Tensor) else value for value in values]


def _empty_output(z: Tensor, x: Any, grid: Any, spacing: Any, spline_weight: Tensor, *rest: Any) -> Tensor:
    """Allocate the output (samples, outputs). ``rest`` is the base weight, the bias and any ``dtype``."""
    return z.new_empty((z.shape[0], spline_weight.shape[0]), dtype=rest[2] if len(rest) > 2 else None)


def _empty_gradients(*arguments: Any) -> Gradients:
    """Allocate the gradients of ``z``, ``x``, ``spline_weight`` and ``base_weight``.

    ``wanted`` asks for those of ``z``, of ``x`` and of the weights. One that is unwanted or absent is shaped (0).
    """
    _, z, x, _, _, spline_weight, base_weight, wanted = arguments

    def like(tensor: Tensor | None, needed: bool) -> Tensor:
        return tensor.new_empty(tensor.shape) if needed and tensor is not None else z.new_empty((0,))

    return like(z, wanted[0]), like(x, wanted[1]), like(spline_weight, wanted[2]), like(base_weight, wanted[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    z, x, grid, ctx.spacing, spline_weight, base_weight, *_ = inputs
    if grid.requires_grad:
        raise ValueError("the kernels give no gradient for the grid; use lightning_kan.kan.plain.layer to train it")
    ctx.save_for_backward(z, x, grid, spline_weight, base_weight)


def keep(ctx: Any, arguments: Sequence[Any]) -> None:
    """Save a function's arguments for its backward pass, tensors or not."""
    ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in arguments))
    ctx.others = [None if torch.is_tensor(each) else each for each in arguments]


def kept(ctx: Any) -> list[Any]:
    return [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


def gradients_of(
    function: Callable[..., Tensor], arguments: Sequence[Any], needs: Sequence[bool], y_grad: Tensor
) -> list[Tensor | None]:
    """Run a plain function again, and return the gradients of the arguments that need one, differentiably."""
    places = [place for place, needed in enumerate(needs) if needed]

    def of_those(*wanted: Tensor) -> Tensor:
        given = dict(zip(places, wanted, strict=True))
        return function(*(given.get(place, each) for place, each in enumerate(arguments)))

    y, pull_back = torch.func.vjp(of_those, *(arguments[place] for place in places))[:2]
    found = dict(zip(places, pull_back(y_grad.to(y.dtype)), strict=True))
    return [*map(found.get, range(len(arguments)))]


def is_to_be_differentiated(y_grad: Tensor) -> bool:
    """Gradients are on within a backward pass only when it is to be differentiated in its turn."""
    return torch.is_grad_enabled() or is_transformed(y_grad)


def is_transformed(tensor: Tensor) -> bool:
    """Whether ``tensor`` is inside ``torch.func`` (``vmap``, ``grad``, ``jvp``...) or has a forward-mode tangent.

    Within ``torch.compile`` a bare ``vmap`` does not show; torch then calls the operator once for each item.
    """
    if forward_ad.unpack_dual(tensor).tangent is not None:
        return True
    return _is_differentiating() if torch.compiler.is_dynamo_compiling() else _is_wrapped(tensor)


def _is_wrapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


@torch.compiler.assume_constant_result
def _is_differentiating() -> bool:
    """Whether a transform is active. Dynamo cannot trace the test, but runs this where any new tensor is wrapped."""
    return _is_wrapped(torch.empty(0))
