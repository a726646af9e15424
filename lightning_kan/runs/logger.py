"""The run's `metrics.csv`."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_kan._core.files import replacing

METRICS = "metrics.csv"


class RunLogger(Logger):
    """A logger that appends each row to `metrics.csv` at once. Lightning's would erase the file when a run resumes."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._path = folder / METRICS
        self._columns: list[str] = []

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> None:
        return None

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """`config.yaml` and the checkpoints hold these."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, "epoch": None, **metrics}
        if not row.keys() <= set(self._columns):
            self._widen(list(row))
        with self._path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _widen(self, names: list[str]) -> None:
        lines = self._path.read_text(encoding="utf-8").splitlines(keepends=True) if self._path.exists() else []
        earlier = csv.DictReader(lines)
        self._columns = list(dict.fromkeys([*(earlier.fieldnames or ()), *names]))
        with replacing(self._path, text=True) as file:
            writer = csv.DictWriter(file, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(earlier)
