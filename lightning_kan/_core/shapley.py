"""Shapley values (Shapley, 1953) of groups of columns, against background rows, as in SHAP (Lundberg and Lee, 2017).

Few groups are enumerated. Otherwise each background row is turned into the explained row in a random order of the
groups and in its reverse (Štrumbelj and Kononenko, 2010; Mitchell et al., 2022), which is exact for pairs of columns.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Model = Callable[[Tensor], Tensor]
"""Maps x (n, width) to float64 (n, outputs)."""

_ALWAYS_ENUMERATED = 64
_VALUES_AT_A_TIME = 1 << 19


@dataclass(frozen=True, eq=False)
class Explanation:
    """What each column adds to each row's logit, or predicted number, laid out as SHAP's `Explanation` is.

    Attributes:
        values: Shaped (rows, columns), or (rows, columns, outputs) for several labels, classes or targets.
        base_values: The mean output for the background rows, shaped (rows) or (rows, outputs). With the sum of a row's
            values it makes that row's output.
        feature_names: The table's own columns.
    """

    values: np.ndarray
    base_values: np.ndarray
    feature_names: list[str]


def shapley_values(model: Model, x: Tensor, background: Tensor, groups: Tensor, permutations: int) -> Tensor:
    """Return (rows, groups, outputs). `groups` (width) has the group of each column of x, counted from 0."""
    count, generator = int(groups.max()) + 1, torch.Generator().manual_seed(0)
    starts = model(background)
    values = starts.new_zeros(len(x), count, starts.shape[1])
    for reference, start in zip(background, starts, strict=True):
        if 2**count <= max(_ALWAYS_ENUMERATED, 2 * count * permutations):
            values += _enumerated(model, x, reference, groups, count)
            continue
        differs = (
            torch.zeros(len(x), count).index_add_(1, groups, (~x.isclose(reference, 0, 0, equal_nan=True)).float()) > 0
        )
        for order in (torch.randperm(count, generator=generator) for _ in range(permutations)):
            for way in (order, order.flip(0)):
                values[:, way] += (
                    _along(model, x, reference, start, way.argsort()[groups], differs[:, way]) / 2 / permutations
                )
    return values / len(background)


def _enumerated(model: Model, x: Tensor, reference: Tensor, groups: Tensor, count: int) -> Tensor:
    members = (torch.arange(2**count)[:, None] >> torch.arange(count)) % 2 == 1
    shares = torch.tensor(
        [0, *(1 / count / math.comb(count - 1, size) for size in range(count)), 0], dtype=torch.float64
    )
    sizes = members.sum(1, keepdim=True)
    weights = torch.where(members, shares[sizes], -shares[sizes + 1]).T
    found = []
    for part in x.split(1 + _VALUES_AT_A_TIME // members.shape[0] // x.shape[1]):
        mixed = torch.where(members[:, groups], part[:, None], reference)
        found.append(weights @ model(mixed.flatten(0, 1)).unflatten(0, mixed.shape[:2]))
    return torch.cat(found)


def _along(model: Model, x: Tensor, reference: Tensor, start: Tensor, turns: Tensor, differs: Tensor) -> Tensor:
    """Return the change (rows, turns, outputs) as the columns take x's values, each at its turn.

    The model is asked only where that `differs`, which in a table of flags or counts is seldom.
    """
    rows, places = differs.nonzero(as_tuple=True)
    changes, step = start.new_zeros(*differs.shape, len(start)), 1 + _VALUES_AT_A_TIME // x.shape[1]
    if len(rows):
        pieces = zip(rows.split(step), places.split(step), strict=True)
        outputs = torch.cat([model(torch.where(turns <= at[:, None], x[some], reference)) for some, at in pieces])
        is_first = rows.diff(prepend=rows[:1] - 1) != 0
        changes[rows, places] = outputs - torch.where(is_first[:, None], start, outputs.roll(1, 0))
    return changes
