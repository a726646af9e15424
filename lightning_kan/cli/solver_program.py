"""The program's subcommands for a solver."""

from typing import Any

from lightning.pytorch import LightningModule

from lightning_kan.cli.program import Program, UsageError
from lightning_kan.cli.scores_file import open_scores
from lightning_kan.runs.run import Run
from lightning_kan.runs.solver_run import SolverRun
from lightning_kan.runs.warm_start import load_weights
from lightning_kan.solvers.supervised import SupervisedSolver


class SolverProgram(Program):
    """A solver that reads a table as the KAN does is also tested and predicts as the KAN does."""

    run_class: type[Run] = SolverRun

    def fit(self, model: Any, datamodule: Any, **arguments: Any) -> None:
        if self._options["warm_start"] is not None:
            raise UsageError("--warm_start is for models trained by gradient; a solver resumes with --ckpt_path")
        if isinstance(model, SupervisedSolver):
            super().fit(model, datamodule, **arguments)
        else:
            self.run_and_report(datamodule, arguments)

    def validate(self, model: Any, datamodule: Any, ckpt_path: str, **arguments: Any) -> None:
        if isinstance(model, SupervisedSolver):
            super().validate(model, datamodule, ckpt_path, **arguments)
        else:
            self._assess(model, datamodule, "val")

    def test(self, model: Any, datamodule: Any, ckpt_path: str, **arguments: Any) -> None:
        if isinstance(model, SupervisedSolver):
            super().test(model, datamodule, ckpt_path, **arguments)
        else:
            self._assess(model, datamodule, "test")

    def write_scores(self, model: LightningModule, datamodule: Any, out: Any) -> int:
        if isinstance(model, SupervisedSolver):
            return super().write_scores(model, datamodule, out)
        load_weights(model, self._checkpoint)
        rows = 0
        with open_scores(out) as write:
            for table in model.predictions(datamodule):  # type: ignore[operator]
                write(table)
                rows += len(table)
        return rows

    def _assess(self, model: Any, datamodule: Any, part: str) -> None:
        load_weights(model, self._checkpoint)
        for name, value in model.assess(datamodule, part).items():
            print(f"{part}/{name}: {value:.6g}")
