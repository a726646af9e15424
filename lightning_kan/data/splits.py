"""Splits a table's rows into training, validation and test rows, and into folds."""

import hashlib
import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_kan._core.rng import hashed
from lightning_kan.data.encoding.targets import BinaryTarget, NumericTarget, Target
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.cells import Cells, categories
from lightning_kan.data.io.table import Table

log = logging.getLogger(__name__)

_MOST_BINS, _ROWS_IN_A_BIN = 10, 50

FOLDS = 8
TRAIN, VAL, TEST, UNUSED = range(4)
SPELLINGS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development", "va"), VAL),
    **dict.fromkeys(("test", "testing", "tst", "te"), TEST),
}


@dataclass(frozen=True)
class SplitRecord:
    """The settings of a fit's validation split, and a fingerprint by which to recognise its table again."""

    column: str | None
    val_fraction: float
    seed: int
    fingerprint: str
    sketch: list[float]
    """A few sums of features. They are not hashed, since shards round them in another way than memory does."""
    group_column: str | None = None
    time_column: str | None = None

    def is_of_the_same_table_as(self, other: "SplitRecord") -> bool:
        return self.fingerprint == other.fingerprint and np.allclose(self.sketch, other.sketch, rtol=0, atol=0.01)


class Split(NamedTuple):
    """The training and the validation rows, as sorted int64 row numbers."""

    train: np.ndarray
    val: np.ndarray


def read_parts(table: Table, name: str) -> np.ndarray:
    """A split column as int8 (n) of TRAIN, VAL and TEST. Raises DataError for any other value."""
    found, codes = categories(Cells.of(table, name, limited=True))
    parts = np.array([SPELLINGS.get(value, -1) for value in found], np.int8)[codes]
    if (parts < 0).any():
        row = int(parts.argmin())
        value = table.column(name)[row].as_py()
        held = "is empty" if value is None else f"has {quoted([value])}"
        raise DataError(f"split column {name!r} {held} in data row {row + 1}; write train, val or test")
    return parts


def split_rows(y: np.ndarray, targets: list[Target], parts: np.ndarray | None, val_fraction: float, seed: int) -> Split:
    """Splits the rows as `parts` marks them. If it marks no validation rows, holds out a stratified share.

    `y` is (n, targets). With no `parts`, every row counts as a training row. A fraction of 0
    means that the validation rows are in another table.
    """
    train = np.arange(len(y)) if parts is None else np.flatnonzero(parts == TRAIN)
    if val_fraction == 0:
        return Split(train, np.empty(0, np.int64))
    if parts is not None and (parts == VAL).any():
        return Split(train, np.flatnonzero(parts == VAL))
    held = hold_out(strata_of(y if parts is None else y[train], targets), val_fraction, seed)
    return Split(train[~held], train[held])


def folds_of(places: np.ndarray) -> np.ndarray:
    """A fold from 1 to `FOLDS` for each of these places among the training rows. It follows no pattern in the table."""
    return (hashed(0, places) % FOLDS + 1).astype(np.float32)


def strata_of(y: np.ndarray, targets: list[Target]) -> np.ndarray:
    return _quantile_bins(y) if isinstance(targets[0], NumericTarget) else y


def _quantile_bins(y: np.ndarray) -> np.ndarray:
    """Bins numeric targets by quantile, so that a stratified split spans their range."""
    bins = min(_MOST_BINS, 1 + len(y) // _ROWS_IN_A_BIN)
    edges = np.nanquantile(y, np.arange(1, bins) / bins, axis=0).reshape(-1, y.shape[1])
    classes = np.stack([np.searchsorted(*pair) for pair in zip(edges.T, y.T, strict=True)], axis=1)
    return np.where(np.isnan(y), np.float32("nan"), classes.astype(np.float32))


def hold_out(y: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A stratified mask (n) with `fraction` of each class of each label. The rarest class chooses first."""
    # NumPy promises RandomState's stream for all its versions, and a checkpoint must find the same rows years later.
    order = np.random.RandomState(seed).permutation(len(y))
    y = y[order]
    held, free = np.zeros(len(y), bool), np.ones(len(y), bool)
    strata = [
        (int(size), label, value)
        for label, column in enumerate(y.T)
        for value, size in zip(*np.unique(column[~np.isnan(column)], return_counts=True), strict=True)
    ]
    for size, label, value in sorted(strata):
        members = y[:, label] == value
        wanted = min(max(round(fraction * size), 1), size - 1) - int((held & members).sum())
        held[np.flatnonzero(members & free)[: max(wanted, 0)]] = True
        free &= ~members
    mask = np.empty_like(held)
    mask[order] = held
    return mask


def check_split(y: np.ndarray, split: Split, targets: list[Target]) -> None:
    """Raises DataError unless training has both classes of each binary target, and any validation can be scored."""
    train = y[split.train]
    for column, target in zip(train.T, targets, strict=True):
        if not isinstance(target, BinaryTarget):
            continue
        for value, kind in ((1, "positive"), (0, "negative")):
            if not (column == value).any():
                raise DataError(
                    f"target {target.column!r} has no {kind} among the {len(train)} training rows; "
                    "training needs both classes, so add rows or change the split"
                )
    if len(split.val):
        check_validation(y[split.val], targets)


def check_validation(y: np.ndarray, targets: list[Target]) -> None:
    binary = isinstance(targets[0], BinaryTarget)
    needed = "positives" if binary else "values"
    score = "RMSE" if isinstance(targets[0], NumericTarget) else "AUPR"
    present = (y == 1 if binary else ~np.isnan(y)).any(axis=0)
    lacking = [target.column for target, any_ in zip(targets, present, strict=True) if not any_]
    if len(lacking) == len(targets):
        raise DataError(
            f"target {quoted(lacking)} has no {needed} among the {len(y)} validation rows, so {score} is "
            "undefined; add such rows or change the split"
        )
    if lacking:
        log.warning("target %s has no %s among the validation rows, so it has no %s", quoted(lacking), needed, score)


def identify(sample: np.ndarray, y: np.ndarray, parts: np.ndarray | None) -> tuple[str, list[float]]:
    """The fingerprint and sketch of an encoded table, from its labels, its split and a sample of its rows."""
    digest = hashlib.blake2b(y.astype(y.dtype.newbyteorder("<"), copy=False).tobytes(), digest_size=16)
    digest.update(b"" if parts is None else parts.tobytes())
    rows = np.tanh(sample[:: 1 + len(sample) // 64].astype(np.float64))
    return digest.hexdigest(), (rows.sum(1) / np.sqrt(rows.shape[1])).tolist()
