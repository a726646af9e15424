"""A solver's job: ranks that keep in step through process groups, and that all end if one fails, dies or freezes."""

import contextlib
import secrets
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch

from lightning_kan._core import secret
from lightning_kan._core.internals import gloo_group, nccl_group
from lightning_kan._distributed.launch.launcher import Linking, flush_output
from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._distributed.membership import Membership, WorkerError
from lightning_kan._distributed.transport import rendezvous
from lightning_kan._distributed.transport.link import Link, SilenceError
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.memory import device_identity

# The heartbeat notices a dead or frozen rank, so a collective may wait as long as the slowest rank computes.
_PATIENCE = timedelta(hours=24)
_SECONDS_TO_LEARN_WHY = 3.0


@contextmanager
def synchronous_job(
    linking: Linking, placement: Placement, device: torch.device, timeout: float
) -> Iterator[Communicator]:
    """Start and link the ranks, and yield their collectives. An exception on any rank is raised on all."""
    communicator = Communicator()
    with ExitStack() as stack:
        # A group waits for its last collective as it goes, so it goes after the processes and links do.
        stack.callback(lambda: communicator.close())
        links = stack.enter_context(linking)
        peers = links.to_ranks or {0: links.own[0]}
        heartbeat = stack.enter_context(contextlib.closing(Heartbeat(peers, placement.rank, timeout)))
        try:
            host = next((link.host for link in peers.values() if link.host), None)
            communicator = _connect(placement, heartbeat, host, device, timeout, stack)
            for link in peers.values():
                link.promise_beats()
            yield communicator
            flush_output()
            heartbeat.tell("leave")
            heartbeat.hear("leave")
        except BaseException as error:
            flush_output()
            reason = str(error) if isinstance(error, WorkerError) else None
            heartbeat.tell("fail", reason=reason, traceback=traceback.format_exc())
            raise


class Heartbeat:
    """Threads that send and receive signs of life, so that a rank need not finish its step to show that it lives.

    Rank 0 has a link to every other rank and passes the first failure on. Any other rank has only its link to rank 0.
    On rank 0's machine it waits as long as rank 0 lives, since Ctrl-Z or a debugger pauses rank 0 alone.
    """

    def __init__(self, links: dict[int, Link], rank: int, timeout: float) -> None:
        self.on_failure: Callable[[], None] = lambda: None
        self._links, self._rank, self._sending = links, rank, threading.Lock()
        self._members = Membership(links, 0, timeout, self._give_up)
        self._said: dict[int, dict[str, Any]] = {peer: {} for peer in links}
        self._threads = [threading.Thread(target=self._listen, args=(peer,), daemon=True) for peer in links]
        self._threads.append(threading.Thread(target=self._beat, daemon=True))
        for thread in self._threads:
            thread.name = "kan_ps-heartbeat"
            thread.start()

    def tell(self, ask: str, **details: Any) -> None:
        with self._sending:
            for link in self._links.values():
                with contextlib.suppress(ConnectionError):
                    link.send({"ask": ask, **details})

    def hear(self, ask: str) -> list[dict[str, Any]]:
        """Wait until every linked rank has said this. Raises `WorkerError` if the job fails first."""
        with self._members.changed:
            while not all(ask in said for said in self._said.values()):
                self.check()
                self._members.changed.wait(0.1)
            return [said[ask] for said in self._said.values()]

    def check(self, something_is_wrong: bool = False) -> None:
        """Raise `WorkerError` if the job has failed. After a failed collective, wait a moment to be told the cause."""
        if something_is_wrong:
            with self._members.changed:
                self._members.changed.wait_for(lambda: self._members.ended, _SECONDS_TO_LEARN_WHY)
        self._members.raise_if_failed()

    def close(self) -> None:
        self._end(None)
        for link in self._links.values():
            link.hang_up()
        for thread in self._threads:
            thread.join()

    def _listen(self, rank: int) -> None:
        members = self._members
        try:
            while (header := self._links[rank].receive().header)["ask"] != "fail":
                with members.changed:
                    self._said[rank][header["ask"]] = header
                    members.hear(rank)
                    members.changed.notify_all()
                    if header["ask"] == "leave":
                        return members.remove(rank)
            self._end(header.get("reason") or f"rank {rank} failed:\n{header['traceback']}")
        except SilenceError:
            self._give_up(rank, "")
        except ConnectionError:
            self._end(f"rank {rank} died or was cut off, and a solver cannot go on without its share")

    def _beat(self) -> None:
        members = self._members
        with contextlib.suppress(ConnectionError):  # The job has ended.
            while True:
                self.tell("alive")
                due = time.monotonic() + min(1.0, members.timeout / 4)
                with members.changed:
                    members.wait_for(self._rank, lambda: time.monotonic() >= due)  # noqa: B023
        if members.failure is not None:
            if self._rank == 0:
                self.tell("fail", reason=members.failure)
            self.on_failure()

    def _give_up(self, rank: int, reason: str) -> None:
        self._end(f"rank {rank} gave no sign of life for {self._members.timeout:g} seconds")

    def _end(self, failure: str | None) -> None:
        with self._members.changed:
            self._members.end(failure)


def _connect(
    placement: Placement, heartbeat: Heartbeat, host: str | None, device: torch.device, timeout: float, stack: ExitStack
) -> Communicator:
    """Return collectives over gloo, and over NCCL if every rank has a GPU of its own. Neither is the default group.

    `host` is this machine's address towards the others. It is None on rank 0's children, and where all are local.
    """
    rank, size, limit = placement.rank, placement.world_size, timedelta(seconds=timeout)
    if rank == 0:
        heartbeat.hear("ready")
        store = rendezvous.host_store(host := host or "127.0.0.1", 0, timeout)
        heartbeat.tell("meet", **(meeting := {"host": host, "port": store.port, "job": secrets.token_hex(16)}))
    else:
        heartbeat.tell("ready")
        (meeting,) = heartbeat.hear("meet")
        host = host or meeting["host"]
        store = torch.distributed.TCPStore(meeting["host"], meeting["port"], timeout=limit)
    try:
        groups: dict[str, Any] = {"cpu": gloo_group(store, rank, size, host, limit)}
    except RuntimeError:
        heartbeat.check(True)
        raise
    keys = [secret.key_for(meeting["job"], number) for number in range(2)]
    communicator = Communicator(groups, device, check=heartbeat.check, patience=_PATIENCE, key=keys[0])
    if keys[0] is not None:  # Anybody can write to the store, and so could have taken a rank's place in the group.
        communicator.gather_objects(None)
    # NCCL refuses two ranks on one GPU, whose tensors then pass through the host.
    if device.type == "cuda" and len(set(communicator.gather_objects(device_identity(device)))) == size:
        torch.cuda.set_device(device)
        groups["cuda"] = nccl = nccl_group(torch.distributed.PrefixStore("nccl", store), rank, size, _PATIENCE)
        heartbeat.on_failure = nccl.abort
        stack.push(lambda failure, *_: nccl.abort() if failure else nccl.shutdown())  # A shutdown waits for all ranks.
        communicator = Communicator(groups, device, check=heartbeat.check, patience=_PATIENCE, key=keys[1])
    return communicator
