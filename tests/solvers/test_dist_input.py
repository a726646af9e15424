"""The solvers of a matrix take a `DistMatrix`, and give what they do for the whole."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import cdist

from lightning_kan import solvers
from lightning_kan.data import DataError, MatrixDataModule, ScanDataModule, SurvivalDataModule
from lightning_kan.matrix import DistMatrix
from lightning_kan.solvers.driver import Limits
from tests.ranks import free_port, on_ranks
from tests.solvers import cases

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore::lightning_kan.solvers.ConvergenceWarning")]
POINTS = cases.table(30)[0]
PROBLEMS = {
    "NMF": (lambda: solvers.NMF(3), cases.low_rank(), MatrixDataModule),
    "sparse NMF": (lambda: solvers.NMF(3), scipy.sparse.csr_array(cases.low_rank().round()), MatrixDataModule),
    "MDS": (lambda: solvers.MDS(precomputed=True), cdist(POINTS, POINTS), MatrixDataModule),
    "PET": (solvers.PET, cases.scan()[1], lambda x: ScanDataModule(cases.scan()[0], system=x)),
    "Cox": (solvers.CoxLasso, cases.survival()[0], lambda x: SurvivalDataModule(x, cases.survival()[1:])),
}


@pytest.mark.parametrize("split", ["rows", "columns"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_uneven_shares_of_either_split_are_never_gathered(name, split, monkeypatch):
    make, whole, data = PROBLEMS[name]
    monkeypatch.delattr(DistMatrix, "gather")

    def work(communicator):
        part = [slice(7), slice(7, None)][communicator.rank]
        matrix = DistMatrix(whole[part] if split == "rows" else whole[:, part], split, communicator)
        (driver := make().make_driver(data(matrix), Limits(4), communicator=communicator)).run()
        return driver.record.objectives

    np.testing.assert_allclose(on_ranks(2, work)[0], cases.fit(make(), data(whole), max_steps=4).history, rtol=1e-5)


def test_one_rank_takes_it_through_the_trainer_and_other_ranks_are_refused():
    x = torch.from_numpy(POINTS)
    assert cases.fit(solvers.MDS(), DistMatrix(x)).objective == cases.fit(solvers.MDS(), x).objective
    with pytest.raises(DataError, match="split over 2 ranks, but the fit has 1"):
        on_ranks(2, lambda communicator: solvers.MDS().make_driver(DistMatrix(x, "rows", communicator)))


SCRIPT = """
import torch
from lightning_kan.matrix import DistMatrix
from lightning_kan.solvers import NMF
from tests.solvers import cases

torch.distributed.init_process_group("gloo")
x = DistMatrix.scatter(torch.from_numpy(cases.low_rank()))
model = cases.fit(NMF(3), x, strategy="kan_ps", devices=2, max_steps=4)
if model.trainer.is_global_zero:
    print(model.objective)
torch.distributed.destroy_process_group()
"""


def test_the_ranks_of_torchrun_take_it_through_the_trainer(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", str(free_port())]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, *launch, tmp_path / "job.py"], env=environment, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(cases.fit(solvers.NMF(3), cases.low_rank(), max_steps=4).objective)
