"""Encodes all the features of a table into one matrix, at little cost for each column."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from lightning_kan.data.encoding.drift import DriftCheck
from lightning_kan.data.encoding.encoders import Feature, Numeric, Ordinal, type_of_x
from lightning_kan.data.encoding.scaling import TILE_VALUES, Scaling
from lightning_kan.data.errors import DataError, Refusals
from lightning_kan.data.io.cells import missing_words
from lightning_kan.data.io.held import FEW_ROWS, held_cells, held_values
from lightning_kan.data.io.table import Table
from lightning_kan.data.io.values import read_values

# One column of a wide row-major matrix costs as much to write as many, but each that is parsed takes memory meanwhile.
_FEWEST_TOGETHER, _USUALLY_TOGETHER, _MOST_VALUES_HELD = 4, 32, 1 << 22


class FeatureEncoder:
    """Turns a table into float32 (n, width). Columns of single numbers are scaled together, and others one by one."""

    def __init__(self, features: Sequence[Feature], width: int) -> None:
        self._width, self._type = width, type_of_x(features)
        self._numbers: list[tuple[int, Numeric]] = []
        self._others: list[tuple[int, Feature, slice]] = []
        """Each feature after its place among all of them, and before its columns of x."""
        scalings, starts = [], [0, *accumulate(len(feature.names) for feature in features)]
        for place, feature in enumerate(features):
            if type(feature) is not Numeric or feature.kind == "vector":
                self._others.append((place, feature, slice(*starts[place : place + 2])))
            elif feature.is_read:
                self._numbers.append((place, feature))
                scalings.append(feature.scaling(starts[place]))
        self._scaling = Scaling.joined(scalings) if scalings else None

    def encode(self, table: Table, names: Sequence[str], refusals: Refusals, drift: DriftCheck | None) -> np.ndarray:
        """`names` are the table's own for the features. A column that cannot be read is added to `refusals`."""
        x, errors = np.zeros((table.rows, self._width), self._type), dict[int, DataError]()
        rows = max(table.rows, 1)
        step = max(_FEWEST_TOGETHER, min(_USUALLY_TOGETHER, _MOST_VALUES_HELD // rows), TILE_VALUES // rows)
        for start in range(0, len(self._numbers), step):
            self._encode_numbers(slice(start, start + step), table, names, x, errors, drift)
        is_few = drift is None and table.rows <= FEW_ROWS
        for place, feature, columns in self._encode_few_codes(table, names, x) if is_few else self._others:
            try:
                read = feature.encode(table, names[place], x[:, columns])
            except DataError as error:
                errors[place] = error
            else:
                if drift is not None:
                    drift.add(feature, read)
        for place in sorted(errors):
            refusals.add(names[place], errors[place])
        return x

    def _encode_few_codes(self, table: Table, names: Sequence[str], x: np.ndarray) -> list[tuple[int, Feature, slice]]:
        """Writes the codes of all the `held_cells` at once, and returns the features that are left."""
        left, columns, places = [], [], []
        words = missing_words(table.options.missing, True)
        for place, feature, span in self._others:
            if type(feature) is Ordinal and (cells := held_cells(table, names[place])) is not None:
                columns.append(span.start)
                places.append(feature.listed_places(cells, words))
            else:
                left.append((place, feature, span))
        if columns:
            x[:, columns] = Ordinal.codes(np.array(places)).T
        return left

    def _encode_numbers(
        self,
        part: slice,
        table: Table,
        names: Sequence[str],
        x: np.ndarray,
        errors: dict[int, DataError],
        drift: DriftCheck | None,
    ) -> None:
        def checked(place: int, feature: Numeric) -> np.ndarray:
            try:
                return read_values(table, names[place], feature.kind, feature.style, 1)[:, 0]
            except DataError as error:
                errors[place] = error
                return np.zeros(table.rows)

        assert self._scaling is not None
        numbers = self._numbers[part]
        columns = [
            checked(place, feature) if (held := held_values(table, names[place], feature.kind)) is None else held
            for place, feature in numbers
        ]
        scaling = self._scaling if len(numbers) == len(self._numbers) else self._scaling.part(part)
        step, is_finite = max(TILE_VALUES // len(columns), 1), True
        for start in range(0, table.rows, step):
            tile = columns if table.rows <= step else [column[start : start + step] for column in columns]
            is_finite &= scaling.write(np.array(tile), x[start : start + step])
        if not is_finite:
            for place, feature in numbers:
                checked(place, feature)
        elif drift is not None:
            drift.add_columns([feature.column for _, feature in numbers], columns)
