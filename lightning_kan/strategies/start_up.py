"""Starting this machine's workers, and linking every worker to rank 0."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_kan._core.cores import usable_cores
from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._distributed.launch.processes import Children, rank_variables
from lightning_kan._distributed.launch.rendezvous import accept_workers, connect_workers
from lightning_kan._distributed.transport import Link
from lightning_kan.strategies.settings import ProcessSettings


class Links(NamedTuple):
    """This process's link to rank 0, on rank 0 the other end of every rank's, and the processes that it started."""

    own: Link
    to_ranks: list[Link]
    children: Children


@contextmanager
def started(placement: Placement, trainer: Trainer, fit_arguments: tuple[Any, ...], timeout: float) -> Iterator[Links]:
    """Have this process's children call `trainer.fit`. However the block ends, none of them outlives it."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise RuntimeError(
            "kan_ps cannot train while a default process group exists, because Lightning would make the workers "
            "wait for each other on every batch. Call torch.distributed.destroy_process_group() first."
        )
    with ExitStack() as stack:
        stack.enter_context(_sharing_the_cores(placement))
        stack.enter_context(_with_variables(rank_variables(placement)))
        worker_ends, server_ends = _connect(placement, timeout)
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
        yield Links(
            Link(worker_ends[placement.rank]), [Link(server_ends[rank]) for rank in sorted(server_ends)], children
        )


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
    """Let a data module that offers `_prepare_for_workers` load its data here, so that the workers can share it."""
    if (prepare := getattr(train if datamodule is None else datamodule, "_prepare_for_workers", None)) is None:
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
