"""Links within a machine: headers go through a socket pair, and blocks through shared memory.

The two ends use the memory in turn, so a reply overwrites its request while that is still in the cache. There is no
lock for a kill to leave held, and no file name to leave behind.
"""

import contextlib
import itertools
import json
import mmap
import os
import socket
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lightning_kan._distributed.transport.link import Admit, Block, Link, Message, as_block

_ALIGNMENT, _MOST_DESCRIPTORS = 64, 8


def open_memory_file() -> IO[bytes]:
    # A memory file is not bound by the size of /dev/shm, which is 64 MB in a default container.
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("kan_ps"), "w+b")
    return tempfile.TemporaryFile()


class _Memory:
    def __init__(self, descriptor: int) -> None:
        self.file = os.fdopen(descriptor, "r+b", buffering=0)
        self._mapped: Block = np.empty(0, np.uint8)

    def cut(self, sizes: Sequence[int]) -> list[Block]:
        *starts, end = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        if end > len(self._mapped):
            if end > os.fstat(self.file.fileno()).st_size:
                self.file.truncate(end)
            self._mapped = np.frombuffer(mmap.mmap(self.file.fileno(), end), np.uint8)
        return [self._mapped[start : start + size] for start, size in zip(starts, sizes, strict=True)]


class LocalLink(Link):
    """Takes over the descriptors of a socket and of a memory file."""

    host = None

    def __init__(self, connection: int, memory: int) -> None:
        self._socket = socket.socket(fileno=connection)
        self._socket.setblocking(True)
        self._lines = self._socket.makefile("rb")
        self._memory = _Memory(memory)

    def room(self, sizes: Sequence[int]) -> list[Block]:
        return self._memory.cut(sizes)

    def send(self, header: dict[str, Any], blocks: Sequence[NDArray[Any]] = ()) -> None:
        sizes = [block.nbytes for block in blocks]
        for place, block in zip(self.room(sizes), blocks, strict=True):
            if not np.may_share_memory(place, block):
                place[:] = as_block(block)
        line = json.dumps([header, sizes]).encode() + b"\n"
        try:
            self._socket.sendall(line)
        except OSError as error:
            raise ConnectionError("the connection closed") from error

    def receive(self) -> Message:
        line = b""
        with contextlib.suppress(OSError, ValueError):  # The latter once this end is closed.
            line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection closed")
        header, sizes = json.loads(line)
        return Message(header, self._memory.cut(sizes))

    def promise_beats(self) -> None:
        """A process on this machine is never given up for its link's silence."""

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.disown()

    def disown(self) -> None:
        """Close this process's copy, and leave the connection to a process that was forked with it."""
        for part in (self._lines, self._socket, self._memory.file):
            part.close()


def call(door: socket.socket, count: int) -> list[LocalLink]:
    """Make links, and pass their other ends through one end of a socket pair. This does not wait for an answer."""
    links = []
    with contextlib.ExitStack() as theirs:
        descriptors = []
        for _ in range(count):
            own, other = socket.socketpair()
            descriptors += [theirs.enter_context(other).fileno(), theirs.enter_context(open_memory_file()).fileno()]
            links.append(LocalLink(own.detach(), os.dup(descriptors[-1])))
        with contextlib.suppress(ConnectionError):  # Nobody is there, which the links then show.
            socket.send_fds(door, [b"."], descriptors)
    return links


class LocalDoor:
    """A thread that admits whoever `call`s at the other end of a socket pair, until `close`."""

    def __init__(self, door: socket.socket, admit: Admit) -> None:
        self._door, self._admit = door, admit
        self._thread = threading.Thread(target=self._keep, name="kan_ps-door", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._door.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._door.close()

    def _keep(self) -> None:
        while descriptors := socket.recv_fds(self._door, 1, _MOST_DESCRIPTORS)[1]:
            self._admit([LocalLink(*descriptors[at : at + 2]) for at in range(0, len(descriptors), 2)])
