"""One rank's part in a job of several workers, from the start of training to the final weights."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping

from lightning_kan._core.protocols import count_rows
from lightning_kan._distributed.batches.feed import Feed
from lightning_kan._distributed.batches.ledger import Undone
from lightning_kan._distributed.batches.order import seed_generators
from lightning_kan._distributed.exchange.client import Client, ServerGoneError
from lightning_kan._distributed.exchange.rules import Rule
from lightning_kan._distributed.exchange.server import Server
from lightning_kan._distributed.exchange.synchronizer import Exchange
from lightning_kan._distributed.exchange.vectors import read_state, write_state
from lightning_kan._distributed.membership import WorkerError
from lightning_kan._lightning import internals


class Participant:
    """Creating one is the last thing for which all ranks wait before training. `server` is None except on rank 0."""

    def __init__(
        self, trainer: Trainer, client: Client, server: Server | None, feed: Feed, rule: type[Rule], sync_every: int
    ) -> None:
        self.exchange = Exchange(client, trainer.lightning_module, trainer.optimizers, rule, sync_every)
        self.seconds_exchanging = 0.0
        self._trainer = trainer
        self._client = client
        self._server = server
        self._feed = feed
        self._epoch: int | None = None
        self._news_taken = 0
        self._undone_in_module: Undone | None = None
        if server is not None:
            server.begin(rule(self.exchange.vector.read(), trainer.world_size))
        else:
            # Rank 0's scores are the logged ones, so its early stopping decides for all.
            callbacks = internals.callbacks(trainer)
            callbacks[:] = [callback for callback in callbacks if not isinstance(callback, EarlyStopping)]
            torch.manual_seed(seed_generators(feed.seed, trainer.global_step, trainer.global_rank))
        self._copy_rank_zero_state()

    def before_batch(self, batch: Any) -> None:
        trainer, exchange, began = self._trainer, self.exchange, time.perf_counter()
        self._client.check()
        exchange.trained, exchange.stop = self._feed.trained(), trainer.should_stop
        exchange.between_steps(send_early=self._epoch not in (None, trainer.current_epoch))
        if (epochs := self._feed.epochs) is not None:
            epochs.reached = max(epochs.reached, exchange.reached)
        self._client.show_life()
        self.heed_stop()
        exchange.rows += count_rows(batch)
        self._epoch = trainer.current_epoch
        self.seconds_exchanging += time.perf_counter() - began

    def heed_stop(self) -> None:
        """Call after a batch too, since a hook may assign False to `should_stop` on this rank."""
        self._trainer.should_stop |= self._client.heard_stop

    def finish(self) -> None:
        """Wait until all the job's batches are done, taking on any that are left. Then hold the final weights."""
        epochs = self._feed.epochs
        while self._hand_in(willing=epochs is not None and not internals.is_stopping(self._trainer)):
            assert epochs is not None
            epochs.mop_up()
        if (server := self._server) is not None:
            if server.version == 0 and any(worker.refused for worker in server.report().workers):
                raise WorkerError("every update held NaN or infinity, so nothing was learnt: check the data and rate")
            self._take_server_state()
        self._copy_rank_zero_state()

    def wind_down(self) -> None:
        """On rank 0 after Ctrl-C or SIGTERM: collect the work of all who answer soon, and hold the server's weights."""
        assert self._server is not None
        self._server.interrupt()
        self._client.check = lambda: None
        with contextlib.suppress(ServerGoneError):
            self._hand_in(willing=False)
        self._take_server_state()

    @contextlib.contextmanager
    def server_weights(self) -> Iterator[None]:
        own = self.exchange.vector.snapshot()
        try:
            self._take_server_state()
            yield
        finally:
            self.exchange.vector.write(own)
            self._undone_in_module = None

    def undone(self) -> Undone | None:
        """On rank 0, return the batches that the module's present weights have not been trained on."""
        if self._server is None or self._undone_in_module is not None:
            return self._undone_in_module
        return self._server.state(self._feed.trained())[1]

    def take_news(self) -> list[Any]:
        news = self.exchange.news[self._news_taken :]
        self._news_taken += len(news)
        return news

    def _hand_in(self, *, willing: bool) -> bool:
        self.exchange.trained, self.exchange.stop = self._feed.trained(), self._trainer.should_stop
        return self.exchange.finish(willing=willing)

    def _take_server_state(self) -> None:
        assert self._server is not None
        weights, self._undone_in_module = self._server.state()
        self.exchange.vector.write(weights)

    def _copy_rank_zero_state(self) -> None:
        module, leading = self._trainer.lightning_module, self._server is not None
        state = self._client.broadcast_block(read_state(module) if leading else None)
        if not leading:
            write_state(module, state)
