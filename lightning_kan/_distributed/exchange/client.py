"""A worker's requests to the server, made from a thread of their own so that training need not wait for replies."""

import pickle
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_kan._distributed.membership import WorkerError
from lightning_kan._distributed.transport import Link, Message

T = TypeVar("T")
RoundTrip = Callable[[dict[str, Any], Sequence[NDArray[Any]]], Message]

_NOTHING = np.empty(0, dtype=np.uint8)


class ServerGoneError(WorkerError):
    """The server closed the connection: the job has failed elsewhere, or has dropped this worker."""


class Client:
    """A worker's connection, which sends requests in order. The server waits `timeout` seconds for a word from it."""

    def __init__(self, link: Link, rank: int, timeout: float) -> None:
        self.rank = rank
        self.check: Callable[[], None] = lambda: None
        """Called during every wait, which it ends by raising."""
        self.heard_stop = False
        self._longest_silence = timeout / 4
        self._asked_at = time.monotonic()
        self._sign_of_life: Future[Message] | None = None
        self._link = link
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kan_ps-client")

    def ask(self, header: dict[str, Any], blocks: Sequence[NDArray[Any]] = ()) -> Future[Message]:
        """Start a request and return at once. The blocks must not change until the reply has come."""
        self._asked_at = time.monotonic()
        return self._thread.submit(self._round_trip, header, blocks)

    def converse(self, conversation: Callable[[RoundTrip], T]) -> Future[T]:
        """As `ask`, for a request whose blocks are made, and whose reply is taken apart, on the requests' thread."""
        self._asked_at = time.monotonic()
        return self._thread.submit(conversation, self._round_trip)

    def show_life(self) -> None:
        """Call between batches, so that a worker whose exchanges are far apart is not taken for a frozen one."""
        if time.monotonic() - self._asked_at > self._longest_silence:
            if self._sign_of_life is not None and self._sign_of_life.done():
                self._sign_of_life.result()
            self._sign_of_life = self.ask({"ask": "alive"})

    def wait(self, reply: Future[T]) -> T:
        while not wait([reply], timeout=0.1).done:
            self.check()
        self.check()
        return reply.result()

    def broadcast_block(self, block: NDArray[np.uint8] | None) -> NDArray[np.uint8]:
        """Wait for all workers, and return rank 0's block. The others pass None."""
        return self._gather(_NOTHING if block is None else block)[0]

    def gather_objects(self, value: Any) -> list[Any]:
        """Wait for all workers, and return their values in rank order. This unpickles, so it is for start-up only."""
        import cloudpickle  # Only a job of several workers needs it.

        blocks = self._gather(np.frombuffer(cloudpickle.dumps(value), dtype=np.uint8))
        return [pickle.loads(block.data) for block in blocks]

    def leave(self, failure: str | None = None) -> None:
        """Say goodbye, or pass on the traceback that ended this worker."""
        header = {"ask": "leave"} if failure is None else {"ask": "fail", "traceback": failure}
        wait([self._thread.submit(self._link.send, header)])

    def close(self) -> None:
        self._link.close()
        self._thread.shutdown()

    def _gather(self, block: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        return self.wait(self.ask({"ask": "gather"}, [block])).blocks

    def _round_trip(self, header: dict[str, Any], blocks: Sequence[NDArray[Any]]) -> Message:
        try:
            self._link.send(header, blocks)
            reply = self._link.receive()
        except ConnectionError as error:
            raise ServerGoneError(f"worker {self.rank} lost its connection to the server") from error
        self.heard_stop |= reply.header["stop"]
        return reply
