"""What the default KAN makes of ids, dates, ratios, thresholds, outliers and weights."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import KANClassifier, KANRegressor, TableDataModule
from lightning_kan.callbacks import BackgroundAUPR
from lightning_kan.data import convert
from lightning_kan.models import target_encoding
from tests import toys

pytestmark = pytest.mark.timeout(240)


def fitted(frame, kind=KANClassifier, steps=120, trainer=None, **options):
    torch.manual_seed(0)
    model, table = kind(members=2), TableDataModule(frame, "y", batch_size=256, **options)
    toys.trainer(**{"max_steps": steps, "check_val_every_n_epoch": 100} | (trainer or {})).fit(model, table)
    return model, table


def ids(n, seed, levels=800):
    """Ids that look like numbers, each with odds of its own; and those true odds."""
    random = np.random.default_rng(seed)
    level = random.integers(levels, size=n)
    odds = np.random.default_rng(9).normal(-1, 2, levels)[level]
    columns = {"id": (level * 7).astype(str), "noise": random.integers(3000, size=n).astype(str)}
    return pd.DataFrame(columns | {"y": odds + random.logistic(size=n) > 0}), odds


def training_rows(table):
    rows = table.train_dataloader().dataset
    return rows.__getitems__(range(len(rows)))


@pytest.mark.parametrize("source", ["frame", "shards", "bf16-true"])
def test_ids_are_learnt_and_an_unseen_one_gets_the_usual_odds(tmp_path, source):
    (rows, _), (new, odds) = ids(12000, 0), ids(3000, 1)
    if source == "shards":
        convert(rows, rows := tmp_path / "shards", dtype="float16")
    scoring = BackgroundAUPR()
    options = {"precision": source, "callbacks": [scoring], "check_val_every_n_epoch": 1} if "16" in source else {}
    model, _ = fitted(rows, trainer=options)
    best = average_precision_score(new.y, odds)
    assert average_precision_score(new.y, model.predict_proba(new)) > best - 0.06
    assert all(result.metrics["val/aupr"] > best - 0.15 for result in scoring.results)
    assert model.predict_proba(new.assign(id="new")).mean() == pytest.approx(new.y.mean(), abs=0.1)


def test_the_statistics_are_those_of_a_group_by():
    rows, _ = ids(4000, 0, 100)
    model, table = fitted(rows.assign(w=np.arange(4000) % 3 + 1.0), steps=1, sample_weight="w")
    (x, y, weights), derive, plan = training_rows(table), model.network.derive.eval(), model._plan
    frame = pd.DataFrame({"id": x[:, 0], "rows": weights, "sum": weights * (y - plan.means[0]) / plan.spreads[0]})
    sums, prior = frame.groupby("id").transform("sum"), derive.tables["priors"][0].item()
    expected = np.column_stack([sums["sum"] / (sums.rows + prior), np.log1p(sums.rows)])
    np.testing.assert_allclose(derive(x)[0][:, :2], expected, atol=1e-5)
    assert prior < 4 < 20 < derive.tables["priors"][1]  # The second column is noise.


@pytest.mark.parametrize("with_folds", [True, False])
def test_no_row_sees_its_own_label(with_folds):
    rows, _ = ids(3000, 0, 300)
    model, table = fitted(rows.assign(y=rows.y ^ (rows.id.str[-1] == rows.noise.str[-1])), steps=1)
    (x, y), derive = training_rows(table), model.network.derive.train()
    x[:, -1] *= with_folds

    def seen(labels):
        target_encoding.recount_tables(derive, lambda: [(x, labels[:, None], torch.ones(len(x)))])
        torch.manual_seed(0)
        return derive(x)[0]

    for row in range(0, 400, 40):
        differs = (seen(y) != seen(torch.where(torch.arange(len(y)) == row, 1 - y, y))).any(1)
        assert not differs[row]
        assert differs.any()


def test_ids_with_no_signal_cost_next_to_nothing():
    def table(n, seed):
        random = np.random.default_rng(seed)
        size = random.normal(size=n)
        others = {"row": [f"{seed}-{row}" for row in range(n)], "id": random.integers(400, size=n).astype(str)}
        return pd.DataFrame({"size": size, **others, "y": 2 * size + random.logistic(size=n) > 2})

    (model, data), new = fitted(table(8000, 0)), table(4000, 1)
    assert data.preprocessing.features[1].categories == []
    assert model.network.levels is None
    assert roc_auc_score(new.y, model.predict_proba(new)) > roc_auc_score(new.y, new["size"]) - 0.006


def test_a_level_learns_a_slope_of_its_own_and_a_pair_its_own_odds():
    def table(n, seed):
        random, fixed = np.random.default_rng(seed), np.random.default_rng(9)
        shop, a, b, size = *random.integers([100, 20, 20], size=(n, 3)).T, random.normal(size=n)
        odds = 2 * fixed.choice([-1, 1], 100)[shop] * size + 2 * fixed.choice([-1, 1], (20, 20))[a, b]
        texts = {"shop": shop.astype(str), "a": a.astype(str), "b": b.astype(str)}
        return pd.DataFrame(texts | {"size": size, "y": odds + random.logistic(size=n) > 0}), odds

    (model, _), (new, odds) = fitted(table(16000, 0)[0], steps=250), table(3000, 1)
    assert (1, 2) in model._plan.derived.pairs
    assert roc_auc_score(new.y, model.predict_proba(new)) > roc_auc_score(new.y, odds) - 0.04


def test_a_number_is_measured_against_its_categorys_usual_value():
    def table(n, seed):
        random = np.random.default_rng(seed)
        product, odd = random.integers(300, size=n), random.random(n) < 0.1
        price = np.random.default_rng(9).lognormal(3, 2, 300)[product] * random.lognormal(0, 0.1, n)
        price *= np.where(odd, random.choice([0.4, 2.5], n), 1)
        return pd.DataFrame({"product": product.astype(str), "price": price, "y": odd})

    (model, _), new = fitted(table(6000, 0)), table(2000, 1)
    assert average_precision_score(new.y, model.predict_proba(new)) > 0.9


def test_too_many_pairs_of_levels_keep_the_tables_bounded(monkeypatch):
    monkeypatch.setattr(target_encoding, "_MOST_KEYS", 100)
    a, b = np.random.default_rng(0).integers(30, size=(2, 5000))
    model, _ = fitted(pd.DataFrame({"a": a.astype(str), "b": b.astype(str), "y": (a + b) % 2}), steps=1)
    assert len(model.network.derive.tables["keys"]) <= 101


def hourly(start, days):
    when = pd.date_range(start, periods=days * 24, freq="h")
    growth = (when - pd.Timestamp("2023-01-01")).days / 20
    truth = 10 * when.hour.isin([8, 17]) * (when.day_of_week < 5) + 4 * (when.day_of_week == 6) + growth
    return pd.DataFrame({"when": when, "y": truth})


def test_a_timestamp_gives_its_cycles_its_days_and_a_trend_that_levels_off():
    rows, later = hourly("2023-01-01", 200), hourly("2023-07-20", 14)
    storm = rows.when.dt.day_of_year == 100
    rows["y"] += np.random.default_rng(0).normal(0, 0.5, len(rows)) - 6 * storm
    model, _ = fitted(rows, KANRegressor, steps=300)
    errors = model.predict(rows).numpy() - rows.y
    assert errors.std() < 0.75
    assert abs(errors[storm].mean()) < 1
    assert np.sqrt(np.mean((model.predict(later).numpy() - later.y) ** 2)) < 1.3
    far = model.predict(later.assign(when=later.when + pd.Timedelta(weeks=5200))).numpy()
    assert np.sqrt(np.mean((far - later.y) ** 2)) < 1.3


def test_a_dates_parts_are_the_calendars():
    when = pd.Series(pd.to_datetime(np.random.default_rng(0).integers(-(10**8), 10**8, 300), unit="s"))
    model, table = fitted(pd.DataFrame({"when": when, "y": np.arange(300) % 2}), steps=1)
    numbers, codes = model.network.derive.read(table.preprocessing.transform(when.to_frame("when")))
    assert codes[:, 1:].T.tolist() == [[*when.dt.day_of_week + 1], [*when.dt.hour + 1]]
    np.testing.assert_allclose(numbers[:, 2], np.sin(2 * np.pi * (when.dt.day_of_year - 1) / 365.25), atol=0.02)


@pytest.mark.parametrize("rule", ["threshold", "ratio", "equality"])
def test_a_sharp_rule_is_learnt(rule):
    def table(n, seed):
        random = np.random.default_rng(seed)
        a, b = random.lognormal(3, 2, (2, n)).round(2) + 1
        b = np.where(same := random.random(n) < 0.2, a, b)
        return pd.DataFrame(
            {"a": a, "b": b, "y": {"threshold": a > 31.7, "ratio": a > 1.7 * b, "equality": same}[rule]}
        )

    (model, _), new = fitted(table(4000, 0)), table(4000, 1)
    assert np.mean((model.predict_proba(new).numpy() > 0.5) != new.y) < (0.002 if rule == "threshold" else 0.015)


def test_noise_gets_no_derived_columns():
    random = np.random.default_rng(0)
    model, _ = fitted(pd.DataFrame(random.normal(size=(3000, 6))).assign(y=random.random(3000) < 0.3), steps=1)
    assert model._plan.derived.width == 6
    assert model._plan.signal < 0.03


def test_a_loaders_own_outliers_and_rows_of_weight_0_do_no_harm():
    x = torch.randn(1000, 140)
    y, weights = 2 * x[:, 0], (torch.arange(1000) >= 100).float()
    x[:100], y[:100], x[100:106, 0] = -9999, 1e30, 1e12
    rows = DataLoader(TensorDataset(x, y, weights), 128, shuffle=True)
    toys.trainer(max_steps=80).fit(model := KANRegressor(members=1), rows)
    new = torch.randn(500, 140)
    assert (model.predict(new) - 2 * new[:, 0]).square().mean().sqrt() < 1.2


def test_rows_that_the_table_gave_before_it_knew_the_model_are_scored_alike(caplog):
    rows = hourly("2023-01-01", 30).assign(code=(np.arange(720) % 5).astype(str), size=np.arange(720) ** 0.5)
    rows.loc[::7, "size"] = np.nan
    table = TableDataModule(rows, "y", task="regression")
    early = table.preprocessing.transform(rows)
    toys.trainer(max_steps=10).fit(model := KANRegressor(members=1), table)
    assert early.shape[1] != table.preprocessing.width
    caplog.clear()
    torch.testing.assert_close(model.eval()(early).double(), model.predict(rows), atol=1e-3, rtol=0)
    assert not caplog.records


def test_a_resume_counts_the_folds_again_and_a_checkpoint_holds_the_totals(tmp_path):
    rows, _ = ids(2000, 0, 100)
    table = TableDataModule(rows, "y")
    (trainer := toys.trainer(max_steps=3)).fit(first := KANClassifier(members=1), table)
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    loaded = KANClassifier.load_from_checkpoint(path, weights_only=True)
    assert torch.equal(loaded.predict_proba(rows), first.predict_proba(rows))

    class Watching(KANClassifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.folds = self.network.derive.tables["folds"]

    toys.trainer(max_steps=5).fit(resumed := Watching(), TableDataModule(rows, "y"), ckpt_path=path)
    torch.testing.assert_close(resumed.folds.sum(2), first.network.derive.tables["totals"])
