"""Whole fits on a GPU."""

import csv
import json

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import FastKAN, KANClassifier, KANRegressor, TableDataModule, fit
from lightning_kan.callbacks import BackgroundAUPR, BackgroundRMSE, BestCheckpoint
from lightning_kan.data import DataError, convert, on_device
from lightning_kan.kan import GraphedStep
from lightning_kan.metrics import average_precision
from lightning_kan.strategies import KANDeepSpeedStrategy, ParameterServerStrategy

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(scope="module", autouse=True)
def _no_process_group_is_left():
    yield  # DeepSpeed cannot start a second one in a process, so its tests come last and share it.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def rows(n, seed=0):
    """Features, and their distance from a ring."""
    x = torch.randn(n, 4, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :2].norm(dim=1) - 1.7).abs()


def table(target=lambda distance: distance < 0.3):
    x, distance = rows(4000)
    return TableDataModule(x, target(distance), batch_size=128)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 25}
    keeps = any(isinstance(callback, BestCheckpoint) for callback in options.get("callbacks", ()))
    return L.Trainer(**quiet | {"accelerator": "cuda", "devices": 1, "enable_checkpointing": keeps} | options)


def assert_the_best_scores_alike_on_a_cpu(best):
    model = KANClassifier.load_from_checkpoint(best.best_model_path, map_location="cpu")
    x, distance = rows(1000, seed=1)
    assert average_precision(model.predict_proba(x), distance < 0.3) > 0.8
    (again,) = trainer(accelerator="cpu").validate(model, table(), verbose=False)
    assert again["val/aupr"] == pytest.approx(best.best_model_score, abs=1e-3)


class NoWaiting(L.Callback):
    """From the second epoch on, any wait for the GPU between one step's start and the next raises."""

    def on_train_batch_start(self, trainer, module, batch, index):
        # The last batch has a size of its own, whose kernels may still have to be timed.
        watched = trainer.current_epoch > 0 and index < trainer.num_training_batches - 1
        torch.cuda.set_sync_debug_mode("error" if watched else "default")


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_it_learns_and_its_checkpoint_scores_alike_on_a_cpu(tmp_path, precision, graph):
    best = BestCheckpoint(tmp_path)
    fitting = trainer(precision=precision, strategy="kan_ps", callbacks=[BackgroundAUPR(every_n_steps=10), best])
    fitting.fit(KANClassifier(cuda_graph=graph), table())
    assert_the_best_scores_alike_on_a_cpu(best)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_the_host_never_waits_within_a_step_and_the_loss_is_still_logged(tmp_path, precision, graph):
    fitting = trainer(
        precision=precision,
        max_epochs=3,
        limit_val_batches=0,
        callbacks=[NoWaiting()],
        logger=CSVLogger(tmp_path, name="", version=""),
        log_every_n_steps=10,
        enable_progress_bar=True,
    )
    fitting.fit(KANClassifier(cuda_graph=graph, class_weight="balanced"), table())
    with (tmp_path / "metrics.csv").open() as file:
        logged = {int(row["step"]): float(row["train/loss"]) for row in csv.DictReader(file)}
    assert list(logged) == list(range(9, fitting.global_step, 10))
    assert logged[79] < logged[9]


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}], ids=str)
def test_a_graph_trains_as_the_same_steps_do_one_by_one(options):
    outputs, captured = [], []

    class Watch(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            captured.append(module._step.graph is not None and module._step.graph.step.is_captured)

    for graph in (False, True):
        torch.manual_seed(0)
        model = KANClassifier(cuda_graph=graph, graph_steps=0, backend="triton", dropout=0.0, learning_rate=0.003)
        trainer(max_epochs=1, callbacks=[Watch()], **options).fit(model, table())
        outputs.append(model.predict_proba(rows(100, seed=1)[0]))
    assert captured == [False, True]
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("steps", [1, 4])
def test_replayed_steps_train_as_lightnings_do(steps, recwarn):
    outputs, captured = [], []

    class Watch(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            captured.append(module._replayed is not None and module._replayed.whole_steps.is_captured)

    for graph_steps in (0, steps):
        torch.manual_seed(0)
        model = KANClassifier(graph_steps=graph_steps, dropout=0.0, learning_rate=0.003)
        trainer(max_epochs=2, callbacks=[Watch()]).fit(model, table())
        outputs.append(model.predict_proba(rows(100, seed=1)[0]))
    assert (captured[1], captured[3]) == (False, True)
    assert not [each for each in recwarn if "graph" in str(each.message)]
    torch.testing.assert_close(*outputs, atol=0.02, rtol=0)


@pytest.mark.parametrize(("room", "way"), [(0, "is streamed to cuda"), (1 << 30, "is kept on cuda")])
def test_it_learns_from_shards_that_the_gpu_decodes(tmp_path, monkeypatch, caplog, room, way):
    monkeypatch.setattr(on_device, "room_on", lambda device: room)
    caplog.set_level("INFO", "lightning_kan")
    x, distance = rows(4000)
    order = distance.argsort()
    convert(torch.cat([x, (distance < 0.3)[:, None]], 1)[order].numpy(), tmp_path / "shards", dtype="float16")
    trainer().fit(model := KANClassifier(), TableDataModule(tmp_path / "shards", target=-1, batch_size=128))
    assert way in caplog.text
    assert "could not decode" not in caplog.text
    x, distance = rows(1000, seed=1)
    assert average_precision(model.predict_proba(x), distance < 0.3) > 0.8


def test_a_whole_step_with_its_optimiser_replays(gpu):
    batches, weights = torch.randn(12, 64, 5, device=gpu), []
    for graphed in (False, True):
        torch.manual_seed(0)
        model = FastKAN([5, 4, 1], backend="triton").to(gpu)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)

        def step(x, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        run = GraphedStep(step) if graphed else step
        for number, x in enumerate(batches):
            run(x[:50] if number == 8 else x)
        weights.append(model.state_dict())
    assert run.is_captured
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_classes_and_numbers_train_under_a_graph(tmp_path):
    x, distance = rows(1000, seed=1)
    classifier, edges = KANClassifier(cuda_graph=True), torch.tensor([0.3, 0.9])
    trainer(precision="bf16-mixed").fit(classifier, table(lambda distance: torch.bucketize(distance, edges)))
    assert (classifier.predict_proba(x).argmax(1) == torch.bucketize(distance, edges)).float().mean() > 0.8
    regressor, scoring = KANRegressor(cuda_graph=True), BackgroundRMSE()
    trainer(precision="bf16-mixed", callbacks=[scoring]).fit(regressor, table(lambda distance: distance + 5000))
    assert (regressor.predict(x) - 5000 - distance).square().mean().sqrt() < 0.1
    assert scoring.results[-1].metrics["val/rmse"] < 0.1


def test_a_wrong_label_late_in_the_data_is_named():
    x, y = torch.randn(70_000, 2), (torch.rand(70_000) < 0.5).float()
    y[-1] = 2
    with pytest.raises(DataError, match="found 2"):
        trainer().fit(KANClassifier([4], members=1), DataLoader(TensorDataset(x, y), 4096))


def test_the_compiled_model_trains(tmp_path):
    class Compiled(KANClassifier):
        def configure_model(self):
            self.network.compile(fullgraph=True)

    best = BestCheckpoint(tmp_path)
    trainer(precision="bf16-mixed", callbacks=[BackgroundAUPR(), best]).fit(model := Compiled(), table())
    assert_the_best_scores_alike_on_a_cpu(best)
    x = rows(100)[0].cuda()
    loaded = KANClassifier.load_from_checkpoint(best.best_model_path).eval()
    torch.testing.assert_close(torch.compile(loaded, fullgraph=True)(x), loaded(x), atol=1e-3, rtol=1e-3)
    assert model._plan == loaded._plan


@pytest.mark.parametrize(
    ("mode", "precision"), [("running", "bf16-mixed"), ("ensemble", "16-mixed"), ("gradient", "32")]
)
def test_two_workers_share_the_gpu(tmp_path, mode, precision):
    pytest.importorskip("cloudpickle")
    pytest.importorskip("joblib")
    best, strategy = BestCheckpoint(tmp_path), ParameterServerStrategy(mode, 4, workers_per_device=2)
    fitting = trainer(strategy=strategy, precision=precision, max_epochs=60, callbacks=[BackgroundAUPR(), best])
    fitting.fit(KANClassifier(cuda_graph=mode == "running"), table())
    workers = strategy.report().workers
    assert sum(worker.rows for worker in workers) == 60 * 3400
    assert all(worker.exchanges and not (worker.refused or worker.lost) for worker in workers)
    assert_the_best_scores_alike_on_a_cpu(best)


@pytest.mark.parametrize("mode", ["running", "gradient"])
def test_a_worker_on_each_of_two_gpus_stays_off_the_other(tmp_path, mode):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")

    def check(trainer, _):
        assert trainer.is_global_zero or not torch._C._cuda_hasPrimaryContext(0)

    callbacks = [
        BackgroundAUPR(),
        best := BestCheckpoint(tmp_path),
        L.pytorch.callbacks.LambdaCallback(on_train_end=check),
    ]
    strategy = ParameterServerStrategy(mode)
    trainer(strategy=strategy, devices=2, max_epochs=60, callbacks=callbacks).fit(KANClassifier(), table())
    assert sum(worker.rows for worker in strategy.report().workers) == 60 * 3400
    assert_the_best_scores_alike_on_a_cpu(best)


def test_a_run_fills_its_folder_and_resumes(tmp_path):
    pytest.importorskip("matplotlib")
    train, val = (DataLoader(TensorDataset(x, distance < 0.3), 128) for x, distance in (rows(3000), rows(500, 1)))
    fit(train, val, out=tmp_path, devices=1, max_epochs=3)
    model = fit(train, val, out=tmp_path, devices=1, max_epochs=6, ckpt_path=tmp_path / "last.ckpt")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["rows_seen"], len(list((tmp_path / "plots").glob("*.png")))) == (9000, 4)
    x, distance = rows(500, 1)
    assert average_precision(model.predict_proba(x), distance < 0.3) == pytest.approx(
        summary["best_val_aupr"], abs=1e-3
    )


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [
        (lambda: "kan_deepspeed", "32-true"),
        (lambda: KANDeepSpeedStrategy(3, offload_optimizer=True, offload_parameters=True), "bf16-mixed"),
        (lambda: "deepspeed_stage_2_offload", "16-mixed"),
        (lambda: "deepspeed_stage_3", "32-true"),
    ],
    ids=["ours-2", "ours-3-offload", "lightnings-2-offload", "lightnings-3"],
)
def test_deepspeed_trains_and_leaves_an_ordinary_checkpoint(tmp_path, strategy, precision):
    pytest.importorskip("deepspeed")
    best = BestCheckpoint(tmp_path)
    trainer(strategy=strategy(), precision=precision, callbacks=[BackgroundAUPR(), best]).fit(KANClassifier(), table())
    assert_the_best_scores_alike_on_a_cpu(best)
