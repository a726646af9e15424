"""Kills a random worker at a random moment of training, many times over: ``python -m benchmarks.kills``.

If that is rank 0, every process must exit. Otherwise the job must finish and exit 0. Every checkpoint must load.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.fits import Fit
from benchmarks.report import hardware, positive
from benchmarks.tables import GENERATED
from lightning_kan import KANClassifier
from lightning_kan.runs.folder import SUMMARY

# Short epochs, so that a checkpoint is being written for much of the time.
_FIT = Fit(GENERATED, rows=10_000, epochs=80, strategy="running", workers=3)
_PATIENCE_SECONDS = 120


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _run(folder: Path, victim: int | None, after: float) -> tuple[str, float]:
    """Return what happened, and the seconds from the kill until no process was left."""
    with _FIT.start(folder) as job:
        workers: dict[int, psutil.Process] = {}
        try:
            while len(notes := list(folder.glob("*.pid"))) < _FIT.workers:
                if job.poll() is not None:
                    raise RuntimeError(f"the job did not start:\n{(folder / 'log.txt').read_text()[-3000:]}")
                time.sleep(0.01)
            workers = {int(rank): psutil.Process(int(pid)) for rank, pid in (note.stem.split("-") for note in notes)}
            time.sleep(after)
            with contextlib.suppress(psutil.NoSuchProcess):
                if victim is not None:
                    workers[victim].kill()
            killed_at = time.monotonic()
            while any(map(_is_running, workers.values())):
                if time.monotonic() - killed_at > _PATIENCE_SECONDS:
                    return "FAILED: it hung", _PATIENCE_SECONDS
                time.sleep(0.01)
            seconds = time.monotonic() - killed_at
        finally:
            for worker in filter(_is_running, workers.values()):
                worker.kill()
            job.kill()
    for path in folder.glob("*.ckpt"):
        KANClassifier.load_from_checkpoint(path)
    if victim == 0:
        return "rank 0 was killed, and all exited", seconds
    if job.returncode:
        return f"FAILED: exit status {job.returncode}: {(folder / 'log.txt').read_text()[-1000:]}", seconds
    summary = json.loads((folder / SUMMARY).read_text())
    if summary["rows_seen"] != _FIT.rows * _FIT.epochs:
        return f"FAILED: the weights hold {summary['rows_seen']:,} rows", seconds
    if victim is None:
        return "nobody was killed", summary["fit_seconds"]
    return "another was killed, and the job finished with each row counted once an epoch", seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--runs", type=positive, default=20)
    options = parser.parse_args(argv)
    chance, outcomes, longest = random.Random(0), Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        length = _run(Path(folder), None, 0.0)[1]
    for _ in range(options.runs):
        victim, after = chance.randrange(_FIT.workers), chance.uniform(0, length)
        with tempfile.TemporaryDirectory() as folder:
            outcome, seconds = _run(Path(folder), victim, after)
        print(f"Worker {victim} after {after:.1f} s: {outcome}", file=sys.stderr)
        outcomes[outcome] += 1
        longest[outcome] = max(longest[outcome], seconds)
    print(f"{hardware()}\n\n| Outcome | Runs | Longest time from the kill to the last exit |\n|---|--:|--:|")
    for outcome, runs in outcomes.most_common():
        print(f"| {outcome} | {runs} | {longest[outcome]:.1f} s |")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes))


if __name__ == "__main__":
    main()
