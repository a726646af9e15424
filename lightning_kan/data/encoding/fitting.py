"""Chooses each column's encoder, and fits it on the training rows."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from lightning_kan._core.protocols import Encoding
from lightning_kan.data.encoding.categorical import habits
from lightning_kan.data.encoding.drift import Profile
from lightning_kan.data.encoding.encoders import (
    Feature,
    NativeCodes,
    NativeNumbers,
    Numeric,
    OneHot,
    Ordinal,
    Timestamp,
)
from lightning_kan.data.encoding.outliers import moments, without_outliers
from lightning_kan.data.encoding.remarks import Merges
from lightning_kan.data.encoding.scaling import CLIP
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.cells import Cells, category
from lightning_kan.data.io.parsing import parse_numbers
from lightning_kan.data.io.table import Table
from lightning_kan.data.io.values import Reading, interpret, stays_text

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 8192
# Outliers are left out of a scale that they would multiply by more than this.
_MOST_INFLATION = 8
# A kernel needs outliers brought close. The tabular recipe ranks and clips for itself, and takes ratios first.
_REACH = {"robust": 4.0, "lookup": 1000.0}
_FEWEST_REPEATS = 0.05


class TrainingColumns(Protocol):
    """The statistics of the training rows that fitting an encoder needs, from memory or from shards."""

    def is_text(self, name: str) -> bool:
        """Whether the source types the column as text."""

    def numbers(self, name: str) -> tuple[Numeric, np.ndarray] | None:
        """A standardising encoder, and the values (n, k) in `sample_of` the rows. None for categories."""

    def tally(self, name: str) -> tuple[Sequence[object], np.ndarray, frozenset[str]]:
        """The column's distinct cells, the number of training rows that have each, and its missing words."""


class Fitted(NamedTuple):
    """A column's encoder; the standard encoding's, or None if that would refuse the column; and its profile."""

    feature: Feature
    standard: Numeric | OneHot | None
    profile: Profile


class ColumnsInMemory:
    """`TrainingColumns` for a table in memory. Only the choice of a column's kind looks beyond the training `rows`."""

    def __init__(self, table: Table, rows: np.ndarray, max_categories: int) -> None:
        self._table, self._rows, self._max_categories = table, rows, max_categories

    def is_text(self, name: str) -> bool:
        return stays_text(self._table, name)

    def numbers(self, name: str) -> tuple[Numeric, np.ndarray] | None:
        if (reading := interpret(self._table, name, self._max_categories)) is None:
            return None
        return standardised(name, reading, self._rows), reading.values[sample_of(self._rows)]

    def tally(self, name: str) -> tuple[Sequence[object], np.ndarray, frozenset[str]]:
        cells, indices, words = Cells.of(self._table, name, limited=True)
        return cells, np.bincount(indices[self._rows], minlength=len(cells)), words


def sample_of(rows: np.ndarray) -> np.ndarray:
    """A sorted random sample of up to 8,192 rows. Every n-th row could follow a cycle in the table."""
    return rows if len(rows) <= _SAMPLE_ROWS else rows[_sampled(len(rows), _SAMPLE_ROWS)]


@lru_cache(1)
def _sampled(rows: int, count: int) -> np.ndarray:
    return np.unique(np.random.RandomState(0).randint(rows, size=count))


def standardised(name: str, reading: Reading, rows: np.ndarray | slice) -> Numeric:
    values, kind, single, style = reading
    means, scales, gaps = [], [], []
    for position in range(values.shape[1]):
        present = values[:, position][rows]
        if (missing := np.isnan(present)).any():
            present = present[~missing]
            gaps += [position] if len(present) else []
        mean, scale = moments(present)
        means.append(mean)
        scales.append(scale)
    return Numeric(name, kind, means, scales, gaps, single, style)


def fit_feature(
    columns: TrainingColumns, name: str, encoding: Encoding, as_text: bool, max_categories: int, merges: Merges | None
) -> Fitted:
    """Fits column `name`. Spellings that are merged are noted in `merges`, and without that they are kept apart."""
    is_text = encoding != "standard" and columns.is_text(name)
    try:
        numbers, refused = None if as_text else columns.numbers(name), False
    except DataError:
        if not is_text:
            raise
        numbers, refused = None, True
    are_dates = numbers is not None and numbers[0].kind == "date"
    if encoding == "raw":
        return _as_it_is(name, None if is_text or are_dates else numbers)
    if numbers is not None and not is_text:
        return Fitted(_fit_numbers(*numbers, encoding), numbers[0], Profile.of_numbers(numbers[1], are_dates=are_dates))
    cells, counts, words = columns.tally(name)
    spellings = [category(cell, words, exact=merges is None) for cell in cells]
    if merges is not None:
        merges.add(name, cells, spellings, counts)
    rows: Counter[str] = Counter()
    for spelling, count in zip(spellings, counts.tolist(), strict=True):
        if count:
            rows[spelling] = rows.get(spelling, 0) + count
    commonest = sorted(sorted(rows), key=rows.__getitem__, reverse=True)
    if numbers is not None:
        _warn_if_meant_otherwise(numbers[0], commonest)
    its_habits = habits(words, merges is None)
    one_hot = replace(_fit_one_hot(name, commonest, rows, max_categories), **its_habits)
    standard = None if refused else numbers[0] if numbers else one_hot
    if encoding in ("lookup", "native"):
        kind = Ordinal if encoding == "lookup" else NativeCodes
        ordinal = kind(name, *_vocabulary(commonest, rows, dict(zip(cells, spellings, strict=True))), **its_habits)
        return Fitted(ordinal, standard, Profile.of_categories(rows, None, are_dates=are_dates))
    if 2 * sum(rows[spelling] for spelling in one_hot.categories) < rows.total():
        log.warning(
            "column %r is text with %d distinct values (%s), so most rows share one 'other' category; "
            "raise max_categories, or list it in ignore_columns",
            *(name, len(rows), quoted(commonest, 3)),
        )
    return Fitted(one_hot, standard, Profile.of_categories(rows, one_hot.categories, are_dates=are_dates))


def _as_it_is(name: str, numbers: tuple[Numeric, np.ndarray] | None) -> Fitted:
    if numbers is None or numbers[0].gaps or not (abs(numbers[1]) <= CLIP).all():
        raise DataError(
            f"column {name!r} must hold a number within ±{CLIP:,.0f} in every row, since the given FastKAN takes the "
            "columns as they are; prepare it as for that network's own training, or list it in ignore_columns"
        )
    standard, sample = numbers
    feature = replace(standard, mean=[0.0] * standard.size, scale=[1.0] * standard.size)
    return Fitted(feature, standard, Profile.of_numbers(sample, are_dates=False))


def _fit_numbers(standard: Numeric, sample: np.ndarray, encoding: Encoding) -> Numeric | Timestamp:
    if encoding == "standard":
        return standard
    if encoding == "native":
        unscaled = [0.0] * standard.size, [1.0] * standard.size
        return NativeNumbers(standard.column, standard.kind, *unscaled, [], standard.single, standard.style)
    if standard.kind == "date" and encoding == "lookup":
        present = np.sort(sample[~np.isnan(sample)])
        usual = float(present[len(present) // 2]) if len(present) else standard.mean[0]
        return Timestamp(standard.column, standard.style, usual, bool(standard.gaps))
    bulks = [moments(without_outliers(values)) for values in sample.T]
    tailed = [i for i, (_, scale) in enumerate(bulks) if 0 < scale < standard.scale[i] / _MOST_INFLATION]
    if not tailed:
        return standard
    means, scales = list(standard.mean), list(standard.scale)
    for i in tailed:
        means[i], scales[i] = bulks[i]
    return replace(standard, mean=means, scale=scales, tailed=tailed, reach=_REACH[encoding])


def _fit_one_hot(name: str, commonest: list[str], rows: Counter[str], max_categories: int) -> OneHot:
    if len(commonest) <= max_categories:
        return OneHot(name, sorted(commonest), False)
    return OneHot(name, sorted(spelling for spelling in commonest[: max_categories - 1] if rows[spelling] > 1), True)


def _vocabulary(commonest: list[str], rows: Counter[str], spelt: dict[object, str]) -> tuple[str, float]:
    """Returns an `Ordinal`'s vocabulary and novelty."""
    lone = sum(count == 1 for count in rows.values())
    if (novelty := lone / rows.total()) > 1 - _FEWEST_REPEATS:  # A row's own id, which no later row will have.
        commonest = commonest[: len(commonest) - lone]
    places = {spelling: place for place, spelling in enumerate(sorted(commonest))}
    others = {
        cell: places[spelling]
        for cell, spelling in spelt.items()
        if isinstance(cell, str) and cell != spelling and spelling in places
    }
    return json.dumps({"categories": [*places], "spellings": others}, sort_keys=True), novelty


def _warn_if_meant_otherwise(reading: Numeric, commonest: list[str]) -> None:
    """Warns of dates or fractions that are typed as text. Unlike whole numbers, they are seldom meant as codes."""
    if reading.kind == "number":
        values = np.zeros(0)
        with suppress(DataError):
            values = parse_numbers(pa.array(commonest[:256], pa.large_string()), reading.column, reading.style).values
        if not (values % 1 > 0).any():
            return
    log.warning(
        "column %r is typed as text, so it is taken as categories although it holds %ss (%s); "
        "store it as those to have it read as such",
        *(reading.column, reading.kind, quoted(commonest, 3)),
    )
