"""Seeded faults in a KAN's fit and in a solver's, on two machines: ``python -m benchmarks.faults``, as root.

Nothing may hang or be left running, and every checkpoint must load. A KAN's fit must count each row once an epoch, and
a solver's must end as one that had no fault. The seed fixes the faults, but not the moment in a step that each meets.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import torch

from benchmarks.faults import jobs
from benchmarks.faults.machines import HOSTS, PORT, Machines, wait_for
from benchmarks.report import hardware
from lightning_kan import KANClassifier, solvers
from lightning_kan._core.checkpoint import read_checkpoint
from lightning_kan.runs.folder import SUMMARY

_KAN_FAULTS = {"kill": 8, "freeze": 4, "SIGTERM": 1, "join": 1, "cut": 3}
_SOLVER_FAULTS = {"freeze": 2, "SIGTERM": 4, "cut": 2}
_FAULTS_A_LAUNCH = 15
_JOIN = ["lightning_kan", "join", f"{HOSTS[0]}:{PORT}", "--devices", 2, "--wait", 5]


class Trial:
    def __init__(self, machines: Machines, folder: Path, seed: int) -> None:
        self.machines, self.folder, self.chance = machines, folder, random.Random(seed)
        self.faults, self.launches = Counter[str](), 0
        self._started: list[subprocess.Popen[bytes]] = []
        self._undoing: list[threading.Timer] = []

    def start(self, machine: int, *arguments: object, **variables: str) -> subprocess.Popen[bytes]:
        self._started.append(self.machines.start(machine, [*arguments], self.folder / f"log{machine}.txt", **variables))
        return self._started[-1]

    def training(self, machines: tuple[int, ...] = (0, 1), attempt: int = 0) -> dict[int, psutil.Process]:
        """Return by rank the processes that have taken a step, and still run."""
        running = {process.pid: process for process in self.machines.processes(machines)}
        notes = sorted([*map(int, note.stem.split("-"))] for note in self.folder.glob(f"*-{attempt}.pid"))
        return {rank: running[pid] for rank, pid, _ in notes if pid in running}

    def strike(self, fault: str, victim: psutil.Process | None = None, seconds: float = 0.0) -> None:
        """A freeze or a cut lasts for `seconds`."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if fault == "join":
                self.start(1, *_JOIN)
            elif fault == "cut":
                self.machines.set_link(up=False)
                self._undo(seconds, lambda: self.machines.set_link(up=True))
            elif fault == "freeze":
                victim.suspend()
                self._undo(seconds, victim.resume)
            else:
                victim.kill() if fault.startswith("kill") else victim.terminate()
            self.faults[fault] += 1

    def wait_until_undone(self) -> None:
        while self._undoing:
            self._undoing.pop().join()

    def end_launch(self, kind: type) -> None:
        self.wait_until_undone()
        wait_for(lambda: None not in [each.poll() for each in self._started], "the job to end")
        wait_for(lambda: not [*self.machines.processes()], "the processes that the job left running")
        for note in self.folder.glob("*.pid"):
            note.unlink()
        for path in self.folder.glob("run/*.ckpt"):
            kind.load_from_checkpoint(path)
        self.launches += 1

    def _undo(self, seconds: float, action: Callable[[], None]) -> None:
        def undo() -> None:
            with contextlib.suppress(psutil.NoSuchProcess):
                action()

        if math.isfinite(seconds):
            self._undoing.append(threading.Timer(seconds, undo))
            self._undoing[-1].start()


def _launch_kan(trial: Trial, most: int, ending: str | None) -> None:
    """Strike workers until the fit ends, or `most` times. Then perhaps strike rank 0, and resume."""
    chance, job = trial.chance, trial.start(0, "benchmarks.faults.jobs", "kan", trial.folder)
    wait_for(lambda: job.poll() is not None or len(trial.training()) == 4, "the fit to start")
    trial.strike("join")
    wait_for(lambda: job.poll() is not None or trial.training((1,)), "the second machine to train")
    while job.poll() is None and trial.faults.total() < most - bool(ending):
        time.sleep(chance.uniform(0, 0.8))
        (fault,), workers = chance.choices([*_KAN_FAULTS], [*_KAN_FAULTS.values()]), trial.training()
        others = [worker for rank, worker in workers.items() if rank]
        seconds = chance.choice([0.2, 0.5, 1.5] + [math.inf] * (fault == "freeze")) * jobs.TIMEOUT
        if 0 in workers and others and (fault != "cut" or trial.training((1,))):
            trial.strike(fault, chance.choice(others), seconds)
    left = jobs.ROWS * jobs.EPOCHS
    if ending and job.poll() is None:
        trial.strike(f"{ending} of rank 0", psutil.Process(job.pid))
        trial.end_launch(KANClassifier)
        position = read_checkpoint(trial.folder / "run/last.ckpt")["kan_ps"]
        batches, size = position["batches"], 512
        undone = [*position["pending"], *range(position["frontier"], batches * jobs.EPOCHS)]
        left = sum(min(size, jobs.ROWS - each % batches * size) for each in undone)
        job = trial.start(0, "benchmarks.faults.jobs", "kan", trial.folder)
    trial.end_launch(KANClassifier)
    if job.returncode:
        raise RuntimeError(f"the fit ended with status {job.returncode}")
    if left and (seen := json.loads((trial.folder / "run" / SUMMARY).read_text())["rows_seen"]) != left:
        raise RuntimeError(f"the fit counted {seen:,} rows, not {left:,}")
    (trial.folder / "run/last.ckpt").unlink()


def strike_kan(trial: Trial, faults: int) -> None:
    endings = itertools.cycle([None, "kill", None, "SIGTERM"])
    while trial.faults.total() < faults:
        _launch_kan(trial, min(faults, trial.faults.total() + 3 * _FAULTS_A_LAUNCH), next(endings))


def strike_solver(trial: Trial, faults: int) -> None:
    """A solver needs every rank, so a fault that lasts ends its fit, and the job resumes. A kill ends a launch."""
    chance, meeting = trial.chance, {"MASTER_ADDR": HOSTS[0], "MASTER_PORT": str(PORT)}

    def launch(*steps: int) -> list[subprocess.Popen[bytes]]:
        arguments = "benchmarks.faults.jobs", "solver", trial.folder, *steps
        return [trial.start(node, *arguments, **meeting, NODE_RANK=str(node)) for node in range(2)]

    while trial.faults.total() < faults:
        (end := trial.folder / "end").unlink(missing_ok=True)
        launch()
        trial.strike("join")
        attempt, most = 0, min(faults, trial.faults.total() + _FAULTS_A_LAUNCH - 1)
        while True:
            wait_for(lambda: len(trial.training(attempt=attempt)) == 2, f"attempt {attempt} to start")  # noqa: B023
            wait_for((trial.folder / "run/last.ckpt").exists, "a checkpoint")
            time.sleep(chance.uniform(0, 0.3))
            victim = trial.training(attempt=attempt)[chance.randrange(2)]
            if trial.faults.total() >= most - 1:
                break
            (fault,), lasts = chance.choices([*_SOLVER_FAULTS], [*_SOLVER_FAULTS.values()]), chance.random() < 0.5
            trial.strike(fault, victim, jobs.TIMEOUT * (1.3 if lasts else 0.1))
            trial.wait_until_undone()
            attempt += lasts or fault == "SIGTERM"
        end.touch()
        trial.strike("kill", victim)
        trial.end_launch(solvers.NMF)
    ranks = launch(steps := read_checkpoint(trial.folder / "run/last.ckpt")["global_step"] + 10)
    trial.end_launch(solvers.NMF)
    ours = solvers.NMF.load_from_checkpoint(trial.folder / "run/last.ckpt")
    undisturbed = jobs.fit_solver(max_steps=steps, devices=1, enable_checkpointing=False)
    if any(rank.returncode for rank in ranks) or len(ours.history) != steps:
        raise RuntimeError(f"the solver did not reach step {steps}")
    torch.testing.assert_close(ours.history, undisturbed.history, rtol=1e-4, atol=0)


@contextlib.contextmanager
def _trial(seed: int) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Machines()) as machines:
        try:
            yield Trial(machines, Path(name), seed)
        except Exception as error:
            for log in sorted(Path(name).glob("log*.txt")):
                error.add_note(f"{log.name}:\n{log.read_text()[-4000:]}")
            raise


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--kan", type=int, default=155, help="faults in the KAN's fits (default: 155)")
    parser.add_argument("--solver", type=int, default=45, help="faults in the solver's (default: 45)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    print(f"{hardware()} It raises at the first thing that goes wrong.\n\n| Job | Launches | Faults |\n|---|--:|---|")
    for name, strike, faults in (("KAN", strike_kan, options.kan), ("NMF", strike_solver, options.solver)):
        with _trial(options.seed) if faults else contextlib.nullcontext() as trial:
            if trial is not None:
                strike(trial, faults)
                counts = ", ".join(f"{count} {fault}" for fault, count in trial.faults.most_common())
                print(f"| {name} | {trial.launches} | {trial.faults.total()}: {counts} |", flush=True)


if __name__ == "__main__":
    main()
