"""The parameter server: a process with a thread for each link, so that a slow or dead worker holds up nobody else.

A caller's first message says what it is:

| Caller | Its first link carries | Its second |
|---|---|---|
| `worker` | requests that are methods of `Job`; and at last `leave`, or `fail` with a traceback | `claim` |
| `owner`, which is rank 0 | the requests of `ServerHandle` | the server's log, and word of losses and failure |
| `joiner` | one reply: the payload from which it starts workers, and their ranks | |
"""

import contextlib
import logging
import mmap
import platform
import threading
import traceback
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import lightning
import numpy as np
import torch

from lightning_kan._distributed.exchange.averaging import Averaging, Merger
from lightning_kan._distributed.exchange.job import Job, Seat
from lightning_kan._distributed.exchange.rules import RULES
from lightning_kan._distributed.exchange.stepping import Stepping
from lightning_kan._distributed.transport.link import Link, Message, SilenceError, as_block

log = logging.getLogger(__name__)

WORKER_LINKS = 2
_SECONDS_BETWEEN_BEATS = 1.0
_WORKERS_REQUESTS = "gather", "enter", "claim", "exchange", "alive", "requeue", "finish", "quit"


def versions() -> str:
    """Name what must be the same where a payload is pickled and where it is read."""
    python, torch_release = platform.python_version().rpartition(".")[0], torch.__version__.partition("+")[0]
    return f"Python {python}, torch {torch_release} and Lightning {lightning.__version__}"


class Server:
    """Answers the callers that it admits, until `close`.

    Args:
        payload: The descriptor of the file that joiners are sent, once the owner has said that it is written.
    """

    def __init__(self, job: Job, payload: int | None = None) -> None:
        self.job, self.owner_has_left = job, threading.Event()
        self._payload = payload
        self._offer: dict[str, Any] | None = None
        self._records: list[tuple[str, int, str]] = []
        self._is_closed = False
        self._callers: dict[threading.Thread, list[Link]] = {}

    def relay(self, record: logging.LogRecord) -> None:
        with self.job.lock:
            self._records.append((record.name, record.levelno, record.getMessage()))
            self.job.lock.notify_all()

    def admit(self, links: list[Link]) -> None:
        with self.job.lock:
            self._callers[thread := _thread(self._serve, links)] = links
            thread.start()
            if self._is_closed:
                links[0].hang_up()

    def close(self) -> None:
        with self.job.lock:
            self._is_closed, callers = True, dict(self._callers)
            self.job.members.end()
        for links in callers.values():
            for link in links:
                link.hang_up()
        for thread in callers:
            thread.join()

    def _serve(self, links: list[Link]) -> None:
        try:
            for link in links:
                link.promise_beats()
            hello = links[0].receive().header
            if hello["ask"] == "joiner":
                links[0].send(*self._welcome(hello))
                links[0].receive()  # It hangs up.
            elif links[0].host is not None and (hello["ask"] == "owner" or hello["rank"] == 0):
                log.warning("A second process claims to be rank 0, and was turned away.")
            elif hello["ask"] == "owner":
                self._serve_owner(*links)
            else:
                self._serve_worker(self.job.seat(hello["rank"], hello["life"], links, is_late=hello["late"]))
        except ConnectionError:
            pass
        finally:
            for link in links:
                link.close()
            with self.job.lock:
                del self._callers[threading.current_thread()]

    # Workers.

    def _serve_worker(self, seat: Seat) -> None:
        (claims := _thread(self._answer, seat, seat.links[1])).start()
        self._answer(seat, seat.links[0])
        seat.links[1].hang_up()
        claims.join()

    def _answer(self, seat: Seat, link: Link) -> None:
        job, failure = self.job, None
        try:
            while (request := link.receive()).header["ask"] in _WORKERS_REQUESTS:
                header, blocks = getattr(job, request.header["ask"])(seat, request)
                link.send(header | {"stop": job.stop, "workers": len(job.members.present), "steps": job.steps}, blocks)
            if request.header["ask"] == "fail":
                failure = f"worker {seat.rank} failed:\n\n{request.header['traceback']}"
        except ConnectionError as error:
            # Word of a failure may still be waiting on the first link when the second ends.
            if link is seat.links[0]:
                reason = str(error) if isinstance(error, SilenceError) else "its process or its connection ended"
                with job.lock:
                    job.drop(seat.member, reason)
            return
        except Exception:
            failure = f"the server could not answer worker {seat.rank}:\n\n{traceback.format_exc()}"
        with job.lock:
            if failure is not None and seat.has_entered:
                job.members.end(failure)
            elif failure is not None:
                log.warning("Worker %d could not enter the job: %s", seat.rank, failure.strip().splitlines()[-1])
            job.members.remove(seat.member)
        link.hang_up()

    def _welcome(self, hello: dict[str, Any]) -> Message:
        with self.job.lock:
            self.job.lock.wait_for(lambda: self._offer is not None or self.job.members.ended)
            offer = self._offer or {"refusal": "it has ended"}
            if "refusal" in offer:
                return Message(offer, [])
            if hello["versions"] != versions():
                return Message({"refusal": f"it runs on {versions()}, but this machine has {hello['versions']}"}, [])
            ranks = [next(self.job.new_ranks) for _ in range(hello["workers"] or offer["workers"])]
        assert self._payload is not None
        payload = np.frombuffer(mmap.mmap(self._payload, 0, access=mmap.ACCESS_READ), np.uint8)
        return Message(offer | {"ranks": ranks}, [payload])

    # The owner.

    def _serve_owner(self, requests: Link, events: Link) -> None:
        (telling := _thread(self._tell, events)).start()
        try:
            while (request := requests.receive()).header["ask"] != "leave":
                try:
                    reply = self._answer_owner(request, requests)
                except Exception:
                    with self.job.lock:
                        self.job.members.end(f"the server failed:\n\n{traceback.format_exc()}")
                    reply = Message({"failed": True}, [])
                requests.send(reply.header | {"failure": self.job.members.failure}, reply.blocks)
        finally:
            with self.job.lock:
                self._is_closed = True
                self.job.members.end()
            telling.join()
            self.owner_has_left.set()

    def _answer_owner(self, request: Message, link: Link) -> Message:
        job, header = self.job, request.header
        match header["ask"]:
            case "offer":
                with job.lock:
                    self._offer = header["offer"]
                    job.lock.notify_all()
            case "begin":
                weights, workers = request.blocks[0].view(header["dtype"]), header["workers"]
                merger: Merger = (
                    Averaging(RULES[header["mode"]], weights, workers)
                    if header["mode"] in RULES
                    else Stepping(request.blocks[1].tobytes(), weights, workers)
                )
                job.begin(merger, weights)
            case "state":
                weights, undone = job.state(link)
                return Message({"undone": undone}, [as_block(weights)])
            case "undone":
                return Message({"undone": job.undone(header["trained"])}, [])
            case "optimizer":
                assert isinstance(job.merger, Stepping)
                return Message({}, [np.frombuffer(job.merger.optimizer_state(), np.uint8)])
            case "announce":
                job.announce(header["news"])
            case "interrupt":
                job.interrupt()
            case "report":
                return Message(asdict(job.report()), [])
            case "wait":
                with job.lock, contextlib.suppress(ConnectionError):
                    job.members.wait_for(0, lambda: job.members.present <= {0})
        return Message({"version": job.version}, [])

    def _tell(self, events: Link) -> None:
        job, told, is_last = self.job, None, False

        def status() -> dict[str, Any]:
            return {"failure": job.members.failure, "dropped": [*job.dropped], "requeue": job.is_asked_to_requeue}

        def has_news() -> bool:
            return bool(self._records) or self._is_closed or status() != told

        with contextlib.suppress(ConnectionError):
            while not is_last:
                with job.lock:
                    job.lock.wait_for(has_news, _SECONDS_BETWEEN_BEATS)
                    told, is_last, records, self._records = status(), self._is_closed, self._records, []
                events.send(told | {"log": records})


class Relay(logging.Handler):
    """Passes the log of the server's process on to rank 0."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server

    def handle(self, record: logging.LogRecord) -> bool:
        self._server.relay(record)  # Without the handler's own lock, which would be taken before and after the job's.
        return True


def _thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    return threading.Thread(target=target, args=arguments, name="kan_ps-server", daemon=True)
