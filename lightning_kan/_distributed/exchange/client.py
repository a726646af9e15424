"""A worker's requests to the server, made from threads of their own so that training need not wait for replies."""

import contextlib
import pickle
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_kan._distributed.membership import WorkerError
from lightning_kan._distributed.transport.link import Block, Link, Message

T = TypeVar("T")
RoundTrip = Callable[[dict[str, Any], Sequence[NDArray[Any]]], Message]

_NOTHING = np.empty(0, dtype=np.uint8)


class ServerGoneError(WorkerError):
    """The server closed the connection: the job has failed elsewhere, or has dropped this worker."""


class Line:
    """Sends requests over a link, in order. The blocks of a reply last only until the next request."""

    def __init__(self, link: Link, rank: int = 0, on_reply: Callable[[dict[str, Any]], None] = lambda _: None) -> None:
        self._link, self._rank, self._on_reply = link, rank, on_reply
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kan_ps-client")

    def ask(self, header: dict[str, Any], blocks: Sequence[NDArray[Any]] = ()) -> Future[Message]:
        """Start a request and return at once. The blocks must not change until the reply has come."""
        return self._thread.submit(self._round_trip, header, blocks)

    def converse(self, conversation: Callable[[RoundTrip], T]) -> Future[T]:
        """As `ask`, for a request whose blocks are made, and whose reply is taken apart, on the requests' thread."""
        return self._thread.submit(conversation, self._round_trip)

    def tell(self, header: dict[str, Any]) -> Future[None]:
        """Start a message that has no reply."""
        return self._thread.submit(self._link.send, header)

    def hang_up(self) -> None:
        self._link.hang_up()

    def close(self) -> None:
        self.hang_up()
        self._thread.shutdown()
        self._link.close()

    def _round_trip(self, header: dict[str, Any], blocks: Sequence[NDArray[Any]]) -> Message:
        try:
            self._link.send(header, blocks)
            reply = self._link.receive()
        except ConnectionError as error:
            raise ServerGoneError(f"worker {self._rank} lost its connection to the server") from error
        self._on_reply(reply.header)
        return reply


class Client:
    """A worker's two lines to the server, which waits `timeout` seconds for a word from it.

    Attributes:
        main, claims: Batches are claimed on a line of their own, where they never queue behind an exchange.
        check: Called during every wait, which it ends by raising. It is told whether a request has failed.
        workers, steps: How many were alive at the latest reply, and the steps of all that the server had taken in.
    """

    def __init__(self, links: Sequence[Link], rank: int, timeout: float) -> None:
        self.main, self.claims = (Line(link, rank, self._hear) for link in links)
        self.is_local = links[0].host is None
        self.check: Callable[[bool], None] = lambda _: None
        self.heard_stop = False
        self.workers, self.steps = 1, 0
        self._longest_silence = timeout / 4
        self._heard_at = time.monotonic()
        self._sign_of_life: Future[Message] | None = None

    def show_life(self) -> None:
        """Call between batches, so that a worker whose exchanges are far apart is not taken for a frozen one."""
        if time.monotonic() - self._heard_at > self._longest_silence:
            if self._sign_of_life is not None and self._sign_of_life.done():
                self.wait(self._sign_of_life)
            self._sign_of_life, self._heard_at = self.claims.ask({"ask": "alive"}), time.monotonic()

    def wait(self, reply: Future[T]) -> T:
        while True:
            with contextlib.suppress(TimeoutError):
                failed = reply.exception(timeout=0.1) is not None
                break
            self.check(False)
        self.check(failed)
        return reply.result()

    def broadcast_block(self, block: Block | None) -> Block:
        """Wait for all workers, and return rank 0's block. The others pass None."""
        return self._gather(_NOTHING if block is None else block)[0]

    def gather_objects(self, value: Any) -> list[Any]:
        """Wait for all workers, and return their values in rank order. This unpickles, so it is for start-up only."""
        import cloudpickle  # Only a job of several workers needs it.

        blocks = self._gather(np.frombuffer(cloudpickle.dumps(value), dtype=np.uint8))
        return [pickle.loads(block.data) for block in blocks]

    def leave(self, failure: str | None = None) -> None:
        """Say goodbye, or pass on the traceback that ended this worker."""
        if failure is None:
            self.main.tell({"ask": "leave"}).exception()
        else:  # The main line may be waiting for other workers. The server hangs up once it has heard.
            self.claims.ask({"ask": "fail", "traceback": failure}).exception()

    def close(self) -> None:
        self.main.close()
        self.claims.close()

    def _gather(self, block: Block) -> list[Block]:
        return self.wait(self.main.ask({"ask": "gather"}, [block])).blocks

    def _hear(self, header: dict[str, Any]) -> None:
        self.heard_stop |= header["stop"]
        self.workers, self._heard_at = header["workers"], time.monotonic()
        self.steps = max(self.steps, header["steps"])
