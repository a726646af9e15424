"""The program of a worker that another process started."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback

from lightning_kan._distributed.launch.payload import read_payload
from lightning_kan._distributed.transport import Link


def main() -> None:
    """Fit the payload's trainer as one rank. An exception goes to the server, and rank 0 shows the first."""
    rank, parent, link_descriptor, payload_descriptor = map(int, sys.argv[1:])
    threading.Thread(target=_end_with_parent, args=(parent,), name="kan_ps-watchdog", daemon=True).start()
    link = Link(socket.socket(fileno=link_descriptor))
    try:
        settings, trainer, fit_arguments = read_payload(payload_descriptor, json.loads(sys.stdin.readline()))
        settings.apply()
        trainer.strategy.launcher.join(rank, link)
        trainer.fit(*fit_arguments)
    except Exception:
        # If the fit itself failed, the launcher has reported that, and the server is no longer listening.
        with contextlib.suppress(ConnectionError):
            link.send({"ask": "fail", "traceback": traceback.format_exc()})
        sys.exit(1)
    finally:
        link.close()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    # The worker leads its own process group, so this also ends its data loaders' processes.
    os.killpg(os.getpid(), signal.SIGKILL)
