"""What a KAN's outputs mean, for each kind of target: its loss, its inverse link, and the targets that it accepts.

A training loss takes every member's outputs (n, members, outputs), and averages the members' own losses. Cells with no
label add nothing. `weights` (n), or (n, outputs) for labels, multiply the terms, and the sum is divided by the number
of labelled cells: dividing by a batch's own total weight would bias the gradient.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_kan._core.protocols import Task
from lightning_kan.data import DataError
from lightning_kan.data.encoding.targets import MOST_CLASSES, NO_CLASS
from lightning_kan.data.errors import quoted
from lightning_kan.data.io.values import needs_float64
from lightning_kan.models.class_weights import ClassWeights
from lightning_kan.models.plan import Kind, Plan


class Objective(ABC):
    """The loss and the link of one plan's targets."""

    def __init__(self, plan: Plan) -> None:
        self.kind = plan.kind
        self.class_weights: ClassWeights | None = None
        self._means = torch.tensor(plan.means, dtype=torch.float64)

    def loss(self, outputs: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the training loss of a network's outputs, for `y` shaped (n) or (n, targets)."""
        outputs = by_member(outputs)
        targets, factors = self.cells(y, weights, outputs.dtype)
        shifted = outputs if self.class_weights is None else outputs + self.class_weights.shifts
        return (self._errors(shifted, targets).mean(1) * factors).sum()

    def cells(self, y: Tensor, weights: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the finite targets that the outputs are compared with, and each error's factor: both (n, targets)."""
        y = y if y.ndim == 2 else y[:, None]
        weights = weights if self.class_weights is None else self.class_weights.apply(y, weights)
        targets, known = self._targets(y)
        factors = known.to(dtype).div_(known.sum().clamp(min=1))
        if weights is not None:
            factors = factors * weights.to(dtype).reshape(len(weights), -1)
            known = factors != 0  # A placeholder in a row of weight 0 could overflow, and 0 times infinity is NaN.
        return torch.where(known, targets, 0).to(dtype), factors

    def in_own_units(self, outputs: Tensor) -> Tensor:
        """Turn the mean of the members (n, outputs) into logits, or into numbers in the targets' units."""
        return outputs

    @abstractmethod
    def _targets(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return `y` as the network learns it, and which of its cells are known."""

    @abstractmethod
    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each member's loss in each cell, (n, members, targets)."""

    @abstractmethod
    def evaluation_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the loss of held-out outputs and targets, both (n, outputs), as `one_against_rest` gives them."""

    @abstractmethod
    def inverse_link(self, outputs: Tensor) -> Tensor:
        """Turn logits into probabilities. Numbers stay as they are."""

    @abstractmethod
    def best_constant(self) -> Tensor:
        """Return the network's outputs that are best with no look at the features."""

    @abstractmethod
    def check(self, y: Tensor) -> None:
        """Raise DataError for a target that cannot be trained on."""


class Labels(Objective):
    """Binary cross-entropy, for independent labels of 0, 1 and NaN."""

    def _targets(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y, ~y.isnan()

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(outputs, targets[:, None].expand_as(outputs), reduction="none")

    def evaluation_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        errors = self._errors(outputs[:, None], y.nan_to_num().to(outputs.dtype))[:, 0]
        return (errors * (known := ~y.isnan())).sum() / known.sum().clamp(min=1)

    def inverse_link(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def best_constant(self) -> Tensor:
        return self._means.logit()

    def check(self, y: Tensor) -> None:
        _check_labels(y)


class Classes(Objective):
    """Cross-entropy, for the indices (n, 1) of three or more classes, where a negative one is no label."""

    def _targets(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y, y >= 0

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -outputs.log_softmax(2).gather(2, targets.long()[:, None].expand(-1, outputs.shape[1], 1))

    def evaluation_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -(outputs * y).sum(1).nanmean()

    def inverse_link(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def best_constant(self) -> Tensor:
        return self._means.log()

    def check(self, y: Tensor) -> None:
        _check_indices(y, len(self._means))


class Numbers(Objective):
    """Squared error, with NaN for no value. The network learns each target in standard deviations from its mean."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        double = any(map(needs_float64, plan.means, plan.spreads))
        self._units = torch.tensor([plan.means, plan.spreads], dtype=torch.float64 if double else torch.float32)

    def _units_on(self, device: torch.device) -> Tensor:
        if self._units.device != device:
            self._units = self._units.to(device)
        return self._units

    def _targets(self, y: Tensor) -> tuple[Tensor, Tensor]:
        units = self._units_on(y.device)
        return (y := (y - units[0]) / units[1]), ~y.isnan()

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets[:, None]).square()

    def in_own_units(self, outputs: Tensor) -> Tensor:
        units = self._units_on(outputs.device)
        return outputs * units[1] + units[0]

    def evaluation_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ((outputs - y) / self._units[1].cpu()).square().nanmean()

    def inverse_link(self, outputs: Tensor) -> Tensor:
        return outputs

    def best_constant(self) -> Tensor:
        return torch.zeros_like(self._means)

    def check(self, y: Tensor) -> None:
        _check_numbers(y)


def objective_for(plan: Plan) -> Objective:
    return Labels(plan) if plan.kind == "labels" else Classes(plan) if plan.kind == "classes" else Numbers(plan)


def by_member(outputs: Tensor) -> Tensor:
    """Return a network's outputs as (n, members, outputs), in at least float32."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    return outputs if outputs.ndim == 3 else outputs[:, None]


def read_targets(y: Tensor, task: Task, classes: int | None) -> tuple[Kind, Tensor]:
    """Return what `y` (n, targets) holds, and its float64 value for each output, with NaN for none.

    `classes` is their number, if that is known. Raises DataError for a target that does not suit the task.
    """
    if task == "regression":
        _check_numbers(y)
        return "numbers", y.double()
    if (classes := classes or (_count_classes(y) if _are_indices(y) else 2)) <= 2:
        _check_labels(y)
        return "labels", y.double()
    _check_indices(y, classes)
    return "classes", torch.where(y < 0, math.nan, (y == torch.arange(classes)).double())


def _check_numbers(y: Tensor) -> None:
    if y.isinf().any():
        raise DataError("a target is infinite; give a finite number, or NaN for no value")


def _are_indices(y: Tensor) -> bool:
    return not y.is_floating_point() and y.shape[1:] in ((), (1,))


def _count_classes(y: Tensor) -> int:
    found = y.long().unique()
    classes, present = int(found[-1]) + 1, found[found >= 0].tolist()
    if classes > 2 and (present[0] != 0 or classes > min(2 * len(present), MOST_CLASSES, len(y) // 2 + 2)):
        raise DataError(
            f"the labels ({quoted(present)}) do not look like classes counted from 0: renumber them, set num_classes, "
            "or for numbers use KANRegressor"
        )
    return classes


def _check_labels(y: Tensor) -> None:
    if (y.bool() != y).any() and len(unknown := y[(y != 0) & (y != 1) & ~y.isnan()]):
        fix = "set num_classes" if _are_indices(y) else "give their indices as integers, shaped (n)"
        raise DataError(
            f"labels must be 0, 1, or NaN for no label; found {unknown[0].item():g}. For more classes, {fix}"
        )


def _check_indices(y: Tensor, classes: int) -> None:
    if not _are_indices(y):
        raise DataError(f"the indices of {classes} classes must be integers shaped (n); got {y.dtype} {tuple(y.shape)}")
    indices = y.long()
    if len(unknown := indices[((indices < 0) | (indices >= classes)) & (indices != NO_CLASS)]):
        raise DataError(
            f"a row is of class {unknown[0].item()}, but the model has classes 0 to {classes - 1}, and {NO_CLASS} for "
            "no label; correct it, or set num_classes"
        )
