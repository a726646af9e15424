"""Messages over a stream socket: a JSON header and raw byte blocks. The transport unpickles nothing."""

import contextlib
import json
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LENGTH = struct.Struct("!Q")


class Message(NamedTuple):
    header: dict[str, Any]
    blocks: list[NDArray[np.uint8]]


class Link:
    """One end of a worker's connection to the server. It is for one thread at a time, but any thread may close it.

    `send` and `receive` raise `ConnectionError` once either end has closed or died.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # Blocking, so that a block arrives in one call. With a timeout it would come in many pieces, and each would
        # have to win the interpreter lock back from the training thread.
        self._socket.setblocking(True)

    @property
    def host(self) -> str | None:
        """This end's address, unless the other end was started by the same process."""
        if self._socket.family == socket.AF_UNIX:
            return None
        return str(self._socket.getsockname()[0]).removeprefix("::ffff:")  # How a dual-stack listener spells IPv4.

    def send(self, header: dict[str, Any], blocks: Sequence[NDArray[Any]] = ()) -> None:
        """Send a header and the bytes of some contiguous arrays."""
        text = json.dumps([header, [block.nbytes for block in blocks]]).encode()
        try:
            self._socket.sendall(_LENGTH.pack(len(text)) + text)
            for block in blocks:
                if block.nbytes:
                    self._socket.sendall(block.data)
        except OSError as error:
            raise ConnectionError("the connection closed") from error

    def receive(self) -> Message:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size).tobytes())
        header, sizes = json.loads(self._read(length).tobytes())
        return Message(header, [self._read(size) for size in sizes])

    def close(self) -> None:
        """Close this end, waking any thread that is blocked on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read(self, size: int) -> NDArray[np.uint8]:
        block = np.empty(size, dtype=np.uint8)
        filled = 0
        while filled < size:
            try:
                count = self._socket.recv_into(block[filled:].data, 0, socket.MSG_WAITALL)
            except OSError as error:
                raise ConnectionError("the connection closed") from error
            if count == 0:
                raise ConnectionError("the connection closed")
            filled += count
        return block
