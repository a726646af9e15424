"""The kernels as the operators of :mod:`lightning_kan.kan.operators`. All tensors are float32."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from lightning_kan.kan import operators
from lightning_kan.kan.operators import Gradients

TYPES = (torch.float32,)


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
    arrays = operators.checked(
        TYPES, z=z, x=x, grid=grid, spline_weight=spline_weight, base_weight=base_weight, bias=base_bias
    )
    if len(z) == 0 or (kernels := _kernels()) is None:
        return operators.plain_output(z, x, grid, spacing, spline_weight, base_weight, base_bias)
    arrays["y"] = y = operators.empty_output(z, x, grid, spacing, spline_weight, base_weight, base_bias)
    kernels.forward(arrays, *z.shape, y.shape[1], grid.numel(), spacing)
    return y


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
    arrays = operators.checked(
        TYPES, y_grad=y_grad, z=z, x=x, grid=grid, spline_weight=spline_weight, base_weight=base_weight
    )
    gradients = operators.empty_gradients(y_grad, z, x, grid, spacing, spline_weight, base_weight, wanted)
    if len(z) == 0 or (kernels := _kernels()) is None:
        return operators.fill_plainly(gradients, y_grad, z, x, grid, spacing, spline_weight, base_weight)
    for name, gradient in zip(("z_grad", "x_grad", "spline_grad", "base_grad"), gradients, strict=True):
        arrays[name] = gradient if gradient.numel() else None
    kernels.backward(arrays, *z.shape, y_grad.shape[1], grid.numel(), spacing)
    return gradients


layer, layer_backward = operators.register("layer", _layer, _layer_backward, ["CPU"])
torch.library.register_autocast(layer, "cpu", torch.float32, lib=operators.library)
