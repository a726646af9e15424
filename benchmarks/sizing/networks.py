"""The networks that are sized: how many numbers each sends, and its step on one CPU thread."""

import statistics
import time
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Callback

from benchmarks.solvers.timing import fit
from lightning_kan import FastKAN, KANClassifier, TableDataModule
from lightning_kan._distributed.exchange.vectors import ModuleVector

FEATURES, BATCH = 768, 512


class Network(NamedTuple):
    name: str
    weights: int
    """Parameters and averaged buffers."""
    step: float | None
    """Seconds through `Trainer`, unless docs/benchmarks.md has them."""


class _Stopwatch(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.perf_counter())


def _fitted(name: str, model: KANClassifier, features: int, steps: int) -> Network:
    random, stopwatch = np.random.default_rng(0), _Stopwatch()
    x = random.standard_normal((BATCH * (steps + 2), features), np.float32)
    table = TableDataModule(x, random.integers(2, size=len(x)), batch_size=BATCH)
    fit(model, table, max_steps=steps + 1, limit_val_batches=0, callbacks=[stopwatch])
    return Network(name, len(ModuleVector(model).read()), statistics.median(np.diff(stopwatch.times)))


def measure(rounds: int, shrink: int) -> list[Network]:
    """Return the default classifier, the network of the kernels' benchmarks, and a far larger one."""
    features, *hidden = (max(8, width // shrink) for width in (FEATURES, 1024, 256))
    narrow = [features, 64, 1]
    return [
        _fitted(f"`KANClassifier()`, {features} features", KANClassifier(), features, 8 * rounds),
        Network(f"`{narrow}`", len(ModuleVector(FastKAN(narrow)).read()), None),
        _fitted(f"`{[features, *hidden, 1]}`", KANClassifier(hidden=hidden, recipe="fastkan"), features, 2 * rounds),
    ]
