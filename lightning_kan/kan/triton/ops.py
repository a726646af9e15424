"""The kernels as the operators of :mod:`lightning_kan.kan.operators`.

The tensors may be of any of ``TYPES``, each its own. The products and the output are of the type that is the last
argument, and in the backward pass of that of ``y_grad``. On a CPU the kernels run under ``TRITON_INTERPRET=1`` only.
"""

import importlib
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_kan.kan import operators
from lightning_kan.kan.operators import Tensors

TYPES = (torch.float32, torch.bfloat16, torch.float16)
_DEVICES = ("CUDA", "CPU")

_lock = threading.Lock()
_problem: str | None = None


def give_up(problem: str) -> None:
    """Run plain PyTorch from now on, after one warning."""
    global _problem
    with _lock:
        earlier, _problem = _problem, _problem or problem
    if earlier is None:
        warnings.warn(
            f"the FastKAN Triton kernels {problem}, so slower PyTorch operations run instead",
            RuntimeWarning,
            stacklevel=1,
        )


def has_given_up() -> bool:
    return _problem is not None


def attempt(work: Callable[[ModuleType], Any], z: Tensor) -> Any:
    """Return what `work` makes of the module that launches the kernels, or None if they cannot run."""
    if _problem is not None or len(z) == 0:
        return None
    try:
        with torch.cuda.device(z.get_device()):
            return work(importlib.import_module("lightning_kan.kan.triton.launch"))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton raises many kinds, from a missing C compiler to too little shared memory.
        give_up(f"could not be compiled ({error!r})")
        return None


def _forward(tensors: Tensors, spacing: float, dtype: torch.dtype) -> Tensor | None:
    z, bias = tensors["z"], tensors.pop("bias")
    return attempt(lambda launch: launch.forward(launch.Layer(**tensors, spacing=spacing, dtype=dtype), bias), z)


def _backward(tensors: Tensors, spacing: float, gradients: Tensors) -> bool:
    y_grad, (z_grad, x_grad, spline_grad, base_grad) = tensors.pop("y_grad"), gradients.values()

    def fill(launch: ModuleType) -> bool:
        layer = launch.Layer(**tensors, spacing=spacing, dtype=y_grad.dtype)
        if z_grad is not None or x_grad is not None:
            launch.input_gradient(layer, y_grad, z_grad, x_grad)
        if spline_grad is not None:
            launch.weight_gradient(layer, y_grad, spline_grad, base_grad)
        return True

    return bool(attempt(fill, tensors["z"]))


layer, layer_backward = operators.register("triton_layer", _forward, _backward, TYPES, _DEVICES, takes_dtype=True)
