import sys

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.stats
import torch
from implicit.cpu._als import calculate_loss
from sklearn.metrics import ndcg_score

from lightning_kan._core.checkpoint import CheckpointError
from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.solvers import ALS, BPR
from lightning_kan.solvers.recommenders import als, indexing, ranking
from lightning_kan.solvers.recommenders.bpr import unseen_items
from lightning_kan.solvers.recommenders.factors import Factors
from lightning_kan.solvers.recommenders.lists import Lists
from tests.ranks import on_ranks
from tests.solvers.cases import CASES, assert_same, fit, interactions, stepped
from tests.solvers.test_contract import Failing

pytestmark = pytest.mark.timeout(180)
PAIRS = interactions()
MATRIX = scipy.sparse.csr_array((PAIRS["weight"].to_numpy(), (PAIRS["user"].to_numpy(), PAIRS["item"].to_numpy())))
both = pytest.mark.parametrize("kind", [ALS, BPR])


def made(kind, **options):
    return kind(4, **({"regularization": 1.0} if kind is ALS else {}), **options)


def exact_users(solver, weights):
    y, options = solver.item_factors.double().numpy(), solver.hparams
    confidence = 1 + options["confidence"] * weights
    ridge = options["regularization"] * np.eye(y.shape[1])
    return np.array(
        [np.linalg.solve(y.T * c @ y + ridge, y.T @ (c * (w > 0))) for c, w in zip(confidence, weights, strict=True)]
    )


@pytest.mark.parametrize("method", ["cg", "exact"])
def test_the_objective_is_the_loss_by_its_definition_and_by_implicit(method):
    model = fit(ALS(5, regularization=0.3, confidence=2, method=method), PAIRS, max_steps=4)
    x, y, weights = model.user_factors.numpy(), model.item_factors.numpy(), MATRIX.toarray()
    loss = ((1 + 2 * weights) * ((weights > 0) - x @ y.T) ** 2).sum() + 0.3 * ((x**2).sum() + (y**2).sum())
    assert model.objective == pytest.approx(loss, rel=1e-5)
    confidence = scipy.sparse.csr_matrix((1 + 2 * weights) * (weights > 0), dtype=np.float32)
    assert model.objective == pytest.approx(calculate_loss(confidence, x, y, 0.3) * (1 + 2 * weights).sum(), rel=1e-4)


def test_folding_in_a_known_user_equals_the_exact_solve():
    model = fit(ALS(5, regularization=0.3, method="exact"), PAIRS, max_steps=3)
    ids, factors = model.fold_in(PAIRS)
    assert ids.to_pylist() == list(range(90))
    np.testing.assert_allclose(factors, exact_users(model, MATRIX.toarray()), atol=1e-5)
    torch.testing.assert_close(
        fit(ALS(5, regularization=0.3, method="exact"), PAIRS, max_steps=4).user_factors, factors, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("options", [{}, {"method": "exact"}, {"storage": "float16"}])
def test_fetching_only_the_rows_needed_gives_the_same_factors(monkeypatch, kernels, options):
    expected = stepped(made(ALS, **options), PAIRS, 4)
    monkeypatch.setattr(als, "SMALL_BYTES", 2000)
    monkeypatch.setattr("os.readlink", lambda path: "a file of another machine")
    fetch, sizes = Factors.fetch, []
    monkeypatch.setattr(Factors, "fetch", lambda *a, **k: (sizes.append(len((got := fetch(*a, **k)).rows)), got)[1])
    assert_same(CASES["ALS"], stepped(made(ALS, **options), PAIRS, 4, 3, kernels=kernels), expected)
    assert 0 < max(sizes) < 60


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory so")
@pytest.mark.parametrize("storage", ["float32", "float16"])
def test_the_ranks_of_one_machine_read_large_tables_where_they_lie(monkeypatch, storage):
    expected, halfway = (stepped(made(ALS, storage=storage), PAIRS, steps) for steps in (4, 2))
    monkeypatch.setattr(als, "SMALL_BYTES", 200)
    monkeypatch.delattr(Factors, "fetch")
    assert_same(CASES["ALS"], stepped(made(ALS, storage=storage), PAIRS, 2, 4, state=halfway.fitted), expected)


@both
def test_ranks_stay_in_step_when_one_runs_out_of_memory_between_collectives(kind, monkeypatch):
    expected, compact, failures = stepped(made(kind), PAIRS, 3), indexing.compact, []
    monkeypatch.setattr(als, "_is_small", lambda *_: False)
    monkeypatch.setattr(Factors, "share", lambda _: None)

    def compact_or_fail(rows, total, rank, *rest):
        if rank == 2 and len(rows) > 35:
            failures.append(len(rows))
            raise MemoryError
        return compact(rows, total, rank, *rest)

    monkeypatch.setattr(indexing, "compact", compact_or_fail)
    assert_same(CASES["ALS"], stepped(made(kind), PAIRS, 3, 4), expected)
    assert failures


def test_bpr_on_one_rank_halves_its_blocks_without_changing_the_answer():
    def prepare(job):
        job.blocks = Failing(1)
        job.blocks.most = 20

    assert_same(CASES["BPR"], stepped(made(BPR), PAIRS, 3, prepare=prepare), stepped(made(BPR), PAIRS, 3))


def test_a_row_longer_than_the_kernel_holds_and_factors_that_fill_no_vector():
    matrix = scipy.sparse.random_array((2500, 3), density=0.9, rng=0)
    ours, twin = (stepped(ALS(11, regularization=1.0), matrix.T, 2, kernels=kernels) for kernels in (True, False))
    assert_same(CASES["ALS"], ours, twin)


@pytest.mark.parametrize(
    "options", [{}, {"method": "exact"}, {"regularization": 0}, {"regularization": 0, "method": "exact"}]
)
def test_more_factors_than_items_and_an_empty_user_and_item_stay_finite(options):
    matrix = scipy.sparse.csr_array(np.array([[1.0, 0, 3], [0, 0, 0], [2, 0, 0], [0, 0, 9]]))
    model = stepped(ALS(16, **{"regularization": 0.01} | options), matrix, 200)
    assert model.user_factors.isfinite().all()
    assert model.item_factors.isfinite().all()
    assert not model.user_factors[1].any()
    assert not model.item_factors[1].any()
    assert model.objective < 1


@both
def test_the_last_cell_of_a_large_matrix_overflows_no_index(kind):
    matrix = scipy.sparse.coo_array(([1.0, 5.0], ([0, 69_999], [0, 69_999])), shape=(70_000, 70_000))
    model = fit(kind(2, regularization=0.001), InteractionsDataModule(matrix), max_steps=5)

    assert model.user_factors[-1] @ model.item_factors[-1] > 0.1
    assert 69_999 not in model.recommend([69_999], 5)["item"].to_pylist()


def test_row_numbers_beyond_32_bits_are_fetched_from_their_owners():
    rows = np.array([2**40 + 1, 6, 2**40 + 1, 2**33 + 1, 7])
    slots, wanted, counts = indexing.compact(rows, 2**41, 0, 3, False)
    owners = np.repeat(np.arange(3), counts)
    assert [slot * 3 if slot >= 0 else wanted[-1 - slot] * 3 + owners[-1 - slot] for slot in slots] == rows.tolist()
    assert len(wanted) == 2


@both
def test_a_user_who_has_seen_four_of_five_items_gets_one(kind):
    pairs = pa.table({"user": ["ann"] * 4 + ["007"] * 5 + ["7"], "item": [*"abcd", *"abcde", "e"]})
    model = fit(made(kind), pairs, max_steps=3)
    assert model.user_ids.to_pylist() == ["007", "7", "ann"]
    assert model.recommend(["ann", "007"], 10).select(["user", "rank", "item"]).to_pylist() == [
        {"user": "ann", "rank": 1, "item": "e"}
    ]
    assert model.recommend(7, 10)["user"].to_pylist() == ["7"] * 4
    with pytest.raises(DataError, match="user 'annie' is not known"):
        model.recommend("annie")


@both
@pytest.mark.parametrize("storage", ["float32", "float16"])
def test_it_learns_tastes_and_serves_new_users(kind, storage):
    model = fit(kind(3, storage=storage, **({"regularization": 1.0} if kind is ALS else {})), PAIRS)
    assert model.item_factors.dtype == getattr(torch, storage)
    found = model.recommend(k=1).to_pandas()
    assert ((found.user - found.item) % 3 == 0).mean() > 0.9
    scores = (model.user_factors.float() @ model.item_factors.float().T).masked_fill(
        torch.from_numpy(MATRIX.toarray() > 0), -9
    )
    np.testing.assert_allclose(found.score, scores.amax(1), atol=1e-5)
    similar = model.similar_items([4, 5], 3).to_pandas()
    assert ((similar.item - similar.similar) % 3 == 0).all()
    assert (similar.item != similar.similar).all()
    visits = pa.table({"user": ["new"] * 4 + ["0"], "item": [1, 4, 7, 999, found.item[0]]})
    served = model.recommend(interactions=visits, k=3).to_pandas().groupby("user").item.agg(list)
    assert all(item % 3 == 1 and item > 7 for item in served["new"])
    assert served["0"] == model.recommend(0, 4)["item"].to_pylist()[1:]


@both
def test_repeats_add_up_and_neither_order_nor_disk_nor_a_zero_changes_anything(kind):
    halves = PAIRS.set_column(2, "weight", [PAIRS["weight"].to_numpy() / 2])
    zero = pa.table({"user": [0], "item": [1], "weight": [0.0]})
    mixed = pa.concat_tables([halves, zero, halves[::-1]])
    ours, plain = stepped(made(kind), InteractionsDataModule(mixed, stream=True), 3, 2), stepped(made(kind), PAIRS, 3)
    assert_same(CASES["ALS"], ours, plain)
    assert (
        ours.recommend(k=31)
        .to_pandas()
        .groupby("user")
        .item.agg(set)
        .equals(plain.recommend(k=31).to_pandas().groupby("user").item.agg(set))
    )
    assert len(ours.fitted["seen_items"]) == len(PAIRS)


@both
def test_held_out_pairs_are_scored_alike_on_any_ranks_and_stop_the_fit(kind):
    data = InteractionsDataModule(PAIRS, val_fraction=0.3)
    alone, three = stepped(made(kind, k=5), data, 3), stepped(made(kind, k=5), data, 3, 3)
    assert three.step_record.scores == pytest.approx(alone.step_record.scores, abs=1e-3)
    assert three.evaluate(data, 5, part="val")["ndcg"] == pytest.approx(three.step_record.scores[-1])
    stopped = fit(made(kind, patience=2, tolerance=0), data)
    assert stopped.step_record.steps == stopped.step_record.best_step + 2
    assert {"val/recall", "val/map", "val/ndcg"} <= stopped.trainer.callback_metrics.keys()


def test_the_ranking_metrics_by_hand_and_by_scikit_learn():
    lists, users, items = (
        np.array([[5, 1, 2], [3, -1, -1], [0, 1, 2]]),
        np.array([0, 0, 0, 0, 1]),
        np.array([5, 2, 7, 8, 4]),
    )
    relevant, scores = np.zeros((2, 9)), np.zeros((2, 9))
    relevant[users, items], scores[0, [5, 1, 2]], scores[1, [3, 0, 1]] = 1, [3, 2, 1], [3, 2, 1]
    expected = {"recall": 0.25, "map": (1 + 2 / 3) / 3 / 2, "ndcg": ndcg_score(relevant, scores, k=3)}
    assert ranking.quality(lists, users, items) == pytest.approx(expected)


def test_unseen_items_are_drawn_evenly():
    lists = Lists(np.arange(0, 8001, 4), np.tile(np.array([0, 3, 4, 8], np.int32), 2000), np.ones(8000, np.float32))
    counts = np.bincount(unseen_items(lists, np.random.default_rng(0).integers(2**63, size=2000, dtype=np.uint64), 10))
    assert not counts[[0, 3, 4, 8]].any()
    assert scipy.stats.chisquare(counts[[1, 2, 5, 6, 7, 9]]).pvalue > 0.01


def test_each_rank_holds_its_own_rows_alone():
    def work(communicator):
        factors = Factors(10, 2, torch.float32, communicator)
        factors.load(torch.arange(20.0).view(10, 2))
        return factors.own[:, 0].tolist()

    assert on_ranks(3, work) == [[0, 6, 12, 18], [2, 8, 14], [4, 10, 16]]


def test_the_flat_start_is_not_taken_for_convergence(caplog):
    thin = scipy.sparse.random_array((300, 100), density=0.05, rng=0).ceil()
    assert fit(ALS(regularization=10), thin).objective == pytest.approx(
        stepped(ALS(regularization=10), thin, 60).objective, rel=0.005
    )
    assert fit(ALS(regularization=1e4), thin).converged
    assert "shrunk to 0" in caplog.text
    assert not fit(BPR(4, learning_rate=0.01), PAIRS, max_steps=20).converged


def test_a_user_with_only_held_out_pairs_is_folded_in():
    marked = PAIRS.append_column("part", [np.where(PAIRS["user"].to_numpy() == 1, "test", "train")])
    model = fit(ALS(3, regularization=1.0), InteractionsDataModule(marked, split_column="part"))
    served = model.recommend(interactions=PAIRS.filter(PAIRS["user"].to_numpy() == 1), k=2)
    assert all(row["item"] % 3 == 1 and row["score"] > 0.3 for row in served.to_pylist())


def test_a_resume_refuses_the_same_items_dealt_to_other_users(tmp_path):
    fit(made(ALS), PAIRS, max_steps=1).trainer.save_checkpoint(tmp_path / "one.ckpt")
    others = PAIRS.set_column(0, "user", [(PAIRS["user"].to_numpy() + 1) % MATRIX.shape[0]])
    with pytest.raises(CheckpointError, match="other data"):
        fit(made(ALS), others, tmp_path / "one.ckpt")
    assert len(fit(made(ALS), PAIRS[::-1], tmp_path / "one.ckpt", max_steps=2).history) == 2
