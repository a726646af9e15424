"""Checkpoints and outputs at URLs. What was written is read back through fsspec alone."""

import io
import json
import re
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback

from lightning_kan import KANClassifier, find_best_checkpoint, fit, solvers
from lightning_kan._core.checkpoint import CheckpointError, read_checkpoint, write_checkpoint
from lightning_kan._core.criteria import BY_AUPR
from lightning_kan._core.files import as_path
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.callbacks.keeper import CheckpointKeeper
from tests import toys
from tests.solvers import cases

pytestmark = pytest.mark.timeout(240)

QUIET = "--trainer.enable_progress_bar false"
FIT = f"fit --data.path t.parquet --data.target label --model.hidden [4] --model.members 1 {QUIET}"


@pytest.fixture
def memory():
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture(autouse=True)
def _no_local_folder_is_named_after_a_url(table, tmp_path):
    yield
    assert not [*tmp_path.glob("*:")]


def content(url):
    fs, path = fsspec.url_to_fs(url)
    return fs.cat_file(path)


def names(url):
    fs, path = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    return {name.removeprefix(f"{path}/") for name in fs.find(path)}


def scored(score, step=0, run="a"):
    entry = {"format": 1, "val_aupr": score, "run": run}
    return {"state_dict": {"w": torch.zeros(10_000)}, "global_step": step, "lightning_kan": entry}


def calls(monkeypatch, url, method):
    """Return a list that gets the arguments of each call of a file system's method."""
    made, fs = [], fsspec.url_to_fs(url)[0]
    usual = getattr(fs, method)
    monkeypatch.setattr(fs, method, lambda *given, **options: made.append(given) or usual(*given, **options))
    return made


def test_a_run_is_resumed_used_and_set_aside(cli, s3, monkeypatch):
    run, downloads = f"{s3}/run", calls(monkeypatch, s3, "get_file")
    assert f"Checkpoint: {run}/best.ckpt" in cli(f"{FIT} --trainer.max_epochs 1 --out {run}")
    assert [source for source, _ in downloads] == [f"{run.removeprefix('s3://')}/best.ckpt"]
    files = {"best.ckpt", "last.ckpt", "config.yaml", "metrics.csv", "summary.json"}
    files |= {f"plots/{name}.png" for name in ("precision_recall", "aupr", "importance", "curves")}
    files |= {f"plots/{name}.csv" for name in ("precision_recall", "importance", "curves")}
    assert names(run) == files

    first = pd.read_csv(io.BytesIO(content(f"{run}/metrics.csv")))
    cli(f"fit --ckpt_path {run}/last.ckpt --trainer.max_epochs 2 {QUIET}")
    both = pd.read_csv(io.BytesIO(content(f"{run}/metrics.csv")))
    assert (names(run), Path("run").exists()) == (files, False)
    pd.testing.assert_frame_equal(both[: len(first)][first.columns], first)
    assert both.step.max() > first.step.max()
    assert json.loads(content(f"{run}/summary.json"))["best_val_aupr"] == pytest.approx(both["val/aupr"].max())

    Path("best.ckpt").write_bytes(best := content(f"{run}/best.ckpt"))
    cli("predict --ckpt_path best.ckpt --data.path t.parquet --out scores.csv")
    cli(f"predict --ckpt_path {run}/best.ckpt --data.path t.parquet --out {s3}/scores.csv")
    assert content(f"{s3}/scores.csv") == Path("scores.csv").read_bytes()
    with pytest.raises(SystemExit, match="2"):
        cli(f"predict --ckpt_path {run}/best.ckpt --data.path t.parquet --out {run}/best.ckpt")

    cli(f"fit --config {run}/config.yaml --warm_start {run} --trainer.max_epochs 1")
    assert names(run) == files | {f"earlier-1/{name}" for name in files}
    assert content(f"{run}/earlier-1/best.ckpt") == best


def test_a_model_is_exported_from_one_url_to_another(cli, memory):
    trainer = toys.trainer(max_steps=2, callbacks=[BackgroundAUPR(), BestCheckpoint(f"{memory}/")])
    trainer.fit(KANClassifier(hidden=[4], members=1), toys.loader(), toys.loader())
    cli(f"export --ckpt_path {memory}/best.ckpt --out {memory}/model.pt2")
    alone = torch.export.load(io.BytesIO(content(f"{memory}/model.pt2")))
    stored, (x, _) = KANClassifier.load_from_checkpoint(find_best_checkpoint(memory)), toys.rows()
    torch.testing.assert_close(alone.module()(x), torch.as_tensor(stored.predict_proba(x)), check_dtype=False)


def test_a_solver_resumes_on_two_ranks_from_the_first_ones_memory(cli, memory):
    np.save("x.npy", x := cases.low_rank())
    with pytest.warns(solvers.ConvergenceWarning):
        cli(f"fit --model NMF --model.rank 3 --data.path x.npy --trainer.max_steps 3 --out {memory} {QUIET}")
    cli(f"fit --ckpt_path {memory}/last.ckpt --trainer.devices 2 {QUIET}")
    found = json.loads(content(f"{memory}/summary.json"))
    w, h = (np.load(io.BytesIO(content(f"{memory}/{name}.npy"))) for name in "WH")
    assert (found["objective"], found["workers"]) == (pytest.approx(((x - w @ h) ** 2).sum()), 2)
    assert pd.read_csv(io.BytesIO(content(f"{memory}/metrics.csv"))).step.tolist() == [*range(1, found["steps"] + 1)]
    assert not [name for name in names(memory) if "earlier" in name]


def test_metrics_cost_two_uploads_and_outlive_an_exception(memory, monkeypatch):
    class Failing(Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            trainer.logger.log_metrics({f"column{batch_idx // 3}": batch_idx}, step=batch_idx)
            if batch_idx == 6:
                raise ZeroDivisionError

    uploads = calls(monkeypatch, memory, "put_file")
    with pytest.raises(ZeroDivisionError):
        fit(toys.loader(), toys.loader(), model=toys.Logistic(), out=memory, max_epochs=1, callbacks=[Failing()])
    logged = pd.read_csv(io.BytesIO(content(f"{memory}/metrics.csv")))
    assert logged.filter(like="column").sum(axis=1).tolist() == [*range(7)]
    assert sum("metrics.csv" in target for _, target in uploads) == 2


def test_runners_up_are_kept_with_no_download_and_set_aside_by_another_run(remote, monkeypatch):
    def opened(run):
        keeper = CheckpointKeeper(as_path(remote), run, top_k=2, min_score=None, save_last=True)
        keeper.open_by_scores(None, 0)
        return keeper

    keeper, downloads = opened("a"), calls(monkeypatch, remote, "get_file")
    for step, score in enumerate([0.2, 0.5, 0.7, 0.1]):
        keeper.keep(scored(score, step), BY_AUPR, score)
    files = {"best.ckpt", "last.ckpt", "aupr=0.5000-step=1.ckpt"}
    assert (names(remote), downloads) == (files, [])
    assert torch.load(io.BytesIO(content(f"{remote}/aupr=0.5000-step=1.ckpt")))["global_step"] == 1
    assert [file.score for file in opened("a").kept] == [0.7, 0.5]
    assert opened("b").kept == []
    assert (names(remote), len(downloads)) == ({f"earlier-1/{name}" for name in files}, 3)
    assert find_best_checkpoint(remote) == f"{remote}/earlier-1/best.ckpt"


def test_what_another_client_writes_is_seen_and_checked(s3):
    def put(name, score, *, damaged=False):
        torch.save(scored(score), file := io.BytesIO())
        file.getbuffer()[file.tell() // 2] ^= damaged
        fsspec.filesystem("s3", skip_instance_cache=True).pipe_file(f"{s3}/{name}", file.getvalue())

    put("a.ckpt", 0.3)
    assert find_best_checkpoint(s3) == f"{s3}/a.ckpt"
    put("b.ckpt", 0.4)
    assert find_best_checkpoint(s3) == f"{s3}/b.ckpt"
    put("a.ckpt", 0.9)
    assert read_checkpoint(f"{s3}/a.ckpt")["lightning_kan"]["val_aupr"] == 0.9
    put("a.ckpt", 0.9, damaged=True)
    with pytest.raises(CheckpointError, match=f"{s3}/a.ckpt.*damaged"):
        KANClassifier.load_from_checkpoint(f"{s3}/a.ckpt")


def test_an_upload_that_fails_half_way_leaves_the_earlier_file_and_names_the_url(memory, monkeypatch):
    def half(local, target):
        path.fs.pipe_file(target, Path(local).read_bytes()[:999])
        raise RuntimeError("the line went dead")

    write_checkpoint(scored(0.3), path := as_path(f"{memory}/best.ckpt"))
    earlier = content(str(path))
    monkeypatch.setattr(path.fs, "put_file", half)
    with pytest.raises(OSError, match=f"could not write {path}: the line went dead"):
        write_checkpoint(scored(0.6), path)
    assert (content(str(path)), names(memory)) == (earlier, {"best.ckpt"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out s3://no-such-bucket/run", "could not write to s3://no-such-bucket/run: .*bucket does not exist"),
        ("--out gs://bucket/run", "cannot open 'gs://bucket/run': .*install gcsfs"),
        ("--out {}/hidden=[4]", "as a pattern"),
        ("--ckpt_path {}/absent.ckpt", "could not read s3://.*/absent.ckpt: No such file"),
        ("--config {}/absent.yaml", "could not read s3://.*/absent.yaml: No such file"),
        ("--warm_start {}/absent", "s3://.*/absent' is not a folder"),
    ],
)
def test_a_url_that_cannot_be_used_gets_one_line(cli, s3, capsys, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(SystemExit, match="1"):
        cli(f"{FIT} {options.format(s3)}")
    assert re.match(f"lightning-kan: error: .*{message}", capsys.readouterr().err.splitlines()[-1])
    assert not fsspec.filesystem("s3").exists("no-such-bucket")


def test_a_file_url_is_a_local_folder(tmp_path):
    options = {"default_root_dir": (tmp_path / "kept").as_uri(), "strategy": "kan_ps"}
    toys.trainer(max_steps=2, callbacks=[BackgroundAUPR(), BestCheckpoint()], **options).fit(
        toys.Logistic(), toys.loader(), toys.loader()
    )
    trainer = toys.trainer(max_steps=4, callbacks=[BackgroundAUPR(), BestCheckpoint()], **options)
    trainer.fit(toys.Logistic(), toys.loader(), toys.loader(), ckpt_path=(tmp_path / "kept/last.ckpt").as_uri())
    assert torch.load("kept/last.ckpt")["global_step"] == 4
