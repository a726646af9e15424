"""Links between processes that were started apart. Each is a gloo group of two, so that its failure is its own."""

import contextlib
import itertools
import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_kan._core import secret
from lightning_kan._distributed.membership import START_UP_SECONDS
from lightning_kan._distributed.transport.link import Block, Link, Message, SilenceError, as_block

_BEAT, _PROMISE, _GOODBYE = 0, -1, -2
_PIECE_BYTES = 4 << 20  # The timeout is for a piece, so a large block may take longer.
_SECONDS_FOR_GOODBYE = 2.0
_TAG, _UNUSED_TAG = 0, 1


class GlooLink(Link):
    """A link that beats while it is idle, and ends once a side that has promised to is silent for `timeout` seconds.

    With a `key`, every message is signed, and one that is not ends the link before anybody reads it.
    """

    def __init__(self, group: Any, host: str, key: bytes | None, timeout: float) -> None:
        self.host = host
        self._group, self._own, self._key, self._timeout = group, group.rank(), key, timeout
        self._patience = START_UP_SECONDS
        self._sent, self._received = itertools.count(), itertools.count()
        self._sending, self._ending = threading.Lock(), threading.Event()
        self._inbox: queue.SimpleQueue[Message | ConnectionError] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name="kan_ps-link", daemon=True)
        self._beater = threading.Thread(target=self._beat, name="kan_ps-link", daemon=True)
        self._listener.start()
        self._beater.start()

    def room(self, sizes: Sequence[int]) -> list[Block]:
        return [np.empty(size, np.uint8) for size in sizes]

    def send(self, header: dict[str, Any], blocks: Sequence[NDArray[Any]] = ()) -> None:
        text = bytearray(json.dumps([header, [block.nbytes for block in blocks]]).encode())
        parts = [np.frombuffer(text, np.uint8), *map(as_block, blocks)]
        with self._sending:
            if self._ending.is_set():
                raise ConnectionError("the connection closed")
            if self._key is not None:
                signed = secret.signature(self._key, _label(self._own, next(self._sent)), *parts)
                parts.append(np.frombuffer(bytearray(signed), np.uint8))
            for part in (_length(len(text)), *parts):
                self._move("send", part)

    def receive(self) -> Message:
        if isinstance(message := self._inbox.get(), ConnectionError):
            self._inbox.put(message)
            raise message
        return message

    def promise_beats(self) -> None:
        with contextlib.suppress(ConnectionError), self._sending:
            self._move("send", _length(_PROMISE))

    def hang_up(self) -> None:
        self._inbox.put(ConnectionError("the connection closed"))
        self._ending.set()

    def close(self) -> None:
        self.hang_up()
        self._beater.join()
        self._listener.join()
        with self._sending:
            self._group = None

    def _listen(self) -> None:
        try:
            while (length := int(self._read(8).view("<i8")[0])) != _GOODBYE:
                if length == _PROMISE:
                    self._patience = self._timeout
                elif length != _BEAT:
                    self._inbox.put(self._read_message(length))
        except ConnectionError as error:
            self._inbox.put(error)
        finally:
            self.hang_up()
            self._break()

    def _read_message(self, length: int) -> Message:
        header, sizes = json.loads((text := self._read(length)).tobytes())
        blocks = [*map(self._read, sizes)]
        if self._key is not None:
            offered, label = self._read(secret.SIGNATURE_BYTES).tobytes(), _label(1 - self._own, next(self._received))
            if not secret.is_signed(offered, self._key, label, text, *blocks):
                raise ConnectionError("a message was not signed with the job's secret")
        return Message(header, blocks)

    def _beat(self) -> None:
        with contextlib.suppress(ConnectionError):
            while not self._ending.wait(self._timeout / 4):
                with self._sending:
                    self._move("send", _length(_BEAT))
        # Gloo resets a connection, which can lose its last message. So the side that has read everything does that.
        if self._sending.acquire(timeout=_SECONDS_FOR_GOODBYE):
            with contextlib.suppress(ConnectionError):
                self._move("send", _length(_GOODBYE), _SECONDS_FOR_GOODBYE)
            self._sending.release()
            self._listener.join(_SECONDS_FOR_GOODBYE)
        self._break()

    def _break(self) -> None:
        """Gloo cannot be told to close a group that is in use, but does so when any wait times out."""
        with contextlib.suppress(ConnectionError):
            self._move("recv", _length(0), 0.001, _UNUSED_TAG)

    def _read(self, size: int) -> Block:
        self._move("recv", block := np.empty(size, np.uint8))
        return block

    def _move(self, way: str, block: Block, seconds: float | None = None, tag: int = _TAG) -> None:
        start: Callable[..., Any] = getattr(self._group, way)
        for at in range(0, len(block), _PIECE_BYTES):
            piece, began = np.require(block[at : at + _PIECE_BYTES], requirements="W"), time.monotonic()
            try:
                start([torch.from_numpy(piece)], 1 - self._own, tag).wait(timedelta(seconds=seconds or self._patience))
            except RuntimeError as error:
                if time.monotonic() - began > self._patience / 2:  # A beat would have come.
                    raise SilenceError(f"it gave no sign of life for {self._patience:g} seconds") from error
                raise ConnectionError("the connection closed") from error


def _length(length: int) -> Block:
    return as_block(np.array([length], "<i8"))


def _label(sender: int, number: int) -> bytes:
    """What keeps a signed message from being played again, or played back."""
    return f"{sender} {number}".encode()
