"""What every kind of link offers. A message is a JSON header and raw blocks, so a link unpickles nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Block = NDArray[np.uint8]


class Message(NamedTuple):
    header: dict[str, Any]
    blocks: list[Block]


class SilenceError(ConnectionError):
    """The other machine has not answered within the timeout."""


class Link(Protocol):
    """One end of a connection. One thread at a time may send, and one may receive.

    Both raise `ConnectionError` once either end has hung up or died.
    """

    host: str | None
    """This end's address, or None for a link through shared memory."""

    def room(self, sizes: Sequence[int]) -> list[Block]:
        """Return blocks to fill, which the next `send` need not copy. They may lie over those last received."""

    def send(self, header: dict[str, Any], blocks: Sequence[NDArray[Any]] = ()) -> None:
        """Send a header and the bytes of some contiguous arrays."""

    def receive(self) -> Message:
        """Wait for a message. Its blocks last only until either end sends more of them."""

    def promise_beats(self) -> None:
        """Let the other side give this one up for a short silence. Start-up may hold the interpreter lock for long."""

    def hang_up(self) -> None:
        """From any thread, and without waiting: end the connection, and wake whoever waits on it."""

    def close(self) -> None:
        """Hang up, and release all that the link holds."""


Admit = Callable[[list[Link]], None]
"""Takes over a new caller's links. It must not wait."""


def as_block(array: NDArray[Any]) -> Block:
    return array.reshape(-1).view(np.uint8)
