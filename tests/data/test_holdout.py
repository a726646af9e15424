"""Splits by group and by time."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan.data import DataError, convert
from lightning_kan.models import fused
from lightning_kan.models.target_encoding import recount_tables
from tests import toys

N = 3000
BY_GROUP, BY_TIME = {"group_column": "customer"}, {"time_column": "when"}


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    customer = random.integers(300, size=N)
    days = (customer + random.integers(60, size=N)).astype("timedelta64[D]")
    columns = {"customer": [f"c{n}" for n in customer], "when": np.datetime64("2024-01-01") + days}
    columns |= {"shop": [f"s{n}" for n in random.integers(40, size=N)], "a": random.normal(size=N)}
    return pd.DataFrame(columns | {"y": customer % 5 == 0})


def parts(table):
    return [rows().rows.numpy() for rows in (table.encoded_train_rows, table.encoded_val_rows)]


@pytest.mark.parametrize("form", ["frame", "streamed", "shards"])
@pytest.mark.parametrize("keys", [("customer", None), (None, "when"), ("customer", "when")], ids=str)
def test_no_group_spans_two_parts_and_validation_is_latest(frame, keys, form, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    frame.to_csv(source := tmp_path / "t.csv", index=False)
    source = {"frame": frame, "streamed": source}.get(form, tmp_path / "shards")
    if form == "shards":
        convert(frame, source)
    options = {"stream": form == "streamed"}
    table = TableDataModule(source, "y", group_column=keys[0], time_column=keys[1], **options)
    train, val = (frame.iloc[rows] for rows in parts(table))
    assert 0.08 * N < len(val) < 0.2 * N
    assert train.y.any()
    assert (len(train) + len(val) == N) == (None in keys)
    assert bool({*train.customer} & {*val.customer}) == (keys[0] is None)
    assert (train.when.max() < val.when.min()) == (keys[1] is not None)
    assert ("customer" in [each.column for each in table.preprocessing.features]) == (keys[0] is None)
    (again := TableDataModule(source, **options)).load_state_dict(table.state_dict())
    assert np.array_equal(again.encoded_val_rows().rows, val.index)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"group_column": "customer", "split_column": "split"}, "are of one group"),
        ({}, {"time_column": "when", "split_column": "split"}, "earlier than a training row"),
        ({}, {"time_column": "shop"}, "neither dates nor numbers"),
        ({"when": [None, *range(N - 1)]}, {"time_column": "when"}, "empty in data row 1"),
        ({"when": 5}, {"time_column": "when"}, "only one value"),
        ({"customer": "c"}, {"group_column": "customer"}, "only one group"),
    ],
)
def test_a_split_that_cannot_be_honest_is_refused(frame, change, options, message):
    with pytest.raises(DataError, match=message):
        parts(TableDataModule(frame.assign(split=np.resize(["train", "val"], N), **change), "y", **options))


@pytest.mark.parametrize("keys", [{}, {"group_column": "customer"}, {"time_column": "when"}], ids=str)
def test_folds_test_each_row_once_and_respect_the_keys(frame, keys):
    table, tested = TableDataModule(frame.assign(y=frame.a > 1), "y", **keys), []
    for fold in (table.with_test_fold(number, 3) for number in range(3)):
        seen, test = frame.iloc[np.concatenate(parts(fold))], frame.iloc[fold.encoded_test_rows().rows.numpy()]
        assert not {*seen.index} & {*test.index}
        assert (seen.when.max() < test.when.min()) == ("time_column" in keys)
        assert bool({*seen.customer} & {*test.customer}) != ("group_column" in keys)
        tested += [*test.index]
    assert len(tested) == len({*tested}) == pytest.approx(N * (0.75 if "time_column" in keys else 1), abs=15)


@pytest.mark.parametrize("keys", [BY_GROUP, BY_TIME, BY_GROUP | BY_TIME], ids=str)
def test_no_label_of_the_same_customer_or_of_a_later_row_reaches_a_rows_statistics(frame, keys):
    model, table = KANClassifier([4], dropout=0.0), TableDataModule(frame.assign(y=frame.a > 1), "y", **keys)
    toys.trainer(max_steps=1).fit(model, table)
    rows, derive = table.encoded_train_rows(), model.train().network.derive
    (x, _), train = rows.__getitems__(range(len(rows))), frame.iloc[rows.rows.numpy()].reset_index()
    one = train.sort_values("when").iloc[len(train) // 2]
    forbidden = ((train.customer == one.customer) & ("group_column" in keys)) | (
        (train.when >= one.when) & ("time_column" in keys)
    )
    found = []
    for changed in (forbidden & False, forbidden, ~forbidden):
        flipped = rows.rows[changed.to_numpy().copy()]
        rows.y[flipped] = 1 - rows.y[flipped]
        from_rows = [(x, rows.y[rows.rows, None], torch.ones(len(x)))]
        recount_tables(derive, lambda from_rows=from_rows: from_rows)
        torch.manual_seed(0)
        with torch.no_grad():
            copies = x[[one.name] * 20]
            found.append([derive(copies)[0], fused.outputs(model.network, copies)])
    torch.testing.assert_close(found[1], found[0])
    assert not any(map(torch.allclose, found[2], found[0]))


@pytest.mark.parametrize("option", ["val_path", "test_path"])
def test_a_table_of_held_out_rows_must_be_apart_too(frame, option):
    with pytest.raises(DataError, match="groups with the training rows"):
        TableDataModule(frame[:2000], "y", group_column="customer", **{option: frame[2000:]}).encoded_train_rows()
    with pytest.raises(DataError, match="is earlier than a training row"):
        TableDataModule(frame[:2000], "y", time_column="when", **{option: frame[2000:]}).encoded_train_rows()
    late = frame.when >= "2024-10-01"
    assert TableDataModule(frame[~late], "y", time_column="when", **{option: frame[late]}).preprocessing.width


def test_a_trained_table_cannot_be_split_anew_by_group(frame):
    grouped = TableDataModule(frame, "y", group_column="customer")
    grouped.preprocessing = TableDataModule(frame, "y").preprocessing
    with pytest.raises(DataError, match="another group_column"):
        grouped.encoded_train_rows()


def test_groups_that_differ_in_case_are_apart_on_request(frame):
    frame = frame.assign(customer=["aB3", "Ab3"] * (N // 2), part=["train", "val"] * (N // 2))
    assert len(parts(TableDataModule(frame, "y", "part", group_column="customer", merge_spellings=False))[1]) == N // 2


@pytest.mark.parametrize("spellings", [["aB3", " Ab3"], ["1", "1.0"]])
def test_groups_are_spelt_as_categories_are(frame, spellings):
    frame = frame.assign(customer=spellings * (N // 2), part=["train", "val"] * (N // 2))
    with pytest.raises(DataError, match="are of one group"):
        parts(TableDataModule(frame, "y", "part", group_column="customer"))


def test_every_fold_has_the_same_positive_class(frame):
    pets = np.where(np.arange(N) < 0.45 * N, "cat", "dog")
    pets[::10] = np.where(pets[::10] == "cat", "dog", "cat")
    table = TableDataModule(frame.assign(y=pets, when=np.arange(N))[["when", "a", "y"]], "y", time_column="when")
    assert {table.with_test_fold(number, 9).preprocessing.targets[0].positive for number in (0, 8)} == {"cat"}
