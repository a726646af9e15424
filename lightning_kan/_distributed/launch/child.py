"""The program of a worker that another process started, and the settings that it takes from that process."""

import contextlib
import json
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from typing import Any

import numpy as np
import torch

from lightning_kan._distributed.transport import Link


def main() -> None:
    """Fit the payload's trainer as one rank. An exception goes to the server, and rank 0 shows the first."""
    from lightning_kan._distributed.launch.payload import read_payload  # Only a job of several needs cloudpickle.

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


class ProcessSettings:
    """The process-wide settings that a script has made before `fit`, which a fresh interpreter would lack.

    The random state is among them, so that a `random_split` in a `setup` hook gives every worker the same split.
    """

    def __init__(self) -> None:
        self._argv = sys.argv
        self._authkey = bytes(multiprocessing.current_process().authkey)
        self._log_levels = {name: logging.getLogger(name).level for name in ("lightning.pytorch", "lightning.fabric")}
        # A filter for another package's class would make every worker import that package.
        self._filters: list[Any] = [
            entry for entry in warnings.filters if getattr(entry[2], "__module__", None) == "builtins"
        ]
        self._dtype = torch.get_default_dtype()
        self._matmul_precision = torch.get_float32_matmul_precision()
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self._cudnn = torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic
        self._random = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def apply(self) -> None:
        sys.argv = self._argv
        multiprocessing.current_process().authkey = self._authkey
        for name, level in self._log_levels.items():
            logging.getLogger(name).setLevel(level)
        for action, message, category, module, line in reversed(self._filters):
            patterns = [getattr(pattern, "pattern", pattern) or "" for pattern in (message, module)]
            warnings.filterwarnings(action, patterns[0], category, patterns[1], line)
        torch.set_default_dtype(self._dtype)
        torch.set_float32_matmul_precision(self._matmul_precision)
        # The call imports torch's compiler, which takes seconds.
        if self._deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._warn_only)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = self._cudnn
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
