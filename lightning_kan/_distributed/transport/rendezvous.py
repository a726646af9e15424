"""How processes that were started apart find rank 0's machine, through a `torch.distributed` store.

A caller leaves a call under the first free number, and the doorkeeper answers it. If there is a secret, both prove that
they know it. Only then do they connect their gloo groups, and the key of their proofs goes on to sign their messages.
"""

import contextlib
import ipaddress
import itertools
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch

from lightning_kan._core import secret
from lightning_kan._core.internals import gloo_group
from lightning_kan._distributed.membership import WorkerError
from lightning_kan._distributed.transport.link import Admit, Link
from lightning_kan._distributed.transport.remote import GlooLink

log = logging.getLogger(__name__)

_LATEST, _LOOPBACK = "kan_ps/latest", "127.0.0.1"
_SECONDS_BETWEEN_LOOKS, _FEWEST_SECONDS_TO_CONNECT, _MOST_LINKS = 0.05, 30.0, 2
_fits = itertools.count()


@dataclass(frozen=True)
class Meeting:
    """Where a fit's store is, and the prefix of its keys there. With no prefix, it is whichever fit is open.

    Attributes:
        is_local: Whether all are on one machine, so that links stay on loopback wherever torchrun's store listens.
    """

    host: str
    port: int
    prefix: str | None = None
    is_local: bool = False

    @classmethod
    def of_next_fit(cls, host: str, port: int, *, is_local: bool = False) -> Self:
        # torchrun's store outlives a fit and a restart, so each needs keys of its own.
        return cls(host, port, f"kan_ps/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_fits)}", is_local)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def connect(self, seconds: float) -> Any:
        return torch.distributed.TCPStore(self.host, self.port, timeout=timedelta(seconds=seconds))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16) or "/" in host:
        raise ValueError(f"an address is HOST:PORT, such as 10.0.0.5:29500; got {address!r}")
    return host.strip("[]"), int(port)


def listener(host: str, port: int) -> socket.socket:
    """Listen on an IP address alone, and for a name on every interface."""
    host = _LOOPBACK if host == "localhost" else host
    try:
        is_ipv6, is_dual = ipaddress.ip_address(host).version == 6, False
    except ValueError:
        # On the machine that it names, a name often resolves to loopback, or to a family that the others do not use.
        host, is_ipv6 = "", (is_dual := socket.has_dualstack_ipv6())
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual)


def host_store(host: str, port: int, timeout: float) -> Any:
    """Return a store that listens for as long as anything refers to it."""
    # Left to bind by itself, it listens on every interface whatever address it is given.
    port, descriptor = (bound := listener(host, port)).getsockname()[1], bound.detach()
    options: dict[str, Any] = {"timeout": timedelta(seconds=timeout), "master_listen_fd": descriptor}
    return torch.distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, **options)


def call(meeting: Meeting, count: int, patience: float) -> list[Link]:
    """Return `count` links to a fit. Raises `WorkerError` if it refuses, or has not answered in `patience` seconds."""
    deadline = time.monotonic() + patience

    def pause(cause: str = "") -> None:
        if time.monotonic() > deadline:
            raise WorkerError(f"no fit answered at {meeting} within {patience:g} seconds{cause}")
        time.sleep(_SECONDS_BETWEEN_LOOKS)

    while True:
        # Rank 0 may not be listening yet, or be about to close the store of its last fit.
        try:
            with socket.create_connection((meeting.host, meeting.port), min(patience, 10)) as probe:
                host = _LOOPBACK if meeting.is_local else probe.getsockname()[0]
            return _call(meeting, host, count, pause)
        except WorkerError:
            raise
        except (OSError, RuntimeError) as error:
            pause(f" ({str(error).splitlines()[0]})")


def _call(meeting: Meeting, host: str, count: int, pause: Callable[[], None]) -> list[Link]:
    store = meeting.connect(_FEWEST_SECONDS_TO_CONNECT)

    def read(name: str) -> str:
        while not store.check([name]):
            pause()
        return str(store.get(name).decode())

    prefix = meeting.prefix or read(_LATEST)
    fit, nonce = read(f"{prefix}/open"), secrets.token_hex(16)
    for number in itertools.count(store.add(f"{prefix}/answered", 0)):
        key = secret.key_for(fit, number, nonce, host, count)
        text = json.dumps([nonce, host, count, _proof(key, "caller")])
        if store.compare_set(f"{prefix}/{number}/call", "", text).decode() == text:
            break
    proof, timeout = json.loads(read(f"{prefix}/{number}/answer"))
    if timeout is None or not _is_proved(proof, key, "job"):
        raise WorkerError(f"the fit at {meeting} and this process differ in {secret.VARIABLE}: set the same on both")
    return _links(store, f"{prefix}/{number}", 1, count, host, key, timeout)


class RemoteDoor:
    """A thread that admits whoever `call`s at a meeting, until `close`."""

    def __init__(self, meeting: Meeting, timeout: float, admit: Admit) -> None:
        self._meeting, self._timeout, self._admit = meeting, timeout, admit
        self._fit, self._closing = secrets.token_hex(16), threading.Event()
        self._refused = 0
        self._thread = threading.Thread(target=self._keep, name="kan_ps-door", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(self._timeout)

    def _keep(self) -> None:
        with contextlib.suppress(torch.distributed.DistError):  # The store has gone, and so nobody can call.
            store, prefix, number = self._meeting.connect(_FEWEST_SECONDS_TO_CONNECT), self._meeting.prefix, 0
            store.set(f"{prefix}/open", self._fit)
            store.set(_LATEST, prefix)
            while not self._closing.is_set():
                if store.check([name := f"{prefix}/{number}/call"]):
                    store.set(f"{prefix}/{number}/answer", json.dumps(self._answer(number, store.get(name))))
                    store.set(f"{prefix}/answered", str(number := number + 1))
                else:
                    self._closing.wait(_SECONDS_BETWEEN_LOOKS)

    def _answer(self, number: int, text: bytes) -> tuple[str, float | None]:
        with contextlib.suppress(ValueError, TypeError):
            nonce, host, count, proof = json.loads(text)
            key = secret.key_for(self._fit, number, nonce, host, count)
            is_welcome = host == _LOOPBACK or not self._meeting.is_local
            if is_welcome and _is_proved(proof, key, "caller") and 0 < count <= _MOST_LINKS:
                arguments = number, str(ipaddress.ip_address(host)), int(count), key
                threading.Thread(target=self._connect, args=arguments, name="kan_ps-caller", daemon=True).start()
                return _proof(key, "job"), self._timeout
        self._refused += 1
        if self._refused.bit_count() == 1:
            log.warning("A caller was turned away, since its %s differs (refusal %d).", secret.VARIABLE, self._refused)
        return "", None

    def _connect(self, number: int, caller: str, count: int, key: bytes | None) -> None:
        with contextlib.suppress(RuntimeError, OSError):  # It died or gave up meanwhile.
            store, prefix = self._meeting.connect(_FEWEST_SECONDS_TO_CONNECT), f"{self._meeting.prefix}/{number}"
            self._admit(_links(store, prefix, 0, count, _address_towards(caller), key, self._timeout))


def _links(store: Any, prefix: str, side: int, count: int, host: str, key: bytes | None, timeout: float) -> list[Link]:
    limit = timedelta(seconds=max(timeout, _FEWEST_SECONDS_TO_CONNECT))
    stores = [torch.distributed.PrefixStore(f"{prefix}/{number}", store) for number in range(count)]
    groups = [gloo_group(each, side, 2, host, limit) for each in stores]
    keys = [key and secret.signature(key, b"link", bytes([number])) for number in range(count)]
    return [GlooLink(group, host, own_key, timeout) for group, own_key in zip(groups, keys, strict=True)]


def _address_towards(host: str) -> str:
    """Ask the routing table. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def _proof(key: bytes | None, role: str) -> str:
    return "" if key is None else secret.signature(key, role.encode()).hex()


def _is_proved(offered: object, key: bytes | None, role: str) -> bool:
    return secrets.compare_digest(str(offered).encode(), _proof(key, role).encode())
