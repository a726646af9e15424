"""Fits encoders on a sparse table's stored entries, and makes its encoded rows dense only a batch at a time."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan.data.encoding.drift import DriftCheck, spread
from lightning_kan.data.encoding.encoders import Feature, Numeric, OneHot, Ordinal, type_of_x
from lightning_kan.data.encoding.fitting import sample_of
from lightning_kan.data.encoding.outliers import moments
from lightning_kan.data.errors import DataError, check_categories
from lightning_kan.data.io.cells import missing_words
from lightning_kan.data.io.sparse import SparseColumns, default_targets
from lightning_kan.data.io.table import Table, rows_in_a_chunk
from lightning_kan.data.io.values import missing_numbers, read_values

log = logging.getLogger(__name__)


class SparseTrainingColumns:
    """`TrainingColumns` for the training `rows` of a sparse table. They are what its dense copy would give."""

    def __init__(self, table: Table, rows: np.ndarray) -> None:
        self._table, self._rows = table, len(rows)
        self._trains = np.zeros(table.rows, bool)
        self._trains[rows] = True
        self._sampled = len(sample := sample_of(rows))
        self._places = np.full(table.rows, -1, np.int32)
        """Each row's place in the sample, or -1."""
        self._places[sample] = np.arange(len(sample))

    def is_text(self, name: str) -> bool:
        return False

    def numbers(self, name: str) -> tuple[Numeric, np.ndarray] | None:
        rows, stored = _entries(self._table, name)
        if stored.dtype == bool:
            return None
        values = _finite(stored, self._table, name)
        sample = np.zeros(self._sampled + 1)  # The rows outside the sample all land in a last place.
        sample[self._places[rows]] = values
        training = values[self._trains[rows]]
        present, zeros = training[~np.isnan(training)], self._rows - len(training)
        mean, scale = _moments_with_zeros(present, zeros)
        gaps = [0] if 0 < len(present) + zeros < self._rows else []
        return Numeric(name, "number", [mean], [scale], gaps, stored.dtype == np.float32, None), sample[:-1, None]

    def tally(self, name: str) -> tuple[Sequence[object], np.ndarray, frozenset[str]]:
        rows, stored = _entries(self._table, name)
        cells, counts = np.unique(training := stored[self._trains[rows]], return_counts=True)
        check_categories(len(cells), name)
        counts = np.append(counts, self._rows - len(training))
        words = missing_words(self._table.options.missing, True)
        return [*cells.tolist(), stored.dtype.type(0).item()], counts, words


class EncodedSparse:
    """A lazy view of an encoded sparse table, float32 (n, width), which holds about 8 bytes for each stored entry.

    Attributes:
        background: What a row of zeros is encoded as, (width). Standardising moves it away from 0.
        entries: A CSR array (n, width) of the encoded values that differ from the background. Some may be 0.
    """

    def __init__(self, table: Table, features: Sequence[Feature], names: Sequence[str], width: int) -> None:
        from scipy.sparse import csc_array

        _warn_of_a_shift(table, features)
        self.background = np.zeros(width, type_of_x(features))
        rows: list[np.ndarray] = []
        values: list[np.ndarray] = []
        for feature, name in zip(features, names, strict=True):
            held, stored = _entries(table, name)
            for column in _encode(feature, np.concatenate([np.zeros(1, stored.dtype), stored]), table, name).T:
                self.background[len(rows)], differs = column[0], column[1:] != column[0]
                rows.append(held[differs])
                values.append(column[1:][differs])
        starts = np.cumsum([0, *map(len, rows), *[0] * (width - len(rows))])
        self.entries = csc_array((np.concatenate(values), np.concatenate(rows), starts), (table.rows, width)).tocsr()

    def __len__(self) -> int:
        return int(self.entries.shape[0])

    def index_select(self, dimension: int, rows: Tensor) -> Tensor:
        """Makes these rows dense. The signature is that of `Tensor.index_select`."""
        assert dimension == 0
        chosen = self.entries[rows.numpy()]
        x = np.tile(self.background, (len(rows), 1))
        x[np.repeat(np.arange(len(rows)), np.diff(chosen.indptr)), chosen.indices] = chosen.data
        return torch.from_numpy(x)


def sample_entries_for(drift: DriftCheck, table: Table, features: Sequence[Feature], names: Sequence[str]) -> None:
    """Shows `drift` a sample of the rows of a sparse table, which `EncodedSparse` has accepted for these features."""
    rows, places = spread(table.rows), np.full(table.rows, -1, np.int32)
    places[rows] = np.arange(len(rows))
    for feature, name in zip(features, names, strict=True):
        held, stored = _entries(table, name)
        if isinstance(feature, Numeric) and feature.is_read and drift.can_judge(len(held)):
            sample = np.zeros(len(rows) + 1)  # The rows outside the sample all land in a last place.
            sample[places[held]] = stored
            drift.add(feature, sample[:-1, None])


def in_chunks(x: Any, width: int) -> Iterator[Tensor]:
    """Yields the rows of an encoded table in order, some tens of megabytes at a time."""
    return (x.index_select(0, rows) for rows in torch.arange(len(x)).split(rows_in_a_chunk(width)))


def _entries(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the values that a column stores, with NaN for a number that `csv.missing` lists."""
    assert isinstance(table.read, SparseColumns)
    rows, stored = table.read.entries(table.position(name))
    if not table.options.missing or stored.dtype == bool:
        return rows, stored
    listed = missing_numbers(table.options.missing, stored.dtype == np.float32)
    if 0 in listed:
        raise DataError(f"csv.missing lists 0, which is every absent entry of {table.origin}; store NaN for a gap")
    return rows, np.where(np.isin(stored, listed), np.nan, stored)


def _finite(stored: np.ndarray, table: Table, name: str) -> np.ndarray:
    """A column's stored values as float64. An infinity raises the DataError of a dense column, which has its row."""
    if np.isinf(stored).any():
        read_values(table, name, "number", None, 1)
    return stored.astype(np.float64, copy=False)


def _moments_with_zeros(values: np.ndarray, zeros: int) -> tuple[float, float]:
    """The mean and standard deviation of these values together with so many zeros."""
    mean, scale = moments(values)
    if zeros == 0:
        return mean, scale
    share, rest = len(values) / (len(values) + zeros), zeros / (len(values) + zeros)
    return share * mean, float(np.hypot(share**0.5 * scale, (share * rest) ** 0.5 * mean))


def _encode(feature: Feature, cells: np.ndarray, table: Table, name: str) -> np.ndarray:
    """Some cells (n) of column `name` as float32 (n, len(feature.names))."""
    out = np.zeros((len(cells), len(feature.names)), type_of_x([feature]))
    if isinstance(feature, OneHot | Ordinal):
        feature.encode(Table(table.origin, [name], len(cells), lambda _: pa.array(cells)), name, out)
    elif not isinstance(feature, Numeric) or feature.kind != "number":
        # This raises, as a matrix holds neither dates nor vectors.
        read_values(table, name, feature.kind, feature.style, feature.size)
    elif feature.is_read:
        feature.encode_values(_finite(cells, table, name)[:, None], out)
    return out


def _warn_of_a_shift(table: Table, features: Sequence[Feature]) -> None:
    """Warns if a LIBSVM file seems to count from 0 where training counted from 1, or the other way round."""
    first = features[0]
    if not default_targets(table) or not isinstance(first, Numeric) or first.column != "x0":
        return
    trained, here = any(first.scale) or any(first.mean) or bool(first.gaps), _entries(table, "x0")[1].any()
    last, beyond, further = (table.find(f"x{len(features) + step}") for step in (-1, 0, 1))
    from_zero = here and not trained and last is not None and not len(_entries(table, last)[0])
    from_one = trained and not here and beyond is not None and further is None
    if from_zero or from_one:
        log.warning(
            "%s seems to count its indices from %d, unlike training; index i is always column xi, so write both alike",
            *(table.origin, from_one),
        )
