"""Cox regression on clinical tables, against statsmodels and scikit-survival."""

import numpy as np
import pandas as pd
import pytest
from sksurv.linear_model import CoxnetSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv
from statsmodels.duration.hazard_regression import PHReg

from lightning_kan import estimators
from lightning_kan.data import DataError, SurvivalDataModule
from lightning_kan.solvers import CoxLasso
from tests.solvers.cases import fit, stepped, survival

pytestmark = pytest.mark.timeout(120)
OUTCOME = ["time", "event"]


def patients(rows=300):
    random = np.random.default_rng(0)
    stage, site, age = random.integers(3, size=rows), random.integers(3, size=rows), random.normal(60, 10, rows)
    time = 1 + np.ceil(8 * random.exponential(np.exp(-0.6 * stage + site - (age - 60) / 20)))
    columns = {"age": age, "stage": np.array(["I", "II", "III"])[stage], "site": np.array([*"abc"])[site], "time": time}
    late = np.floor(time * random.random(rows)) * (random.random(rows) < 0.6)
    return pd.DataFrame(columns | {"event": random.random(rows) < 0.7, "start": late, "w": random.random(rows) + 0.5})


TABLE = patients()
CODED = pd.get_dummies(TABLE, columns=["stage"], drop_first=True, dtype=float)


def peer_fit(x, strata=None, entry=None):
    """statsmodels has a row at risk at the very time of its entry, where R and lifelines do not."""
    options = {"strata": strata and TABLE[strata].to_numpy(), "entry": entry and TABLE[entry].to_numpy() + 0.5}
    return PHReg(TABLE.time.to_numpy(), x.to_numpy(), TABLE.event.to_numpy() * 1, ties="efron", **options).fit()


def exact(**options):
    return CoxLasso(0, ties="efron", tolerance=1e-8, path_length=2, **options)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("strata", "entry"), [(None, None), ("site", None), (None, "start"), ("site", "start")])
def test_text_strata_and_late_entry_give_the_coefficients_of_statsmodels(strata, entry, ranks):
    unused = ["w", *{"site", "start"} - {strata, entry}]
    data = SurvivalDataModule(TABLE, OUTCOME, strata=strata or (), entry=entry, ignore_columns=unused)
    solver = stepped(exact(), data, 8, ranks)
    peer = peer_fit(CODED[["age", "stage_II", "stage_III"]], strata, entry)
    assert solver.feature_names == ["age", "stage=ii", "stage=iii"]
    np.testing.assert_allclose(solver.coef, peer.params, rtol=1e-4)
    assert -300 * solver.history[-1] == pytest.approx(peer.llf)
    rows = TABLE.assign(score=solver.predict(TABLE).numpy()).groupby(strata or np.zeros(300))
    agreeing, opposed, tied = np.sum([concordance_index_censored(x.event, x.time, x.score)[1:4] for _, x in rows], 0)
    assert solver.concordance(data) == pytest.approx((agreeing + tied / 2) / (agreeing + opposed + tied))


def test_each_stratum_has_a_baseline_of_the_rows_at_risk():
    solver = fit(
        CoxLasso(0, path_length=2), SurvivalDataModule(TABLE, OUTCOME, strata="site", entry="start", sample_weight="w")
    )
    risks, row = solver.predict(TABLE).exp().numpy(), 5
    own = TABLE.site == TABLE.site[row]
    hazard = sum(
        TABLE.w[i] / (TABLE.w * risks)[own & (TABLE.start < TABLE.time[i]) & (TABLE.time >= TABLE.time[i])].sum()
        for i in TABLE.index[own & TABLE.event & (TABLE.time <= 6)]
    )
    assert float(solver.survival(TABLE, [6])[1][row]) == pytest.approx(np.exp(-hazard * risks[row]))
    with pytest.raises(DataError, match="no stratum"):
        solver.survival(TABLE.assign(site="z"))
    with pytest.raises(DataError, match="'iv' in data row 1"):
        solver.predict(TABLE.assign(stage="IV"))


@pytest.mark.parametrize("as_covariates", [False, True])
def test_empty_cells_are_refused_unless_they_are_to_count_as_the_mean(as_covariates):
    gappy = TABLE[["age", "stage", *OUTCOME]].copy()
    gappy.loc[::9, "age"] = gappy.loc[::11, "stage"] = None
    given = (
        {"path": TABLE[["w"]], "labels": gappy, "covariates": ["age", "stage"]} if as_covariates else {"path": gappy}
    )
    with pytest.raises(DataError, match="impute='mean'"):
        fit(exact(), SurvivalDataModule(target=OUTCOME, **given))
    solver = fit(exact(), data := SurvivalDataModule(target=OUTCOME, impute="mean", **given))
    filled = CODED[["w"] * as_covariates + ["age", "stage_II", "stage_III"]].copy()
    filled.loc[::9, "age"] = filled.loc[::11, ["stage_II", "stage_III"]] = np.nan
    filled = filled.fillna(filled.mean())
    np.testing.assert_allclose(solver.coef, peer_fit(filled).params, atol=1e-4)
    np.testing.assert_allclose(solver.predict(data), filled.to_numpy() @ solver.coef.numpy(), atol=1e-6)


def test_standardising_gives_the_coefficients_of_coxnet_in_the_inputs_units():
    x, time, event = survival()
    x = x * np.geomspace(0.01, 100, 30)
    solver = fit(CoxLasso(0.05, standardize=True, tolerance=1e-7), SurvivalDataModule(x, (time, event)))
    peer = CoxnetSurvivalAnalysis(alphas=[0.05], l1_ratio=1, tol=1e-14).fit(x / x.std(0), Surv.from_arrays(event, time))
    np.testing.assert_allclose(solver.coef.numpy() * x.std(0), peer.coef_[:, 0], atol=1e-4)


def test_cross_validation_chooses_a_penalty_and_then_fits_all_rows():
    x, time, event = survival(60, 8)
    data, options = SurvivalDataModule(x, (time, np.ones(60))), {"path_length": 6, "tolerance": 1e-7}
    solver = fit(CoxLasso("cv", folds=60, **options), data)
    curve = solver.results()["cv.csv"].to_pandas()
    assert solver.chosen_regularization == curve.regularization[curve.deviance.idxmin()] < curve.regularization[0]
    np.testing.assert_allclose(
        solver.coef, fit(CoxLasso(solver.chosen_regularization, **options), data).coef, atol=1e-5
    )

    def log_likelihood(coef, rows):
        scores = x[rows] @ coef
        return (scores - np.log((time[rows] >= time[rows, None]) @ np.exp(scores))).sum()

    added, coxnet = 0, CoxnetSurvivalAnalysis(alphas=[curve.regularization[2]], l1_ratio=1, tol=1e-14)
    for others in (np.delete(np.arange(60), row) for row in range(60)):
        coef = coxnet.fit(x[others], Surv.from_arrays(np.ones(59, bool), time[others])).coef_[:, 0]
        added += log_likelihood(coef, np.arange(60)) - log_likelihood(coef, others)
    assert curve.deviance[2] == pytest.approx(-2 * added / 60, rel=1e-4)
    data = SurvivalDataModule(x, (time, event))
    one, two = (stepped(CoxLasso("cv", **options), data, 12, ranks).coef for ranks in (1, 2))
    np.testing.assert_allclose(one, two, atol=1e-6)


def test_the_estimator_takes_its_strata_from_the_frame():
    x = TABLE[["age", "stage", "site", "start"]]
    model = estimators.CoxLasso(0, ties="efron", strata="site", entry="start").fit(x, TABLE[OUTCOME])
    peer = peer_fit(CODED[["age", "stage_II", "stage_III"]], "site", "start")
    np.testing.assert_allclose(model.coef_, peer.params, rtol=1e-3)
    assert model.score(x, TABLE[OUTCOME]) > 0.6


def test_a_row_that_enters_after_its_time_is_named():
    with pytest.raises(DataError, match="data row 1 enters at"):
        SurvivalDataModule(TABLE.assign(start=TABLE.time), OUTCOME, entry="start").read_cohort()


def test_an_array_with_strata_and_entry_is_scored_as_it_was_given():
    x, outcome = CODED[["age", "stage_II", "start"]].assign(site=CODED.site.map(ord)), (CODED.time, CODED.event)
    named = fit(exact(), SurvivalDataModule(x, outcome, strata="site", entry="start"))
    model = fit(exact(), data := SurvivalDataModule(x.to_numpy(), outcome, strata=3, entry=2))
    for given in data, x.to_numpy(), x.to_numpy()[:, :2]:
        np.testing.assert_allclose(model.predict(given), named.predict(x))
    np.testing.assert_allclose(model.survival(x.to_numpy())[1], named.survival(x)[1])
    assert model.concordance(data) == pytest.approx(named.concordance(x, outcome))


def test_a_few_test_rows_are_read_by_the_fitted_levels():
    model = fit(exact(), SurvivalDataModule(TABLE[["age", "stage", *OUTCOME]], OUTCOME))
    few = TABLE[TABLE.event].drop_duplicates("stage")
    expected = concordance_index_censored(few.event, few.time, model.predict(few).numpy())[0]
    assert model.concordance(few, OUTCOME) == pytest.approx(expected)
