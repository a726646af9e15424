"""What keeps a GPU busy during a fit of our models: the host never waits for the step that it has just queued."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_kan._core.streams import uploaded
from lightning_kan._lightning import tracking
from lightning_kan._lightning.patches import before_transfers
from lightning_kan._lightning.trainer import datamodule, steps_between_logs
from lightning_kan.kan import GraphedStep
from lightning_kan.models.step import loss_and_gradients

_BATCHES_AHEAD = 8  # Two launches of several steps.


def prefetching(trainer: Trainer, check: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Copy each batch from pinned memory on a stream of its own, while earlier steps are still running.

    `check` sees each training batch while it is on the host.
    """
    owners = filter(None, (trainer.lightning_module, datamodule(trainer)))
    hooked = any(is_overridden("transfer_batch_to_device", owner) for owner in owners)
    device, steps = trainer.lightning_module.device, deque[torch.cuda.Event]()

    def prepare(batch: Any) -> Any:
        if trainer.training:
            check(batch)
        # A host that ran ahead without limit would fill the memory with batches.
        steps.append(torch.cuda.current_stream(device).record_event())
        if len(steps) > _BATCHES_AHEAD:
            steps.popleft().synchronize()
        return batch if hooked else apply_to_collection(batch, Tensor, uploaded, device)

    return before_transfers(trainer, prepare)


class LateLoss:
    """Logs `train/loss` at its own step once it has reached the host. Lightning would wait for it."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._under_way: deque[tuple[int, int, Tensor, torch.cuda.Event]] = deque()
        self._last_step = -1

    def add(self, loss: Tensor) -> None:
        trainer, step = self._trainer, self._trainer.global_step
        self.deliver(wait=False)
        if step != self._last_step and (every := steps_between_logs(trainer)) and (step + 1) % every == 0:
            value, self._last_step = loss.detach().to("cpu", non_blocking=True), step
            self._under_way.append((step, trainer.current_epoch, value, torch.cuda.current_stream().record_event()))

    def deliver(self, *, wait: bool) -> None:
        while self._under_way and (wait or self._under_way[0][3].query()):
            step, epoch, value, arrived = self._under_way.popleft()
            arrived.synchronize()
            self._trainer.progress_bar_metrics["train/loss"] = loss = float(value)
            tracking.record_scores(self._trainer, {"train/loss": loss, "epoch": epoch}, step, save=True)


class GraphedLoss:
    """`loss(network(x), *rest)` and its gradients as one CUDA graph, behind an ordinary differentiable result.

    Lightning therefore still does the accumulating, clipping, scaling and stepping, under any strategy.
    """

    def __init__(self, network: nn.Module, loss: Callable[..., Tensor], scaler: torch.amp.GradScaler | None) -> None:
        self._network, self._loss, self._scaler = network, loss, scaler
        self._trained: dict[str, nn.Parameter] = {}
        self.step = GraphedStep(self._loss_and_gradients)

    def __call__(self, x: Tensor, *rest: Tensor) -> Tensor:
        trained = {name: weight for name, weight in self._network.named_parameters() if weight.requires_grad}
        if trained.keys() != self._trained.keys():  # Fine-tuning freezes and thaws weights along the way.
            self._trained, self.step = trained, GraphedStep(self._loss_and_gradients)
        # float16 gradients must be scaled already as they are made.
        scale = torch.ones((), device=x.device)
        scale = scale if self._scaler is None else self._scaler.scale(scale)
        loss, gradients = self.step(scale, x, *rest)
        result: Tensor = _Precomputed.apply(loss, gradients / scale, *trained.values())
        return result

    def _loss_and_gradients(self, scale: Tensor, x: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        return loss_and_gradients(self._network, self._loss, self._trained, scale, x, *rest)


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Tensor, *weights: Tensor) -> Tensor:
        ctx.gradients, ctx.shapes = gradients, [weight.shape for weight in weights]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *loss_grad: Tensor) -> Sequence[Tensor | None]:
        parts = (ctx.gradients * loss_grad[0]).split([shape.numel() for shape in ctx.shapes])
        return None, None, *(part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True))
