"""A solver's run."""

from typing import Any

from lightning.pytorch import Callback

from lightning_kan._core.checkpoint import read_any_checkpoint
from lightning_kan._core.protocols import TableModel, implements
from lightning_kan._lightning import tracking
from lightning_kan.callbacks.plots import PLOTS
from lightning_kan.runs.run import Run, rates
from lightning_kan.solvers import Solver


class SolverRun(Run):
    """A solver's fit into a folder, which also gets the results of `best.ckpt`, and the pictures."""

    model: Solver

    def _add_callbacks(self, callbacks: list[Callback]) -> None:
        if implements(self.model, TableModel):
            self._add_scoring(callbacks)

    def _work_done(self) -> dict[str, Any]:
        effort, solver = self.model.last_effort, self.model
        ending = {"verdict": effort.verdict, "steps": solver.step_record.steps, "converged": solver.converged}
        return rates(effort.rows, effort.seconds) | ending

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
