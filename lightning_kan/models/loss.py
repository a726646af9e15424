"""The classifier's loss."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def masked_loss(logits: Tensor, y: Tensor) -> Tensor:
    """Return the mean cross-entropy over the cells of `y` that are not NaN, or 0 if all are."""
    y = y.reshape(logits.shape).to(logits.dtype)
    known = ~y.isnan()
    total = binary_cross_entropy_with_logits(logits, y.nan_to_num(), weight=known.to(logits.dtype), reduction="sum")
    return total / known.sum().clamp(min=1)
