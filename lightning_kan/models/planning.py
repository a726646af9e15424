"""Planning a KAN from its training rows, and building it: derived columns, knots, shape and a pilot fit. No Trainer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_kan._core.protocols import Task
from lightning_kan.data import DataError
from lightning_kan.data.encoding.targets import NO_CLASS
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.kan import FastKAN
from lightning_kan.models import fused
from lightning_kan.models.columns import sort_columns
from lightning_kan.models.defaults import Defaults, defaults_for
from lightning_kan.models.derived import DerivedColumns, Tables
from lightning_kan.models.objectives import Objective, objective_for, read_targets
from lightning_kan.models.options import KANOptions
from lightning_kan.models.plan import Kind, Plan
from lightning_kan.models.sampling import Loading, Sample, all_rows, sample_rows
from lightning_kan.models.screening import choose_derived, settled
from lightning_kan.models.step import TrainingStep, make_optimizer
from lightning_kan.models.tabular import TabularKAN
from lightning_kan.models.target_encoding import Chunks, count_tables

_FARTHEST_TARGET = 5
_PILOT_MEMBERS, _PILOT_BATCH, _PILOT_EPOCHS = 2, 256, 10
_FEWEST_PILOT_STEPS, _MOST_PILOT_STEPS, _STEPS_BETWEEN_SCORES = 20, 120, 20
_MOST_HELD_OUT = 4096


class Draft(NamedTuple):
    """A plan, what its network takes from the rows, and how many batches an epoch has."""

    plan: Plan
    buffers: dict[str, Tensor]
    tables: Tables
    batches: int | None = None

    @property
    def objective(self) -> Objective:
        return objective_for(self.plan)

    @property
    def defaults(self) -> Defaults:
        return defaults_for(self.plan, self.batches)

    def build(self, options: KANOptions, dtype: torch.dtype = torch.float32) -> nn.Module:
        """Return the network, with new weights. Without `buffers` it is ready only for a checkpoint's."""
        plan, grids, backend = self.plan, options.num_grids, options.backend
        if plan.columns is None:
            return FastKAN(plan.widths, num_grids=grids, backend=backend, **plan.layers or {}).to(dtype)
        dropout = self.defaults.dropout if options.dropout is None else options.dropout
        network = TabularKAN(plan, num_grids=grids, dropout=dropout, backend=backend).to(dtype)
        network.load_state_dict(self.buffers, strict=False)
        network.load_tables(self.tables)
        return network


@dataclass(frozen=True)
class TrainingData:
    """The training rows as a network of type `dtype` will see them, since rounding can make two values one."""

    loading: Loading
    task: Task
    num_classes: int | None = None
    preprocessing: Preprocessing | None = None
    dtype: torch.dtype = torch.float32

    def features(self, x: Tensor) -> Tensor:
        return (x if self.preprocessing is None else self.preprocessing.adopt(x)).to(self.dtype)

    def targets(self, y: Tensor) -> tuple[Kind, Tensor]:
        classes = self.num_classes
        if self.preprocessing is not None and self.task == "classification":
            if classes not in (None, found := len(self.preprocessing.classes or "01")):
                raise DataError(f"num_classes is {classes}, but the table's training rows have {found}; leave it out")
            classes = found
        return read_targets(y, self.task, classes)

    def for_statistics(self, plan: Plan) -> Chunks:
        """Return what yields all the rows as x, standardised targets and weights."""

        def chunks() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            for x, given, weights in all_rows(self.loading):
                targets = _standardised(y := self.targets(given)[1], plan).nan_to_num()
                if plan.kind == "numbers":
                    targets.clamp_(-_FARTHEST_TARGET, _FARTHEST_TARGET)
                yield self.features(x), targets, weights * ~y.isnan().all(1)

        return chunks


def draw_plan(batches: Any, task: Task, options: KANOptions, preprocessing: Preprocessing | None = None) -> Draft:
    """Plan a float32 model from a loader or a list of batches. Raises DataError if they hold no rows."""
    data = TrainingData(lambda: batches, task, options.num_classes, preprocessing)
    if (sample := sample_rows(data.loading)) is None:
        raise DataError("the training loader gave no rows")
    return plan_from_sample(sample, data, options)


def plan_from_sample(sample: Sample, data: TrainingData, options: KANOptions) -> Draft:
    """Plan a model from a sample and from all the rows. This neither depends on the random state nor changes it."""
    (kind, y), x = data.targets(sample.y), data.features(sample.x)
    known = (~y.isnan()).sum(0)
    # Laplace's rule keeps a share from being 0 or 1.
    means = y.nansum(0) / known.clamp(min=1) if kind == "numbers" else (y.nansum(0) + 1) / (known + 2)
    spreads = (y - means).square().nanmean(0).sqrt().nan_to_num()
    plan = Plan(kind, [x.shape[1], y.shape[1]], 1, None, None, means.tolist(), spreads.where(spreads > 0, 1.0).tolist())
    draft = Draft(plan, {}, {})
    if options.recipe == "tabular":
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            order = torch.randperm(len(x))
            draft = _draw_tabular(plan, x[order], y[order], data, options)
    usual = defaults_for(draft.plan, None)
    widths = [x.shape[1], *(usual.hidden if options.hidden is None else options.hidden), y.shape[1]]
    plan = replace(draft.plan, widths=widths, members=options.members or usual.members)
    return draft._replace(plan=plan, batches=sample.batches)


def _standardised(y: Tensor, plan: Plan) -> Tensor:
    return (y - y.new_tensor(plan.means)) / y.new_tensor(plan.spreads)


def _draw_tabular(plan: Plan, x: Tensor, y: Tensor, data: TrainingData, options: KANOptions) -> Draft:
    numeric = plan.kind == "numbers"
    y = _standardised(y, plan) if numeric else y
    derived = choose_derived(x, y.clamp(-_FARTHEST_TARGET, _FARTHEST_TARGET).numpy(), numeric, data.preprocessing)
    count_tables(made := DerivedColumns(derived), data.for_statistics(plan))
    numbers, own = made(x)[0], len(derived.numbers)
    numbers = torch.cat([numbers[:, :own], settled(numbers[:, own:])], 1)
    columns = sort_columns(numbers.numpy(), y.numpy(), smooth_from=derived.width - derived.statistics)
    plan = replace(plan, columns=columns, derived=derived, learned_levels=len(made.tables.get("gains", ())), signal=1.0)
    usual = defaults_for(plan, None)
    plan = replace(plan, gains=usual.gains, widths=[x.shape[1], *usual.hidden, y.shape[1]], members=_PILOT_MEMBERS)
    backend = "plain" if options.backend == "plain" else "auto"
    pilot = TabularKAN(plan, num_grids=options.num_grids, dropout=0.0, backend=backend).to(x.dtype)
    pilot.load_tables(made.tables)
    pilot.fit_to(numbers, objective_for(plan).best_constant())
    buffers = {name: value for name, value in pilot.named_buffers() if not name.startswith("layers.")}
    return Draft(replace(plan, rows=len(x), signal=_signal(pilot, plan, x, y.to(x.dtype))), buffers, made.tables)


@torch.enable_grad()
def _signal(pilot: TabularKAN, plan: Plan, x: Tensor, y: Tensor) -> float:
    """Train the pilot briefly, and return the largest share of some held-out targets' variance that it explained."""
    held, usual, best = min(len(x) // 5, _MOST_HELD_OUT), defaults_for(plan, 1), 0.0
    if not (variance := float((y[:held] - y.nanmean(0)).square().nanmean())) > 0:
        return best
    # Numbers are standardised already.
    train = TrainingStep(pilot, objective_for(replace(plan, means=[0.0] * y.shape[1], spreads=[1.0] * y.shape[1])))
    labels = torch.where(y[:, :1].isnan(), NO_CLASS, y.argmax(1, keepdim=True)) if plan.kind == "classes" else y
    optimizer = make_optimizer(pilot.parameters(), KANOptions(), usual)
    steps = min(max(_PILOT_EPOCHS * len(x) // _PILOT_BATCH, _FEWEST_PILOT_STEPS), _MOST_PILOT_STEPS)
    for step in range(1, steps + 1):
        batch = torch.randint(held, len(x), (min(_PILOT_BATCH, len(x)),))
        train((x[batch], labels[batch]), optimizer, min(step / 10, 2 * (1 - step / (steps + 1)), 1))
        if (steps - step) % _STEPS_BETWEEN_SCORES == 0:
            with torch.no_grad():
                # Still in training mode, since the totals that evaluation uses hold these rows' own labels.
                predicted = train.objective.inverse_link(fused.outputs(pilot, x[:held]).mean(1))
            explained = 1 - float((predicted - y[:held]).square().nanmean()) / variance
            best = max(best, explained if math.isfinite(explained) else 0.0)
    return round(best, 2)
