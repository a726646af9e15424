"""Timing whole fits side by side."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from benchmarks.report import Row

_QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@dataclass(frozen=True)
class Setting:
    data: Path | None
    rounds: int
    threads: int
    shrink: int

    def scaled(self, *sizes: int) -> list[int]:
        return [max(8, size // self.shrink) for size in sizes]


class StopAt(Callback):
    def __init__(self, objective: float) -> None:
        self.objective = objective

    def on_train_batch_end(self, trainer: Trainer, solver: Any, *_: Any) -> None:
        trainer.should_stop |= solver.objective <= self.objective


@contextmanager
def quietly() -> Iterator[None]:
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("lightning.pytorch", "lightning_kan"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def fit(solver: Any, data: Any, **options: Any) -> Any:
    Trainer(**{"accelerator": "cpu", "devices": 1, **_QUIET, **options}).fit(solver, data)
    return solver


def side_by_side(rounds: int, *works: Callable[[], Any]) -> list[tuple[float, Any]]:
    """Run the works in turn, and return each one's median seconds and last result."""
    seconds: list[list[float]] = [[] for _ in works]
    results: list[Any] = [None] * len(works)
    for _ in range(rounds):
        for number, work in enumerate(works):
            time.sleep(0.2)  # The other library's threads are still spinning.
            began = time.perf_counter()
            results[number] = work()
            seconds[number].append(time.perf_counter() - began)
    return [*zip(map(statistics.median, seconds), results, strict=True)]


def race(what: str, ours: float, peer: float, peer_name: str, target: float | None, *, valid: bool = True) -> Row:
    """A fit that misses the peer's objective has a ratio of 0."""
    return Row(what, f"{ours:.3g} s", f"{peer:.3g} s, {peer_name}", valid * peer / ours, "x as fast", target)
