"""The rows and seconds of a fit, over all its workers."""

import time
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_kan.job import asynchronous_strategy, count_rows


class Throughput(Callback):
    """Count from the first step to the last. After the fit, `figures` holds the summary's entries on rank 0."""

    def __init__(self) -> None:
        self.figures: dict[str, Any] = {"rows_seen": 0, "fit_seconds": 0.0, "rows_per_second": 0.0}
        self._rows = 0
        self._first: float | None = None
        self._last = 0.0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._first is None:
            self._first = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._rows += count_rows(batch)
        self._last = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (strategy := asynchronous_strategy(trainer)) is None:
            rows = int(trainer.strategy.reduce(torch.tensor(self._rows, device=pl_module.device), reduce_op="sum"))
            seconds = 0.0 if self._first is None else self._last - self._first
        elif trainer.is_global_zero:
            report = strategy.report()
            rows, seconds = sum(worker.rows for worker in report.workers), report.seconds
            self.figures["per_worker"] = [asdict(worker) for worker in report.workers]
        else:
            return
        self.figures |= {"rows_seen": rows, "fit_seconds": seconds, "rows_per_second": seconds and rows / seconds}
