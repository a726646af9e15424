"""Turns a target column into numbers: 0 and 1 for two classes, an index for more, or its own values."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lightning_kan._core.protocols import Task
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.cells import as_text, categories, category
from lightning_kan.data.io.table import Table
from lightning_kan.data.io.values import interpret, needs_float64, read_values

log = logging.getLogger(__name__)

NO_CLASS = -100
"""The index of an empty label among several classes, which is the one that torch's cross-entropy leaves out."""

MOST_CLASSES = 1000
_FEW_CLASSES = 20
_REGRESSION = "for numbers, use KANRegressor (fit --model KANRegressor, or compare --data.task regression)"
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")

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
    """Encodes a target column of two classes, which are spelt as `category` spells them."""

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
            raise _unknown(table, name, unknown, f"write them as in training: {self.negative!r} or {self.positive!r}")
        return np.array([values[label] for label in found], np.float32)[codes]

    @property
    def _pair(self) -> tuple[str, str]:
        pair = (self.negative, self.positive)
        return pair if pair in PAIRS else (self.positive, self.negative)

    def _respelt(self, labels: set[str]) -> tuple[str, str] | None:
        """The pair that says the same in other words, as 0 and 1 do for a model trained on false and true."""
        return next((pair for pair in PAIRS if labels <= set(pair)), None) if self._pair in PAIRS else None


@dataclass(frozen=True)
class ClassTarget:
    """Encodes a target of three or more classes: `classes` as `category` spells them, `written` as the table did."""

    column: str
    classes: list[str]
    written: list[str]

    def encode(self, table: Table, name: str) -> np.ndarray:
        """Column `name` as float32 (n): each class's index, or NaN for an empty label."""
        found, codes = categories(table.column(name), name)
        values = {"": np.nan} | {label: float(index) for index, label in enumerate(self.classes)}
        if unknown := [label for label in found if label not in values]:
            raise _unknown(table, name, unknown, f"the training rows have only {quoted(self.written)}")
        return np.array([values[label] for label in found], np.float32)[codes]


@dataclass(frozen=True)
class NumericTarget:
    """Encodes a regression target. `double` says that float32 would round away a noticeable part of its spread."""

    column: str
    style: str | None
    double: bool

    def encode(self, table: Table, name: str) -> np.ndarray:
        """Column `name` in its own units (n), with NaN for an empty cell."""
        values = read_values(table, name, "number", self.style, 1)[:, 0]
        return values.astype(np.float64 if self.double else np.float32)


Target = BinaryTarget | ClassTarget | NumericTarget


def fit_targets(
    table: Table, names: Sequence[str], rows: np.ndarray | slice, task: Task, positive_label: object = None
) -> list[Target]:
    """Fits an encoder to each target column on `rows`, and logs what it took for the classes.

    Of two classes the positive one is `positive_label` if given, else the positive one of a pair such as no and yes,
    else the rarer. Raises DataError for a column that does not suit the task.
    """
    if task == "regression":
        if positive_label is not None:
            raise DataError(f"positive_label is {positive_label!r}, but a regression has no classes; leave it out")
        return [_fit_numbers(table, name, rows) for name in names]
    targets = [_fit_target(table, name, rows, positive_label, alone=len(names) == 1) for name in names]
    groups: dict[tuple[str, str], list[str]] = {}
    for target in targets:
        if isinstance(target, BinaryTarget):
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


def infer_task(table: Table, names: Sequence[str]) -> Task:
    """Infers regression for numbers with fractions or with more than 20 values, and otherwise classification."""

    def are_quantities(name: str) -> bool:
        reading = interpret(table, name, max_categories=0)
        if reading is None or reading.kind != "number":
            return False
        values = np.unique(reading.values[~np.isnan(reading.values)])
        return len(values) > _FEW_CLASSES or (len(values) > 2 and (len(names) > 1 or bool((values % 1).any())))

    task: Task = "regression" if any(map(are_quantities, names)) else "classification"
    log.info("target %s is taken for %s; task changes that", quoted(names), task)
    return task


def _fit_numbers(table: Table, name: str, rows: np.ndarray | slice) -> NumericTarget:
    reading = interpret(table, name, max_categories=0)
    if reading is not None and reading.kind != "number":
        raise DataError(f"target {name!r} holds {reading.kind}s; a regression needs a column of numbers")
    # Numbers may also have been stored as categories. Anything else is refused here, with its first cell.
    style = None if reading is None else reading.style
    values = read_values(table, name, "number", style, 1)[rows, 0].astype(np.float64)
    values = values[~np.isnan(values)]
    if len(values) == 0 or values.min() == values.max():
        held = f"only one value, {values[0]:g}," if len(values) else "no values"
        raise DataError(f"target {name!r} has {held} in the training rows; choose another target")
    return NumericTarget(name, style, needs_float64(values.mean(), values.std()))


def _fit_classes(table: Table, name: str, counts: dict[str, int], positive_label: object, alone: bool) -> ClassTarget:
    numbers = {label: float(label.replace(",", ".")) for label in counts if _NUMBER.fullmatch(label)}
    are_numbers = len(numbers) == len(counts)
    classes = sorted(counts, key=numbers.__getitem__) if are_numbers else sorted(counts)
    held = (
        f"target {name!r} has {len(classes):,} classes ({quoted(_as_written(table, name, classes[:6]) + classes[6:])})"
    )
    scattered = 2 * len(classes) > sum(counts.values()) or not all(map(float.is_integer, numbers.values()))
    if len(classes) > MOST_CLASSES or (len(classes) > _FEW_CLASSES and scattered):
        raise DataError(f"{held}, so it is no label; {_REGRESSION if are_numbers else 'choose another target'}")
    if not alone:
        raise DataError(f"{held}, but each of several targets must have two; correct them, or train on it alone")
    if positive_label is not None:
        raise DataError(f"{held}, but positive_label is for two; correct or merge them, or leave it out")
    log.info("%s", held)
    if lone := [label for label in classes if counts[label] == 1]:
        log.warning("target %r has only one training row of %s; a misspelt label counts as a class", name, quoted(lone))
    return ClassTarget(name, classes, _as_written(table, name, classes))


def _fit_target(table: Table, name: str, rows: np.ndarray | slice, positive_label: object, *, alone: bool) -> Target:
    column = table.column(name)
    if pa.types.is_floating(column.type) and len(head := column[: 4 * MOST_CLASSES].unique()) > MOST_CLASSES:
        raise DataError(f"target {name!r} holds numbers ({quoted(head[:3].to_pylist())}...), not labels; {_REGRESSION}")
    found, codes = categories(column, name)
    tally = np.bincount(codes[rows], minlength=len(found))
    counts = {label: int(count) for label, count in zip(found, tally, strict=True) if label and count}
    classes = sorted(counts, key=lambda label: -counts[label])
    if len(classes) > 2:
        return _fit_classes(table, name, counts, positive_label, alone)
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
    (negative,) = set(classes) - {positive}
    return BinaryTarget(name, negative, positive)


def _unknown(table: Table, name: str, labels: Sequence[str], advice: str) -> DataError:
    return DataError(f"target {name!r} holds the unknown labels {quoted(_as_written(table, name, labels))}; {advice}")


def _as_written(table: Table, name: str, labels: Sequence[str]) -> list[str]:
    """Labels in the user's own spelling, for a message."""
    column = table.column(name)
    found, codes = categories(column, name)
    firsts = dict(zip(found, np.unique(codes, return_index=True)[1].tolist(), strict=True))
    return [as_text(column.take([firsts[label]]))[0].as_py().strip() for label in labels]
