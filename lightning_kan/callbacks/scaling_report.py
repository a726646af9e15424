"""Where each worker's time goes, and what that says about adding workers."""

import time
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_kan._core.buffers import count_rows
from lightning_kan._core.scaling import JobReport, WorkerReport, shares_of_time, verdict
from lightning_kan._lightning import tracking
from lightning_kan._lightning.loops import time_fetches
from lightning_kan._lightning.trainer import async_worker, callbacks, callbacks_of, ranks_keep_in_step
from lightning_kan.callbacks.background import BackgroundScore

_MEASURED = ("total", "step", "data", "evaluation")


class ScalingReport(Callback):
    """A callback that logs each worker's rows per second, staleness and shares of time, and ends with a verdict.

    The names are `worker<rank>/rows_per_second`, `/staleness`, and the shares `/compute`, `/data`, `/exchange`,
    `/evaluation` and `/other` (Lightning's loop, callbacks and loggers). They are shares of the training thread's time,
    so work that overlaps training is not in them. Under `ddp` the exchange is part of the backward pass and counts as
    compute, and the figures come only at the end.

    Args:
        every_n_seconds: How often to log during training.

    Example:
        >>> from lightning_kan import KANClassifier, TableDataModule
        >>> x, scaling = torch.randn(400, 3), ScalingReport()
        >>> trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=scaling, barebones=True)
        >>> trainer.fit(KANClassifier(), TableDataModule(x, x.sum(1) > 1))
        >>> scaling.report.workers[0].steps
        2
    """

    def __init__(self, *, every_n_seconds: float = 30.0) -> None:
        self.every_n_seconds = float(every_n_seconds)
        self.report: JobReport | None = None
        """On rank 0 after a fit: all workers' figures."""
        self.verdict: str | None = None
        self._own = WorkerReport(0)
        self._seconds: dict[str, float] = defaultdict(float)
        self._started: dict[str, float] = {}
        self._logged_at = 0.0
        self._scoring: list[BackgroundScore] = []
        self._undo = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Other callbacks' work at the end of a batch is then timed as theirs, not as part of the step.
        callbacks(trainer).remove(self)
        callbacks(trainer).insert(0, self)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._own, self._seconds, self._started = WorkerReport(trainer.global_rank), defaultdict(float), {}
        self._logged_at, self._scoring = time.perf_counter(), callbacks_of(trainer, BackgroundScore)
        time_fetches(trainer, lambda: self._start("data"), lambda: self._stop("data"), self._undo)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if "total" not in self._started:
            self._seconds.update(dict.fromkeys(_MEASURED, 0.0))
            self._start("total")
        self._start("step")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._stop("step")
        now = time.perf_counter()
        self._own.steps += 1
        self._own.rows += count_rows(batch)
        self._own.seconds = dict(self._seconds, total=now - self._started["total"])
        self._own.seconds["evaluation"] += sum(callback._seconds_in_training_thread for callback in self._scoring)
        if (worker := async_worker(trainer)) is not None:
            worker.share_seconds(self._own.seconds)
        if now - self._logged_at > self.every_n_seconds and trainer.is_global_zero and not ranks_keep_in_step(trainer):
            self._logged_at = now
            self._log(trainer, self._gather(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("evaluation")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop("evaluation")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()
        if not (trainer.is_global_zero or ranks_keep_in_step(trainer)):
            return
        report = self._gather(trainer)
        if trainer.is_global_zero:
            self._log(trainer, report)
            cores = None
            if pl_module.device.type == "cpu":
                import joblib

                cores = joblib.cpu_count()
            workers_here = trainer.world_size // trainer.num_nodes
            self.report, self.verdict = report, verdict(report, workers_here, cores)
            rank_zero_info(f"Scaling: {self.verdict}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._undo.close()

    def _start(self, name: str) -> None:
        self._started[name] = time.perf_counter()

    def _stop(self, name: str) -> None:
        if name in self._started:
            self._seconds[name] += time.perf_counter() - self._started.pop(name)

    def _gather(self, trainer: Trainer) -> JobReport:
        if (worker := async_worker(trainer)) is not None:
            return worker.report()
        workers = [self._own]
        if trainer.world_size > 1:
            own = [self._own.steps, self._own.rows, *(self._own.seconds.get(name, 0.0) for name in _MEASURED)]
            table = trainer.strategy.all_gather(
                torch.tensor(own, dtype=torch.float64, device=trainer.strategy.root_device)
            )
            workers = [
                WorkerReport(rank, int(steps), int(rows), seconds=dict(zip(_MEASURED, seconds, strict=True)))
                for rank, (steps, rows, *seconds) in enumerate(table.tolist())
            ]
        return JobReport(workers, max(worker.seconds.get("total", 0.0) for worker in workers))

    def _log(self, trainer: Trainer, report: JobReport) -> None:
        metrics = {}
        for worker in report.workers:
            if worker.seconds.get("total"):
                figures = {"rows_per_second": worker.rows / worker.seconds["total"], "staleness": worker.staleness}
                for name, value in (figures | shares_of_time(worker.seconds)).items():
                    metrics[f"worker{worker.rank}/{name}"] = value
        if metrics:
            tracking.record_scores(trainer, metrics, trainer.global_step)
