"""The worker processes that one process starts on its machine.

They are fresh interpreters, because a fork hangs once the parent has used OpenMP and fails once it has used CUDA.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_kan._distributed.launch.placement import Placement

_WORKER_PROGRAM = "from lightning_kan._distributed.launch.child import main; main()"
_SECONDS_TO_EXIT = 10.0


class Children:
    """This process's workers. `start` each, `brief` them all, and in the end `close`, which leaves none running."""

    def __init__(self) -> None:
        from lightning_kan._distributed.launch import payload  # Only a job of several workers needs cloudpickle.

        self._write = payload.write_payload
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._payload = payload.open_payload_file()

    def start(self, placement: Placement, connection: socket.socket) -> None:
        """Start a worker, which takes over `connection` to the server."""
        threads = str(torch.get_num_threads())
        environment = os.environ | rank_variables(placement) | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        descriptors = connection.fileno(), self._payload.fileno()
        with connection:
            self._processes[placement.rank] = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_PROGRAM, *map(str, (placement.rank, os.getpid(), *descriptors))],
                env=environment,
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                # Ctrl-C then reaches the parent alone, and ending a worker's group ends its data loaders too.
                start_new_session=True,
            )

    def brief(self, value: Any, movable: Iterable[Tensor]) -> None:
        """Give every worker a copy of `value`. See `write_payload` for `movable`."""
        line = json.dumps(self._write(self._payload, value, movable)).encode() + b"\n"
        self._payload.close()
        for process in self._processes.values():
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:  # The server reports one that has already died.
                process.stdin.write(line)

    def wait_for_exit(self) -> None:
        """Give workers that have finished the time to close their files."""
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))

    def kill(self, rank: int) -> None:
        process = self._processes.get(rank)
        # Once a process has been waited for, its number may belong to another.
        if process is not None and process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._payload.close()
        for rank in self._processes:
            self.kill(rank)
        for process in self._processes.values():
            with process:  # Closes its pipe, and waits.
                pass


def rank_variables(placement: Placement) -> dict[str, str]:
    return {
        "RANK": str(placement.rank),
        "LOCAL_RANK": str(placement.local_rank),
        "WORLD_SIZE": str(placement.world_size),
    }
