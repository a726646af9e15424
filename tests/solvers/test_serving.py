"""Serving from the recommenders, against brute force and `implicit`."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.sparse import csr_matrix

from lightning_kan import estimators
from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.ids import IdCollector
from lightning_kan.solvers import ALS, BPR
from lightning_kan.solvers.recommenders.catalogue import Catalogue
from lightning_kan.solvers.recommenders.ranking import Barred
from tests.solvers.cases import fit, interactions, stepped

pytestmark = pytest.mark.timeout(120)
PAIRS = interactions()
MATRIX = csr_matrix((PAIRS["weight"].to_numpy(), (PAIRS["user"].to_numpy(), PAIRS["item"].to_numpy())), dtype="f4")


@pytest.fixture(scope="module")
def model():
    return estimators.ALS(4, regularization=1.0).fit(MATRIX)


@pytest.mark.parametrize(("queries", "count", "k"), [(1, 5, 9), (1, 9001, 10), (300, 9001, 3)])
@pytest.mark.parametrize("limited", [False, True])
def test_the_search_finds_what_sorting_does(queries, count, k, limited):
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(rows, 7)).astype("f4") for rows in (queries, count))
    scores, seen = x @ y.T, csr_matrix(random.random((queries, count)) < 0.3)
    limits = {"excluded": np.arange(0, count, 4), "among": np.arange(0, count, 2)} if limited else {}
    scores[seen.toarray() | (limited & (np.arange(count) % 4 != 2))] = -np.inf
    barred = Barred(np.stack([seen.indptr[:-1], seen.indptr[1:]], 1).astype(int), seen.indices)
    rows, found = Catalogue(torch.arange(count), torch.from_numpy(y)).best(x, k, barred, **limits)
    np.testing.assert_allclose(found, -np.sort(-scores)[:, : found.shape[1]], atol=1e-5)
    np.testing.assert_allclose(np.where(rows < 0, -np.inf, np.take_along_axis(scores, rows, 1)), found, atol=1e-5)


@pytest.mark.filterwarnings("ignore:OpenBLAS")
def test_the_estimator_answers_as_implicit_does_from_the_same_factors(model):
    from implicit.cpu.als import AlternatingLeastSquares

    peer = AlternatingLeastSquares(4, regularization=1.0)
    peer.user_factors, peer.item_factors = model.user_factors, model.item_factors
    users, confidences = np.array([3, 50, 8]), MATRIX + MATRIX.sign()
    for call in (
        lambda each, rows: each.recommend(3, rows[3], N=4),
        lambda each, rows: each.recommend(users, rows[users], N=4, filter_items=[0, 2, 6]),
        lambda each, rows: each.recommend(users, rows[users], 2, False, items=[1, 5, 9]),
        lambda each, rows: each.recommend(0, rows[7], N=3, recalculate_user=True),
        lambda each, rows: each.similar_items([2, 4], N=3, filter_items=[5]),
        lambda each, rows: each.similar_items(0, 3, True, rows.T.tocsr()[4]),
        lambda each, rows: each.similar_users(4, N=3, users=[1, 2, 4, 7]),
    ):
        for ours, theirs in zip(call(model, MATRIX), call(peer, confidences), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_an_unknown_user_does_not_fail_the_batch(model, caplog):
    ids, _ = model.recommend([3, 999], N=2)
    assert ids.tolist() == [model.recommend(3, MATRIX[3], N=2)[0].tolist(), [-1, -1]]
    assert model.module_.recommend([3, 999], 2)["item"].to_pylist() == ids[0].tolist()
    assert "999" in caplog.text


def test_the_module_excludes_ranks_candidates_and_finds_similar_users(model):
    module, best = model.module_, model.recommend(3, N=5)[0].tolist()
    assert module.recommend(3, 4, exclude=[best[0], "nothing"])["item"].to_pylist() == best[1:]
    assert module.recommend(3, candidates=best[:1:-1])["item"].to_pylist() == best[2:]
    assert module.similar_users(4, 3)["similar"].to_pylist() == model.similar_users(4, 4)[0][1:].tolist()
    with pytest.raises(DataError, match="transpose it"):
        module.fold_in(MATRIX.T)


@pytest.mark.parametrize("kind", [ALS, BPR])
def test_a_new_item_joins_its_kind_and_is_not_offered_to_those_who_have_it(kind):
    module = fit(kind(3, regularization=1.0 if kind is ALS else 0.005), InteractionsDataModule(PAIRS), max_steps=60)
    fans = np.arange(1, 60, 3)
    larger = module.with_items(pa.table({"user": fans, "item": ["new"] * len(fans)}))
    assert {int(item) % 3 for item in larger.similar_items("new", 5)["similar"].to_pylist()} == {1}
    offered = larger.recommend(k=12).to_pandas().query("item == 'new'").user
    assert {*range(61, 90, 3)} <= {*offered}
    assert not {*offered} & {*fans}
    assert larger.recommend(exclude="new")["item"].cast(pa.int64()) == module.recommend()["item"]


def test_the_estimator_folds_in_users_and_items():
    model = estimators.ALS(4, regularization=1.0).fit(MATRIX)
    expected = model.recommend(0, MATRIX[5], recalculate_user=True)[0]
    assert model.partial_fit_users([95], MATRIX[5]).recommend(95)[0].tolist() == expected.tolist()
    assert {*model.partial_fit_items([31], MATRIX.T.tocsr()[2]).similar_items(31, 2)[0]} == {2, 31}


@pytest.mark.parametrize(
    ("method", "kernels", "ranks"),
    [("cg", True, 1), ("cg", True, 2), ("exact", True, 1), ("cg", False, 1), ("exact", False, 1)],
)
def test_a_dislike_is_a_confident_zero(method, kernels, ranks):
    signed = MATRIX.toarray() * np.where(np.random.default_rng(0).random(MATRIX.shape) < 0.3, -1, 1)
    data = InteractionsDataModule(csr_matrix(signed), dislikes=True)
    solver = stepped(ALS(3, confidence=2, method=method, cg_steps=6), data, 5, ranks, kernels=kernels)
    x, y = solver.user_factors.double(), solver.item_factors.double().requires_grad_()
    errors = torch.from_numpy(1 + 2 * abs(signed)) * (torch.from_numpy(signed > 0).double() - x @ y.T) ** 2
    objective = errors.sum() + 3 * (x.square().sum() + y.square().sum())
    assert solver.history[-1] == pytest.approx(objective.item(), rel=1e-4)
    assert torch.autograd.grad(objective, y)[0].abs().max() < 0.01
    with pytest.raises(ValueError, match="use ALS"):
        fit(BPR(), data)


def test_one_long_id_costs_only_its_own_bytes():
    (collector := IdCollector()).add(pa.array([*map("user {}".format, range(1000)), "x" * 2000], pa.large_string()))
    assert collector.ids().to_tensor().nbytes < 20_000


@pytest.mark.parametrize(
    "limits", [{}, {"exclude": [0, 5], "candidates": range(20)}, {"candidates": [1], "exclude": [1]}]
)
def test_devices_and_ranks_split_the_users_and_find_the_same(model, limits, monkeypatch):
    monkeypatch.setattr("lightning_kan.solvers.recommenders.base._USERS_AT_A_TIME", 7)
    whole = model.module_.recommend(k=12, **limits)
    shares = [model.module_.recommend(k=12, devices=["cpu", "cpu"], share=(rank, 3), **limits) for rank in range(3)]
    assert all(len(share) < max(1, len(whole) / 2) for share in shares)
    assert pa.concat_tables(shares).drop("score") == whole.drop("score")
    np.testing.assert_allclose(pa.concat_tables(shares)["score"], whole["score"], atol=1e-6)


def test_devices_and_shares_that_are_not_there_are_refused(model):
    with pytest.raises(ValueError, match="devices is 99, but this machine has"):
        model.module_.recommend(devices=99)
    with pytest.raises(ValueError, match=r"share is \(2, 2\)"):
        model.module_.recommend(share=(2, 2))
