"""What a release has stored must read the same in every later one. Add to these values, and change none."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_kan.data import DataError, TableDataModule, convert
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.data.shards.order import BlockOrder

TABLE = pd.DataFrame({"a": [0.0, 2.0] * 4, "b": ["x", "y", None, "x"] * 2, "label": [0, 0, 1, 1] * 2})
X = torch.tensor([[-2.0, 1, 0], [2 / 3, 0, 1], [-2.0, 0, 0], [2 / 3, 1, 0]] * 2) * torch.tensor([0.75**0.5, 1, 1])
CSV = dict.fromkeys(("header", "delimiter", "encoding", "decimal", "date_format", "sheet"))
NUMERIC = {"kind": "number", "mean": [1.5], "scale": [0.75**0.5], "gaps": [], "single": False, "style": None}
STATE = {
    "format": 1,
    "features": [
        {"type": "Numeric", "fields": {"column": "a", **NUMERIC}},
        {"type": "OneHot", "fields": {"other": False, "categories": ["x", "y"], "column": "b"}},
    ],
    "targets": [{"type": "BinaryTarget", "fields": {"positive": "1", "negative": "0", "column": "label"}}],
    "columns": ["a", "b", "label"],
    "named": True,
    "csv": CSV,
    "split": {
        "column": None,
        "val_fraction": 0.5,
        "seed": 0,
        "fingerprint": "2bd2bc27cb43011407d55383ad45a8dc",
        "sketch": [-0.1026, 0.7404, -0.5423, 0.7404] * 2,
    },
    "id_column": None,
    "weight_column": None,
}
COLUMN = {"start": 0, "offset": [0.0], "scale": [1.0], "single": False, "style": None, "verbatim": False}
MANIFEST = {
    "format": 1,
    "dtype": "float32",
    "rows": 8,
    "shard_rows": 357913941,
    "named": True,
    "csv": CSV,
    "columns": [
        COLUMN | {"name": "a", "kind": "number", "categories": []},
        COLUMN | {"name": "b", "kind": "text", "categories": ["x", "y"], "offset": [], "scale": []},
        COLUMN | {"name": "label", "kind": "number", "categories": [], "start": 1},
    ],
    "checksums": [1150425564],
}
RECORDS = np.array(
    [([0, 0], [0]), ([2, 0], [1]), ([0, 1], [-1]), ([2, 1], [0])] * 2,
    [("values", "<f4", (2,)), ("codes", "<i4", (1,))],
)


def in_format_2(state):
    numeric, one_hot = state["features"]
    numeric = numeric | {"fields": numeric["fields"] | {"tailed": [], "reach": 1e4}}
    one_hot, target = (
        each
        | {"fields": each["fields"] | ({} if each["type"] == "NumericTarget" else {"missing": None, "exact": False})}
        for each in (one_hot, *state["targets"])
    )
    added = {"encoding": "standard", "standard": None, "profiles": None, "csv": CSV | {"missing": None}}
    added |= {"background": None, "split": state["split"] | {"group_column": None, "time_column": None}}
    return state | {"format": 2, "features": [numeric, one_hot], "targets": [target], **added}


def test_format_1_still_takes_a_typed_na_for_a_missing_cell():
    one_hot = {"type": "OneHot", "fields": {"other": False, "categories": ["", "x"], "column": "b"}}
    fitted = Preprocessing.from_state_dict(STATE | {"features": [one_hot]})
    assert fitted.transform(pd.DataFrame({"b": ["NA", None, "X"]})).tolist() == [[1, 0], [1, 0], [0, 1]]


def test_a_preprocessing_with_no_profiles_warns_of_what_its_encoders_show(caplog):
    Preprocessing.from_state_dict(STATE).transform(pd.DataFrame({"a": [np.nan] * 20, "b": "z"}))
    assert "Newly empty: 'a'" in caplog.text
    assert "Mostly unseen: 'b'" in caplog.text


def test_a_preprocessing_of_format_1_encodes_alike_and_finds_its_validation_rows():
    (data := TableDataModule(TABLE, seed=7)).load_state_dict({"preprocessing": STATE})
    assert data.preprocessing.state_dict() == in_format_2(STATE)
    torch.testing.assert_close(data.preprocessing.transform(TABLE), X)
    assert data.val_dataloader().dataset.rows.tolist() == [0, 1, 2, 6]


@pytest.mark.parametrize(
    ("kind", "fields", "outputs"),
    [
        ("ClassTarget", {"classes": ["p", "q", "r"], "written": ["P", "q", "r"]}, ["P", "q", "r"]),
        ("NumericTarget", {"style": None, "double": False}, ["label"]),
    ],
)
def test_the_other_targets_of_format_1_load(kind, fields, outputs):
    state = STATE | {"targets": [{"type": kind, "fields": {"column": "label", **fields}}]}
    loaded = Preprocessing.from_state_dict(state)
    assert (loaded.output_names, loaded.state_dict()) == (outputs, in_format_2(state))


def test_shards_are_written_in_format_2_and_read_in_format_1(tmp_path):
    convert(TABLE, tmp_path / "new")
    columns = [
        column
        | {"wide": False, "reads_as": None, "typed": True, "placeholders": {}, "empty": False}
        | {"gaps": [], "radius": radius}
        for column, radius in zip(MANIFEST["columns"], ([1.0], [], [0.5]), strict=True)
    ]
    added = {"format": 2, "columns": columns, "csv": CSV | {"missing": None}}
    added |= {"aside": [], "aside_checksums": [], "lies_in": None, "piece_rows": 0, "counts": []}
    assert json.loads((tmp_path / "new/shards.json").read_text()) == MANIFEST | added
    (old := tmp_path / "old").mkdir()
    (old / "shards.json").write_text(json.dumps(MANIFEST, sort_keys=True))
    np.save(old / "rows-00000.npy", RECORDS)
    torch.testing.assert_close(Preprocessing.from_state_dict(STATE).transform(old), X)


def test_shards_are_refused_on_a_machine_that_would_misread_them(tmp_path, monkeypatch):
    convert(TABLE, tmp_path)
    fitted = Preprocessing.from_state_dict(STATE)
    monkeypatch.setattr(sys, "byteorder", "big")
    with pytest.raises(DataError, match="big-endian"):
        fitted.transform(tmp_path)


def test_a_place_in_an_epoch_of_shards_means_the_same_rows():
    assert BlockOrder(200_000, 3072, (0, 1)).take(0, 5).tolist() == [84587, 91528, 2681, 46036, 188477]
