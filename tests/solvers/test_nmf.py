import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import torch
from sklearn import decomposition

from lightning_kan.data import DataError, MatrixDataModule
from lightning_kan.solvers import NMF
from lightning_kan.solvers.nmf import kernels, updates
from tests.solvers.cases import fit, low_rank, stepped

pytestmark = pytest.mark.timeout(120)


def error(solver, x, weights=1.0):
    return float(np.nansum(weights * (x - solver.W.double().numpy() @ solver.H.double().numpy()) ** 2))


@pytest.mark.parametrize(("ridge", "l1"), [(0, 0), (0.5, 0.3)])
def test_it_reaches_the_objective_of_scikit_learn(ridge, l1):
    x = low_rank(30, 30)
    # scikit-learn halves the error and the ridge, and scales both penalties by the other side's length.
    alpha = (ridge + l1 / 2) / 30
    peer = decomposition.NMF(3, alpha_W=alpha, l1_ratio=alpha and l1 / 60 / alpha, tol=1e-10, max_iter=20_000)
    w, h = peer.fit_transform(x), peer.components_

    def objective(w, h):
        return ((x - w @ h) ** 2).sum() + sum(ridge * (part**2).sum() + l1 * part.sum() for part in (w, h))

    solver = fit(NMF(3, regularization=ridge, l1=l1, tolerance=1e-9), x)
    assert solver.objective == pytest.approx(objective(solver.W.numpy(), solver.H.numpy()), rel=1e-9)
    assert solver.objective == pytest.approx(objective(w, h), rel=1e-4)


@pytest.mark.parametrize("method", ["multiplicative", "projected_gradient"])
def test_the_slower_methods_descend_to_the_same_objective(method):
    solver = stepped(NMF(3, method=method), low_rank(noise=2), 300)
    assert (np.diff(solver.history) <= 0).all()
    assert solver.objective == pytest.approx(fit(NMF(3), low_rank(noise=2)).objective, rel=0.01)


def _with_zero_lines():
    x = low_rank()
    x[3], x[:, 5] = 0, 0
    return x


@pytest.mark.parametrize("method", updates.METHODS)
@pytest.mark.parametrize("x", [low_rank(rank=1, noise=0), _with_zero_lines(), np.zeros((6, 4)), low_rank(3, 2)])
def test_degenerate_matrices_give_a_finite_falling_loss(method, x):
    solver = fit(NMF(3, method=method), x := x.astype(np.float32), max_steps=60)
    assert min(solver.history) >= 0
    assert (np.diff(solver.history) <= 0).all()
    assert min(solver.W.min(), solver.H.min()) >= 0
    assert solver.objective == pytest.approx(error(solver, x), abs=1e-12 * float((x**2).sum()), rel=1e-6)


def test_an_exact_float32_product_is_found_to_its_last_digits():
    x = low_rank(200, 100, rank=1, noise=0).astype(np.float32)
    solver = fit(NMF(1), x)
    assert solver.converged
    assert error(solver, x) < 1e-11 * (x**2).sum()


@pytest.mark.parametrize("unit", [1e-30, 1e-3, 7.0, 1e30])
def test_the_units_change_nothing(unit):
    x = low_rank().astype(np.float32)
    plain, scaled = fit(NMF(3), x, max_steps=10), fit(NMF(3), x * np.float32(unit), max_steps=10)
    assert scaled.objective / unit**2 == pytest.approx(plain.objective, rel=1e-3)
    torch.testing.assert_close(scaled.H.double() / unit**0.5, plain.H.double(), rtol=0, atol=2e-3)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_sparse_matrix_gives_what_a_dense_one_does(ranks):
    x = low_rank() * (np.random.default_rng(1).random((40, 25)) < 0.3)
    dense, thin = fit(NMF(3, tolerance=1e-10), x), stepped(NMF(3), scipy.sparse.csc_array(x), 200, ranks)
    assert thin.objective == pytest.approx(dense.objective, rel=1e-6)
    torch.testing.assert_close(dense.transform(scipy.sparse.csr_array(x)), dense.transform(x))


def test_masked_values_play_no_part_and_are_recovered():
    truth = low_rank(noise=0)
    known = np.random.default_rng(1).random(truth.shape) < 0.7
    known[:20] = True  # So that one of two ranks has nothing missing.
    forms = [
        MatrixDataModule(np.where(known, truth, np.nan)),
        MatrixDataModule(np.where(known, truth, -np.inf), weights=known),
        MatrixDataModule(np.ma.masked_array(np.where(known, truth, 1e9), ~known)),
    ]
    first, *others = (stepped(NMF(3), data, 150, 2) for data in forms)
    for other in others:
        torch.testing.assert_close(other.W @ other.H, first.W @ first.H)
    thin = MatrixDataModule(scipy.sparse.csr_array(truth * known), weights=scipy.sparse.csr_array(known))
    for solver in (first, stepped(NMF(3), thin, 150)):
        assert error(solver, truth) < 1e-6 * (truth**2).sum()


def test_weights_count_in_the_objective():
    x, weights = low_rank(), np.random.default_rng(1).random((40, 25))
    solver = fit(NMF(3), MatrixDataModule(x, weights=weights))
    assert solver.objective == pytest.approx(error(solver, x, weights), rel=1e-9)
    assert solver.objective < error(fit(NMF(3), x), x, weights)


@pytest.mark.parametrize("form", ["an array", "sparse", "text"])
def test_transform_pairs_each_row_with_its_weights_however_the_two_are_cut_into_blocks(form, monkeypatch, tmp_path):
    solver, x = fit(NMF(3), low_rank()), low_rank(seed=1)
    weights = np.random.default_rng(1).random(x.shape).round(2)
    np.savetxt(tmp_path / "w.csv", weights, "%.2f", ",")
    given = {"an array": weights, "sparse": scipy.sparse.csr_array(weights), "text": tmp_path / "w.csv"}[form]
    monkeypatch.setattr("lightning_kan.data.io.table.CHUNK_VALUES", 25 * 7)
    monkeypatch.setattr("lightning_kan.data.matrices.sparse.CHUNK_VALUES", 8 * 25 * 3)
    monkeypatch.setattr("lightning_kan.data.io.text.CHUNK_CHARACTERS", 1500)
    expected = [
        scipy.optimize.nnls(solver.H.numpy().T * root[:, None], row * root)[0]
        for row, root in zip(x, np.sqrt(weights), strict=True)
    ]
    np.testing.assert_allclose(solver.transform(MatrixDataModule(x, weights=given)), expected, atol=1e-5)


def test_transform_is_non_negative_least_squares_and_matches_columns_by_name():
    frame = pd.DataFrame(low_rank()).add_prefix("band")
    solver, new = fit(NMF(3), frame), low_rank(5, seed=1)
    new[0, :4] = np.nan
    expected = [scipy.optimize.nnls(solver.H.numpy().T[~np.isnan(row)], row[~np.isnan(row)])[0] for row in new]
    shuffled = pd.DataFrame(new, columns=frame.columns).iloc[:, ::-1].assign(note="a")
    for rows in (new, shuffled):
        np.testing.assert_allclose(solver.transform(rows), expected, atol=1e-6)
    with pytest.raises(DataError, match="24 columns, but the fit had 25"):
        solver.transform(new[:, 1:])
    with pytest.raises(DataError, match="lacks the fitted column 'band0'"):
        solver.transform(shuffled.drop(columns="band0"))


@pytest.mark.parametrize(("rank", "count"), [(1, 1), (5, 700), (8, 256)])
def test_the_kernel_equals_its_twin(rank, count):
    factor, root, cross = (torch.rand(rank, n, dtype=torch.float64) for n in (count, 9, count))
    root[-1] = 0
    arguments = factor, root @ root.T, cross - 0.3, 3
    torch.testing.assert_close(kernels.hals(*arguments), updates.hals(*arguments))


@pytest.mark.parametrize("seed", [1, 2])
def test_with_most_entries_missing_the_rest_are_still_recovered(seed):
    truth = low_rank(200, 100, noise=0.01)
    solver = fit(NMF(3), np.where(np.random.default_rng(seed).random(truth.shape) < 0.9, np.nan, truth))
    assert error(solver, truth) < 0.01 * (truth**2).sum()


def test_named_weights_in_another_order_are_refused():
    frame = pd.DataFrame(low_rank()).add_prefix("band")
    with pytest.raises(DataError, match="names in another order"):
        fit(NMF(3), MatrixDataModule(frame, weights=frame.iloc[:, ::-1]))
