"""The solvers through the program."""

import json
import os
import shutil
import signal
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from lightning.pytorch import Callback
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import average_precision_score

from lightning_kan import solvers
from lightning_kan.solvers.pet import phantom, simulate
from tests.solvers import cases

pytestmark = pytest.mark.timeout(240)
QUIET = "--trainer.enable_progress_bar false"


def summary(*files):
    usual = {"config.yaml", "metrics.csv", "best.ckpt", "last.ckpt", "plots", "summary.json"}
    assert {path.name for path in Path("run").iterdir() if "earlier" not in path.name} == {*usual, *files}
    assert Path("run/plots/objective.png").exists()
    found = json.loads(Path("run/summary.json").read_text())
    assert min(found["rows_seen"], found["fit_seconds"], found["rows_per_second"], found["workers"]) > 0
    return found


class Interrupting(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 4:
            os.kill(os.getpid(), signal.SIGTERM)


def test_nmf_is_interrupted_resumed_on_two_ranks_repeated_and_used(cli):
    np.save("x.npy", x := cases.low_rank())
    with pytest.raises(SystemExit, match="143"):
        cli(f"fit --model NMF --model.rank 3 --data.path x.npy --trainer.callbacks+ {__name__}.Interrupting {QUIET}")
    assert solvers.NMF.load_from_checkpoint("run/last.ckpt").step_record.steps == 5
    assert "converged" in cli(f"fit --ckpt_path run/last.ckpt --data.path x.npy --trainer.devices 2 {QUIET}")
    found, w, h = summary("W.npy", "H.npy"), np.load("run/W.npy"), np.load("run/H.npy")
    assert (found["objective"], found["workers"]) == (pytest.approx(((x - w @ h) ** 2).sum()), 2)
    assert pd.read_csv("run/metrics.csv").step.tolist() == [*range(1, found["steps"] + 1)]
    cli("fit --config run/config.yaml --trainer.devices 1")
    assert summary("W.npy", "H.npy")["objective"] == pytest.approx(found["objective"])
    assert Path("run/earlier-1/W.npy").exists()
    cli("predict --ckpt_path run/best.ckpt --data.path x.npy --out w.csv")
    np.testing.assert_allclose(pd.read_csv("w.csv"), w, atol=0.01)


def test_mds_of_named_dissimilarities(cli):
    gaps, names = pdist(cases.table(6)[0]), [*"abcdef"]
    pd.DataFrame(squareform(gaps), names, names).to_csv("d.csv")
    cli(f"fit --model MDS --model.precomputed true --data.path d.csv {QUIET}")
    assert summary("embedding.npy")["objective"] == pytest.approx(
        ((gaps - pdist(np.load("run/embedding.npy"))) ** 2).sum()
    )
    cli("predict --ckpt_path run/best.ckpt --data.path d.csv")
    assert pd.read_csv("scores.csv").id.tolist() == names


def test_pet_of_a_ring(cli):
    counts, truth = simulate(phantom(16), 40)
    np.save("counts.npy", counts)
    cli(
        f"fit --model PET --model.size 16 --model.penalty tv --model.regularization 0.01 --data.path counts.npy {QUIET}"
    )
    summary("image.npy")
    assert np.corrcoef(np.load("run/image.npy").ravel(), truth.ravel())[0, 1] > 0.95
    with pytest.raises(SystemExit):
        cli("predict --ckpt_path run/best.ckpt --data.path counts.npy")


def test_cox_writes_coefficients_in_the_inputs_units(cli):
    x, time, event = cases.survival()
    frame = pd.DataFrame(x * 10).add_prefix("gene, ").assign(time=time, event=event * 1)
    frame.to_csv("s.csv", index=False)
    cli(f"fit --model CoxLasso --model.regularization 0.5 --data.path s.csv --data.target [time,event] {QUIET}")
    found, coef = summary("coef.csv", "path.csv"), pd.read_csv("run/coef.csv").set_index("feature").coef
    assert found["nonzero"] == (coef != 0).sum() > 1
    cli("predict --ckpt_path run/best.ckpt --data.path s.csv")
    np.testing.assert_allclose(pd.read_csv("scores.csv").score, frame[coef.index] @ coef, atol=1e-9)
    assert "test/concordance: 0.7" in cli("test --ckpt_path run/best.ckpt --data.path s.csv --data.target [time,event]")


@pytest.mark.parametrize(
    "model", ["Falkon --model.centers 60", "BoostedTrees --model.max_depth 2 --model.early_stopping_round=9"]
)
def test_a_table_solver_is_run_as_the_kan_is(cli, table, model):
    cli(f"fit --model {model} --data.path t.parquet --data.target label --data.split_column split {QUIET}")
    found, test = summary(*["model.txt"] * ("Trees" in model)), table.split == "test"
    cli("predict --ckpt_path run/best.ckpt --data.path t.parquet")
    score = average_precision_score(table.label[test] == "yes", pd.read_csv("scores.csv").score[test])
    assert found["test_aupr"] == pytest.approx(score)
    assert f"{score:.3f}"[:4] in cli("test --ckpt_path run/best.ckpt --data.path t.parquet")
    if "Trees" in model:
        booster = lightgbm.Booster(model_file="run/model.txt")
        assert (booster.num_trees(), booster.params["max_depth"]) == (found["steps"] - 9, 2)
    cli(
        f"fit --model {model} --data.path t.parquet --data.target b --data.split_column split "
        f"--trainer.max_steps 3 {QUIET}"
    )
    assert json.loads(Path("run/summary.json").read_text())["test_rmse"] > 0


@pytest.mark.parametrize("model", ["ALS", "BPR"])
def test_a_recommender_keeps_its_best_step_and_recommends(cli, model):
    pairs = cases.interactions().to_pandas().assign(item=lambda frame: "i" + frame.item.astype(str))
    pairs.to_csv("i.csv", index=False)
    cli(
        f"fit --model {model} --model.factors 3 --model.patience 2 --model.regularization 0.01 "
        f"--data.path i.csv --data.val_fraction 0.2 {QUIET}"
    )
    found = summary("user_factors.npy", "item_factors.npy", "user_ids.csv", "item_ids.csv")
    assert f"val/ndcg: {found['best_val_ndcg']:.6g}" in cli(
        "validate --ckpt_path run/best.ckpt --data.path i.csv --data.val_fraction 0.2"
    )
    users, items = (
        pd.DataFrame(np.load(f"run/{side}_factors.npy"), pd.read_csv(f"run/{side}_ids.csv")[side])
        for side in ("user", "item")
    )
    cli("predict --ckpt_path run/best.ckpt --data.path i.csv")
    np.testing.assert_allclose(
        pd.read_csv("scores.csv").score, (users.loc[pairs.user].values * items.loc[pairs.item].values).sum(1), atol=1e-5
    )
    cli("recommend --ckpt_path run/best.ckpt --data.path i.csv --k 2 --out r.parquet")
    served = pq.read_table("r.parquet").to_pandas()
    assert (len(served), len(served.merge(pairs))) == (180, 0)
    assert "Wrote 6 rows" in cli("recommend --ckpt_path run/best.ckpt --users 3 5 --k 3")
    assert "Wrote 10 rows" in cli("recommend --ckpt_path run/best.ckpt --similar_to i3")


def test_a_dry_run_prints_the_plan_or_what_would_fit(cli, capsys):
    line = "plan --model ALS --shape 160000000 151000000 --entries 2e9 --accelerator gpu --model.memory 16GB"
    assert "the user factors" in (printed := cli(f"{line} --devices 4 --model.storage float16"))
    assert "5.1 GB" in printed
    with pytest.raises(SystemExit):
        cli(f"{line} --devices 4")
    assert "factors=49, or with 5 devices" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--model NMF --data.path t.parquet", "column 'colour' of 't.parquet' holds"),
        (
            "--model NMF --data.path t.parquet --data.ignore_columns [colour,label,split]",
            "NMF needs finite values of 0",
        ),
        (
            "--model BoostedTrees --model.max_dept 2 --data.path t.parquet --data.target label",
            "did you mean 'max_depth'",
        ),
        ("--model Falkon --model.memory 1kB --data.path t.parquet --data.target label", "Falkon needs"),
    ],
)
def test_a_mistake_is_one_line_and_makes_no_run(cli, capsys, line, complaint):
    with pytest.raises(SystemExit, match="1"):
        cli(f"fit {line}")
    assert complaint in capsys.readouterr().err.splitlines()[-1]
    assert not Path("run").exists()


def test_a_regression_task_chooses_the_regressor_whatever_options_are_given(cli):
    cli(
        f"fit --data.task regression --model.hidden [4] "
        f"--data.path t.parquet --data.target b --trainer.max_steps 2 {QUIET}"
    )
    assert "KANRegressor" in Path("run/config.yaml").read_text()


def test_centres_come_from_a_text_file_which_the_config_still_names_after_resumes(cli, table):
    table[:7].to_csv("c.csv", index=False)
    cli(
        f"fit --model Falkon --model.centers c.csv --data.path t.parquet --data.target label "
        f"--data.split_column split {QUIET}"
    )
    assert len(solvers.Falkon.load_from_checkpoint("run/best.ckpt").centers) == 7
    Path("c.csv").unlink()
    for _ in range(2):
        cli(f"fit --ckpt_path run/last.ckpt {QUIET}")
        assert "centers: c.csv" in Path("run/config.yaml").read_text()


def test_a_resume_in_another_folder_keeps_the_best_step_and_every_option(cli):
    pq.write_table(cases.interactions(), "i.parquet")
    cli(
        f"fit --model ALS --model.regularization 0.01 --model.patience 1 "
        f"--data.path i.parquet --data.val_fraction 0.3 {QUIET}"
    )
    cli("fit --config run/config.yaml --ckpt_path run/last.ckpt --out more --model.patience 2 --model.tolerance 0")
    first, second = (solvers.ALS.load_from_checkpoint(f"{folder}/best.ckpt").step_record for folder in ("run", "more"))
    assert second.scores[-1] == max(second.scores) >= first.scores[-1]
    line = f"--data.path t.parquet --data.target label --out trees {QUIET}"
    cli(f"fit --model BoostedTrees --model.max_depth 2 --model.eta 0.5 --model.num_iterations 2 {line}")
    assert "after 4 steps" in cli(f"fit --ckpt_path trees/last.ckpt --model.n_estimators 4 {line}")
    assert all(option in Path("trees/config.yaml").read_text() for option in ("max_depth: 2", "learning_rate: 0.5"))


def test_labels_and_weights_come_from_text_files(cli, table):
    x, time, event = cases.survival()
    np.save("x.npy", x)
    pd.DataFrame({"time": time, "event": event * 1, "age": x[:, 1] ** 2}).to_csv("people.csv", index=False)
    outcomes = "--data.labels people.csv --data.target [time,event] --data.covariates [age]"
    cli(f"fit --model CoxLasso --data.path x.npy {outcomes} {QUIET}")
    assert pd.read_csv("run/coef.csv").feature.iloc[-1] == "age"
    np.savetxt("positive.csv", x > 0, "%d", ",")
    cli(f"fit --model NMF --model.rank 1 --data.path x.npy --data.weights positive.csv {QUIET}")
    assert np.load("run/W.npy").shape == (80, 1)
    table[["a", "b"]].to_parquet("features.parquet")
    table[["label"]].to_csv("labels.csv", index=False)
    cli(f"fit --model Falkon --model.centers 20 --data.path features.parquet --data.labels labels.csv {QUIET}")
    assert solvers.Falkon.load_from_checkpoint("run/best.ckpt").output_names == ["label"]


def test_results_are_set_aside_with_their_run_and_a_users_own_file_is_never_overwritten(cli):
    Path("run").mkdir()
    np.save("run/W.npy", x := cases.low_rank())
    cli(f"fit --model NMF --model.rank 3 --data.path run/W.npy {QUIET}")
    np.testing.assert_array_equal(np.load("run/earlier-1/W.npy"), x)
    cli(f"fit --data.path t.parquet --data.target label --data.split_column split --trainer.max_steps 1 {QUIET}")
    assert [path.as_posix() for path in Path("run").rglob("H.npy")] == ["run/earlier-2/H.npy"]


@pytest.mark.parametrize("copy", ["run/kept.ckpt", "kept.ckpt"])
def test_a_resume_from_a_copy_finds_its_own_best_step_and_overwrites_no_other_run(cli, copy):
    pq.write_table(cases.interactions(), "i.parquet")
    line = f"--data.path i.parquet --data.val_fraction 0.3 {QUIET}"
    cli(f"fit --model ALS --model.factors 8 --model.regularization 0.01 --model.patience 2 {line}")
    first, factors = json.loads(Path("run/summary.json").read_text()), np.load("run/item_factors.npy")
    assert first["best_step"] < first["steps"]
    shutil.copy("run/last.ckpt", copy)
    cli(f"fit --model ALS --model.factors 3 {line}")
    cli(f"fit --ckpt_path {copy} {line}")
    np.testing.assert_array_equal(np.load("run/item_factors.npy"), factors)
    assert np.load("run/earlier-2/item_factors.npy").shape[1] == 3
