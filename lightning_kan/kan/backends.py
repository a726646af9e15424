"""Chooses, call by call, between a kernel and plain PyTorch."""

import operator
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_kan.kan.cpu import ops as cpu_ops
from lightning_kan.kan.transforms import is_exporting, is_transformed
from lightning_kan.kan.triton import choice, norm
from lightning_kan.kan.triton import ops as triton_ops

NAMES = ("auto", "plain", "cpu", "triton")

# The cpu kernel copies the weights once a call, which a few rows through a large layer do not repay.
_FEW_ROWS = 8
_MANY_WEIGHTS = 100_000


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(map(repr, NAMES))}")


def is_silu(activation: Callable[[Tensor], Tensor]) -> bool:
    """Whether the kernels' built-in activation can stand in for this one."""
    return activation is F.silu or (type(activation) is nn.SiLU and not activation.inplace)


def normalise(name: str, module: nn.LayerNorm, x: Tensor) -> Tensor:
    """Return ``module(x)``, from a kernel where backend ``name`` has a faster one."""
    on_triton = name in ("auto", "triton") if x.is_cuda else name == "triton" and _is_interpreting()
    if on_triton and norm.suits(module, x) and not torch.jit.is_tracing():
        parts = x, module.weight, module.bias
        types = triton_ops.TYPES if torch.is_autocast_enabled(x.device.type) else {x.dtype} & {*triton_ops.TYPES}
        ordinary = all(part.dtype in types and part.device == x.device and _is_ordinary(part) for part in parts)
        if ordinary and choice.use_norm(x.device, x.shape[-1]):
            return norm.layer_norm(*parts, module.eps)
    z: Tensor = module(x)
    return z


def run_kernel(
    name: str,
    z: Tensor,
    x: Tensor,
    grid: Tensor,
    spacing: float,
    spline_weight: Tensor,
    base_weight: Tensor | None,
    base_bias: Tensor | None,
) -> Tensor | None:
    """Return :func:`lightning_kan.kan.plain.layer` with a SiLU from a kernel, or None if backend ``name`` has none."""
    # An exported or traced graph has to run where this package is not installed.
    if name == "plain" or is_exporting() or grid.requires_grad:
        return None
    device = z.device
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and name == "cpu"):
        return None
    on_triton = device.type == "cuda" or (name == "triton" and _is_interpreting())
    autocast = torch.is_autocast_enabled(device.type)
    types = (
        triton_ops.TYPES if autocast else (z.dtype,) if on_triton and z.dtype in triton_ops.TYPES else (torch.float32,)
    )
    for tensor in (z, x, grid, spline_weight, base_weight, base_bias):
        if tensor is not None and not (tensor.dtype in types and _is_ordinary(tensor) and tensor.device == device):
            return None
    if spline_weight.dim() != 2:  # A sharded model keeps an empty placeholder until the submodule itself is called.
        return None

    is_matrix = z.dim() == 2
    rows = z if is_matrix else z.reshape(-1, z.shape[-1])
    base_rows = None if base_weight is None or x is z else x if is_matrix else x.reshape(rows.shape)
    layer = rows, base_rows, grid, spacing, spline_weight, base_weight, base_bias
    dtype = torch.get_autocast_dtype(device.type) if autocast else z.dtype
    if on_triton:
        base = "none" if base_weight is None else "shared" if base_rows is None else "apart"
        training = torch.is_grad_enabled() and (z.requires_grad or spline_weight.requires_grad)
        sizes = choice.trial_rows(rows.shape[0]), *map(_fixed, (rows.shape[1], spline_weight.shape[0], grid.shape[0]))
        if not choice.use_kernels(name == "auto", device, dtype, *sizes, base, training):
            return None
        y: Tensor = triton_ops.layer(*layer, dtype)
    elif name != "cpu" and spline_weight.numel() >= _MANY_WEIGHTS and rows.shape[0] < _FEW_ROWS:
        return None
    else:
        y = cpu_ops.layer(*layer).to(dtype)
    return y if is_matrix else y.view(*z.shape[:-1], y.shape[1])


@torch.compiler.assume_constant_result
def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _fixed(size: int) -> int:
    """Under ``torch.compile``, make a size that is symbolic a constant."""
    return operator.index(size)


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not is_transformed(tensor)
    )
