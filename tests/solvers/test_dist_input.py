"""The solvers of a matrix take a `DistMatrix`, and give what they do for the whole."""

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import cdist

from lightning_kan import solvers
from lightning_kan.data import DataError, MatrixDataModule, ScanDataModule, SurvivalDataModule
from lightning_kan.matrix import DistMatrix
from lightning_kan.solvers.driver import Limits
from tests.ranks import on_ranks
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
