"""Which calls reach the kernel, and that the others give plain's result."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from lightning_kan.kan import FastKAN, FastKANLayer
from lightning_kan.kan.cpu import ops


def twins(build=lambda backend: FastKAN([6, 5, 2], backend=backend)):
    """Return one model on the cpu backend and on plain."""
    models = []
    for backend in ("cpu", "plain"):
        torch.manual_seed(0)
        models.append(build(backend))
    return models


def output_and_gradients(model, x, call=None):
    x = x.clone().requires_grad_()
    y = model(x) if call is None else call(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *(p for p in model.parameters() if p.requires_grad)])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_layernorm": False},
        {"use_base_update": False, "base_activation": F.relu},
        {"base_activation": nn.SiLU()},
    ],
)
def test_auto_runs_the_kernel(options, kernel_calls):
    layer, x = FastKANLayer(6, 5, **options), torch.randn(9, 6)
    ours = output_and_gradients(layer, x)
    layer.backend = "plain"
    torch.testing.assert_close(ours, output_and_gradients(layer, x))
    assert kernel_calls == ["forward", "backward"]


def test_only_auto_leaves_a_few_rows_of_a_large_layer_to_plain(kernel_calls):
    layer, x = FastKANLayer(200, 100), torch.randn(2, 200)
    y = layer(x)
    assert kernel_calls == []
    layer.backend = "cpu"
    torch.testing.assert_close(layer(x), y)
    assert kernel_calls == ["forward"]


def test_a_loaded_uneven_grid_is_honoured():
    ours, reference = twins()
    x = torch.randn(9, 6)
    before = ours(x)
    state = {**ours.state_dict(), "layers.0.rbf.grid": torch.randn(8)}
    for model in (ours, reference):
        model.load_state_dict(state)
    torch.testing.assert_close(output_and_gradients(ours, x), output_and_gradients(reference, x))
    assert not torch.allclose(ours(x), before)


CHANGES = {
    "float64": lambda layer: layer.double(),
    "float16": lambda layer: layer.half(),
    "bfloat16": lambda layer: layer.bfloat16(),
    "another activation": lambda layer: setattr(layer, "base_activation", torch.tanh),
    "a trained grid": lambda layer: layer.rbf.grid.requires_grad_(),
    "a trained width": lambda layer: setattr(layer.rbf, "denominator", nn.Parameter(torch.tensor(0.7))),
    "a replaced part": lambda layer: setattr(layer, "base_linear", nn.Sequential(layer.base_linear, nn.Tanh())),
    "pruning": lambda layer: prune.l1_unstructured(layer.spline_linear, "weight", 0.5),
    "a parametrisation": lambda layer: parametrize.register_parametrization(layer.base_linear, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_the_kernel_cannot_take_goes_to_plain(change, kernel_calls):
    layers, x = twins(lambda backend: FastKANLayer(6, 5, backend=backend)), torch.randn(9, 6)
    for layer in layers:
        CHANGES[change](layer)
    ours, expected = (output_and_gradients(layer, x.to(layer.rbf.grid.dtype)) for layer in layers)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert kernel_calls == []


def test_if_the_kernels_cannot_load_it_warns_once_and_gives_the_same_result(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning_kan.kan.cpu.launch", None)
    monkeypatch.setattr(ops, "_kernels", functools.cache(ops._kernels.__wrapped__))
    x = torch.randn(9, 6)
    with pytest.warns(RuntimeWarning, match="could not be compiled") as caught:
        torch.testing.assert_close(*(output_and_gradients(model, x) for model in twins()))
    assert len(caught) == 1


def test_another_device_goes_to_plain(kernel_calls):
    y = FastKAN([6, 5, 2], backend="cpu").to("meta")(torch.empty(9, 6, device="meta"))
    assert (y.shape, y.device.type, kernel_calls) == ((9, 2), "meta", [])


def test_the_kernel_ignores_the_default_dtype_and_device(kernel_calls):
    model, x = FastKAN([6, 5, 2]), torch.randn(9, 6)
    expected = output_and_gradients(model, x)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            ours = output_and_gradients(model, x)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert len(kernel_calls) == 8


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *(p for p in model.parameters() if p.requires_grad)])


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def per_sample_gradients(model, x):
    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).sum()

    weights = {name: value.detach() for name, value in model.named_parameters() if value.requires_grad}
    return torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)


def mapped_backward(model, x):
    y = model(x.requires_grad_())
    return torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(torch.stack([y, y.cos()]).detach())


TRANSFORMS = {
    "second derivative": gradient_penalty,
    "forward mode": forward_mode,
    "per-sample gradients": per_sample_gradients,
    "mapped backward": mapped_backward,
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "hessian": lambda model, x: torch.func.hessian(lambda row: model(row).sum())(x[0]),
    "batched jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "a constant within grad": lambda model, x: torch.func.grad(lambda s: (model(x) * s).sum())(torch.tensor(1.0)),
    "checkpoint": lambda model, x: output_and_gradients(model, x, lambda x: checkpoint(model, x, use_reentrant=False)),
    "compiled grad": lambda model, x: torch.compile(
        torch.func.grad(lambda x: model(x).sum()), backend="aot_eager", fullgraph=True
    )(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_match_plain(transform):
    def build(backend):
        return nn.Sequential(FastKANLayer(6, 5, use_layernorm=False, backend=backend), FastKAN([5, 2], backend=backend))

    x = torch.randn(4, 6)
    ours, expected = (TRANSFORMS[transform](model, x.clone()) for model in twins(build))
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_autocast_runs_the_kernel_and_returns_plains_dtype(kernel_calls):
    ours, reference = twins()
    x = torch.randn(9, 6)
    y, gradients = output_and_gradients(ours, x, torch.autocast("cpu")(ours))
    assert y.dtype == torch.autocast("cpu")(reference)(x).dtype == torch.bfloat16
    assert kernel_calls == ["forward", "forward", "backward", "backward"]
    for value, expected in zip((y, *gradients), (reference(x), *output_and_gradients(reference, x)[1]), strict=True):
        assert (value - expected).norm() < 0.05 * expected.norm()


def test_compiles_as_one_graph_around_the_kernel(kernel_calls):
    ours, reference = twins()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for x in (torch.randn(9, 6), torch.randn(20, 6)):
        torch.testing.assert_close(output_and_gradients(ours, x, compiled), output_and_gradients(reference, x))
    assert kernel_calls == ["forward", "forward", "backward", "backward"] * 2


def test_an_export_holds_only_stock_operators():
    model, x = FastKAN([6, 5, 2]), torch.randn(9, 6)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    torch.testing.assert_close(program.module()(x[:3]), model(x[:3]))


def test_training_follows_plain():
    models, x = twins(), torch.randn(100, 6)
    start = copy.deepcopy(models[0])
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(30):
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:, :2].sin()).backward()
            optimizer.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=1e-4, atol=1e-4)
    assert F.mse_loss(models[0](x), x[:, :2].sin()) < F.mse_loss(start(x), x[:, :2].sin()) / 2
