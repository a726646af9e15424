"""A KAN's training step, with its optimiser, learning rate schedule and moving average. It needs no Trainer."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kan._core.internals import lerp_each
from lightning_kan.models import fused
from lightning_kan.models.defaults import BETAS, Defaults
from lightning_kan.models.objectives import Objective
from lightning_kan.models.options import KANOptions
from lightning_kan.models.soap import SOAP
from lightning_kan.models.tabular import TabularKAN

_WARM_UP_STEPS, _LONGEST_WARM_UP = 10, 0.1
_FINAL_RATE = 0.02
_WINDOWS = 8


class TrainingStep:
    """Trains a network on one batch `(x, y)` or `(x, y, weight)` at a time.

    Calling it takes a whole step. Where Lightning does the backward pass and steps the optimiser itself, the module
    calls `loss` and `finish` instead.

    Attributes:
        average: The moving average to keep up, if any.
        graph: What computes the loss in place of the network, as a CUDA graph does.

    Example:
        >>> from lightning_kan.models.planning import draw_plan
        >>> x, options = torch.randn(512, 3), KANOptions()
        >>> draft = draw_plan([batch := (x, (x.sum(1) > 1).float())], "classification", options)
        >>> step = TrainingStep(draft.build(options), draft.objective)
        >>> optimizer = make_optimizer(step.network.parameters(), options, draft.defaults)
        >>> losses = [step(batch, optimizer, rate_factor(number, number / 30)) for number in range(30)]
        >>> bool(losses[-1] < losses[0] / 2)
        True
    """

    def __init__(self, network: nn.Module, objective: Objective) -> None:
        self.network, self.objective = network, objective
        self.average: WeightAverage | None = None
        self.graph: Callable[..., Tensor] | None = None
        self._steps: float = 0

    def __call__(self, batch: Sequence[Tensor], optimizer: torch.optim.Optimizer, rate: float = 1.0) -> Tensor:
        """Take a step at `rate` times the optimiser's peak learning rate, and return the loss before it."""
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * rate
        return self.take(batch, optimizer, self._steps)

    def take(
        self,
        batch: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
        number: float,
        then: Callable[[], None] | None = None,
    ) -> Tensor:
        """Take step `number` at the optimiser's present rate. `then` is called once the gradients are there."""
        loss = fused.backpropagate(self.network, self.objective, *self._checked(batch))
        if then is not None:
            then()
        optimizer.step()
        self.finish(number)
        return loss

    def loss(self, batch: Sequence[Tensor]) -> Tensor:
        parts = self._checked(batch)
        return fused.loss(self.network, self.objective, *parts) if self.graph is None else self.graph(*parts)

    def _checked(self, batch: Sequence[Tensor]) -> tuple[Tensor, ...]:
        x = as_input(self.network, batch[0])
        if x.is_cpu:  # On a GPU this would be a wait, so there the caller checks a batch before copying it.
            self.check(batch)
        return x, *batch[1:]

    def check(self, batch: Sequence[Tensor]) -> None:
        """Raise DataError if a batch that is on the host has a target that cannot be trained on."""
        if batch[1].is_cpu:
            self.objective.check(batch[1])

    def finish(self, number: float) -> None:
        """Do what follows the optimiser's step `number`, counted from 0."""
        self._steps = number + 1
        if self.average is not None:
            self.average.update(number)


def loss_and_gradients(
    network: nn.Module,
    loss: Callable[..., Tensor],
    trained: dict[str, nn.Parameter],
    scale: Tensor | float,
    x: Tensor,
    *rest: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return `loss(network(x), *rest)`, and `scale` times its gradients as one vector. A CUDA graph can hold it."""
    # Leaves of its own keep the capture apart from the hooks and streams of the real parameters.
    leaves = {name: weight.detach().requires_grad_() for name, weight in trained.items()}
    with torch.enable_grad():
        scaled = (value := loss(torch.func.functional_call(network, leaves, (x,)), *rest)) * scale
    with torch.autocast(x.device.type, enabled=False):
        gradients = torch.autograd.grad(scaled, [*leaves.values()])
    return value.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def as_input(network: nn.Module, x: Tensor) -> Tensor:
    """Return x in the weights' type, but in at least float32 if it may hold a code or a day, which would be rounded."""
    dtype = next(network.parameters()).dtype  # DeepSpeed changes that without telling the module.
    is_exact = isinstance(network, TabularKAN) and network.derive is not None
    return x.to(torch.promote_types(dtype, torch.float32) if is_exact else dtype)


def make_optimizer(
    weights: Iterable[nn.Parameter],
    options: KANOptions,
    usual: Defaults,
    workers: int = 1,
    *,
    fused: bool = True,
    agree: Callable[[Tensor], Any] | None = None,
) -> torch.optim.AdamW:
    """Return SOAP or AdamW, at the peak learning rate. `fused` is for AdamW, and `agree` for SOAP."""
    trained = [weight for weight in weights if weight.requires_grad]
    settings: dict[str, Any] = {
        "lr": usual.rate_for(workers) if options.learning_rate is None else options.learning_rate,
        "betas": BETAS if options.recipe == "tabular" else (0.9, 0.999),
        "weight_decay": usual.weight_decay if options.weight_decay is None else options.weight_decay,
    }
    if options.uses_soap:
        return SOAP(trained, **settings, agree=agree)
    return torch.optim.AdamW(trained, **settings, fused=fused)


def rate_factor(steps: int, progress: float) -> float:
    """Return the share of the peak learning rate: a short warm-up, then a cosine down to a fiftieth at `progress` 1."""
    cosine = (1 + math.cos(math.pi * min(progress, 1.0))) / 2
    warmth = max((steps + 1) / _WARM_UP_STEPS, progress / _LONGEST_WARM_UP)
    return min(1.0, warmth) * (_FINAL_RATE + (1 - _FINAL_RATE) * cosine)


class WeightAverage:
    """A moving average of the weights (Polyak and Juditsky, 1992), over about the latest eighth of the steps.

    At a high learning rate each snapshot is noisy, and the best of many noisy scores is partly luck.
    `resumed` are the weights that a checkpoint's average was following, from which the module then carries on
    at step `start`.
    """

    def __init__(self, module: nn.Module, resumed: dict[str, Tensor] | None, start: int = 0) -> None:
        self._latest: float = start - 1
        self._weights = dict(module.named_parameters())
        self._others = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._shown = False
        if resumed is not None:
            module.load_state_dict(resumed, strict=False)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._others.values()]

    def update(self, step: float) -> None:
        """Take in the weights after `step`, counted from 0. They stand for any steps that were left out too."""
        if share := self.count_step(step):
            self.move(share)

    def count_step(self, step: float) -> float:
        """Return the share of the average that the weights after `step` are to take."""
        if step <= self._latest:
            return 0.0
        # One step keeps step / (step + windows) of the average, and the product over several telescopes to this.
        kept = math.prod((self._latest + each) / (step + each) for each in range(1, _WINDOWS + 1))
        self._latest = step
        return 1 - kept

    @torch.no_grad()
    def move(self, share: float | Tensor) -> None:
        trained = [name for name, weight in self._weights.items() if weight.requires_grad]
        averages, weights = ([held[name] for name in trained] for held in (self._others, self._weights))
        if isinstance(share, Tensor):
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight, share.to(average.dtype))
        else:
            lerp_each(averages, weights, share)

    @torch.no_grad()
    def show(self, average: bool) -> None:
        """Put the average in the module, or the weights that are trained. They stay where a CUDA graph expects them."""
        if average != self._shown:
            for name, weight in self._weights.items():
                earlier = weight.clone()
                weight.copy_(self._others[name])
                self._others[name].copy_(earlier)
        self._shown = average

    def store(self, state_dict: dict[str, Any]) -> dict[str, Tensor]:
        """Put the average in `state_dict`, and return the weights that are trained."""
        if self._shown:
            return dict(self._others)
        state_dict.update(self._others)
        return {name: weight.detach() for name, weight in self._weights.items()}
