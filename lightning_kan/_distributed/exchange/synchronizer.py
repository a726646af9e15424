"""A worker's side of the exchange."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kan._distributed.exchange.client import Client, RoundTrip
from lightning_kan._distributed.exchange.rules import Rule, Vector
from lightning_kan._distributed.exchange.vectors import ModuleVector, Staging
from lightning_kan._distributed.transport.link import Message

Reply = tuple[dict[str, Any], list[Tensor]]


class Synchronizer(ABC):
    """Sends an update to the server every `sync_every` steps, and takes each reply in when it has come.

    One request is under way at a time. An exchange that falls due meanwhile is put off.
    """

    def __init__(self, client: Client, vector: ModuleVector, optimizers: Sequence[Optimizer], sync_every: int) -> None:
        self.vector = vector
        self.steps = 0
        self.rows = 0
        self.trained = 0
        """How many of its claims it has stepped on."""
        self.progress = 0
        """How far its schedulers are."""
        self.seconds: dict[str, float] = {}
        self.stop = False
        """Whether this worker asks all to stop."""
        self.reached = 0
        """How far the whole job had got when this worker last had to start again from the server's weights."""
        self.is_finishing = False
        self._news: list[Any] = []
        self._news_taken = 0
        self._client = client
        self._staging = Staging(self.vector.device)
        self._optimizers = optimizers
        self._sync_every = sync_every
        self._sent_at = 0
        self._due = self._waits = False
        self._under_way: tuple[Tensor, Future[Reply]] | None = None

    @abstractmethod
    def _update(self) -> tuple[list[Tensor], dict[str, Any]]:
        """Return the vectors to send, and what the server must know about them."""

    @abstractmethod
    def _take(self, sent: Tensor, reply: list[Tensor]) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Leave the optimisers as they were."""

    def before_step(self, optimizer: Optimizer, loss_scale: float | Tensor) -> None:
        """Call between the backward pass and the step, while the gradients are `loss_scale` times their true size."""
        self.steps += 1

    def between_steps(self, *, send_early: bool = False) -> None:
        """Take in a reply if one has come, and send an update if it is due."""
        self._due |= self.steps - self._sent_at >= (1 if send_early else self._sync_every)
        if self._under_way is not None and self._under_way[1].done():
            self._take_reply()
        if self._due and self._under_way is None:
            self._send()
            self._sent_at, self._due = self.steps, False
            if self._waits:
                self._take_reply()

    def enter(self) -> float | None:
        """Take a late worker's place and the server's weights. Return the job's seconds so far, unless it is ending."""
        header, blocks = self._client.wait(self._client.main.ask({"ask": "enter"}))
        for block in blocks:
            self.vector.write(self.vector.view(block))
        return header.get("seconds")

    def finish(self, *, willing: bool) -> bool:
        """Hand in the last steps, and wait until every other worker has finished or been lost.

        Returns True sooner, with the server's weights loaded, if the worker is `willing` and batches are left over.
        """
        reply = self._client.wait(self._hand_in("finish", willing=willing))
        self.is_finishing = False
        if reply.blocks:
            self._start_again(self.vector.view(reply.blocks[0]))
        return bool(reply.blocks)

    def quit(self) -> None:
        """Hand in the last steps, and leave the job to the others."""
        self._hand_in("quit").exception()

    def take_news(self) -> list[Any]:
        news, self._news_taken = self._news[self._news_taken :], len(self._news)
        return news

    def _hand_in(self, ask: str, **details: Any) -> Future[Message]:
        if self._under_way is not None:
            self._take_reply()
        # A claim that is still under way must not come after the server has taken this worker's batches back.
        self._client.wait(self._client.claims.ask({"ask": "alive"}))
        # A worker that has learnt nothing new sends nothing: its old weights would only pull the average back.
        vectors, about = self._update() if self.steps > self._sent_at else ([], {})
        self._sent_at, self._due, self.is_finishing = self.steps, False, True
        blocks = [vector.cpu().numpy() for vector in vectors[:1]]
        return self._client.main.ask(self._header(ask) | about | details, blocks)

    def _header(self, ask: str) -> dict[str, Any]:
        work = {"steps": self.steps, "rows": self.rows, "trained": self.trained, "seconds": self.seconds}
        return {"ask": ask, "stop": self.stop, "heard": len(self._news), **work}

    def _send(self) -> None:
        vectors, about = self._update()
        header, on_the_host = self._header("exchange") | about, self._staging.download(vectors)

        def exchange(round_trip: RoundTrip) -> Reply:
            reply = round_trip(header, on_the_host())
            return reply.header, self._staging.upload([*map(self.vector.view, reply.blocks)])

        self._under_way = vectors[0], self._client.main.converse(exchange)

    def _take_reply(self) -> None:
        assert self._under_way is not None
        sent, future = self._under_way
        header, blocks = self._client.wait(future)
        self._under_way = None
        self._staging.adopt(blocks)
        self._news += header["news"]
        if header["start_again"]:
            self.reached = header["reached"]
            self._start_again(blocks[0])
        else:
            self._take(sent, blocks)

    def _start_again(self, weights: Tensor | Vector) -> None:
        self.vector.write(weights)
        for optimizer in self._optimizers:
            optimizer.zero_grad()
            # A NaN left in a momentum buffer would spoil the new weights at the next step.
            for state in optimizer.state.values():
                for value in state.values():
                    if isinstance(value, torch.Tensor) and value.is_floating_point():
                        value.nan_to_num_(0.0, 0.0, 0.0)


class WeightSynchronizer(Synchronizer):
    """Sends the weights, for the server to average by a rule. Until `finish`, it never waits."""

    def __init__(
        self, client: Client, module: nn.Module, optimizers: Sequence[Optimizer], sync_every: int, rule: type[Rule]
    ) -> None:
        super().__init__(client, ModuleVector(module), optimizers, sync_every)
        self._gradients = GradientBlend(self.vector) if rule.shares_gradients else None
        self._blend = rule.blend

    def before_step(self, optimizer: Optimizer, loss_scale: float | Tensor) -> None:
        super().before_step(optimizer, loss_scale)
        if self._gradients is not None:
            self._gradients.before_step(optimizer, loss_scale)

    def _update(self) -> tuple[list[Tensor], dict[str, Any]]:
        return [self.vector.snapshot(), *([] if self._gradients is None else [self._gradients.take_mean()])], {}

    def _take(self, sent: Tensor, reply: list[Tensor]) -> None:
        weights, *gradients = reply
        self.vector.move(sent, weights, self._blend)
        if self._gradients is not None and gradients:
            self._gradients.receive(gradients[0].clone())  # The next reply may come before it is used.

    def _start_again(self, weights: Tensor | Vector) -> None:
        super()._start_again(weights)
        self._sent_at, self._due = self.steps, False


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
