import re

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import average_precision_score

from lightning_kan import TableDataModule
from lightning_kan._core.checkpoint import read_score
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.matrix import MemoryPlanError
from lightning_kan.solvers import Falkon
from lightning_kan.solvers.falkon import products
from lightning_kan.solvers.falkon.kernel_functions import Kernel
from lightning_kan.solvers.falkon.kernels import PackedCentres
from tests.solvers.cases import fit, stepped, table, trainer

pytestmark = pytest.mark.timeout(120)
X, Y = table(300)
NEW, NEW_Y = table(200, seed=1)
KERNELS = [
    ({"kernel": "gaussian"}, RBF(1.5)),
    ({"kernel": "laplacian"}, Matern(1.5, nu=0.5)),
    ({"kernel": "matern"}, Matern(1.5, nu=1.5)),
    ({"kernel": "matern", "nu": 2.5}, Matern(1.5, nu=2.5)),
    ({"kernel": "polynomial", "degree": 2}, DotProduct(1.5) ** 2 * 1.5**-4),
    ({"kernel": "linear"}, DotProduct(0)),
]


def data(x=X, y=Y, **options):
    return TableDataModule(x, y, val_path=x[:60], val_labels=y[:60], **options)


@pytest.mark.parametrize(("options", "kernel"), KERNELS)
@pytest.mark.parametrize("precision", [32, 64])
def test_more_centres_than_rows_is_exact_kernel_ridge(options, kernel, precision):
    y = np.column_stack([Y + 1000, X[:, 3]])
    solver = fit(
        Falkon(1000, regularization=1e-3, sigma=1.5, tolerance=1e-12, **options), data(y=y), precision=precision
    )
    x, new = (solver.preprocessing.transform(rows).double().numpy() for rows in (X, NEW))
    peer = KernelRidge(alpha=300 * 1e-3, kernel="precomputed").fit(gram := kernel(x), y - y.mean(0))
    np.testing.assert_allclose(solver.predict(NEW), peer.predict(kernel(new, x)) + y.mean(0), atol=2e-3)
    objective = ((peer.predict(gram) - y + y.mean(0)) ** 2).sum() / 300 + 1e-3 * (
        peer.dual_coef_ * peer.predict(gram)
    ).sum()
    assert solver.objective == pytest.approx(objective, rel=1e-4)


@pytest.mark.parametrize(("options", "_"), KERNELS)
@pytest.mark.parametrize(("rows", "centres", "width"), [(1, 1, 1), (70, 37, 5)])
def test_the_kernel_equals_its_twin(options, _, rows, centres, width):
    function = Kernel(options["kernel"], 1.3, options.get("nu", 1.5), 3)
    x, c = torch.randn(rows, width), torch.randn(centres, width)
    c[0] = x[0]
    vectors, weights = torch.randn(centres, 2, dtype=torch.float64), torch.randn(rows, 2, dtype=torch.float64)
    packed = PackedCentres(function, c)
    cache = torch.empty(rows * 2 // 3, packed.padded)
    for amounts, filled in (((weights, None), False), ((None, weights), True)):
        expected = products.plain(function(x.double(), c.double()), vectors, *amounts)
        for ours, theirs in zip(packed.products(x, vectors, *amounts, cache, filled), expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-6 * float(theirs.abs().max()))


def test_the_logistic_loss_reaches_its_minimum_with_weights_and_missing_labels():
    y = np.column_stack([Y > 0.8, np.where(np.arange(300) % 5, X[:, 3] > 0, np.nan)])
    weights = np.random.default_rng(0).random(300)
    solver = fit(Falkon(40, regularization=1e-4, tolerance=1e-10), data(y=y, sample_weight=weights))
    function, centres = Kernel("gaussian", solver.sigma), solver.centers.double()
    alpha, counted = solver.fitted["alpha"].clone().requires_grad_(), torch.from_numpy(weights[:, None] * ~np.isnan(y))
    logits = function(solver.preprocessing.transform(X).double(), centres) @ alpha + solver.fitted["offset"]
    losses = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, torch.from_numpy(y).nan_to_num(), reduction="none"
    )
    objective = (losses * counted / counted.sum(0)).sum() + 1e-4 * (alpha * (function(centres, centres) @ alpha)).sum()
    assert solver.objective == pytest.approx(objective.item(), rel=1e-5)
    assert torch.autograd.grad(objective, alpha)[0].abs().max() < 1e-6
    torch.testing.assert_close(solver.predict_proba(X), logits.detach().sigmoid(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_classes_are_inferred_and_get_probabilities(loss):
    solver = fit(
        Falkon(100, regularization=1e-4, loss=loss),
        data(y=np.array(["a", "b", "c"])[np.digitize(X[:, 0], [-0.5, 0.5])]),
    )
    chances = solver.predict_proba(NEW)
    torch.testing.assert_close(chances.sum(1), torch.ones(200, dtype=torch.float64))
    assert (chances.argmax(1).numpy() == np.digitize(NEW[:, 0], [-0.5, 0.5])).mean() > 0.8
    with pytest.raises(ValueError, match="call predict_proba"):
        solver.predict(NEW)


@pytest.mark.parametrize("y", [Y, Y > 0])
def test_duplicate_centres_of_the_users_with_a_tiny_penalty_stay_finite(y):
    frame = pd.DataFrame(X * 100, columns=[*"abcd"])
    solver = fit(Falkon(frame.iloc[[*range(20)] * 5, ::-1], regularization=1e-14), data(frame, y), max_steps=100)
    torch.testing.assert_close(solver.centers[:20], solver.preprocessing.transform(frame[:20]))
    assert solver(solver.preprocessing.transform(frame)).isfinite().all()
    alone = fit(Falkon(frame[:20], regularization=1e-14), data(frame, y), max_steps=100)
    assert solver.objective == pytest.approx(alone.objective, rel=0.01)


@pytest.mark.parametrize("kernels", [True, False])
def test_the_budget_decides_the_cache_and_not_the_answer(kernels):
    jobs, roomy = [], stepped(Falkon(64), data(), 8, kernels=kernels, prepare=(first := []).append)
    needs = first[0].plan.needs
    for extra in (0, needs.row * needs.rows + 150 * needs.cache_row):
        tight = stepped(Falkon(64, memory=needs.least + extra), data(), 8, kernels=kernels, prepare=jobs.append)
        torch.testing.assert_close(tight.predict(NEW), roomy.predict(NEW), rtol=0, atol=0 if kernels else 1e-2)
    assert [job.plan.cached_rows for job in (*jobs, *first)] == [0, 100 + needs.row * 2 // 3 // needs.cache_row, 300]


def test_half_a_million_centres_are_refused_with_a_count_that_fits():
    x = np.random.default_rng(0).normal(size=(600_000, 1))
    with pytest.raises(MemoryPlanError, match=r"needs 1,0\d\d,\d\d\d,\d\d\d,\d\d\d bytes") as refusal:
        fit(Falkon(500_000, memory="8GB"), data(x, x[:, 0]))
    fitting = int(re.search(r"centers=(\d+)", str(refusal.value))[1])
    assert Falkon(fitting, memory="8GB").plan((600_000, 1)).peak <= 8e9
    with pytest.raises(MemoryPlanError):
        Falkon(fitting * 11 // 10, memory="8GB").plan((600_000, 1))


def test_units_and_offsets_change_nothing():
    plain, moved = (  # Short of the minimum, conjugate gradients magnify each processor's own rounding.
        fit(Falkon(50, tolerance=1e-10), each, max_steps=300)
        for each in (data(), data(X * [1e-9, 1, 1e9, 3] + [0, 1e6, 0, 5], Y * 1e6 + 1e12))
    )
    torch.testing.assert_close(
        (moved.predict(NEW * [1e-9, 1, 1e9, 3] + [0, 1e6, 0, 5]) - 1e12) / 1e6, plain.predict(NEW), rtol=0, atol=1e-3
    )


def test_the_background_callbacks_keep_a_checkpoint_that_reproduces_its_score(tmp_path):
    table = TableDataModule(X, Y > 0.8, val_path=NEW, val_labels=NEW_Y > 0.8)
    fit(Falkon(80), table, callbacks=[BackgroundAUPR(), BestCheckpoint(tmp_path)], enable_checkpointing=True)
    best = Falkon.load_from_checkpoint(tmp_path / "best.ckpt")
    score = average_precision_score(NEW_Y > 0.8, best.predict_proba(NEW))
    assert read_score(tmp_path / "best.ckpt").score == pytest.approx(score)
    assert trainer().test(best, TableDataModule(NEW, NEW_Y > 0.8), verbose=False)[0]["test/aupr"] == pytest.approx(
        score
    )
    stopped = fit(Falkon(80), table, callbacks=[EarlyStopping("val/aupr", min_delta=1, patience=2, mode="max")])
    assert stopped.step_record.steps == 3
    score = average_precision_score(NEW_Y > 0.8, stopped.predict_proba(NEW))
    assert float(stopped.trainer.callback_metrics["val/aupr"]) == pytest.approx(score)


def test_a_low_rank_kernel_does_not_fit_its_own_rounding():
    x, y = table(1500)
    single, double = (fit(Falkon(800, kernel="linear"), data(x, y), precision=bits) for bits in (32, 64))
    assert single.objective == pytest.approx(double.objective, rel=1e-3)


def test_the_users_centres_are_planned_for_though_they_outnumber_the_rows():
    with pytest.raises(MemoryPlanError):
        fit(Falkon(table(1500)[0], memory="5MB"), data())


def test_a_subclass_of_the_table_chooses_the_validation_rows():
    class Fewer(TableDataModule):
        def val_dataloader(self):
            loader = super().val_dataloader()
            loader.dataset.rows = loader.dataset.rows[:20]
            return loader

    solver = fit(Falkon(centers=30), data := Fewer(X, np.median(Y) < Y))
    x, y = next(iter(data.val_dataloader()))
    assert float(solver.trainer.callback_metrics["val/aupr"]) == pytest.approx(average_precision_score(y, solver(x)))


@pytest.mark.parametrize("y", [table(1500)[1], table(1500)[1] > 0], ids=["numbers", "classes"])
def test_float32_factors_split_over_ranks_give_the_fit_of_float64_ones(y):
    rows = data(table(1500)[0], y)
    exact = fit(Falkon(700, tolerance=0), rows, max_steps=60, precision=64)
    for ranks in (1, 2):
        assert stepped(Falkon(700), rows, 60, ranks).history[-1] == pytest.approx(exact.objective, rel=3e-3)


def test_the_factors_take_about_4_bytes_for_a_pair_of_centres_and_half_on_each_of_two_ranks():
    plans = (Falkon(25_000, memory="8GB").plan((30_000, 1), devices=ranks) for ranks in (1, 2))
    one, two = (plan.needs.held["the preconditioner"] for plan in plans)
    assert (one / 25_000**2, two / one) == pytest.approx((4.45, 0.55), abs=0.03)


@pytest.mark.parametrize("sigma", [[0.5, 1, 2, 9], {"a": 0.5, "b": 1, "c": 2, "d": 9}])
def test_each_feature_may_have_a_bandwidth(sigma):
    solver = fit(
        Falkon(300, regularization=1e-3, sigma=sigma, tolerance=1e-12), data(pd.DataFrame(X, columns=[*"abcd"]))
    )
    x, new = (solver.preprocessing.transform(rows).double().numpy() for rows in (X, NEW))
    peer = KernelRidge(alpha=0.3, kernel="precomputed").fit((kernel := RBF([0.5, 1, 2, 9]))(x), Y - Y.mean())
    np.testing.assert_allclose(solver.predict(NEW), peer.predict(kernel(new, x)) + Y.mean(), atol=2e-3)
