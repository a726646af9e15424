"""Fits one column of a table, and encodes it as columns of the model's input."""

import logging
from dataclasses import dataclass

import numpy as np

from lightning_kan.data.cells import categories
from lightning_kan.data.errors import quoted
from lightning_kan.data.table import Table
from lightning_kan.data.values import Kind, Reading, interpret, read_values
from lightning_kan.explanations import Origin

log = logging.getLogger(__name__)

# No row of a hundred million lies this many deviations from their mean, and its square is still far from overflow.
CLIP = 1e4


@dataclass(frozen=True)
class Numeric:
    """A column of numbers, of dates, or of vectors of k numbers. Each value is standardised, and a gap becomes 0.

    Attributes:
        column: The column's name.
        kind: What its cells hold.
        mean: The training mean of each of the k values.
        scale: Their standard deviations. It is 0 for a constant, which is always encoded as 0.
        gaps: Those of the k values that training lacked in some rows. Each gets a missing-indicator.
        single: Whether the column was float32, so that its printed digits must be rounded back to that.
        style: The decimal mark or date format seen in training, for a later file that is ambiguous.
    """

    column: str
    kind: Kind
    mean: list[float]
    scale: list[float]
    gaps: list[int]
    single: bool
    style: str | None

    @property
    def names(self) -> list[str]:
        """The names of the encoded columns."""
        names = [f"{self.column}[{i}]" for i in range(len(self.mean))] if self.kind == "vector" else [self.column]
        return names + [f"{names[i]} is missing" for i in self.gaps]

    def origins(self, start: int) -> list[Origin]:
        """Its values, where its encoded columns begin at `start`."""
        gaps = {value: start + len(self.mean) + place for place, value in enumerate(self.gaps)}
        return [
            Origin(name, slice(start + i, start + i + 1), None, mean, scale, gaps.get(i), self.kind == "date")
            for i, (name, mean, scale) in enumerate(zip(self.names, self.mean, self.scale, strict=False))
        ]

    def encode(self, table: Table, name: str, out: np.ndarray) -> None:
        """Writes column `name` into `out`, zeroed float32 (n, len(names)). Raises DataError for an unreadable cell."""
        if not any(self.scale) and not self.gaps:
            return
        size = len(self.mean)
        values = read_values(table, name, self.kind, self.style, size)
        mean, scale = np.array(self.mean), np.array(self.scale)
        # Dividing by infinity sends every value of a constant column to 0.
        divisor = np.where(scale, scale, np.inf)
        step = 1 + (1 << 14) // size
        for start in range(0, len(values), step):
            block, target = values[start : start + step], out[start : start + step]
            with np.errstate(over="ignore", invalid="ignore"):
                scores = (block.astype(np.float32) if self.single else block) - mean
                scores /= divisor
            scores[np.isnan(scores)] = 0
            target[:, :size] = scores.clip(-CLIP, CLIP, out=scores)
            if self.gaps:
                target[:, size:] = np.isnan(block[:, self.gaps])


@dataclass(frozen=True)
class OneHot:
    """A column of categories.

    Attributes:
        column: The column's name.
        categories: The categories that get a column each. An empty one stands for a missing cell.
        other: Whether a last column takes every other category. Without it they are encoded as all zeros.
    """

    column: str
    categories: list[str]
    other: bool

    @property
    def names(self) -> list[str]:
        """The names of the encoded columns."""
        names = [f"{self.column}={value}" if value else f"{self.column} is missing" for value in self.categories]
        return names + [f"{self.column} is other"] * self.other

    def origins(self, start: int) -> list[Origin]:
        shown = [value or "(missing)" for value in self.categories] + ["(other)"] * self.other
        return [Origin(self.column, slice(start, start + len(shown)), shown)]

    def encode(self, table: Table, name: str, out: np.ndarray) -> None:
        """Writes column `name` into `out`, zeroed float32 (n, len(names)). Warns of many unseen categories."""
        found, codes = categories(table.column(name), name)
        slots = self.slots(found)[codes]
        rows = np.flatnonzero(slots >= 0)
        out[rows, slots[rows]] = 1
        if len(rows) < 0.9 * len(slots):
            unseen = quoted([value for value, slot in zip(found, self.slots(found), strict=True) if slot < 0])
            log.warning("column %r has values unseen in training in %d rows: %s", name, len(slots) - len(rows), unseen)

    def slots(self, found: list[str]) -> np.ndarray:
        """Which of the encoded columns is 1 for each of these categories, or -1 for none."""
        positions = {value: i for i, value in enumerate(self.categories)}
        if {"false", "true"} <= positions.keys() <= {"", "false", "true"}:
            positions |= {"0": positions["false"], "1": positions["true"]}
        return np.array([positions.get(value, len(self.categories) if self.other else -1) for value in found], np.int64)


Feature = Numeric | OneHot


def fit_feature(table: Table, name: str, rows: np.ndarray, as_text: bool, max_categories: int) -> Feature:
    """Fits column `name` on the given rows. Only the choice of its kind looks at the other rows too."""
    if not as_text and (reading := interpret(table, name, max_categories)) is not None:
        return _fit_numeric(name, reading, rows)
    found, codes = categories(table.column(name), name)
    return fit_one_hot(name, found, np.bincount(codes[rows], minlength=len(found)), max_categories)


def _fit_numeric(name: str, reading: Reading, rows: np.ndarray) -> Numeric:
    values, kind, single, style = reading
    means, scales, gaps = [], [], []
    for position in range(values.shape[1]):
        present = values[:, position][rows].astype(np.float64, copy=False)
        if (missing := np.isnan(present)).any():
            present = present[~missing]
            gaps += [position] if len(present) else []
        low, high = (present.min(), present.max()) if len(present) else (0.0, 0.0)
        mean, scale = low, 0.0
        if low < high:
            # Mapped to [-1, 1] first, so that neither a huge offset nor a huge or tiny unit spoils the squares.
            centre, radius = low / 2 + high / 2, max(high / 2 - low / 2, np.finfo(float).tiny)
            unit = (present - centre) / radius
            mean, scale = centre + radius * unit.mean(), radius * unit.std()
        means.append(float(mean))
        scales.append(float(scale))
    return Numeric(name, kind, means, scales, gaps, single, style)


def fit_one_hot(name: str, found: list[str], counts: np.ndarray, max_categories: int) -> OneHot:
    """`counts` says how many training rows have each of the sorted categories `found`."""
    kept = np.flatnonzero(counts)
    other = len(kept) > max_categories
    if other:
        commonest = np.argsort(-counts, kind="stable")[: max_categories - 1]
        kept = np.sort(commonest[counts[commonest] > 1])
        if 2 * counts[kept].sum() < counts.sum():
            log.warning(
                "column %r is text with %d distinct values (%s), so most rows share one 'other' category; "
                "raise max_categories, or list it in ignore_columns",
                *(name, np.count_nonzero(counts), quoted(found, 3)),
            )
    return OneHot(name, [found[i] for i in kept], other)
