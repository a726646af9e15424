"""The kernels as torch operators, with their shapes for ``torch.compile`` and their derivative for autograd.

Both take ``z`` (samples, inputs) for the Gaussians, and ``x`` of the same shape for the SiLU, or None where that is
``z`` too. The other arguments are those of :func:`lightning_kan.kan.plain.layer`. All tensors are float32.
"""

import functools
import importlib
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_kan.kan import plain
from lightning_kan.kan.transforms import is_transformed

_LAYER = "Tensor z, Tensor? x, Tensor grid, float spacing, Tensor spline_weight, Tensor? base_weight"

# Not torch.library.custom_op: its checks and wrappers add to the cost of every call.
_library = torch.library.Library("lightning_kan", "FRAGMENT")
_library.define(f"layer({_LAYER}, Tensor? base_bias) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.define(
    f"layer_backward(Tensor y_grad, {_LAYER}, bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
layer = torch.ops.lightning_kan.layer.default
layer_backward = torch.ops.lightning_kan.layer_backward.default

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


@functools.cache
def _kernels() -> ModuleType | None:
    """Import Numba and compile or load the kernels; or warn, once, and return None."""
    try:
        return importlib.import_module("lightning_kan.kan.cpu.launch")
    except Exception as error:
        warnings.warn(
            f"the FastKAN CPU kernels could not be compiled, so slower PyTorch operations run instead: {error!r}",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def _arrays(**tensors: Tensor | None) -> dict[str, Tensor | None]:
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
    for name, tensor in tensors.items():
        if tensor is not None:
            if tensor.shape != shapes[name] or tensor.dtype != torch.float32:
                raise ValueError(f"{name} must be float32 {shapes[name]}, got {tensor.dtype} {tuple(tensor.shape)}")
            tensors[name] = tensor.contiguous()
    return tensors


def _empty_output(z: Tensor, x: Any, grid: Tensor, spacing: float, spline_weight: Tensor, *base: Any) -> Tensor:
    return z.new_empty((z.shape[0], spline_weight.shape[0]))


def _layer(
    z: Tensor,
    x: Tensor | None,
    grid: Tensor,
    spacing: float,
    spline_weight: Tensor,
    base_weight: Tensor | None,
    base_bias: Tensor | None,
) -> Tensor:
    """Return the layer's output (samples, outputs)."""
    arrays = _arrays(z=z, x=x, grid=grid, spline_weight=spline_weight, base_weight=base_weight, bias=base_bias)
    if len(z) == 0 or (kernels := _kernels()) is None:
        with torch.autocast("cpu", enabled=False):
            return plain.layer(z, x, grid, spacing, spline_weight, base_weight, base_bias)
    arrays["y"] = y = _empty_output(z, x, grid, spacing, spline_weight)
    kernels.forward(arrays, *z.shape, y.shape[1], grid.numel(), spacing)
    return y


def _empty_gradients(
    y_grad: Tensor,
    z: Tensor,
    x: Tensor | None,
    grid: Tensor,
    spacing: float,
    spline_weight: Tensor,
    base_weight: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    def like(tensor: Tensor | None, needed: bool) -> Tensor:
        return z.new_empty(tensor.shape if needed and tensor is not None else (0,))

    return like(z, wanted[0]), like(x, wanted[1]), like(spline_weight, wanted[2]), like(base_weight, wanted[2])


def _layer_backward(
    y_grad: Tensor,
    z: Tensor,
    x: Tensor | None,
    grid: Tensor,
    spacing: float,
    spline_weight: Tensor,
    base_weight: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    """Return the gradients of ``z``, ``x``, ``spline_weight`` and ``base_weight``.

    ``wanted`` asks for those of ``z``, of ``x`` and of the weights. One that is unwanted or absent is shaped (0).
    """
    arrays = _arrays(y_grad=y_grad, z=z, x=x, grid=grid, spline_weight=spline_weight, base_weight=base_weight)
    gradients = _empty_gradients(y_grad, z, x, grid, spacing, spline_weight, base_weight, wanted)
    if len(z) == 0 or (kernels := _kernels()) is None:
        with torch.autocast("cpu", enabled=False):
            values = plain.layer_backward(y_grad, z, x, grid, spacing, spline_weight, base_weight)
        for gradient, value in zip(gradients, values, strict=True):
            if value is not None and gradient.numel():
                gradient.copy_(value)
        return gradients
    for name, gradient in zip(("z_grad", "x_grad", "spline_grad", "base_grad"), gradients, strict=True):
        arrays[name] = gradient if gradient.numel() else None
    kernels.backward(arrays, *z.shape, y_grad.shape[1], grid.numel(), spacing)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    z, x, grid, ctx.spacing, spline_weight, base_weight, _ = inputs
    if grid.requires_grad:
        raise ValueError("the kernels give no gradient for the grid; use lightning_kan.kan.plain.layer to train it")
    ctx.save_for_backward(z, x, grid, spline_weight, base_weight)


def _differentiate(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
    z, x, grid, spline_weight, base_weight = ctx.saved_tensors
    needs = ctx.needs_input_grad
    arguments = (y_grad, z, x, grid, ctx.spacing, spline_weight, base_weight)
    # Gradients are on within a backward pass only when it is to be differentiated in its turn.
    if torch.is_grad_enabled() or is_transformed(y_grad):
        z_grad, x_grad, spline_grad, base_grad = plain.layer_backward(*arguments)
    else:
        wanted = [needs[0], needs[1], needs[4] or needs[5]]
        z_grad, x_grad, spline_grad, base_grad = layer_backward(*arguments, wanted)
    gradients = (z_grad, x_grad, None, None, spline_grad, base_grad, y_grad.sum(0) if needs[6] else None)
    return tuple(gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True))


_library.impl("layer", _layer, "CPU")
_library.impl("layer_backward", _layer_backward, "CPU")
torch.library.register_fake("lightning_kan::layer", _empty_output, lib=_library)
torch.library.register_fake("lightning_kan::layer_backward", _empty_gradients, lib=_library)
torch.library.register_autograd("lightning_kan::layer", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autocast("lightning_kan::layer", "cpu", torch.float32, lib=_library)
