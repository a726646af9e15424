"""The checkpoint format: an ordinary Lightning checkpoint with one more entry, `lightning_kan`.

| Key in that entry | Written by | Holds |
|---|---|---|
| `format`, `class` | both | the format version, and the shortest import path of the module's class |
| `plan`, `preprocessing` | our modules | what the network was built from, and the fitted preprocessing if any |
| `tables` | the KANs | what the `tabular` recipe has counted of each category |
| `solver` | solvers | which solver the state dict is of |
| `unaveraged` | our modules | where the state dict is a moving average, the weights from which a resume goes on |
| `data_options`, `model_options` | the program | the fit's `--data.*` and `--model.*`, as they were given |
| `run` | `BestCheckpoint` | the run's id, which a resume keeps |
| `slurm_job`, `slurm_restarts` | `BestCheckpoint` | under SLURM, the job's id and how often it had been requeued |
| `val_aupr` or `val_rmse`, `val_loss` | `BestCheckpoint` | these weights' scores |
| `sample_score` | `BestCheckpoint` | where that is exact, the score on the sample of rows that ranked the snapshots |
| `curves` | classifiers | the validation rows' precision and recall at each threshold |
"""

import itertools
import math
import os
import pickle
import sys
import warnings
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_kan._core.criteria import CRITERIA, Criterion
from lightning_kan._core.files import AnyPath, PathName, as_path, local_copy, reaching, replacing

KEY = "lightning_kan"
FORMAT = 2
BEST, LAST, REFIT = "best.ckpt", "last.ckpt", "refit.ckpt"


class CheckpointError(ValueError):
    """A file is not a checkpoint that this version can open, or does not suit the model."""


class ScoredFile(NamedTuple):
    """A checkpoint file with the validation score that it holds."""

    path: AnyPath
    score: float
    step: int
    run: str
    criterion: Criterion
    loss: float = 0.0
    """Settles a tie, for a module that has calibrated probabilities."""
    sample_score: float | None = None

    @property
    def rank(self) -> tuple[float, float, int, bool]:
        """A key that sorts the best first. Of equal scores and losses, the earlier one wins."""
        score = self.score if self.sample_score is None else self.sample_score
        return -self.criterion.merit(score), self.loss, self.step, self.path.name != BEST


def class_path(kind: type) -> str:
    """Return a class's shortest import path. Stored files hold that one, so they outlive a move of its module."""
    packages = itertools.accumulate(kind.__module__.split("."), "{}.{}".format)
    exporting = (name for name in packages if getattr(sys.modules.get(name), kind.__qualname__, None) is kind)
    return f"{next(exporting, kind.__module__)}.{kind.__qualname__}"


def stamp(checkpoint: dict[str, Any], module: object, **entries: Any) -> None:
    """Add the format version, the module's class and `entries` to a checkpoint."""
    checkpoint.setdefault(KEY, {}).update({"format": FORMAT, "class": class_path(type(module)), **entries})


def our_entry(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the `lightning_kan` entry, empty for somebody else's checkpoint. A newer format is refused."""
    entry: dict[str, Any] = checkpoint.get(KEY, {})
    if entry.get("format", FORMAT) > FORMAT:
        raise CheckpointError(
            f"the checkpoint has format {entry['format']}, but this version reads up to {FORMAT}: upgrade lightning-kan"
        )
    return entry


def write_checkpoint(checkpoint: dict[str, Any], path: AnyPath) -> None:
    """Write atomically. A failure leaves any earlier file whole, and raises an `OSError` that names the cause."""
    begin_checkpoint(checkpoint, path)()


def begin_checkpoint(checkpoint: dict[str, Any], path: AnyPath) -> Callable[[], None]:
    """Do the part of a write that reads the tensors. Return the rest, which waits for the disk or the upload."""
    with ExitStack() as stack:
        save_into(checkpoint, stack.enter_context(replacing(path)))
        return stack.pop_all().close


def save_into(checkpoint: dict[str, Any], file: Any) -> None:
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:
        # torch answers a failed write by closing the archive, and the error from that hides the first.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read_checkpoint(path: PathName, *, checksums: bool = True) -> dict[str, Any]:
    """Load a file or a URL onto the CPU without running any code from it."""
    with local_copy(as_path(path)) as file:
        return _read(file, path, checksums)


def _read(file: Path, path: PathName, checksums: bool) -> dict[str, Any]:
    """Load `file`, which the user knows as `path`."""
    if os.path.isdir(file):
        raise FileNotFoundError(f"checkpoint '{path}' is a folder: name a file in it, such as best.ckpt")
    if not os.path.isfile(file):
        raise FileNotFoundError(f"checkpoint '{path}' not found")
    try:
        if checksums:
            _check_sums(file)
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"'{path}' holds Python objects that are not safe to load, or is damaged") from error
    except PermissionError:
        raise
    except Exception as error:
        raise CheckpointError(f"'{path}' is not a checkpoint, or is truncated or damaged") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise CheckpointError(
            f"'{path}' is not a Lightning checkpoint: it has no state_dict. Weights alone go in warm_start"
        )
    our_entry(checkpoint)
    return checkpoint


def read_any_checkpoint(path: AnyPath, *, checksums: bool = True) -> dict[str, Any]:
    """As `read_checkpoint`, with a placeholder for each object that is not safe to load."""
    with local_copy(path) as file:
        try:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        except Exception:
            names = []  # Reading the file then says what is wrong with it.
        with torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
            return _read(file, path, checksums)


def score_in(checkpoint: dict[str, Any], path: AnyPath) -> ScoredFile | None:
    """Return what `BestCheckpoint` stored in the checkpoint that was read from `path`."""
    entry = our_entry(checkpoint)
    for criterion in CRITERIA:
        if (score := entry.get(f"val_{criterion.name}")) is not None:
            rest = entry.get("val_loss", 0.0), entry.get("sample_score")
            return ScoredFile(path, score, checkpoint["global_step"], entry["run"], criterion, *rest)
    return None


def read_score(path: AnyPath) -> ScoredFile | None:
    """Return a file's score. One that cannot be read gives a warning and None."""
    try:
        return score_in(read_any_checkpoint(path), path)
    except (CheckpointError, OSError) as error:
        warnings.warn(f"skipping {path}: {error}", stacklevel=2)
        return None


def entry_of(path: AnyPath) -> dict[str, Any]:
    """Return a file's `lightning_kan` entry, which is empty if the file cannot be read. No tensor is read."""
    try:
        return our_entry(read_any_checkpoint(path, checksums=False))
    except (CheckpointError, OSError):
        return {}


def run_of(path: AnyPath) -> str | None:
    """Return the id of the run that wrote a file, if it can be told."""
    return entry_of(path).get("run")


def checkpoints_in(folder: AnyPath) -> list[AnyPath]:
    """Return the files that have the names which `BestCheckpoint` gives."""
    patterns = BEST, LAST, *(f"{criterion.name}=*.ckpt" for criterion in CRITERIA)
    with reaching(folder, "list"):
        return [path for pattern in patterns for path in folder.glob(pattern)]


def find_best_checkpoint(folder: PathName) -> AnyPath | str:
    """Return the `.ckpt` file with the best stored validation AUPR or RMSE in `folder` or below it.

    Names and dates play no part. The search includes earlier runs that were set aside in the folder, and so can
    compare the runs of a sweep.

    A local folder gives a `Path`. A URL gives a string, which all of Lightning takes, unless it has storage options
    that only a `UPath` can hold.

    Raises:
        FileNotFoundError: No checkpoint there has a score.
        CheckpointError: Some have an AUPR and others an RMSE.
    """
    folder = as_path(folder)
    with reaching(folder, "list"):
        paths: list[AnyPath] = [path for path in folder.rglob("*.ckpt") if path.is_file()]
    scored = [file for file in map(read_score, sorted(paths)) if file and not math.isnan(file.score)]
    if not scored:
        with reaching(folder, "list"):
            problem = "holds no checkpoint with a validation AUPR or RMSE" if folder.is_dir() else "is not a folder"
        raise FileNotFoundError(f"'{folder}' {problem}")
    if len({file.criterion for file in scored}) > 1:
        raise CheckpointError(f"'{folder}' holds both classifiers and regressors: name a file, or a folder of one kind")
    best = min(scored, key=lambda file: file.rank).path
    return best if isinstance(best, Path) or best.storage_options else str(best)


def _check_sums(path: Path) -> None:
    """Check the checksum that torch writes for each tensor, unless told not to. It loads a changed one silently."""
    with zipfile.ZipFile(path) as archive:
        if any(member.CRC for member in archive.infolist()) and (changed := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {changed} is wrong")


class _Placeholder:
    """Stands in for an object of a class that is not safe to load, such as another module's hyperparameter."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass
