"""The parts of the `tabular` recipe."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import log_loss, mean_squared_error

from lightning_kan.models.calibration import Calibration
from lightning_kan.models.columns import sort_columns
from lightning_kan.models.defaults import defaults_for
from lightning_kan.models.objectives import objective_for
from lightning_kan.models.ordering import sorted_columns
from lightning_kan.models.plan import Plan
from lightning_kan.models.tabular import Dropout, TabularKAN
from lightning_kan.models.terms import Ranked

label_loss, class_loss, squared_loss = (
    objective_for(Plan(kind, [], 1, None, None, [0.0], [1.0])).loss for kind in ("labels", "classes", "numbers")
)


def network(x, y, widths, members=1):
    plan = Plan("numbers", widths, members, sort_columns(x.numpy(), y.numpy(), x.shape[1]), None, [], [])
    built = TabularKAN(replace(plan, gains=defaults_for(plan, 1).gains), num_grids=8, dropout=0, backend="auto")
    built.fit_to(x.double(), torch.zeros(widths[-1]))
    return built


@pytest.mark.parametrize("widths", [[1, 8, 1], [2, 8, 1], [3, 1, 1]])
def test_narrow_networks_learn_a_sine(widths):
    x = torch.rand(256, widths[0]) * 4 - 2
    model = network(x, y := torch.sin(2 * x[:, :1]), widths)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(300):
        optimizer.zero_grad()
        (loss := squared_loss(model(x), y)).backward()
        optimizer.step()
    assert loss < 0.005


def mixed_columns(n):
    """A flag, a constant, a smooth number, and a code whose odd values are positive."""
    x = torch.stack([torch.rand(n).round(), torch.ones(n), torch.randn(n).exp(), torch.randint(40, (n,)).float()], 1)
    return x, torch.bernoulli((x[:, 2].log() + 3 * (x[:, 3] % 2) - 2).sigmoid())[:, None]


def test_only_a_column_on_which_the_target_jumps_gets_a_fine_basis():
    x, y = mixed_columns(4000)
    found = sort_columns(x.numpy(), y.numpy(), 4)
    assert (found.flags, found.counts, found.curves, found.fine) == ([0, 1], [], [2, 3], [3])
    assert sort_columns(x.numpy(), y[torch.randperm(4000)].numpy(), 4).fine == []
    assert sort_columns(x.numpy(), y.numpy(), 3).fine == []


@pytest.mark.parametrize("wide", [False, True])
def test_on_its_own_rows_the_first_layer_averages_to_its_bias(wide):
    x, y = mixed_columns(2000)
    x = torch.cat([x, torch.poisson(torch.ones(2000, 200))], 1) if wide else x
    first = network(x, y, [x.shape[1], 3, 1], members=2).first
    assert [basis.input_dim for basis in first.bases] == ([1] if wide else [1 + 1, 1])
    torch.testing.assert_close(first(x).mean(0), first.lines.bias, atol=1e-5, rtol=0)


def test_ranks_are_straight_lines_between_the_knots_and_flat_beyond():
    x = torch.stack([torch.randn(500).exp(), torch.tensor([0.0] * 497 + [1, 5, 1000])], 1)
    ranked = Ranked([0, 1], 2, 16, by_rows=0.5)
    ranked.fit([*sorted_columns(x.numpy())], inliers=[])
    new = torch.cat([x, torch.randn(500, 2) * 20, torch.tensor([[1e30, -1e30]])])
    for column in range(2):
        expected = np.interp(new[:, column], ranked.knots[column], ranked.ranks[column])
        np.testing.assert_allclose(ranked(new)[:, column], expected, atol=1e-5)
    assert ranked(x).aminmax() == (-2, 2)
    assert ranked(x[-3:])[:, 1].diff().min() > 0.5  # The three rare values are not squeezed together.


def test_dropout_drops_its_share_and_keeps_the_mean():
    kept = Dropout(0.3)(torch.ones(301, 333))
    assert (kept == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert kept.mean() == pytest.approx(1, abs=0.01)
    assert Dropout(0.3).eval()(kept) is kept


def test_an_empty_label_adds_nothing_to_the_loss_or_gradient():
    outputs = torch.tensor([[[0.5, -1.0]], [[2.0, 3.0]]], requires_grad=True)
    y, known = torch.tensor([[1, math.nan], [0, 1]]), torch.tensor([0.5, 2, 3])
    for loss, expected in (
        (label_loss, log_loss([1, 0, 1], known.sigmoid())),
        (squared_loss, mean_squared_error([1, 0, 1], known)),
    ):
        assert loss(outputs, y).item() == pytest.approx(expected)
        assert (torch.autograd.grad(loss(outputs, y), outputs)[0][:, 0] == 0).tolist() == [
            [False, True],
            [False, False],
        ]
        assert loss(outputs, torch.full((2, 2), math.nan)) == 0


def test_a_weight_counts_as_that_many_copies_of_its_row():
    logits, y, weights = torch.randn(4, 2, 3), torch.tensor([[1], [0], [2], [-100]]), torch.tensor([2.0, 1, 0, 9])
    each = [log_loss(y[:3], member[:3].softmax(1), sample_weight=weights[:3]) for member in logits.unbind(1)]
    assert class_loss(logits, y, weights).item() == pytest.approx(np.mean(each))
    expected = log_loss([1, 0, 0], logits[:3, 0, 0].sigmoid(), sample_weight=weights[:3])
    assert label_loss(logits[:3, :1, :1], (y[:3] == 1).float(), weights[:3]).item() == pytest.approx(expected)


@pytest.mark.parametrize("overconfidence", [0.3, 1, 8])
def test_calibration_finds_the_optimum_from_any_earlier_one(overconfidence):
    truth = torch.randn(3000, 2, dtype=torch.float64) * 2
    labels, raw = torch.bernoulli(truth.sigmoid()), truth * overconfidence + 1
    labels[::3, 0], labels[:, 1] = math.nan, 0
    calibration = Calibration(2, exclusive=False)
    for _ in range(2):
        returned = calibration.refit(calibration(raw), labels)
    known = ~labels[:, 0].isnan()

    def objective(line):
        loss = log_loss(labels[known, 0], expit(raw[known, 0].numpy() * line[0] + line[1]), normalize=False)
        return loss + 2 * ((line[0] - 1) ** 2 + line[1] ** 2)

    slope, shift = minimize(objective, [1 / overconfidence, 0], method="Nelder-Mead").x
    assert [*calibration.slope, *calibration.shift] == pytest.approx([slope, 1, shift, 0], abs=2e-3)
    torch.testing.assert_close(returned, calibration(raw))


def test_a_temperature_undoes_overconfidence():
    truth = torch.randn(5000, 4) * 2
    calibration = Calibration(4, exclusive=True)
    calibration.refit(truth * 4, torch.eye(4)[torch.multinomial(truth.softmax(1), 1)[:, 0]])
    assert calibration.slope.tolist() == pytest.approx([0.25] * 4, abs=0.015)


def plan_of_labels(**fields):
    columns = sort_columns(*(part.numpy() for part in mixed_columns(100)), 4)
    return replace(Plan("labels", [4, 1], 1, columns, None, [], []), **fields)


def test_a_noisy_target_gets_a_shorter_and_more_restrained_fit():
    noisy, clean = (defaults_for(plan_of_labels(signal=signal), 20) for signal in (0.05, 0.9))
    assert noisy.epochs < clean.epochs
    assert noisy.weight_decay > clean.weight_decay
    assert noisy.dropout > clean.dropout


def test_only_a_long_epoch_lowers_the_rate_and_the_restraints():
    few, edge, many = (defaults_for(plan_of_labels(signal=0.9), batches) for batches in (5, 64, 512))
    assert (few.rate, few.weight_decay, few.dropout) == (edge.rate, edge.weight_decay, edge.dropout)
    assert (many.rate, many.weight_decay, many.dropout) == pytest.approx(
        (few.rate / 2, few.weight_decay / 8, few.dropout / 8)
    )


@pytest.mark.parametrize(
    ("batches", "workers", "factor"), [(5, 1, 1), (5, 10, 7.08), (5, 40, 14.16), (10**6, 10, 3.16), (None, 10, 3.16)]
)
def test_workers_raise_the_rate_by_their_square_root_and_on_a_small_table_by_more(batches, workers, factor):
    tabular = defaults_for(plan_of_labels(), batches)
    assert tabular.rate_for(workers) / tabular.rate == pytest.approx(factor, abs=0.01)
    assert defaults_for(plan_of_labels(columns=None), batches).rate_for(workers) == pytest.approx(0.001 * workers**0.5)


def test_many_workers_on_a_small_table_still_get_enough_steps_each():
    one, two, ten = (defaults_for(plan_of_labels(signal=0.9), 40, workers).epochs for workers in (1, 2, 10))
    assert one == two < ten == 120 * 10 / 40
