"""Building a Trainer for a run folder, and filling that folder."""

import json
import logging
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from lightning_kan import _private, sharded, tracking
from lightning_kan.callbacks import BackgroundAUPR, BackgroundRMSE, BestCheckpoint, Plots, ScalingReport
from lightning_kan.callbacks.background import BackgroundScore
from lightning_kan.callbacks.best_checkpoint import BEST, PATTERNS
from lightning_kan.callbacks.plots import PLOTS
from lightning_kan.callbacks.scoring import Scorer
from lightning_kan.checkpoints import read_score, read_weights
from lightning_kan.criteria import BY_AUPR, Criterion, criterion_for
from lightning_kan.data import TableDataModule
from lightning_kan.files import replacing, set_aside
from lightning_kan.job import JobReport
from lightning_kan.runs.logger import METRICS, RunLogger

log = logging.getLogger(__name__)

CONFIG, SUMMARY = "config.yaml", "summary.json"

C = TypeVar("C", bound=Callback)


def with_default_strategy(options: dict[str, Any]) -> dict[str, Any]:
    """Return Trainer options in which "auto" means `kan_ps` on CPUs and CUDA. Even one worker then resumes exactly."""
    if options.get("strategy", "auto") != "auto":
        return options
    device = _private.first_device(options.get("accelerator", "auto"))
    return options | {"strategy": "kan_ps"} if device.type in ("cpu", "cuda") else options


class Run:
    """One fit of `model` into `folder`. Our callbacks are added to `trainer_options` unless they are there."""

    results: tuple[str, ...] = ()
    """Patterns of the other files that such a run writes."""

    def __init__(self, model: LightningModule, folder: str | os.PathLike[str], trainer_options: dict[str, Any]) -> None:
        self.model = model
        """After `fit`, on rank 0, it holds the best weights. Under DeepSpeed it is then a whole copy."""
        self.folder = Path(folder).expanduser()
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"the run folder '{folder}' is a file: choose another")
        options = dict(with_default_strategy(trainer_options))
        callbacks = _as_list(options.get("callbacks"), Callback)
        self.criterion: Criterion | None = None
        self.add_callbacks(callbacks)
        options["callbacks"] = callbacks
        options["logger"] = [*_as_list(options.get("logger"), Logger), RunLogger(self.folder)]
        options["default_root_dir"] = options.get("default_root_dir") or self.folder
        self.trainer = Trainer(**options)

    def add_callbacks(self, callbacks: list[Callback]) -> None:
        self.add_scoring(callbacks)
        self._scaling = find_or_add(callbacks, ScalingReport)

    def add_scoring(self, callbacks: list[Callback]) -> None:
        suited = BackgroundAUPR if criterion_for(self.model) == BY_AUPR else BackgroundRMSE
        self._background = find_or_add(callbacks, BackgroundScore, suited)
        self._best = find_or_add(callbacks, BestCheckpoint)
        self._best.folder = self._best.folder or self.folder.absolute()
        plots = find_or_add(callbacks, Plots)
        plots.folder = plots.folder or self.folder.absolute() / PLOTS
        self.criterion = self._background._criterion

    def fit(self, config: str, **fit_arguments: Any) -> dict[str, Any]:
        """Train, and write the folder. On rank 0, return the summary. `config` is the text of `config.yaml`.

        Raises ValueError if no snapshot had a score, as when the validation rows hold no positive.
        """
        _private.callbacks(self.trainer).insert(0, _OpenFolder(self.folder, config, self.results))
        self.trainer.fit(self.model, **fit_arguments)
        if not self.trainer.is_global_zero or _private.is_fast_dev_run(self.trainer):
            return {}
        best = {} if self.criterion is None else {f"best_val_{self.criterion.name}": None}
        summary = {**best, "workers": self.trainer.world_size, **self.work_done()}
        if not summary["rows_seen"] and (self.folder / SUMMARY).exists():  # The resume of a run that had finished.
            summary = json.loads((self.folder / SUMMARY).read_text(encoding="utf-8"))
        summary |= self.assess_best()
        with replacing(self.folder / SUMMARY, text=True) as file:
            json.dump({name: _json_value(value) for name, value in summary.items()}, file, indent=2)
            file.write("\n")
        tracking.record_summary(self.trainer, {name: value for name, value in summary.items() if name != "per_worker"})
        if self.criterion is not None and any(summary[name] is None for name in best):
            raise ValueError(
                f"no snapshot was kept as the best: see {self.criterion.monitor} in {self.folder / METRICS}"
            )
        return summary

    def work_done(self) -> dict[str, Any]:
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

    def assess_best(self) -> dict[str, Any]:
        assert self._best.folder is not None
        path, name = self._best.folder / BEST, self._background._criterion.name
        if not path.exists() or (best := read_score(path)) is None:
            return {}
        summary = {f"best_val_{name}": best.score, "best_step": best.step, "best_checkpoint": str(path)}
        weights, table, scorer = read_weights(path), _private.datamodule(self.model), self._background._scorer
        if scorer is None and not sharded.is_sharded(self.trainer):  # It trained in another process, or not at all.
            scorer = Scorer(self.trainer)
        if scorer is not None:
            scorer.module.load_state_dict(weights)
            if isinstance(table, TableDataModule) and table.has_test_split:
                metrics = self._background._criterion.measure("test", *scorer.rows(table.test_dataloader()), None)
                summary[f"test_{name}"] = metrics[f"test/{name}"]
        if not sharded.is_sharded(self.trainer):
            self.model.load_state_dict(weights)
        elif scorer is not None:
            self.model = scorer.module
        return summary


class _OpenFolder(Callback):
    """Set an earlier run aside only once this one is ready to train, so that a mistake changes nothing."""

    def __init__(self, folder: Path, config: str, results: tuple[str, ...]) -> None:
        self._folder, self._results = folder, results
        self._config = config

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or _private.is_fast_dev_run(trainer):
            return
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        resuming = trainer.ckpt_path is not None and Path(trainer.ckpt_path).parent.resolve() == folder.resolve()
        if not resuming:
            patterns = (*PATTERNS, CONFIG, METRICS, SUMMARY, PLOTS, *self._results)
            if moved_to := set_aside(folder, [path for pattern in patterns for path in folder.glob(pattern)]):
                log.info("Moved an earlier run to %s.", moved_to)
        with replacing(folder / CONFIG, text=True) as file:
            file.write(self._config)
        tracking.record_config(trainer, yaml.safe_load(self._config) or {})


def _as_list(value: Any, kind: type) -> list[Any]:
    return [value] if isinstance(value, kind) else [] if value is None or isinstance(value, bool) else list(value)


def find_or_add(callbacks: list[Callback], kind: type[C], default: type[C] | None = None) -> C:
    for callback in callbacks:
        if isinstance(callback, kind):
            return callback
    callbacks.append(added := (default or kind)())
    return added


def _json_value(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
