"""The Triton kernels against `plain`. `tests/kan/test_triton.py` runs this file under the interpreter."""

import copy
import functools

import pytest
import torch

from lightning_kan.kan import FastKAN, FastKANLayer, plain
from lightning_kan.kan.triton import choice, compiled, norm, ops, tiles

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def layer(device, rows, inputs, outputs, grids, base):
    def normal(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    grid = torch.linspace(-2, 2, grids, device=device) ** 3 / 4  # Uneven, so that the centres have to be read.
    rest = [None, None] if base == "none" else [normal(outputs, inputs), normal(outputs)]
    x = normal(rows, inputs) if base == "apart" else None
    return [normal(rows, inputs), x, grid, 0.7, normal(outputs, inputs * grids), *rest]


def errors(arguments, dtype):
    """The output's and every gradient's distance from plain's in float64, relative to its size."""
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    ours = ops.layer(*arguments, dtype)
    exact = plain.layer(*(each.double() if torch.is_tensor(each) else each for each in arguments))
    assert ours.dtype == dtype
    y_grad = torch.randn_like(ours)
    pairs = zip(*([y, *torch.autograd.grad(y, leaves, y_grad.to(y.dtype))] for y in (ours, exact)), strict=True)
    return [((a - b).norm() / b.norm()).item() for a, b in pairs]


def skip_if_interpreted(device, dtype):
    if device.type == "cpu" and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16 products")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 2, "shared"), (33, 3, 1, 8, "apart"), (300, 70, 67, 5, "apart"), (129, 17, 130, 3, "none")],
    ids=str,
)
def test_odd_sizes_agree_with_plain(device, shape, dtype):
    skip_if_interpreted(device, dtype)
    assert max(errors(layer(device, *shape), dtype)) < TOLERANCES[dtype] * (10 if shape[0] == 1 else 1)


@pytest.mark.parametrize("products", ["half", "tf32", "ieee"])
@pytest.mark.parametrize("place", range(max(len(each) for kinds in tiles.TILES.values() for each in kinds.values())))
def test_every_tile_agrees_with_plain(device, products, place, monkeypatch):
    monkeypatch.setattr(tiles, "fastest", lambda problem, candidates, *_: candidates[place % len(candidates)])
    torch.set_float32_matmul_precision("high" if products == "tf32" else "highest")
    found = errors(layer(device, 200, 80, 80, 3, "shared"), torch.float16 if products == "half" else torch.float32)
    assert max(found) < (2e-5 if products == "ieee" else 3e-3)
    if products == "tf32" and device.type == "cuda":
        assert max(found) > 2e-5


@pytest.mark.parametrize("frozen", [[0], [1], [0, 1], [4, 5, 6], [0, 4]], ids=str)
def test_any_part_of_the_gradients_may_be_wanted(device, frozen):
    arguments = layer(device, 33, 3, 1, 8, "apart")
    for place in frozen:
        arguments[place].requires_grad_(False)
    assert max(errors(arguments, torch.float32)) < 2e-5


def test_far_and_missing_inputs_spoil_only_their_own_rows(device):
    z, *rest = layer(device, 33, 3, 1, 8, "shared")
    with torch.no_grad():
        z[0, 0], z[1, 1], z[2, 2] = torch.nan, 3e38, -1e20
        rest[4].mul_(0.1)
    ours, theirs = ops.layer(z, *rest, torch.float32), plain.layer(z, *rest)
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert torch.autograd.grad(ours.sum(), z)[0].isfinite().all(1).tolist() == [False] + [True] * 32


def test_it_is_a_well_formed_operator(device):
    torch.library.opcheck(ops.layer, (*layer(device, 33, 3, 1, 8, "apart"), torch.float32))


@pytest.mark.parametrize("shape", [(5,), (0, 5), (2, 3, 5)], ids=str)
def test_a_network_takes_any_leading_shape_and_equals_plain(device, shape):
    ours, theirs = (FastKAN([5, 4, 3], backend=backend).to(device) for backend in ("triton", "plain"))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(shape[::-1], device=device).permute(*reversed(range(len(shape))))
    results = [(y := model(x), *torch.autograd.grad(y.square().sum(), trained(model))) for model in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("inputs", "wanted", "base"), [(3, True, True), (70, False, True), (130, True, False)])
def test_a_norm_in_the_kernels_equals_plain_to_the_second_derivative(device, inputs, wanted, base, monkeypatch):
    monkeypatch.setattr(norm, "MANY_ROWS", 40)
    model = FastKANLayer(inputs, 5, num_grids=3, use_base_update=base, backend="triton").to(device)
    x = (torch.randn(70, inputs, device=device) + 5).requires_grad_(wanted)
    for weight in model.layernorm.parameters():
        torch.nn.init.normal_(weight)
    leaves, y_grad, results, kinds = [x] * wanted + trained(model), torch.randn(70, 5, device=device), [], []
    for model.backend in ("triton", "plain"):
        results.append([y := model(x), *torch.autograd.grad(y, leaves, y_grad, retain_graph=True)])
        first = torch.autograd.grad(y.square().sum(), model.layernorm.weight, create_graph=True)[0]
        results[-1] += torch.autograd.grad(first.sum(), leaves)
        kinds.append(type(y.grad_fn).__name__)
    assert kinds[0] == "_NormedLayerBackward"
    assert choice.distance(*results) < 1e-4


@pytest.mark.parametrize("is_faster", [True, False])
def test_the_compiled_layer_is_taken_where_it_is_faster_and_can_be_differentiated_twice(device, is_faster, monkeypatch):
    monkeypatch.setattr(compiled, "FEWEST_BASIS_VALUES", 0)
    monkeypatch.setattr(compiled, "winners", {})
    monkeypatch.setattr(compiled, "_last_met", {})
    times = iter([1, 2] if is_faster else [2, 1])
    monkeypatch.setattr(choice, "seconds", lambda *_: next(times))
    if device.type == "cpu":
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    arguments = tuple(layer(device, 33, 3, 2, 8, "apart"))
    ways = [compiled.fastest(choice.with_plain, torch.float32, arguments) for _ in range(3)]
    assert [way is not choice.with_plain for way in ways] == [False, is_faster, is_faster]
    leaves, results = [each for each in arguments if torch.is_tensor(each) and each.requires_grad], []
    for way in (ways[2], choice.with_plain):
        loss = way(torch.float32, *arguments).square().sum()
        results.append(
            [gradient for _ in range(2) for gradient in torch.autograd.grad(loss, leaves, retain_graph=True)]
        )
        first = torch.autograd.grad(way(torch.float32, *arguments).square().sum(), leaves[0], create_graph=True)[0]
        results[-1] += torch.autograd.grad(first.sum(), leaves)
    assert choice.distance(*results) < 1e-4


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def used_kernels(y):
    return "triton_layer" in type(y.grad_fn).__name__


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_and_half_weights_use_half_products(device, dtype):
    skip_if_interpreted(device, dtype)
    model, x = FastKANLayer(20, 6, backend="triton").to(device), torch.randn(40, 20, device=device)
    with torch.autocast(device.type, dtype):
        mixed = model(x)
    for y in (mixed, copy.deepcopy(model).to(dtype)(x.to(dtype))):
        assert (y.dtype, used_kernels(y)) == (dtype, True)
        torch.testing.assert_close(y.float(), model(x), rtol=0.05, atol=0.05)
        y.sum().backward()
    assert model.spline_linear.weight.grad.dtype == torch.float32


def test_the_trial_runs_once_for_a_shape_and_leaves_the_random_numbers_alone(device, monkeypatch):
    monkeypatch.setattr(choice, "verdicts", {})
    model, x = FastKANLayer(20, 6, backend="triton").to(device), torch.randn(40, 20, device=device)
    state = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state
    before = state()
    assert all(used_kernels(model(x[:rows])) for rows in (40, 39, 7))
    assert len(choice.verdicts) == 1
    assert torch.equal(state(), before)


@pytest.mark.parametrize("fault", ["could not be compiled", "differ from plain"])
def test_a_faulty_kernel_gives_way_to_plain_with_one_warning(device, fault, monkeypatch, recwarn):
    from lightning_kan.kan.triton import launch

    forward = launch.forward
    monkeypatch.setattr(choice, "verdicts", {})
    monkeypatch.setattr(launch, "forward", lambda *given: forward(*given) * 1.01 if "differ" in fault else 1 / 0)
    model, x = FastKAN([5, 4, 3], backend="triton").to(device), torch.randn(9, 5, device=device)
    found = [model(x), model(x)]
    for each in model.layers:
        each.backend = "plain"
    assert all(torch.equal(y, model(x)) for y in found)
    assert [fault in str(warning.message) for warning in recwarn if "Triton kernels" in str(warning.message)] == [True]
    monkeypatch.setattr(ops, "_problem", None)


def test_it_compiles_as_one_graph_for_any_batch(device):
    model = FastKAN([5, 4, 3], backend="auto" if device.type == "cuda" else "triton").to(device)
    whole = torch.compile(model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for rows in (9, 12, 13):
        x = torch.randn(rows, 5, device=device)
        results = [(y := each(x), *torch.autograd.grad(y.sum(), trained(model))) for each in (whole, model)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_compiled_graph_holds_the_kernels(device):
    graphs = []
    model = FastKAN([5, 4, 3], backend="triton").to(device)
    torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.randn(9, 5, device=device)
    )
    assert graphs[0].code.count("lightning_kan.triton_layer") == 2


def test_the_basis_never_reaches_memory_and_the_bits_repeat(gpu):
    model, x = FastKANLayer(768, 64, use_layernorm=False, backend="triton").to(gpu), torch.randn(32768, 768, device=gpu)
    results = []
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            y = model(x)
        results.append((y, *torch.autograd.grad(y.float().square().sum(), trained(model))))
    assert used_kernels(y)
    assert torch.cuda.max_memory_allocated() - held < x.nbytes
    torch.testing.assert_close(results[1], results[2], rtol=0, atol=0)


def test_more_cells_than_a_32_bit_index_reaches(gpu):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("it needs 12 GB of free GPU memory")
    z = torch.randn(2**31 // 768 + 1000, 768, device=gpu, dtype=torch.float16, requires_grad=True)
    _, _, *rest = layer(gpu, 1, 768, 16, 2, "shared")
    y_grad = torch.zeros(len(z), 16, device=gpu, dtype=torch.float16)
    y_grad[-50:] = torch.randn(50, 16, device=gpu)
    y, last = ops.layer(z, None, *rest, torch.float16), z[-50:].detach().float().requires_grad_()
    z_grad, weight_grad = torch.autograd.grad(y, (z, rest[2]), y_grad)
    exact = plain.layer(last, None, *rest)
    expected = exact, *torch.autograd.grad(exact, (last, rest[2]), y_grad[-50:].float())
    assert all(
        (a - b).norm() < 3e-3 * b.norm() for a, b in zip((y[-50:], z_grad[-50:], weight_grad), expected, strict=True)
    )
