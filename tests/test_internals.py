"""What we rely on in Lightning's private side: each name, each override's signature, and the order of calls."""

import ast
import contextlib
import functools
import inspect
from pathlib import Path

import lightgbm
import lightning as L
import pandas
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

import lightning_kan
from lightning_kan._lightning import loops
from lightning_kan._lightning.direct import DirectEpochLoop, SolverEpochLoop
from lightning_kan.callbacks import ScalingReport
from lightning_kan.cli.program import Program
from lightning_kan.solvers import NMF
from lightning_kan.strategies import KANDeepSpeedStrategy, ParameterServerStrategy
from tests import toys

ROOT = Path(lightning_kan.__file__).parent
LEANING = [*ROOT.glob("_lightning/*.py"), ROOT / "_core/internals.py"]
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}
LOOPS = [kind for kind in vars(loops).values() if isinstance(kind, type) and kind.__name__.startswith(("Async", "Sol"))]


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMED_TUPLE_METHODS


def private_names(path):
    """Yield the private attributes that a file uses on other objects."""
    for node in nodes(path):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield from filter(is_private, [node.attr])
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) in ("vars(trainer)", "vars(self.trainer)"):
            yield node.slice.value


@functools.cache
def owners():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    trainer, module, loader = toys.trainer(strategy="kan_ps", devices=1, max_steps=1), toys.Logistic(), toys.loader()
    trainer.fit(module, loader)
    loop, gloo = trainer.fit_loop, torch.distributed.ProcessGroupGloo
    parts = [trainer, loop, loop.epoch_loop, trainer._logger_connector, ModelCheckpoint(), EarlyStopping("x")]
    parts += [trainer._signal_connector, trainer._checkpoint_connector]
    parts += [DeepSpeedStrategy, DeepSpeedZeroOptimizer, DDPStrategy(), gloo, gloo._Options(), lightgbm.basic]
    return [
        *parts,
        lightgbm.Booster({"verbosity": -1}, lightgbm.Dataset(torch.eye(3).numpy(), [0, 1, 0])),
        pandas.DataFrame,
        torch,
        torch._C,
        torch.ones(1).untyped_storage(),
        torch.ones(1),
        module,
        torch.autograd.forward_ad,
        torch.nn.modules.module,
        trainer.optimizers[0],
        inspect.getmodule(torch.optim.Optimizer),
    ]


@pytest.mark.parametrize("name", sorted({name for path in LEANING for name in private_names(path)}))
def test_the_name_is_still_there(name):
    assert any(hasattr(owner, name) for owner in owners())


@pytest.mark.parametrize("package", sorted({path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py")}))
def test_a_package_uses_only_its_own_private_members(package):
    paths = {*ROOT.glob(f"{package}/**/*.py"), *ROOT.glob(package)} - {ROOT / package} or {ROOT / package}
    own = [node for path in paths for node in nodes(path)]
    defined = {node.name for node in own if isinstance(node, ast.FunctionDef)}
    defined |= {
        ast.unparse(node).removeprefix("self.") for node in own if isinstance(getattr(node, "ctx", 0), ast.Store)
    }
    for path in paths - {*LEANING}:
        assert set(private_names(path)) <= defined, path
        for node in nodes(path):
            if isinstance(node, ast.ImportFrom):
                assert not any(is_private(alias.name) for alias in node.names), path
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
                assert not (isinstance(name := getattr(node.args[1], "value", 0), str) and is_private(name)), path


def test_no_frame_is_read():
    readers = {"_getframe", "currentframe", "f_back", "f_locals"}
    assert not [path for path in ROOT.rglob("*.py") for node in nodes(path) if getattr(node, "attr", 0) in readers]


def overrides():
    direct = DirectEpochLoop, SolverEpochLoop
    for kind in (*LOOPS, *direct, loops.FetchProfiler, KANDeepSpeedStrategy, ParameterServerStrategy, Program):
        theirs = next(base for base in kind.__mro__ if base.__module__.startswith("lightning."))
        for name, method in vars(kind).items():
            if inspect.isfunction(method) and not name.startswith("__") and hasattr(theirs, name):
                yield pytest.param(method, getattr(theirs, name), id=f"{kind.__name__}.{name}")


@pytest.mark.parametrize(("ours", "theirs"), [*overrides()])
def test_an_override_has_lightnings_signature(ours, theirs):
    assert [*inspect.signature(ours).parameters] == [*inspect.signature(theirs).parameters]


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (loops.AsyncFitLoop, "run setup_data on_advance_start advance on_run_end"),
        (loops.AsyncEpochLoop, "on_run_start on_advance_end _num_ready_batches_reached _should_check_val_fx"),
        (loops.AsyncEpochLoop, "_update_learning_rates"),
        (loops.AsyncValidationLoop, "setup_data"),
        (loops.AsyncOptimization, "_training_step"),
        (loops.AsyncDataConnector, "_requires_distributed_sampler"),
        (loops.SolverFitLoop, "on_advance_end"),
        (loops.FetchProfiler, "start stop"),
        (KANDeepSpeedStrategy, "_init_optimizers"),
        (Program, "_parse_ckpt_path"),
    ],
)
def test_what_is_meant_to_override_does(kind, names):
    assert all(name in vars(kind) and hasattr(kind.__base__, name) for name in names.split())


PATCHED = {
    "on_validation_end": (EarlyStopping, "trainer pl_module"),
    "batch_to_device": (DDPStrategy, "batch device dataloader_idx"),
    "convert_input": (L.pytorch.plugins.Precision, "data"),
    "register_signal_handlers": (type(toys.trainer()._signal_connector), ""),
    "setup": (DeepSpeedStrategy, "trainer"),
    "lightning_module_state_dict": (DeepSpeedStrategy, ""),
    "on_train_epoch_start": (L.Callback, "trainer pl_module"),
    "on_train_batch_end": (TQDMProgressBar, "trainer pl_module outputs batch batch_idx"),
}


def test_each_patched_method_is_listed_with_its_signature():
    calls = [node for path in ROOT.rglob("*.py") for node in nodes(path) if isinstance(node, ast.Call)]
    assert sorted(call.args[1].value for call in calls if ast.unparse(call.func) == "_patched") == sorted(PATCHED)
    for name, (owner, parameters) in PATCHED.items():
        assert [*inspect.signature(getattr(owner, name)).parameters] == ["self", *parameters.split()]


class Script:
    """A loop's owner and its epochs in one, which notes each call. It has epoch 1 alone, of two batches."""

    def __init__(self):
        self.calls, self.epochs = [], iter([1, None])

    @contextlib.contextmanager
    def _noted(self, name):
        self.calls.append(f"{name}(")
        yield
        self.calls.append(")")

    def training(self):
        (loop := self.trainer.fit_loop).load_data()
        loop.open_epochs(self)
        return self._noted("training")

    def one_pass(self):
        return self._noted("pass")

    def making_iterator(self):
        return self._noted("iterator")

    def next_epoch(self):
        self.calls.append("next_epoch")
        return next(self.epochs)

    def validation_is_due(self, is_last_batch):
        self.calls.append("due?")
        return is_last_batch

    def scheduler_steps(self, interval):
        self.calls.append(f"schedule:{interval}")
        return 1

    def after_batch(self):
        self.calls.append("after_batch")

    def end_training(self):
        self.calls.append("end_training")


def test_lightning_calls_the_asynchronous_loops_in_this_order():
    script = Script()

    class Module(toys.Logistic):
        def training_step(self, batch, batch_idx):
            script.calls.append(f"step@{self.current_epoch}")

        def validation_step(self, batch, batch_idx):
            script.calls.append("validate")

        def on_train_end(self):
            script.calls.append("on_train_end")

    script.trainer = trainer = toys.trainer(max_epochs=5, num_sanity_val_steps=0)
    stock = trainer.fit_loop
    with contextlib.ExitStack() as stack:
        loops.install_async_loops(trainer, script, stack)
        trainer.fit(Module(), toys.loader(64), toys.loader(32))
    assert " ".join(script.calls) == (
        "training( next_epoch schedule:epoch pass( iterator( ) "
        "step@1 schedule:step due? after_batch step@1 schedule:step schedule:epoch due? validate after_batch ) "
        "next_epoch end_training on_train_end )"
    )
    assert trainer.fit_loop is stock
    assert (trainer.global_step, trainer.current_epoch) == (2, 2)


def test_lengths_are_summed_only_while_the_loop_says_that_it_is_measuring():
    calls = []

    class Noting(ParameterServerStrategy):
        def reduce(self, tensor, group=None, reduce_op="mean"):
            calls.append((float(tensor), self.lightning_module.trainer.fit_loop.measuring_loaders))
            return super().reduce(tensor, group, reduce_op)

    class Module(toys.Logistic):
        def train_dataloader(self):
            self.trainer.strategy.reduce(torch.tensor(-1))
            return toys.loader(96)

        def val_dataloader(self):
            self.trainer.strategy.reduce(torch.tensor(-2))
            return toys.loader(64)

        def validation_step(self, batch, batch_idx):
            self.trainer.strategy.reduce(torch.tensor(-3))

    toys.trainer(strategy=Noting(), devices=1, max_epochs=1).fit(Module())
    assert set(calls) == {(-1, False), (-2, False), (-3, False), (3, True), (2, True)}


def test_a_loop_class_of_the_users_keeps_its_overrides():
    class Counting(_FitLoop):
        epochs_ended = 0

        def on_advance_end(self):
            self.epochs_ended += 1
            super().on_advance_end()

    trainer = toys.trainer(strategy="kan_ps", devices=1)
    trainer.fit_loop = own = Counting(trainer, max_epochs=2)
    trainer.fit(toys.Logistic(), toys.loader())
    assert (trainer.fit_loop, own.epochs_ended) == (own, 2)


def test_a_solver_starts_before_any_callback_and_leaves_the_trainer_as_it_was():
    calls = []

    class Noting(L.Callback):
        def on_fit_start(self, trainer, module):
            calls.append((type(trainer.fit_loop), module.memory_plan is not None))

    trainer = toys.trainer(devices=1, callbacks=[Noting()])
    trainer.fit(NMF(1), torch.ones(6, 4))
    assert calls == [(loops.SolverFitLoop, True)]
    assert (type(trainer.fit_loop), trainer.max_epochs, trainer.limit_val_batches) == (_FitLoop, None, 1.0)


def test_stock_callbacks_that_wait_for_validation_act_after_each_of_a_solvers_steps(tmp_path):
    class Logging(NMF):
        def on_train_epoch_end(self):
            self.log("mine", 1.0)

    class Saving(ModelCheckpoint):
        def on_validation_end(self, trainer, module):
            raise AssertionError("nothing was validated")

    stopping = EarlyStopping("mine", patience=3)
    callbacks = [stopping, Saving(tmp_path, save_top_k=-1)]
    toys.trainer(devices=1, check_val_every_n_epoch=2, callbacks=callbacks).fit(
        Logging(3, tolerance=0), torch.rand(9, 8)
    )
    assert stopping.stopped_epoch == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"epoch={n}-step={n + 1}.ckpt" for n in range(4)]


def test_a_solver_skips_lightnings_hooks_only_where_nothing_watches_and_ends_the_same():
    class Looking(L.Callback):
        def on_train_end(self, trainer, module):
            self.loop = type(trainer.fit_loop.epoch_loop)

    class Watching(Looking):
        def on_train_batch_end(self, *_):
            pass

    found, x = {}, torch.rand(9, 8)
    for callback in (Looking(), Watching()):
        trainer = toys.trainer(devices=1, max_steps=60, callbacks=[callback])
        trainer.fit(solver := NMF(3, tolerance=0, seed=0), x)
        progress = trainer.fit_loop.state_dict()
        found[callback.loop] = solver.history, trainer.global_step, trainer.callback_metrics, progress
    assert found[SolverEpochLoop] == found[type(trainer.fit_loop.epoch_loop)]
    assert len(found) == 2


def test_a_solver_refuses_another_strategy_before_that_connects_its_ranks():
    with pytest.raises(ValueError, match="shards its own state"):
        toys.trainer(strategy="ddp", devices=1).fit(NMF(1), torch.ones(6, 4))
    assert not torch.distributed.is_initialized()


def test_the_users_profiler_stays_itself_while_fetches_are_timed():
    class Asking(toys.Logistic):
        def on_train_epoch_end(self):
            assert isinstance(self.trainer.profiler, SimpleProfiler)
            assert "run_training_batch" in self.trainer.profiler.summary()

    trainer = toys.trainer(max_epochs=1, profiler=(profiler := SimpleProfiler()), callbacks=[ScalingReport()])
    trainer.fit(Asking(), toys.loader())
    assert trainer.profiler is profiler
    assert len(profiler.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"]) == 8
