"""Holds rows out by group or by time, so that a score says how a model does on new customers, or on later days."""

import logging
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan._core.rng import hashed
from lightning_kan.data.encoding.targets import NumericTarget, Target
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.cells import as_text, merged
from lightning_kan.data.io.shards import StoredTable
from lightning_kan.data.io.table import Table
from lightning_kan.data.io.values import interpret
from lightning_kan.data.splits import FOLDS, TEST, TRAIN, UNUSED, VAL, hold_out, strata_of

log = logging.getLogger(__name__)

_SPANNING_GROUPS_HELD = 0.25
_PARTS = {TRAIN: "training", VAL: "validation", TEST: "test"}


class RowKeys(NamedTuple):
    """Each row's group, numbered from 0, and its time. Either is None if there is no such column."""

    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    @property
    def are_given(self) -> bool:
        return self.groups is not None or self.times is not None

    def of(self, rows: np.ndarray) -> "RowKeys":
        groups = None if self.groups is None else np.unique(self.groups[rows], return_inverse=True)[1]
        return RowKeys(groups, None if self.times is None else self.times[rows])


def read_keys(table: Table, group: str | None, time: str | None, *, merge: bool) -> RowKeys:
    """A row with no group is a group of its own. Raises DataError for one with no time."""
    for name in filter(None, (group, time)):
        if isinstance(table, StoredTable) and not (table.stored(name).is_exact or name == time):
            raise DataError(f"column {name!r} was rounded in {table.origin}; convert it as one of text_columns")
    groups = None
    if group is not None:
        codes = _group_names(table, group, merge).dictionary_encode().indices.cast(pa.int64())
        groups = np.where(codes.is_valid(), codes.fill_null(0), table.rows + np.arange(table.rows))
    return RowKeys(groups, None if time is None else _times(table, time))


def _times(table: Table, time: str) -> np.ndarray:
    if (reading := interpret(table, time, 0)) is None or reading.kind == "vector":
        raise DataError(f"time_column {time!r} holds neither dates nor numbers; name another, or set csv.date_format")
    if (empty := np.isnan(times := reading.values[:, 0])).any():
        raise DataError(f"time_column {time!r} is empty in data row {empty.argmax() + 1}; give every row its time")
    return times


def _group_names(table: Table, group: str, merge: bool) -> pa.Array:
    cells = as_text(table.column(group))
    if merge:
        found = cells.dictionary_encode()
        cells = pa.array(map(merged, found.dictionary.to_pylist()), cells.type).take(found.indices)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def check_apart(
    table: Table, rows: np.ndarray, other: Table, group: str | None, time: str | None, *, merge: bool
) -> None:
    """Raises DataError if a table of held-out rows shares a group with the training `rows`, or is earlier than one."""
    if group is not None and (name := other.find(group)) is not None:
        theirs = _group_names(other, name, merge).drop_null()
        shared = theirs.filter(pc.is_in(theirs, _group_names(table, group, merge).take(rows))).unique()
        if len(shared):
            raise DataError(
                f"{other.origin} shares {len(shared):,} groups with the training rows, such as "
                f"{quoted(shared[:3].to_pylist())}; hold whole groups out, or leave group_column out"
            )
    if time is None or (name := other.find(time)) is None:
        return
    if (early := _times(other, name) < _times(table, time)[rows].max()).any():
        raise DataError(
            f"data row {early.argmax() + 1} of {other.origin} is earlier than a training row; "
            "hold the latest rows out, or leave time_column out"
        )


def check_parts(parts: np.ndarray, keys: RowKeys) -> None:
    """Raises DataError if a split column puts a group in two parts, or holds out a row from before a training row."""
    rows = np.flatnonzero(parts != UNUSED)
    if (groups := keys.of(rows).groups) is not None:
        firsts = rows[np.unique(groups, return_index=True)[1][groups]]
        if (split := parts[rows] != parts[firsts]).any():
            first, row = firsts[split.argmax()], rows[split.argmax()]
            raise DataError(
                f"data rows {first + 1} and {row + 1} are of one group, but one is for {_PARTS[parts[first]]} and the "
                f"other for {_PARTS[parts[row]]}; correct the split column, or leave it out"
            )
    if keys.times is not None:
        end = keys.times[parts == TRAIN].max(initial=-np.inf)
        if (early := ((parts == VAL) | (parts == TEST)) & (keys.times < end)).any():
            raise DataError(
                f"data row {early.argmax() + 1} is for {_PARTS[parts[early.argmax()]]}, but is earlier than a training "
                "row; correct the split column, or leave it out"
            )


def with_held_rows(
    parts: np.ndarray, part: int, y: np.ndarray, targets: list[Target], keys: RowKeys, fraction: float, seed: int
) -> np.ndarray:
    """Returns `parts` with a `fraction` of the training rows given to `part`: the latest, or a stratified share."""
    rows, parts = np.flatnonzero(parts == TRAIN), parts.copy()
    if (own := keys.of(rows)).times is not None:
        parts[rows] = _by_time(own, _moment(own.times, 1 - fraction), np.inf, part, seed)
    else:
        units, strata = _units(own, y[rows], targets)
        parts[rows[hold_out(strata, fraction, seed)[units]]] = part
    return parts


def cross_validation_parts(
    y: np.ndarray, targets: list[Target], keys: RowKeys, number: int, count: int, seed: int
) -> np.ndarray:
    """Returns the parts for fold `number` of `count`. By time, each fold tests the period that follows its training."""
    if keys.times is not None:
        end = np.inf if number + 1 == count else _moment(keys.times, (number + 2) / (count + 1))
        return _by_time(keys.of(np.arange(len(y))), _moment(keys.times, (number + 1) / (count + 1)), end, TEST, seed)
    units, strata = _units(keys.of(np.arange(len(y))), y, targets)
    order = np.lexsort([hashed(seed, np.arange(len(strata))), *np.nan_to_num(strata, nan=-1).T])
    return np.where(order.argsort()[units] % count == number, TEST, TRAIN).astype(np.int8)


def folds_by_keys(keys: RowKeys) -> np.ndarray:
    """Each training row's fold for target statistics, from 1. A group is in one, and times put them in order.

    With both, a row reads the folds before its own, but is counted in that of its group's last row. `FOLDS` times the
    distance to that one is added.
    """
    if (times := keys.times) is None:
        assert keys.groups is not None
        return (hashed(0, keys.groups) % FOLDS + 1).astype(np.uint8)
    folds = np.sort(times).searchsorted(times) * FOLDS // len(times)
    if keys.groups is not None:
        np.maximum.at(lasts := np.zeros(keys.groups.max() + 1, folds.dtype), keys.groups, folds)
        folds += FOLDS * (lasts[keys.groups] - folds)
    return (folds + 1).astype(np.uint8)


def _units(keys: RowKeys, y: np.ndarray, targets: list[Target]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's unit, which is its group or itself, and each unit's strata: those of its rarest rows."""
    if keys.groups is None:
        return np.arange(len(y)), strata_of(y, targets)
    if (count := keys.groups.max() + 1) < 2:
        raise DataError("group_column has only one group among the training rows, so none can be held out")
    strata, found = strata_of(y, targets), np.empty((count, y.shape[1]), np.float32)
    for column, own in zip(strata.T, found.T, strict=True):
        _, kinds, sizes = np.unique(column, return_inverse=True, return_counts=True)
        rarity = np.zeros(len(y)) if isinstance(targets[0], NumericTarget) else 1 / sizes[kinds]
        order = np.lexsort([np.where(np.isnan(column), -1, rarity), keys.groups])
        own[:] = column[order[np.bincount(keys.groups).cumsum() - 1]]
    return keys.groups, found


def _moment(times: np.ndarray, share: float) -> float:
    """The time from which about `1 - share` of the rows are, with at least one before it."""
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 2:
        raise DataError("time_column has only one value among the training rows, so none of them is later")
    return float(distinct[1 + abs(counts.cumsum()[:-1] - share * len(times)).argmin()])


def _by_time(keys: RowKeys, start: float, end: float, part: int, seed: int) -> np.ndarray:
    """A group with rows on both sides of `start` keeps only those of one side."""
    assert keys.times is not None
    parts = np.select([keys.times < start, keys.times < end], [TRAIN, part], UNUSED).astype(np.int8)
    if (groups := keys.groups) is not None:
        spanning = np.intersect1d(groups[parts == TRAIN], groups[parts == part])
        held = spanning[hashed(seed, spanning).argsort()[: int(np.ceil(_SPANNING_GROUPS_HELD * len(spanning)))]]
        left_out = np.isin(groups, spanning) & (parts == np.where(np.isin(groups, held), TRAIN, part))
        if left_out.any():
            log.warning(
                "%d rows are left out, so that the %s rows are the latest and share no group with training",
                *(left_out.sum(), _PARTS[part]),
            )
        parts[left_out] = UNUSED
    return parts
