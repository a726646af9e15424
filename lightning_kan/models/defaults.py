"""The options that follow the data where nobody sets them. All were chosen on validation rows and training folds."""

import math
from typing import NamedTuple

from lightning_kan.models.plan import Gains, Plan

MOST_EPOCHS = 200
BETAS = 0.9, 0.99
_FEWEST_EPOCHS, _FEWEST_STEPS_A_WORKER = 3, 120
_FEW_BATCHES, _FEWEST_BATCHES_COUNTED = 64, 6
_MANY_CURVES = 256
_SHORT_FIT_POWER, _MOST_WORKERS_TRIED = 0.35, 10
_SERVER_POWER = 0.4
_NOISY_SIGNAL, _CLEAN_SIGNAL = 0.1, 0.55
_FEW_LABELS, _FEW_NUMBERS = 1500, 400


class _Regularization(NamedTuple):
    rate: float
    weight_decay: float
    dropout: float
    effort: float
    """The steps of a fit, over the root of an epoch's."""


# A target that the features all but determine repays a long, free fit. Noise, or few rows, are soon memorised.
_NOISY = _Regularization(rate=0.018, weight_decay=1.1, dropout=0.28, effort=60)
_CLEAN = _Regularization(rate=0.036, weight_decay=0.36, dropout=0.03, effort=105)


class Defaults(NamedTuple):
    """The default of each option that follows the data. `rate` is the peak learning rate."""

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
        """Return the learning rate. Workers that share a small table get few steps each, so need over a square root."""
        more = math.pow(min(workers, _MOST_WORKERS_TRIED), _SHORT_FIT_POWER * self.scarcity)
        return self.rate * math.sqrt(workers) * more

    def rate_for_server(self, gradients: int) -> float:
        """Return the learning rate of a server that averages so many batches' gradients for a step."""
        return self.rate * math.pow(gradients, _SERVER_POWER)


def defaults_for(plan: Plan, batches: int | None, workers: int = 1) -> Defaults:
    """Return the defaults for a plan. `batches` are those of an epoch over all `workers`, if known."""
    if (columns := plan.columns) is None:
        return Defaults([64], 1, None, 0.001, 0.01, 0.0, min(_epochs(5000, batches), 100))
    plenty = plan.rows / (plan.rows + (_FEW_NUMBERS if plan.kind == "numbers" else _FEW_LABELS))
    clean = min(max(plenty * (plan.signal - _NOISY_SIGNAL) / (_CLEAN_SIGNAL - _NOISY_SIGNAL), 0.0), 1.0)
    rate, decay, dropout, effort = (low * (high / low) ** clean for low, high in zip(_NOISY, _CLEAN, strict=True))
    if columns.mostly_counts:
        width, depth = 64, 1
        gains = Gains(count=7.0, line=1.8, rank=1.6, curve=0.2, fine=1.0, hidden=0.5, hidden_curve=0.18)
    elif plan.kind == "numbers":
        # A number says far more than a label does, so it bears finer curves and no dropout.
        width, depth, dropout, rate, effort = 32, 2, 0.0, 0.6 * rate, 1.3 * effort
        gains = Gains(count=1.5, line=2.0, rank=1.6, curve=0.7, fine=0.5, hidden=0.65, hidden_curve=0.2)
    else:
        width, depth = 32, 2
        gains = Gains(count=1.5, line=1.8, rank=1.6, curve=0.3, fine=1.0, hidden=0.9, hidden_curve=0.18)
    # The outputs can only differ in as many ways as the last hidden layer has units.
    hidden = [min(max(width, 4 * plan.widths[-1]), 128)] * depth
    members = 8
    if plan.kind == "labels":  # They say least, and rank the rows as well after a shorter fit of fewer members.
        members, rate, effort = 4, 1.1 * rate, 0.85 * effort
    members = 2 if len(columns.curves) > _MANY_CURVES else members
    # More rows need less holding back, and their many steps a lower learning rate.
    scarcity = min(1.0, _FEW_BATCHES / (batches or 1))
    rate, dropout = rate * scarcity ** (1 / 3), dropout * scarcity
    # The time scale of weight decay is 1 / (learning rate x weight decay) steps. It must not be far below an epoch.
    decay *= scarcity if batches else 0.05
    steps = effort * math.sqrt(max(batches or 1, _FEWEST_BATCHES_COUNTED))
    epochs = _epochs(max(steps, workers * _FEWEST_STEPS_A_WORKER), batches)
    return Defaults(hidden, members, gains, rate, decay, dropout, epochs, scarcity if batches else 0.0)


def _epochs(steps: float, batches: int | None) -> int:
    return min(max(math.ceil(steps / (batches or 1)), _FEWEST_EPOCHS), MOST_EPOCHS)
