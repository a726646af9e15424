"""The gradient half of the ensemble mode."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kan._distributed.exchange.vectors import ModuleVector


class GradientBlend:
    """Keep the mean of this worker's recent gradients, and blend the server's mean into the next step.

    Sparse and complex gradients are neither sent nor blended; their weights are averaged like any others.
    """

    def __init__(self, vector: ModuleVector) -> None:
        self._vector = vector
        self._sums: dict[Tensor, tuple[Tensor, int]] = {}
        self._received: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, loss_scale: float | Tensor) -> None:
        """Call between the backward pass and the step, while the gradients are `loss_scale` times their true size."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None or gradient.is_sparse or gradient.is_complex():
                    continue
                total, count = self._sums.get(parameter) or (torch.zeros_like(gradient), 0)
                self._sums[parameter] = total.add_(gradient / loss_scale), count + 1
                if (received := self._received.pop(parameter, None)) is not None:
                    gradient.lerp_((received * loss_scale).to(gradient), 0.5)

    def take_mean(self) -> Tensor:
        """Return the mean of this worker's own gradients since the last call."""
        mean = self._vector.zeros()
        for tensor, part in self._vector.parts(mean):
            if tensor in self._sums:
                total, count = self._sums[tensor]
                part.copy_(total).div_(count)
        self._sums.clear()
        return mean

    def receive(self, gradient: Tensor) -> None:
        self._received = dict(self._vector.parts(gradient))
