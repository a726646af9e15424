"""The program of a worker that another process started, and the settings that it takes from that process."""

import contextlib
import logging
import multiprocessing
import os
import random
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import fsspec
import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightning_kan._core.precision import Precision
from lightning_kan._distributed.membership import NotNeededError, WorkerError
from lightning_kan._distributed.transport.link import Block, Link

FAILED = 70
"""The exit status after an exception, which starting again would not cure."""


class Start(NamedTuple):
    """One start of a worker. It is `late` if the job has begun without it."""

    rank: int
    local_rank: int
    life: int = 0
    late: bool = False

    def hello(self) -> dict[str, Any]:
        return {"ask": "worker", "rank": self.rank, "life": self.life, "late": self.late}


class Payload(NamedTuple):
    """All that a worker needs to call `fit`.

    Attributes:
        checkpoint: The file that the fit resumes from, for late workers. By then its path holds another, if any.
    """

    settings: "ProcessSettings"
    trainer: Trainer
    arguments: tuple[Any, ...]
    checkpoint: Block | None


def work(start: Start, links: list[Link], descriptor: int, layout: Any) -> int:
    """Fit the payload's trainer, and return the exit status. An exception goes to the server, for rank 0 to show."""
    from lightning_kan._distributed.launch.payload import read_payload  # Only a job of several needs cloudpickle.

    os.environ.update(RANK=str(start.rank), LOCAL_RANK=str(start.local_rank))
    vars(rank_zero_only)["rank"] = start.rank
    try:
        settings, trainer, (*given, ckpt_path, weights_only), checkpoint = read_payload(descriptor, layout)
        settings.apply()
        if start.late and checkpoint is not None:
            fsspec.filesystem("memory").pipe(ckpt_path := "memory://kan_ps/resumed.ckpt", checkpoint.tobytes())
        trainer.strategy.launcher.join(start, links)
        trainer.fit(*given, ckpt_path, weights_only)
    except NotNeededError:
        pass
    except Exception as error:
        if start.late and not start.life:  # It has joined, and whoever started it sees nothing of rank 0's.
            print(error if isinstance(error, WorkerError) else traceback.format_exc(), file=sys.stderr)
        # If the fit itself failed, the worker has reported that, and the link is closed.
        with contextlib.suppress(ConnectionError):
            links[0].send({"ask": "fail", "traceback": traceback.format_exc()})
        return FAILED
    finally:
        for link in links:
            link.close()
    return 0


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
        self._precision = Precision()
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
        self._precision.apply()
        # The call imports torch's compiler, which takes seconds.
        if self._deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._warn_only)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = self._cudnn
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
