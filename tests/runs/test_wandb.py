"""Against the real client in offline mode, reading back the records that it would upload."""

import json
import sys
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
import wandb
import yaml
from lightning.pytorch.loggers import WandbLogger
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.lib.hashutil import md5_file_b64

from lightning_kan import fit
from lightning_kan.callbacks import BackgroundAUPR
from tests import toys
from tests.solvers import cases

pytestmark = [pytest.mark.timeout(240), pytest.mark.usefixtures("_wandb_offline")]

EXAMPLES = Path(__file__).parents[2] / "examples"
_BLOCK, _HEADER = 32768, 7


def records(kind):
    """The one run's records of a kind. Its file is a LevelDB log, in which a record may span several blocks."""
    wandb.finish()
    (path,) = Path().rglob("*.wandb")
    data, place, pieces = path.read_bytes(), _HEADER, b""
    while place + _HEADER <= len(data):
        if -place % _BLOCK < _HEADER and place % _BLOCK:
            place += -place % _BLOCK
            continue
        length, part = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pieces += data[place + _HEADER : place + _HEADER + length]
        place += _HEADER + length
        if part in (1, 4):  # Whole, or the last.
            record, pieces = Record.FromString(pieces), b""
            if record.WhichOneof("record_type") == kind:
                yield getattr(record, kind)


def values(items):
    return {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def merged(kind):
    return {name: value for record in records(kind) for name, value in values(record.update).items()}


def test_three_workers_make_one_run_with_everything_in_it(cli):
    cli(
        f"fit --config {EXAMPLES / 'wandb.yaml'} --data.path t.parquet --data.target label --data.split_column split "
        "--data.batch_size 8 --model.hidden [8] --trainer.max_epochs 3 --trainer.devices 3"
    )
    summary, history = (
        json.loads(Path("run/summary.json").read_text()),
        [values(row.item) for row in records("history")],
    )
    config = merged("config")
    assert (config["data"]["target"], int(config["trainer"]["devices"]), config["hidden"]) == ("label", 3, [8])
    scores = {row["trainer/global_step"]: row["val/aupr"] for row in history if "val/aupr" in row}
    assert scores[summary["best_step"]] == summary["best_val_aupr"]
    assert merged("summary")["test_aupr"] == summary["test_aupr"]
    logged = {name for row in history for name in row}
    busy = [worker["rank"] for worker in summary["per_worker"] if worker["steps"]]
    assert {f"worker{rank}/rows_per_second" for rank in busy} <= logged
    pictures = {path.read_bytes() for path in Path("wandb").glob("offline-*/files/media/images/plots/*.png")}
    assert len(pictures) == len({name.split("/")[1] for name in logged if name.startswith("plots/")}) == 4
    (artifact,) = records("artifact")
    (file,) = artifact.manifest.contents
    assert (artifact.type, file.path, file.digest) == ("model", "model.ckpt", md5_file_b64("run/best.ckpt"))


def test_a_solvers_remote_run_has_its_objective_pictures_and_model(cli):
    np.save("x.npy", cases.low_rank())
    cli(f"fit --config {EXAMPLES / 'wandb.yaml'} --model NMF --model.rank 3 --data.path x.npy --out memory://nmf")
    fsspec.filesystem("memory").get("nmf", "run", recursive=True)
    summary, history = (
        json.loads(Path("run/summary.json").read_text()),
        [values(row.item) for row in records("history")],
    )
    objectives = [row["objective"] for row in history if "objective" in row]
    assert (len(objectives), objectives[-1]) == (summary["steps"], pytest.approx(summary["objective"]))
    assert any(name.startswith("plots/components") for row in history for name in row)
    (artifact,) = records("artifact")
    assert artifact.manifest.contents[0].digest == md5_file_b64("run/best.ckpt")


def test_late_scores_stand_at_their_own_steps_and_no_training_row_is_lost():
    reached = threading.Event()

    class Late(toys.Logistic):
        def forward(self, x):
            assert self.training or reached.wait(toys.PATIENCE)
            return super().forward(x)

        def training_step(self, batch, batch_idx):
            if self.global_step == 80:
                reached.set()
            self.log("train/loss", loss := super().training_step(batch, batch_idx))
            return loss

    callbacks, logger = [BackgroundAUPR(every_n_steps=30)], WandbLogger(offline=True)
    fit(
        toys.loader(),
        toys.loader(),
        model=Late(),
        max_steps=100,
        log_every_n_steps=10,
        callbacks=callbacks,
        logger=logger,
    )
    history = [values(row.item) for row in records("history")]
    steps = {
        name: [row["trainer/global_step"] for row in history if name in row] for name in ("val/aupr", "train/loss")
    }
    assert steps == {"val/aupr": [30, 60, 90, 100], "train/loss": list(range(9, 100, 10))}
    assert next(place for place, row in enumerate(history) if "val/aupr" in row) >= 8
    assert merged("config")["trainer"]["max_steps"] == 100


def test_the_sweep_runs_and_reports_its_metric(cli, table):
    sweep = yaml.safe_load((EXAMPLES / "sweep.yaml").read_text())
    table.drop(columns="split").to_parquet("table.parquet")
    chosen = [f"--{name}={space.get('max') or space['values'][-1]}" for name, space in sweep["parameters"].items()]
    assert (sweep["command"][0], sweep["command"][-1]) == ("lightning-kan", "${args}")
    cli(" ".join([*sweep["command"][1:-1], *chosen, "--trainer.max_epochs=2"]))
    assert (
        merged("summary")[sweep["metric"]["name"]]
        == json.loads(Path("sweep/summary.json").read_text())["best_val_aupr"]
    )
    assert merged("config")["hidden"] == [32, 32]


@pytest.mark.parametrize(
    ("line", "missing", "extra"),
    [
        ("fit --trainer.logger WandbLogger", "wandb", "wandb"),
        ("compare", "catboost", "boosting"),
        ("fit --trainer.strategy kan_deepspeed", "deepspeed", "deepspeed"),
    ],
)
def test_without_an_extra_the_error_says_what_to_install(cli, capsys, monkeypatch, line, missing, extra):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, missing, None)
        patch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", False)
        with pytest.raises(SystemExit):
            cli(f"{line} --data.path t.parquet --data.target label")
    (message,) = capsys.readouterr().err.splitlines()
    assert f"pip install 'lightning-kan[{extra}]'" in message
