"""A process's hold on the supervisor that runs its machine's other processes."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import asdict
from typing import Any

import torch

from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._distributed.launch.supervisor import Plan
from lightning_kan._distributed.membership import WorkerError

_PROGRAM = "from lightning_kan._distributed.launch.supervisor import main; main()"
_SECONDS_TO_EXIT = 10.0


class Children:
    """Starts a supervisor, in a fresh interpreter. In the end `close` leaves none of its processes running."""

    def __init__(self, plan: Plan, world_size: int, threads: int | None = None) -> None:
        count = str(threads or torch.get_num_threads())
        variables = {"RANK": "1", "WORLD_SIZE": str(world_size), "OMP_NUM_THREADS": count, "MKL_NUM_THREADS": count}
        variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check would make CUDA unusable in a fork.
        descriptors = plan.payload, plan.door, (plan.server or {}).get("door")
        self._writing = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, json.dumps(asdict(plan))],
            bufsize=0,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            pass_fds=[each for each in descriptors if each is not None],
            start_new_session=True,  # Ctrl-C then reaches the caller alone.
        )

    def start(self, layout: Any, restarts: int) -> None:
        """Start the workers, whose payload is written. Each is started again up to `restarts` times if it dies."""
        self._command("start", layout, restarts)

    def kill(self, rank: int, life: int) -> None:
        self._command("kill", rank, life)

    def stop(self) -> None:
        """Have the workers hand in their steps and leave."""
        self._command("stop")
        self.wait_for_exit()

    def check(self) -> None:
        if status := self._process.poll():
            raise WorkerError(f"the process that starts this machine's workers ended, with status {status}")

    def wait_for_exit(self, seconds: float = _SECONDS_TO_EXIT) -> int | None:
        """Give workers that have finished the time to close their files. Return the supervisor's exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def close(self) -> None:
        import psutil

        self._command("close")
        if self._process.poll() is None and psutil.Process(self._process.pid).children():  # Its imports are over.
            self.wait_for_exit()
        self._process.kill()
        with self._writing, self._process:  # Closes its pipe, and waits.
            pass

    def _command(self, *words: Any) -> None:
        assert self._process.stdin is not None
        with self._writing, contextlib.suppress(BrokenPipeError, ValueError):  # It has ended, or been closed.
            self._process.stdin.write(json.dumps(words).encode() + b"\n")


def rank_variables(placement: Placement) -> dict[str, str]:
    return {
        "RANK": str(placement.rank),
        "LOCAL_RANK": str(placement.local_rank),
        "WORLD_SIZE": str(placement.world_size),
    }
