"""Joining this process to a job for the length of one `fit`. Lightning's launchers end every worker when one dies."""

import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan import _private
from lightning_kan.cores import usable_cores
from lightning_kan.strategies.client import Client, ServerGoneError
from lightning_kan.strategies.placement import Placement
from lightning_kan.strategies.processes import Children, rank_variables
from lightning_kan.strategies.rendezvous import accept_workers, connect_workers
from lightning_kan.strategies.server import Server
from lightning_kan.strategies.settings import ProcessSettings
from lightning_kan.strategies.transport import Link


class Launcher:
    """Run `fit` on all workers, within `fitting(trainer)`, and anything else in the calling process alone.

    However `fit` ends, no process that it started outlives it.
    """

    is_interactive_compatible = True

    def __init__(
        self, fitting: Callable[[Trainer], AbstractContextManager[None]], *, timeout: float, min_workers: int
    ) -> None:
        self.placement = Placement()
        self.client: Client | None = None
        self.server: Server | None = None
        self.evaluating = False
        self._fitting = fitting
        self._timeout = timeout
        self._min_workers = min_workers

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Trainer) -> Any:
        with ExitStack() as stack:
            if trainer.state.fn != TrainerFn.FITTING:
                self.evaluating = True
                stack.callback(setattr, self, "evaluating", False)
                return function(*arguments)
            if self.client is None and self.placement.world_size > 1:
                stack.enter_context(self._in_job(trainer, arguments))
            if self.client is not None and self.server is None:
                stack.enter_context(self._reporting_to_server(self.client))
            with self._fitting(trainer):
                return function(*arguments)

    def join(self, rank: int, link: Link) -> None:
        """Make this process, which was started by another, the worker at the end of `link`."""
        self.placement, self.client = self.placement.of_child(rank), Client(link, rank, self._timeout)

    def kill(self, signum: int) -> None:
        """Lightning calls this on SIGTERM. This process then leaves `fit` by an exception, which ends its workers."""

    @contextmanager
    def _in_job(self, trainer: Trainer, fit_arguments: tuple[Any, ...]) -> Iterator[None]:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise RuntimeError(
                "kan_ps cannot train while a default process group exists, because Lightning would make the workers "
                "wait for each other on every batch. Call torch.distributed.destroy_process_group() first."
            )
        if any(isinstance(callback, LearningRateFinder | BatchSizeFinder) for callback in _private.callbacks(trainer)):
            raise ValueError("Lightning's tuners need workers that keep in step: tune with devices=1, then train")
        placement = self.placement
        with ExitStack() as stack:
            stack.enter_context(_sharing_the_cores(placement))
            stack.enter_context(_with_variables(rank_variables(placement)))
            worker_ends, server_ends = self._connect()
            for end in (*worker_ends.values(), *server_ends.values()):
                stack.enter_context(end)
            children = Children()
            stack.callback(children.close)
            if placement.children:
                # The workers spend seconds on imports, so they start before the data is prepared.
                for rank in placement.children:
                    children.start(placement.of_child(rank), worker_ends[rank])
                movable = _prepare_data_once(trainer, *fit_arguments)
                children.brief((ProcessSettings(), trainer, fit_arguments), movable)
            stack.callback(self._disconnect)
            self.client = Client(Link(worker_ends[placement.rank]), placement.rank, self._timeout)
            if placement.rank == 0:
                links = [Link(server_ends[rank]) for rank in range(placement.world_size)]
                self.server = Server(links, timeout=self._timeout, min_workers=self._min_workers, on_drop=children.kill)
            self.client.check = lambda: self._check(trainer)
            yield
            if self.server is not None:
                self.server.wait_until_others_leave()
            children.wait_for_exit()

    def _connect(self) -> tuple[dict[int, socket.socket], dict[int, socket.socket]]:
        """Return the workers' ends of the links for this process and its children, and on rank 0 the server's ends."""
        placement = self.placement
        local = [placement.rank, *placement.children]
        if placement.rank != 0:
            return connect_workers(placement, local, self._timeout), {}
        remote = range(len(local), placement.world_size)
        server_ends = accept_workers(placement, remote, self._timeout) if remote else {}
        worker_ends = {}
        for rank in local:
            worker_ends[rank], server_ends[rank] = socket.socketpair()
        return worker_ends, server_ends

    @contextmanager
    def _reporting_to_server(self, client: Client) -> Iterator[None]:
        try:
            yield
        except (ServerGoneError, SIGTERMException):
            raise
        except (Exception, SystemExit):
            _say_goodbye(client, traceback.format_exc())
            raise
        _say_goodbye(client, None)

    def _check(self, trainer: Trainer) -> None:
        if self.server is not None:
            self.server.raise_if_failed()
        if trainer.received_sigterm:
            raise SIGTERMException

    def _disconnect(self) -> None:
        for part in (self.server, self.client):
            if part is not None:
                part.close()
        self.server = self.client = None


def _say_goodbye(client: Client, failure: str | None) -> None:
    # Rank 0 may end this process as soon as it hears.
    sys.stdout.flush()
    sys.stderr.flush()
    client.leave(failure)


def _prepare_data_once(
    trainer: Trainer, module: Any, train: Any, val: Any, datamodule: Any, ckpt_path: Any, weights_only: bool | None
) -> list[torch.Tensor]:
    """Let a data module that offers `prepare_for_workers` load its data here, so that the workers can share it."""
    if (prepare := getattr(train if datamodule is None else datamodule, "prepare_for_workers", None)) is None:
        return []
    resuming = ckpt_path is not None and os.path.isfile(ckpt_path)
    return list(prepare(module, trainer.strategy.load_checkpoint(ckpt_path, weights_only) if resuming else {}))


@contextmanager
def _sharing_the_cores(placement: Placement) -> Iterator[None]:
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        # A launcher that starts each worker may have bound it to cores of its own already.
        cores = min(threads, usable_cores()) if placement.starts_local_workers else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(threads, cores // placement.local_workers)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _with_variables(variables: dict[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
