"""Both ends of each kind of link, in this process."""

import contextlib
import queue
import socket

from lightning_kan._distributed.transport import local, rendezvous


def local_pair():
    inner, outer = socket.socketpair()
    with outer, contextlib.closing(local.LocalDoor(inner, (callers := queue.SimpleQueue()).put)):
        return *local.call(outer, 1), *callers.get()


@contextlib.contextmanager
def open_door(timeout=60.0):
    """Yield a meeting on loopback, and the queue of the links of those that it admits."""
    store = rendezvous.host_store("127.0.0.1", 0, 60)
    meeting, callers = rendezvous.Meeting.of_next_fit("127.0.0.1", store.port), queue.SimpleQueue()
    with contextlib.closing(rendezvous.RemoteDoor(meeting, timeout, callers.put)):
        yield meeting, callers


def remote_pair(timeout=60.0):
    with open_door(timeout) as (meeting, callers):
        return *rendezvous.call(meeting, 1, 30), *callers.get()
