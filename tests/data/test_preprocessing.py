import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lightning_kan.data import DataError, TableDataModule
from lightning_kan.data.preprocessing import Preprocessing

N = 200


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 90, N),
            "weight": np.where(rng.random(N) < 0.2, np.nan, rng.normal(1e4, 1, N)).astype(np.float32),
            "code": rng.choice(["007", "12", "a1", "b2", "c3"], N),
            "member": rng.random(N) < 0.5,
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 10**8, N), "s"),
            "label": rng.integers(0, 2, N),
            "split": ["train", "train", "val", "test"] * (N // 4),
        }
    )


def fitted(frame, **options):
    return TableDataModule(frame, "label", "split", **options).preprocessing


def with_columns(frame, **columns):
    return frame[["label", "split"]].assign(**columns)


def test_matches_scikit_learn_fitted_on_the_training_rows(frame):
    train = frame.split == "train"
    numbers = frame[["age", "weight"]].assign(seen=frame.seen.astype("int64")).astype(float)
    scaled = np.nan_to_num(StandardScaler().fit(numbers[train]).transform(numbers))
    one_hot = OneHotEncoder(sparse_output=False).fit_transform(frame[["code", "member"]])
    expected = np.column_stack([scaled[:, :2], frame.weight.isna(), one_hot, scaled[:, 2]])

    preprocessing = fitted(frame)

    np.testing.assert_allclose(preprocessing.transform(frame), expected, atol=1e-6)
    assert preprocessing.width == 11
    assert preprocessing.feature_names[:4] == ["age", "weight", "weight is missing", "code=007"]
    assert preprocessing.target_names == ["label"]


def test_wide_and_narrow_features_land_in_their_own_columns(frame):
    numbers = pd.DataFrame(np.random.default_rng(1).normal(size=(N, 40))).add_prefix("n")
    words = pd.Series([f"w{i // 4 % 25:02}" for i in range(N)])
    table = with_columns(frame, **numbers.iloc[:, :19], word=words, **numbers.iloc[:, 19:])
    scaled = StandardScaler().fit(numbers[frame.split == "train"]).transform(numbers)
    expected = np.column_stack([scaled[:, :19], pd.get_dummies(words), scaled[:, 19:]])
    np.testing.assert_allclose(fitted(table).transform(table), expected, atol=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e12), (1e300, 0), (1e-300, 0), (1e-6, 1)])
def test_any_scale_and_offset_give_the_same_input(frame, scale, offset):
    plain, moved = with_columns(frame, a=frame.age), with_columns(frame, a=frame.age * scale + offset)
    torch.testing.assert_close(fitted(moved).transform(moved), fitted(plain).transform(plain), atol=1e-4, rtol=0)


def test_what_training_never_saw_stays_harmless(frame):
    table = with_columns(frame, constant=0.1, empty=np.nan, age=frame.age)
    new = pd.DataFrame({"constant": [1e9, 0.1], "empty": ["word", None], "age": [1e200, np.nan]})
    assert fitted(table).transform(new).tolist() == [[0, 0, 1e4], [0, 0, 0]]


def test_csv_and_parquet_give_the_same_input(frame, tmp_path):
    frame.to_parquet(tmp_path / "t.parquet")
    preprocessing = fitted(tmp_path / "t.parquet")
    expected = preprocessing.transform(tmp_path / "t.parquet")
    digits = frame.code.str.isdigit()
    new = frame[digits].drop(columns=["label", "split"]).assign(extra="x").iloc[:, ::-1].rename(columns=str.upper)
    new.to_csv(tmp_path / "t.csv", index=False)
    assert torch.equal(preprocessing.transform(tmp_path / "t.csv"), expected[digits.tolist()])


def test_one_row_of_one_column(frame, tmp_path):
    preprocessing = fitted(with_columns(frame, city=["New York", "Oslo", "Oslo"] * 66 + ["Oslo"] * 2))
    (tmp_path / "t.csv").write_text("city\nNew York\n")
    assert preprocessing.transform(tmp_path / "t.csv").tolist() == [[1, 0]]


def test_unseen_categories_are_all_zeros(frame):
    preprocessing = fitted(with_columns(frame, code=frame.code))
    assert preprocessing.transform(pd.DataFrame({"code": ["zz", None, "A1"]})).sum(dim=1).tolist() == [0, 0, 1]


def test_one_hot_width_is_bounded(frame):
    table = with_columns(frame, word=["common"] * 120 + [f"w{i}" for i in range(N - 120)])
    preprocessing = fitted(table, max_categories=8)
    assert preprocessing.feature_names == ["word=common", "word is other"]
    assert preprocessing.transform(pd.DataFrame({"word": ["new", "common"]})).tolist() == [[0, 1], [1, 0]]


def test_numbers_as_categories(frame):
    rooms = np.arange(N) % 3
    table = with_columns(frame, a=rooms, b=pd.Categorical(rooms), c=rooms.astype(str))
    names = fitted(table, text_columns="a").feature_names
    assert names == [f"{column}={value}" for column in "abc" for value in range(3)]


@pytest.mark.parametrize(
    "store",
    [pd.arrays.SparseArray, lambda a: a.astype(str), lambda a: [str(int(v)) if v == v else "?" for v in a * 2]],
    ids=["sparse", "text", "text with question marks"],
)
def test_numbers_stored_oddly_stay_numbers(frame, store):
    values = np.resize([0.5, 1, 4, np.nan, 2], N)
    plain, odd = with_columns(frame, a=values), with_columns(frame, a=store(values))
    torch.testing.assert_close(fitted(odd).transform(odd), fitted(plain).transform(plain))


def test_a_frequent_placeholder_does_not_make_numbers_text(frame):
    table = with_columns(frame, age=frame.age.astype(object).mask(np.arange(N) > 80, "unknown"))
    with pytest.raises(DataError, match=r"'age'.*row 82 has 'unknown'"):
        fitted(table)


def test_list_column_is_a_vector(frame, tmp_path):
    vectors = np.random.default_rng(1).normal(size=(N, 3))
    lists = [None, *vectors[1:].tolist()]
    pq.write_table(pa.table({"v": lists, "label": frame.label, "split": frame.split}), tmp_path / "t.parquet")
    vectors[0] = np.nan
    scaled = StandardScaler().fit(vectors[frame.split == "train"]).transform(vectors)

    preprocessing = fitted(tmp_path / "t.parquet")

    expected = np.hstack([np.nan_to_num(scaled), np.isnan(vectors)])
    np.testing.assert_allclose(preprocessing.transform(tmp_path / "t.parquet"), expected, atol=1e-6)
    with pytest.raises(DataError, match="'v' has 4 values in data row 1, not 3"):
        preprocessing.transform(pa.table({"v": [[1, 2, 3, 4]]}))


def test_a_missing_column_is_named(frame):
    with pytest.raises(DataError, match="lacks the training column 'weight'; did you mean 'wieght'"):
        fitted(frame).transform(frame.rename(columns={"weight": "wieght"}))
    cased = with_columns(frame, a=frame.age, A=frame.weight)
    with pytest.raises(DataError, match="lacks the training column 'A'"):
        fitted(cased).transform(cased.drop(columns="A"))


def test_columns_without_names_match_by_position():
    x = np.random.default_rng(0).normal(size=(N, 3))
    labelled = np.column_stack([np.arange(N) % 2, x])
    preprocessing = TableDataModule(labelled, 0).preprocessing
    expected = preprocessing.transform(labelled)
    assert torch.equal(preprocessing.transform(x), expected)
    assert torch.equal(preprocessing.transform(pd.DataFrame(x, columns=["a", "b", "c"])), expected)
    with pytest.raises(DataError, match=r"has 2 columns.*give 3 or 4"):
        preprocessing.transform(x[:, :2])


def test_state_loads_with_weights_only(frame, tmp_path):
    preprocessing = fitted(frame, max_categories=3)
    torch.save(preprocessing.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    loaded = Preprocessing.from_state_dict(state)
    assert (loaded, loaded.split) == (preprocessing, preprocessing.split)
    assert torch.equal(loaded.transform(frame), preprocessing.transform(frame))
    with pytest.raises(DataError, match=r"format 99.*upgrade"):
        Preprocessing.from_state_dict(state | {"format": 99})
    with pytest.raises(DataError, match=r"no format among \['preprocessing'\]"):
        Preprocessing.from_state_dict({"preprocessing": state})


def labels_of(values, preprocessing=None, **options):
    data = TableDataModule(pd.DataFrame({"a": range(4 * len(values)), "label": values * 4}), "label", **options)
    if preprocessing is not None:
        data.preprocessing = preprocessing
    return data.test_dataloader().dataset.y[: len(values)].nan_to_num(-1).tolist(), data.preprocessing


@pytest.mark.parametrize(
    ("values", "positive_label", "expected"),
    [
        ([1, 1, 0], None, [1, 1, 0]),
        ([1.0, np.nan, -1.0], None, [1, -1, 0]),
        ([True, True, False], None, [1, 1, 0]),
        (["Yes", " yes", "NO", ""], None, [1, 1, 0, -1]),
        (["fraud", "ok", "ok"], None, [1, 0, 0]),
        (["fraud", "ok", "ok"], "OK", [0, 1, 1]),
        ([1, 1, 2], "1", [1, 1, 0]),
        (["yes", "no"], False, [0, 1]),
    ],
)
def test_label_encodings(values, positive_label, expected):
    assert labels_of(values, positive_label=positive_label)[0] == expected


def test_the_positive_class_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "lightning_kan"):
        labels_of(["ok", "ok", "Fraud"], labels_of(["Fraud", "ok", "ok"])[1])
    assert caplog.text.count("'Fraud' is positive") == 1


def test_labels_at_test_time():
    preprocessing = labels_of([False, True], positive_label=False)[1]
    assert labels_of([0, 1], preprocessing)[0] == [1, 0]
    with pytest.raises(DataError, match="unknown labels 'Maybe'"):
        labels_of(["true", "Maybe"], preprocessing)
    with pytest.raises(DataError, match="unknown labels '-1'"):
        labels_of([-1, 0, 1], labels_of([0, 1])[1])


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["a", "b", "c"], {"positive_label": "a"}, "3 classes .'a', 'b', 'c'."),
        (["a", None], {}, "only one class, 'a',"),
        ([None, None], {}, "no labels"),
        (["a", "b"], {"positive_label": "c"}, "positive_label 'c'.*'a', 'b'"),
    ],
)
def test_label_mistakes(values, options, message):
    with pytest.raises(DataError, match=message):
        labels_of(values, **options)
