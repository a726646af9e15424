"""Turns a target column into numbers: 0 and 1 for two classes, an index for more, or its own values."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from lightning_kan._core.protocols import Task
from lightning_kan.data.encoding.categorical import Categorical, habits
from lightning_kan.data.encoding.remarks import Merges
from lightning_kan.data.errors import DataError, Refusals, quoted
from lightning_kan.data.io.cells import Cells, as_text, categories, category, merged, named_among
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
class BinaryTarget(Categorical):
    """Encodes a target column of two classes, which are written as `spell` writes them."""

    column: str
    negative: str
    positive: str

    @property
    def known(self) -> list[str]:
        return [self.negative, self.positive]

    def encode(self, table: Table, name: str) -> np.ndarray:
        """Column `name` as float32 (n): 1, 0, or NaN for an empty label. Raises DataError for an unknown label."""
        found, codes = self.categories_in(table, name)
        values = {"": np.nan, self.negative: 0.0, self.positive: 1.0}
        unknown = [label for label in found if label not in values]
        if unknown and (pair := self._respelt({*map(merged, found)} - {""})):
            ours = {merged(label): value for label, value in values.items()}
            theirs = {"": np.nan, pair[0]: ours[self._pair[0]], pair[1]: ours[self._pair[1]]}
            values = {label: theirs[merged(label)] for label in found}
        elif unknown:
            advice = f"write them as in training: {self.negative!r} or {self.positive!r}"
            raise _unknown(self, table, name, unknown, advice)
        return np.array([values[label] for label in found], np.float32)[codes]

    @property
    def _pair(self) -> tuple[str, str]:
        pair = (merged(self.negative), merged(self.positive))
        return pair if pair in PAIRS else (pair[1], pair[0])

    @property
    def _stand_ins(self) -> dict[str, str]:
        return {}  # `_respelt` judges the column as a whole, which a mix of 1 and true must not pass.

    def _respelt(self, labels: set[str]) -> tuple[str, str] | None:
        """The pair that says the same in other words, as 0 and 1 do for a model trained on false and true."""
        return next((pair for pair in PAIRS if labels <= set(pair)), None) if self._pair in PAIRS else None


@dataclass(frozen=True)
class ClassTarget(Categorical):
    """Encodes a target of three or more classes: `classes` as `spell` writes them, `written` as the table did."""

    column: str
    classes: list[str]
    written: list[str]

    @property
    def known(self) -> list[str]:
        return self.classes

    def encode(self, table: Table, name: str) -> np.ndarray:
        """Column `name` as float32 (n): each class's index, or NaN for an empty label."""
        found, codes = self.categories_in(table, name)
        values = {"": np.nan} | {label: float(index) for index, label in enumerate(self.classes)}
        if unknown := [label for label in found if label not in values]:
            raise _unknown(self, table, name, unknown, f"the training rows have only {quoted(self.written)}")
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
    table: Table,
    names: Sequence[str],
    rows: np.ndarray | slice,
    task: Task,
    positive_label: object,
    merges: Merges | None,
    refusals: Refusals,
) -> list[Target]:
    """Fits an encoder to each target column on `rows`, and logs what it took for the classes.

    Of two classes the positive one is `positive_label` if given, else the positive one of a pair such as no and yes,
    else the rarer. `merges` is as for `fit_feature`. A column that does not suit the task goes to `refusals` instead.
    """
    if task == "regression" and positive_label is not None:
        raise DataError(f"positive_label is {positive_label!r}, but a regression has no classes; leave it out")
    targets: list[Target] = []
    for name in names:
        try:
            if task == "regression":
                targets.append(_fit_numbers(table, name, rows))
            else:
                targets.append(_fit_target(table, name, rows, positive_label, merges, alone=len(names) == 1))
        except DataError as error:
            refusals.add(name, error)
    groups: dict[tuple[str, str], list[BinaryTarget]] = {}
    for target in targets:
        if isinstance(target, BinaryTarget):
            groups.setdefault((target.negative, target.positive), []).append(target)
    for pair, alike in groups.items():
        negative, positive = _as_written(alike[0], table, alike[0].column, pair)
        log.info(
            "target %s: %r is positive and %r negative; positive_label changes that",
            quoted([target.column for target in alike]),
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


def _fit_classes(
    table: Table, blank: ClassTarget, counts: dict[str, int], positive_label: object, alone: bool
) -> ClassTarget:
    name = blank.column
    numbers = {label: float(label.replace(",", ".")) for label in counts if _NUMBER.fullmatch(label.strip().lower())}
    are_numbers = len(numbers) == len(counts)
    classes = sorted(counts, key=numbers.__getitem__) if are_numbers else sorted(counts)
    shown = _as_written(blank, table, name, classes[:6]) + classes[6:]
    held = f"target {name!r} has {len(classes):,} classes ({quoted(shown)})"
    scattered = 2 * len(classes) > sum(counts.values()) or not all(map(float.is_integer, numbers.values()))
    if len(classes) > MOST_CLASSES or (len(classes) > _FEW_CLASSES and scattered):
        raise DataError(f"{held}, so it is no label; {_REGRESSION if are_numbers else 'choose another target'}")
    if not alone:
        raise DataError(f"{held}, but each of several targets must have two; correct them, or train on it alone")
    if positive_label is not None:
        raise DataError(f"{held}, but positive_label is for two; correct or merge them, or leave it out")
    log.info("%s", held)
    if lone := [label for label in classes if counts[label] == 1]:
        are_amounts = are_numbers and len(classes) > _FEW_CLASSES
        advice = _REGRESSION if are_amounts else "a misspelt label counts as a class"
        log.warning("target %r has only one training row of %s; %s", name, quoted(lone), advice)
    return replace(blank, classes=classes, written=_as_written(blank, table, name, classes))


def _fit_target(
    table: Table, name: str, rows: np.ndarray | slice, positive_label: object, merges: Merges | None, *, alone: bool
) -> Target:
    column = table.column(name)
    if pa.types.is_floating(column.type) and len(head := column[: 4 * MOST_CLASSES].unique()) > MOST_CLASSES:
        raise DataError(f"target {name!r} holds numbers ({quoted(head[:3].to_pylist())}...), not labels; {_REGRESSION}")
    cells, exact = Cells.of(table, name, limited=True), merges is None
    spell = partial(category, missing=cells.missing, exact=exact)
    found, codes = categories(cells, spell)
    tally = np.bincount(codes[rows], minlength=len(found))
    counts = {label: int(count) for label, count in zip(found, tally, strict=True) if label and count}
    classes = sorted(counts, key=lambda label: -counts[label])
    spellings, uses = [*map(spell, cells.distinct)], np.bincount(cells.indices[rows], minlength=len(cells.distinct))
    if merges is not None:
        merges.add(name, cells.distinct, spellings, uses)
    blank = ClassTarget(name, [], [], **habits(cells.missing, exact))
    if len(classes) > 2:
        return _fit_classes(table, blank, counts, positive_label, alone)
    if len(classes) < 2:
        held = f"only one class, {_as_written(blank, table, name, classes)[0]!r}," if classes else "no labels"
        used = [(cells.distinct[i], spellings[i]) for i in np.flatnonzero(uses)]
        if len(alike := [cell for cell, spelling in used if spelling]) > 1:
            fix = f"set merge_spellings=False to keep {quoted(alike)} apart"
        elif words := [cell for cell, spelling in used if not spelling and merged(cell)]:
            fix = f"set csv.missing to [] to keep {quoted(words)} as a class"
        else:
            fix = "add rows of both classes"
        raise DataError(f"target {name!r} has {held} in the training rows; {fix}, or choose another target")
    forms = {merged(label): label for label in classes}
    pair = next(([forms[form] for form in pair] for pair in PAIRS if set(pair) == forms.keys()), None)
    positive = pair[1] if pair else classes[1]
    if positive_label is not None:
        positive = named_among(positive_label, classes)
        if pair and isinstance(positive_label, bool):  # which is how YAML reads a bare yes or no
            positive = pair[positive_label]
        if positive not in classes:
            raise DataError(
                f"positive_label {positive_label!r} is not a class of target {name!r}; "
                f"give one of {quoted(_as_written(blank, table, name, classes))}"
            )
    (negative,) = set(classes) - {positive}
    return BinaryTarget(name, negative, positive, missing=blank.missing, exact=exact)


def _unknown(target: Categorical, table: Table, name: str, labels: Sequence[str], advice: str) -> DataError:
    written = quoted(_as_written(target, table, name, labels))
    return DataError(f"target {name!r} holds the unknown labels {written}; {advice}")


def _as_written(target: Categorical, table: Table, name: str, labels: Sequence[str]) -> list[str]:
    """Labels in the user's own spelling, for a message."""
    if target.exact:
        return [*labels]
    column, (found, codes) = table.column(name), target.categories_in(table, name)
    firsts = dict(zip(found, np.unique(codes, return_index=True)[1].tolist(), strict=True))
    return [as_text(column.take([firsts[label]]))[0].as_py().strip() for label in labels]
