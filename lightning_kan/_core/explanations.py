"""The records behind feature-effect plots: where a feature lies in x, and its partial dependence curve."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Origin:
    """A feature as the user knows it, and the `columns` of x that encode it.

    A category has a column for each of its `categories`, or if it `is_code` one that holds an index among them. A
    number's first column is `(value - mean) / scale`, once `expand` has undone any compression of its tails, and one at
    `gap` may mark it as missing. A date's value is in seconds.
    """

    name: str
    columns: slice
    categories: list[str] | None = None
    mean: float = 0.0
    scale: float = 1.0
    gap: int | None = None
    is_date: bool = False
    expand: Callable[[np.ndarray], np.ndarray] | None = None
    is_code: bool = False

    def in_own_units(self, encoded: np.ndarray) -> np.ndarray:
        values = (encoded if self.expand is None else self.expand(encoded)) * self.scale + self.mean
        return values.round().astype("datetime64[s]") if self.is_date else values


class Curve(NamedTuple):
    name: str
    places: Any
    """An array of the feature's values, or a list of its categories."""
    means: np.ndarray
    """Shaped (places, outputs)."""
    values: np.ndarray
    """The values that some rows have."""
