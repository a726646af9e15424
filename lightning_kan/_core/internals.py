"""The uses of private names of torch, pandas and LightGBM. `tests/test_internals.py` fails when one moves."""

import copy
import os
import sys
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader


def tensors_on_storage(tensor: Tensor) -> int:
    """Return how many tensors, anywhere in this process, are views of this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def hooks_of(module: nn.Module | None) -> list[dict[int, Any]]:
    """Return the live dicts of a module's own hooks, or with None of those for all modules."""
    if module is None:
        every = nn.modules.module
        forward = every._global_forward_hooks, every._global_forward_pre_hooks
        return [*forward, every._global_backward_hooks, every._global_backward_pre_hooks]
    return [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]


def members_of(module: nn.Module) -> tuple[list[dict[str, Tensor | None]], dict[str, nn.Module | None]]:
    """Return the live dicts of a module's own tensors, and that of its children."""
    return [module._parameters, module._buffers], module._modules  # type: ignore[list-item]


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    every = sys.modules[torch.optim.Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any((*own, every._global_optimizer_pre_hooks, every._global_optimizer_post_hooks))


def is_in_a_transform() -> bool:
    """Whether a function of `torch.func`, forward-mode differentiation, or a tracer of operators is under way."""
    is_traced = torch._C._len_torch_dispatch_stack() > 0
    return is_traced or torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def lerp_each(tensors: list[Tensor], ends: list[Tensor], share: float) -> None:
    torch._foreach_lerp_(tensors, ends, share)


def count_up_each(counters: list[Tensor]) -> None:
    torch._foreach_add_(counters, 1)


def copy_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Return a copy of a loader of any subclass with some attributes replaced, which `setattr` would refuse."""
    clone = copy.copy(loader)
    vars(clone).update(attributes, _iterator=None)
    return clone


def gloo_group(store: Any, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """Connect a gloo group that listens on `host` alone, unless `GLOO_SOCKET_IFNAME` names an interface."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
    device = gloo.create_device(interface=interface.split(",")[0]) if interface else gloo.create_device(hostname=host)
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return gloo(store, rank, size, options)


def nccl_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Return an NCCL group. Unlike gloo, it takes each collective's timeout from the group."""
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)


def lightgbm_library(lightgbm: Any) -> Any:
    return lightgbm.basic._LIB


def lightgbm_handle(booster: Any) -> Any:
    return booster._handle


def pandas_columns(frame: Any) -> list[Any]:
    """Return the arrays that hold a frame's columns. Each public way builds a Series, which takes 15 times as long."""
    return list(frame._iter_column_arrays())
