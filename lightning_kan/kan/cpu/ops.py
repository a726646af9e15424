"""The kernels as the operators of :mod:`lightning_kan.kan.operators`. All tensors are float32."""

import functools
import importlib
import warnings
from types import ModuleType

import torch
from torch import Tensor

from lightning_kan.kan import operators
from lightning_kan.kan.operators import Tensors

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


def _forward(tensors: Tensors, spacing: float, dtype: torch.dtype) -> Tensor | None:
    if (kernels := _kernels()) is None:
        return None
    z, outputs = tensors["z"], tensors["spline_weight"].shape[0]
    tensors["y"] = y = z.new_empty((z.shape[0], outputs))
    kernels.forward(tensors, *z.shape, outputs, tensors["grid"].numel(), spacing)
    return y


def _backward(tensors: Tensors, spacing: float, gradients: Tensors) -> bool:
    if (kernels := _kernels()) is not None:
        sizes = *tensors["z"].shape, tensors["y_grad"].shape[1], tensors["grid"].numel()
        kernels.backward(tensors | gradients, *sizes, spacing)
    return kernels is not None


layer, layer_backward = operators.register("layer", _forward, _backward, TYPES, ["CPU"])
torch.library.register_autocast(layer, "cpu", torch.float32, lib=operators.library)
