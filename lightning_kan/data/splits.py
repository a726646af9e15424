"""Which rows train, validate and test."""

import hashlib
import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_kan.data.cells import categories
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.table import Table

log = logging.getLogger(__name__)

TRAIN, VAL, TEST = range(3)
SPELLINGS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development", "va"), VAL),
    **dict.fromkeys(("test", "testing", "tst", "te"), TEST),
}


@dataclass(frozen=True)
class SplitRecord:
    """What it takes to find a fit's validation rows again, and to know whether a table is the one it was."""

    column: str | None
    val_fraction: float
    seed: int
    fingerprint: str
    sketch: list[float]
    """A few sums of features. They are not hashed, since shards round them in another way than memory does."""

    def is_of_the_same_table_as(self, other: "SplitRecord") -> bool:
        return self.fingerprint == other.fingerprint and np.allclose(self.sketch, other.sketch, rtol=0, atol=0.01)


class Split(NamedTuple):
    """Sorted int64 row numbers."""

    train: np.ndarray
    val: np.ndarray


def read_parts(table: Table, name: str) -> np.ndarray:
    """A split column as int8 (n) of TRAIN, VAL and TEST. Raises DataError for any other value."""
    column = table.column(name)
    found, codes = categories(column, name)
    parts = np.array([SPELLINGS.get(value, -1) for value in found], np.int8)[codes]
    if (parts < 0).any():
        row = int(parts.argmin())
        value = column[row].as_py()
        held = "is empty" if value is None else f"has {quoted([value])}"
        raise DataError(f"split column {name!r} {held} in data row {row + 1}; write train, val or test")
    return parts


def split_rows(y: np.ndarray, parts: np.ndarray | None, val_fraction: float, seed: int) -> Split:
    """The rows that `parts` marks, or where it marks none for validation, a stratified part of its training rows.

    `y` is float32 (n, labels). With no `parts`, every row counts as a training row. A fraction of 0
    means that the validation rows are in another table.
    """
    train = np.arange(len(y)) if parts is None else np.flatnonzero(parts == TRAIN)
    if val_fraction == 0:
        return Split(train, np.empty(0, np.int64))
    if parts is not None and (parts == VAL).any():
        return Split(train, np.flatnonzero(parts == VAL))
    held = _hold_out(y if parts is None else y[train], val_fraction, seed)
    return Split(train[~held], train[held])


def _hold_out(y: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask (n) with `fraction` of each class of each label. The rarest class chooses first, while rows are free."""
    # NumPy promises RandomState's stream for all its versions, and a checkpoint must find the same rows years later.
    order = np.random.RandomState(seed).permutation(len(y))
    y = y[order]
    held, free = np.zeros(len(y), bool), np.ones(len(y), bool)
    strata = [(int((y[:, label] == value).sum()), label, value) for label in range(y.shape[1]) for value in (1, 0)]
    for size, label, value in sorted(strata):
        members = y[:, label] == value
        wanted = min(max(round(fraction * size), 1), size - 1) - int((held & members).sum())
        held[np.flatnonzero(members & free)[: max(wanted, 0)]] = True
        free &= ~members
    mask = np.empty_like(held)
    mask[order] = held
    return mask


def check_split(y: np.ndarray, split: Split, names: list[str]) -> None:
    """Raises DataError unless training has both classes of every label, and validation, if any, has a positive."""
    train = y[split.train]
    for label, name in enumerate(names):
        for value, kind in ((1, "positive"), (0, "negative")):
            if not (train[:, label] == value).any():
                raise DataError(
                    f"target {name!r} has no {kind} among the {len(train)} training rows; training needs both classes, "
                    "so add rows or change the split"
                )
    if len(split.val):
        check_validation(y[split.val], names)


def check_validation(y: np.ndarray, names: list[str]) -> None:
    lacking = [name for name, any_ in zip(names, (y == 1).any(axis=0), strict=True) if not any_]
    if len(lacking) == len(names):
        raise DataError(
            f"target {quoted(lacking)} has no positives among the {len(y)} validation rows, so AUPR is "
            "undefined; add positive rows or change the split"
        )
    if lacking:
        log.warning("target %s has no positives among the validation rows, so it has no AUPR", quoted(lacking))


def identify(sample: np.ndarray, y: np.ndarray, parts: np.ndarray | None) -> tuple[str, list[float]]:
    """The fingerprint and sketch of an encoded table, from its labels, its split and a sample of its rows."""
    digest = hashlib.blake2b(y.tobytes(), digest_size=16)
    digest.update(b"" if parts is None else parts.tobytes())
    rows = np.tanh(sample[:: 1 + len(sample) // 64].astype(np.float64))
    return digest.hexdigest(), (rows.sum(1) / np.sqrt(rows.shape[1])).tolist()
