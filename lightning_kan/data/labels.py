"""Turns a column of two classes into zeros and ones."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_kan.data.cells import as_text, categories, category
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.table import Table

log = logging.getLogger(__name__)

# (negative, positive)
PAIRS = (
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("f", "t"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("-", "+"),
)


@dataclass(frozen=True)
class BinaryTarget:
    """A target column and its two classes, spelt as `category` spells them."""

    column: str
    negative: str
    positive: str

    def encode(self, table: Table, name: str) -> np.ndarray:
        """Column `name` as float32 (n): 1, 0, or NaN for an empty label. Raises DataError for an unknown label."""
        found, codes = categories(table.column(name), name)
        values = {"": np.nan, self.negative: 0.0, self.positive: 1.0}
        unknown = [label for label in found if label not in values]
        if unknown and (pair := self._respelt(set(found) - {""})):
            values = {"": np.nan, pair[0]: values[self._pair[0]], pair[1]: values[self._pair[1]]}
        elif unknown:
            raise DataError(
                f"target {name!r} holds the unknown labels {quoted(_as_written(table, name, unknown))}; "
                f"write them as in training: {self.negative!r} or {self.positive!r}"
            )
        return np.array([values[label] for label in found], np.float32)[codes]

    @property
    def _pair(self) -> tuple[str, str]:
        pair = (self.negative, self.positive)
        return pair if pair in PAIRS else (self.positive, self.negative)

    def _respelt(self, labels: set[str]) -> tuple[str, str] | None:
        """The pair that says the same in other words, as 0 and 1 do for a model trained on false and true."""
        return next((pair for pair in PAIRS if labels <= set(pair)), None) if self._pair in PAIRS else None


def fit_targets(
    table: Table, names: Sequence[str], rows: np.ndarray | slice, positive_label: object = None
) -> list[BinaryTarget]:
    """Finds the two classes of each column among `rows`, and logs which is positive.

    That is `positive_label` if given, else the positive one of a pair such as no and yes, else the rarer class.
    Raises DataError for any other number of classes.
    """
    targets = [_fit_target(table, name, rows, positive_label) for name in names]
    groups: dict[tuple[str, str], list[str]] = {}
    for target in targets:
        groups.setdefault((target.negative, target.positive), []).append(target.column)
    for pair, columns in groups.items():
        negative, positive = _as_written(table, columns[0], pair)
        log.info(
            "target %s: %r is positive and %r negative; positive_label changes that",
            quoted(columns),
            positive,
            negative,
        )
    return targets


def _fit_target(table: Table, name: str, rows: np.ndarray | slice, positive_label: object) -> BinaryTarget:
    found, codes = categories(table.column(name), name)
    tally = np.bincount(codes[rows], minlength=len(found))
    counts = {label: int(count) for label, count in zip(found, tally, strict=True) if label and count}
    classes = sorted(counts, key=lambda label: -counts[label])
    if len(classes) > 2:
        written = _as_written(table, name, classes[:6]) + classes[6:]
        raise DataError(
            f"target {name!r} has {len(classes)} classes ({quoted(written)}), but only two are supported; "
            "correct or merge them, or choose another target"
        )
    if len(classes) < 2:
        held = f"only one class, {_as_written(table, name, classes)[0]!r}," if classes else "no labels"
        raise DataError(
            f"target {name!r} has {held} in the training rows; add rows of both classes, or choose another target"
        )
    pair = next((pair for pair in PAIRS if set(pair) == set(classes)), None)
    positive = pair[1] if pair else classes[1]
    if positive_label is not None:
        positive = category(positive_label)
        if pair and isinstance(positive_label, bool):  # which is how YAML reads a bare yes or no
            positive = pair[positive_label]
        if positive not in classes:
            raise DataError(
                f"positive_label {positive_label!r} is not a class of target {name!r}; "
                f"give one of {quoted(_as_written(table, name, classes))}"
            )
    return BinaryTarget(name, classes[classes[0] == positive], positive)


def _as_written(table: Table, name: str, labels: Sequence[str]) -> list[str]:
    """Labels in the user's own spelling, for a message."""
    column = table.column(name)
    found, codes = categories(column, name)
    firsts = dict(zip(found, np.unique(codes, return_index=True)[1].tolist(), strict=True))
    return [as_text(column.take([firsts[label]]))[0].as_py().strip() for label in labels]
