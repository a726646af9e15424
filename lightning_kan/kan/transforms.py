"""Tells whether a tensor is under a transform that a kernel has no rule for."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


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
    """Dynamo cannot trace the look at a tensor, but it runs this inside the transforms, which wrap any new tensor."""
    return _is_wrapped(torch.empty(0))


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether a graph is being recorded to run elsewhere. Asked in a traced frame, torch 2.11 says so of any."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()
