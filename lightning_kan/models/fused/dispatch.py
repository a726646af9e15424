"""Chooses, call by call, between a network's programs and its own `forward`."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightning_kan._core.internals import has_gradient_hooks, hooks_of, is_in_a_transform, members_of
from lightning_kan.kan import FastKANLayer
from lightning_kan.kan.modules import GaussianBasis, SplineLinear
from lightning_kan.models.derived import DerivedColumns
from lightning_kan.models.fused.gaussians import RUN
from lightning_kan.models.fused.passes import Backward, Forward
from lightning_kan.models.objectives import Objective
from lightning_kan.models.tabular import Basis, Dropout, FirstLayer, HiddenLayer, LevelWeights, TabularKAN
from lightning_kan.models.terms import Counted, Ranked, Standardised

_PARTS = {TabularKAN, DerivedColumns, FirstLayer, Counted, Ranked, Standardised, Basis, LevelWeights, HiddenLayer}
_PARTS |= {Dropout, GaussianBasis, SplineLinear, nn.Linear, nn.ModuleList}


def outputs(network: nn.Module, x: Tensor) -> Tensor:
    """Return `network(x)`."""
    if torch.is_grad_enabled() or (programs := _programs_for(network, x)) is None:
        return network(x)
    assert isinstance(network, TabularKAN)
    if programs.forward is None:
        programs.forward = Forward(network)
    return programs.forward(x.contiguous())


def loss(network: nn.Module, objective: Objective, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return `objective.loss(network(x), y, weights)`. Its gradients are worked out with it, tile by tile."""
    if (program := _backward(network, objective, x, y, weights)) is None:
        return objective.loss(network(x), y, weights)
    found = [each.clone() for each in (program.loss, *program.gradients)]
    return _WithGradients.apply(found, *program.weights)


def backpropagate(
    network: nn.Module, objective: Objective, x: Tensor, y: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Return the loss, and put its gradients in the place of the weights' own. The next call may overwrite them."""
    if (program := _backward(network, objective, x, y, weights)) is None or any(
        map(has_gradient_hooks, program.weights)
    ):
        network.zero_grad()
        (value := objective.loss(network(x), y, weights)).backward()
        return value.detach()
    for weight, gradient in zip(program.weights, program.gradients, strict=True):
        weight.grad = gradient if weight.requires_grad else None
    return program.loss.clone()


def _backward(
    network: nn.Module, objective: Objective, x: Tensor, y: Tensor, weights: Tensor | None
) -> Backward | None:
    """Run the fused backward pass and return it, if it applies."""
    if not torch.is_grad_enabled() or (programs := _programs_for(network, x)) is None:
        return None
    assert isinstance(network, TabularKAN)
    if programs.backward is None or programs.backward.kind != objective.kind:
        programs.backward = Backward(network, objective.kind)
    cells = objective.cells(y, weights, torch.float32)
    if not all(is_ordinary(part, any_strides=True) and not part.requires_grad for part in cells):
        return None
    if any(part.shape != (x.shape[0], programs.backward.targets) for part in cells):
        return None
    shifts = network.start if objective.class_weights is None else network.start + objective.class_weights.shifts
    programs.backward(*(part.contiguous() for part in (x, *cells)), shifts=shifts)
    return programs.backward


class _WithGradients(torch.autograd.Function):
    """Hands autograd gradients that are known already, so that accumulation, clipping and `ddp` work as ever."""

    @staticmethod
    def forward(context: Any, known: list[Tensor], *weights: Tensor) -> Tensor:
        context.save_for_backward(*known[1:])
        return known[0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * scale for gradient in context.saved_tensors)


class _Programs:
    """A network's programs, which hold its tensors' addresses, and so last only while nothing in it is replaced."""

    def __init__(self, network: TabularKAN) -> None:
        self.forward: Forward | None = None
        self.backward: Backward | None = None
        modules = [*network.modules()]
        members = [*map(members_of, modules)]
        self._dropout = network.dropout
        self._states = [vars(module) for module in modules]
        self._hooks = [hooks for module in modules for hooks in hooks_of(module)]
        self._tensors = [held for tensors, _ in members for held in tensors if held]
        self._children = [children for _, children in members if children]
        self._layers = [(module, module.rbf.grid) for module in modules if isinstance(module, FastKANLayer)]
        tensors = [*network.parameters(), *network.buffers()]
        self._kept = modules[1:], [tensor.detach() for tensor in tensors]
        self.apply = _is_stock(network) and all(map(is_ordinary, tensors))
        self.fingerprint = self.present_fingerprint()

    def present_fingerprint(self) -> list[object]:
        tables: list[Any] = [state["tables"] for state in self._states if "tables" in state]
        found: list[object] = [
            tensor is None or tensor.data_ptr() for held in self._tensors + tables for tensor in held.values()
        ]
        found += [id(child) for held in self._children for child in held.values()]
        return [*found, self._dropout.p, *[state["training"] for state in self._states]]

    @property
    def are_bypassed(self) -> bool:
        """Whether something was asked of the network that only its own `forward` does."""
        return any(self._hooks) or any(
            layer.backend not in ("auto", "cpu") or grid.requires_grad for layer, grid in self._layers
        )


_programs: WeakKeyDictionary[nn.Module, _Programs] = WeakKeyDictionary()


def _programs_for(network: nn.Module, x: Tensor) -> _Programs | None:
    if type(network) is not TabularKAN or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if not is_ordinary(x, any_strides=True) or x.requires_grad or torch.is_autocast_enabled("cpu"):
        return None
    if x.dtype != torch.float32 or x.ndim != 2 or x.shape[1] != network.features or len(x) == 0:
        return None
    if is_in_a_transform():
        return None
    programs = _programs.get(network)
    if programs is None or programs.fingerprint != programs.present_fingerprint():
        programs = _programs[network] = _Programs(network)
    return programs if programs.apply and not programs.are_bypassed else None


def _is_stock(network: TabularKAN) -> bool:
    """Whether it is made of the usual parts, with hidden layers of the usual eight Gaussians."""
    if not all(type(module) in _PARTS for module in network.modules()) or len(network.layers) == 0:
        return False
    return all(isinstance(layer, HiddenLayer) and layer.rbf.num_grids == RUN for layer in network.layers)


def is_ordinary(tensor: Tensor, *, any_strides: bool = False) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.int64)
        and tensor.layout == torch.strided
        and (any_strides or tensor.is_contiguous())
    )
