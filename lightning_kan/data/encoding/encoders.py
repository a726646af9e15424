"""The fitted encoders, each of which turns one column of a table into columns of a model's input."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from lightning_kan._core.explanations import Origin
from lightning_kan.data.encoding.categorical import Categorical, Placed
from lightning_kan.data.encoding.outliers import expand_tails
from lightning_kan.data.encoding.scaling import CLIP, TILE_VALUES, Scaling
from lightning_kan.data.io.table import Table
from lightning_kan.data.io.values import Kind, read_values

DAY = 86_400


@dataclass(frozen=True)
class Numeric:
    """Standardises a column of numbers, of dates, or of vectors of k numbers. A missing value (a gap) becomes 0.

    Attributes:
        column: The column's name.
        kind: What its cells hold.
        mean: The training mean of each of the k values.
        scale: Their standard deviations. It is 0 for a constant, which is always encoded as 0.
        gaps: Those of the k values that training lacked in some rows. Each gets a missing-indicator.
        single: Whether the column was float32, so that its printed digits must be rounded back to that.
        style: The decimal mark or date format seen in training, for a later file that is ambiguous.
        tailed: Those of the k values whose mean and scale leave out outliers.
        reach: The number of deviations beyond which those are compressed, by `compress_tails`.
    """

    column: str
    kind: Kind
    mean: list[float]
    scale: list[float]
    gaps: list[int]
    single: bool
    style: str | None
    tailed: list[int] = field(default_factory=list)
    reach: float = CLIP

    @property
    def size(self) -> int:
        """The number of values in a cell."""
        return len(self.mean)

    @property
    def is_read(self) -> bool:
        """Whether the cells make any difference."""
        return any(self.scale) or bool(self.gaps)

    @property
    def names(self) -> list[str]:
        """The names of the encoded columns."""
        names = [f"{self.column}[{i}]" for i in range(self.size)] if self.kind == "vector" else [self.column]
        return names + [f"{names[i]} is missing" for i in self.gaps]

    def origins(self, start: int) -> list[Origin]:
        """An `Origin` for each of its k values, given that its encoded columns begin at `start`."""
        gaps = {value: start + self.size + place for place, value in enumerate(self.gaps)}
        expand, is_date = dict.fromkeys(self.tailed, partial(expand_tails, reach=self.reach)), self.kind == "date"
        return [
            Origin(name, slice(start + i, start + i + 1), None, mean, scale, gaps.get(i), is_date, expand.get(i))
            for i, (name, mean, scale) in enumerate(zip(self.names, self.mean, self.scale, strict=False))
        ]

    def encode(self, table: Table, name: str, out: np.ndarray) -> np.ndarray | None:
        """Writes column `name` into `out`, zeroed float32 (n, len(names)), and returns its values (n, k).

        A constant is not read at all. Raises DataError for an unreadable cell.
        """
        if not self.is_read:
            return None
        self.encode_values(values := read_values(table, name, self.kind, self.style, self.size), out)
        return values

    def encode_values(self, values: np.ndarray, out: np.ndarray) -> None:
        """Writes floats (n, k), with NaN for a gap, into `out` as `encode` does."""
        scaling, step = self.scaling(0), 1 + TILE_VALUES // self.size
        for start in range(0, len(values), step):
            scaling.write(values[start : start + step].T, out[start : start + step])

    def scaling(self, start: int) -> Scaling:
        """The arithmetic for its k values, given that its encoded columns begin at `start`."""
        size, scale = self.size, np.array(self.scale)[:, None]
        tailed, gap_columns = np.zeros(size, bool), np.full(size, -1)
        tailed[self.tailed], gap_columns[self.gaps] = True, start + size + np.arange(len(self.gaps))
        return Scaling(
            mean=np.array(self.mean)[:, None],
            divisor=np.where(scale, scale, np.inf),
            reach=np.where(tailed, self.reach, CLIP)[:, None],
            tailed=tailed,
            single=np.full((size, 1), self.single),
            columns=start + np.arange(size),
            gap_columns=gap_columns,
        )

    def decode(self, encoded: np.ndarray) -> pa.Array:
        """Inverts `encode`, as nearly as float32 allows. Nothing may be `tailed`."""
        values = encoded[:, : self.size] * np.array(self.scale) + self.mean
        values[:, self.gaps] = np.where(encoded[:, self.size :], np.nan, values[:, self.gaps])
        # A code must come back whole, and midnight as midnight.
        unit = 60 if self.kind == "date" else 1
        whole, rounding = (values / unit).round() * unit, 1e-6 * abs(values - self.mean)
        cells = pa.array(np.where(abs(values - whole) <= rounding, whole, values).ravel(), from_pandas=True)
        if self.kind == "date":
            return cells.cast(pa.int64(), safe=False).cast(pa.timestamp("s"))
        return pa.FixedSizeListArray.from_arrays(cells, self.size) if self.kind == "vector" else cells


@dataclass(frozen=True)
class Timestamp:
    """Encodes dates as two whole numbers, exact in float32: days since 1970, and seconds since midnight.

    Attributes:
        column, style: As in `Numeric`.
        usual: The moment that stands in for a gap, in seconds since 1970.
        gap: Whether training had gaps, which then get a missing-indicator.
    """

    column: str
    style: str | None
    usual: float
    gap: bool

    kind: ClassVar[Kind] = "date"
    size: ClassVar[int] = 1
    single: ClassVar[bool] = False
    is_read: ClassVar[bool] = True

    @property
    def names(self) -> list[str]:
        return [self.column, f"{self.column} time of day", *[f"{self.column} is missing"] * self.gap]

    def origins(self, start: int) -> list[Origin]:
        return [Origin(self.column, slice(start, start + 2), None, 0.0, DAY, start + 2 if self.gap else None, True)]

    def encode(self, table: Table, name: str, out: np.ndarray) -> np.ndarray:
        self.encode_values(values := read_values(table, name, "date", self.style, 1), out)
        return values

    def encode_values(self, values: np.ndarray, out: np.ndarray) -> None:
        missing = np.isnan(values[:, 0])
        out[:, 0], out[:, 1] = np.divmod(np.where(missing, self.usual, values[:, 0]), DAY)
        if self.gap:
            out[:, 2] = missing


@dataclass(frozen=True)
class OneHot(Categorical):
    """One-hot encodes a column of categories.

    Attributes:
        column: The column's name.
        categories: The categories that get a column each. An empty one stands for a missing cell.
        other: Whether a last column takes every other category. Without it they are encoded as all zeros.
    """

    column: str
    categories: list[str]
    other: bool

    @property
    def known(self) -> list[str]:
        return self.categories

    @property
    def names(self) -> list[str]:
        """The names of the encoded columns."""
        names = [f"{self.column}={value}" if value else f"{self.column} is missing" for value in self.categories]
        return names + [f"{self.column} is other"] * self.other

    def origins(self, start: int) -> list[Origin]:
        shown = [value or "(missing)" for value in self.categories] + ["(other)"] * self.other
        return [Origin(self.column, slice(start, start + len(shown)), shown)]

    def encode(self, table: Table, name: str, out: np.ndarray) -> Placed:
        """Writes column `name` into `out`, zeroed float32 (n, len(names)), and returns its cells."""
        placed = self.placed(table, name, limited=True)
        slots = self.slots(placed.places)[placed.cells.indices]
        rows = (slots >= 0).nonzero()[0]
        out[rows, slots[rows]] = 1
        return placed

    def slots(self, places: np.ndarray) -> np.ndarray:
        """Which of the encoded columns is 1 for each of these `places`, or -1 for none."""
        return np.where(places < 0, len(self.categories), places) if self.other else places

    def decode(self, encoded: np.ndarray) -> pa.Array:
        """Inverts `encode`. A category that had no column of its own comes back as "(other)"."""
        slots = np.where(encoded.any(1), encoded.argmax(1), len(self.categories))
        return pa.array([*self.categories, "(other)"]).take(slots)


@dataclass(frozen=True)
class Ordinal(Categorical):
    """Encodes categories as one column of codes: 1 for the first of `categories`, and 0 for an unseen one.

    Attributes:
        column: The column's name.
        vocabulary: `categories` and `spellings` as JSON. A checkpoint is copied often, and one string costs nothing.
        novelty: The share of new rows in which an unseen category is to be expected (Good, 1953).
    """

    column: str
    vocabulary: str
    novelty: float

    @cached_property
    def _parsed(self) -> Any:
        return json.loads(self.vocabulary)

    @property
    def categories(self) -> list[str]:
        """The known categories in order, as `spell` writes them."""
        return self._parsed["categories"]

    @property
    def known(self) -> list[str]:
        return self.categories

    @property
    def spellings(self) -> dict[str, int]:
        """The place among `categories` of each cell that training wrote in another way."""
        return self._parsed["spellings"]

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {spelling: place for place, spelling in enumerate(self.categories)} | self.spellings

    @property
    def names(self) -> list[str]:
        return [self.column]

    def origins(self, start: int) -> list[Origin]:
        shown = ["(unseen)", *(value or "(missing)" for value in self.categories)]
        return [Origin(self.column, slice(start, start + 1), shown, is_code=True)]

    def encode(self, table: Table, name: str, out: np.ndarray) -> Placed:
        """Writes column `name` into `out`, float32 (n, 1), and returns its cells."""
        placed = self.placed(table, name)
        out[:, 0] = self.codes(placed.places).take(placed.cells.indices)
        return placed

    @staticmethod
    def codes(places: np.ndarray) -> np.ndarray:
        """The code of each of these `places`, as float32."""
        return places.astype(np.float32) + 1


@dataclass(frozen=True)
class NativeNumbers(Numeric):
    """Leaves numbers as they are, and a gap as NaN, for trees. A date is its seconds since 1970."""

    def encode_values(self, values: np.ndarray, out: np.ndarray) -> None:
        out[:] = values.astype(np.float32) if self.single else values


@dataclass(frozen=True)
class NativeCodes(Ordinal):
    """Numbers the categories from 0, for trees. A missing or unseen one is NaN."""

    @property
    def levels(self) -> list[str]:
        """The category of each code."""
        return self.categories[self.categories[:1] == [""] :]

    def origins(self, start: int) -> list[Origin]:
        return [Origin(self.column, slice(start, start + 1), self.levels, is_code=True)]

    def codes(self, places: np.ndarray) -> np.ndarray:  # type: ignore[override]
        codes = places - (self.categories[:1] == [""])
        return np.where(codes < 0, np.nan, codes).astype(np.float32)


Feature = Numeric | Timestamp | OneHot | Ordinal | NativeNumbers | NativeCodes


def type_of_x(features: Sequence[Feature]) -> type[np.floating]:
    """Numbers that are not scaled need float64."""
    return np.float64 if isinstance(features[0], NativeNumbers | NativeCodes) else np.float32
