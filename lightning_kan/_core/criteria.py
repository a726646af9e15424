"""What a fit is judged by: AUPR for a classifier, and RMSE for a regressor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_kan.metrics import aupr_metrics, rmse_metrics


@dataclass(frozen=True)
class Criterion:
    """A validation metric. `measure(prefix, outputs, y, names)` returns `<prefix>/<name>` and any figures beside it."""

    name: str
    mode: Literal["min", "max"]
    measure: Callable[[str, Tensor, Tensor, list[str] | None], dict[str, float]]

    @property
    def title(self) -> str:
        return self.name.upper()

    @property
    def monitor(self) -> str:
        return f"val/{self.name}"

    def covers(self, monitor: str | None) -> bool:
        """Whether `measure` may log this name for the validation rows."""
        ours = self.monitor
        return monitor is not None and (monitor in (ours, f"{ours}_micro") or monitor.startswith(f"{ours}/"))

    def shown(self, score: float) -> str:
        return f"{score:.4f}" if self.mode == "max" else f"{score:.5g}"

    def merit(self, score: float) -> float:
        """Return a number that is higher for a better score, and lowest for NaN."""
        return -math.inf if math.isnan(score) else score if self.mode == "max" else -score


BY_AUPR = Criterion("aupr", "max", aupr_metrics)
BY_RMSE = Criterion("rmse", "min", rmse_metrics)
CRITERIA = (BY_AUPR, BY_RMSE)


def criterion_for(task: str | None) -> Criterion:
    return BY_RMSE if task == "regression" else BY_AUPR


def one_against_rest(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Turn logits (n, 3 or more) and class indices (n) into log-probabilities and a column of 0 and 1 for each class.

    A row with a negative index has no label, and gets NaN. Anything else is returned as it is.
    """
    if y.is_floating_point() or y.shape[1:] not in ((), (1,)) or outputs.ndim != 2 or outputs.shape[1] < 3:
        return outputs, y
    index, classes = y.reshape(-1, 1), outputs.shape[1]
    if (index >= classes).any():
        raise ValueError(f"a row is of class {int(index.max())}, but the model scores only classes 0 to {classes - 1}")
    labels = torch.where(index < 0, math.nan, (index == torch.arange(classes, device=y.device)).float())
    return outputs.cpu().double().log_softmax(1), labels
