"""The `kan_ps` strategy, which ties the launcher, the server and the exchange into Lightning's loop."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import nn
from torch.optim import Optimizer

from lightning_kan import _private
from lightning_kan.job import JobReport, count_rows
from lightning_kan.strategies.client import Client
from lightning_kan.strategies.collectives import StartUpCollectives
from lightning_kan.strategies.exchange import Exchange
from lightning_kan.strategies.launcher import Launcher
from lightning_kan.strategies.rules import RULES
from lightning_kan.strategies.server import Server, WorkerError
from lightning_kan.strategies.shares import seed_generators, share_of
from lightning_kan.strategies.weights import ModuleVector, read_state, write_state


class ParameterServerStrategy(StartUpCollectives):
    """Train any LightningModule on several workers that average their weights through a server and never wait.

    The calling process is rank 0 and hosts the server. After `fit`, its module holds the server's final weights.
    `validate`, `test` and `predict` run in the calling process alone.

    Args:
        mode: "running" averages each arriving worker's weights half and half with the server's. "ensemble" averages
            the latest weights and gradients of all workers, and each worker blends both half and half with its own.
        sync_every: Optimiser steps between a worker's exchanges. It also sends after each of its epochs.
        workers_per_device: Worker processes on each device.
        min_workers: The job fails when fewer than this many are left alive.
        timeout: Seconds that a worker may go without a word, at start-up or between exchanges, before it is dropped.
    """

    strategy_name = "kan_ps"

    def __init__(
        self,
        mode: Literal["running", "ensemble"] = "running",
        sync_every: int = 8,
        workers_per_device: int = 1,
        *,
        min_workers: int = 1,
        timeout: float = 1800.0,
    ) -> None:
        super().__init__()
        if mode not in RULES:
            raise ValueError(f"mode must be 'running' or 'ensemble'; got {mode!r}")
        counts = {"sync_every": sync_every, "workers_per_device": workers_per_device, "min_workers": min_workers}
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number, at least 1; got {count!r}")
        if not 0 < timeout < float("inf"):
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout!r}")
        self.mode = mode
        self.sync_every = sync_every
        self.workers_per_device = workers_per_device
        self.min_workers = min_workers
        self.num_nodes = 1
        self._job = Launcher(self._begin_training, self._end_training, timeout=timeout, min_workers=min_workers)
        self._exchange: Exchange | None = None
        self._starting = False
        self._seed = 0
        self._epoch = 0
        self._news_taken = 0
        self._last_report: JobReport | None = None

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, mode in (("kan_ps", "running"), ("kan_ps_ensemble", "ensemble")):
            description = f"Asynchronous parameter server, {mode} average"
            strategy_registry.register(name, cls, description=description, override=True, mode=mode)

    # Who this process is.

    @property
    def launcher(self) -> Any:
        return self._job

    @property
    def global_rank(self) -> int:
        return 0 if self._job.client is None else self._job.client.rank

    @property
    def local_rank(self) -> int:
        return self.global_rank

    @property
    def world_size(self) -> int:
        return 1 if self._job.evaluating else len(self.parallel_devices or ()) * self.workers_per_device

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.global_rank // self.workers_per_device]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def start_up_client(self) -> Client | None:
        return self._job.client if self._starting else None

    def set_world_ranks(self) -> None:
        """Lightning calls this as it builds the Trainer, which is the earliest moment to refuse a setting."""
        environment = self.cluster_environment
        assert environment is not None
        tasks = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
        if not isinstance(environment, LightningEnvironment):
            tasks = environment.world_size()
        if self.num_nodes > 1 or tasks > 1:
            raise ValueError(
                "kan_ps runs on one machine and starts its own workers: use num_nodes=1, and start one process, not "
                "one for each device through torchrun or srun"
            )
        if self.world_size > 1 and os.name != "posix":
            raise ValueError("several kan_ps workers need Linux or macOS; on Windows, use WSL or devices=1")
        if self.min_workers > self.world_size:
            raise ValueError(f"min_workers={self.min_workers}, but the job has only {self.world_size}")
        if _private.uses_sync_batchnorm(self):
            raise ValueError("sync_batchnorm=True would make the workers wait on every batch; kan_ps cannot honour it")

    # Start-up.

    def setup_environment(self) -> None:
        super().setup_environment()
        self._starting = self._job.client is not None
        self._seed = self.broadcast(torch.initial_seed())

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def process_dataloader(self, dataloader: object) -> object:
        """Split training loaders. Validation is never split, so that each worker's figures are those of all rows."""
        if self._job.client is None or not self._trainer.training:
            return dataloader
        return share_of(dataloader, self._trainer, self._seed)

    def _begin_training(self) -> None:
        trainer = self._trainer
        if self.is_global_zero:
            self._server.begin(RULES[self.mode](ModuleVector(self._module).read(), self.world_size))
        else:
            # Rank 0's scores are the logged ones, so its early stopping decides for all.
            callbacks = _private.callbacks(trainer)
            callbacks[:] = [callback for callback in callbacks if not isinstance(callback, EarlyStopping)]
            seed_generators(self._seed, self.global_rank, trainer.global_step)
            torch.manual_seed(torch.initial_seed())
        self._copy_rank_zero_state()
        self._starting = False
        self._exchange = Exchange(self._client, self._module, self.optimizers, RULES[self.mode], self.sync_every)
        self._epoch, self._news_taken = trainer.current_epoch, 0

    # Training.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if (exchange := self._exchange) is None:
            return
        trainer = self._trainer
        self._client.check()
        exchange.stop |= trainer.should_stop
        exchange.between_steps(send_early=trainer.current_epoch != self._epoch)
        trainer.should_stop = exchange.stop
        exchange.rows += count_rows(batch)
        self._epoch = trainer.current_epoch

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: LightningModule | nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        if (exchange := self._exchange) is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

        def closure_then_blend() -> Any:
            loss = closure()
            if exchange.gradients is not None:
                scaler = getattr(self.precision_plugin, "scaler", None)
                exchange.gradients.before_step(optimizer, 1.0 if scaler is None else scaler.get_scale())
            return loss

        exchange.steps += 1
        return super().optimizer_step(optimizer, closure_then_blend, model, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        if self._job.client is not None:
            self._job.client.check()
        return super().validation_step(*args, **kwargs)

    # The end.

    def _end_training(self) -> None:
        exchange, self._exchange = self._exchange, None
        assert exchange is not None
        exchange.stop |= self._trainer.should_stop
        exchange.finish()
        if self.is_global_zero:
            self._last_report = self._server.report()
            if self._server.version == 0 and any(worker.refused for worker in self._last_report.workers):
                raise WorkerError("every update held NaN or infinity, so nothing was learnt: check the data and rate")
            exchange.vector.write(self._server.rule.weights)
        self._copy_rank_zero_state()
        if self.is_global_zero:
            self._refresh_latest_checkpoints()

    def _copy_rank_zero_state(self) -> None:
        state = self._client.broadcast_block(read_state(self._module) if self.is_global_zero else None)
        if not self.is_global_zero:
            write_state(self._module, state)

    def _refresh_latest_checkpoints(self) -> None:
        """A stock `ModelCheckpoint` saved rank 0's own last step. Put the final average in files that have no score."""
        trainer = self._trainer
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and _private.last_saved_step(callback) == trainer.global_step:
                for path in {callback.last_model_path, callback.best_model_path if callback.monitor is None else ""}:
                    if path and not os.path.islink(path):
                        trainer.save_checkpoint(path, weights_only=callback.save_weights_only)

    def teardown(self) -> None:
        self._exchange, self._starting = None, False
        super().teardown()

    # `lightning_kan.job.AsynchronousStrategy`, which documents these.

    def report(self) -> JobReport:
        if self._job.server is not None:
            return self._job.server.report()
        if self._last_report is None:
            raise RuntimeError("there is a report only on rank 0, during or after a fit with several workers")
        return self._last_report

    def server_version(self) -> int:
        return self._server.version

    @contextmanager
    def server_weights(self) -> Iterator[None]:
        if self._exchange is None:
            yield
            return
        vector = self._exchange.vector
        own = vector.read()
        vector.write(self._server.rule.weights)
        try:
            yield
        finally:
            vector.write(own)

    def announce(self, news: Any) -> None:
        self._server.announce(news)

    def take_news(self) -> list[Any]:
        news = [] if self._exchange is None else self._exchange.news[self._news_taken :]
        self._news_taken += len(news)
        return news

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _trainer(self) -> Trainer:
        return self._module.trainer

    @property
    def _client(self) -> Client:
        assert self._job.client is not None, "no fit is running"
        return self._job.client

    @property
    def _server(self) -> Server:
        assert self._job.server is not None, "only rank 0 has the server, and only during fit"
        return self._job.server
