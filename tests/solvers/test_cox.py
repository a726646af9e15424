import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from bed_reader import to_bed
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

from lightning_kan.data import DataError, SurvivalDataModule
from lightning_kan.solvers import CoxLasso
from lightning_kan.solvers.cox import working_set
from lightning_kan.solvers.cox.likelihood import concordance
from tests.solvers.cases import fit, stepped, survival

pytestmark = pytest.mark.timeout(180)
X, TIME, EVENT = survival()
each_ties = pytest.mark.parametrize("ties", ["breslow", "efron"])


def brute_force(x, time, event, coef, ties, weight=None):
    """Return the loss and its gradient, from the definition."""
    coef = torch.tensor(np.asarray(coef), requires_grad=True)
    weight = torch.ones(len(time), dtype=torch.float64) if weight is None else torch.from_numpy(weight)
    scores, loss = torch.from_numpy(x) @ coef, 0
    for moment in np.unique(time[event]):
        tied, risks = torch.from_numpy(event & (time == moment)), weight * scores.exp()
        loss -= (weight * scores)[tied].sum()
        for gone in np.arange(int(tied.sum())) / int(tied.sum()) * (ties == "efron"):
            loss += weight[tied].mean() * (risks[time >= moment].sum() - gone * risks[tied].sum()).log()
    (loss / weight.sum()).backward()
    return float(loss.detach() / weight.sum()), coef.grad.numpy()


def assert_optimal(solver, x, time, event, weight=None, free=()):
    coef, penalties = solver.coef.numpy(), np.full(x.shape[1], solver.chosen_regularization)
    penalties[list(free)] = 0
    loss, slopes = brute_force(x, time, event, coef, solver.hparams["ties"], weight)
    assert solver.objective == pytest.approx(loss + penalties @ abs(coef), rel=1e-10)
    errors = np.where(coef != 0, abs(slopes + penalties * np.sign(coef)), abs(slopes) - penalties)
    assert errors.max() < 2e-4 * solver.chosen_regularization + 1e-6


@each_ties
@pytest.mark.parametrize("ranks", [1, 3])
def test_ties_with_mixed_censoring_match_brute_force_in_any_order(ties, ranks):
    time, event = np.array([2.0, 2, 2, 5, 5]), np.array([True, False, True, True, False])
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(5)
        data = SurvivalDataModule(X[:5, :4][order], (time[order], event[order]))
        solver = stepped(CoxLasso(0.05, ties=ties, path_length=3), data, 6, ranks)
        assert solver.coef.any()
        assert_optimal(solver, X[:5, :4], time, event)


@each_ties
def test_weights_and_unpenalised_features(ties):
    weight = np.random.default_rng(1).integers(0, 4, 80).astype(float)
    frame = pd.DataFrame(X).add_prefix("g").assign(t=TIME, dead=np.where(EVENT, "yes", "no"), w=weight)
    solver = fit(
        CoxLasso(0.1, ties=ties, unpenalized=["g1?", 3]), SurvivalDataModule(frame, ["t", "dead"], sample_weight="w")
    )
    kept = weight > 0
    assert_optimal(solver, X[kept], TIME[kept], EVENT[kept], weight[kept], [3, *range(10, 20)])
    if ties == "breslow":
        rows = np.repeat(np.arange(80), weight.astype(int))
        repeated = fit(
            CoxLasso(0.1, unpenalized=[3, *range(10, 20)]), SurvivalDataModule(X[rows], (TIME[rows], EVENT[rows]))
        )
        torch.testing.assert_close(repeated.coef, solver.coef, rtol=0, atol=1e-4)


def test_the_path_is_that_of_coxnet():
    solver = fit(CoxLasso(0.01, path_length=12), SurvivalDataModule(X, Surv.from_arrays(EVENT, TIME)))
    peer = CoxnetSurvivalAnalysis(l1_ratio=1.0, alphas=solver.path.regularization, tol=1e-14).fit(
        X, Surv.from_arrays(EVENT, TIME)
    )
    np.testing.assert_allclose(solver.path.coef.toarray(), peer.coef_.T, atol=1e-3)
    assert solver.path.coef[[0]].nnz == 0 < solver.path.coef[[1]].nnz


@each_ties
def test_with_no_penalty_it_is_the_cox_model_and_its_survival_curves(ties):
    solver = fit(CoxLasso(0, ties=ties), SurvivalDataModule(X[:, :5] + 50, (TIME, EVENT)))
    peer = CoxPHSurvivalAnalysis(ties=ties).fit(X[:, :5], Surv.from_arrays(EVENT, TIME))
    np.testing.assert_allclose(solver.coef, peer.coef_, atol=1e-5)
    np.testing.assert_allclose(solver.predict(X[:, :5]), X[:, :5] @ solver.coef.numpy(), atol=1e-10)
    times, chances = solver.survival(X[:4, :5] + 50)
    # scikit-survival takes Breslow's baseline under either.
    expected = [curve(times.numpy()) for curve in peer.predict_survival_function(X[:4, :5])]
    np.testing.assert_allclose(chances, expected, atol=1e-5 if ties == "breslow" else 0.1)
    assert solver.survival(X[:1, :5] + 50, [-1, 1e9])[1].tolist() == [[1, pytest.approx(float(chances[0, -1]))]]


@pytest.mark.parametrize("regularization", [1e-3, 1e-9, 0])
def test_one_perfect_predictor_among_more_features_than_rows_stays_finite(regularization):
    x = np.random.default_rng(0).normal(size=(20, 100))
    solver = fit(CoxLasso(regularization), SurvivalDataModule(x, (np.argsort(np.argsort(-x[:, 7])) + 1.0, np.ones(20))))
    assert solver.converged
    assert solver.coef.isfinite().all()
    assert solver.coef.abs().argmax() == 7
    assert solver.survival(x)[1].isfinite().all()


@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e7)])
def test_units_and_offsets_change_nothing(unit, offset):
    moved, plain = (fit(CoxLasso(), SurvivalDataModule(x, (TIME * unit, EVENT))) for x in (X * unit + offset, X))
    torch.testing.assert_close(moved.coef * unit, plain.coef, rtol=0, atol=1e-4)


def _without_room(root):
    def float64_only(self, now, part, running, dtype):
        if dtype is np.float32:
            raise MemoryError
        return root(self, now, part, running, dtype)

    return float64_only


@pytest.mark.parametrize("room", [True, False])
def test_a_large_working_set_is_solved_by_either_form_of_the_hessian(room, monkeypatch):
    if not room:
        monkeypatch.setattr(working_set.WorkingSet, "_root", _without_room(working_set.WorkingSet._root))
    x, time, event = survival(150, 200)
    x[:, 1], x[:, 2] = x[:, 0], 4.0
    assert_optimal(
        fit(CoxLasso(0.01, ties="efron", path_length=4), SurvivalDataModule(x, (time, event))), x, time, event
    )


def test_a_sparse_matrix_gives_what_a_dense_one_does():
    x = X * (X > 0.5)
    solver = stepped(CoxLasso(0.02, path_length=3), SurvivalDataModule(scipy.sparse.csr_array(x), (TIME, EVENT)), 8, 2)
    assert_optimal(solver, x, TIME, EVENT)
    np.testing.assert_allclose(solver.predict(scipy.sparse.csr_array(x)), x @ solver.coef.numpy(), atol=1e-10)


def test_the_penalty_is_chosen_on_held_out_concordance():
    x, time, event = survival(300, 100)
    frame = (
        pd.DataFrame(x).add_prefix("g").assign(t=time, e=event, part=np.resize(["train", "val", "train", "test"], 300))
    )
    solver = fit(CoxLasso("auto"), data := SurvivalDataModule(frame, ["t", "e"], "part"))
    path, train, val = solver.path, (frame.part == "train").to_numpy(), (frame.part == "val").to_numpy()
    expected = [
        concordance_index_censored(event[val], time[val], x[val] @ coef, tied_tol=0)[0] for coef in path.coef.toarray()
    ]
    np.testing.assert_allclose(path.concordance, expected)
    assert solver.chosen_regularization == path.regularization[np.argmax(expected)] > path.regularization[-1]
    assert solver.concordance(data, "val") == pytest.approx(max(expected))
    assert_optimal(solver, x[train], time[train], event[train])
    assert fit(CoxLasso("auto"), SurvivalDataModule(x, (time, event))).last_effort.rows % 240 == 0


def test_concordance_counts_ties_as_scikit_survival_does():
    scores = X[:, 0].round()
    assert concordance(scores, TIME, EVENT, np.ones(80)) == pytest.approx(
        concordance_index_censored(EVENT, TIME, scores)[0]
    )


@pytest.mark.parametrize("kernels", [True, False])
def test_plink_genotypes_stay_int8_with_phenotypes_matched_by_id(tmp_path, kernels):
    genotypes = np.digitize(X, [0, 1]).astype(float)
    genotypes[::7, 0] = np.nan
    people, variants = [f"p{i}" for i in range(80)], [f"rs{j}" for j in range(30)]
    to_bed(tmp_path / "g.bed", genotypes, properties={"iid": people, "sid": variants})
    age = np.random.default_rng(1).normal(50, 10, 80)
    pd.DataFrame({"IID": people, "t": TIME, "e": EVENT * 1, "age": age})[::-1].to_csv(tmp_path / "p.csv", index=False)
    data = SurvivalDataModule(
        tmp_path / "g.bed", ["t", "e"], labels=tmp_path / "p.csv", id_column="IID", covariates="age"
    )
    jobs = []
    solver = stepped(CoxLasso(0.03, path_length=4), data, 8, 2, kernels=kernels, prepare=jobs.append)
    assert jobs[0].plan.needs.held["the features"] == 80 * 15
    assert solver.feature_names == [*variants, "age"]
    filled = np.column_stack([np.where(np.isnan(genotypes), np.nanmean(genotypes, 0), genotypes), age])
    assert_optimal(solver, filled, TIME, EVENT, free=[30])
    np.testing.assert_allclose(solver.predict(data), filled @ solver.coef.numpy(), atol=1e-10)


FRAME = pd.DataFrame({"a": X[:, 0], "t": TIME, "e": EVENT * 1})


@pytest.mark.parametrize(
    ("frame", "target", "options", "complaint"),
    [
        (FRAME.assign(e=0), ["t", "e"], {}, "'e' has no event"),
        (FRAME, None, {}, "no target is given"),
        (FRAME, "t", {}, "name two columns"),
        (FRAME, ["e", "t"], {}, "name the time first"),
        (FRAME.assign(e=EVENT + 1), ["t", "e"], {}, "'e' has 2 in data row"),
        (FRAME.assign(t=np.where(np.arange(80) == 4, np.nan, TIME)), ["t", "e"], {}, "'t' is empty in data row 5"),
        (FRAME.assign(a=np.nan), ["t", "e"], {}, r"missing value in row 0, column 0 \('a'\)"),
        (FRAME, ["t", "e"], {"unpenalized": "aa"}, "did you mean 'a'"),
    ],
)
def test_mistakes_are_named(frame, target, options, complaint):
    with pytest.raises(DataError, match=complaint):
        fit(CoxLasso(**options), SurvivalDataModule(frame, target))


def test_swapped_alleles_give_the_same_scores_and_others_are_refused(tmp_path):
    genotypes = np.digitize(X, [0, 1]).astype(float)
    for name, values, (first, second) in (("a", genotypes, "AG"), ("b", 2 - genotypes, "GA"), ("c", genotypes, "TC")):
        to_bed(tmp_path / f"{name}.bed", values, properties={"allele_1": [first] * 30, "allele_2": [second] * 30})
    solver = fit(CoxLasso(), SurvivalDataModule(tmp_path / "a.bed", (TIME, EVENT)))
    assert set(solver.results()["coef.csv"]["allele"].to_pylist()) == {"A"}
    torch.testing.assert_close(solver.predict(tmp_path / "b.bed"), solver.predict(tmp_path / "a.bed"))
    with pytest.raises(DataError, match="alleles T/C, but the fit had A/G"):
        solver.predict(tmp_path / "c.bed")


def test_outcomes_that_are_given_apart_are_no_features():
    for options in (
        {"target": FRAME[["t", "e"]]},
        {"target": (FRAME.t, FRAME.e)},
        {"target": ["t", "e"], "labels": FRAME},
    ):
        assert fit(CoxLasso(), SurvivalDataModule(FRAME, **options)).feature_names == ["a"]


def test_a_missing_genotype_is_never_taken_for_a_number():
    genotypes = np.digitize(X, [0, 1]).astype(np.int8)
    genotypes[3, 0] = -127
    with pytest.raises(DataError, match="missing value in row 3, column 0"):
        fit(CoxLasso(), SurvivalDataModule(scipy.sparse.csr_array(genotypes), (TIME, EVENT)))
    gaps = np.where(genotypes < 0, np.nan, genotypes)
    solver = fit(CoxLasso(), SurvivalDataModule(gaps, (TIME, EVENT), dtype="int8"))
    torch.testing.assert_close(solver.predict(gaps), solver.predict(genotypes))
    with pytest.raises(ValueError, match="no mask"):
        CoxLasso(unpenalized=np.array([False, True]))


def test_resuming_a_finished_fit_keeps_its_survival_curves(tmp_path):
    x, time, event = survival(columns=200)
    data = SurvivalDataModule(x := x + np.arange(200), (time, event))
    done = fit(CoxLasso(0.05), data)
    done.trainer.save_checkpoint(tmp_path / "done.ckpt")
    resumed = fit(CoxLasso(0.05), data, tmp_path / "done.ckpt")
    torch.testing.assert_close(resumed.survival(x), done.survival(x))
