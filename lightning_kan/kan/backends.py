"""Chooses, call by call, between a kernel and plain PyTorch."""

import operator
import os
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kan.kan.cpu import ops as cpu_ops
from lightning_kan.kan.operators import is_transformed
from lightning_kan.kan.triton import choice, compiled, norm
from lightning_kan.kan.triton import ops as triton_ops

NAMES = ("auto", "plain", "cpu", "triton")

# The cpu kernel copies the weights once a call, which a few rows through a large layer do not repay.
_FEW_ROWS = 8
_MANY_WEIGHTS = 100_000


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether a graph is being exported or traced. It is a constant, as torch 2.11 says yes in any compiled frame."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def can_fold(name: str, module: nn.LayerNorm, x: Tensor) -> bool:
    """Whether :func:`run_kernel` may be given this LayerNorm of ``x`` to apply."""
    return _goes_to_triton(name, x.device) and norm.suits(module, x)


def run_kernel(
    name: str,
    z: Tensor,
    x: Tensor,
    grid: Tensor,
    spacing: float,
    spline_weight: Tensor,
    base_weight: Tensor | None,
    base_bias: Tensor | None,
    folded: nn.LayerNorm | None = None,
) -> Tensor | None:
    """Return :func:`lightning_kan.kan.plain.layer` with a SiLU from a kernel, or None if backend ``name`` has none.

    ``z`` is still to go through a ``folded`` LayerNorm, and is then ``x`` itself.
    """
    # An exported or traced graph has to run where this package is not installed.
    if name == "plain" or is_exporting() or grid.requires_grad:
        return None
    device = z.device
    on_triton = _goes_to_triton(name, device)
    affine = () if folded is None else (folded.weight, folded.bias)
    if not _kernel_takes(z, x, grid, spline_weight, base_weight, base_bias, *affine, on_triton=on_triton):
        return None
    if spline_weight.dim() != 2:  # A sharded model keeps an empty placeholder until the submodule itself is called.
        return None

    is_matrix = z.dim() == 2
    rows = z if is_matrix else z.reshape(-1, z.shape[-1])
    base_rows = None if base_weight is None or x is z else x if is_matrix else x.reshape(rows.shape)
    layer = rows, base_rows, grid, spacing, spline_weight, base_weight, base_bias
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else z.dtype
    if on_triton:
        arguments = layer if folded is None else (*layer, *affine, folded.eps)
        if (y := _on_a_gpu(name == "auto", dtype, arguments, folded is not None)) is None:
            return None
    elif name != "cpu" and spline_weight.numel() >= _MANY_WEIGHTS and rows.shape[0] < _FEW_ROWS:
        return None
    else:
        y = cpu_ops.layer(*layer).to(dtype)
    return y if is_matrix else y.view(*z.shape[:-1], y.shape[1])


def _on_a_gpu(only_if_faster: bool, dtype: torch.dtype, layer: tuple[Any, ...], normed: bool) -> Tensor | None:
    z, x, grid, _, spline_weight, base_weight, *_ = layer
    if only_if_faster and torch.compiler.is_compiling():  # No trial can time what the compiler will make of plain.
        return None
    base = "none" if base_weight is None else "shared" if x is None else "apart"
    training = torch.is_grad_enabled() and (z.requires_grad or spline_weight.requires_grad)
    # Under torch.compile, operator.index makes a constant of a size that is symbolic.
    sizes = map(operator.index, (z.shape[1], spline_weight.shape[0], grid.shape[0]))
    shape = z.device, dtype, choice.trial_rows(z.shape[0]), *sizes, base, training, normed
    way = choice.with_kernels if choice.use_kernels(only_if_faster, *shape) else choice.with_plain
    if only_if_faster and training:
        way = compiled.fastest(way, dtype, layer)
    return None if way is choice.with_plain else way(dtype, *layer)


def _goes_to_triton(name: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return name in ("auto", "triton")
    return device.type == "cpu" and name == "triton" and _is_interpreting()


@torch.compiler.assume_constant_result
def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _kernel_takes(first: Tensor, *others: Tensor | None, on_triton: bool) -> bool:
    """Whether the tensors are ordinary, on one device, and of one type that the kernels have. Autocast may mix them."""
    device = first.device
    if not (on_triton or device.type == "cpu"):
        return False
    types: tuple[torch.dtype, ...] = triton_ops.TYPES if on_triton else cpu_ops.TYPES
    if torch.is_autocast_enabled(device.type):
        types = triton_ops.TYPES  # Autocast itself widens them for the cpu kernel.
    elif first.dtype in types:
        types = (first.dtype,)
    for tensor in (first, *others):
        if tensor is not None and not (tensor.dtype in types and _is_ordinary(tensor) and tensor.device == device):
            return False
    return True


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not is_transformed(tensor)
    )
