import csv
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.metrics import average_precision_score

from tests import toys

pytestmark = pytest.mark.timeout(240)

ROOT = Path(__file__).parents[2]
PROGRAM = Path(sys.executable).with_name("lightning-kan")
TABLE = "--data.path t.parquet --data.target label --data.split_column split --data.batch_size 32"
TABLE += " --model.learning_rate 0.01"
FIT = f"fit {TABLE} --model.hidden [8] --trainer.max_epochs 3"


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def logged(name):
    with open("run/metrics.csv") as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def test_fit_on_two_workers_then_validate_test_and_predict(cli, table):
    output = cli(f"{FIT} --trainer.devices 2 --out run")
    files = {"best.ckpt", "last.ckpt", "config.yaml", "metrics.csv", "summary.json", "plots"}
    assert {path.name for path in Path("run").iterdir()} == files
    assert Path("run/plots/precision_recall.png").read_bytes().startswith(b"\x89PNG")
    result = summary()
    assert (result["workers"], result["rows_seen"]) == (2, 3 * 360)
    assert result["rows_per_second"] == pytest.approx(3 * 360 / result["fit_seconds"])
    assert result["best_val_aupr"] == max(score for _, score in logged("val/aupr")) > 0.6
    assert output.endswith("best.ckpt\n")
    assert "\r" not in output

    table.drop(columns=["label", "split"]).iloc[:, ::-1].to_csv("new.csv", index=False)
    cli("predict --ckpt_path run/best.ckpt --data.path new.csv --out scores.csv --trainer.devices 3")
    scores = pd.read_csv("scores.csv")
    assert list(scores) == ["score"]
    for command, part, key in (("validate", "val", "best_val_aupr"), ("test", "test", "test_aupr")):
        rows = table.split == part
        assert average_precision_score(table.label[rows] == "yes", scores.score[rows]) == pytest.approx(result[key])
        printed = cli(f"{command} --ckpt_path run/best.ckpt --data.path t.parquet")
        assert float(printed.split(f"{part}/aupr")[-1].replace("│", " ").split()[0]) == pytest.approx(result[key])


def test_several_targets_get_a_column_each(cli, table):
    table.assign(high=np.where(table.index % 7 == 0, np.nan, table.b > 1)).to_parquet("t.parquet")
    cli(f"{FIT} --data.target [label,high]")
    cli("predict --ckpt_path run/best.ckpt --data.path t.parquet")
    assert list(pd.read_csv("scores.csv")) == ["label", "high"]
    assert logged("val/aupr")[-1][1] == pytest.approx(
        (logged("val/aupr/label")[-1][1] + logged("val/aupr/high")[-1][1]) / 2
    )


def test_the_saved_config_repeats_the_run_and_the_first_is_set_aside_whole(cli):
    cli(f"{FIT} --seed_everything 7")
    first = {path.name: path.read_bytes() for path in Path("run").iterdir() if path.is_file()}
    with pytest.raises(SystemExit):
        cli(f"{FIT} --data.target lable")
    assert not Path("run/earlier-1").exists()
    cli("fit --config run/config.yaml")
    assert {name: Path("run/earlier-1", name).read_bytes() for name in first} == first
    assert summary()["best_val_aupr"] == summary("run/earlier-1")["best_val_aupr"]


def test_a_resumed_run_carries_on_in_its_folder(cli):
    cli(FIT)
    cli(f"fit {TABLE} --trainer.max_epochs 5 --ckpt_path run/last.ckpt")
    assert [step for step, _ in logged("val/aupr")] == [12, 24, 36, 48, 60]
    assert summary()["best_val_aupr"] == max(score for _, score in logged("val/aupr"))
    assert not Path("run/earlier-1").exists()


def test_print_config(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli(f"{FIT} --print_config")
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["hidden"] == [8]


def test_a_printed_config_that_names_no_model_trains_the_one_that_suits(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("fit --data.path t.parquet --trainer.max_steps 2 --print_config")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    assert "RMSE" in cli("fit --config printed.yaml --data.target b --data.task regression")


def test_another_module_trains_and_predicts_once_its_class_is_named(cli, capsys):
    cli(f"fit --model tests.toys.Logistic {TABLE} --trainer.max_epochs 20")
    assert summary()["test_aupr"] > 0.6
    with pytest.raises(SystemExit):
        cli("predict --ckpt_path run/best.ckpt --data.path t.parquet")
    assert "holds tests.toys.Logistic: name that class with --model" in capsys.readouterr().err
    cli("predict --ckpt_path run/best.ckpt --data.path t.parquet --model tests.toys.Logistic")
    assert len(pd.read_csv("scores.csv")) == 600


def test_the_ready_callback_configs_combine(cli):
    configs = sorted((ROOT / "callbacks").glob("*.yaml"))
    assert [path.stem for path in configs] == ["aupr", "best_checkpoint", "early_stopping"]
    cli(f"{FIT} --trainer.max_epochs -1 --model.learning_rate 0 " + " ".join(f"--config {path}" for path in configs))
    assert [step for step, _ in logged("val/aupr")][:6] == [200, 400, 600, 800, 1000, 1200]
    assert len(list(Path("run").glob("aupr=*.ckpt"))) == 2


@pytest.mark.parametrize("config", sorted((ROOT / "strategies").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_ready_strategy_config_trains_on_two_workers(config, cli, table):
    line = f"{FIT} --config {shutil.copy(config, config.name)} --trainer.devices 2 --trainer.accelerator cpu"
    if config.stem in ("ddp", "deepspeed"):  # These start their ranks by running the command line again.
        done = subprocess.run([PROGRAM, *line.split()], capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
    else:
        cli(line)
    assert (summary()["workers"], summary()["rows_seen"]) == (2, 3 * 360)
    cli("predict --ckpt_path run/best.ckpt --data.path t.parquet")
    rows = table.split == "val"
    score = average_precision_score(table.label[rows] == "yes", pd.read_csv("scores.csv").score[rows])
    assert score == pytest.approx(summary()["best_val_aupr"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{FIT} --data.path absent.csv --trainer.devices 2", "absent.csv"),
        (f"{FIT} --data.target lable", "did you mean 'label'"),
        (f"{FIT} --data.path one.parquet", "one class"),
        (f"{FIT} --model.hidden [0]", "hidden must be"),
        (f"{FIT} --model.hiden [4]", "hiden"),
        (f"{FIT} --trainer.max_epochs x", "max_epochs"),
        (f"{FIT} --trainer.devices 0", "devices"),
        (f"{FIT} --trainer.accelerator cpu --trainer.devices [0,1]", "devices"),
        (f"{FIT} --trainer.strategy kanps", "kanps"),
        (f"{FIT} --out t.parquet", "is a file"),
        (f"{FIT} --config absent.yaml", "absent.yaml"),
        (f"fit --model tests.toys.Logistic {TABLE} --model.rate 1", "rate"),
        (f"fit --model absent.Model {TABLE}", "absent"),
        (f"{FIT} --model nmf", "NMF, "),
        (f"{FIT} --model.hidden 64", "such as [64]"),
        ("fit --model NMF --data.path t.parquet --warm_start absent", "a solver resumes with --ckpt_path"),
        ("fit --data.target label", "--data.path"),
        ("fit --data.path t.parquet", "target"),
        ("predict --data.path t.parquet", "needs --ckpt_path"),
        ("test --data.path t.parquet --ckpt_path absent.ckpt", "'absent.ckpt' not found"),
        ("test --data.path t.parquet --ckpt_path t.parquet", "not a checkpoint"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_exit(cli, capsys, table, line, cause):
    table.assign(label="no").to_parquet("one.parquet")
    with pytest.raises(SystemExit) as caught:
        cli(line)
    assert caught.value.code in (1, 2)
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("lightning-kan: error: ")
    assert cause in message
    assert not Path("run").exists()


def test_predict_destroys_nothing_when_it_fails(cli, capsys, table):
    cli(FIT)
    Path("scores.csv").write_text("earlier")
    table.drop(columns="b").to_csv("new.csv", index=False)
    for arguments, cause in (
        ("new.csv", "'b'"),
        ("t.parquet --out t.parquet", "would overwrite an input"),
        ("t.parquet --out s.json", "must end in .csv"),
    ):
        with pytest.raises(SystemExit):
            cli(f"predict --ckpt_path run/best.ckpt --data.path {arguments}")
        assert cause in capsys.readouterr().err
    assert Path("scores.csv").read_text() == "earlier"
    assert len(pd.read_parquet("t.parquet")) == 600


def test_a_warm_start_takes_the_best_weights_and_their_shape_and_nothing_else(cli):
    cli(FIT)
    first = summary()["best_val_aupr"]
    cli(f"fit {TABLE} --warm_start run --model.learning_rate 0 --trainer.max_steps 2")
    assert logged("val/aupr") == [(2, pytest.approx(first))]
    assert summary("run/earlier-1")["best_val_aupr"] == first


def test_convert_then_fit_and_predict_with_an_id(cli, capsys, table):
    table.assign(key=[f"k{row}" for row in range(600)]).to_csv("t.csv", sep=";", index=False)
    assert cli("convert t.csv shards --dtype float16 --id_column key --csv.decimal .") == "Wrote 600 rows to shards\n"
    cli(f"{FIT} --data.path shards")
    for source in ("shards", "t.csv"):
        cli(f"predict --ckpt_path run/best.ckpt --data.path {source}")
        scores, rows = pd.read_csv("scores.csv"), table.split == "test"
        assert scores.key.tolist() == [f"k{row}" for row in range(600)]
        score = average_precision_score(table.label[rows] == "yes", scores.score[rows])
        assert score == pytest.approx(summary()["test_aupr"], abs=0.01)
        assert score > 0.6
    with pytest.raises(SystemExit):
        cli("convert absent.csv other")
    assert capsys.readouterr().err.startswith("lightning-kan: error: file 'absent.csv' not found")


def test_separate_files_and_weights(cli, table):
    for part, rows in table.assign(w=2.0).groupby("split"):
        rows.drop(columns="split").to_parquet(f"{part}.parquet")
    cli(FIT)
    together = summary()
    files = "--data.path train.parquet --data.val_path val.parquet --data.test_path test.parquet"
    cli(f"{FIT} {files} --data.split_column null --data.sample_weight w")
    for name in ("best_val_aupr", "test_aupr", "rows_seen"):
        assert summary()[name] == pytest.approx(together[name])


def test_a_trial_run_and_an_idle_resume_change_nothing_and_a_resume_takes_new_flags(cli):
    cli(FIT)
    first, best = summary(), Path("run/best.ckpt").read_bytes()
    cli(f"{FIT} --trainer.fast_dev_run true")
    cli(f"{FIT} --ckpt_path run/last.ckpt")
    assert (summary(), Path("run/best.ckpt").read_bytes()) == (first, best)
    assert not Path("run/earlier-1").exists()
    early = '{"class_path":"EarlyStopping","init_args":{"monitor":"val/loss","patience":9}}'
    cli(
        f"fit {TABLE} --ckpt_path run/last.ckpt --trainer.max_epochs 4 --model.dropout 0.5 --trainer.callbacks+={early}"
    )
    assert [step for step, _ in logged("val/aupr")] == [12, 24, 36, 48]
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config.get("ckpt_path") is None
    assert [config["model"]["init_args"][name] for name in ("hidden", "dropout")] == [[8], 0.5]


def test_classes_get_a_column_each_and_export_with_the_same_scores(cli, table):
    table.assign(label=np.array(["Low", "mid", "top"])[np.digitize(table.b, [-0.5, 0.5])]).to_parquet("t.parquet")
    cli(f"{FIT} --model.class_weight balanced")
    cli("predict --ckpt_path run/best.ckpt --data.path t.parquet")
    scores, rows = pd.read_csv("scores.csv"), table.split == "test"
    assert list(scores) == ["Low", "mid", "top"]
    np.testing.assert_allclose(scores.sum(axis=1), 1)
    truth = np.eye(3)[np.digitize(table.b, [-0.5, 0.5])]
    assert average_precision_score(truth[rows], scores[rows]) == pytest.approx(summary()["test_aupr"])
    assert summary()["test_aupr"] > 0.8
    assert "float32 rows of 'a', 'b', 'colour'" in cli("export --ckpt_path run/best.ckpt --out m.pt2")
    raw = torch.tensor(np.column_stack([table.a, table.b, table.colour == "red"]), dtype=torch.float32)
    np.testing.assert_allclose(torch.export.load("m.pt2").module()(raw), scores, atol=1e-5)


def test_a_regressor_fits_on_two_workers_and_needs_naming_only_once(cli, capsys, table):
    table["c"] = table.a + 500 * table.b
    table.to_parquet("t.parquet")
    output = cli(f"{FIT.replace('fit', 'fit --model KANRegressor')} --data.target c --trainer.devices 2")
    assert "Test RMSE: " in output
    assert {path.stem for path in Path("run/plots").iterdir()} == {"predictions", "rmse", "importance", "curves"}
    cli(f"fit {TABLE} --data.target c --ckpt_path run/last.ckpt --trainer.max_epochs 5")
    cli("predict --ckpt_path run/best.ckpt --data.path t.parquet")
    errors = (pd.read_csv("scores.csv").score - table.c)[table.split == "test"]
    assert np.sqrt((errors**2).mean()) == pytest.approx(summary()["test_rmse"], rel=1e-5)
    assert summary()["best_val_rmse"] == min(score for _, score in logged("val/rmse")) < 0.9 * table.c.std()
    with pytest.raises(SystemExit):
        cli(f"fit --model KANClassifier {TABLE} --warm_start run")
    assert "holds a KANRegressor, but --model is KANClassifier" in capsys.readouterr().err


def test_a_resume_leaves_the_first_machines_options_behind(cli):
    cli(f"{FIT} --model.backend plain --model.cuda_graph true --model.dropout 0.25")
    cli(f"fit {TABLE} --trainer.max_epochs 4 --ckpt_path run/last.ckpt")
    options = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_args"]
    assert [options[name] for name in ("backend", "cuda_graph", "dropout")] == ["auto", False, 0.25]


def test_a_resume_among_a_users_own_files_keeps_them(cli):
    cli(FIT)
    Path("mine").mkdir()
    Path("run/last.ckpt").rename("mine/last.ckpt")
    Path("mine/config.yaml").write_text("my own")
    cli(f"fit {TABLE} --trainer.max_epochs 4 --ckpt_path mine/last.ckpt --out mine")
    assert [(path.name, path.read_text()) for path in Path("mine/earlier-1").iterdir()] == [("config.yaml", "my own")]


class WithBackend(toys.Logistic):
    def __init__(self, backend: str = "usual"):
        super().__init__()
        self.save_hyperparameters()
        print("built with", backend)


def test_another_modules_options_all_come_from_its_checkpoint(cli):
    line = f"--model {__name__}.WithBackend --data.path t.parquet"
    cli(f"fit {line} --model.backend other --data.target label --data.split_column split --trainer.max_steps 1")
    assert "built with other" in cli(f"predict {line} --ckpt_path run/best.ckpt")


def test_a_resume_keeps_its_data_options_its_folder_and_its_best(cli):
    cli(f"{FIT} --data.ignore_columns [colour] --data.csv.decimal . --out first")
    options, best = yaml.safe_load(Path("first/config.yaml").read_text())["data"], summary("first")["best_val_aupr"]
    cli("fit --ckpt_path first/last.ckpt --trainer.max_epochs 4")
    assert (summary("first")["rows_seen"], Path("run").exists()) == (360, False)
    assert yaml.safe_load(Path("first/config.yaml").read_text())["data"] == options
    best = max(best, summary("first")["best_val_aupr"])
    cli(
        "fit --ckpt_path first/last.ckpt --trainer.max_epochs 6 --model.learning_rate 30 --data.batch_size 99 --out run"
    )
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"] == options | {"batch_size": 99}
    assert summary()["best_val_aupr"] == best > max(score for _, score in logged("val/aupr"))


def test_testing_on_the_training_rows_is_remarked_on(cli, table, caplog):
    table.drop(columns="split").to_parquet("t.parquet")
    table[:99].drop(columns="split").to_parquet("other.parquet")
    cli(f"{FIT} --data.split_column null")
    for name, remarks in (("other", 0), ("t", 1)):
        cli(f"test --ckpt_path run/best.ckpt --data.path {name}.parquet")
        assert caplog.text.count("the training rows are scored too") == remarks


@pytest.mark.parametrize("line", ["--version", "--help", "fit --help"])
def test_the_version_and_the_short_help_need_no_torch(cli, line):
    program = "import sys, _lightning_kan_entry as entry; entry.main(); assert 'torch' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", program, *line.split()], cwd=ROOT, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (0, cli(line)), done.stderr


def test_the_overview_the_version_and_the_usual_options(cli, capsys):
    assert all(f"\n  {command} " in cli("") for command in ("fit", "predict", "convert", "plan"))
    assert cli("--version") == f"lightning-kan {importlib.metadata.version('lightning-kan')}\n"
    usual = set(re.findall(r"^  (--\S+)", cli("fit --help"), re.M))
    with pytest.raises(SystemExit, match="0"):
        cli("fit --help_all")
    assert {"--data.path"} < usual < set(re.findall(r"--[\w.]+", capsys.readouterr().out))
