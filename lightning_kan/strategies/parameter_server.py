"""The `kan_ps` strategy, which ties the launcher, the feed and the exchange into Lightning's loop."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import nn
from torch.optim import Optimizer

from lightning_kan._core.protocols import JobReport
from lightning_kan._distributed.batches.feed import Feed
from lightning_kan._distributed.batches.position import Position
from lightning_kan._distributed.exchange.client import Client
from lightning_kan._distributed.exchange.rules import RULES
from lightning_kan._distributed.exchange.server import Server
from lightning_kan._distributed.launch.launcher import Launcher
from lightning_kan._distributed.launch.placement import place
from lightning_kan._distributed.worker import Participant
from lightning_kan._lightning import internals
from lightning_kan.strategies.collectives import StartUpCollectives
from lightning_kan.strategies.placed import PlacedStrategy


class ParameterServerStrategy(PlacedStrategy, StartUpCollectives):
    """Train any LightningModule on several workers that average their weights through a server and never wait.

    The calling process is rank 0 and hosts the server. After `fit`, its module holds the server's final weights.
    `validate`, `test` and `predict` run in the calling process alone.

    A solver's state is sharded, not averaged. For one there is no server: the ranks keep in step, and all must live.

    Args:
        mode: "running" averages each arriving worker's weights half and half with the server's. "ensemble" averages
            the latest weights and gradients of all workers, and each worker blends both half and half with its own.
        sync_every: Optimiser steps between a worker's exchanges. It also sends after each of its epochs. By default
            8, and for more than four workers 2, or 1 in the "ensemble" mode.
        workers_per_device: Worker processes on each device.
        min_workers: The job fails when fewer than this many are left.
        timeout: Seconds after which a worker that makes no progress is given up, once the job is waiting for it, and
            after which a machine that does not answer is.
    """

    _job: Launcher

    def __init__(
        self,
        mode: Literal["running", "ensemble"] = "running",
        sync_every: int | None = None,
        workers_per_device: int = 1,
        *,
        min_workers: int = 1,
        timeout: float = 60.0,
    ) -> None:
        super().__init__()
        if mode not in RULES:
            raise ValueError(f"mode must be 'running' or 'ensemble'; got {mode!r}")
        counts = {"workers_per_device": workers_per_device, "min_workers": min_workers}
        counts |= {} if sync_every is None else {"sync_every": sync_every}
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number, at least 1; got {count!r}")
        if not 0 < timeout < float("inf"):
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout!r}")
        self.mode = mode
        self._sync_every = sync_every
        self.workers_per_device = workers_per_device
        self.min_workers = min_workers
        self.num_nodes = 1
        self._job = Launcher(self._fitting, timeout=timeout, min_workers=min_workers)
        self._starting = False
        self._feed: Feed | None = None
        self._participant: Participant | None = None
        self._final_position: Position | None = None
        self._final_report: JobReport | None = None

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, mode in (("kan_ps", "running"), ("kan_ps_ensemble", "ensemble")):
            description = f"Asynchronous parameter server, {mode} average"
            strategy_registry.register(name, cls, description=description, override=True, mode=mode)

    @property
    def sync_every(self) -> int:
        # Many workers drift further apart between their exchanges, and an ensemble's close only half the gap.
        return self._sync_every or (8 if self.world_size <= 4 else 1 if self.mode == "ensemble" else 2)

    # Who this process is.

    @property
    def world_size(self) -> int:
        placement = self._job.placement
        return 1 if self._job.evaluating and placement.rendezvous is None else placement.world_size

    @property
    def is_distributed(self) -> bool:
        """Unless this is true, Lightning drops `sync_dist=True` without a word."""
        return self._job.client is not None

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def _start_up_client(self) -> Client | None:
        return self._job.client if self._starting else None

    def set_world_ranks(self) -> None:
        """Lightning calls this as it builds the Trainer, which is the earliest moment to refuse a setting."""
        assert self.cluster_environment is not None
        local_workers = len(self.parallel_devices or ()) * self.workers_per_device
        self._job.placement = place(self.cluster_environment, local_workers, self.num_nodes)
        internals.set_logging_rank(self.global_rank)
        if self.min_workers > self.world_size:
            raise ValueError(f"min_workers={self.min_workers}, but the job has only {self.world_size}")
        if self.world_size > 1 and os.name != "posix":
            raise ValueError("several kan_ps workers need Linux or macOS; on Windows, use WSL or devices=1")
        if self.world_size > 1 and internals.uses_sync_batchnorm(self):
            raise ValueError("sync_batchnorm=True would make the workers wait on every batch; kan_ps cannot honour it")

    # A fit, from start to end.

    @contextmanager
    def _fitting(self, trainer: Trainer) -> Iterator[None]:
        self._starting, self._final_position, self._final_report = True, None, None
        try:
            with (
                internals.without_the_rules_of_ddp(trainer),
                internals.around_training(trainer, self._training, self._end_training),
            ):
                yield
        finally:
            self._starting, self._feed, self._participant = False, None, None

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._starting:
            self._feed = Feed(self._trainer, self.broadcast(torch.initial_seed()))

    def teardown(self) -> None:
        # Lightning deletes this, and a process started by hand would then take its next fit for a job of its own.
        kept = {name: value for name, value in os.environ.items() if name == "WORLD_SIZE"}
        super().teardown()
        os.environ.update(kept)

    def process_dataloader(self, dataloader: object) -> object:
        """Split training loaders. Validation is never split, so that each worker's figures are those of all rows."""
        return self._feed.wrap(dataloader) if self._feed is not None and self._trainer.training else dataloader

    @contextmanager
    def _training(self) -> Iterator[None]:
        # Lightning's tuners run a lone worker's loop several times in one fit.
        feed = self._feed = self._feed or Feed(self._trainer, torch.initial_seed())
        client, server = self._job.client, self._job.server
        with ExitStack() as stack:
            if client is not None:
                self._participant = Participant(self._trainer, client, server, feed, RULES[self.mode], self.sync_every)
                stack.enter_context(internals.after_batches(self._trainer, self._participant.heed_stop))
            self._starting = False
            feed.begin(client, stack)
            try:
                yield
            except (KeyboardInterrupt, SIGTERMException):
                if self._participant is not None and server is not None:
                    self._participant.wind_down()
                raise
            finally:
                self._leave_training()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._feed is not None and self._feed.epochs is not None:
            self._feed.epochs.begin_batch()
        if self._participant is not None:
            self._participant.before_batch(batch)

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: LightningModule | nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        if self._participant is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        exchange = self._participant.exchange

        def closure_then_blend() -> Any:
            loss = closure()
            if exchange.gradients is not None:
                scaler = getattr(self.precision_plugin, "scaler", None)
                # Asking the scaler for its number would wait for the GPU.
                scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=self.root_device))
                exchange.gradients.before_step(optimizer, scale)
            return loss

        result = super().optimizer_step(optimizer, closure_then_blend, model, **kwargs)
        exchange.steps += 1
        return result

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        if (client := self._job.client) is not None:
            client.check()
            client.show_life()
        return super().validation_step(*args, **kwargs)

    def _end_training(self) -> None:
        if self._participant is None:
            return
        last_step = self._trainer.global_step  # Before any batches that another worker has left.
        self._participant.finish()
        self._leave_training()
        # A stock ModelCheckpoint has saved rank 0's own last step. Put the final average in files that have no score.
        trainer = self._trainer
        for callback in trainer.checkpoint_callbacks if self.is_global_zero else ():
            if isinstance(callback, ModelCheckpoint) and internals.last_saved_step(callback) >= last_step:
                for path in {callback.last_model_path, callback.best_model_path if callback.monitor is None else ""}:
                    if path and not os.path.islink(path):
                        trainer.save_checkpoint(path, weights_only=callback.save_weights_only)

    def _leave_training(self) -> None:
        self._final_position = self._position()
        if self._participant is not None and self._job.server is not None:
            self._final_report = self._job.server.report()
        self._feed = self._participant = None

    # Checkpoints.

    def _position(self) -> Position | None:
        if self._feed is None:
            return self._final_position
        return self._feed.position(None if self._participant is None else self._participant.undone())

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.is_global_zero and "optimizer_states" in checkpoint and (position := self._position()) is not None:
            position.store_in(checkpoint)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        if self._feed is not None:
            self._feed.stored = Position.stored_in(dict(checkpoint))

    # `lightning_kan._core.protocols.AsynchronousStrategy`, which documents these.

    def report(self) -> JobReport:
        if self._job.server is not None:
            return self._job.server.report()
        if self._final_report is None:
            raise RuntimeError("there is a report only on rank 0, during or after a fit with several workers")
        return self._final_report

    def _epochs_done(self) -> float | None:
        return None if self._feed is None or self._feed.epochs is None else self._feed.epochs.progress

    def _share_seconds(self, seconds: dict[str, float]) -> None:
        if self._participant is not None:
            self._participant.exchange.seconds = seconds | {"exchange": self._participant.seconds_exchanging}

    def _server_version(self) -> int:
        return self._server.version

    def _server_weights(self) -> AbstractContextManager[None]:
        return nullcontext() if self._participant is None else self._participant.server_weights()

    def _announce(self, news: Any) -> None:
        self._server.announce(news)

    def _take_news(self) -> list[Any]:
        return [] if self._participant is None else self._participant.take_news()

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _server(self) -> Server:
        assert self._job.server is not None, "only rank 0 has the server, and only during fit"
        return self._job.server
