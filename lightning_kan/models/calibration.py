"""Probability calibration: Platt scaling (1999) for labels, and temperature scaling for classes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

_MOST_VALUES = 1 << 19
_SLOPES = (0.1, 5.0)
# The precision of a normal prior on the change, of deviation 0.5, so that a few rows, or separable ones, do no harm.
_PRIOR = 4.0
_MOST_STEPS, _SMALL_STEP = 50, 1e-5


class Calibration(nn.Module):
    """Calibrates logits (n, outputs) as `logits * slope + shift`. The slope is positive, so no ranking changes.

    With `exclusive` classes all share one slope, and there is no shift.
    """

    slope: Tensor
    shift: Tensor

    def __init__(self, outputs: int, *, exclusive: bool) -> None:
        super().__init__()
        self._exclusive = exclusive
        self.register_buffer("slope", torch.ones(outputs))
        self.register_buffer("shift", torch.zeros(outputs))

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.slope + self.shift

    def reset(self) -> None:
        self.slope.fill_(1)
        self.shift.zero_()

    @torch.no_grad()
    def refit(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Fit to what `forward` has returned and to labels of 0, 1 and NaN, and return what it would return now.

        Both are (n, outputs), on the CPU. Logits that are not finite change nothing.
        """
        raw = (logits.double() - self.shift.cpu()) / self.slope.cpu()
        if not raw.isfinite().all():
            return logits
        stride = 1 + raw.numel() // _MOST_VALUES
        slope, shift = (_fit_temperature if self._exclusive else _fit_lines)(raw[::stride], labels[::stride].double())
        self.slope.copy_(slope)
        self.shift.copy_(shift)
        calibrated = raw * self.slope.cpu() + self.shift.cpu()
        return calibrated.log_softmax(1) if self._exclusive else calibrated


def _fit_lines(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    # A label that lacks one of its classes here says nothing of its calibration.
    known = (~labels.isnan() & (labels == 0).any(0) & (labels == 1).any(0)).double()
    labels, terms = labels.nan_to_num(), torch.stack([logits, torch.ones_like(logits)], 2)

    def loss(change: Tensor) -> Tensor:
        moved = logits + (terms * change).sum(2)
        return (binary_cross_entropy_with_logits(moved, labels, reduction="none") * known).sum(0)

    def derivatives(change: Tensor) -> tuple[Tensor, Tensor]:
        p = (logits + (terms * change).sum(2)).sigmoid()
        curved = terms * (p * (1 - p) * known)[:, :, None]
        return (terms * ((p - labels) * known)[:, :, None]).sum(0), torch.einsum("nla,nlb->lab", curved, terms)

    change = _minimise(loss, derivatives, logits.new_zeros(logits.shape[1], 2))
    return (1 + change[:, 0]).clamp(*_SLOPES), change[:, 1]


def _fit_temperature(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    known = ~labels[:, 0].isnan()
    logits, labels = logits[known], labels[known]

    def loss(change: Tensor) -> Tensor:
        return -((logits * (1 + change)).log_softmax(1) * labels).sum().reshape(1)

    def derivatives(change: Tensor) -> tuple[Tensor, Tensor]:
        p = (logits * (1 + change)).softmax(1)
        centred = logits - (p * logits).sum(1, keepdim=True)
        return -(centred * labels).sum().reshape(1, 1), (p * centred.square()).sum().reshape(1, 1, 1)

    return (1 + _minimise(loss, derivatives, logits.new_zeros(1, 1))[0]).clamp(*_SLOPES), logits.new_zeros(1)


def _minimise(
    loss: Callable[[Tensor], Tensor], derivatives: Callable[[Tensor], tuple[Tensor, Tensor]], change: Tensor
) -> Tensor:
    """Minimise the loss plus the prior by damped Newton steps, for each row of `change` on its own."""
    reach, least = torch.ones_like(change[:, :1]), loss(change)
    for _ in range(_MOST_STEPS):
        slope, curvature = derivatives(change)
        step = reach * torch.linalg.solve(curvature + _PRIOR * torch.eye(change.shape[1]), slope + _PRIOR * change)
        if step.abs().max() < _SMALL_STEP:
            break
        value = loss(change - step) + _PRIOR / 2 * (change - step).square().sum(1)
        better = (value <= least)[:, None]
        change, least = torch.where(better, change - step, change), torch.minimum(value, least)
        reach = torch.where(better, 1.0, reach / 4)
    return change
