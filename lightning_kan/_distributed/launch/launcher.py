"""The launcher of `kan_ps`: it starts this machine's processes, and links every worker to rank 0's machine.

Lightning's own launchers end every worker when one dies, and cannot be used from a notebook.
"""

import logging
import os
import queue
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import astuple, replace
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan._core import secret
from lightning_kan._core.protocols import SharedData, implements
from lightning_kan._distributed.exchange.handle import ServerHandle
from lightning_kan._distributed.exchange.server import WORKER_LINKS
from lightning_kan._distributed.launch.child import Payload, ProcessSettings, Start
from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._distributed.launch.processes import Children, rank_variables
from lightning_kan._distributed.launch.supervisor import Plan
from lightning_kan._distributed.membership import SECONDS_BETWEEN_NOTICES, START_UP_SECONDS, WorkerError, say_awaited
from lightning_kan._distributed.transport import local, rendezvous
from lightning_kan._distributed.transport.link import Link
from lightning_kan._lightning.trainer import downloaded, fits_a_solver

log = logging.getLogger(__name__)

_OWN_STEPS = "max_steps counts each worker's own steps, so a late one would lengthen it; use max_epochs or max_time"


class Links(NamedTuple):
    """This process's connections.

    Attributes:
        own: Its links to the server, or for a solver its one link to rank 0, which has none.
        server: On rank 0, unless it fits a solver.
        to_ranks: On a solver's rank 0, its link to each other rank.
        children: The supervisor that this process started, if any.
    """

    own: list[Link]
    server: ServerHandle | None = None
    to_ranks: dict[int, Link] | None = None
    is_late: bool = False
    children: Children | None = None


Linking = AbstractContextManager[Links]
"""Entering it starts the children, which call `trainer.fit`. However it is left, none of them outlives it."""


class Options(NamedTuple):
    """The strategy's options of these names."""

    timeout: float
    min_workers: int
    max_restarts: int
    address: tuple[str, int] | None


class Launcher:
    """Runs `fit` on all workers, within `fitting(trainer, linking)`, and anything else in the calling process alone.

    `linking` is None for a job of one process.
    """

    is_interactive_compatible = True

    def __init__(self, fitting: Callable[[Trainer, Linking | None], AbstractContextManager[None]], options: Options):
        self.placement = Placement()
        self.options = options
        self.evaluating = False
        self._fitting = fitting
        self._links: Links | None = None

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Trainer) -> Any:
        if trainer.state.fn != TrainerFn.FITTING:
            self.evaluating = True
            try:
                return function(*arguments)
            finally:
                self.evaluating = False
        if self.options.address is not None and fits_a_solver(trainer):
            raise ValueError("a solver's ranks are fixed from its start, so none can join: leave out the address")
        linking = self._started(trainer, arguments) if self._links is None else nullcontext(self._links)
        is_alone = self.placement.world_size == 1 and self.options.address is None
        with self._fitting(trainer, None if is_alone else linking):
            return function(*arguments)

    def join(self, start: Start, links: list[Link]) -> None:
        """Make this process, which was started by another, the worker at the end of `links`."""
        self.placement = self.placement.of_child(start.rank, start.local_rank)
        self._links = Links(links, is_late=start.late)

    def kill(self, signum: int) -> None:
        """Lightning calls this on SIGTERM. This process then leaves `fit` by an exception, which ends its workers."""

    @property
    def _is_open(self) -> bool:
        """Whether other machines can reach the job."""
        return self.options.address is not None or not self.placement.one_machine

    @contextmanager
    def _started(self, trainer: Trainer, fit_arguments: tuple[Any, ...]) -> Iterator[Links]:
        placement, is_solver = self.placement, fits_a_solver(trainer)
        # A solver's ranks wait anyway, and under torchrun the default group may hold its DistMatrix.
        is_in_step = is_solver and placement.rendezvous is not None and not placement.children
        if torch.distributed.is_available() and torch.distributed.is_initialized() and not is_in_step:
            raise RuntimeError(
                "kan_ps cannot train while a default process group exists, because Lightning would make the workers "
                "wait for each other on every batch. Call torch.distributed.destroy_process_group() first."
            )
        with ExitStack() as stack:
            stack.enter_context(_sharing_the_cores(placement))
            stack.enter_context(_with_variables(rank_variables(placement)))
            callers: queue.SimpleQueue[list[Link]] = queue.SimpleQueue()
            # A solver's rank 0 keeps the doors itself, and only until all have come.
            doors = stack.enter_context(ExitStack())
            meeting, payload = self._open_meeting(doors), stack.enter_context(local.open_memory_file())
            # The children spend seconds on imports, so they start before the data is prepared.
            links = self._connect(meeting, payload, callers if is_solver else None, stack, doors)
            children, is_joinable = links.children, links.server is not None and self._is_open and trainer.max_steps < 0
            offer: dict[str, Any] = {"refusal": _OWN_STEPS if self._is_open else "it is for one machine only"}
            if children is not None and (placement.children or is_joinable):
                offer = self._brief(trainer, fit_arguments, payload, children, stack)
            if links.server is not None:
                links.server.offer(offer | {"prefix": meeting and meeting.prefix})
            elif placement.rank == 0:
                links = links._replace(to_ranks=_ranks_among(callers, placement.world_size, children, stack))
                doors.close()
            try:
                yield links
            except (KeyboardInterrupt, SIGTERMException):
                if children is not None and placement.rank != 0 and not is_solver:
                    children.stop()
                raise
            if links.server is not None:
                links.server.close()
            if children is not None:
                children.wait_for_exit()

    def _open_meeting(self, stack: ExitStack) -> rendezvous.Meeting | None:
        placement = self.placement
        if (address := placement.rendezvous or self.options.address) is None:
            return None
        is_hosted = placement.rendezvous is not None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        host = "127.0.0.1" if address[0] == "localhost" or not (self._is_open or is_hosted) else address[0]
        meeting = rendezvous.Meeting.of_next_fit(host, address[1], is_local=not self._is_open)
        if placement.rank == 0 and not is_hosted:
            stack.callback([rendezvous.host_store(host, address[1], self.options.timeout)].clear)
        if placement.rank == 0 and self._is_open and secret.key_for() is None:
            log.warning(
                "This job trusts whoever can reach %s, who may join it, read its data and run code in it. To admit "
                "only your own machines, set %s to the same random text on each.",
                *(meeting, secret.VARIABLE),
            )
        return meeting

    def _connect(
        self,
        meeting: rendezvous.Meeting | None,
        payload: IO[bytes],
        callers: "queue.SimpleQueue[list[Link]] | None",
        stack: ExitStack,
        doors: ExitStack,
    ) -> Links:
        """Start the supervisor if there is work for one, and link this process. Only a solver has `callers`."""
        placement, timeout, count = self.placement, self.options.timeout, WORKER_LINKS if callers is None else 1
        starts = [Start(rank, rank - placement.rank) for rank in placement.children]
        place = None if meeting is None else [*astuple(meeting)]
        plan = Plan(os.getpid(), [*starts], count, timeout, payload.fileno(), meeting=place)
        own: list[Link] = []
        server = children = None
        with ExitStack() as ends:
            if placement.rank == 0:
                inner, outer = map(ends.enter_context, socket.socketpair())
                plan = replace(plan, door=outer.fileno())
                if callers is None:
                    sizes = {"workers": placement.world_size, "min_workers": self.options.min_workers}
                    plan = replace(plan, server={"door": inner.fileno(), **sizes})
                else:
                    doors.enter_context(closing(local.LocalDoor(inner.dup(), callers.put)))
                    if meeting is not None:
                        doors.enter_context(closing(rendezvous.RemoteDoor(meeting, timeout, callers.put)))
            if starts or plan.server is not None:
                children = stack.enter_context(closing(Children(plan, placement.world_size)))
            if placement.rank != 0:
                assert meeting is not None
                own = rendezvous.call(meeting, count, START_UP_SECONDS)
            elif children is not None and callers is None:
                server = stack.enter_context(closing(ServerHandle(local.call(outer, 2), timeout, children.kill)))
                own = [*local.call(outer, count)]
        for link in own:
            stack.enter_context(closing(link))
        with suppress(ConnectionError):  # The first request shows that.
            for link in own[:1]:
                link.send(Start(placement.rank, placement.local_rank).hello())
        return Links(own, server, children=children)

    def _brief(
        self, trainer: Trainer, arguments: tuple[Any, ...], file: IO[bytes], children: Children, stack: ExitStack
    ) -> dict[str, Any]:
        """Write the payload, and start the children's fits. Return what to tell a machine that wants to join."""
        from lightning_kan._distributed.launch.payload import write_payload  # Only a job of several needs cloudpickle.

        # One download serves this machine's workers, which could not see this process's `memory://` at all.
        *given, ckpt_path, weights_only = arguments
        arguments = *given, (ckpt_path := stack.enter_context(downloaded(trainer.strategy, ckpt_path))), weights_only
        takes_late = trainer.max_steps < 0 and not fits_a_solver(trainer)
        checkpoint = (
            np.fromfile(ckpt_path, np.uint8) if takes_late and ckpt_path and os.path.isfile(ckpt_path) else None
        )
        movable, restarts = _prepare_data_once(trainer, *arguments), self.options.max_restarts if takes_late else 0
        try:
            layout = write_payload(file, Payload(ProcessSettings(), trainer, arguments, checkpoint), movable)
        except Exception as error:
            if self.placement.children or self.options.address is not None:
                raise
            return {"refusal": str(error)}
        children.start(layout, restarts)
        sizes = {"world_size": self.placement.world_size, "workers": self.placement.local_workers}
        offer = {"layout": layout, "restarts": restarts, "timeout": self.options.timeout, **sizes}
        return offer if takes_late else {"refusal": _OWN_STEPS}


def flush_output() -> None:
    """Call before saying goodbye, since rank 0 may end this process as soon as it hears."""
    sys.stdout.flush()
    sys.stderr.flush()


def _ranks_among(
    callers: "queue.SimpleQueue[list[Link]]", size: int, children: Children | None, stack: ExitStack
) -> dict[int, Link]:
    """On a solver's rank 0: wait for every other rank's link."""
    links: dict[int, Link] = {}
    notice_at, deadline = (time.monotonic() + seconds for seconds in (SECONDS_BETWEEN_NOTICES, START_UP_SECONDS))
    while awaited := set(range(1, size)) - links.keys():
        if time.monotonic() > notice_at:
            notice_at += SECONDS_BETWEEN_NOTICES
            say_awaited(awaited)
        if time.monotonic() > deadline:
            raise WorkerError(f"ranks {sorted(awaited)} did not connect within {START_UP_SECONDS:g} seconds")
        try:
            link = stack.enter_context(closing(callers.get(timeout=0.2)[0]))
            if (rank := link.receive().header.get("rank")) in awaited:
                links[rank] = link
            else:
                link.send({"ask": "fail", "reason": "its rank is taken", "refusal": "a solver's ranks are fixed"})
        except ConnectionError:
            pass
        except queue.Empty:
            if children is not None:
                children.check()
    return dict(sorted(links.items()))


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
