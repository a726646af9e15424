"""Probability calibration: Platt scaling (1999) for labels, and temperature scaling for classes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

_MOST_VALUES = 1 << 19
_SLOPES = (0.1, 5.0)
# The precision of a normal prior on the change, of deviation 0.5, so that a few rows, or separable ones, do no harm.
_PRIOR = 4.0
_MOST_STEPS, _SMALL_STEP = 50, 1e-5

_Loss = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""Maps a change (problems, k) to the loss (problems), its gradient (problems, k) and its Hessian (problems, k, k)."""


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
        if not np.isfinite(raw.numpy()).all():
            return logits
        stride = 1 + raw.numel() // _MOST_VALUES
        by_output = (part[::stride].T.double().contiguous().numpy() for part in (raw, labels))
        slope, shift = (_fit_temperature if self._exclusive else _fit_lines)(*by_output)
        self.slope.copy_(torch.from_numpy(slope))
        self.shift.copy_(torch.from_numpy(shift))
        calibrated = raw * self.slope.cpu() + self.shift.cpu()
        return calibrated.log_softmax(1) if self._exclusive else calibrated


def _fit_lines(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope and shift (outputs) for logits and labels (outputs, n)."""
    # A label that lacks one of its classes here says nothing of its calibration.
    known = ~np.isnan(labels) & ((labels == 0).any(1) & (labels == 1).any(1))[:, None]
    labels, powers = np.where(known, labels, 0.0), np.stack([logits**2 * known, logits * known, known], 1)

    def loss(change: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        moved = logits * (1 + change[:, :1]) + change[:, 1:]
        # torch's functions are vectorised, where NumPy's in float64 are not.
        p, log_p = (f(torch.from_numpy(moved)).numpy() for f in (torch.sigmoid, nn.functional.logsigmoid))
        sums = powers @ np.stack([moved * (1 - labels) - log_p, p - labels, p * (1 - p)], 1).transpose(0, 2, 1)
        return sums[:, 2, 0], sums[:, 1:, 1], sums[:, [[0, 1], [1, 2]], 2]

    change = _minimise(loss, np.zeros((len(logits), 2)))
    return (1 + change[:, 0]).clip(*_SLOPES), change[:, 1]


def _fit_temperature(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one slope, and a shift of 0, for logits and labels (classes, n)."""
    known = ~np.isnan(labels[0])
    logits, labels = (part.compress(known, 1) for part in (logits, labels))

    def loss(change: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        log_p = torch.from_numpy(logits * (1 + change)).log_softmax(0)
        centred = logits - ((p := log_p.exp().numpy()) * logits).sum(0)
        value, slope, curvature = -(log_p.numpy() * labels).sum(), -(centred * labels).sum(), (p * centred**2).sum()
        return np.array([value]), np.array([[slope]]), np.array([[[curvature]]])

    return (1 + _minimise(loss, np.zeros((1, 1)))[0]).clip(*_SLOPES), np.zeros(1)


def _minimise(loss: _Loss, change: np.ndarray) -> np.ndarray:
    """Minimise the loss plus the prior by damped Newton steps, for each row of `change` on its own."""
    reach, (least, slope, curvature) = np.ones((len(change), 1)), loss(change)
    for _ in range(_MOST_STEPS):
        newton = np.linalg.solve(curvature + _PRIOR * np.eye(change.shape[1]), (slope + _PRIOR * change)[:, :, None])
        if abs(step := reach * newton[:, :, 0]).max() < _SMALL_STEP:
            break
        value, new_slope, new_curvature = loss(tried := change - step)
        better = (value := value + _PRIOR / 2 * (tried**2).sum(1)) <= least
        for held, new in ((change, tried), (least, value), (slope, new_slope), (curvature, new_curvature)):
            held[better] = new[better]
        reach = np.where(better[:, None], 1.0, reach / 4)
    return change
