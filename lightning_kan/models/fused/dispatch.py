"""Chooses, call by call, between a network's programs and its own `forward`."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_kan._core.internals import has_gradient_hooks, hooks_of, is_in_a_transform, members_of
from lightning_kan.kan import FastKANLayer
from lightning_kan.models.fused.passes import Backward, Forward
from lightning_kan.models.fused.stock import is_ordinary, is_stock
from lightning_kan.models.objectives import Objective
from lightning_kan.models.tabular import TabularKAN

_MOST_HIDDEN_WEIGHTS = 1 << 21  # A backward pass has a copy of their gradients for each tile.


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
    return _WithGradients.apply(found, lambda: objective.loss(network(x), y, weights), *program.weights)


def backpropagate(
    network: nn.Module, objective: Objective, x: Tensor, y: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Return the loss, and put its gradients in the place of the weights' own. The next call may overwrite them."""
    if (program := _backward(network, objective, x, y, weights)) is None:
        network.zero_grad()
        (value := objective.loss(network(x), y, weights)).backward()
        return value.detach()
    is_watched = any(map(has_gradient_hooks, program.weights))
    for weight, gradient in zip(program.weights, program.gradients, strict=True):
        weight.grad = gradient if weight.requires_grad and not is_watched else None
        if weight.requires_grad and is_watched:
            weight.backward(gradient.clone())
    return program.loss.clone()


def _backward(
    network: nn.Module, objective: Objective, x: Tensor, y: Tensor, weights: Tensor | None
) -> Backward | None:
    """Run the fused backward pass and return it, if it applies."""
    if not torch.is_grad_enabled() or (programs := _programs_for(network, x)) is None:
        return None
    assert isinstance(network, TabularKAN)
    if programs.hidden_weights > _MOST_HIDDEN_WEIGHTS:
        return None
    if programs.backward is None or programs.backward.kind != objective.kind:
        programs.backward = Backward(network, objective.kind)
    cells = objective.cells(y, weights, torch.float32)
    if not all(is_ordinary(part, any_strides=True) and not part.requires_grad for part in cells):
        return None
    if any(part.shape != (x.shape[0], programs.backward.targets) for part in cells):
        return None
    shifts = network.start if objective.class_weights is None else network.start + objective.class_weights.shifts
    programs.backward(*(part.contiguous() for part in (x, *cells)), shifts=shifts.float())
    return programs.backward


class _WithGradients(torch.autograd.Function):
    """Hands autograd gradients that are known already, so that accumulation, clipping and `ddp` work as ever."""

    @staticmethod
    def forward(context: Any, known: list[Tensor], plain_loss: Callable[[], Tensor], *weights: Tensor) -> Tensor:
        context.save_for_backward(*known[1:])
        context.plain_loss, context.weights = plain_loss, weights
        return known[0]

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, None, *(gradient * scale for gradient in context.saved_tensors)
        # These gradients are to be differentiated in turn, which only the plain network's can be.
        trained = [weight for weight in context.weights if weight.requires_grad]
        found = iter(torch.autograd.grad(context.plain_loss(), trained, scale, create_graph=True))
        return None, None, *(next(found) if weight.requires_grad else None for weight in context.weights)


class _Programs:
    """A network's programs, which hold its tensors' addresses, and so last only while nothing in it is replaced."""

    def __init__(self, network: TabularKAN) -> None:
        self.forward: Forward | None = None
        self.backward: Backward | None = None
        modules = [*network.modules()]
        members = [*map(members_of, modules)]
        self._dropout = vars(network.dropout)
        self._states = [vars(module) for module in modules]
        self._hooks = [hooks for module in (None, *modules) for hooks in hooks_of(module)]
        self._tensors = [held for tensors, _ in members for held in tensors if held]
        self._children = [children for _, children in members if children]
        self._layers = [(module, module.rbf.grid) for module in modules if isinstance(module, FastKANLayer)]
        tensors = [*network.parameters(), *network.buffers()]
        tensors += [table for state in self._states for table in state.get("tables", {}).values()]
        self._kept = modules[1:], [tensor.detach() for tensor in tensors]  # So that no address is used again.
        self.apply = is_stock(network)
        self.hidden_weights = sum(weight.numel() for weight in network.layers.parameters())
        self.fingerprint = self.present_fingerprint()

    def present_fingerprint(self) -> list[object]:
        tables: list[Any] = [state["tables"] for state in self._states if "tables" in state]
        found: list[object] = [
            tensor is None or tensor.data_ptr() for held in self._tensors + tables for tensor in held.values()
        ]
        found += [id(child) for held in self._children for child in held.values()]
        return [*found, self._dropout.get("p"), *[state["training"] for state in self._states]]

    @property
    def are_bypassed(self) -> bool:
        """Whether something was asked of the network that only its own `forward` does."""
        return any(self._hooks) or any(
            layer.backend not in ("auto", "cpu") or grid.requires_grad for layer, grid in self._layers
        )


_programs: WeakKeyDictionary[nn.Module, _Programs] = WeakKeyDictionary()


def forget(network: nn.Module) -> None:
    """Free the memory of a network's programs."""
    _programs.pop(network, None)


def _programs_for(network: nn.Module, x: Tensor) -> _Programs | None:
    if type(network) is not TabularKAN or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if not is_ordinary(x, any_strides=True) or x.requires_grad or torch.is_autocast_enabled("cpu"):
        return None
    if x.ndim != 2 or x.shape[1] != network.features or len(x) == 0:
        return None
    if is_in_a_transform():
        return None
    programs = _programs.get(network)
    if programs is None or programs.fingerprint != programs.present_fingerprint():
        programs = _programs[network] = _Programs(network)
    return programs if programs.apply and not programs.are_bypassed else None
