"""The launcher of `kan_ps`: it starts this machine's workers, and links every worker to rank 0.

Lightning's own launchers end every worker when one dies, and cannot be used from a notebook.
"""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_kan._core.protocols import SharedData, implements
from lightning_kan._distributed.launch.child import ProcessSettings
from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._distributed.launch.processes import Children, rank_variables
from lightning_kan._distributed.launch.rendezvous import accept_workers, connect_workers
from lightning_kan._distributed.transport import Link
from lightning_kan._lightning.trainer import downloaded


class Links(NamedTuple):
    """This process's link to rank 0; on rank 0 the other end of every rank's; and what ends a child by its rank."""

    own: Link
    to_ranks: list[Link]
    kill: Callable[[int], None] = lambda rank: None


Linking = AbstractContextManager[Links]
"""Entering it starts the children, which call `trainer.fit`. However it is left, none of them outlives it."""


class Launcher:
    """Runs `fit` on all workers, within `fitting(trainer, linking)`, and anything else in the calling process alone.

    `linking` is None for a job of one process.
    """

    is_interactive_compatible = True

    def __init__(self, fitting: Callable[[Trainer, Linking | None], AbstractContextManager[None]], timeout: float):
        self.placement = Placement()
        self.timeout = timeout
        self.evaluating = False
        self._fitting = fitting
        self._link: Link | None = None

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Trainer) -> Any:
        if trainer.state.fn != TrainerFn.FITTING:
            self.evaluating = True
            try:
                return function(*arguments)
            finally:
                self.evaluating = False
        linking = self._started(trainer, arguments) if self._link is None else nullcontext(Links(self._link, []))
        with self._fitting(trainer, linking if self.placement.world_size > 1 else None):
            return function(*arguments)

    def join(self, rank: int, link: Link) -> None:
        """Make this process, which was started by another, the worker at the end of `link`."""
        self.placement, self._link = self.placement.of_child(rank), link

    def kill(self, signum: int) -> None:
        """Lightning calls this on SIGTERM. This process then leaves `fit` by an exception, which ends its workers."""

    @contextmanager
    def _started(self, trainer: Trainer, fit_arguments: tuple[Any, ...]) -> Iterator[Links]:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise RuntimeError(
                "kan_ps cannot train while a default process group exists, because Lightning would make the workers "
                "wait for each other on every batch. Call torch.distributed.destroy_process_group() first."
            )
        placement = self.placement
        with ExitStack() as stack:
            stack.enter_context(_sharing_the_cores(placement))
            stack.enter_context(_with_variables(rank_variables(placement)))
            worker_ends, server_ends = _connect(placement, self.timeout)
            for end in (*worker_ends.values(), *server_ends.values()):
                stack.enter_context(end)
            children = Children()
            stack.callback(children.close)
            if placement.children:
                # The workers spend seconds on imports, so they start before the data is prepared.
                for rank in placement.children:
                    children.start(placement.of_child(rank), worker_ends[rank])
                # One download serves this machine's workers, which could not see this process's `memory://` at all.
                *given, ckpt_path, weights_only = fit_arguments
                fit_arguments = *given, stack.enter_context(downloaded(trainer.strategy, ckpt_path)), weights_only
                movable = _prepare_data_once(trainer, *fit_arguments)
                children.brief((ProcessSettings(), trainer, fit_arguments), movable)
            to_ranks = [Link(server_ends[rank]) for rank in sorted(server_ends)]
            yield Links(Link(worker_ends[placement.rank]), to_ranks, children.kill)
            children.wait_for_exit()


def flush_output() -> None:
    """Call before saying goodbye, since rank 0 may end this process as soon as it hears."""
    sys.stdout.flush()
    sys.stderr.flush()


def _connect(placement: Placement, timeout: float) -> tuple[dict[int, socket.socket], dict[int, socket.socket]]:
    """Return the workers' ends of the links for this process and its children, and on rank 0 the other ends."""
    local = [placement.rank, *placement.children]
    if placement.rank != 0:
        return connect_workers(placement, local, timeout), {}
    remote = range(len(local), placement.world_size)
    server_ends = accept_workers(placement, remote, timeout) if remote else {}
    worker_ends = {}
    for rank in local:
        worker_ends[rank], server_ends[rank] = socket.socketpair()
    return worker_ends, server_ends


def _prepare_data_once(
    trainer: Trainer, module: Any, train: Any, val: Any, datamodule: Any, ckpt_path: Any, weights_only: bool | None
) -> list[torch.Tensor]:
    """Let the data module load its data here, so that the workers can share it. Return what may be moved."""
    if not implements(data := train if datamodule is None else datamodule, SharedData):
        return []
    resuming = ckpt_path is not None and os.path.isfile(str(ckpt_path))
    return data.prepare_for_workers(
        module, trainer.strategy.load_checkpoint(ckpt_path, weights_only) if resuming else {}
    )


@contextmanager
def _sharing_the_cores(placement: Placement) -> Iterator[None]:
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        import joblib

        # A launcher that starts each worker may have bound it to cores of its own already.
        cores = min(threads, joblib.cpu_count()) if placement.starts_local_workers else os.cpu_count() or 1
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
