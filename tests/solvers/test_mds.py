import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn.manifold import smacof

from benchmarks.memory import peak_extra_bytes
from lightning_kan.data import DataError, MatrixDataModule
from lightning_kan.solvers import MDS
from lightning_kan.solvers.mds import kernels, stress
from tests.ranks import outcomes
from tests.solvers.cases import fit, stepped

pytestmark = pytest.mark.timeout(120)
POINTS = np.random.default_rng(0).normal(size=(70, 5)) * [3, 2, 1, 0.5, 0.5]
GAPS = squareform(pdist(POINTS))


def stress_of(solver, gaps, weights=1.0):
    return np.nansum(weights * (gaps - squareform(pdist(solver.embedding))) ** 2) / 2


@pytest.mark.parametrize("precomputed", [False, True])
def test_it_reaches_the_stress_of_scikit_learn_and_reports_that_of_its_points(precomputed):
    solver = fit(MDS(precomputed=precomputed, tolerance=1e-9), GAPS if precomputed else POINTS)
    assert solver.objective == pytest.approx(stress_of(solver, GAPS), rel=1e-10)
    centred = POINTS - POINTS.mean(0)
    start = centred @ np.linalg.svd(centred)[2][:2].T
    assert solver.objective == pytest.approx(smacof(GAPS, init=start, n_init=1, eps=1e-12, max_iter=5000)[1], rel=2e-3)
    early = fit(MDS(precomputed=precomputed), GAPS if precomputed else POINTS, max_steps=2)
    assert early.objective == pytest.approx(stress_of(early, GAPS), rel=1e-10)


@pytest.mark.parametrize("points", [np.repeat(POINTS[:8], 3, 0), np.ones((5, 3)), POINTS[:1], POINTS[:9, :1]])
@pytest.mark.parametrize("precomputed", [False, True])
def test_coincident_and_too_few_points_stay_finite(points, precomputed):
    gaps = cdist(points, points)
    solver = fit(MDS(precomputed=precomputed), gaps if precomputed else points)
    assert solver.converged
    assert solver.objective == pytest.approx(stress_of(solver, gaps), abs=1e-12)


@pytest.mark.parametrize(("unit", "offset", "dtype"), [(1e-25, 0, np.float32), (1e25, 0, np.float32), (3, 1e7, float)])
@pytest.mark.parametrize("precomputed", [False, True])
def test_units_and_offsets_change_nothing(unit, offset, dtype, precomputed):
    given = GAPS * unit if precomputed else POINTS * unit + offset
    moved, plain = fit(MDS(precomputed=precomputed), given.astype(dtype), max_steps=8), fit(MDS(), POINTS, max_steps=8)
    torch.testing.assert_close(moved.embedding / unit, plain.embedding, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kernels", [True, False])
def test_weights_count_and_unknown_pairs_are_recovered(kernels):
    flat = squareform(pdist(POINTS[:, :2]))
    weights = squareform(np.random.default_rng(1).random(70 * 69 // 2).round(1) * (np.arange(70 * 69 // 2) % 4 > 0))
    solver = stepped(MDS(precomputed=True), np.where(weights + np.eye(70) > 0, flat, np.nan), 80, 3, kernels=kernels)
    assert stress_of(solver, flat) < 1e-8
    for data, precomputed in ((GAPS, True), (POINTS, False)):
        solver = stepped(MDS(precomputed=precomputed), MatrixDataModule(data, weights=weights), 40, 2, kernels=kernels)
        assert solver.objective == pytest.approx(stress_of(solver, GAPS, weights), rel=1e-9)
        assert solver.objective < stress_of(fit(MDS(), POINTS), GAPS, weights)


@pytest.mark.parametrize("precomputed", [False, True])
def test_new_points_are_placed_where_they_belong(precomputed):
    old, new = POINTS[:60, :2] + 100, POINTS[60:, :2] + 100
    solver, asked = fit(MDS(precomputed=precomputed), cdist(old, old) if precomputed else old), cdist(new, old)
    asked[0, :30] = np.nan
    placed = solver.transform(asked if precomputed else new)
    np.testing.assert_allclose(cdist(placed, solver.embedding), cdist(new, old), atol=1e-4)
    solver = fit(MDS(tolerance=1e-10), POINTS)
    assert (solver.transform(POINTS) - solver.embedding).norm(dim=1).median() < 1e-3


def _changed(*changes):
    gaps = GAPS.copy()
    for place, value in changes:
        gaps[place] = value
    return gaps


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (POINTS, r"shaped \(70, 5\); give a square"),
        (_changed(((69, 2), 99)), "row (69|2), column (2|69) of the array, counted from 0, differs"),
        (_changed(((69, 2), np.nan)), "needs a symmetric"),
        (_changed(((68, 68), 1)), "there is 1 in row 68, column 68"),
        (_changed(((60, 1), -1), ((1, 60), -1)), "there is -1 in row 1, column 60"),
        (_changed(((4, slice(None)), np.nan), ((slice(None), 4), np.nan)), "row 4 .* has no pair"),
        (pd.DataFrame({"name": ["b", "a"], "a": [1, 0], "b": [0, 1]}), "different orders"),
    ],
)
def test_bad_dissimilarities_are_refused_on_all_ranks(given, complaint):
    solver = MDS(precomputed=True)
    for error in outcomes(2, lambda ranks: solver.engine_class()(solver._open(given), solver._spec.job(ranks))):
        with pytest.raises(DataError, match=complaint):
            raise error


@pytest.mark.parametrize("n", [1, 2, 7, 1100])
def test_the_kernel_equals_its_twin(n):
    points, x = torch.randn(n, 6, dtype=torch.float64), torch.randn(n, 3, dtype=torch.float64)
    weights = torch.from_numpy(squareform(np.random.default_rng(0).random(n * (n - 1) // 2)))
    stresses, expected = stress.of_rows(x, x, stress.distances(points, points), weights)
    total, gradient = kernels.stress(x, slice(0, n), points.T.contiguous(), weights, points=True)
    assert total == pytest.approx(float(stresses.sum()) / 2)
    torch.testing.assert_close(gradient, expected)


def test_points_need_no_square_matrix():
    points = np.random.default_rng(0).normal(size=(4000, 4))
    fit(MDS(), points[:10], max_steps=1)
    assert peak_extra_bytes(lambda: stepped(MDS(), points, 2)) < 4000**2 / 2


@pytest.mark.parametrize(("reach", "ranks"), [(0.3, 1), (0.6, 2)])
def test_near_pairs_alone_give_an_unfolded_map(reach, ranks):
    gaps = squareform(pdist(np.random.default_rng(0).random((120, 2))))
    assert stress_of(stepped(MDS(precomputed=True), np.where(gaps < reach, gaps, np.nan), 80, ranks), gaps) < 1e-6


def test_groups_with_no_pair_between_them_are_refused():
    with pytest.raises(DataError, match="groups with no known pair"):
        fit(MDS(precomputed=True), np.where((np.arange(70) < 30) == (np.arange(70) < 30)[:, None], GAPS, np.nan))


def test_inverse_distances_serve_as_weights_whatever_their_diagonal():
    weights = 1 / (GAPS + np.eye(70)) + np.diag(np.full(70, np.inf))
    solver = fit(MDS(precomputed=True), MatrixDataModule(GAPS, weights=weights))
    assert np.isinf(weights[0, 0])
    assert solver.objective == pytest.approx(stress_of(solver, GAPS, 1 / (GAPS + np.eye(70))))


def test_transform_pairs_each_row_with_its_weights_from_a_text_file(monkeypatch, tmp_path):
    solver, weights = fit(MDS(), POINTS), np.random.default_rng(1).random((30, 70)).round(2)
    np.savetxt(tmp_path / "w.csv", weights, "%.2f", ",")
    expected = solver.transform(MatrixDataModule(POINTS[:30], weights=weights))
    monkeypatch.setattr("lightning_kan.data.io.table.CHUNK_VALUES", 5 * 7)
    monkeypatch.setattr("lightning_kan.data.io.text.CHUNK_CHARACTERS", 1500)
    found = solver.transform(MatrixDataModule(POINTS[:30], weights=tmp_path / "w.csv"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_dissimilarity_that_was_rounded_below_0_counts_as_0():
    rows = np.random.default_rng(0).normal(size=(40, 12))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    np.fill_diagonal(apart := 1 - rows @ rows.T, -4e-16)
    assert fit(MDS(precomputed=True), apart).objective == fit(MDS(precomputed=True), apart.clip(0)).objective
