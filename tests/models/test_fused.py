"""The native programs of the `tabular` network and of SOAP, against the plain PyTorch that specifies them."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune

from lightning_kan.models import fused, soap
from lightning_kan.models.class_weights import ClassWeights
from lightning_kan.models.columns import Columns
from lightning_kan.models.defaults import defaults_for
from lightning_kan.models.derived import Calendar, Derived, DerivedColumns
from lightning_kan.models.objectives import objective_for
from lightning_kan.models.plan import Plan
from lightning_kan.models.tabular import Dropout, TabularKAN
from lightning_kan.models.target_encoding import count_tables

pytestmark = pytest.mark.timeout(180)

DERIVED = Derived(
    features=9,
    numbers=[0, 1, 2, 3],
    codes=[4, 5],
    levels=[6, 50],
    dates=[Calendar(6, first=18000, days=400, hourly=True)],
    differences=[(0, 1, 0.5, 1.0)],
    ratios=[(1, 2, -1.0, 0.0, 0.1)],
    deviations=[(1, 0, 0.0, 1.0)],
    thresholds=[(8, 0.3)],
    tallied=[1, 2],
    pairs=[(0, 1), (1, 3)],
    outputs=[0, 1],
)


def rows(n, beyond=0):
    """Four numbers, two categories, a date and a fold. With `beyond`, some levels and days are new."""
    numbers = [torch.randn(n), torch.randn(n).exp(), torch.randint(40, (n,)), torch.poisson(torch.ones(n))]
    codes = [torch.randint(6 + beyond, (n,)), torch.randint(-beyond, 50, (n,))]
    date = [torch.randint(18000 - 9 * beyond, 18400 + 9 * beyond, (n,)), torch.randint(86400, (n,))]
    return torch.stack([each.float() for each in (*numbers, *codes, *date, torch.randint(9, (n,)))], 1)


def network_for(kind="labels", hidden=(7, 5), outputs=1, members=3, derived=DERIVED, wide=False, dropout=0.0):
    x = numbers = rows(3000)
    plan = Plan(kind, [9, *hidden, outputs], members, None, None, [0.3] * outputs, [2.0] * outputs, derived)
    if derived is not None:
        count_tables(made := DerivedColumns(derived), lambda: [(x, x[:, :2].sign(), torch.rand(len(x)) * 20)])
        numbers, plan = made(x)[0], replace(plan, learned_levels=len(made.tables["gains"]))
    flags = [11] if derived else []
    curves = [column for column in range(numbers.shape[1]) if column not in (3, *flags)]
    plan = replace(plan, columns=Columns(flags, [3], curves, [] if wide else [2], wide))
    network = TabularKAN(replace(plan, gains=defaults_for(plan, 1).gains), num_grids=8, dropout=dropout, backend="auto")
    network.load_tables({} if derived is None else made.tables)
    network.fit_to(numbers.double(), torch.randn(outputs))
    for name, weight in network.named_parameters():
        if "gates" in name or "bias" in name:
            weight.data.normal_(std=0.2)
    return network.eval(), plan


def targets_for(plan, n):
    if plan.kind == "classes":
        return torch.where(torch.rand(n) < 0.1, -100, torch.randint(plan.widths[-1], (n,)))
    y = torch.randn(n, plan.widths[-1]) if plan.kind == "numbers" else torch.rand(n, plan.widths[-1]).round()
    return y.where(torch.rand(y.shape) > 0.1, torch.nan)


def gradients_of(loss, network):
    weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    return dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True)) | {"loss": loss.detach()}


def assert_agree(ours, plain, network):
    assert "_WithGradients" in ours.grad_fn.name()
    found, expected = gradients_of(3 * ours, network), gradients_of(3 * plain, network)
    for name, value in expected.items():
        torch.testing.assert_close(found[name], value, rtol=0, atol=1e-4 * value.abs().max(), msg=name)


@pytest.mark.parametrize(
    ("n", "options"),
    [
        (1, {}),
        (1100, {"hidden": (32, 32), "members": 8}),
        (77, {"outputs": 3, "hidden": (9,)}),
        (200, {"kind": "classes", "outputs": 19, "hidden": (4, 1, 6)}),
        (130, {"kind": "numbers", "outputs": 2, "members": 1, "derived": None}),
        (65, {"wide": True, "derived": None}),
    ],
)
def test_outputs_loss_and_gradients_are_the_plain_ones(n, options):
    network, plan = network_for(**options)
    x, y, weights, objective = (
        rows(n, beyond=3),
        targets_for(plan, n),
        torch.rand(n).round() + (n == 1),
        objective_for(plan),
    )
    if plan.kind != "numbers":
        objective.class_weights = ClassWeights("balanced", plan, None, x.device)
    assert_agree(fused.loss(network, objective, x, y, weights), objective.loss(network(x), y, weights), network)
    with torch.no_grad():
        torch.testing.assert_close(fused.outputs(network, x), network(x), rtol=0, atol=1e-4)


def test_in_training_it_is_the_plain_network_with_the_same_random_numbers(monkeypatch):
    def scrambled(bits):
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        return (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)

    def rand(*shape, device=None):
        nonlocal stream
        n, streams = shape if len(shape) == 2 else shape[0]
        keys, stream = scrambled(np.arange(stream, stream + streams, dtype=np.uint32)), stream + streams
        return torch.from_numpy((scrambled(keys + np.arange(n, dtype=np.uint32)[:, None]) >> 8) / 2**24)

    def drop(self, x):
        return x * (rand(len(x), x[0].numel()).view(x.shape) >= self.p) / (1 - self.p)

    (network, plan), x = network_for(dropout=0.25), rows(500)
    y, objective = targets_for(plan, 500), objective_for(plan)
    torch.manual_seed(5)
    ours = fused.loss(network.train(), objective, x, y)
    assert fused.loss(network, objective, x, y) != ours
    torch.manual_seed(5)
    stream = int(torch.randint(2**31, ()))
    monkeypatch.setattr(torch, "rand", rand)
    monkeypatch.setattr(Dropout, "forward", drop)
    assert_agree(ours, objective.loss(network(x), y), network)
    draws = rand(4000, 50).numpy()
    assert abs(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(100)).max() < 0.08
    assert np.histogram(draws, 10, (0, 1))[0] == pytest.approx(20000, rel=0.03)


def test_threads_change_no_bit_and_several_callers_can_score_at_once():
    (network, plan), x, found, before = network_for(dropout=0.1), rows(700), [], torch.get_num_threads()
    y = targets_for(plan, 700)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            found.append(gradients_of(fused.loss(network.train(), objective_for(plan), x, y), network))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)
    score = torch.no_grad()(lambda part: fused.outputs(network, part))
    network.eval()
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat([*pool.map(score, x.split(23))]), score(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.first.lines.weight.mul_(2),
        lambda network: setattr(network.first.gates, "data", torch.zeros_like(network.first.gates)),
        lambda network: network.first.load_state_dict(network_for()[0].first.state_dict(), assign=True),
        lambda network: network.load_tables(network.derive.tables | {"totals": network.derive.tables["totals"] * 9}),
        lambda network: network.layers.__setitem__(0, network_for()[0].layers[0]),
        lambda network: network.layers.__setitem__(0, torch.nn.Linear(7, 5)),
        lambda network: network.layers.__setitem__(1, network_for(hidden=(5,), outputs=3)[0].layers[0]),
        lambda network: setattr(network, "dropout", torch.nn.Tanh()),
        lambda network: network.load_tables(
            network.derive.tables | {"totals": network.derive.tables["totals"].half() * 3}
        ),
        lambda network: network.first.register_forward_hook(lambda module, inputs, output: output * 2),
        lambda network: prune.l1_unstructured(network.first.lines, "weight", 0.5),
    ],
)
@torch.no_grad()
def test_it_follows_a_change_to_the_network(change):
    network, x = network_for()[0], rows(40)
    before = fused.outputs(network, x)
    change(network)
    after = fused.outputs(network, x)
    assert not torch.allclose(after, before, atol=1e-3)
    torch.testing.assert_close(after, network(x), rtol=0, atol=1e-4)


@torch.no_grad()
def test_a_nan_spoils_its_own_row_alone_and_huge_values_none():
    network, x = network_for()[0], rows(40)
    x[3, 1], x[5], x[6] = torch.nan, 3e38, -3e38
    assert fused.outputs(network, x).isnan().any(1).flatten().nonzero().tolist() == [[3]]


def test_a_gradient_can_be_differentiated_or_hooked_and_the_outputs_traced():
    (network, plan), x = network_for(), rows(40)
    y, objective, weight = targets_for(plan, 40), objective_for(plan), network.first.lines.weight
    slopes, found = [], []
    for loss in (fused.loss(network, objective, x, y), objective.loss(network(x), y)):
        slopes += torch.autograd.grad(loss, weight, create_graph=True)
        found += torch.autograd.grad(slopes[-1].square().sum(), weight)
    torch.testing.assert_close(*found)
    weight.register_hook(lambda gradient: gradient * 2)
    fused.backpropagate(network, objective, x, y)
    torch.testing.assert_close(weight.grad, 2 * slopes[0].detach())
    with torch.no_grad():
        torch.testing.assert_close(make_fx(lambda x: fused.outputs(network, x))(x)(x.flip(0)), network(x.flip(0)))


def test_soaps_native_step_is_its_plain_one(monkeypatch):
    shapes = [(40, 50), (7,), (1, 33), (600, 5), (3, 700), (256, 70), (2, 3, 4)]
    ours = soap.SOAP(
        [torch.randn(shape, requires_grad=True) for shape in shapes], lr=0.05, betas=(0.9, 0.99), weight_decay=0.1
    )
    for step in range(1, 45):
        plain = copy.deepcopy(ours)
        weights, twins = (each.param_groups[0]["params"] for each in (ours, plain))
        for weight, twin in zip(weights, twins, strict=True):
            weight.grad = twin.grad = torch.randn_like(weight)
        ours.step()
        with monkeypatch.context() as patch:
            patch.setattr(soap, "is_ordinary", lambda tensor: False)
            plain.step()
        assert ours._programs
        assert not plain._programs
        torch.testing.assert_close(weights, twins, rtol=0, atol=1e-5, msg=f"step {step}")
        for weight, twin in zip(weights, twins, strict=True):
            for name in ours.state[weight].keys() & soap.COVARIANCES:
                torch.testing.assert_close(
                    ours.state[weight][name].tril(), plain.state[twin][name].tril(), rtol=1e-4, atol=1e-3
                )


def test_it_agrees_on_a_processor_with_narrow_vectors(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    program = f"""
from {__name__} import *
from lightning_kan._native.target import LANES
test_outputs_loss_and_gradients_are_the_plain_ones(77, {{"outputs": 3}})
print(LANES)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "4\n"
