"""Writes a sample of each stored format into `stored/format-N`: `python -m tests.promises.samples`.

It writes only those that are missing. A sample that has been released is never changed or removed.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from lightning_kan._core import checkpoint
from lightning_kan.cli.choice import load_model
from lightning_kan.data.io import manifest, pieces
from lightning_kan.runs.folder import RunFolder
from lightning_kan.solvers.pet import phantom, simulate
from tests import toys
from tests.solvers import cases

STORED = Path(__file__).with_name("stored")
STEPS = 4
_TABLE = "--data.path table.csv --data.batch_size 8 --data.id_column id --data.val_fraction 0.3"
_KAN = "--model.hidden [3] --model.num_grids 3"
_CLINICAL = "--data.target [price,label] --data.strata kind --data.impute mean --data.ignore_columns [id,day,other]"
_SHARDS = "--id_column id --ignore_columns [kind,other,price]"


def _target(*names):
    others = sorted({"label", "kind", "other", "price"} - set(names))
    return f"{_TABLE} --data.target [{','.join(names)}] --data.ignore_columns [{','.join(others)}]"


FITS = {
    "binary": f"{_KAN} --model.members 2 {_target('label')}",
    "labels": f"{_KAN} --model.recipe fastkan {_target('label', 'other')}",
    "classes": f"{_KAN} --model.members 1 --model.class_weight balanced {_target('kind')}",
    "numbers": f"--model KANRegressor {_KAN} --model.members 1 {_target('price')}",
    "fine": f"{_KAN} --model.members 1 --data.path codes.csv --data.target label",
    "wide": f"{_KAN} --model.members 1 --model.optimizer adamw --data.path wide.csv --data.target label",
    "derived": f"{_KAN} --model.members 1 --data.path shop.parquet --data.target y",
    "differences": f"{_KAN} --model.members 1 --data.path spans.csv --data.target label",
    "from-shards": f"{_KAN} --model.members 1 --data.path shards-float16 --data.batch_size 8 --data.target label",
    "Falkon": f"--model Falkon --model.centers 8 {_target('label')}",
    "BoostedTrees": f"--model BoostedTrees --model.num_leaves 3 --model.min_data_in_leaf 2 {_target('price')}",
    "NMF": "--model NMF --model.rank 2 --data.path matrix.csv",
    "MDS": "--model MDS --data.path matrix.csv",
    "PET": "--model PET --model.size 4 --model.penalty tv --data.path counts.npy",
    "CoxLasso": "--model CoxLasso --model.path_length 12 --data.path survival.csv --data.target [time,event]",
    "ALS": "--model ALS --model.factors 2 --model.regularization 0.1 --data.path pairs.csv --data.val_fraction 0.2",
    "BPR": "--model BPR --model.factors 2 --model.storage float16 --data.path pairs.csv",
    "by-group": f"{_KAN} --model.members 1 {_target('label')} --data.group_column count",
    "raw-trees": f"--model BoostedTrees --model.num_leaves 3 --model.min_data_in_leaf 2 {_target('label')}",
    "bandwidths": f"--model Falkon --model.centers 8 --model.sigma [1,2,3,4,5] {_target('price')}",
    "strata": f"--model CoxLasso --model.path_length 12 --data.path table.csv {_CLINICAL}",
    "text-ids": "--model ALS --model.factors 2 --model.regularization 0.1 --data.path pairs.csv",
}


def _write_inputs():
    random, n = np.random.default_rng(0), 48
    size, colour = random.normal(50, 10, n).round(2), random.choice(["red", "Blue", "green"], n)
    table = {"id": [f"{row:03d}" for row in range(n)], "size": size, "colour": colour, "count": random.poisson(3, n)}
    table["gaps"] = np.where(np.arange(n) % 5, random.normal(size=n).round(3), np.nan)
    table["day"] = pd.date_range("2024-01-01", periods=n).strftime("%Y-%m-%d")
    table["label"] = np.where(size + random.normal(0, 5, n) > 52, "yes", "no")
    table |= {"other": (colour == "red") * 1, "kind": np.resize(["a", "b", "c"], n), "price": (size**1.5).round(1)}
    pd.DataFrame(table).to_csv("table.csv", index=False)
    pd.DataFrame({"code": np.arange(400) % 20, "label": np.arange(400) % 2}).to_csv("codes.csv", index=False)
    wide = pd.DataFrame(random.integers(3, size=(64, 130))).add_prefix("n").assign(size=random.normal(size=64).round(2))
    wide.assign(label=np.arange(64) % 2).to_csv("wide.csv", index=False)
    toys.shop_table(1500).to_parquet("shop.parquet", compression="zstd")
    start, length = random.integers([1000, 20], size=(400, 2)).T
    pd.DataFrame({"start": start, "end": start + length, "label": length > 9}).to_csv("spans.csv", index=False)
    pd.DataFrame(cases.low_rank(10, 5).round(3), columns=[*"abcde"]).to_csv("matrix.csv", index=False)
    np.save("counts.npy", simulate(phantom(4), 12, 1e4)[0])
    x, time, event = cases.survival(30, 4)
    pd.DataFrame(x.round(3), columns=[*"abcd"]).assign(time=time, event=event * 1).to_csv("survival.csv", index=False)
    pairs = cases.interactions(12, 9).to_pandas()
    pairs.assign(item="i" + pairs.item.astype(str)).to_csv("pairs.csv", index=False)


def names_in(run):
    """Return the names by which a program finds things in a run folder."""
    files = [path.relative_to(run).as_posix() for path in run.rglob("*.*")]
    return sorted([*files, *json.loads((run / "summary.json").read_text()), *pd.read_csv(run / "metrics.csv")])


def _write_sample(name, flags):
    with tempfile.TemporaryDirectory() as run:
        toys.program(f"fit {flags} --trainer.max_steps {STEPS} --trainer.devices 1 --out {run}")
        Path(name).mkdir()
        shutil.copy(f"{run}/last.ckpt", name)
        Path(name, "names.json").write_text(json.dumps(names_in(Path(run))) + "\n")
        Path(name, "config.yaml").write_text(Path(run, "config.yaml").read_text().replace(run, "run"))
    model = load_model(f"{name}/last.ckpt", object, "a model")
    results = model.results() if hasattr(model, "results") else {}
    RunFolder(name).write_results({file: result for file, result in results.items() if file.endswith((".npy", ".csv"))})
    if name != "PET":
        source = flags.split("--data.path ")[1].split()[0]
        toys.program(f"predict --ckpt_path {name}/last.ckpt --data.path {source} --out {name}/scores.csv")


if __name__ == "__main__":
    is_new = not (folder := STORED / f"format-{checkpoint.FORMAT}").exists()
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder):
        if is_new:
            _write_inputs()
            for dtype in ("float32", "float16"):
                toys.program(f"convert table.csv shards-{dtype} --dtype {dtype} {_SHARDS}")
        if not Path("shards-in-pieces").exists():
            with patch.object(manifest, "LARGE_BYTES", 0), patch.object(pieces, "PIECE_BYTES", 128):
                toys.program(f"convert table.csv shards-in-pieces {_SHARDS}")
        for name, flags in FITS.items():
            if not Path(name).exists():
                _write_sample(name, flags)
