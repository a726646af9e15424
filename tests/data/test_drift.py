"""The one warning for columns that no longer look like training's."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan.data import convert
from lightning_kan.data.preprocessing import Preprocessing


def table(seed, n=600):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "heavy": random.lognormal(0, 2, n),
            "mostly_0": random.uniform(1, 9, n) * (random.random(n) < 0.2),
            "share": random.integers(1, 30, n) / 100,
            "shrunk": random.normal(size=n),
            "gaps": np.where(random.random(n) < 0.6, np.nan, random.normal(size=n)),
            "colour": random.choice(["red", "green"], n),
            "shop": [f"s{i}" for i in random.integers(150, size=n)],
            "kind": random.choice(["a", "b"], n),
            "key": [f"k{seed}-{i}" for i in range(n)],
            "day": pd.Timestamp(f"{2000 + 20 * seed}-01-01") + pd.to_timedelta(np.arange(n), "h"),
            "label": np.arange(n) % 2,
        }
    )


def drifted(rows):
    scaled = {"heavy": rows.heavy * 1000, "mostly_0": rows.mostly_0 * 1000, "shrunk": rows.shrunk / 1000}
    return rows.assign(**scaled, share=rows.share * 100, gaps=np.nan, colour=None, shop="new " + rows.shop)


@pytest.fixture(params=["standard", "lookup", "from shards"])
def fitted(request, tmp_path):
    source = table(0)
    if request.param == "from shards":
        convert(source, source := tmp_path / "training", dtype="float16")
    data = TableDataModule(source, "label", max_categories=8)
    if request.param == "lookup":
        data.bind(KANClassifier())
    return Preprocessing.from_state_dict(data.preprocessing.state_dict())


def warnings_of(caplog, fitted, source, loader=None):
    caplog.clear()
    if loader is None:
        fitted.transform(source)
    else:
        (data := TableDataModule(source)).preprocessing = fitted
        list(getattr(data, loader)())
    return [record.message for record in caplog.records if "no longer looks" in record.message]


def test_one_warning_names_the_columns_however_the_table_is_read(fitted, tmp_path, caplog, small_pieces):
    rows = drifted(table(1, 300))
    convert(rows, shards := tmp_path / "shards")
    for way in (rows,), (rows, "test_dataloader"), (shards, "predict_dataloader"), (shards, "val_dataloader"):
        (message,) = warnings_of(caplog, fitted, *way)
        far, rest = message.split("Newly empty")
        named = [[name for name in rows if f"'{name}'" in part] for part in (far, *rest.split("Mostly unseen"))]
        assert named == [["heavy", "mostly_0", "share", "shrunk"], ["gaps", "colour"], ["shop"]]


def test_more_of_the_same_and_small_batches_raise_no_alarm(fitted, tmp_path, caplog):
    rows = table(1, 300)
    convert(rows, shards := tmp_path / "shards", dtype="float16")
    assert not warnings_of(caplog, fitted, shards, "test_dataloader")
    for batch in (rows, rows[:12], rows[40:72], drifted(rows)[:1], drifted(rows)[:8]):
        assert not warnings_of(caplog, fitted, batch)


def test_a_percent_sign_that_was_dropped_is_noticed(tmp_path, caplog):
    rows = pd.DataFrame({"rate": [f"{5 + i % 20}%" for i in range(100)], "label": [0, 1] * 50})
    rows.to_csv(tmp_path / "t.csv", index=False)
    fitted = TableDataModule(tmp_path / "t.csv", "label").preprocessing
    (message,) = warnings_of(caplog, fitted, rows.assign(rate=rows.rate.str.rstrip("%")))
    assert "Far out of range: 'rate' (such as 5, where training had mostly 0.0" in message


def test_a_sparse_matrix_is_checked_too(caplog):
    x = scipy.sparse.random_array((400, 3), density=0.5, rng=0, format="csr")
    fitted = TableDataModule(x, np.arange(400) % 2).preprocessing
    assert not warnings_of(caplog, fitted, x)
    (message,) = warnings_of(caplog, fitted, x @ scipy.sparse.diags_array([1.0, 1000.0, 1.0]))
    assert [name for name in ("x0", "x1", "x2") if f"'{name}'" in message] == ["x1"]
