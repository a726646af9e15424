"""The program of every worker but rank 0."""

import os
import signal
import socket
import sys
import threading
import time
import traceback

from lightning_kan.strategies.client import Client, ServerGoneError
from lightning_kan.strategies.payload import read_payload
from lightning_kan.strategies.transport import Link


def main() -> None:
    """Fit the payload's trainer as one rank, and report any exception to the server rather than to the terminal."""
    rank, parent, link_descriptor, payload_descriptor = map(int, sys.argv[1:])
    threading.Thread(target=_end_with_parent, args=(parent,), name="kan_ps-watchdog", daemon=True).start()
    link = Link(socket.socket(fileno=link_descriptor))
    client = Client(link, rank)
    try:
        layout = link.receive().header["layout"]
    except ConnectionError:
        return
    try:
        settings, trainer, fit_arguments = read_payload(payload_descriptor, layout)
        settings.apply()
        trainer.strategy.launcher.join(client)
        trainer.fit(*fit_arguments)
    except ServerGoneError:
        pass  # Rank 0 reports the cause.
    except Exception:
        _flush_output()
        client.leave(traceback.format_exc())
    else:
        _flush_output()
        client.leave()
    finally:
        client.close()


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    # The worker leads its own process group, so this also ends its data loaders' processes.
    os.killpg(os.getpid(), signal.SIGKILL)
