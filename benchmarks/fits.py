"""One fit in a process of its own, which Lightning's `ddp` needs because it starts its workers by running it again."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch

from benchmarks.tables import RANDOM, open_table
from lightning_kan import KANClassifier
from lightning_kan.callbacks import ScalingReport
from lightning_kan.runs.folder import SUMMARY
from lightning_kan.runs.run import Run
from lightning_kan.strategies import ParameterServerStrategy

MODES = "gradient", "running", "ensemble"

_ROOT = Path(__file__).parents[1]
_PATIENCE_SECONDS = 1800


@dataclass(frozen=True)
class Fit:
    """`strategy` is "kan_ps" or one of its `MODES`, or Lightning's "auto" or "ddp". Every worker has one thread."""

    table: str
    rows: int
    epochs: int
    strategy: str = "auto"
    workers: int = 1
    seed: int = 0
    lr: float | None = None
    sync_every: int | None = None
    recipe: str = "tabular"
    """Of the network that is timed on noise."""
    delay: float = 0.0
    """Seconds that the last worker sleeps in each step."""

    def _start(self, folder: Path) -> subprocess.Popen[bytes]:
        """Begin the fit, with `folder` as its run folder and its output in `log.txt` there."""
        command = [sys.executable, "-m", "benchmarks.fits", json.dumps(asdict(self)), str(folder)]
        with (folder / "log.txt").open("w") as log:
            variables = os.environ | {"OMP_NUM_THREADS": "1"}
            return subprocess.Popen(command, cwd=_ROOT, env=variables, stdout=log, stderr=subprocess.STDOUT)

    def run(self) -> dict[str, Any]:
        """Return the fit's summary."""
        with tempfile.TemporaryDirectory() as name, self._start(folder := Path(name)) as process:
            try:
                if process.wait(_PATIENCE_SECONDS):
                    raise RuntimeError(f"{self} failed:\n{(folder / 'log.txt').read_text()[-3000:]}")
            finally:
                process.kill()
            return json.loads((folder / SUMMARY).read_text())


class _WarmingUp(L.Callback):
    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        # The first call loads the kernels, which is no part of a step.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module(next(iter(trainer.datamodule.val_dataloader()))[0])


class _Slowing(L.Callback):
    def __init__(self, delay: float) -> None:
        self._delay = delay

    def on_before_backward(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_rank == trainer.world_size - 1:
            time.sleep(self._delay)


def _fit_here(fit: Fit, folder: Path) -> None:
    L.seed_everything(fit.seed)
    table, conditions = (
        open_table(fit.table, fit.rows),
        [_WarmingUp(), _Slowing(fit.delay)] if fit.delay else [_WarmingUp()],
    )
    interval = {} if fit.sync_every is None else {"sync_every": fit.sync_every}
    strategy = ParameterServerStrategy(fit.strategy, **interval) if fit.strategy in MODES else fit.strategy
    options = {"accelerator": "cpu", "devices": fit.workers, "max_epochs": fit.epochs, "strategy": strategy}
    if fit.table != RANDOM:
        Run(KANClassifier(learning_rate=fit.lr), folder, options | {"callbacks": conditions}, "").fit(datamodule=table)
        return
    # Noise has nothing to score, so it is only timed.
    options |= {"callbacks": [*conditions, scaling := ScalingReport()], "default_root_dir": folder}
    trainer = L.Trainer(**options, limit_val_batches=0, enable_checkpointing=False)
    trainer.fit(KANClassifier(recipe=fit.recipe), table)
    if (report := scaling.report) is not None:
        rows = sum(worker.rows for worker in report.workers)
        (folder / SUMMARY).write_text(
            json.dumps({"rows_per_second": rows / report.seconds, "verdict": scaling.verdict})
        )


if __name__ == "__main__":
    _fit_here(Fit(**json.loads(sys.argv[1])), Path(sys.argv[2]))
