"""The "gradient" mode on a worker, whose optimiser hands its gradients over and takes no step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kan._distributed.exchange.client import Client
from lightning_kan._distributed.exchange.stepping import stepped_by
from lightning_kan._distributed.exchange.synchronizer import Synchronizer
from lightning_kan._distributed.exchange.vectors import ModuleVector, as_real

_ADVICE = 'use mode="running"'


class GradientSynchronizer(Synchronizer):
    """Sends the sum of the gradients since the last exchange, and takes the server's weights in place of its own.

    Through shared memory a reply takes a small part of a step, and a CPU worker waits for it, since its next gradient
    is then fresher. Any other worker goes on, and adds up its gradients until the reply has come.
    """

    def __init__(self, client: Client, module: nn.Module, optimizers: Sequence[Optimizer], sync_every: int) -> None:
        (optimizer,) = optimizers
        self._stepped = stepped = stepped_by(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(f"LBFGS evaluates the loss itself, which the server cannot do: {_ADVICE}")
        if any(weight.is_complex() for weight in stepped) or not {*stepped} <= {*module.parameters()}:
            raise ValueError(f"the server steps only real-valued parameters of the module: {_ADVICE}")
        super().__init__(client, ModuleVector(module, first=stepped), optimizers, sync_every)
        self._waits = client.is_local and self.vector.device.type == "cpu"
        # One is filled while the other is under way.
        sums = self.vector.zeros(), self.vector.zeros()
        self._sums = [(each, [part for _, part in self.vector.parts(each)]) for each in sums]
        self._count, self._unused = 0, set(range(len(stepped)))
        self._settings: dict[str, Any] = {"progress": -1, "settings": []}
        self._hook = optimizer.register_step_pre_hook(self._in_place_of_a_step)

    def close(self) -> None:
        self._hook.remove()

    def _in_place_of_a_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Take the gradients once they are clipped and final. An optimiser leaves a weight that has none alone."""
        closure: Callable[[], Any] | None = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        if closure is None:
            return self._collect(optimizer)

        def closure_then_collect() -> Any:
            loss = closure()
            self._collect(optimizer)
            return loss

        return arguments[:1], keywords | {"closure": closure_then_collect}

    @torch.no_grad()
    def _collect(self, optimizer: Optimizer) -> None:
        if len(stepped_by(optimizer)) != len(self._stepped):
            raise ValueError(f"the server's optimiser cannot be given more parameters during a fit: {_ADVICE}")
        scale = getattr(optimizer, "grad_scale", None)  # A loss scaler leaves it to a fused optimiser to unscale.
        has_any = False
        for number, (weight, total) in enumerate(zip(self._stepped, self._sums[0][1], strict=False)):
            if (gradient := weight.grad) is None:
                continue
            if gradient.is_sparse:
                raise ValueError(f"sparse gradients cannot be sent to the server: {_ADVICE}")
            gradient = gradient if scale is None else gradient / scale
            if number in self._unused:
                total.copy_(gradient)
                self._unused.remove(number)
            else:
                total.add_(gradient.to(total.device))
            weight.grad, has_any = None, True
        self._count += has_any
        settings = [{name: _plain(value) for name, value in group.items()} for group in optimizer.param_groups]
        numbers = [{name: value for name, value in group.items() if value is not None} for group in settings]
        self._settings = {"progress": self.progress, "settings": numbers}

    @torch.no_grad()
    def _update(self) -> tuple[list[Tensor], dict[str, Any]]:
        (vector, parts), length = self._sums[0], len(self._stepped)
        for number in self._unused:
            parts[number].zero_()
        for tensor, part in zip(self.vector.tensors[length:], parts[length:], strict=True):
            part.copy_(as_real(tensor))
        header = {"gradients": self._count, "unused": sorted(self._unused), **self._settings}
        self._count, self._unused = 0, set(range(length))
        self._sums.reverse()
        return [vector], header

    def _take(self, sent: Tensor, reply: list[Tensor]) -> None:
        self.vector.write(reply[0])


def _plain(value: Any) -> Any:
    """Return a setting that a scheduler may change, such as `lr` or `betas`, as JSON holds it, and otherwise None."""
    if isinstance(value, tuple):
        return None if None in (each := [*map(_plain, value)]) else each
    if isinstance(value, Tensor):
        return value.item() if value.ndim == 0 else None
    return float(value) if isinstance(value, float) else None
