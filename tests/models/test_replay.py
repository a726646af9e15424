"""Steps that are replayed. A tape stands in for a CUDA graph: it too holds its operators, addresses and numbers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_kan import KANClassifier, KANRegressor, TableDataModule
from lightning_kan._core.checkpoint import read_checkpoint
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.kan import graphs
from lightning_kan.models import replay
from tests import toys

pytestmark = pytest.mark.timeout(200)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags} or (
            operator is torch.ops.aten.index.Tensor and arguments[1][-1].dtype == torch.int64
        ), f"{operator} would wait for the device"
        result = operator(*arguments, **keywords or {})
        if torch.Tag.inplace_view not in operator.tags:
            self.calls.append(
                (operator, *tree_map_only(torch.Tensor, torch.detach, (arguments, keywords or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, keywords, result in self.calls:
            for place, value in zip(tree_leaves(result), tree_leaves(operator(*arguments, **keywords)), strict=True):
                if torch.is_tensor(place) and place.data_ptr() != value.data_ptr():
                    place.copy_(value)


@pytest.fixture
def replays(monkeypatch):
    """The name of each function that is replayed."""
    names = []

    def record(step, inputs, stream):
        with Tape() as tape:
            result = step(*inputs)
        return lambda: names.append(step.__name__) or tape.replay() or result

    monkeypatch.setattr(graphs, "can_record", lambda tensor: True)
    monkeypatch.setattr(graphs, "record", record)
    return names


def fitted(kind=KANClassifier, trainer=None, **options):
    torch.manual_seed(0)
    x, y = toys.rows(1000)
    model = kind([4], members=1 + (options.get("recipe") is None), backend="plain", dropout=0.0, **options)
    trainer = toys.trainer(**{"max_epochs": 2, "strategy": "kan_ps"} | (trainer or {}))
    trainer.fit(model, TableDataModule(x, y, batch_size=24))
    return model


@pytest.mark.parametrize(
    ("options", "graph"),
    [({"graph_steps": 2}, "_whole_steps"), ({"graph_steps": 1, "optimizer": "adamw"}, "_loss_and_gradients")],
    ids=str,
)
def test_replays_train_as_the_steps_do_one_by_one(replays, options, graph):
    options |= {"learning_rate": 0.01}
    models = [fitted(KANRegressor, {}, **options | change) for change in ({}, {"graph_steps": 0})]
    assert replays.count(graph) > 20
    x = toys.rows(100, seed=1)[0]
    torch.testing.assert_close(*(model.predict(x) for model in models), atol=2e-3, rtol=0)


def test_a_snapshot_holds_the_steps_that_were_waiting(tmp_path):
    states = []
    for steps in (0, 5):
        scoring, folder = BackgroundAUPR(every_n_steps=9, max_waiting=9), tmp_path / str(steps)
        fitted(trainer={"max_steps": 19, "callbacks": [scoring, BestCheckpoint(folder, top_k=9)]}, graph_steps=steps)
        checkpoints = {each["global_step"]: each for each in map(read_checkpoint, folder.glob("*.ckpt"))}
        states.append([checkpoints[step]["state_dict"] for step in (9, 18, 19)])
    torch.testing.assert_close(*states, atol=2e-3, rtol=0)


def test_dropout_lookups_and_mixed_precision_pass_the_check_of_a_replay(replays, recwarn):
    model = KANClassifier([4], members=2, backend="plain", class_weight="balanced", graph_steps=1)
    table = TableDataModule(toys.shop_table(600), "y", batch_size=32, device_batches=True)
    toys.trainer(max_epochs=1, precision="bf16-mixed").fit(model, table)
    assert not [warning.message for warning in recwarn if "CUDA graph" in str(warning.message)]
    assert replays.count("_whole_steps") > 3


@pytest.mark.parametrize("fault", ["gave other numbers", "cannot capture"])
def test_a_graph_that_fails_its_check_changes_nothing(monkeypatch, fault):
    def record(step, inputs, stream):
        result = step(*inputs)
        if fault == "cannot capture":
            raise RuntimeError(fault)
        return lambda: result if step.__name__ != "_loss_and_gradients" else (result[0], result[1] * 2)

    expected = fitted(trainer={"max_steps": 30}, graph_steps=2).state_dict()
    monkeypatch.setattr(graphs, "can_record", lambda tensor: True)
    monkeypatch.setattr(graphs, "record", record)
    with pytest.warns(UserWarning, match=fault):
        found = fitted(trainer={"max_steps": 30}, graph_steps=2).state_dict()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_network_with_a_hook_is_not_replayed():
    network = fitted(trainer={"max_steps": 1}).network
    assert replay.can_replay(network)
    network.layers[0].register_forward_hook(print)
    assert not replay.can_replay(network)
