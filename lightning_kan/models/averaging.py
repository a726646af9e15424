"""A moving average of the weights (Polyak and Juditsky, 1992).

At a high rate each snapshot is noisy, and the best of many noisy scores is partly luck. Their average is not.
"""

from typing import Any

import torch
from torch import Tensor, nn

_WINDOWS = 8


class WeightAverage:
    """Follows about the latest eighth of the steps. It begins at the module's weights.

    `resumed` are the weights that a checkpoint's average was following, from which the module then carries on.
    """

    def __init__(self, module: nn.Module, resumed: dict[str, Tensor] | None) -> None:
        self._weights = dict(module.named_parameters())
        self._others = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._shown = False
        if resumed is not None:
            module.load_state_dict(resumed, strict=False)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Take in the weights after `step`, counted from 0."""
        share = _WINDOWS / (_WINDOWS + step)
        for name, weight in self._weights.items():
            if weight.requires_grad:
                self._others[name].lerp_(weight, share)

    @torch.no_grad()
    def show(self, average: bool) -> None:
        """Put the average in the module, or the weights that are trained. They stay where a CUDA graph expects them."""
        if average != self._shown:
            for name, weight in self._weights.items():
                earlier = weight.clone()
                weight.copy_(self._others[name])
                self._others[name] = earlier
        self._shown = average

    def store(self, state_dict: dict[str, Any]) -> dict[str, Tensor]:
        """Put the average in `state_dict`, and return the weights that are trained."""
        if self._shown:
            return dict(self._others)
        state_dict.update(self._others)
        return {name: weight.detach() for name, weight in self._weights.items()}
