"""The precision and recall of the validation rows at each threshold, in a form that a checkpoint can hold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Curves = dict[str, Any]
"""`points` is float64 (k, 3), of thresholds with their precision and recall. `counts` are how many each output has."""

_MOST_POINTS, _MOST_IN_ALL, _FEWEST_POINTS = 2000, 1 << 16, 32


def operating_points(scores: np.ndarray, labels: np.ndarray, most: int = _MOST_POINTS) -> np.ndarray:
    """Return (k, 3): falling thresholds, and the precision and recall of flagging the scores (n) at or above each.

    A threshold lies halfway from a positive's score to the next lower one, so that no rounding moves a row across it.
    """
    ordered, positives = np.sort(scores[~np.isnan(labels)]), np.sort(scores[labels == 1])
    levels = np.unique(positives)[::-1]
    levels = levels[np.linspace(0, len(levels) - 1, min(len(levels), most)).round().astype(int)]
    below = ordered.searchsorted(levels)
    true, lower = (
        len(positives) - positives.searchsorted(levels),
        ordered[np.maximum(below - 1, 0)] * np.where(below > 0, 1, 0.5),
    )
    middles = np.where((lower < (middles := levels / 2 + lower / 2)) & (middles <= levels), middles, levels)
    return np.stack([middles, true / (len(ordered) - below), true / max(len(positives), 1)], 1)


def curves_of(probabilities: Tensor, labels: Tensor) -> Curves:
    """Both are (n) or (n, outputs), and a label is 0, 1 or NaN."""
    scores, truths = (table.reshape(len(labels), -1).T.contiguous().numpy() for table in (probabilities, labels))
    most = min(max(_MOST_IN_ALL // len(scores), _FEWEST_POINTS), _MOST_POINTS)
    each = [operating_points(*pair, most) for pair in zip(scores, truths, strict=True)]
    return {"points": torch.from_numpy(np.concatenate(each)), "counts": torch.tensor([*map(len, each)])}


def thresholds_for(curves: Curves, names: list[str] | None, precision: float | None, recall: float | None) -> Tensor:
    """Return each output's lowest threshold that has the precision, or its highest that has the recall."""
    if (precision is None) == (recall is None):
        raise ValueError("give either precision or recall, such as precision=0.9")
    column, name, wanted = (1, "precision", precision) if recall is None else (2, "recall", recall)
    if wanted is None or not 0 < wanted <= 1:
        raise ValueError(f"{name} is {wanted}; give a share above 0 and at most 1, such as 0.9")
    found = []
    for number, points in enumerate(curves["points"].split(curves["counts"].tolist())):
        if not len(enough := points[points[:, column] >= wanted]):
            which = f" for {names[number] if names else number!r}" * (len(curves["counts"]) > 1)
            why = f"the highest is {points[:, column].max():.4g}" if len(points) else "none of them is positive"
            raise ValueError(f"no threshold gives the validation rows a {name} of {wanted}{which}: {why}")
        found.append(enough[-1 if recall is None else 0, 0])
    return torch.stack(found)
