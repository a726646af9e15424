"""Class weights that leave the scores probabilities.

Weighting a class by w multiplies its fitted odds by w. So log w is added to its logit within the loss alone, as in the
logit adjustment of Menon et al. (2021), and the network itself learns the odds of the unweighted rows.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from lightning_kan.data import DataError
from lightning_kan.data.errors import quoted
from lightning_kan.data.io.cells import named_among
from lightning_kan.models.plan import Plan

ClassWeight = Literal["balanced"] | list[float] | dict[str | int, float]


def check_class_weight(given: object) -> None:
    weights = [*given.values()] if isinstance(given, Mapping) else given
    are_numbers = isinstance(weights, list | tuple) and all(isinstance(weight, int | float) for weight in weights)
    if given not in (None, "balanced") and not (are_numbers and all(0 < w < math.inf for w in weights)):  # type: ignore[attr-defined]
        raise ValueError(f"class_weight must be 'balanced', or a list or dict of positive numbers; got {given!r}")


class ClassWeights:
    """A weight for each class. `names` are the classes in order, if a table has named them."""

    def __init__(self, given: ClassWeight, plan: Plan, names: Sequence[str] | None, device: torch.device) -> None:
        self._exclusive = plan.kind == "classes"
        means = torch.tensor(plan.means, dtype=torch.float32)
        shares = means[:, None] if self._exclusive else torch.stack([1 - means, means])
        weights = 1 / shares if given == "balanced" else torch.tensor(_in_order(given, len(shares), names))[:, None]
        # A mean weight of 1 leaves the size of the loss as it was.
        self._weights = (weights / (weights * shares).sum(0)).to(device)
        logs = self._weights.log()
        self.shifts = logs[:, 0].contiguous() if self._exclusive else logs[1] - logs[0]
        """What the loss adds to the logits."""

    def apply(self, y: Tensor, weights: Tensor | None) -> Tensor:
        """Return the weights to give the loss."""
        own = self._weights.gather(0, (y.clamp(min=0) if self._exclusive else y == 1).long())
        return own if weights is None else own * weights[:, None]


def _in_order(given: ClassWeight, classes: int, names: Sequence[str] | None) -> list[float]:
    if not isinstance(given, Mapping):
        if len(given) != classes:
            raise DataError(
                f"class_weight has {len(given)} weights, but there are {classes} classes; give one for each"
            )
        return [float(weight) for weight in given]
    names = names or [str(index) for index in range(classes)]
    by_name = {named_among(key, names): float(weight) for key, weight in given.items()}
    if classes == 2 and not by_name.keys() <= set(names):  # 0 and 1 stand for any pair, and YAML reads yes as true.
        pair = {"0": names[0], "false": names[0], "1": names[1], "true": names[1]}
        by_name = {pair.get(key, key): weight for key, weight in by_name.items()}
    if unknown := sorted(by_name.keys() - set(names)):
        raise DataError(f"class_weight names {quoted(unknown)}, but the classes are {quoted(names)}")
    return [by_name.get(name, 1.0) for name in names]
