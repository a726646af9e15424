"""The files of a run folder. Nothing that was there before a run is overwritten: it is moved into `earlier-N`."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_kan.callbacks.plots import PLOTS
from lightning_kan.checkpoints import PATTERNS, resumes_in_place
from lightning_kan.files import replacing, set_aside
from lightning_kan.runs.logger import METRICS

log = logging.getLogger(__name__)

CONFIG, SUMMARY = "config.yaml", "summary.json"


class RunFolder:
    """The summary's `results` names the files that a solver wrote, by which a later run knows them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"the run folder '{path}' is a file: choose another")

    def open(self, config: str, ckpt_path: str | os.PathLike[str] | None) -> None:
        """Set an earlier run aside, unless the fit resumes it, and write the config."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not resumes_in_place(self.path, ckpt_path):
            earlier = self._matching(*PATTERNS, CONFIG, METRICS, SUMMARY, PLOTS) | self._results()
        elif (self.path / METRICS).exists():
            earlier = set()
        else:  # Only the checkpoints were brought here.
            earlier = self._matching(CONFIG, SUMMARY, PLOTS)
        if moved_to := set_aside(self.path, [*earlier]):
            log.info("Moved an earlier run to %s.", moved_to)
        with replacing(self.path / CONFIG, text=True) as file:
            file.write(config)

    def summary(self) -> dict[str, Any]:
        """Return what `summary.json` holds, which is nothing if there is no such file of ours."""
        try:
            found = json.loads((self.path / SUMMARY).read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            return {}
        return found if isinstance(found, dict) and "rows_seen" in found else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.path / SUMMARY, text=True) as file:
            json.dump({name: _json_value(value) for name, value in summary.items()}, file, indent=2)
            file.write("\n")

    def write_results(self, results: dict[str, Any]) -> None:
        """Write text as it is, an Arrow table as CSV, and a tensor as npy."""
        from pyarrow import csv

        others = {path for name in results if (path := self.path / name).exists()} - self._results()
        if moved_to := set_aside(self.path, [*others]):
            log.info("Moved %s to %s.", ", ".join(sorted(path.name for path in others)), moved_to)
        for name, result in results.items():
            with replacing(self.path / name) as file:
                if isinstance(result, str):
                    file.write(result.encode())
                elif isinstance(result, pa.Table):
                    file.write(",".join(result.column_names).encode() + b"\n")
                    csv.write_csv(result, file, csv.WriteOptions(include_header=False))
                else:
                    np.save(file, np.asarray(result))

    def _matching(self, *patterns: str) -> set[Path]:
        return {path for pattern in patterns for path in self.path.glob(pattern)}

    def _results(self) -> set[Path]:
        names = self.summary().get("results", ())
        return {path for path in self.path.iterdir() if path.name in names}


def _json_value(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
