"""The program's subcommands for a solver that has a data module of its own, and so no loaders."""

from pathlib import Path
from typing import Any

from lightning_kan.cli.program import Program
from lightning_kan.cli.scores_file import write_tables
from lightning_kan.runs.warm_start import load_weights


class SolverProgram(Program):
    def validate(self, model: Any, datamodule: Any, **arguments: Any) -> None:
        self._assess(model, datamodule, "val")

    def test(self, model: Any, datamodule: Any, **arguments: Any) -> None:
        self._assess(model, datamodule, "test")

    def _write_scores(self, model: Any, datamodule: Any, out: Path) -> int:
        load_weights(model, self._checkpoint)
        return write_tables(out, model.predictions(datamodule))

    def _assess(self, model: Any, datamodule: Any, part: str) -> None:
        load_weights(model, self._checkpoint)
        for name, value in model.assess(datamodule, part).items():
            print(f"{part}/{name}: {value:.6g}")
