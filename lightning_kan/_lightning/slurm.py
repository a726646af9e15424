"""Requeueing a SLURM job, and telling its own checkpoints from those that another job left in the same folder.

Lightning requeues with an `hpc_ckpt_N.ckpt` in the root folder, and any later fit under SLURM resumes from that.
"""

import os
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_warn

from lightning_kan._core.checkpoint import entry_of, run_of
from lightning_kan._core.files import AnyPath, PathName, as_path, reaching, remove_file
from lightning_kan._lightning import zero
from lightning_kan._lightning.trainer import root_folder

_REQUEUE_FILES = "hpc_ckpt_*.ckpt"


def job_stamp() -> dict[str, Any]:
    """Return the entries by which a checkpoint tells which job wrote it. There are none outside SLURM."""
    job = os.environ.get("SLURM_JOB_ID")
    return {} if job is None else {"slurm_job": job, "slurm_restarts": _restarts()}


def requeue_signal(trainer: Trainer) -> int | None:
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        return environment.requeue_signal
    return None


def requeue(trainer: Trainer) -> None:
    """Write Lightning's own checkpoint, and have rank 0 call `scontrol requeue`. Ranks in step must all call this."""
    trainer._signal_connector._slurm_sigusr_handler_fn(requeue_signal(trainer) or 0, None)  # type: ignore[arg-type]


def requeue_files(folder: AnyPath) -> list[AnyPath]:
    with reaching(folder, "list"):
        return [*folder.glob(_REQUEUE_FILES)]


def remove_requeue_files(trainer: Trainer, run: str) -> None:
    """Remove those of a run that has finished, which the next job in the folder would otherwise resume."""
    for path in requeue_files(root_folder(trainer)) if SLURMEnvironment.detect() else ():
        if run_of(path) == run:
            remove_file(path)


def warn_of_another_jobs_file(trainer: Trainer) -> None:
    if SLURMEnvironment.detect() and not _restarts() and as_path(trainer.ckpt_path or "").match(_REQUEUE_FILES):
        rank_zero_warn(
            f"This SLURM job was not requeued, but resumes {trainer.ckpt_path}, which Lightning does for any job in "
            "that folder. To start afresh, remove the file or choose another default_root_dir."
        )


def choose_checkpoint(trainer: Trainer, last: AnyPath, given: PathName | None) -> PathName | None:
    """Return the `ckpt_path` for a fit: what this job saved before it was requeued, or else the one that was given.

    If that is None, the trainer will not take another job's file in its place.
    """
    # Under Lightning's own DeepSpeed strategies only its own file resumes, and that is a folder which we cannot read.
    if not SLURMEnvironment.detect() or (_restarts() and zero.writes_folders(trainer)):
        return given
    connector, job = trainer._checkpoint_connector, os.environ.get("SLURM_JOB_ID")
    for name in filter(None, (last, connector._hpc_resume_path)) if _restarts() else ():
        entry = entry_of(path := as_path(name))
        if entry.get("slurm_job", "") == job and entry["slurm_restarts"] < _restarts():
            return str(path)
    connector._user_managed = given is None
    return given


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))
