"""The files of a run folder. Nothing that was there before a run is overwritten: it is moved into `earlier-N`."""

import csv
import io
import json
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_kan._core.checkpoint import BEST, LAST, REFIT, checkpoints_in, run_of
from lightning_kan._core.files import AnyPath, PathName, as_path, reaching, remove_partial_files, replacing, set_aside
from lightning_kan._lightning.slurm import requeue_files
from lightning_kan.callbacks.plots import PLOTS

log = logging.getLogger(__name__)

CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.csv", "summary.json"
_SECONDS_BETWEEN_UPLOADS = 60.0


class RunFolder:
    """A run's folder. The summary's `results` names the files that a solver wrote, by which a later run knows them."""

    def __init__(self, path: PathName) -> None:
        self.path = as_path(path)
        with reaching(self.path, "open"):
            is_file = self.path.exists() and not self.path.is_dir()
        if is_file:
            raise NotADirectoryError(f"the run folder '{path}' is a file: choose another")

    def open(self, config: str, ckpt_path: PathName | None) -> None:
        """Set an earlier run aside, unless the fit resumes it, and write the config. The folder must be locked."""
        for folder in (self.path, *self._existing(PLOTS)):
            remove_partial_files(folder)
        earlier = self._existing(CONFIG, SUMMARY, PLOTS, REFIT) | {
            *(requeue_files(self.path) if ckpt_path is None else ())
        }
        if ckpt_path is None or not self._has_checkpoints_of(as_path(ckpt_path)):
            earlier |= {*checkpoints_in(self.path)} | self._existing(METRICS) | self._results()
        elif self._existing(METRICS):  # Or else only the checkpoints were brought here.
            earlier = self._existing(REFIT)
        if moved_to := set_aside(self.path, [*earlier]):
            log.info("Moved an earlier run to %s.", moved_to)
        with replacing(self.path / CONFIG, text=True) as file:
            file.write(config)
        if not self._existing(METRICS):  # A resume knows its own folder by this, even if no row was ever logged.
            with replacing(self.path / METRICS, text=True) as file:
                csv.writer(file).writerow(["step", "epoch"])

    def is_home_of(self, checkpoint: AnyPath) -> bool:
        """Tell whether this is the folder of the run that wrote a file, so that a resume carries on in it."""
        return bool(self._existing(METRICS)) and self._has_checkpoints_of(checkpoint)

    def summary(self) -> dict[str, Any]:
        """Return what `summary.json` holds, which is nothing if there is no such file of ours."""
        try:
            found = json.loads(_text_of(self.path / SUMMARY))
        except ValueError:
            return {}
        return found if isinstance(found, dict) and "rows_seen" in found else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.path / SUMMARY, text=True) as file:
            json.dump({name: _json_value(value) for name, value in summary.items()}, file, indent=2)
            file.write("\n")

    def write_results(self, results: dict[str, Any]) -> None:
        """Write text as it is, an Arrow table as CSV, and a tensor as npy."""
        from pyarrow import csv

        others = self._existing(*results) - self._results()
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

    def _has_checkpoints_of(self, checkpoint: AnyPath) -> bool:
        if str(checkpoint.parent.resolve()).rstrip("/") != str(self.path.resolve()).rstrip("/"):
            return False
        runs = {run_of(path) for path in (checkpoint, *self._existing(BEST, LAST))}
        return len(runs) == 1 and None not in runs

    def _existing(self, *names: str) -> set[AnyPath]:
        with reaching(self.path, "list"):
            return {path for name in names if (path := self.path / name).exists()}

    def _results(self) -> set[AnyPath]:
        names = self.summary().get("results", ())
        with reaching(self.path, "list"):
            return {path for path in self.path.glob("*") if path.name in names}


def _text_of(path: AnyPath) -> str:
    """Return a file's text, which is empty if there is no such file."""
    with reaching(path, "read"):
        return path.read_text(encoding="utf-8") if path.exists() else ""


def _json_value(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


class RunLogger(Logger):
    """A logger that appends each row to `metrics.csv` at once. Lightning's would erase the file when a run resumes.

    An object store cannot append. There the file is kept in memory, and is uploaded once a minute, and when the fit
    ends, however it ends.
    """

    def __init__(self, folder: AnyPath) -> None:
        super().__init__()
        self._path = folder / METRICS
        self._columns: list[str] = []
        self._remote_text: io.StringIO | None = None
        self._has_unsent_rows = False
        self._upload_at = time.monotonic() + _SECONDS_BETWEEN_UPLOADS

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
        if self._remote_text is None:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            return
        csv.DictWriter(self._remote_text, self._columns).writerow(row)
        self._has_unsent_rows = True
        if time.monotonic() >= self._upload_at:
            self._upload()

    def finalize(self, status: str) -> None:
        if self._has_unsent_rows:
            self._upload()

    def _upload(self) -> None:
        assert self._remote_text is not None
        with replacing(self._path, text=True) as file:
            file.write(self._remote_text.getvalue())
        self._has_unsent_rows, self._upload_at = False, time.monotonic() + _SECONDS_BETWEEN_UPLOADS

    def _widen(self, names: list[str]) -> None:
        text = _text_of(self._path) if self._remote_text is None else self._remote_text.getvalue()
        earlier = csv.DictReader(text.splitlines(keepends=True))
        self._columns = list(dict.fromkeys([*(earlier.fieldnames or ()), *names]))
        writer = csv.DictWriter(wider := io.StringIO(), self._columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(earlier)
        if isinstance(self._path, Path):
            with replacing(self._path, text=True) as file:
                file.write(wider.getvalue())
        else:
            self._remote_text = wider
