"""Building a Trainer for a run folder, and filling that folder."""

import json
import logging
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from lightning_kan import _private
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint, ScalingReport
from lightning_kan.callbacks.best_checkpoint import BEST, LAST, RUNNERS_UP
from lightning_kan.callbacks.scoring import score_rows, steady_loader
from lightning_kan.callbacks.snapshot import replicate
from lightning_kan.checkpoints import read_score, read_weights
from lightning_kan.data import TableDataModule
from lightning_kan.files import replacing, set_aside
from lightning_kan.job import JobReport
from lightning_kan.metrics import aupr_metrics
from lightning_kan.runs.logger import METRICS, RunLogger

log = logging.getLogger(__name__)

CONFIG, SUMMARY, PLOTS = "config.yaml", "summary.json", "plots"

C = TypeVar("C", bound=Callback)


def with_default_strategy(options: dict[str, Any]) -> dict[str, Any]:
    """Return Trainer options in which "auto" means `kan_ps` on CPUs and CUDA. Even one worker then resumes exactly."""
    if options.get("strategy", "auto") != "auto":
        return options
    device = _private.first_device(options.get("accelerator", "auto"))
    return options | {"strategy": "kan_ps"} if device.type in ("cpu", "cuda") else options


class Run:
    """One fit into `folder`. `trainer_options` are the Trainer's; our callbacks are added unless they are there."""

    def __init__(self, folder: str | os.PathLike[str], trainer_options: dict[str, Any]) -> None:
        self.folder = Path(folder).expanduser()
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"the run folder '{folder}' is a file: choose another")
        options = dict(with_default_strategy(trainer_options))
        callbacks = _as_list(options.get("callbacks"), Callback)
        self._aupr = _find_or_add(callbacks, BackgroundAUPR)
        self._best = _find_or_add(callbacks, BestCheckpoint)
        self._scaling = _find_or_add(callbacks, ScalingReport)
        self._best.folder = self._best.folder or self.folder.absolute()
        options["callbacks"] = callbacks
        options["logger"] = [*_as_list(options.get("logger"), Logger), RunLogger(self.folder)]
        options["default_root_dir"] = options.get("default_root_dir") or self.folder
        self.trainer = Trainer(**options)

    def fit(self, model: LightningModule, config: str, **fit_arguments: Any) -> dict[str, Any]:
        """Train, and write the folder. On rank 0, return the summary and leave the best weights in `model`.

        `config` is the text of `config.yaml`.
        """
        _private.callbacks(self.trainer).insert(0, _OpenFolder(self.folder, config))
        self.trainer.fit(model, **fit_arguments)
        if not self.trainer.is_global_zero or _private.is_fast_dev_run(self.trainer):
            return {}
        summary = {"best_val_aupr": None, "workers": self.trainer.world_size, **self._work_done()}
        if not summary["rows_seen"] and (self.folder / SUMMARY).exists():  # The resume of a run that had finished.
            summary = json.loads((self.folder / SUMMARY).read_text(encoding="utf-8"))
        summary |= self._assess_best(model)
        with replacing(self.folder / SUMMARY, text=True) as file:
            json.dump({name: _json_value(value) for name, value in summary.items()}, file, indent=2)
            file.write("\n")
        return summary

    def _work_done(self) -> dict[str, Any]:
        report = self._scaling.report or JobReport([], 0.0)
        rows = sum(worker.rows for worker in report.workers)
        return {
            "rows_seen": rows,
            "fit_seconds": report.seconds,
            "rows_per_second": report.seconds and rows / report.seconds,
            "lost_workers": [worker.rank for worker in report.workers if worker.lost],
            "verdict": self._scaling.verdict,
            "per_worker": [asdict(worker) for worker in report.workers],
        }

    def _assess_best(self, model: LightningModule) -> dict[str, Any]:
        from lightning_kan.runs import plots  # Importing the package must not load matplotlib.

        assert self._best.folder is not None
        path = self._best.folder / BEST
        if not path.exists() or (best := read_score(path)) is None:
            return {}
        model.load_state_dict(read_weights(path))
        scorer = replicate(model).to(self.trainer.strategy.root_device)
        convert = self.trainer.precision_plugin.convert_input
        summary = {"best_val_aupr": best.score, "best_step": best.step, "best_checkpoint": str(path)}
        loader = _private.validation_loaders(self.trainer) if self._aupr.loader is None else self._aupr.loader
        validation = score_rows(scorer, steady_loader(loader), convert)
        plots.plot_precision_recall(*validation, self.folder / PLOTS / "precision_recall.png")
        if any(not math.isnan(result.metrics["val/aupr"]) for result in self._aupr.results):
            plots.plot_progress(self._aupr.results, self.folder / PLOTS / "aupr.png")
        table = _private.datamodule(model)
        if isinstance(table, TableDataModule) and table.has_test_split:
            test = score_rows(scorer, table.test_dataloader(), convert)
            summary["test_aupr"] = aupr_metrics("test", *test)["test/aupr"]
        return summary


class _OpenFolder(Callback):
    """Set an earlier run aside only once this one is ready to train, so that a mistake changes nothing."""

    def __init__(self, folder: Path, config: str) -> None:
        self._folder = folder
        self._config = config

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or _private.is_fast_dev_run(trainer):
            return
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        resuming = trainer.ckpt_path is not None and Path(trainer.ckpt_path).parent.resolve() == folder.resolve()
        if not resuming:
            patterns = (BEST, LAST, RUNNERS_UP, CONFIG, METRICS, SUMMARY, PLOTS)
            if moved_to := set_aside(folder, [path for pattern in patterns for path in folder.glob(pattern)]):
                log.info("Moved an earlier run to %s.", moved_to)
        with replacing(folder / CONFIG, text=True) as file:
            file.write(self._config)


def _as_list(value: Any, kind: type) -> list[Any]:
    return [value] if isinstance(value, kind) else [] if value is None or isinstance(value, bool) else list(value)


def _find_or_add(callbacks: list[Callback], kind: type[C]) -> C:
    for callback in callbacks:
        if isinstance(callback, kind):
            return callback
    callbacks.append(added := kind())
    return added


def _json_value(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
