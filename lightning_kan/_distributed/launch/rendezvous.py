"""Connecting processes that were started apart. They find rank 0 through a `torch.distributed` store.

Rank 0 listens only until all have connected, and only on loopback if they are all on its machine.
"""

import contextlib
import hmac
import ipaddress
import itertools
import os
import secrets
import socket
import struct
import time
from collections.abc import Iterable
from datetime import timedelta

import torch

from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._distributed.membership import SECONDS_BETWEEN_NOTICES, START_UP_SECONDS, WorkerError, say_awaited

_GREETING = struct.Struct("!32sI")
_SECONDS_TO_GREET = 5.0
_fits = itertools.count()


def accept_workers(placement: Placement, ranks: Iterable[int], timeout: float) -> dict[int, socket.socket]:
    """On rank 0: return a connection to each of `ranks`. A caller without this job's token is hung up on."""
    awaited, token, deadline = set(ranks), secrets.token_hex(16), time.monotonic() + START_UP_SECONDS
    connections: dict[int, socket.socket] = {}
    with _listener(placement, 0) as listener:
        store = _store(placement, hosting=not _torchrun_hosts_the_store())
        store.set(_next_key(), f"{listener.getsockname()[1]} {token}")
        listener.settimeout(1.0)
        notice_at = time.monotonic() + SECONDS_BETWEEN_NOTICES
        while awaited:
            if time.monotonic() > notice_at:
                notice_at = time.monotonic() + SECONDS_BETWEEN_NOTICES
                say_awaited(awaited)
            if time.monotonic() > deadline:
                raise WorkerError(f"workers {sorted(awaited)} did not connect within {START_UP_SECONDS:g} seconds")
            with contextlib.suppress(TimeoutError):
                connection, _ = listener.accept()
                if (rank := _greeted_rank(connection, token)) in awaited:
                    awaited.remove(rank)
                    connections[rank] = _watched(connection, timeout)
                else:
                    connection.close()
    return connections


def connect_workers(placement: Placement, ranks: Iterable[int], timeout: float) -> dict[int, socket.socket]:
    """On any other process: return a connection to rank 0 for each of `ranks`."""
    port, token = _store(placement, hosting=False).get(_next_key()).split()
    connections = {}
    for rank in ranks:
        connection = socket.create_connection((_host(placement), int(port)), timeout)
        connection.sendall(_GREETING.pack(token, rank))
        connections[rank] = _watched(connection, timeout)
    return connections


def _torchrun_hosts_the_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _next_key() -> str:
    # torchrun's store outlives a fit and a restart, so each needs a key of its own.
    return f"kan_ps/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_fits)}"


def _host(placement: Placement) -> str:
    assert placement.rendezvous is not None
    host = placement.rendezvous[0]
    return "127.0.0.1" if placement.one_machine or host == "localhost" else host


def _listener(placement: Placement, port: int) -> socket.socket:
    host = _host(placement)
    try:
        is_ipv6, is_dual = ipaddress.ip_address(host).version == 6, False
    except ValueError:
        # On the machine that it names, a name often resolves to loopback, or to a family that the others do not use.
        host, is_ipv6 = "", (is_dual := socket.has_dualstack_ipv6())
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=placement.world_size, dualstack_ipv6=is_dual)


def _store(placement: Placement, *, hosting: bool) -> "torch.distributed.TCPStore":
    assert placement.rendezvous is not None
    host, port = placement.rendezvous
    if not _torchrun_hosts_the_store():
        host = _host(placement)
    # Left to bind by itself, the store listens on every interface whatever address it is given.
    descriptor = _listener(placement, port).detach() if hosting else None
    return torch.distributed.TCPStore(
        host,
        port,
        is_master=hosting,
        timeout=timedelta(seconds=START_UP_SECONDS),
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )


def _greeted_rank(connection: socket.socket, token: str) -> int:
    """Return the caller's rank, or -1 for a stranger."""
    connection.settimeout(_SECONDS_TO_GREET)
    greeting = b""
    with contextlib.suppress(OSError):
        while len(greeting) < _GREETING.size and (more := connection.recv(_GREETING.size - len(greeting))):
            greeting += more
    if len(greeting) < _GREETING.size:
        return -1
    offered, rank = _GREETING.unpack(greeting)
    return int(rank) if hmac.compare_digest(offered, token.encode()) else -1


def _watched(connection: socket.socket, timeout: float) -> socket.socket:
    """Have the kernel end the connection when the other machine has not answered for `timeout` seconds."""
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    probe = min(max(1, int(timeout / 4)), 10)
    for name, value in (("TCP_KEEPIDLE", probe), ("TCP_KEEPINTVL", probe), ("TCP_USER_TIMEOUT", int(timeout * 1000))):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), min(value, 2**31 - 1))
    return connection
