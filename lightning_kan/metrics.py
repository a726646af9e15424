"""Exact average precision (the area under the precision-recall curve, without interpolation), and RMSE."""

import math
import warnings
from typing import Any, Literal, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

__all__ = ["AUPR", "average_precision"]

Average = Literal["macro", "micro"]

_THRESHOLDS_AT_A_TIME = 1 << 13


@overload
def average_precision(scores: Tensor | ArrayLike, labels: Tensor | ArrayLike, average: Average = ...) -> float: ...
@overload
def average_precision(scores: Tensor | ArrayLike, labels: Tensor | ArrayLike, average: None) -> list[float]: ...
def average_precision(
    scores: Tensor | ArrayLike, labels: Tensor | ArrayLike, average: Average | None = "macro"
) -> float | list[float]:
    """Return the average precision (AUPR): the mean, over the positive rows, of the precision at each one's score.

    Scores are ranked as they are, with no sigmoid, and equal scores share one threshold. Counts are 64-bit integers
    and the arithmetic is float64, whatever the type of the scores.

    Args:
        scores: Shaped (n) or (n, labels). Higher means more likely positive.
        labels: The same shape, holding 0, 1, or NaN for a cell to leave out.
        average: "macro" is the mean over the labels that have a positive, "micro" pools all cells, and None gives a
            value for each label.

    Returns:
        NaN, with a warning, where there is no positive.

    Raises:
        ValueError: A labelled cell has a NaN score, a label is not 0, 1 or NaN, or the shapes differ.

    Example:
        >>> scores = [0.9, 0.8, 0.7, 0.1]
        >>> labels = [1, 0, 0, 1]
        >>> average_precision(scores, labels)
        0.75
    """
    _check_average(average)
    scores, labels = _as_array(scores, "scores"), _as_array(labels, "labels")
    check_shapes(scores.shape, labels.shape)
    if len(unknown := labels[(labels != 0) & (labels != 1) & ~np.isnan(labels)]):
        raise ValueError(f"labels must be 0, 1, or NaN for no label; found {unknown[0]}")
    shape = (scores.size, 1) if average == "micro" else _table_shape(scores.shape)
    values = [_of_one_label(*columns) for columns in zip(scores.reshape(shape).T, labels.reshape(shape).T, strict=True)]
    _warn_of_labels_without_positives(values)
    return values if average is None else _mean_of_defined(values)


def aupr_metrics(prefix: str, scores: Tensor, labels: Tensor, names: list[str] | None = None) -> dict[str, float]:
    """Return `<prefix>/aupr` (macro) and, for several labels, `<prefix>/aupr_micro` and `<prefix>/aupr/<name>`."""
    values = average_precision(scores, labels, None)
    metrics = {f"{prefix}/aupr": _mean_of_defined(values)}
    if len(values) > 1:
        metrics[f"{prefix}/aupr_micro"] = average_precision(scores, labels, "micro")
        for name, value in zip(names or range(len(values)), values, strict=True):
            metrics[f"{prefix}/aupr/{name}"] = value
    return metrics


def rmse_metrics(prefix: str, predictions: Tensor, values: Tensor, names: list[str] | None = None) -> dict[str, float]:
    """Return `<prefix>/rmse` over the values that are not NaN. For several targets it is the mean of `.../<name>`."""
    check_shapes(tuple(predictions.shape), tuple(values.shape))
    predictions, values = (table.cpu().double().reshape(_table_shape(values.shape)) for table in (predictions, values))
    if unknown := int((predictions.isnan() & ~values.isnan()).sum()):
        raise ValueError(f"{unknown} of {predictions.numel()} predictions are NaN")
    errors = (predictions - values).square().nanmean(0).sqrt().tolist()
    each = zip(names or range(len(errors)), errors, strict=True) if len(errors) > 1 else ()
    return {f"{prefix}/rmse": _mean_of_defined(errors)} | {f"{prefix}/rmse/{name}": error for name, error in each}


class AUPR(Metric):
    """A torchmetrics metric of `average_precision` over all batches and ranks. It keeps every score until `reset`.

    Args:
        average: "macro" or "micro" for a float64 scalar, or None for a value for each label, shaped (labels).
        **metric_options: Those of `torchmetrics.Metric`.

    Example:
        >>> metric = AUPR()
        >>> metric.update(torch.tensor([0.9, 0.8, 0.7, 0.1]), torch.tensor([1, 0, 0, 1]))
        >>> metric.compute()
        tensor(0.7500, dtype=torch.float64)
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    scores: list[Tensor]
    labels: list[Tensor]

    def __init__(self, average: Average | None = "macro", **metric_options: Any) -> None:
        super().__init__(**metric_options)
        _check_average(average)
        self.average = average
        self.add_state("scores", default=[], dist_reduce_fx="cat")
        self.add_state("labels", default=[], dist_reduce_fx="cat")

    def update(self, scores: Tensor, labels: Tensor) -> None:
        """Add a batch. Both arguments are shaped (n) or (n, labels)."""
        check_shapes(tuple(scores.shape), tuple(labels.shape))
        # Copies, because a caller may refill the same tensors for the next batch.
        self.scores.append(scores.detach().clone())
        self.labels.append(labels.detach().to(torch.float32, copy=True))

    def compute(self) -> Tensor:
        rows = [dim_zero_cat(part) if len(part) else torch.empty(0) for part in (self.scores, self.labels)]
        return torch.tensor(average_precision(rows[0], rows[1], self.average), dtype=torch.float64)


def _of_one_label(scores: NDArray[Any], labels: NDArray[Any]) -> float:
    # Only a positive's score is a threshold at which recall moves, so two value sorts replace an argsort of all rows.
    positives, negatives = scores[labels == 1], scores[labels == 0]
    positives.sort()
    negatives.sort()
    if any(len(ordered) and np.isnan(ordered[-1]) for ordered in (positives, negatives)):
        raise ValueError(f"{np.isnan(scores).sum()} of {len(scores)} scores are NaN and cannot be ranked")
    sums = []
    for start in range(0, len(positives), _THRESHOLDS_AT_A_TIME):
        thresholds = positives[start : start + _THRESHOLDS_AT_A_TIME]
        true, false = (len(ordered) - _count_below(ordered, thresholds) for ordered in (positives, negatives))
        sums.append(np.sum(true / (true + false)))
    return math.fsum(sums) / len(positives) if sums else math.nan


def _count_below(ordered: NDArray[Any], thresholds: NDArray[Any]) -> NDArray[np.int64]:
    # Searching only the stretch that the thresholds span keeps the search in cache.
    first, last = ordered.searchsorted(thresholds[[0, -1]])
    return first + ordered[first:last].searchsorted(thresholds)


def _mean_of_defined(values: list[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan


def _warn_of_labels_without_positives(values: list[float]) -> None:
    empty = [index for index, value in enumerate(values) if math.isnan(value)]
    if len(empty) == len(values):
        warnings.warn("there are no positive labels, so AUPR is NaN", stacklevel=3)
    elif empty:
        warnings.warn(f"labels {empty} have no positives: their AUPR is NaN, and the mean omits them", stacklevel=3)


def _as_array(values: Tensor | ArrayLike, name: str) -> NDArray[Any]:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        # NumPy has no bfloat16, and sorts float16 slowly. Both widen exactly.
        return (values.float() if values.is_floating_point() and values.element_size() < 4 else values).numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be real numbers; got {array.dtype}")
    return array


def _table_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1) if len(shape) == 1 else shape


def check_shapes(scores: tuple[int, ...], labels: tuple[int, ...]) -> None:
    if len(scores) not in (1, 2) or _table_shape(scores) != _table_shape(labels):
        raise ValueError(
            f"scores shaped {scores} do not match labels shaped {labels}: give one score for each label, "
            "shaped (n) or (n, labels)"
        )


def _check_average(average: object) -> None:
    if average not in ("macro", "micro", None):
        raise ValueError(f"average must be 'macro', 'micro' or None; got {average!r}")
