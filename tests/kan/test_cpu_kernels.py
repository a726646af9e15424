"""The compiled kernels against autograd through the plain layer in float64."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lightning_kan._native import threads
from lightning_kan.kan import plain
from lightning_kan.kan.cpu import launch, ops

DIFFERENTIABLE = ("z", "x", "spline_weight", "base_weight", "base_bias")


def problem(samples, inputs, outputs, grids=8, branches="two inputs", low=-2.0, high=2.0):
    """Return random arguments for a layer, and a gradient for its output."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    arguments = {
        "z": (low + high) / 2 + random(samples, inputs) * (high - low) / 3,
        "x": 3 * random(samples, inputs) if branches == "two inputs" else None,
        "grid": torch.linspace(low, high, grids),
        "spacing": (high - low) / (grids - 1),
        "spline_weight": random(outputs, inputs * grids),
        "base_weight": None if branches == "no base" else random(outputs, inputs),
        "base_bias": None if branches == "no base" else random(outputs),
    }
    return arguments, random(samples, outputs)


def results(layer, arguments, y_grad, dtype=torch.float32, wanted=DIFFERENTIABLE):
    """Return the output and the wanted gradients, by name."""
    arguments = {
        name: value.to(dtype, copy=True) if torch.is_tensor(value) else value for name, value in arguments.items()
    }
    leaves = {name: arguments[name].requires_grad_() for name in wanted if arguments[name] is not None}
    y = layer(*arguments.values())
    gradients = torch.autograd.grad(y, list(leaves.values()), y_grad.to(dtype)) if leaves else ()
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_matches_float64(arguments, y_grad, wanted=DIFFERENTIABLE):
    ours = results(ops.layer, arguments, y_grad, wanted=wanted)
    for name, expected in results(plain.layer, arguments, y_grad, torch.float64, wanted).items():
        tolerance = 3e-6 * max(expected.abs().max().item(), 1.0)
        torch.testing.assert_close(ours[name].double(), expected, rtol=0, atol=tolerance, msg=f"{name} differs")


def assert_same_bits(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.fixture
def guarded_buffers(monkeypatch):
    """Start the kernels' scratch as NaN, so that a read of stale memory shows, and check for writes past its end."""
    buffers = []

    def floats(count):
        buffers.append(torch.cat([torch.full((count,), math.nan), torch.full((8192,), 7.0)]))
        return buffers[-1][:count]

    def check():
        assert buffers
        assert all((buffer[-8192:] == 7).all() for buffer in buffers)
        buffers.clear()

    monkeypatch.setattr(launch, "_floats", floats)
    return check


def test_any_sizes_match(guarded_buffers):
    size = st.integers(1, 20) | st.sampled_from([31, 32, 33, 48, 63, 64, 65, 100, 129])

    @settings(max_examples=120, derandomize=True, deadline=None, database=None)
    @given(size, size, size, st.integers(2, 12), st.sampled_from(["two inputs", "one input", "no base"]), st.booleans())
    @example(1, 1, 1, 2, "one input", False)
    @example(1100, 70, 3, 8, "two inputs", True)
    @example(70, 9, 300, 70, "one input", True)
    @example(5, 3, 2, 700, "two inputs", False)
    @example(4000, 1, 64, 8, "one input", True)
    def check(samples, inputs, outputs, grids, branches, threaded):
        torch.set_num_threads(2 if threaded else 1)
        assert_matches_float64(*problem(samples, inputs, outputs, grids, branches))
        guarded_buffers()

    check()


@pytest.mark.parametrize("branches", ["two inputs", "one input", "no base"])
def test_any_subset_of_the_gradients_can_be_asked_for(branches):
    for count in range(1, len(DIFFERENTIABLE)):
        for wanted in itertools.combinations(DIFFERENTIABLE, count):
            assert_matches_float64(*problem(70, 5, 3, branches=branches), wanted=wanted)


@pytest.mark.parametrize(("low", "high", "grids"), [(-1e3, 1e3, 64), (1000, 1001, 8), (-1e-6, 1e-6, 8), (0, 1e20, 3)])
def test_wide_narrow_and_distant_grids_match(low, high, grids):
    assert_matches_float64(*problem(40, 6, 3, grids, low=low, high=high))


def test_an_uneven_grid_matches():
    arguments, y_grad = problem(40, 6, 3)
    assert_matches_float64({**arguments, "grid": torch.randn(8)}, y_grad)


def test_the_gaussian_and_the_silu_are_as_exact_as_float32():
    z = torch.linspace(-40, 40, 100_001)[:, None]
    one, zero, centre = torch.ones(1, 1), torch.zeros(1, 1), torch.zeros(1)
    gaussian, silu = ops.layer(z, None, centre, 1.0, one, None, None), ops.layer(z, None, centre, 1.0, zero, one, None)
    torch.testing.assert_close(gaussian.double(), torch.exp(-(z.double() ** 2)), rtol=1e-6, atol=1e-8)
    torch.testing.assert_close(silu.double(), z.double() * z.double().sigmoid(), rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("grids", [8, 19])
def test_gaussians_worked_out_from_their_neighbours_are_right_everywhere(grids):
    z, grid = torch.linspace(-30, 50, 100_001)[:, None], torch.arange(float(grids))
    basis = ops.layer(z, None, grid, 1.0, torch.eye(grids), None, None)
    torch.testing.assert_close(basis.double(), torch.exp(-((z.double() - grid) ** 2)), rtol=0, atol=1e-6)
    assert not basis[(z - grid).abs() > 5.3].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(["z", "x", "y_grad"], [math.inf, -math.inf, math.nan, 1e-42]),
        *itertools.product(["z", "x"], [1e30, -1e30]),
    ],
)
def test_extreme_values_spread_as_in_plain(name, value):
    arguments, y_grad = problem(21, 5, 3)
    arguments["z"] = arguments["z"].clamp(-0.9, 0.9)  # No Gaussian is cut to zero, which would turn an inf into NaN.
    {**arguments, "y_grad": y_grad}[name][17, 1] = value
    ours, expected = results(ops.layer, arguments, y_grad), results(plain.layer, arguments, y_grad)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_tails_end_before_they_are_subnormal():
    arguments, y_grad = problem(1, 4001, 1, branches="one input")
    arguments["z"] = torch.linspace(-110, 110, 4001)[None]
    smallest = torch.finfo(torch.float32).tiny

    def has_subnormals(layer, y_grad):
        gradients = results(layer, arguments, y_grad).values()
        return any(((gradient != 0) & (gradient.abs() < smallest)).any() for gradient in gradients)

    assert has_subnormals(plain.layer, y_grad)
    assert not has_subnormals(ops.layer, y_grad)
    assert not results(ops.layer, arguments, y_grad * 1e-38)["spline_weight"].any()
    assert torch.tensor(smallest) / 4 > 0, "the process now flushes subnormals"


def test_the_bits_depend_on_neither_the_threads_nor_the_other_rows(monkeypatch):
    arguments, y_grad = problem(700, 150, 70)
    teams, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda *job, owner: (teams.append(job[2]), run(*job, owner)))
    torch.set_num_threads(1)
    expected = results(ops.layer, arguments, y_grad)
    assert set(teams) == {1}
    for count in (2, 3, 5):
        torch.set_num_threads(count)
        teams.clear()
        assert_same_bits(results(ops.layer, arguments, y_grad), expected)
        assert set(teams) == {count}
    few = {**arguments, "z": arguments["z"][333:336], "x": arguments["x"][333:336]}
    assert_same_bits(ops.layer(*few.values()), expected["y"][333:336])


@pytest.mark.timeout(120)
@pytest.mark.parametrize("openmp", [True, False])
def test_several_python_threads_can_call_at_once(openmp, monkeypatch):
    torch.set_num_threads(2)
    problems = [problem(200 + 50 * index, 90, 30) for index in range(3)]
    expected = [results(ops.layer, *each) for each in problems]
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    with ThreadPoolExecutor(3) as pool:
        assert_same_bits(list(pool.map(lambda each: results(ops.layer, *each), problems * 10)), expected * 10)


@pytest.mark.parametrize("branches", ["two inputs", "one input", "no base"])
def test_the_plain_backward_twin_matches_autograd(branches):
    arguments, y_grad = problem(9, 4, 3, branches=branches)
    expected = results(plain.layer, arguments, y_grad)
    ours = plain.layer_backward(y_grad, *list(arguments.values())[:-1])
    torch.testing.assert_close(ours, tuple(expected.get(name) for name in DIFFERENTIABLE[:4]))


@pytest.mark.parametrize(
    ("samples", "branches"), [(9, "two inputs"), (9, "one input"), (9, "no base"), (0, "one input")]
)
def test_the_operators_pass_opcheck(samples, branches):
    arguments, y_grad = problem(samples, 4, 3, branches=branches)
    torch.library.opcheck(ops.layer_backward, (y_grad, *list(arguments.values())[:-1], [True, False, True]))
    for name in DIFFERENTIABLE:
        if arguments[name] is not None:
            arguments[name].requires_grad_()
    torch.library.opcheck(ops.layer, tuple(arguments.values()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spline_weight": torch.zeros(3, 31)}, r"spline_weight must be float32 \(3, 32\), got .* \(3, 31\)"),
        ({"x": torch.zeros(8, 4)}, r"x must be float32 \(9, 4\)"),
        ({"base_weight": torch.zeros(3, 4).half()}, "got torch.float16"),
        ({"base_bias": torch.zeros(2)}, "bias must be"),
        ({"base_weight": None}, "there is no base_weight"),
        ({"z": torch.zeros(4)}, "must be matrices"),
        ({"grid": torch.zeros(0)}, "needs inputs, outputs and grid points"),
        ({"grid": torch.zeros(8, requires_grad=True)}, "no gradient for the grid"),
    ],
)
def test_the_operator_refuses_tensors_that_disagree(change, message):
    with pytest.raises(ValueError, match=message):
        ops.layer(*{**problem(9, 4, 3)[0], **change}.values())
