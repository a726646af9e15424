"""Starting and ending the workers. The calling process is rank 0, and the others are fresh interpreters.

Lightning's launchers end every worker when one dies, and a fork hangs once the parent has used OpenMP or CUDA.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan import _private
from lightning_kan.strategies.client import Client
from lightning_kan.strategies.payload import open_payload_file, write_payload
from lightning_kan.strategies.server import Server
from lightning_kan.strategies.settings import ProcessSettings
from lightning_kan.strategies.transport import Link

_WORKER_PROGRAM = "from lightning_kan.strategies.worker import main; main()"
_SECONDS_TO_EXIT = 10.0


class Launcher:
    """Run `fit` on all workers, and anything else in the calling process alone.

    However `fit` ends, no worker outlives it. `begin` and `end` are called on each rank around its training loop.
    """

    is_interactive_compatible = True

    def __init__(self, begin: Callable[[], None], end: Callable[[], None], *, timeout: float, min_workers: int) -> None:
        self.client: Client | None = None
        self.server: Server | None = None
        self.evaluating = False
        self._begin = begin
        self._end = end
        self._timeout = timeout
        self._min_workers = min_workers

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Trainer) -> Any:
        if trainer.state.fn != TrainerFn.FITTING:
            self.evaluating = True
            try:
                return function(*arguments)
            finally:
                self.evaluating = False
        if trainer.world_size == 1:
            return function(*arguments)
        job = contextlib.nullcontext() if self.client is not None else self._lead(trainer, arguments)
        with job, _private.around_training(trainer, self._begin, self._end):
            return function(*arguments)

    def join(self, client: Client) -> None:
        """Make this process the worker at the other end of one of the server's links."""
        self.client = client

    def kill(self, signum: int) -> None:
        """Lightning calls this on SIGTERM. Rank 0 then leaves `fit` by an exception, which ends the workers."""

    @contextlib.contextmanager
    def _lead(self, trainer: Trainer, fit_arguments: tuple[Any, ...]) -> Iterator[None]:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise RuntimeError(
                "kan_ps cannot train while a default process group exists, because Lightning would make the workers "
                "wait for each other on every batch. Call torch.distributed.destroy_process_group() first."
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(_sharing_the_cores(trainer.world_size))
            stack.enter_context(_rank_variables(trainer.world_size))
            processes: dict[int, subprocess.Popen[bytes]] = {}
            stack.callback(_end_all, processes)
            own, served = socket.socketpair()
            links, own_link = [Link(served)], Link(own)
            stack.callback(own_link.close)
            stack.callback(links[0].close)
            with open_payload_file() as payload:
                # The workers spend seconds on imports, so they start before the data is prepared.
                for rank in range(1, trainer.world_size):
                    processes[rank], link = _start_worker(rank, payload.fileno())
                    links.append(link)
                    stack.callback(link.close)
                _prepare_data_once(trainer, *fit_arguments)
                layout = write_payload(payload, (ProcessSettings(), trainer, fit_arguments))
            for link in links[1:]:
                with contextlib.suppress(ConnectionError):  # The server reports a worker that has already died.
                    link.send({"layout": layout})
            server = Server(
                links, timeout=self._timeout, min_workers=self._min_workers, on_drop=lambda rank: _kill(processes[rank])
            )

            def check() -> None:
                server.raise_if_failed()
                if trainer.received_sigterm:
                    raise SIGTERMException

            self.server, self.client = server, Client(own_link, 0, check)
            stack.callback(self._disconnect)
            yield
            server.wait_until_others_leave()
            _wait_for_exit(processes)

    def _disconnect(self) -> None:
        assert self.server is not None
        assert self.client is not None
        self.server.close()
        self.client.close()
        self.server = self.client = None


def _prepare_data_once(
    trainer: Trainer, module: Any, train: Any, val: Any, datamodule: Any, ckpt_path: Any, weights_only: bool | None
) -> None:
    """Let a data module that offers `prepare_for_workers` load its data here, so that the workers can share it."""
    if (prepare := getattr(datamodule or train, "prepare_for_workers", None)) is not None:
        resuming = ckpt_path is not None and os.path.isfile(ckpt_path)
        prepare(module, trainer.strategy.load_checkpoint(ckpt_path, weights_only) if resuming else {})


def _start_worker(rank: int, payload: int) -> tuple[subprocess.Popen[bytes], Link]:
    ours, theirs = socket.socketpair()
    environment = os.environ | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "MKL_NUM_THREADS": str(torch.get_num_threads()),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER_PROGRAM, *map(str, (rank, os.getpid(), theirs.fileno(), payload))],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=(theirs.fileno(), payload),
            # Ctrl-C then reaches rank 0 alone, and ending a worker's group ends its data loaders too.
            start_new_session=True,
        )
    return process, Link(ours)


def _wait_for_exit(processes: dict[int, subprocess.Popen[bytes]]) -> None:
    """Give workers that have said goodbye the time to close their files."""
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    for process in processes.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))


def _kill(process: subprocess.Popen[bytes]) -> None:
    # Once a process has been waited for, its number may belong to another.
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _end_all(processes: dict[int, subprocess.Popen[bytes]]) -> None:
    for process in processes.values():
        _kill(process)
    for process in processes.values():
        process.wait()


@contextlib.contextmanager
def _sharing_the_cores(workers: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, threads // workers))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _rank_variables(workers: int) -> Iterator[None]:
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(workers)}
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
