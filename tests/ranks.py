"""Ranks as threads, over real gloo groups on loopback."""

import contextlib
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch

from lightning_kan._core import internals
from lightning_kan.matrix import Communicator


def outcomes(size, work):
    """Run `work(communicator)` on each rank, and return each one's result or exception."""
    store = torch.distributed.HashStore()

    def run(rank):
        groups = (
            {"cpu": internals.gloo_group(store, rank, size, "127.0.0.1", timedelta(seconds=60))} if size > 1 else {}
        )
        communicator = Communicator(groups)
        del groups
        try:
            return work(communicator)
        except BaseException as error:
            return error
        finally:
            communicator.close()

    if size == 1:
        return [run(0)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def on_ranks(size, work):
    results = outcomes(size, work)
    errors = [result for result in results if isinstance(result, BaseException)]
    for error in sorted(errors, key=lambda error: type(error).__name__ == "RankLostError"):
        raise error
    return results


def free_port():
    """Return one below those that the system gives to connections, which could take it between two fits."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
