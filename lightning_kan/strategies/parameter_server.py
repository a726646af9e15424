"""The `kan_ps` strategy, which ties the launcher and a worker into Lightning's hooks."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import nn
from torch.optim import Optimizer

from lightning_kan._core import quiet
from lightning_kan._core.checkpoint import read_checkpoint
from lightning_kan._core.protocols import JobStrategy, ShardedSolver, TunedForWorkers, implements
from lightning_kan._core.scaling import JobReport
from lightning_kan._distributed.batches.position import DataPosition
from lightning_kan._distributed.exchange.rules import RULES
from lightning_kan._distributed.launch.launcher import Launcher, Linking, Options
from lightning_kan._distributed.launch.placement import place
from lightning_kan._distributed.membership import WorkerError
from lightning_kan._distributed.synchronous import synchronous_job
from lightning_kan._distributed.transport.rendezvous import split_address
from lightning_kan._distributed.worker import ConnectedWorker, Worker, connected
from lightning_kan._lightning.trainer import background_scoring, callbacks_of, downloaded, fits_a_solver
from lightning_kan.matrix import Communicator
from lightning_kan.strategies.base import LaunchedStrategy


class ParameterServerStrategy(LaunchedStrategy, JobStrategy):
    """An asynchronous parameter server: several workers train any LightningModule, and none waits for another.

    The calling process is rank 0, and starts the server. After `fit`, its module holds the server's final weights.
    `validate`, `test` and `predict` run in the calling process alone.

    A solver's state is sharded, not averaged. For one there is no server: the ranks keep in step, and all must live.

    Args:
        mode: "running" averages each arriving worker's weights half and half with the server's. "ensemble" averages
            the latest weights and gradients of all workers, and each worker blends both half and half with its own.
            "gradient" has the server average the gradients and step the module's optimiser. "auto", which the name
            "kan_ps" stands for, is "gradient" for our KANs' default recipe on CPUs, unless there are only two workers
            and none can join. Otherwise it is "running".
        sync_every: Optimiser steps between a worker's exchanges. It also sends after each of its epochs. By default
            1 in the "gradient" mode. Otherwise 8, and for more than four workers 2, or 1 in the "ensemble" mode.
        workers_per_device: Worker processes on each device.
        min_workers: The job fails when fewer than this many are left.
        timeout: Seconds after which a worker that makes no progress is given up, once the job is waiting for it, and
            after which a machine that does not answer is.
        max_restarts: How often each worker that dies is started again.
        address: `HOST:PORT` at which a job on one machine listens for others that `join` it.

    Example:
        >>> trainer = Trainer(accelerator="cpu", devices=4, strategy=ParameterServerStrategy(mode="ensemble"))
        >>> trainer.world_size, trainer.strategy.sync_every
        (4, 8)
    """

    strategy_name = "kan_ps"

    def __init__(
        self,
        mode: Literal["running", "ensemble", "gradient", "auto"] = "running",
        sync_every: int | None = None,
        workers_per_device: int = 1,
        *,
        min_workers: int = 1,
        timeout: float = 60.0,
        max_restarts: int = 3,
        address: str | None = None,
    ) -> None:
        super().__init__()
        if mode not in (*RULES, "gradient", "auto"):
            raise ValueError(f"mode must be 'running', 'ensemble', 'gradient' or 'auto'; got {mode!r}")
        if not isinstance(max_restarts, int) or max_restarts < 0:
            raise ValueError(f"max_restarts must be a whole number, at least 0; got {max_restarts!r}")
        counts = {"workers_per_device": workers_per_device, "min_workers": min_workers}
        counts |= {} if sync_every is None else {"sync_every": sync_every}
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number, at least 1; got {count!r}")
        if not 0 < timeout < float("inf"):
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout!r}")
        self.mode = mode
        self._chosen_mode: str = mode
        self._sync_every = sync_every
        self.workers_per_device = workers_per_device
        self.min_workers = min_workers
        self.num_nodes = 1
        listening = None if address is None else split_address(address)
        self._own_launcher = Launcher(self._around_fit, Options(timeout, min_workers, max_restarts, listening))
        self._worker: Worker | None = None
        self._communicator: Communicator | None = None
        self._final_position: DataPosition | None = None
        self._final_report: JobReport | None = None

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, mode in (("kan_ps", "auto"), ("kan_ps_ensemble", "ensemble")):
            description = f"Asynchronous parameter server, in the {mode} mode"
            strategy_registry.register(name, cls, description=description, override=True, mode=mode)

    @property
    def sync_every(self) -> int:
        if self._chosen_mode == "gradient":
            return self._sync_every or 1
        # Many workers drift further apart between their exchanges, and an ensemble's close only half the gap.
        return self._sync_every or (8 if self.world_size <= 4 else 1 if self.mode == "ensemble" else 2)

    def report(self) -> JobReport:
        """On rank 0: return the workers' figures in the fit that is under way, or else in the last one."""
        if (worker := self.async_worker()) is not None and self.is_global_zero:
            return worker.report()
        if self._final_report is None:
            raise RuntimeError("there is a report only on rank 0, during or after a fit with several workers")
        return self._final_report

    def async_worker(self) -> ConnectedWorker | None:
        return self._worker if isinstance(self._worker, ConnectedWorker) else None

    def solver_communicator(self) -> Communicator | None:
        return self._communicator

    # The ranks.

    def set_world_ranks(self) -> None:
        """Place this process. Lightning calls this as it builds the Trainer, so a bad setting is refused at once."""
        assert self.cluster_environment is not None
        local_workers = len(self.parallel_devices or ()) * self.workers_per_device
        self._own_launcher.placement = place(self.cluster_environment, local_workers, self.num_nodes)
        vars(rank_zero_only)["rank"] = self.global_rank
        if self.min_workers > self.world_size:
            raise ValueError(f"min_workers={self.min_workers}, but the job has only {self.world_size}")
        if (is_open := self._own_launcher.options.address is not None) and self._own_launcher.placement.rendezvous:
            raise ValueError("a job that a launcher starts is joined at MASTER_ADDR:MASTER_PORT: leave out the address")
        if (self.world_size > 1 or is_open) and os.name != "posix":
            raise ValueError("several kan_ps workers need Linux or macOS; on Windows, use WSL or devices=1")
        if self.world_size > 1 and self._layer_sync is not None:
            raise ValueError("sync_batchnorm=True would make the workers wait on every batch; kan_ps cannot honour it")

    @property
    def is_distributed(self) -> bool:
        """Whether a fit of several ranks is under way. Otherwise Lightning drops `sync_dist=True` without a word."""
        return self.async_worker() is not None or self._communicator is not None

    @property
    def _gather(self) -> Callable[[Any], list[Any]] | None:
        if (worker := self.async_worker()) is not None:
            return worker.client.gather_objects if worker.starting else None
        return None if self._communicator is None else self._communicator.gather_objects

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        is_a_length = self._worker is not None and self._worker.loop.measuring_loaders
        return tensor if is_a_length else super().reduce(tensor, group, reduce_op)

    # A fit, from start to end.

    @contextmanager
    def _around_fit(self, trainer: Trainer, linking: Linking | None) -> Iterator[None]:
        self._final_position = self._final_report = None
        with ExitStack() as stack:
            if background_scoring(trainer) is not None:  # Lightning warns before the callback's first hook.
                stack.enter_context(quiet.ignoring(quiet.NO_VALIDATION_STEP))
            if not fits_a_solver(trainer):
                self._worker = self._start_worker(trainer, linking, stack)
            elif linking is not None:
                launcher = self._own_launcher
                job = synchronous_job(linking, launcher.placement, self.root_device, launcher.options.timeout)
                self._communicator = stack.enter_context(job)
            try:
                yield
            finally:
                if self._worker is not None:
                    self._final_position = self._worker.final_position
                if self.async_worker() is not None and self.is_global_zero:
                    with suppress(WorkerError):  # The server has died, and the fit is raising that.
                        self._final_report = self.report()
                self._worker = self._communicator = None

    def _start_worker(self, trainer: Trainer, linking: Linking | None, stack: ExitStack) -> Worker:
        if linking is None:
            return Worker(trainer, stack)
        if any(callbacks_of(trainer, kind) for kind in (LearningRateFinder, BatchSizeFinder)):
            raise ValueError("Lightning's tuners need workers that keep in step: tune with devices=1, then train")
        self._chosen_mode = self._mode_for(trainer)
        links = stack.enter_context(linking)
        client = stack.enter_context(connected(trainer, links, self._own_launcher.options.timeout))
        return ConnectedWorker(trainer, stack, client, links, self._chosen_mode, self.sync_every)

    def _mode_for(self, trainer: Trainer) -> str:
        if self.mode != "auto":
            return self.mode
        # Two workers hardly drift apart, and are faster for exchanging less often. More may join a job that listens.
        if self.world_size == 2 and self.num_nodes == 1 and self._own_launcher.options.address is None:
            return "running"
        # Beside GPUs, a server that steps on the CPU has not been measured.
        if self.root_device.type == "cpu" and implements(module := trainer.lightning_module, TunedForWorkers):
            return "gradient" if module.prefers_server_steps(trainer) else "running"
        return "running"

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._worker is not None:
            self._worker.start(self.broadcast(torch.initial_seed()))

    def teardown(self) -> None:
        # Lightning deletes this, and a process started by hand would then take its next fit for a job of its own.
        kept = {name: value for name, value in os.environ.items() if name == "WORLD_SIZE"}
        super().teardown()
        os.environ.update(kept)

    def process_dataloader(self, dataloader: object) -> object:
        """Split training loaders. Validation is never split, so that each worker's figures are those of all rows."""
        if (worker := self._worker) is None:
            return dataloader
        worker.loop.measuring_loaders = True
        return worker.feed.wrap(dataloader) if worker.feed is not None and worker.loop.trainer.training else dataloader

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._worker is not None:
            self._worker.before_batch(batch)

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: LightningModule | nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        if (worker := self.async_worker()) is None or worker.synchronizer is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

        def closure_then_blend() -> Any:
            loss = closure()
            scaler = getattr(self.precision_plugin, "scaler", None)
            # Asking the scaler for its number would wait for the GPU.
            worker.before_step(
                optimizer, 1.0 if scaler is None else scaler.scale(torch.ones((), device=self.root_device))
            )
            return loss

        return super().optimizer_step(optimizer, closure_then_blend, model, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        if (worker := self.async_worker()) is not None:
            worker.client.check(False)
            worker.client.show_life()
        return super().validation_step(*args, **kwargs)

    # Checkpoints.

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state = None if (worker := self.async_worker()) is None else worker.server_optimizer_state()
        return super().optimizer_state(optimizer) | ({} if state is None else {"state": state})

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.is_global_zero and "optimizer_states" in checkpoint:
            position = self._final_position if self._worker is None else self._worker.position()
            if position is not None:
                position.store_in(checkpoint)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Map a solver's file for a fit, so that each rank holds only the part that it takes."""
        with downloaded(self, checkpoint_path) as file:
            may_map = "://" not in str(file) and weights_only is not False
            if may_map and implements(self.lightning_module, ShardedSolver) and not self._own_launcher.evaluating:
                return read_checkpoint(checkpoint_path, checksums=self.local_rank == 0)
            return super().load_checkpoint(file, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        if self._worker is not None and self._worker.feed is not None:
            self._worker.feed.stored = DataPosition.stored_in(dict(checkpoint))
