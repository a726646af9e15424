"""Private names of Lightning, torch and DeepSpeed are used in one file. If one moves, its test here names it."""

import ast
import functools
from pathlib import Path

import lightgbm
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning.pytorch.utilities import data

from lightning_kan._lightning import internals
from tests import toys

HOME = Path(internals.__file__)
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMED_TUPLE_METHODS


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield from filter(is_private, [node.attr])
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == "vars(trainer)":
            yield node.slice.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "_overridden":
            yield node.args[1].value


@functools.cache
def owners():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    trainer, module, loader = toys.trainer(strategy="kan_ps", devices=1, max_steps=1), toys.Logistic(), toys.loader()
    trainer.fit(module, loader)
    loop, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
    parts = [trainer, trainer.strategy, trainer._data_connector, module, loop, epochs, epochs.automatic_optimization]
    parts += [
        DeepSpeedStrategy,
        DeepSpeedZeroOptimizer,
        DDPStrategy(),
        trainer.precision_plugin,
        trainer._logger_connector,
    ]
    gloo = torch.distributed.ProcessGroupGloo
    parts += [gloo, gloo._Options(), trainer._accelerator_connector, loop._data_source, lightgbm.basic]
    return [*parts, ModelCheckpoint(), EarlyStopping("x"), loader, torch, torch._C, torch.ones(1).untyped_storage()]


@pytest.mark.parametrize("name", sorted(set(private_names(HOME)) - {"_getframe"}))
def test_the_name_is_still_there(name):
    assert any(hasattr(owner, name) for owner in owners()), f"{name} has moved: mend its use in {HOME.name}"


def test_the_function_that_is_recognised_by_its_name_is_still_there():
    assert data.has_len_all_ranks.__code__.co_name == "has_len_all_ranks"


def test_the_method_that_the_program_replaces_is_still_there():
    assert callable(LightningCLI._parse_ckpt_path)


@functools.cache
def our_private_names():
    """Those that the package's own classes define, and that its other modules may use."""
    nodes = [node for path in HOME.parent.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    defined |= {ast.unparse(node).removeprefix("self.") for node in stored}
    return defined - set(private_names(HOME))


def test_no_other_file_uses_a_private_name():
    for path in set(HOME.parent.rglob("*.py")) - {HOME}:
        assert set(private_names(path)) <= our_private_names(), path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "lightning.")):
                assert not any(map(is_private, [*node.module.split("."), *(alias.name for alias in node.names)])), path
