"""The classifier's loss."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def masked_loss(logits: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the mean cross-entropy over the cells of `y` that are not NaN, or 0 if all are.

    `weights` (n) multiply the rows' terms. Dividing by a batch's own total would bias the gradient.
    """
    y = y.reshape(logits.shape).to(logits.dtype)
    known = ~y.isnan()
    factors = known.to(logits.dtype)
    if weights is not None:
        factors = factors * weights.to(logits.dtype).reshape(-1, *[1] * (logits.ndim - 1))
    total = binary_cross_entropy_with_logits(logits, y.nan_to_num(), weight=factors, reduction="sum")
    return total / known.sum().clamp(min=1)
