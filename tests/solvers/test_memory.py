"""Each solver's plan against the memory that its fit really takes."""

import numpy as np
import pytest

from benchmarks.memory import peak_extra_bytes
from benchmarks.solvers import problems
from lightning_kan import TableDataModule, solvers
from lightning_kan.data import MatrixDataModule, ScanDataModule, SurvivalDataModule
from lightning_kan.solvers.pet import phantom, simulate
from tests.solvers.cases import stepped

pytestmark = pytest.mark.timeout(180)


def _saved(folder, array):
    np.save(folder / "x.npy", array)
    return folder / "x.npy"


def _genotypes(folder):
    x = np.random.default_rng(0).integers(3, size=(1500, 12_000), dtype=np.int8)
    return SurvivalDataModule(_saved(folder, x), problems.outcomes(x))


PROBLEMS = {
    "NMF": (
        lambda **o: solvers.NMF(8, **o),
        lambda folder: MatrixDataModule(_saved(folder, problems.low_rank(6000, 1000, 8))),
    ),
    "MDS": (solvers.MDS, lambda _: MatrixDataModule(problems.clusters(2000))),
    "PET": (lambda **o: solvers.PET(96, **o), lambda _: ScanDataModule(simulate(phantom(96), 200)[0])),
    "CoxLasso": (solvers.CoxLasso, _genotypes),
    "Falkon": (lambda **o: solvers.Falkon(600, **o), lambda _: TableDataModule(*problems.table(12_000))),
    "ALS": (solvers.ALS, lambda _: problems.interactions(100_000, 2000, 200_000)),
    "BPR": (solvers.BPR, lambda _: problems.interactions(100_000, 2000, 200_000)),
}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("kernels", [True, False])
def test_a_fit_keeps_near_a_tight_plan(name, kernels, tmp_path):
    (make, data), jobs = PROBLEMS[name], []
    stepped(make(), data := data(tmp_path), 1, kernels=kernels, prepare=jobs.append)
    budget = int(1.3 * jobs[0].plan.needs.least)
    peak = peak_extra_bytes(lambda: stepped(make(memory=budget), data, 2, kernels=kernels, prepare=jobs.append))
    # A GPU's plan leaves out what reading the interactions takes on the host, which here is the same memory.
    assert jobs[-1].plan.peak / 4 < peak < budget + (4e6 if kernels or name not in ("ALS", "BPR") else 20e6)
