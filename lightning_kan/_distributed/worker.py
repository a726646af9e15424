"""One process's part in an asynchronous fit, from its connection to the server to the final weights."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.optim import Optimizer

from lightning_kan._core.buffers import count_rows
from lightning_kan._core.protocols import AsyncWorker
from lightning_kan._core.scaling import JobReport
from lightning_kan._distributed.batches.feed import Feed
from lightning_kan._distributed.batches.ledger import Undone
from lightning_kan._distributed.batches.order import seed_generators
from lightning_kan._distributed.batches.position import DataPosition
from lightning_kan._distributed.exchange.client import Client, ServerGoneError
from lightning_kan._distributed.exchange.rules import Rule
from lightning_kan._distributed.exchange.server import Server
from lightning_kan._distributed.exchange.synchronizer import Synchronizer
from lightning_kan._distributed.exchange.vectors import read_state, write_state
from lightning_kan._distributed.launch.launcher import Links, flush_output
from lightning_kan._distributed.membership import WorkerError
from lightning_kan._lightning.loops import install_async_loops
from lightning_kan._lightning.trainer import callbacks, last_saved_step


class Worker:
    """A process that trains under `kan_ps`. Alone it needs no server, and only keeps its position in the data.

    The trainer runs the asynchronous loops for it until `stack` closes.
    """

    client: Client | None = None

    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        self.loop = install_async_loops(trainer, self, stack)
        self.feed: Feed | None = None
        """From `start` to the end of training."""
        self.final_position: DataPosition | None = None
        self._trainer = trainer

    def start(self, seed: int) -> Feed:
        """Take the seed that all workers share."""
        self.feed = Feed(self.loop, seed)
        return self.feed

    def position(self) -> DataPosition | None:
        return self.final_position if self.feed is None else self.feed.position(self._undone())

    def before_batch(self, batch: Any) -> None:
        if self.feed is not None and self.feed.epochs is not None:
            self.feed.epochs.begin_batch()

    def after_batch(self) -> None:
        pass

    @contextmanager
    def training(self) -> Iterator[None]:
        feed = self.feed or self.start(torch.initial_seed())  # Lightning's tuners run the loop several times in a fit.
        with ExitStack() as stack:
            feed.begin(self.client, stack)
            stack.callback(self._leave_training)
            yield

    def end_training(self) -> None:
        pass

    def _undone(self) -> Undone | None:
        return None

    def _leave_training(self) -> None:
        self.final_position = self.position()
        self.feed = self.loop.epochs = None


class ConnectedWorker(Worker, AsyncWorker):
    """A worker among several: its connection, its exchanges of weights and its batches. Rank 0 has the `server`.

    All ranks wait for each other while they start, and once more for the final weights, but never in between.
    """

    client: Client

    def __init__(
        self, trainer: Trainer, stack: ExitStack, client: Client, server: Server | None, rule: type[Rule], every: int
    ) -> None:
        super().__init__(trainer, stack)
        self.client, self.server = client, server
        self.starting = True
        self.synchronizer: Synchronizer | None = None
        """During training."""
        self._rule, self._sync_every = rule, every
        self._seconds_exchanging = 0.0
        self._epoch: int | None = None
        self._undone_in_module: Undone | None = None
        self._wound_down = False

    # The loop.

    @contextmanager
    def training(self) -> Iterator[None]:
        trainer, module = self._trainer, self._trainer.lightning_module
        self.synchronizer = Synchronizer(self.client, module, trainer.optimizers, self._rule, self._sync_every)
        if self.server is not None:
            self.server.begin(self._rule(self.synchronizer.vector.read(), trainer.world_size))
        else:
            # Rank 0's scores are the logged ones, so its early stopping decides for all.
            callbacks(trainer)[:] = [each for each in callbacks(trainer) if not isinstance(each, EarlyStopping)]
            torch.manual_seed(seed_generators(self._feed.seed, trainer.global_step, trainer.global_rank))
        self._copy_rank_zero_state()
        self.starting = False
        with super().training():
            try:
                yield
            except (KeyboardInterrupt, SIGTERMException):
                if self.synchronizer is not None and self.server is not None:
                    self._wind_down()
                raise
            except WorkerError:  # As when SIGTERM to another rank leaves fewer than `min_workers`.
                if self.synchronizer is not None and self.server is not None and self.server.version:
                    self._wind_down()
                raise

    def before_batch(self, batch: Any) -> None:
        super().before_batch(batch)
        trainer, sync, began = self._trainer, self._sync, time.perf_counter()
        self.client.check()
        sync.trained, sync.stop = self._feed.trained(), trainer.should_stop
        sync.between_steps(send_early=self._epoch not in (None, trainer.current_epoch))
        if (epochs := self._feed.epochs) is not None:
            epochs.reached = max(epochs.reached, sync.reached)
        self.client.show_life()
        trainer.should_stop |= self.client.heard_stop
        sync.rows += count_rows(batch)
        self._epoch = trainer.current_epoch
        self._seconds_exchanging += time.perf_counter() - began

    def after_batch(self) -> None:
        self._trainer.should_stop |= self.client.heard_stop  # A hook may have assigned False on this rank.

    def end_training(self) -> None:
        """Wait until all the job's batches are done, taking on any that are left. Then hold the final weights."""
        epochs, last_step = self._feed.epochs, self._trainer.global_step
        while self._hand_in(willing=epochs is not None and not self.loop.is_stopping):
            assert epochs is not None
            epochs.mop_up()
        if self.server is not None:
            if self.server.version == 0 and any(worker.refused for worker in self.report().workers):
                raise WorkerError("every update held NaN or infinity, so nothing was learnt: check the data and rate")
            self._take_server_state()
        self._copy_rank_zero_state()
        self._leave_training()
        if self.server is not None:
            _rewrite_unscored_checkpoints(self._trainer, last_step)

    # `AsyncWorker`, which documents these.

    def before_step(self, optimizer: Optimizer, scale: Tensor | float) -> None:
        if self._sync.gradients is not None:
            self._sync.gradients.before_step(optimizer, scale)
        self._sync.steps += 1

    def report(self) -> JobReport:
        return self._server.report()

    def share_seconds(self, seconds: dict[str, float]) -> None:
        self._sync.seconds = seconds | {"exchange": self._seconds_exchanging}

    def server_version(self) -> int:
        return self._server.version

    @contextmanager
    def server_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            if (sync := self.synchronizer) is not None:  # After training, the module holds them already.
                stack.callback(setattr, self, "_undone_in_module", None)
                stack.callback(sync.vector.write, sync.vector.snapshot())
                self._take_server_state()
            yield

    def workers_lost(self) -> int:
        return self._server.lost

    def has_wound_down(self) -> bool:
        return self._wound_down

    def ask_for_requeue(self) -> None:
        self.client.ask({"ask": "requeue"})

    def is_asked_to_requeue(self) -> bool:
        return self._server.is_asked_to_requeue

    def announce(self, news: Any) -> None:
        self._server.announce(news)

    def take_news(self) -> list[Any]:
        return [] if self.synchronizer is None else self.synchronizer.take_news()

    @property
    def _feed(self) -> Feed:
        assert self.feed is not None, "training is over"
        return self.feed

    @property
    def _sync(self) -> Synchronizer:
        assert self.synchronizer is not None, "there are exchanges only during training"
        return self.synchronizer

    @property
    def _server(self) -> Server:
        assert self.server is not None, "only rank 0 has the server"
        return self.server

    def _undone(self) -> Undone | None:
        """On rank 0, return the batches that the module's present weights have not been trained on."""
        if self.server is None or self.synchronizer is None or self._undone_in_module is not None:
            return self._undone_in_module
        return self.server.state(self._feed.trained())[1]

    def _leave_training(self) -> None:
        super()._leave_training()
        self.synchronizer = None

    def _wind_down(self) -> None:
        """On rank 0 of a fit cut short: collect the work of all who answer soon, and hold the server's weights."""
        self._server.interrupt()
        self.client.check = lambda: None
        with suppress(ServerGoneError):
            self._hand_in(willing=False)
        self._take_server_state()
        self._wound_down = True

    def _hand_in(self, *, willing: bool) -> bool:
        self._sync.trained, self._sync.stop = self._feed.trained(), self._trainer.should_stop
        return self._sync.finish(willing=willing)

    def _take_server_state(self) -> None:
        weights, self._undone_in_module = self._server.state()
        self._sync.vector.write(weights)

    def _copy_rank_zero_state(self) -> None:
        module, leading = self._trainer.lightning_module, self.server is not None
        state = self.client.broadcast_block(read_state(module) if leading else None)
        if not leading:
            write_state(module, state)


@contextmanager
def connected(
    trainer: Trainer, links: Links, timeout: float, min_workers: int
) -> Iterator[tuple[Client, Server | None]]:
    """Yield this rank's client, and on rank 0 the server. Any other rank tells the server how the block ended."""

    def check() -> None:
        if trainer.received_sigterm:  # First, since the same signal may have ended the other workers.
            raise SIGTERMException
        if server is not None:
            server.raise_if_failed()

    with closing(Client(links.own, trainer.global_rank, timeout)) as client:
        server, client.check = None, check
        if links.to_ranks:
            with closing(
                server := Server(links.to_ranks, timeout=timeout, min_workers=min_workers, on_drop=links.kill)
            ):
                yield client, server
                server.wait_until_others_leave()
            return
        try:
            yield client, None
        except (ServerGoneError, SIGTERMException):
            raise
        except (Exception, SystemExit):
            flush_output()
            client.leave(traceback.format_exc())
            raise
        flush_output()
        client.leave()


def _rewrite_unscored_checkpoints(trainer: Trainer, last_step: int) -> None:
    """Put the final average where a stock `ModelCheckpoint` has saved rank 0's own last step with no score."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and last_saved_step(callback) >= last_step:
            for path in {callback.last_model_path, callback.best_model_path if callback.monitor is None else ""}:
                if path and not os.path.islink(path):
                    trainer.save_checkpoint(path, weights_only=callback.save_weights_only)
