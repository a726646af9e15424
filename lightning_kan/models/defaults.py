"""The options that follow the data's shape where nobody sets them. All were chosen on validation rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_kan.models.columns import Columns, sort_columns
from lightning_kan.models.plan import Gains, Kind, Plan

MOST_EPOCHS = 200
_FEWEST_EPOCHS = 3
_FEW_BATCHES = 64
_MANY_CURVES = 256
_SHORT_FIT_POWER, _MOST_WORKERS_TRIED = 0.35, 10


class Defaults(NamedTuple):
    hidden: list[int]
    members: int
    gains: Gains | None
    rate: float
    """For one worker."""
    weight_decay: float
    dropout: float
    epochs: int
    scarcity: float = 0.0
    """1 for a table of few batches, and near 0 for a large one."""

    def rate_for(self, workers: int) -> float:
        """Workers who share a small table get few steps each, so they need more than the usual square root."""
        more = math.pow(min(workers, _MOST_WORKERS_TRIED), _SHORT_FIT_POWER * self.scarcity)
        return self.rate * math.sqrt(workers) * more


def defaults_for(kind: Kind, outputs: int, columns: Columns | None, batches: int | None) -> Defaults:
    """`columns` is None for the `fastkan` recipe. `batches` are those of an epoch over all workers, if known."""
    if columns is None:
        return Defaults([64], 1, None, 0.001, 0.01, 0.0, min(_epochs(5000, batches), 100))
    if columns.mostly_counts:
        # Thousands of weights on sparse counts have learnt what there is, and start on the noise, within a few epochs.
        width, depth, rate, decay, dropout, effort = 64, 1, 0.016, 0.7, 0.05, 75
        gains = Gains(count=7.0, line=1.8, rank=1.6, curve=0.2, fine=1.0, hidden=0.5, hidden_curve=0.18)
    elif kind == "numbers":
        # A number says far more than a label does, so it bears finer curves, no dropout and a longer fit.
        width, depth, rate, decay, dropout, effort = 32, 2, 0.011, 0.08, 0.0, 400
        gains = Gains(count=1.5, line=2.0, rank=1.6, curve=0.7, fine=0.5, hidden=0.65, hidden_curve=0.2)
    else:
        width, depth, rate, decay, dropout, effort = 32, 2, 0.018, 0.2, 0.1, 150
        gains = Gains(count=1.5, line=1.8, rank=1.6, curve=0.2, fine=1.0, hidden=0.9, hidden_curve=0.11)
    # The outputs can only differ in as many ways as the last hidden layer has units.
    hidden = [min(max(width, 4 * outputs), 128)] * depth
    members = 2 if len(columns.curves) > _MANY_CURVES else 8
    # More rows need less holding back, and their many steps a lower rate.
    scarcity = min(1.0, _FEW_BATCHES / (batches or 1))
    rate, dropout = rate * scarcity ** (1 / 3), dropout * scarcity
    # Weights forget in 1 / (rate x decay) steps, which must not be much less than an epoch.
    decay *= scarcity if batches else 0.05
    epochs = _epochs(effort * math.sqrt(batches or 1), batches)
    return Defaults(hidden, members, gains, rate, decay, dropout, epochs, scarcity if batches else 0.0)


def draw_plan(x: Tensor, kind: Kind, y: Tensor, batches: int | None, options: Mapping[str, Any]) -> Plan:
    """Plan a model of these `options` from a sample: x (n, features), and y (n, outputs) with NaN for no value."""
    columns = sort_columns(x.numpy(), y.numpy()) if options["recipe"] == "tabular" else None
    usual, known = defaults_for(kind, y.shape[1], columns, batches), (~y.isnan()).sum(0)
    hidden = usual.hidden if options["hidden"] is None else options["hidden"]
    # Laplace's rule keeps a share from being 0 or 1.
    means = y.nansum(0) / known.clamp(min=1) if kind == "numbers" else (y.nansum(0) + 1) / (known + 2)
    spreads = (y - means).square().nanmean(0).sqrt().nan_to_num()
    widths, members = [x.shape[1], *hidden, y.shape[1]], options["members"] or usual.members
    return Plan(kind, widths, members, columns, usual.gains, means.tolist(), spreads.where(spreads > 0, 1.0).tolist())


def _epochs(steps: float, batches: int | None) -> int:
    return min(max(math.ceil(steps / (batches or 1)), _FEWEST_EPOCHS), MOST_EPOCHS)
