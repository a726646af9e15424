"""What every solver promises."""

import math
import threading
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_kan import TableDataModule, solvers
from lightning_kan._core.checkpoint import CheckpointError, read_score
from lightning_kan.callbacks import BackgroundAUPR
from lightning_kan.data import MatrixDataModule, ScanDataModule, SurvivalDataModule
from lightning_kan.matrix import MemoryPlanError
from lightning_kan.matrix.blocks import Blocks
from lightning_kan.strategies import WorkerError
from tests import toys
from tests.solvers import cases, contract
from tests.solvers.cases import CASES, assert_same, fit, stepped
from tests.solvers.job import Ending

pytestmark = pytest.mark.timeout(400)
each_solver = pytest.mark.parametrize("name", CASES)
JOBS = {"three devices": (3, {"devices": 3, "last": "SIGKILL"}), "two nodes": (2, {"num_nodes": 2, "last": "SIGSTOP"})}


def test_every_solver_has_a_case():
    kinds = [getattr(solvers, name) for name in solvers.__all__ if name != "Solver"]
    assert {kind.__name__ for kind in kinds if issubclass(kind, solvers.Solver)} == set(CASES)


@each_solver
@pytest.mark.parametrize("strategy", ["auto", "kan_ps"])
def test_it_stops_by_itself_and_logs_each_step(name, strategy, tmp_path):
    case, logger = CASES[name], CSVLogger(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", solvers.ConvergenceWarning)
        solver = fit(case.solver(), case.data(), strategy=strategy, logger=logger)
    history = np.array(solver.history)
    assert solver.converged
    assert solver.trainer.global_step == len(history) > 3
    logged = np.genfromtxt(logger.experiment.metrics_file_path, delimiter=",", names=True)
    np.testing.assert_array_equal(logged["objective"], history)
    known = history[~np.isnan(history)]
    assert known[-1] < known[0]
    assert not case.monotone or (np.diff(known) <= 1e-6 * known[0]).all()
    assert solver.objective == pytest.approx(known[-1], rel=1e-4 if name != "BoostedTrees" else 0.1)


@each_solver
def test_a_driver_with_no_trainer_ends_where_a_fit_does(name):
    case = CASES[name]
    driver = (alone := case.solver()).make_driver(case.data())
    steps = driver.run().steps
    alone.load_state_dict(driver.state())
    fitted = fit(case.solver(), case.data())
    assert (alone.converged, steps) == (True, len(fitted.history))
    assert_same(case, alone, fitted)


@each_solver
def test_a_limit_stops_it_with_a_warning_and_a_stock_checkpoint_resumes(name, tmp_path):
    case, keeper = CASES[name], ModelCheckpoint(tmp_path)
    trainer, solver = cases.trainer(max_steps=3, callbacks=[keeper], enable_checkpointing=True), case.solver()
    with pytest.warns(solvers.ConvergenceWarning, match=f"{name} ran out of steps at 3"):
        trainer.fit(solver, case.data())
    assert (trainer.global_step, len(solver.history), solver.converged) == (3, 3, False)
    assert torch.load(keeper.best_model_path, weights_only=True)["global_step"] == 3
    assert_same(case, type(solver).load_from_checkpoint(keeper.best_model_path), solver)
    # A bare solver takes its options from the checkpoint, and an epoch is a step.
    resumed = fit(type(solver)(), case.data(), keeper.best_model_path, max_epochs=7)
    assert resumed.trainer.global_step == len(resumed.history) == 7
    assert_same(case, resumed, fit(case.solver(), case.data(), max_steps=7))
    with pytest.raises(CheckpointError, match="other data"):
        fit(case.solver(), case.tiny(), keeper.best_model_path)


@each_solver
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree(name, ranks):
    case = CASES[name]
    assert_same(case, stepped(case.solver(), case.data(), 6, ranks), stepped(case.solver(), case.data(), 6))


@each_solver
def test_the_batched_path_of_gpus_agrees_with_the_kernels(name):
    case = CASES[name]
    assert_same(case, stepped(case.solver(), case.data(), 6, 2, kernels=False), stepped(case.solver(), case.data(), 6))


class Failing(Blocks):
    """Runs out of memory after the work of any block of over `most` rows."""

    most, failures = math.inf, 0

    def attempt(self, work, part):
        result = work(part)
        if part.stop - part.start > self.most:
            self.failures += 1
            raise torch.OutOfMemoryError("injected")
        return result


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"BoostedTrees", "BPR"}))
@pytest.mark.parametrize("ranks", [1, 4])
def test_ranks_that_run_out_of_memory_at_different_sizes_give_the_same_answer(name, ranks):
    case, made = CASES[name], []

    def prepare(job):
        job.blocks = Failing(1)
        job.blocks.most = (5, math.inf, 2, 3)[job.communicator.rank] * (10 if name == "ALS" else 1)
        made.append(job.blocks)

    solver = stepped(case.solver(), case.data(), 4, ranks, kernels=False, prepare=prepare)
    assert all(blocks.failures and blocks.rows <= blocks.most for blocks in made if blocks.most < math.inf)
    assert_same(case, solver, stepped(case.solver(), case.data(), 4))


@each_solver
def test_what_cannot_fit_is_refused_with_a_budget_that_fits(name):
    case = CASES[name]
    with pytest.raises(MemoryPlanError, match=rf"{name} needs [\d,]+ bytes") as refusal:
        fit(case.solver(memory="1kB"), case.data())
    solver = fit(case.solver(memory=str(refusal.value).rpartition("a budget of ")[2]), case.data(), max_steps=4)
    assert solver.memory_plan.peak <= solver.memory_plan.budget
    assert_same(case, solver, fit(case.solver(), case.data(), max_steps=4))


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    folder, (processes, options) = tmp_path_factory.mktemp("job"), JOBS[request.param]
    return folder, contract.run_job(folder, processes, CASES, **options), options["last"]


@each_solver
def test_across_processes(job, name):
    contract.check(*job[:2], name)


def test_early_stopping_ends_every_rank_and_keeps_the_best_round(job):
    folder, notes, _ = job
    last, best = (
        solvers.BoostedTrees.load_from_checkpoint(folder / name) for name in ("early.ckpt", "early/best.ckpt")
    )
    assert [own["early"] for own in notes] == [last.step_record.steps] * len(notes)
    assert best.rounds == last.rounds == last.step_record.steps - 3
    assert read_score(folder / "early/best.ckpt").score == pytest.approx(max(last.step_record.scores))


@pytest.mark.parametrize("name", ["BoostedTrees", "Falkon"])
def test_a_background_thread_that_is_far_behind_does_not_move_the_step_at_which_it_stops(name):
    gate = threading.Event()

    class Behind(BackgroundAUPR):
        def _work(self, trainer):
            score = super()._work(trainer)
            return lambda snapshot: gate.wait(toys.PATIENCE) and score(snapshot)

        def on_train_end(self, trainer, pl_module):
            gate.set()
            super().on_train_end(trainer, pl_module)

    def stopped(*callbacks):
        x, y = cases.table(300)
        stopping = EarlyStopping("val/aupr", min_delta=0.02, patience=2, mode="max", check_on_train_epoch_end=False)
        solver = fit(CASES[name].solver(), TableDataModule(x, y > 0.8), max_steps=60, callbacks=[*callbacks, stopping])
        assert stopping.wait_count == 2
        return solver.trainer.global_step, solver.predict_proba(x).tolist()

    assert stopped(behind := Behind()) == stopped()
    assert behind.results


def test_a_killed_or_frozen_rank_ends_the_others_with_its_name(job):
    _, notes, how = job
    cause = "died or was cut off" if how == "SIGKILL" else "gave no sign of life for 3 seconds"
    for own in notes[:-1]:
        assert own["last"].startswith(f"WorkerError: rank {len(notes) - 1} {cause}")


def test_ranks_that_the_trainer_starts_leave_the_result_in_the_caller_and_no_process_behind():
    import psutil

    case = CASES["NMF"]
    assert_same(case, fit(case.solver(), case.data(), strategy="kan_ps", devices=2), fit(case.solver(), case.data()))
    with pytest.raises(WorkerError, match="rank 1 died"):
        fit(case.solver(), case.data(), strategy="kan_ps", devices=2, callbacks=[Ending("SIGKILL")])
    assert not [child for child in psutil.Process().children() if "worker" in " ".join(child.cmdline())]


@pytest.mark.parametrize("options", [{}, {"check_val_every_n_epoch": 2}, {"val_check_interval": 5}])
def test_stock_callbacks_that_monitor_see_every_step(tmp_path, options):
    stopper = EarlyStopping("objective", min_delta=1e9, patience=2)
    keeper = ModelCheckpoint(tmp_path, monitor="objective", save_top_k=-1)
    solver = fit(solvers.NMF(3), cases.low_rank(), callbacks=[stopper, keeper], enable_checkpointing=True, **options)
    assert sorted(map(float, keeper.best_k_models.values()), reverse=True) == pytest.approx(solver.history)
    assert len(solver.history) == 3


def test_a_second_fit_starts_afresh_and_a_converged_one_resumes_to_nothing(tmp_path):
    solver = fit(solvers.NMF(3), cases.low_rank(30))
    assert fit(solver, cases.low_rank()).history == fit(solvers.NMF(3), cases.low_rank()).history
    solver.trainer.save_checkpoint(tmp_path / "done.ckpt")
    assert fit(solvers.NMF(), cases.low_rank(), tmp_path / "done.ckpt").history == solver.history
    assert fit(solvers.NMF(tolerance=1e-7), cases.low_rank(), tmp_path / "done.ckpt").objective < solver.objective
    for other, complaint in (
        (solvers.NMF(4), "has rank=3, but the model has 4"),
        (solvers.MDS(), "holds NMF, not MDS"),
    ):
        with pytest.raises(CheckpointError, match=complaint):
            fit(other, cases.low_rank(), tmp_path / "done.ckpt")


@pytest.mark.parametrize(
    ("data", "options", "complaint"),
    [
        (None, {}, "takes a MatrixDataModule, but fit was given no data"),
        (CASES["Falkon"].data(), {}, "given a TableDataModule"),
        (MatrixDataModule([[1.0]]), {"strategy": "ddp"}, 'use strategy="kan_ps"'),
        (MatrixDataModule([[1.0]]), {"precision": "bf16-mixed"}, "computes in float32 or float64"),
    ],
)
def test_what_a_solver_cannot_use_is_named(data, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(solvers.NMF(), data, **options)


@each_solver
@pytest.mark.parametrize("option", [{"tolerance": -1}, {"memory": "lots"}, {"memory_slack": 2}])
def test_bad_shared_options_are_refused(name, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        CASES[name].solver(**option)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("NMF", lambda: cases.low_rank()[::-1]),
        ("MDS", lambda: cases.table(60)[0][::-1]),
        ("PET", lambda: ScanDataModule(cases.scan()[0], system=cases.scan()[1], background=2)),
        ("CoxLasso", lambda: SurvivalDataModule(cases.survival()[0][:, ::-1], cases.survival()[1:])),
        ("ALS", lambda: cases.interactions().set_column(0, "user", [cases.interactions()["user"].to_numpy() + 1])),
    ],
)
def test_a_resume_refuses_data_that_differs_only_a_little(name, other, tmp_path):
    fit(CASES[name].solver(), CASES[name].data(), max_steps=1).trainer.save_checkpoint(tmp_path / "one.ckpt")
    with pytest.raises(CheckpointError, match="other data"):
        fit(CASES[name].solver(), other(), tmp_path / "one.ckpt")
