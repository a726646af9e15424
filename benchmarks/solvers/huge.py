"""ALS with two large tables, from the file to the checkpoint. Each fit has a new process, and one thread a rank."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq
import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.timing import Setting, fit, process_status, quietly
from lightning_kan.callbacks import BestCheckpoint
from lightning_kan.solvers import ALS

STEPS = 15


class Peak(Callback):
    """The most that any rank's whole process has held, libraries included.

    `figures` has the proportional size, in which a page that two ranks map counts half for each, and the resident one.
    The system keeps only the latter's peak, so the former's is that less what is shared after the first or last step.
    """

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 1:
            self._first = self._proportional()

    def on_fit_end(self, trainer: Trainer, solver: Any) -> None:
        own = [max(self._first, self._proportional()), process_status("VmHWM")]
        self.figures = solver.communicator.reduce_numbers(own, "max")

    @staticmethod
    def _proportional() -> int:
        now = psutil.Process().memory_full_info()
        return process_status("VmHWM") - (now.rss - now.pss)


def to_checkpoint(path: Path, devices: int) -> list[float]:
    torch.set_num_threads(1)
    options = {"strategy": "kan_ps", "devices": devices, "enable_checkpointing": True, "max_steps": STEPS}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, quietly():
        began, peak = time.perf_counter(), Peak()
        fit(ALS(tolerance=0), path, callbacks=[BestCheckpoint(folder, save_last=False), peak], **options)
        return [time.perf_counter() - began, *peak.figures]


def huge(setting: Setting) -> Iterator[Row]:
    users, items, count = setting.scaled(2_000_000, 2_000_000, 20_000_000)
    found: dict[int, list[list[float]]] = {1: [], 2: []}
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(problems.interactions(users, items, count), path := Path(folder, "pairs.parquet"))
        fit(ALS(), problems.interactions(100, 100, 500), max_steps=1)  # It compiles.
        for devices in [1, 2] * setting.rounds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[devices].append(process.submit(to_checkpoint, path, devices).result())
    one, two = np.median(found[1], 0), np.median(found[2], 0)
    what = f"ALS, {users:,} x {items:,}, {count:,} pairs, {STEPS} steps, on two ranks"
    yield Row(what, f"{two[0]:.3g} s", f"{one[0]:.3g} s, one", two[0] / one[0], "of its time")
    for size, ours, alone in zip(("proportional", "resident"), two[1:], one[1:], strict=True):
        yield Row(
            f"the larger rank's {size} size", f"{ours / 1e6:.0f} MB", f"{alone / 1e6:.0f} MB", ours / alone, "of it"
        )
