"""The public modules are the published FastKAN, on every backend."""

import copy
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_kan.kan import FastKAN, FastKANLayer

REFERENCE = Path(__file__).resolve().parents[3] / "shared" / "data" / "fastkan_reference.npz"

each_backend = pytest.mark.parametrize("backend", ["plain", "cpu", "auto"])


def by_the_formula(state, row, spacing):
    """One layer on one row, in Python's own floats."""
    state = {name: value.tolist() for name, value in state.items()}
    mean = sum(row) / len(row)
    deviation = math.sqrt(sum((value - mean) ** 2 for value in row) / len(row) + 1e-5)
    outputs = list(state["base_linear.bias"])
    for i, value in enumerate(row):
        z = (value - mean) / deviation * state["layernorm.weight"][i] + state["layernorm.bias"][i]
        for o in range(len(outputs)):
            outputs[o] += state["base_linear.weight"][o][i] * value / (1 + math.exp(-value))
            for k, centre in enumerate(state["rbf.grid"]):
                height = state["spline_linear.weight"][o][i * len(state["rbf.grid"]) + k]
                outputs[o] += height * math.exp(-(((z - centre) / spacing) ** 2))
    return outputs


@each_backend
@pytest.mark.skipif(not REFERENCE.exists(), reason="../shared/data/fastkan_reference.npz is not beside the checkout")
def test_matches_the_published_model(backend):
    with np.load(REFERENCE) as file:
        reference = {name: torch.from_numpy(file[name]) for name in file}
    model = FastKAN([6, 5, 2], backend=backend)
    model.load_state_dict({name[6:]: value for name, value in reference.items() if name.startswith("state/")})
    x = reference["x"].requires_grad_()
    y = model(x)
    y.square().sum().backward()
    ours = {"y": y, "x_grad": x.grad} | {f"grad/{n}": p.grad for n, p in model.named_parameters() if p.requires_grad}
    expected = {name: value for name, value in reference.items() if name != "x" and not name.startswith("state/")}
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=5e-6)


@each_backend
def test_matches_the_formula_and_its_finite_differences(backend):
    layer = FastKANLayer(4, 3, grid_min=-1, grid_max=3, num_grids=5, spline_weight_init_scale=0.5, backend=backend)
    nn.init.normal_(layer.layernorm.weight)
    nn.init.normal_(layer.layernorm.bias)
    x = torch.randn(4, requires_grad=True)
    y = layer(x)
    y.sum().backward()

    state = {name: value.double() for name, value in layer.state_dict().items()}
    row = x.detach().double()
    assert y.tolist() == pytest.approx(by_the_formula(state, row.tolist(), 1.0), abs=2e-6)
    gradients = [(row, x.grad)] + [(state[n], p.grad) for n, p in layer.named_parameters() if p.requires_grad]
    for values, gradient in gradients:
        for index in range(values.numel()):
            sums = []
            for step in (1e-6, -2e-6, 1e-6):
                values.view(-1)[index] += step
                sums.append(sum(by_the_formula(state, row.tolist(), 1.0)))
            assert gradient.view(-1)[index].item() == pytest.approx((sums[0] - sums[1]) / 2e-6, abs=1e-5)


def test_has_the_published_state_dict_and_start():
    layer = FastKAN([100, 50]).layers[0]
    assert [(name, tuple(value.shape)) for name, value in layer.named_parameters()] == [
        ("layernorm.weight", (100,)),
        ("layernorm.bias", (100,)),
        ("rbf.grid", (8,)),
        ("spline_linear.weight", (50, 800)),
        ("base_linear.weight", (50, 100)),
        ("base_linear.bias", (50,)),
    ]
    assert not layer.rbf.grid.requires_grad
    assert layer.rbf.grid.tolist() == pytest.approx([-2 + 4 * k / 7 for k in range(8)])
    assert layer.spline_linear.weight.std().item() == pytest.approx(0.1, rel=0.02)
    bare = FastKANLayer(3, 2, use_base_update=False, use_layernorm=False)
    assert list(bare.state_dict()) == ["rbf.grid", "spline_linear.weight"]


@each_backend
@pytest.mark.parametrize("shape", [(5,), (7, 5), (2, 3, 5), (0, 5), (2, 0, 5)])
def test_takes_any_leading_dimensions(backend, shape):
    model = FastKAN([5, 4, 2], backend=backend)
    x = torch.randn(shape, requires_grad=True)
    y = model(x)
    assert y.shape == (*shape[:-1], 2)
    for row, output in zip(x.reshape(-1, 5), y.reshape(-1, 2), strict=True):
        torch.testing.assert_close(output, model(row[None])[0])
    y.relu_().sum().backward()
    assert x.grad.shape == shape
    assert model.layers[0].spline_linear.weight.grad.any() == bool(y.any())


@each_backend
@pytest.mark.parametrize("use_layernorm", [True, False])
def test_takes_tensors_that_are_not_contiguous(backend, use_layernorm):
    layer = FastKANLayer(5, 3, use_layernorm=use_layernorm, backend=backend)
    strided = copy.deepcopy(layer)
    strided.spline_linear.weight = nn.Parameter(layer.spline_linear.weight.detach().T.contiguous().T)
    for x in (torch.randn(5, 9).T, torch.randn(9, 10)[:, ::2], torch.randn(5).expand(4, 2, 5)):
        torch.testing.assert_close(strided(x), layer(x.contiguous()))


@each_backend
def test_a_wrong_width_names_both_sizes(backend):
    with pytest.raises(ValueError, match=r"takes 5 features.* got 7"):
        FastKAN([5, 2], backend=backend)(torch.zeros(3, 7))
    with pytest.raises(ValueError, match="a scalar"):
        FastKAN([5, 2], backend=backend)(torch.tensor(1.0))


@each_backend
def test_the_layernorm_can_be_skipped_for_one_call(backend):
    layer, bare = FastKANLayer(4, 2, backend=backend), FastKANLayer(4, 2, use_layernorm=False, backend="plain")
    bare.load_state_dict(layer.state_dict(), strict=False)
    x = torch.randn(6, 4)
    torch.testing.assert_close(layer(x, use_layernorm=False), bare(x))
    assert not torch.allclose(layer(x), bare(x))


@pytest.mark.parametrize("widths", [[1, 8, 1], [2, 8, 1], [3, 1, 1]])
def test_a_layernorm_over_one_or_two_features_warns(widths):
    with pytest.warns(UserWarning, match="erases them"):
        FastKAN(widths)


def test_plot_curve_is_the_gaussian_branch_of_one_input():
    layer = FastKANLayer(3, 2, num_grids=5, use_base_update=False, use_layernorm=False)
    x, y = layer.plot_curve(1, 1, num_pts=17)
    assert x.tolist() == pytest.approx([-4 + k / 2 for k in range(17)])
    rows = torch.full((17, 3), 100.0)
    rows[:, 1] = x
    torch.testing.assert_close(y, layer(rows)[:, 1])
    with pytest.raises(IndexError, match="input_index 3"):
        layer.plot_curve(3, 0)
    with pytest.raises(IndexError, match="output_index -1"):
        layer.plot_curve(0, -1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_gives_the_same_result_on_the_kernel(duplicate, kernel_calls):
    model, x = FastKAN([5, 4, 2]), torch.randn(9, 5)
    y = model(x)
    assert torch.equal(duplicate(model)(x), y)
    assert kernel_calls == ["forward"] * 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers_hidden": [5]}, ValueError, "at least an input and an output"),
        ({"layers_hidden": [5, 0, 1]}, ValueError, r"layers_hidden\[1\].* got 0"),
        ({"layers_hidden": [5, 2.5]}, ValueError, "got 2.5"),
        ({"num_grids": 1}, ValueError, "num_grids.* at least 2"),
        ({"grid_min": 2}, ValueError, "grid_min must be below grid_max"),
        ({"grid_max": math.inf}, ValueError, "finite"),
        ({"spline_weight_init_scale": -1}, ValueError, "spline_weight_init_scale"),
        ({"base_activation": nn.SiLU}, TypeError, "module instance"),
        ({"backend": "cuda"}, ValueError, "unknown backend 'cuda'"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        FastKAN(**{"layers_hidden": [5, 2], **options})


def test_the_public_attributes_are_the_published_ones_and_the_backend():
    def public(module):
        return {name for name in set(dir(module)) - set(dir(nn.Module())) if not name.startswith("_")}

    assert public(FastKAN([3, 2])) == {"layers"}
    assert public(FastKANLayer(3, 2)) == {
        *("input_dim", "output_dim", "layernorm", "rbf", "spline_linear", "plot_curve"),
        *("use_base_update", "base_activation", "base_linear", "backend"),
    }
