"""The losses. Each takes every member's outputs (n, members, outputs), and averages the members' own losses.

Cells with no label add nothing. `weights` (n), or (n, outputs) for labels, multiply the terms, and the sum is divided
by the number of labelled cells: dividing by a batch's own total weight would bias the gradient.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def label_loss(logits: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
    """Cross-entropy for `y` (n, outputs) of 0, 1 and NaN."""
    targets = y.nan_to_num().to(logits.dtype)[:, None].expand_as(logits)
    return _mean(binary_cross_entropy_with_logits(logits, targets, reduction="none"), ~y.isnan(), weights)


def class_loss(logits: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
    """Cross-entropy for `y` (n, 1) of class indices, where a negative one is no label."""
    chosen = y.long().clamp(min=0)[:, None].expand(-1, logits.shape[1], 1)
    return _mean(-logits.log_softmax(2).gather(2, chosen), y >= 0, weights)


def squared_loss(predictions: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
    """Squared error for `y` (n, outputs), with NaN for no value."""
    known = ~y.isnan()
    # A placeholder in a row of weight 0 could overflow, and 0 times infinity is NaN.
    counted = known if weights is None else known & (weights.reshape(len(weights), -1) != 0)
    return _mean((predictions - torch.where(counted, y, 0).to(predictions.dtype)[:, None]).square(), known, weights)


def _mean(terms: Tensor, known: Tensor, weights: Tensor | None) -> Tensor:
    factors = known.to(terms.dtype)
    if weights is not None:
        factors = factors * weights.to(terms.dtype).reshape(len(weights), -1)
    return (terms.mean(1) * factors).sum() / known.sum().clamp(min=1)
