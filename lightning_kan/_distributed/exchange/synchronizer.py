"""A worker's side of the exchange. Until `finish`, nothing here waits."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kan._distributed.exchange.client import Client, RoundTrip
from lightning_kan._distributed.exchange.rules import Rule, Vector
from lightning_kan._distributed.exchange.vectors import ModuleVector, Staging

Reply = tuple[dict[str, Any], list[Tensor]]


class Synchronizer:
    """Sends a module's weights to the server every `sync_every` steps, and takes each reply in when it has come.

    One request is under way at a time. An exchange that falls due meanwhile is put off, never waited for.
    """

    def __init__(
        self, client: Client, module: nn.Module, optimizers: Sequence[Optimizer], rule: type[Rule], sync_every: int
    ) -> None:
        self.vector = ModuleVector(module)
        self.gradients = GradientBlend(self.vector) if rule.shares_gradients else None
        self.steps = 0
        self.rows = 0
        self.trained = 0
        """How many of its claims are in this worker's weights."""
        self.seconds: dict[str, float] = {}
        self.stop = False
        """Whether this worker asks all to stop."""
        self.reached = 0
        """How far the whole job had got when this worker last had to start again from the server's weights."""
        self._news: list[Any] = []
        self._news_taken = 0
        self._client = client
        self._staging = Staging(self.vector.device)
        self._optimizers = optimizers
        self._blend = rule.blend
        self._sync_every = sync_every
        self._sent_at = 0
        self._due = False
        self._under_way: tuple[Tensor, Future[Reply]] | None = None

    def between_steps(self, *, send_early: bool = False) -> None:
        """Take in a reply if one has come, and send the weights if they are due."""
        self._due |= self.steps - self._sent_at >= (1 if send_early else self._sync_every)
        if self._under_way is not None and self._under_way[1].done():
            self._take_reply()
        if self._due and self._under_way is None:
            self._send()
            self._sent_at, self._due = self.steps, False

    def finish(self, *, willing: bool) -> bool:
        """Hand in the last steps, and wait until every other worker has finished or been lost.

        Returns True sooner, with the server's weights loaded, if the worker is `willing` and batches are left over.
        """
        if self._under_way is not None:
            self._take_reply()
        # A worker that has learnt nothing new sends nothing: its old weights would only pull the average back.
        blocks = [self.vector.read()] if self.steps > self._sent_at else []
        self._sent_at, self._due = self.steps, False
        reply = self._client.wait(self._client.ask(self._header("finish") | {"willing": willing}, blocks))
        if reply.blocks:
            self._start_again(self.vector.view(reply.blocks[0]))
        return bool(reply.blocks)

    def take_news(self) -> list[Any]:
        news, self._news_taken = self._news[self._news_taken :], len(self._news)
        return news

    def _header(self, ask: str) -> dict[str, Any]:
        work = {"steps": self.steps, "rows": self.rows, "trained": self.trained, "seconds": self.seconds}
        return {"ask": ask, "stop": self.stop, "heard": len(self._news), **work}

    def _send(self) -> None:
        sent, header = self.vector.snapshot(), self._header("exchange")
        on_the_host = self._staging.download([sent] if self.gradients is None else [sent, self.gradients.take_mean()])

        def exchange(round_trip: RoundTrip) -> Reply:
            reply = round_trip(header, on_the_host())
            return reply.header, self._staging.upload([*map(self.vector.view, reply.blocks)])

        self._under_way = sent, self._client.converse(exchange)

    def _take_reply(self) -> None:
        assert self._under_way is not None
        sent, future = self._under_way
        header, blocks = self._client.wait(future)
        self._under_way = None
        self._staging.adopt(blocks)
        weights, *gradients = blocks
        self._news += header["news"]
        if header["start_again"]:
            self.reached = header["reached"]
            self._start_again(weights)
            return
        self.vector.move(sent, weights, self._blend)
        if self.gradients is not None and gradients:
            self.gradients.receive(gradients[0])

    def _start_again(self, weights: Tensor | Vector) -> None:
        self.vector.write(weights)
        self._sent_at, self._due = self.steps, False
        for optimizer in self._optimizers:
            optimizer.zero_grad()
            # A NaN left in a momentum buffer would spoil the new weights at the next step.
            for state in optimizer.state.values():
                for value in state.values():
                    if isinstance(value, torch.Tensor) and value.is_floating_point():
                        value.nan_to_num_(0.0, 0.0, 0.0)


class GradientBlend:
    """The ensemble mode's gradients: it sends this worker's recent mean, and blends the server's into the next step.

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
