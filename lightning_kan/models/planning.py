"""Plans a KAN from its training rows: its derived columns, knots and shape, and how much the target can be told."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.models.columns import sort_columns
from lightning_kan.models.defaults import BETAS, defaults_for
from lightning_kan.models.derived import DerivedColumns, Tables
from lightning_kan.models.objectives import class_loss, label_loss, squared_loss
from lightning_kan.models.plan import Kind, Plan
from lightning_kan.models.screening import choose_derived, settled
from lightning_kan.models.soap import SOAP
from lightning_kan.models.statistics import Chunks, count_tables
from lightning_kan.models.tabular import TabularKAN

Rows = Callable[[], Iterable[tuple[Tensor, Tensor, Tensor]]]
"""Yields all the training rows: x, y (n, outputs) with NaN for no value, and weights (n)."""

_FARTHEST_TARGET = 5
_PILOT_MEMBERS, _PILOT_BATCH, _PILOT_EPOCHS = 2, 256, 10
_FEWEST_PILOT_STEPS, _MOST_PILOT_STEPS, _STEPS_BETWEEN_SCORES = 20, 120, 20
_MOST_HELD_OUT = 4096


class Draft(NamedTuple):
    """A plan, and what its network takes from the rows."""

    plan: Plan
    buffers: dict[str, Tensor]
    tables: Tables


def draw_plan(
    x: Tensor,
    kind: Kind,
    y: Tensor,
    rows: Rows,
    fitted: Preprocessing | None,
    options: Mapping[str, Any],
) -> Draft:
    """Plan a model of these `options` from a sample, x (n, features) and y (n, outputs), and from all the `rows`.

    The result neither depends on the random state nor changes it.
    """
    known = (~y.isnan()).sum(0)
    # Laplace's rule keeps a share from being 0 or 1.
    means = y.nansum(0) / known.clamp(min=1) if kind == "numbers" else (y.nansum(0) + 1) / (known + 2)
    spreads = (y - means).square().nanmean(0).sqrt().nan_to_num()
    plan = Plan(kind, [x.shape[1], y.shape[1]], 1, None, None, means.tolist(), spreads.where(spreads > 0, 1.0).tolist())
    draft = Draft(plan, {}, {})
    if options["recipe"] == "tabular":
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            order = torch.randperm(len(x))
            draft = _draw_tabular(plan, x[order], y[order], rows, fitted, options)
    usual = defaults_for(draft.plan, None)
    widths = [x.shape[1], *(usual.hidden if options["hidden"] is None else options["hidden"]), y.shape[1]]
    return draft._replace(plan=replace(draft.plan, widths=widths, members=options["members"] or usual.members))


def with_standardised_targets(rows: Rows, plan: Plan) -> Chunks:
    def chunks() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for x, y, weights in rows():
            targets = _standardised(y, plan).nan_to_num()
            if plan.kind == "numbers":
                targets.clamp_(-_FARTHEST_TARGET, _FARTHEST_TARGET)
            yield x, targets, weights * ~y.isnan().all(1)

    return chunks


def _standardised(y: Tensor, plan: Plan) -> Tensor:
    return (y - y.new_tensor(plan.means)) / y.new_tensor(plan.spreads)


def _draw_tabular(
    plan: Plan, x: Tensor, y: Tensor, rows: Rows, fitted: Preprocessing | None, options: Mapping[str, Any]
) -> Draft:
    numeric = plan.kind == "numbers"
    y = _standardised(y, plan) if numeric else y
    derived = choose_derived(x, y.clamp(-_FARTHEST_TARGET, _FARTHEST_TARGET).numpy(), numeric, fitted)
    count_tables(made := DerivedColumns(derived), with_standardised_targets(rows, plan))
    numbers, own = made(x)[0], len(derived.numbers)
    numbers = torch.cat([numbers[:, :own], settled(numbers[:, own:])], 1)
    columns = sort_columns(numbers.numpy(), y.numpy(), smooth_from=derived.width - derived.statistics)
    plan = replace(plan, columns=columns, derived=derived, learned_levels=len(made.tables.get("gains", ())), signal=1.0)
    usual = defaults_for(plan, None)
    plan = replace(plan, gains=usual.gains, widths=[x.shape[1], *usual.hidden, y.shape[1]], members=_PILOT_MEMBERS)
    backend = "plain" if options["backend"] == "plain" else "auto"
    pilot = TabularKAN(plan, num_grids=options["num_grids"], dropout=0.0, backend=backend).to(x.dtype)
    pilot.load_tables(made.tables)
    pilot.fit_to(numbers.double(), _starting_outputs(plan))
    buffers = {name: value for name, value in pilot.named_buffers() if not name.startswith("layers.")}
    return Draft(replace(plan, rows=len(x), signal=_signal(pilot, plan, x, y.to(x.dtype))), buffers, made.tables)


def _starting_outputs(plan: Plan) -> Tensor:
    """Return the network's outputs that are best with no look at the features."""
    shares = torch.tensor(plan.means, dtype=torch.float64)
    if plan.kind == "numbers":
        return torch.zeros_like(shares)
    return shares.log() if plan.kind == "classes" else shares.logit()


def _in_the_targets_terms(outputs: Tensor, kind: Kind) -> Tensor:
    if kind == "numbers":
        return outputs
    return outputs.softmax(1) if kind == "classes" else outputs.sigmoid()


@torch.enable_grad()
def _signal(pilot: TabularKAN, plan: Plan, x: Tensor, y: Tensor) -> float:
    """Train briefly, and return the most of the variance of some held-out rows' targets that was explained."""
    held, usual, best = min(len(x) // 5, _MOST_HELD_OUT), defaults_for(plan, 1), 0.0
    if not (variance := float((y[:held] - y.nanmean(0)).square().nanmean())) > 0:
        return best
    loss = {"labels": label_loss, "classes": class_loss, "numbers": squared_loss}[plan.kind]
    labels = torch.where(y[:, :1].isnan(), -1, y.argmax(1, keepdim=True)) if plan.kind == "classes" else y
    weights = [weight for weight in pilot.parameters() if weight.requires_grad]
    optimizer = SOAP(weights, lr=usual.rate, betas=BETAS, weight_decay=usual.weight_decay)
    steps = min(max(_PILOT_EPOCHS * len(x) // _PILOT_BATCH, _FEWEST_PILOT_STEPS), _MOST_PILOT_STEPS)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = usual.rate * min(step / 10, 2 * (1 - step / (steps + 1)), 1)
        batch = torch.randint(held, len(x), (min(_PILOT_BATCH, len(x)),))
        optimizer.zero_grad()
        loss(pilot(x[batch]), labels[batch]).backward()
        optimizer.step()
        if (steps - step) % _STEPS_BETWEEN_SCORES == 0:
            with torch.no_grad():
                # Still in training mode, since the totals that evaluation uses hold these rows' own labels.
                predicted = _in_the_targets_terms(pilot(x[:held]).mean(1), plan.kind)
            explained = 1 - float((predicted - y[:held]).square().nanmean()) / variance
            best = max(best, explained if math.isfinite(explained) else 0.0)
    return round(best, 2)
