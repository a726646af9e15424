"""One fit with the default strategy and callbacks, into a run folder."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger

from lightning_kan._core.checkpoint import (
    BEST,
    LAST,
    REFIT,
    our_entry,
    read_any_checkpoint,
    score_in,
    stamp,
    write_checkpoint,
)
from lightning_kan._core.criteria import BY_AUPR, criterion_for
from lightning_kan._core.files import AnyPath, PathName, reaching
from lightning_kan._core.protocols import ReadsTables, implements, task_of
from lightning_kan._lightning import slurm, tracking, zero
from lightning_kan._lightning.trainer import datamodule, first_device, is_fast_dev_run
from lightning_kan.callbacks import BackgroundAUPR, BackgroundRMSE, BestCheckpoint, JobReport, Plots, ScalingReport
from lightning_kan.callbacks.background import BackgroundScore
from lightning_kan.callbacks.plots import PLOTS
from lightning_kan.callbacks.progress import ModelSize, Progress
from lightning_kan.callbacks.scoring import Scorer
from lightning_kan.callbacks.snapshot import Stamper, capture_checkpoint
from lightning_kan.data import TableDataModule
from lightning_kan.runs.folder import METRICS, RunFolder, RunLogger
from lightning_kan.runs.lock import locked
from lightning_kan.runs.refit import Refit
from lightning_kan.solvers import Solver

C = TypeVar("C", bound=Callback)


def with_default_strategy(options: dict[str, Any]) -> dict[str, Any]:
    """Return Trainer options in which "auto" means `kan_ps` on CPUs and CUDA. Even one worker then resumes exactly.

    On a Mac, the accelerator "auto" means the CPU: MPS is one device, and has neither our kernels nor float64.
    """
    kind = first_device(accelerator := options.get("accelerator", "auto")).type
    if (accelerator, kind) == ("auto", "mps"):
        options, kind = options | {"accelerator": "cpu"}, "cpu"
    is_ours = options.get("strategy", "auto") == "auto" and kind in ("cpu", "cuda")
    return options | {"strategy": "kan_ps"} if is_ours else options


def with_progress(options: dict[str, Any]) -> dict[str, Any]:
    """Return Trainer options with our progress bar, unless they turn the bar off or bring one."""
    callbacks = _as_list(options.get("callbacks"), Callback)
    if options.get("enable_progress_bar") is not False and not options.get("barebones"):
        _find_or_add(callbacks, ProgressBar, Progress)
    return options | {"callbacks": callbacks}


class Run:
    """One fit of `model` into `folder`. Our callbacks are added to `trainer_options` unless they are there.

    `config` is the text of `config.yaml`. With `refit`, a second fit on all rows follows, into `refit.ckpt`.
    """

    def __init__(
        self,
        model: LightningModule,
        folder: PathName,
        trainer_options: dict[str, Any],
        config: str,
        refit: bool = False,
    ) -> None:
        self.model = model
        """After `fit`, on rank 0, it holds the best weights. Under DeepSpeed it is then a whole copy."""
        self.folder = RunFolder(folder)
        self._background: BackgroundScore | None = None
        options = with_progress(with_default_strategy(trainer_options))
        self._refit = Refit(options) if refit else None
        (callbacks := options["callbacks"]).insert(0, _OpenFolder(self.folder, config))
        if options.get("enable_model_summary") is not False and model.example_input_array is None:
            _find_or_add(callbacks, ModelSummary, ModelSize)
            options["enable_model_summary"] = False
        self._best = _find_or_add(callbacks, BestCheckpoint)
        self._best.folder = self._best.folder or self.folder.path.absolute()
        self._add_callbacks(callbacks)
        options["logger"] = [*_as_list(options.get("logger"), Logger), RunLogger(self.folder.path)]
        root = self.folder.path if isinstance(self.folder.path, Path) else str(folder)
        options["default_root_dir"] = options.get("default_root_dir") or root
        self.trainer = Trainer(**options)

    def fit(self, ckpt_path: PathName | None = None, **fit_arguments: Any) -> dict[str, Any]:
        """Train, and write the folder. On rank 0, return the summary.

        A SLURM job that was requeued goes on from what it saved, whatever `ckpt_path` is.

        Raises:
            OSError: Another fit is using the folder.
            ValueError: No snapshot had a score, as when the validation rows hold no positive.
        """
        trainer = self.trainer
        if self._refit is not None:
            self._refit.check(self.model, fit_arguments.get("datamodule"), trainer)
        writes = trainer.is_global_zero and not is_fast_dev_run(trainer)
        with locked(self.folder.path) if writes else nullcontext() as check_lock:
            start: Any = slurm.choose_checkpoint(trainer, self._best_path.with_name(LAST), ckpt_path)
            trainer.fit(self.model, ckpt_path=start, **fit_arguments)
            if check_lock is None:
                return {}
            check_lock()
            return self._summarise()

    def _summarise(self) -> dict[str, Any]:
        criterion = self._background and self._background.score_criterion
        summary: dict[str, Any] = {f"best_val_{criterion.name}": None} if criterion else {}
        summary |= {"workers": self.trainer.world_size} | self._work_done()
        if not summary["rows_seen"]:  # The resume of a run that had finished.
            summary = self.folder.summary() or summary
        summary |= self._assess_best()
        self.folder.write_summary(summary)
        if self._refit is not None and "best_step" in summary:
            self.folder.write_summary(summary := summary | self._fit_again(self._refit, summary["best_step"]))
        tracking.record_summary(self.trainer, {name: value for name, value in summary.items() if name != "per_worker"})
        if criterion and summary[f"best_val_{criterion.name}"] is None:
            raise ValueError(
                f"no snapshot was kept as the best: see {criterion.monitor} in {self.folder.path / METRICS}"
            )
        return summary

    def _fit_again(self, refit: Refit, steps: int) -> dict[str, Any]:
        table, path = datamodule(self.trainer), self.folder.path / REFIT
        assert isinstance(table, TableDataModule)
        assert self._background is not None
        bar = {"enable_progress_bar": self.trainer.progress_bar_callback is not None}
        self.model = refit(self.model, table := table.with_all_rows(), steps, **with_progress(bar))
        write_checkpoint(capture_checkpoint(refit.trainer) or {}, path)
        scored = self._test_score(self._background.make_scorer(refit.trainer), table)
        return {"refit_checkpoint": str(path)} | {f"refit_{name}": score for name, score in scored.items()}

    def _test_score(self, scorer: Scorer, table: object) -> dict[str, float]:
        assert self._background is not None
        if not (isinstance(table, TableDataModule) and table.has_test_split):
            return {}
        criterion = self._background.score_criterion
        metrics = criterion.measure("test", *scorer.rows(table.test_dataloader()), None)
        return {f"test_{criterion.name}": metrics[f"test/{criterion.name}"]}

    @property
    def _best_path(self) -> AnyPath:
        assert self._best.folder is not None
        return self._best.folder / BEST

    def _add_callbacks(self, callbacks: list[Callback]) -> None:
        self._add_scoring(callbacks)
        self._scaling = _find_or_add(callbacks, ScalingReport)

    def _add_scoring(self, callbacks: list[Callback]) -> None:
        suited = BackgroundAUPR if criterion_for(task_of(self.model)) == BY_AUPR else BackgroundRMSE
        self._background = _find_or_add(callbacks, BackgroundScore, suited)
        plots = _find_or_add(callbacks, Plots)
        plots.folder = plots.folder or self.folder.path.absolute() / PLOTS

    def _work_done(self) -> dict[str, Any]:
        report = self._scaling.report or JobReport([], 0.0)
        return _rates(sum(worker.rows for worker in report.workers), report.seconds) | {
            "lost_workers": [worker.rank for worker in report.workers if worker.lost],
            "verdict": self._scaling.verdict,
            "per_worker": [asdict(worker) for worker in report.workers],
        }

    def _assess_best(self) -> dict[str, Any]:
        """Load the best weights into the model, and return their scores."""
        assert self._background is not None
        path, criterion, scorer = self._best_path, self._background.score_criterion, self._background.snapshot_scorer
        with reaching(path, "read"):
            exists = path.exists()
        if not exists or (best := score_in(checkpoint := read_any_checkpoint(path), path)) is None:
            return {}
        summary = {f"best_val_{criterion.name}": best.score, "best_step": best.step, "best_checkpoint": str(path)}
        weights, table = checkpoint["state_dict"], datamodule(self.trainer)
        if scorer is None and not zero.is_sharded(self.trainer):  # It trained in another process, or not at all.
            scorer = self._background.make_scorer(self.trainer)
        if scorer is not None:
            scorer.module.load_state_dict(weights)
            summary |= self._test_score(scorer, table)
        if not zero.is_sharded(self.trainer):
            self.model.load_state_dict(weights)
        elif scorer is not None:
            self.model = scorer.module
        if implements(model := self.model, ReadsTables):
            model.take_validation_notes(our_entry(checkpoint))
        return summary


class _OpenFolder(Stamper):
    """A callback that sets an earlier run aside once this one is ready to train, so that a mistake changes nothing.

    Checkpoints get the config's data and model options, for a resume to take.
    """

    def __init__(self, folder: RunFolder, config: str) -> None:
        self._folder, self._config, self._options = folder, config, yaml.safe_load(config) or {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is not None:  # Every rank must have read it before it can be moved.
            trainer.strategy.barrier()
        if trainer.is_global_zero and not is_fast_dev_run(trainer):
            self._folder.open(self._config, trainer.ckpt_path)
            tracking.record_config(trainer, self._options)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        tracking.finalize_early(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if "data" in self._options:
            given = self._options["model"].get("init_args", {})
            stamp(checkpoint, pl_module, data_options=self._options["data"], model_options=given)


def _rates(rows: int, seconds: float) -> dict[str, Any]:
    return {"rows_seen": rows, "fit_seconds": seconds, "rows_per_second": seconds and rows / seconds}


def _as_list(value: Any, kind: type) -> list[Any]:
    return [value] if isinstance(value, kind) else [] if value is None or isinstance(value, bool) else list(value)


def _find_or_add(callbacks: list[Callback], kind: type[C], default: type[C] | None = None) -> C:
    for callback in callbacks:
        if isinstance(callback, kind):
            return callback
    callbacks.append(added := (default or kind)())
    return added


class SolverRun(Run):
    """A solver's fit into a folder, which also gets the results of `best.ckpt`, and the pictures."""

    model: Solver

    def _add_callbacks(self, callbacks: list[Callback]) -> None:
        if implements(self.model, ReadsTables):
            self._add_scoring(callbacks)

    def _work_done(self) -> dict[str, Any]:
        effort, solver = self.model.last_effort, self.model
        ending = {"verdict": effort.verdict, "steps": solver.step_record.steps, "converged": solver.converged}
        return _rates(effort.rows, effort.seconds) | ending

    def _assess_best(self) -> dict[str, Any]:
        from lightning_kan._core import figures  # Importing the package must not load matplotlib.

        solver, pictures = self.model, self.model.pictures()
        if self._background is not None:
            summary: dict[str, Any] = {"objective": solver.objective} | super()._assess_best()
        else:
            if solver.step_record.best_step not in (None, solver.step_record.steps):
                solver.load_state_dict(read_any_checkpoint(self._best_path)["state_dict"])
            summary = {"objective": solver.objective, "best_checkpoint": str(self._best_path)}
            if solver.step_record.best_step is not None:
                summary["best_step"] = solver.step_record.steps
        self.folder.write_results(results := solver.results())
        paths = [figures.save(figure, self.folder.path / PLOTS / f"{name}.png") for name, figure in pictures.items()]
        tracking.upload_pictures(self.trainer, paths)
        return summary | solver.findings() | {"results": [*results]}
