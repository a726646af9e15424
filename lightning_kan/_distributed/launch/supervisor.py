"""The process that forks a machine's workers, and on rank 0's machine the server, and starts the dead again.

The calling process cannot fork them itself: a fork hangs once it has used OpenMP, and fails once it has used CUDA. This
one only imports, so all share one set of imports, and a worker that dies is back in moments.

It takes a `Plan` as its argument, and then lines of JSON: `["start", layout, restarts]` once the payload is written,
`["kill", rank, life]`, `["stop"]` to pass SIGTERM on, and `["close"]`. It ends when all its processes have.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import logging
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning_kan._distributed.exchange.job import Job
from lightning_kan._distributed.exchange.server import Relay, Server
from lightning_kan._distributed.launch.child import FAILED, Start, work
from lightning_kan._distributed.membership import START_UP_SECONDS, WorkerError
from lightning_kan._distributed.transport import local, rendezvous
from lightning_kan._distributed.transport.link import Link

_SECONDS_BETWEEN_LOOKS = 0.05
_SET_PARENT_DEATH_SIGNAL = 1


@dataclass(frozen=True)
class Plan:
    """What a supervisor is to run. It travels as JSON.

    Attributes:
        workers: The fields of each one's `Start`.
        links: How many each worker has to rank 0's machine.
        payload, door: Descriptors. With a `door` to call at, this is rank 0's machine.
        meeting: The fields of the job's `Meeting`, if it has processes that were started apart.
        server: The descriptor of the door's inner end, and the job's `workers` and `min_workers`.
    """

    parent: int
    workers: list[Any]
    links: int
    timeout: float
    payload: int
    door: int | None = None
    meeting: list[Any] | None = None
    server: dict[str, int] | None = None


def main() -> None:
    plan = Plan(**json.loads(sys.argv[1]))
    importlib.import_module("lightning_kan._distributed.launch.payload")
    if plan.links > 1:  # It is no solver, so every process would import this on making an optimiser.
        importlib.import_module("torch._dynamo")
    gc.freeze()  # Otherwise each fork would search the imports for garbage, and so copy their pages.
    sys.exit(Supervisor(plan).run())


class Supervisor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._door = None if plan.door is None else socket.socket(fileno=plan.door)
        self._meeting = None if plan.meeting is None else rendezvous.Meeting(*plan.meeting)
        self._running: dict[int, Start | None] = {}
        self._layout: Any = None
        self._restarts, self._status = 0, 0
        # A scheduler signals every process of a job. The workers decide what follows.
        numbers = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
        self._handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}

    def run(self) -> int:
        """Return 1 if a worker failed or was given up, and otherwise 0. A forked process exits from within."""
        if (server := self._plan.server) is not None:
            self._fork(None, lambda: self._serve(**server))
            os.close(server["door"])
        is_started = not self._plan.workers
        for command, *arguments in _commands(self._plan.parent):
            if command == "start":
                (self._layout, self._restarts), is_started = arguments, True
                for fields in self._plan.workers:
                    self._start(Start(*fields))
            elif command != "look":
                self._signal(command, arguments)
            self._reap()
            if not self._running and (is_started or command == "close"):
                break
        return self._status

    def _signal(self, command: str, which: list[int]) -> None:
        if command != "kill":
            self._restarts = 0
        for pid, start in self._running.items():
            if command == "close" or (start is not None and [start.rank, start.life] == which):
                _kill_group(pid)
            elif command == "stop" and start is not None:
                os.kill(pid, signal.SIGTERM)

    def _reap(self) -> None:
        for pid, start in [*self._running.items()]:
            if not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                continue
            del self._running[pid]
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # Its data loaders hold copies of its links.
            if start is None or (status := os.waitstatus_to_exitcode(ended[1])) in (0, -signal.SIGTERM):
                continue
            if status != FAILED and start.life < self._restarts:
                self._start(start._replace(life=start.life + 1, late=True))
            else:
                self._status = 1

    def _start(self, start: Start) -> None:
        # Calling before the fork lets rank 0 notice a death at any moment. Gloo's threads would not survive it.
        links = [] if self._door is None else local.call(self._door, self._plan.links)
        with contextlib.suppress(ConnectionError):
            for link in links[:1]:
                link.send(start.hello())
        self._fork(start, lambda: self._work(start, [*links]))
        for link in links:
            link.disown()

    def _fork(self, start: Start | None, role: Callable[[], int]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # A worker must not miss one while it ignores them.
        if pid := os.fork():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
            self._running[pid] = start
            return
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        if self._door is not None:
            self._door.close()
        sys.exit(role())

    def _work(self, start: Start, links: list[Link]) -> int:
        plan = self._plan
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        if not links:
            assert self._meeting is not None
            try:
                links = rendezvous.call(self._meeting, plan.links, plan.timeout if start.late else START_UP_SECONDS)
                links[0].send(start.hello())
            except (WorkerError, ConnectionError) as error:
                print(f"Worker {start.rank} could not reach the job: {error}", file=sys.stderr)
                return FAILED
        return work(start, links, plan.payload, self._layout)

    def _serve(self, door: int, workers: int, min_workers: int) -> int:
        import resource  # Windows has none, and no supervisor.

        with contextlib.suppress(ValueError):  # Each worker takes eight descriptors.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        server = Server(Job(workers, timeout=self._plan.timeout, min_workers=min_workers), self._plan.payload)
        logging.getLogger("lightning_kan").addHandler(Relay(server))
        local.LocalDoor(socket.socket(fileno=door), server.admit)
        if self._meeting is not None:
            rendezvous.RemoteDoor(self._meeting, self._plan.timeout, server.admit)
        server.owner_has_left.wait()
        server.close()
        os._exit(0)  # It has no files to close, and Python's own exit would keep rank 0 waiting for a second.


def _commands(parent: int) -> Iterator[list[Any]]:
    """Yield each line of the standard input as it comes, and `["look"]` in between."""
    unread = b""
    while os.getppid() == parent:  # Its data loaders may keep the pipe open.
        if not select.select([0], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
            yield ["look"]
        elif more := os.read(0, 1 << 16):
            *lines, unread = (unread + more).split(b"\n")
            yield from map(json.loads, lines)
        else:
            break
    while True:
        yield ["close"]
        time.sleep(_SECONDS_BETWEEN_LOOKS / 10)


def _kill_group(pid: int) -> None:
    """Kill a child that has not been waited for. Its group is its data loaders, once it has made one."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
