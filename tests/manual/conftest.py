"""The files that the manual's examples name, made small."""

import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from bed_reader import to_bed
from scipy.spatial.distance import pdist, squareform

from tests import toys
from tests.solvers import cases


def _write_tables(folder):
    x, y = toys.rows(600)
    frame = pd.DataFrame(x.numpy()[:, :3], columns=[*"abc"]).assign(colour=np.where(x[:, 3] > 0, "red", "blue"))
    frame.to_csv(folder / "new.csv", index=False)
    frame["label"] = y.numpy().astype(int)
    frame.to_csv(folder / "table.csv", index=False)
    frame[:100].to_csv(folder / "test.csv", index=False)
    frame.assign(split=np.resize(["train", "train", "val", "test"], 600)).to_parquet(folder / "magic.parquet")
    (folder / "parts").mkdir()
    for part in range(2):
        frame.assign(id=frame.index)[part::2].to_parquet(folder / f"parts/{part}.parquet")


def _write_matrices(folder):
    for name in ("matrix", "jasper_ridge", "new"):
        np.save(folder / f"{name}.npy", cases.low_rank())
    pd.DataFrame(squareform(pdist(cases.table(6)[0])), [*"abcdef"], [*"abcdef"]).to_csv(folder / "eurodist.csv")
    counts, system = cases.scan()
    np.save(folder / "bins.npy", counts)
    scipy.sparse.save_npz(folder / "system.npz", scipy.sparse.csr_array(system))


def _write_cohorts(folder):
    x, time, event = cases.survival()
    for name in ("lymphoma", "patients"):
        pd.DataFrame(x).add_prefix("gene").assign(time=time, event=event).to_parquet(folder / f"{name}.parquet")
    people = [f"p{row}" for row in range(len(x))]
    to_bed(folder / "cohort.bed", np.digitize(x, [-0.5, 0.5]).astype(np.int8), properties={"iid": people})
    outcomes = {"IID": people, "time": time, "event": event * 1, "age": 50 + 9 * x[:, 1], "sex": (x[:, 2] > 0) * 1}
    pd.DataFrame(outcomes).to_csv(folder / "people.csv", index=False)


def _write_interactions(folder):
    pairs = cases.interactions().to_pandas()
    pairs["item"] = (85123 + pairs["item"]).astype(str) + "A"
    pairs[pairs.index % 5 > 0].to_parquet(folder / "purchases.parquet")
    for name in ("today", "pairs", "held_out"):
        pairs[::5].to_csv(folder / f"{name}.csv", index=False)


@pytest.fixture(scope="session")
def _files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for write in (_write_tables, _write_matrices, _write_cohorts, _write_interactions):
        write(folder)
    return folder


@pytest.fixture
def _in_a_users_folder(_files, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(folder := shutil.copytree(_files, tmp_path / "user"))
    for configs in ("callbacks", "strategies", "examples"):
        (folder / configs).symlink_to(pytestconfig.rootpath / configs)
