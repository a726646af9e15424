"""A step of each solver on one device against the CPU. It needs none of the peers."""

import statistics
from collections.abc import Iterator

import numpy as np

from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.timing import fit, quietly
from lightning_kan import TableDataModule, solvers
from lightning_kan.data import ScanDataModule, SurvivalDataModule

_STEPS = 10


def compare(accelerator: str, rounds: int, shrink: int = 1) -> Iterator[Row]:
    n, random = 20_000 // shrink, np.random.default_rng(0)

    def genotypes() -> SurvivalDataModule:
        return SurvivalDataModule(x := random.integers(3, size=(2 * n, n), dtype=np.int8).T, problems.outcomes(x))

    def scan() -> ScanDataModule:
        system = random.random((n, (n // 200 + 2) ** 2), np.float32)
        return ScanDataModule(random.poisson(system.sum(1)), system=system)

    for make, what, build in (
        (lambda: solvers.NMF(32), f"{2 * n:,} x {n // 2:,}", lambda: problems.low_rank(2 * n, n // 2, 32)),
        (solvers.MDS, f"{n:,} points", lambda: problems.clusters(n)),
        (solvers.PET, f"{n:,} dense bins", scan),
        (solvers.CoxLasso, f"{n:,} x {2 * n:,} int8", genotypes),
        (lambda: solvers.Falkon(n // 4), f"{25 * n:,} x 28", lambda: TableDataModule(*problems.table(25 * n))),
        *(
            (kind, f"{200 * n:,} pairs", lambda: problems.interactions(10 * n, n, 200 * n))
            for kind in (solvers.ALS, solvers.BPR)
        ),
    ):
        data, seconds = build(), {}
        with quietly():
            for device in (accelerator, "cpu"):
                fit(make(), data, accelerator=device, max_steps=1)
                efforts = [fit(make(), data, accelerator=device, max_steps=_STEPS).last_effort for _ in range(rounds)]
                seconds[device] = statistics.median(effort.seconds / effort.steps for effort in efforts)
        ours, peer = seconds[accelerator], seconds["cpu"]
        yield Row(
            f"{type(make()).__name__}, {what}: a step",
            f"{ours:.3g} s",
            f"{peer:.3g} s, the CPU",
            peer / ours,
            "x as fast",
        )
