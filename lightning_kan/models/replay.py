"""A training step that the host launches as a CUDA graph, optimiser and moving average included.

Whatever changes from step to step, such as the learning rate, reaches the graph as a tensor. All of it is plain torch,
so on a CPU the same functions run directly.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kan._core.internals import has_gradient_hooks, has_step_hooks, hooks_of
from lightning_kan._core.streams import uploaded
from lightning_kan.kan import FastKAN
from lightning_kan.kan.graphs import CheckedGraph
from lightning_kan.models.fused.soap import Scalars
from lightning_kan.models.soap import SOAP
from lightning_kan.models.step import TrainingStep, as_input, loss_and_gradients
from lightning_kan.models.tabular import TabularKAN

_STEPS_TO_A_LAUNCH, _MOST_ROWS_LAUNCHED_TOGETHER = 4, 4096


class _Waiting(NamedTuple):
    batch: tuple[Tensor, ...]
    settings: list[float]


def can_replay(network: nn.Module) -> bool:
    """Whether nothing but our own code would run in a step. A replay calls no Python."""
    has_hooks = any(any(hooks_of(module)) for module in (None, *network.modules()))
    is_ours = all(type(part).__module__.startswith(("lightning_kan.", "torch.nn.")) for part in network.modules())
    is_watched = has_hooks or any(map(has_gradient_hooks, network.parameters()))
    return type(network) in (TabularKAN, FastKAN) and is_ours and not is_watched


class ReplayedStep:
    """Takes `step`'s steps as graphs. A lone worker's may wait, so that one launch covers several.

    The weights are therefore up to date only after `catch_up`.

    Args:
        step: Its network, objective and moving average are used.
        steps: How many to launch together. By default four, unless the batches are so large that one is long enough.
        autocast: The type of the products under mixed precision.
    """

    def __init__(self, step: TrainingStep, steps: int | None = None, autocast: torch.dtype | None = None) -> None:
        self._step, self._steps, self._autocast = step, steps, autocast
        self._weights = dict(step.network.named_parameters())
        self._modules = [*step.network.modules()]
        self._waiting: list[_Waiting] = []
        self._loss: Tensor | None = None
        self._soap: SOAP | None = None
        self._fingerprint: list[object] = []

    def take(
        self, batch: Sequence[Tensor], optimizer: Optimizer, number: float, then: Callable[[], None] | None = None
    ) -> Tensor:
        """As `TrainingStep.take`, but the loss is that of the latest step that has been launched."""
        self._prepare(optimizer)
        parts, trained = (as_input(self._step.network, batch[0]), *batch[1:]), [*self._trained.values()]
        if parts[0].is_cpu:
            self._step.check(batch)
        if (soap := self._soap) is None or then is not None:
            loss, gradients = self.gradients(*parts)
            self._loss = loss.clone()
            for weight, gradient in zip(trained, self._cut(gradients), strict=True):
                weight.grad = gradient
            if then is not None:
                then()
        if soap is None:
            optimizer.step()
            self._step.finish(number)
        else:
            turn, average = soap.count_step(trained), self._step.average
            settings = [*turn.scalars, turn.measures, 0.0 if average is None else average.count_step(number)]
            if then is not None:
                self.update(self._on_device([settings])[0], gradients)
            else:
                self._wait_or_launch(_Waiting(parts, settings))
            if turn.renews:
                self.catch_up()
                soap.renew_bases(trained)
        assert self._loss is not None
        return self._loss

    def catch_up(self) -> None:
        """Launch the steps that are waiting."""
        waiting, self._waiting = self._waiting, []
        if waiting:
            for each, settings in zip(waiting, self._on_device([each.settings for each in waiting]), strict=True):
                loss, gradients = self.gradients(*each.batch)
                self.update(settings, gradients)
            self._loss = loss.clone()

    def _wait_or_launch(self, step: _Waiting) -> None:
        usual = _STEPS_TO_A_LAUNCH if len(step.batch[0]) <= _MOST_ROWS_LAUNCHED_TOGETHER else 1
        is_due = len(self._waiting) + 1 >= (self._steps or usual)
        # A loader may fill the same tensors again for its next batch.
        self._waiting.append(step if is_due else step._replace(batch=tuple(map(torch.clone, step.batch))))
        if is_due:
            waiting, self._waiting = self._waiting, []
            tensors = [part for each in waiting for part in each.batch]
            self._loss = self.whole_steps(self._on_device([each.settings for each in waiting]), *tensors).clone()
        elif self._loss is None:
            self.catch_up()

    def _prepare(self, optimizer: Optimizer) -> None:
        """Start on new graphs if a tensor that they hold has been replaced, or a mode has changed."""
        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        is_own = isinstance(optimizer, SOAP) and not has_step_hooks(optimizer) and optimizer.is_steady(trained.values())
        held = [
            *trained.values(),
            *(value for weight in trained.values() for value in optimizer.state[weight].values()),
        ]
        held = held if is_own else held[: len(trained)]
        modes = [(module.training, vars(module).get("p")) for module in self._modules]
        if (fingerprint := [*map(Tensor.data_ptr, held), *modes]) == self._fingerprint:
            return
        self.catch_up()
        self._fingerprint, self._trained = fingerprint, trained
        self._soap = optimizer if is_own and isinstance(optimizer, SOAP) else None
        held += [] if self._step.average is None else self._step.average.tensors
        state = [tensor.detach() for tensor in held if tensor.device == held[0].device and tensor.ndim]
        self.gradients = CheckedGraph(self._loss_and_gradients, [])
        self.update, self.whole_steps = CheckedGraph(self._update, state), CheckedGraph(self._whole_steps, state)

    def _on_device(self, settings: list[list[float]]) -> Tensor:
        weight = next(iter(self._trained.values()))
        return uploaded(torch.tensor(settings, dtype=torch.promote_types(weight.dtype, torch.float32)), weight.device)

    def _cut(self, gradients: Tensor) -> list[Tensor]:
        parts = gradients.split([weight.numel() for weight in self._trained.values()])
        return [part.view_as(weight) for part, weight in zip(parts, self._trained.values(), strict=True)]

    # What the graphs hold.

    def _loss_and_gradients(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        kind = self._autocast
        with nullcontext() if kind is None else torch.autocast(batch[0].device.type, kind, cache_enabled=False):
            return loss_and_gradients(self._step.network, self._step.objective.loss, self._trained, 1.0, *batch)

    def _update(self, settings: Tensor, gradients: Tensor) -> None:
        assert self._soap is not None
        *scalars, measures, share = settings
        self._soap.move([*self._trained.values()], self._cut(gradients), Scalars(*scalars), measures)
        if self._step.average is not None:
            self._step.average.move(share)

    def _whole_steps(self, settings: Tensor, *tensors: Tensor) -> Tensor:
        size = len(tensors) // len(settings)
        for number, own in enumerate(settings):
            loss, gradients = self._loss_and_gradients(*tensors[number * size : (number + 1) * size])
            self._update(own, gradients)
        return loss
