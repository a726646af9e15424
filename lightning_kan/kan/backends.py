"""Chooses, call by call, between a kernel and plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_kan.kan.cpu import ops
from lightning_kan.kan.transforms import is_transformed

NAMES = ("auto", "plain", "cpu")

# The cpu kernel copies the weights once a call, which a few rows through a large layer do not repay.
_FEW_ROWS = 8
_MANY_WEIGHTS = 100_000


def check_name(name: str) -> None:
    """Raise ``ValueError`` for an unknown backend, and ``NotImplementedError`` for one that this version lacks."""
    if name == "triton":
        raise NotImplementedError(
            "backend='triton' is not available in this version; use 'auto', which runs plain PyTorch on a GPU"
        )
    if name not in NAMES:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(map(repr, NAMES))}")


def is_silu(activation: Callable[[Tensor], Tensor]) -> bool:
    """Whether the kernels' built-in activation can stand in for this one."""
    return activation is F.silu or (type(activation) is nn.SiLU and not activation.inplace)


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
    if name == "plain" or torch.compiler.is_exporting() or torch.jit.is_tracing() or grid.requires_grad:
        return None
    autocast = torch.is_autocast_enabled("cpu")
    for tensor in (z, x, grid, spline_weight, base_weight, base_bias):
        if tensor is not None and not _is_ordinary_cpu_tensor(tensor, autocast):
            return None
    if spline_weight.dim() != 2:  # A sharded model keeps an empty placeholder until the submodule itself is called.
        return None
    if name == "auto" and spline_weight.numel() >= _MANY_WEIGHTS and z.numel() < _FEW_ROWS * z.shape[-1]:
        return None

    is_matrix = z.dim() == 2
    rows = z if is_matrix else z.reshape(-1, z.shape[-1])
    base_rows = None if base_weight is None or x is z else x if is_matrix else x.reshape(rows.shape)
    y = ops.layer(rows, base_rows, grid, spacing, spline_weight, base_weight, base_bias)
    if autocast:
        y = y.to(torch.get_autocast_dtype("cpu"))
    return y if is_matrix else y.view(*z.shape[:-1], y.shape[1])


def _is_ordinary_cpu_tensor(tensor: Tensor, autocast: bool) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and (tensor.dtype == torch.float32 or (autocast and tensor.dtype in (torch.bfloat16, torch.float16)))
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not is_transformed(tensor)
    )
