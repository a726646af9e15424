import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from lightning_kan._distributed.exchange.client import Client
from lightning_kan._distributed.exchange.handle import ServerHandle
from lightning_kan._distributed.exchange.job import Job
from lightning_kan._distributed.exchange.server import Server
from lightning_kan._distributed.launch.child import Start
from lightning_kan._distributed.transport import local

ROOT = Path(__file__).parents[2]


@pytest.fixture
def start_job(tmp_path):
    """Start `job.py`, perhaps under a launcher. Whatever is still running when the test ends is killed."""
    started = []

    def start(launcher=(), variables=None, **options):
        command = [sys.executable, *launcher, Path(__file__).with_name("job.py"), tmp_path, json.dumps(options)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (variables or {})
        with (tmp_path / f"job{len(started)}.log").open("w") as output:
            started.append(psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
        return started[-1]

    yield start
    for number, process in enumerate(started):
        print((tmp_path / f"job{number}.log").read_text()[-3000:])
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


@pytest.fixture
def serve():
    """Start the real server on threads of this process. Return rank 0's handle on it, and what connects a client."""
    with contextlib.ExitStack() as stack:

        def start(workers, timeout=60.0, min_workers=1):
            server = stack.enter_context(
                contextlib.closing(Server(Job(workers, timeout=timeout, min_workers=min_workers)))
            )
            inner, outer = map(stack.enter_context, socket.socketpair())
            stack.callback(local.LocalDoor(inner, server.admit).close)

            def connect(rank, life=0, late=False):
                (links := local.call(outer, 2))[0].send(Start(rank, rank, life, late).hello())
                return stack.enter_context(contextlib.closing(Client(links, rank, timeout)))

            return stack.enter_context(contextlib.closing(ServerHandle(local.call(outer, 2), timeout))), connect

        yield start


@pytest.fixture
def _nothing_is_left_behind():
    children, threads = set(psutil.Process().children(recursive=True)), set(threading.enumerate())
    yield
    assert set(psutil.Process().children(recursive=True)) <= children
    assert not [thread for thread in set(threading.enumerate()) - threads if "kan_ps" in thread.name]
