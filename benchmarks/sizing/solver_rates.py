"""Small ALS and Cox fits in the proportions of the large ones, on ranks of one thread."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from benchmarks.solvers import problems
from benchmarks.solvers.ranks import Meter
from benchmarks.solvers.timing import fit
from lightning_kan.data import InteractionsDataModule, SurvivalDataModule
from lightning_kan.solvers import ALS, CoxLasso
from lightning_kan.solvers.cox import kernels


class Interactions(NamedTuple):
    users: int
    items: int
    pairs: int


class ALSRate(NamedTuple):
    """The seconds that `ranks` ranks take to read and sort the pairs, and for a step."""

    size: Interactions
    ranks: int
    reading: float
    step: float


class CoxRate(NamedTuple):
    """The seconds of one pass over all features, and of all else in a path of `steps` that ends with `kept` of them."""

    people: int
    features: int
    kept: int
    steps: int
    one_pass: float
    working_set: float


class _Meter(Meter):
    def setup(self, *arguments: Any, **named: Any) -> None:
        super().setup(*arguments, **named)
        self._began = time.perf_counter()

    def on_train_start(self, *_: Any) -> None:
        self.reading = time.perf_counter() - self._began
        super().on_train_start()


def measure_als(size: Interactions, ranks: int, rounds: int) -> ALSRate:
    table, meter = problems.interactions(*size), _Meter(InteractionsDataModule(problems.interactions(50, 50, 200)))
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, path := Path(folder) / "pairs.parquet")
        options = {"strategy": "kan_ps", "devices": ranks, "max_steps": 1 + rounds, "callbacks": [meter]}
        fit(ALS(tolerance=0), InteractionsDataModule(path), **options)
    return ALSRate(size._replace(pairs=len(table)), ranks, meter.reading, meter.seconds)


def _cohort(people: int, features: int, causes: int) -> tuple[np.ndarray, SurvivalDataModule]:
    """Return genotypes (features, people), and them with outcomes that depend on the first `causes`."""
    random = np.random.default_rng(0)
    lines = random.integers(3, size=(features, people), dtype=np.int8)
    risk = sum(line * effect for line, effect in zip(lines, random.normal(0, causes**-0.5, causes), strict=False))
    times, censoring = random.exponential(np.exp(risk.mean() - risk)), random.exponential(3, people)
    return lines, SurvivalDataModule(lines.T, (np.minimum(times, censoring), times <= censoring))


def measure_cox(people: int, features: int, causes: int, rounds: int) -> CoxRate:
    (lines, data), meter = _cohort(people, features, causes), _Meter(_cohort(50, 8, 2)[1])
    solver = fit(CoxLasso(), data, callbacks=[meter])
    arrays = lines, np.arange(features), lines.mean(1), np.linspace(-1, 1, people), np.empty(features)
    passes = []
    for _ in range(1 + 3 * rounds):
        began = time.perf_counter()
        kernels.products(*arrays, 0, 1)
        passes.append(time.perf_counter() - began)
    steps, one_pass = len(solver.history), statistics.median(passes[1:])
    rest = steps * max(0.0, meter.seconds - one_pass)
    return CoxRate(people, features, int(solver.coef.count_nonzero()), steps, one_pass, rest)
