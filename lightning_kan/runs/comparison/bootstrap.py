"""How far a test score could have fallen otherwise, by drawing the test rows again (Efron, 1979)."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.criteria import BY_AUPR, Criterion
from lightning_kan.metrics import average_precision


def score(criterion: Criterion, scores: Tensor, y: Tensor) -> float:
    if criterion == BY_AUPR:
        return average_precision(scores, y)
    return criterion.measure("test", scores, y, None)[f"test/{criterion.name}"]


def redrawn_scores(
    criterion: Criterion, models: Mapping[str, Tensor], y: Tensor, draws: int, seed: int
) -> dict[str, np.ndarray]:
    """Return each model's score on each draw. All meet the same draws, so their differences have intervals too."""
    generator, found = torch.Generator().manual_seed(seed), []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* no positive")  # A draw may miss a rare label.
        for _ in range(draws):
            rows = torch.randint(len(y), (len(y),), generator=generator)
            found.append([score(criterion, scores[rows], y[rows]) for scores in models.values()])
    return dict(zip(models, np.array(found).T, strict=True))


def interval(values: np.ndarray) -> tuple[float, float]:
    """Return the range of the middle 95%."""
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return float(low), float(high)
