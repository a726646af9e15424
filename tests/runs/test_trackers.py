"""MLflow and TensorBoard, with the real libraries on local files. `test_wandb.py` has W&B."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_kan import TableDataModule, fit
from lightning_kan.callbacks import BackgroundAUPR
from tests import toys

pytestmark = pytest.mark.timeout(200)


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    return MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())


def fitted(loggers, **options):
    x = toys.rows(600)[0]
    table = TableDataModule(x, np.array(["a/b", "ç", "c"])[np.digitize(x[:, 0], [-0.5, 0.5])], batch_size=64)
    callbacks = [scoring := BackgroundAUPR(max_waiting=9)]
    return fit(table, devices=1, max_epochs=3, members=1, logger=loggers, callbacks=callbacks, **options), scoring


def test_each_gets_the_options_that_were_used_the_scores_the_pictures_and_what_else_it_can_hold(mlflow):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, scoring = fitted([mlflow, board := TensorBoardLogger("board")])
    expected, client = (
        [(each.step, pytest.approx(each.metrics["val/aupr"])) for each in scoring.results],
        mlflow.experiment,
    )
    pictures = {"precision_recall", "aupr", "importance", "curves"}
    run = client.get_run(mlflow.run_id)
    assert [(each.step, each.value) for each in client.get_metric_history(mlflow.run_id, "val/aupr")] == expected
    assert sum(name.startswith("val/aupr_of_") for name in run.data.metrics) == 3
    assert {Path(each.path).stem for each in client.list_artifacts(mlflow.run_id, "plots")} == pictures
    assert (
        Path(client.download_artifacts(mlflow.run_id, "model/best.ckpt")).read_bytes()
        == Path("run/best.ckpt").read_bytes()
    )
    (events := EventAccumulator(board.log_dir)).Reload()
    assert [(each.step, each.value) for each in events.Scalars("val/aupr")] == expected
    assert {tag.removeprefix("plots/") for tag in events.Tags()["images"]} == pictures
    used = {"hidden": [32, 32], "dropout": model.network.dropout.p, "optimizer": "soap"}
    used["learning_rate"] = model.trainer.optimizers[0].defaults["lr"]
    assert {name: run.data.params[name] for name in used} == {name: str(value) for name, value in used.items()}
    assert used.items() <= yaml.safe_load(Path(board.log_dir, "hparams.yaml").read_text()).items()
    toys.trainer(logger=mlflow).validate(model, model.trainer.datamodule, verbose=False)
    assert len(client.get_metric_history(mlflow.run_id, "val/aupr_of_c")) == 4


@pytest.mark.usefixtures("_wandb_offline")
def test_a_tracker_that_fails_at_the_end_costs_the_fit_nothing(mlflow, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "t.parquet"))

    class Outage(Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 2:
                (tmp_path / "mlruns").rename(tmp_path / "elsewhere")
                (tmp_path / "mlruns").touch()

    table = TableDataModule(*toys.rows())
    fit(table, devices=1, max_epochs=3, hidden=[4], logger=[mlflow, WandbLogger()], callbacks=[Outage()])
    assert json.loads(Path("run/summary.json").read_text())["best_val_aupr"] > 0
    assert "WandbLogger did not take the best model" in caplog.text
    assert "MLFlowLogger did not take the end of the run" in caplog.text
