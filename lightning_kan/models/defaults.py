"""The options that follow the data's shape where nobody sets them. All were chosen on validation rows."""

import math

from lightning_kan.models.columns import Columns
from lightning_kan.models.plan import Kind, Plan

MOST_EPOCHS = 200
_FEWEST_EPOCHS = 3
_PUBLISHED_BATCHES, _MOST_PUBLISHED_EPOCHS = 5000, 100
_WIDTH, _MEMBERS, _MEMBERS_OF_A_WIDE_BASIS = 32, 8, 2
_MANY_CURVES = 256


def hidden(kind: Kind, outputs: int, columns: Columns | None) -> list[int]:
    if columns is None:
        return [64]
    # The outputs can only differ in as many ways as the last hidden layer has units.
    width = min(max(_WIDTH, 4 * outputs), 4 * _WIDTH)
    return [width, width] if kind == "numbers" else [width]


def members(columns: Columns | None) -> int:
    return 1 if columns is None else _MEMBERS_OF_A_WIDE_BASIS if len(columns.curves) > _MANY_CURVES else _MEMBERS


def rate(plan: Plan) -> float:
    """For one worker."""
    return 1e-3 if plan.columns is None else 0.013


def weight_decay(plan: Plan, batches: int | None) -> float:
    """Weights forget in 1 / (rate x decay) steps, which must not be much less than an epoch of `batches`."""
    if plan.columns is None:
        return 0.01
    usual = 0.5 if plan.columns.mostly_counts else 0.05 if plan.kind == "numbers" else 0.2
    return usual * min(1.0, 64 / batches) if batches else 0.01


def dropout(plan: Plan) -> float:
    return 0.05


def epochs(plan: Plan, batches: int | None) -> int:
    """Return the budget for epochs of this many batches, over all workers."""
    if plan.columns is None:
        return min(max(math.ceil(_PUBLISHED_BATCHES / (batches or 1)), _FEWEST_EPOCHS), _MOST_PUBLISHED_EPOCHS)
    # Thousands of weights on sparse counts have learnt what there is, and start on the noise, within a few epochs.
    effort = 75 if plan.columns.mostly_counts else 500 if plan.kind == "numbers" else 250
    return min(max(math.ceil(effort / math.sqrt(batches or 1)), _FEWEST_EPOCHS), MOST_EPOCHS)
