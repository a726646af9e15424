"""What a release has stored opens whole, with the same results, in every later one. A newer format is refused."""

import json
import pydoc
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from lightning_kan import CheckpointError, KANClassifier, TableDataModule, solvers
from lightning_kan._core import checkpoint
from lightning_kan.cli.choice import MODELS
from lightning_kan.data import DataError, MatrixDataModule
from lightning_kan.data.io import manifest
from tests import toys
from tests.promises.samples import STEPS, STORED, names_in
from tests.solvers import cases

pytestmark = [pytest.mark.timeout(240), pytest.mark.filterwarnings("ignore::lightning_kan.solvers.ConvergenceWarning")]

PRESENT = STORED / f"format-{checkpoint.FORMAT}"
SAMPLES = sorted(path.parent for path in STORED.glob("*/*/last.ckpt"))


def named(path):
    return f"{path.parent.name}/{path.name}"


each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=named)


@pytest.fixture
def beside(tmp_path, monkeypatch):
    """Work in a copy of a sample's format, and return the sample's name there."""

    def enter(sample):
        monkeypatch.chdir(shutil.copytree(sample.parent, tmp_path / "copy"))
        return sample.name

    return enter


def class_of(sample):
    return pydoc.locate(torch.load(sample / "last.ckpt", weights_only=True)["lightning_kan"]["class"])


def test_every_model_and_format_has_a_sample():
    assert {class_of(sample) for sample in SAMPLES if sample.parent == PRESENT} == set(MODELS.values())
    assert len(list(STORED.iterdir())) == checkpoint.FORMAT
    assert {json.loads(path.read_text())["format"] for path in STORED.glob("*/*/shards.json")} == {
        *range(1, manifest.FORMAT + 1)
    }


def test_the_samples_hold_every_kind_of_column():
    plans = [torch.load(path, weights_only=True)["lightning_kan"].get("plan") for path in PRESENT.glob("*/last.ckpt")]
    for part in ("columns", "derived"):
        layouts = [plan[part] for plan in plans if plan and plan[part]]
        assert {kind for layout in layouts for kind, columns in layout.items() if columns} == layouts[0].keys()


@each_sample
def test_a_checkpoint_gives_the_same_results(sample, beside):
    name, model = beside(sample), class_of(sample).load_from_checkpoint(sample / "last.ckpt")
    compared = [*sample.glob("*.npy"), *sample.glob("*.csv")]
    assert compared
    for path in compared:
        if path.name == "scores.csv":
            source = yaml.safe_load((sample / "config.yaml").read_text())["data"]["path"]
            toys.program(f"predict --ckpt_path {name}/last.ckpt --data.path {source} --out new.csv")
            pd.testing.assert_frame_equal(pd.read_csv("new.csv"), pd.read_csv(path), rtol=1e-4, atol=1e-5)
        elif path.suffix == ".csv":
            pd.testing.assert_frame_equal(model.results()[path.name].to_pandas(), pd.read_csv(path))
        else:
            np.testing.assert_array_equal(model.results()[path.name], np.load(path))


@each_sample
def test_a_fit_resumes_from_its_checkpoint_and_config(sample, beside):
    name, kind = beside(sample), class_of(sample)
    toys.program(f"fit --config {name}/config.yaml --ckpt_path {name}/last.ckpt --trainer.max_steps {STEPS + 2}")
    before, after = (torch.load(f"{folder}/last.ckpt", weights_only=True) for folder in (name, "run"))
    assert after["global_step"] == STEPS + 2
    assert set(json.loads((sample / "names.json").read_text())) <= set(names_in(Path("run")))
    assert before["hyper_parameters"].items() <= after["hyper_parameters"].items()
    if issubclass(kind, solvers.Solver):
        old, new = (kind.load_from_checkpoint(f"{folder}/last.ckpt") for folder in (name, "run"))
        assert new.history[:STEPS] == old.history
        assert new.objective < old.objective
    else:
        assert {int(state["step"]) for state in after["optimizer_states"][0]["state"].values()} == {STEPS + 2}


@pytest.mark.parametrize("folder", sorted(path.parent for path in STORED.glob("*/*/shards.json")), ids=named)
def test_shards_hold_their_table(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    table = pd.read_csv(folder.parent / "table.csv", dtype={"id": str}).drop(columns=["kind", "other", "price"])
    table["day"] = pd.to_datetime(table["day"])
    stored, direct = TableDataModule(folder, "label"), TableDataModule(table, "label", id_column="id")
    assert stored.preprocessing.feature_names == direct.preprocessing.feature_names
    ours, theirs = (next(iter(each.test_dataloader())) for each in (stored, direct))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-3 if "16" in folder.name else 1e-5)
    assert [*stored.row_ids()[1]] == table["id"].tolist()


@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if sample.parent == PRESENT], ids=named)
def test_a_newer_checkpoint_is_refused_whatever_else_it_holds(sample, tmp_path, capsys):
    stored = torch.load(sample / "last.ckpt", weights_only=True)
    stored["lightning_kan"]["format"] += 1
    stored["hyper_parameters"] = dict.fromkeys(stored["hyper_parameters"], "something new")
    torch.save(stored, path := tmp_path / "newer.ckpt")
    with pytest.raises(CheckpointError, match=rf"format {checkpoint.FORMAT + 1}, but .* upgrade lightning-kan"):
        class_of(sample).load_from_checkpoint(path)
    with pytest.raises(SystemExit, match="1"):
        toys.program(f"predict --ckpt_path {path} --data.path table.csv")
    assert "upgrade lightning-kan" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "entry"), [("NMF", "lightning_kan"), ("binary", "lightning_kan"), ("binary", "kan_ps")]
)
def test_a_trainer_refuses_to_resume_from_a_newer_checkpoint(name, entry, beside):
    checkpoint = torch.load(f"{beside(PRESENT / name)}/last.ckpt", weights_only=True)
    checkpoint[entry]["format"] += 1
    torch.save(checkpoint, "newer.ckpt")
    table = TableDataModule("table.csv", "label", id_column="id", ignore_columns=["kind", "other", "price"])
    model, data = (solvers.NMF(), MatrixDataModule("matrix.csv")) if name == "NMF" else (KANClassifier(), table)
    with pytest.raises(CheckpointError, match="upgrade lightning-kan"):
        cases.fit(model, data, "newer.ckpt", strategy="kan_ps")


def test_newer_shards_are_refused(beside):
    file = Path(beside(PRESENT / "shards-float32"), "shards.json")
    file.write_text(json.dumps({"format": manifest.FORMAT + 1, "layout": "something new"}))
    with pytest.raises(DataError, match="upgrade lightning-kan"):
        TableDataModule(file.parent, "label").train_dataloader()


@pytest.mark.parametrize("name", ["NMF", "binary"])
def test_a_changed_byte_is_noticed(name, beside):
    path, kind = Path(beside(PRESENT / name), "last.ckpt"), class_of(PRESENT / name)
    largest = max(torch.load(path, weights_only=True)["state_dict"].values(), key=torch.numel)
    content = bytearray(path.read_bytes())
    content[content.index(bytes(largest.untyped_storage()))] ^= 1
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match="damaged"):
        kind.load_from_checkpoint(path)
