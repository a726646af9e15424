"""A solver's run folder."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Callback

from lightning_kan import tracking
from lightning_kan.callbacks import SolverCheckpoint
from lightning_kan.callbacks.best_checkpoint import BEST
from lightning_kan.callbacks.plots import PLOTS
from lightning_kan.checkpoints import read_weights
from lightning_kan.files import replacing
from lightning_kan.runs.run import Run, find_or_add
from lightning_kan.solvers import Solver
from lightning_kan.solvers.supervised import SupervisedSolver


class SolverRun(Run):
    """The folder also gets the solver's results and pictures, which are those of `best.ckpt`."""

    model: Solver
    results: tuple[str, ...] = (
        "[WH].npy",
        "embedding.npy",
        "image.npy",
        "coef.csv",
        "path.csv",
        "user_factors.npy",
        "item_factors.npy",
    )
    results += ("user_ids.csv", "item_ids.csv", "model.txt", "model-[0-9]*.txt")

    def add_callbacks(self, callbacks: list[Callback]) -> None:
        if isinstance(self.model, SupervisedSolver):
            self.add_scoring(callbacks)
        else:
            self._keeper = find_or_add(callbacks, SolverCheckpoint)
            self._keeper.folder = self._keeper.folder or self.folder.absolute()

    def work_done(self) -> dict[str, Any]:
        effort, solver = self.model._effort, self.model
        assert effort is not None
        return {
            "rows_seen": effort.rows,
            "fit_seconds": effort.seconds,
            "rows_per_second": effort.seconds and effort.rows / effort.seconds,
            "verdict": effort.verdict,
            "steps": solver._record.steps,
            "converged": solver.converged,
        }

    def assess_best(self) -> dict[str, Any]:
        from lightning_kan import figures  # Importing the package must not load matplotlib.

        solver = self.model
        summary, pictures = {"objective": solver.objective}, solver.pictures()
        if isinstance(solver, SupervisedSolver):
            summary |= super().assess_best()
        else:
            assert self._keeper.folder is not None
            if solver._record.best_step not in (None, solver._record.steps):
                solver.load_state_dict(read_weights(self._keeper.folder / BEST))
            summary = {"objective": solver.objective, "best_checkpoint": str(self._keeper.folder / BEST)}  # type: ignore[dict-item]
        for name, result in solver.results().items():
            _write(self.folder / name, result)
        paths = [figures.save(figure, self.folder / PLOTS / f"{name}.png") for name, figure in pictures.items()]
        tracking.upload_pictures(self.trainer, paths)
        return summary | solver.findings()


def _write(path: Path, result: Any) -> None:
    from pyarrow import csv

    with replacing(path) as file:
        if isinstance(result, str):
            file.write(result.encode())
        elif isinstance(result, pa.Table):
            file.write(",".join(result.column_names).encode() + b"\n")
            csv.write_csv(result, file, csv.WriteOptions(include_header=False))
        else:
            np.save(file, result.numpy())
