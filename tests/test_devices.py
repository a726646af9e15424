"""What only another device would show, as far as a CPU can stand in for it."""

import lightning as L
import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import cdist

from lightning_kan import KANClassifier, TableDataModule, solvers
from lightning_kan._core.precision import Precision, exact_products
from lightning_kan.callbacks import BackgroundAUPR
from lightning_kan.matrix import sparse
from lightning_kan.runs.run import Run
from lightning_kan.solvers.mds import stress
from tests import toys
from tests.solvers import cases

pytestmark = pytest.mark.timeout(240)


def settings():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv)]


@pytest.fixture(params=["older", "newer", "inherited"])
def rounding(request):
    before, expected = Precision(), settings()
    if request.param == "older":
        torch.set_float32_matmul_precision("medium")
    else:
        torch.backends.cuda.matmul.fp32_precision = "none"  # An earlier test may have stopped it from inheriting.
        (torch.backends.cuda.matmul if request.param == "newer" else torch.backends).fp32_precision = "tf32"
    assert settings()[0] == "tf32"
    yield settings()
    before.apply()
    assert settings() == expected


@pytest.fixture
def _on_a_mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for package in (L.pytorch, L.fabric):
        monkeypatch.setattr(package.accelerators.MPSAccelerator, "is_available", staticmethod(lambda: True))


@pytest.mark.parametrize("rounding", ["newer"], indirect=True)
def test_workers_inherit_the_precision(rounding, tmp_path):
    def note(trainer, _):
        toys.Diary(tmp_path).write(trainer.global_rank, precision=settings()[0])

    callback = L.pytorch.callbacks.LambdaCallback(on_train_start=note)
    trainer = toys.trainer(strategy="kan_ps", devices=2, max_epochs=1, callbacks=[callback])
    trainer.fit(KANClassifier(), TableDataModule(*toys.rows(500)))
    assert toys.Diary(tmp_path).values("precision") == ["tf32"] * 2


def test_exact_products_last_until_the_last_caller_leaves(rounding):
    first, second = exact_products(), exact_products()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert settings()[:2] == ["ieee"] * 2
    assert settings() == rounding


def test_falkon_fits_and_predicts_with_exact_products(rounding):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "mm" in function.__name__ or "matmul" in function.__name__:
                seen.add(settings()[0])
            return function(*args, **(kwargs or {}))

    case, seen = cases.CASES["Falkon"], set()
    with Watching():
        solver = cases.fit(case.solver(), case.data(), max_steps=2)
        solver(torch.zeros(3, solver.centers.shape[1], requires_grad=True))
    assert seen == {"ieee"}
    assert settings() == rounding


@pytest.mark.usefixtures("_on_a_mac")
def test_a_mac_scores_in_the_background_and_a_run_takes_its_cpu(tmp_path):
    data = TableDataModule(*toys.rows(500))
    (trainer := toys.trainer(max_epochs=1, callbacks=[BackgroundAUPR()])).fit(KANClassifier(), data)
    assert trainer.callback_metrics["val/aupr"] > 0
    assert Run(KANClassifier(), tmp_path, {}, "").trainer.strategy.root_device.type == "cpu"


@pytest.mark.usefixtures("_on_a_mac")
def test_a_solver_refuses_mps():
    with pytest.raises(ValueError, match='MPS lacks: use accelerator="cpu"'):
        cases.fit(solvers.NMF(rank=1), torch.ones(4, 4), accelerator="mps")


@pytest.mark.parametrize(("density", "width"), [(0.0, 3), (0.1, 0), (0.1, 3), (0.5, 50_000)])
def test_a_gpus_transposed_product_is_scipys(density, width):
    matrix = scipy.sparse.random(30, 20, density, "csr", random_state=0)
    factor = np.random.default_rng(0).random((30, width))
    product = sparse.scattered_product(sparse.as_matrix(matrix), torch.from_numpy(factor))
    np.testing.assert_allclose(product, matrix.T @ factor)


@pytest.mark.parametrize("coordinates", [1, 16, 17])
def test_distances_are_scipys(coordinates):
    left, right = np.random.default_rng(0).normal(size=(2, 9, coordinates))
    np.testing.assert_allclose(stress.distances(torch.tensor(left[:5]), torch.tensor(right)), cdist(left[:5], right))
