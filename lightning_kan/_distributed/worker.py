"""One process's part in an asynchronous fit, from its connection to the server to the final weights."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.optim import Optimizer

from lightning_kan._core.buffers import count_rows
from lightning_kan._core.protocols import AsyncWorker, TunedForWorkers, implements
from lightning_kan._core.scaling import JobReport
from lightning_kan._distributed.batches.feed import Feed
from lightning_kan._distributed.batches.ledger import Undone
from lightning_kan._distributed.batches.order import seed_generators
from lightning_kan._distributed.batches.position import DataPosition
from lightning_kan._distributed.exchange.client import Client, ServerGoneError
from lightning_kan._distributed.exchange.gradients import GradientSynchronizer
from lightning_kan._distributed.exchange.handle import ServerHandle
from lightning_kan._distributed.exchange.rules import RULES
from lightning_kan._distributed.exchange.stepping import gradients_to_a_step
from lightning_kan._distributed.exchange.synchronizer import Synchronizer, WeightSynchronizer
from lightning_kan._distributed.exchange.vectors import read_state, write_state
from lightning_kan._distributed.launch.launcher import Links, flush_output
from lightning_kan._distributed.membership import NotNeededError, WorkerError
from lightning_kan._lightning.loops import install_async_loops
from lightning_kan._lightning.trainer import callbacks, callbacks_of, last_saved_step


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

    def __init__(self, trainer: Trainer, stack: ExitStack, client: Client, links: Links, mode: str, every: int) -> None:
        super().__init__(trainer, stack)
        self.client, self.server = client, links.server
        self.starting = True
        self.synchronizer: Synchronizer | None = None
        """During training."""
        self._mode, self._sync_every, self._links = mode, every, links
        client.workers = trainer.world_size
        self._seconds_exchanging, self._first_step = 0.0, 0
        self._epoch: int | None = None
        self._undone_in_module: Undone | None = None
        self._wound_down = False

    # The loop.

    @contextmanager
    def training(self) -> Iterator[None]:
        trainer = self._trainer
        if implements(module := trainer.lightning_module, TunedForWorkers):
            module.start_average()
        self.synchronizer = sync = self._make_synchronizer()
        if self.server is not None:
            optimizer = None if self._mode in RULES else trainer.optimizers[0]
            self.server.begin(self._mode, sync.vector.read(), trainer.world_size, optimizer)
        else:
            # Rank 0's scores are the logged ones, so its early stopping decides for all.
            callbacks(trainer)[:] = [each for each in callbacks(trainer) if not isinstance(each, EarlyStopping)]
            late = [os.getpid()] if self._links.is_late else []
            torch.manual_seed(seed_generators(self._feed.seed, trainer.global_step, trainer.global_rank, *late))
        self._copy_rank_zero_state()
        self.starting, self._first_step = False, trainer.global_step
        for link in self._links.own:
            link.promise_beats()
        with closing(sync), super().training():
            if self._links.is_late:
                self._enter()
            try:
                yield
            except (KeyboardInterrupt, SIGTERMException):
                if self.synchronizer is not None:
                    self._quit() if self.server is None else self._wind_down()
                raise
            except WorkerError:  # As when SIGTERM to another rank leaves fewer than `min_workers`.
                server = self.server
                if self.synchronizer is not None and server is not None and not server.is_gone and server.version():
                    self._wind_down()
                raise

    def before_batch(self, batch: Any) -> None:
        super().before_batch(batch)
        trainer, sync, began = self._trainer, self._sync, time.perf_counter()
        self.client.check(False)
        sync.trained, sync.stop = self._feed.trained(), trainer.should_stop
        sync.between_steps(send_early=self._epoch not in (None, trainer.current_epoch))
        sync.progress = trainer.global_step if self._feed.epochs is None else self._feed.epochs.scheduler_steps_taken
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
            if self.server.version() == 0 and any(worker.refused for worker in self.report().workers):
                raise WorkerError("every update held NaN or infinity, so nothing was learnt: check the data and rate")
            self._take_final_state()
        self._end_average()
        self._copy_rank_zero_state()
        self._leave_training()
        if self.server is not None:
            _rewrite_unscored_checkpoints(self._trainer, last_step)

    # `AsyncWorker`, which documents these.

    def before_step(self, optimizer: Optimizer, scale: Tensor | float) -> None:
        self._sync.before_step(optimizer, scale)

    def job_steps(self) -> float:
        return self._first_step + self.client.steps / self._trainer.world_size

    def live_workers(self) -> int:
        return max(self.client.workers, 1)

    def gradients_to_a_step(self) -> int | None:
        return None if self._mode in RULES else gradients_to_a_step(self.live_workers())

    def report(self) -> JobReport:
        return self._server.report()

    def share_seconds(self, seconds: dict[str, float]) -> None:
        self._sync.seconds = seconds | {"exchange": self._seconds_exchanging}

    def server_version(self) -> int:
        return self._server.version()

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
        self.client.claims.ask({"ask": "requeue"})

    def is_asked_to_requeue(self) -> bool:
        return self._server.is_asked_to_requeue

    def announce(self, news: Any) -> None:
        self._server.announce(news)

    def take_news(self) -> list[Any]:
        return [] if self.synchronizer is None else self.synchronizer.take_news()

    def server_optimizer_state(self) -> dict[int, Any] | None:
        """On rank 0: return the `state` of the optimiser's state dict, while it is the server that has it."""
        has_it = self._mode not in RULES and self.synchronizer is not None and self.server is not None
        return self._server.optimizer_state() if has_it else None

    @property
    def _feed(self) -> Feed:
        assert self.feed is not None, "training is over"
        return self.feed

    @property
    def _sync(self) -> Synchronizer:
        assert self.synchronizer is not None, "there are exchanges only during training"
        return self.synchronizer

    @property
    def _server(self) -> ServerHandle:
        assert self.server is not None, "only rank 0 has the server"
        return self.server

    def _undone(self) -> Undone | None:
        """On rank 0, return the batches that the module's present weights have not been trained on."""
        if self.server is None or self.synchronizer is None or self._undone_in_module is not None:
            return self._undone_in_module
        if self.server.is_gone:
            return None
        # Where the server steps, not even rank 0's own batches are in its weights until they have been sent.
        return self.server.undone(self._feed.trained() if self._mode in RULES else 0)

    def _make_synchronizer(self) -> Synchronizer:
        module, optimizers = self._trainer.lightning_module, self._trainer.optimizers
        if self._mode in RULES:
            return WeightSynchronizer(self.client, module, optimizers, self._sync_every, RULES[self._mode])
        if not module.automatic_optimization or len(optimizers) != 1:
            raise ValueError('the server can step only under automatic optimisation: use mode="running"')
        return GradientSynchronizer(self.client, module, optimizers, self._sync_every)

    def _enter(self) -> None:
        if self._feed.epochs is None:
            raise WorkerError("a worker can enter late only if batches are claimed, from one map-style DataLoader")
        if (seconds := self._sync.enter()) is None:
            raise NotNeededError
        for timer in callbacks_of(self._trainer, Timer):
            timer.load_state_dict({"time_elapsed": {"train": timer.time_elapsed() + seconds}})

    def _quit(self) -> None:
        """On another rank that is told to stop: hand in the steps that the server lacks."""
        self.client.check = lambda _: None
        with suppress(ServerGoneError):
            if not self._sync.is_finishing:
                self._sync.trained = self._feed.trained()
                self._sync.quit()

    def _leave_training(self) -> None:
        super()._leave_training()
        self.synchronizer = None

    def _wind_down(self) -> None:
        """On rank 0 of a fit cut short: collect the work of all who answer soon, and hold the server's weights."""
        self._server.interrupt()
        self.client.check = lambda _: None
        with suppress(ServerGoneError):
            self._hand_in(willing=False)
        self._take_final_state()
        self._end_average()
        self._wound_down = True

    def _hand_in(self, *, willing: bool) -> bool:
        self._sync.trained, self._sync.stop = self._feed.trained(), self._trainer.should_stop
        return self._sync.finish(willing=willing)

    def _take_server_state(self) -> None:
        weights, self._undone_in_module = self._server.state()
        self._sync.vector.write(self._sync.vector.view(weights))

    def _take_final_state(self) -> None:
        self._take_server_state()
        self.client.steps = sum(worker.steps for worker in self.report().workers)
        if (state := self.server_optimizer_state()) is not None:
            (optimizer,) = self._trainer.optimizers
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _end_average(self) -> None:
        if implements(module := self._trainer.lightning_module, TunedForWorkers):
            module.end_average()

    def _copy_rank_zero_state(self) -> None:
        module, leading = self._trainer.lightning_module, self.server is not None
        state = self.client.broadcast_block(read_state(module) if leading else None)
        if not leading:
            write_state(module, state)


@contextmanager
def connected(trainer: Trainer, links: Links, timeout: float) -> Iterator[Client]:
    """Yield this rank's client. Any rank but 0 tells the server how the block ended."""

    def check(something_is_wrong: bool) -> None:
        if trainer.received_sigterm:  # First, since the same signal may have ended the other workers.
            raise SIGTERMException
        if links.server is not None:
            links.server.raise_if_failed(something_is_wrong)
        elif links.children is not None and not client.steps:  # The server knows nothing of workers that never call.
            links.children.check()

    with closing(Client(links.own, trainer.global_rank, timeout)) as client:
        client.check = check
        if links.server is not None:
            yield client
            links.server.wait_until_others_leave()
            return
        try:
            yield client
        except (ServerGoneError, SIGTERMException, NotNeededError):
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
