"""The fitted encoders of a table, which a checkpoint carries so that other tables are encoded alike."""

import json
import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.explanations import Origin
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import Encoding, Task
from lightning_kan.data.encoding.background import read_background
from lightning_kan.data.encoding.drift import DriftCheck, Profile
from lightning_kan.data.encoding.encoders import Feature, Numeric, OneHot, Ordinal, Timestamp, type_of_x
from lightning_kan.data.encoding.features import FeatureEncoder
from lightning_kan.data.encoding.fitting import ColumnsInMemory, fit_feature
from lightning_kan.data.encoding.remarks import Merges
from lightning_kan.data.encoding.sparse import EncodedSparse, SparseTrainingColumns, in_chunks, sample_entries_for
from lightning_kan.data.encoding.targets import BinaryTarget, ClassTarget, NumericTarget, Target
from lightning_kan.data.errors import DataError, Refusals, quoted
from lightning_kan.data.io import Source, open_rows
from lightning_kan.data.io.shards import StoredTable
from lightning_kan.data.io.sparse import is_sparse_table, padded
from lightning_kan.data.io.table import ROW_INDEX, CsvOptions, Hints, Table
from lightning_kan.data.shards.encoding import EncodedShards, StoredColumns, sample_for, with_missing_words
from lightning_kan.data.splits import SPELLINGS, SplitRecord

log = logging.getLogger(__name__)

FORMAT = 2
# A saved state holds the names of these classes and of their fields, so a change to either needs a new format.
_ENCODERS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Feature | Target)}


@dataclass
class Preprocessing:
    """The fitted encoders that turn a table into x (n, width) and y (n, targets). Equal ones encode alike.

    Attributes:
        features: The encoder of each feature column, in the order of the output.
        targets: The encoder of each target column.
        columns: All the columns of the training table, in order, to match a table that has no names.
        named: Whether the training table had names of its own.
        csv: The options that it was read with, for where a later file is ambiguous.
        split: How the latest fit chose its validation rows.
        id_column, weight_column: The training table's columns of ids and of sample weights.
        encoding: "standard", "robust", "lookup", "raw" or "native", as the model that it was fitted for asks. Under
            the last, x is float64.
        standard: The encoders that any other module would get, where they differ from `features`.
        profiles: What each feature's training rows looked like, as JSON, by which to tell a table that has drifted.
        background: The made-up rows against which scores are explained, as text.

    Example:
        >>> from lightning_kan import TableDataModule
        >>> fitted = TableDataModule(np.arange(60.0).reshape(20, 3), target=[0, 1] * 10).preprocessing
        >>> fitted.feature_names, fitted.transform(np.zeros((5, 3))).shape
        (['x0', 'x1', 'x2'], torch.Size([5, 3]))
    """

    features: list[Feature]
    targets: list[Target]
    columns: list[str]
    named: bool
    csv: CsvOptions
    split: SplitRecord | None = field(default=None, compare=False)
    id_column: str | None = field(default=None, compare=False)
    weight_column: str | None = field(default=None, compare=False)
    encoding: Encoding = "standard"
    standard: list[Numeric | OneHot] | None = None
    profiles: str | None = field(default=None, compare=False, repr=False)
    background: str | None = field(default=None, compare=False, repr=False)

    @classmethod
    def fit(
        cls,
        table: Table,
        rows: np.ndarray,
        targets: list[Target],
        *,
        excluded: Collection[str | None],
        text_columns: Collection[str],
        max_categories: int,
        encoding: Encoding,
        merges: Merges | None,
        refusals: Refusals,
    ) -> Self:
        """Fits every column but the excluded ones on `rows`. `merges` is as for `fit_feature`.

        Raises DataError where that leaves none, and one for all the columns that are refused here or in `refusals`.
        """
        profiles = {}
        features: list[Feature] = []
        standard: list[Any] = []
        columns = (
            StoredColumns(table, rows)
            if isinstance(table, StoredTable)
            else SparseTrainingColumns(table, rows)
            if is_sparse_table(table)
            else ColumnsInMemory(table, rows, max_categories)
        )
        for name in table.names:
            if name in excluded or (isinstance(table, StoredTable) and table.stored(name).kind in ("id", "omitted")):
                continue
            if ROW_INDEX.fullmatch(name):
                log.info("column %r is a saved row index, so it is no feature; rename it to use it", name)
                continue
            try:
                feature, usual, profile = fit_feature(
                    columns, name, encoding, name in text_columns, max_categories, merges
                )
            except DataError as error:
                refusals.add(name, error)
                continue
            profiles[name] = vars(profile)
            if isinstance(usual, OneHot) and "train" in usual.categories and {*usual.categories} <= {*SPELLINGS}:
                log.warning("column %r looks like a split but is used as a feature; name it in split_column", name)
            features.append(feature)
            standard.append(usual)
        refusals.check()
        if not features:
            raise DataError(
                f"{table.origin} has no feature columns among [{quoted(table.names)}]; add some, or ignore fewer"
            )
        fitted = cls(features, targets, list(table.names), table.named, table.options, encoding=encoding)
        fitted.profiles = json.dumps(profiles)
        return fitted if None in standard or standard == features else replace(fitted, standard=standard)

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of x, such as `age`, `age is missing` or `city=oslo`."""
        return [name for feature in self.features for name in feature.names] + ["(fold)"] * self._fold_columns

    @cached_property
    def _fold_columns(self) -> int:
        """How many last columns of x hold the fold for target encoding, which is 0 outside the training rows.

        Only "lookup" has one. It is repeated if need be, so that the standard encoding can be told by its width.
        """
        if self.encoding != "lookup":
            return 0
        wanted = int(any(isinstance(feature, Ordinal | Timestamp) for feature in self.features))
        return wanted + (_width(self.features) + wanted == self._standard_width)

    @cached_property
    def _standard_width(self) -> int | None:
        return None if self.standard is None else _width(self.standard)

    @property
    def has_folds(self) -> bool:
        return self._fold_columns > 0

    @cached_property
    def width(self) -> int:
        """The number of columns of x."""
        return _width(self.features) + self._fold_columns

    @property
    def target_names(self) -> list[str]:
        """The name of each column of y."""
        return [target.column for target in self.targets]

    @property
    def task(self) -> Task:
        return "regression" if isinstance(self.targets[0], NumericTarget) else "classification"

    @property
    def classes(self) -> list[str] | None:
        """The class that each index in y stands for, where the target has three or more."""
        return self.targets[0].written if isinstance(self.targets[0], ClassTarget) else None

    @property
    def class_spellings(self) -> list[str] | None:
        """The first target's classes in the order of y, in the form in which cells are compared."""
        target = self.targets[0]
        if isinstance(target, BinaryTarget):
            return [target.negative, target.positive]
        return target.classes if isinstance(target, ClassTarget) else None

    @property
    def output_names(self) -> list[str]:
        """The name of each column of a model's scores: the classes, or else the targets."""
        return self.classes or self.target_names

    @property
    def hints(self) -> Hints:
        """The training table's column names and CSV options, as hints for reading another text file."""
        return Hints(self.columns if self.named else (), self.csv)

    @cached_property
    def owners(self) -> np.ndarray:
        """The feature of each column of x. The fold, which is 0 in any row that is explained, goes with the last."""
        sizes = [len(feature.names) for feature in self.features]
        sizes[-1] += self._fold_columns
        return np.repeat(np.arange(len(sizes)), sizes)

    @property
    def background_rows(self) -> Tensor | None:
        return (
            None if self.background is None else read_background(self.background, self.width, type_of_x(self.features))
        )

    def origins(self) -> list[Origin]:
        """Each feature in the user's own terms, with its place in x. Each value of a vector counts as one."""
        found, start = [], 0
        for feature in self.features:
            found += feature.origins(start)
            start += len(feature.names)
        return found

    def as_standard(self) -> Self | None:
        """The standard encoding of the same training rows, or None if that encoding would refuse them."""
        features: list[Feature] = [*(self.standard or self.features)]
        if any(type(feature) not in (Numeric, OneHot) for feature in features):
            return None
        return replace(self, features=features, encoding="standard", standard=None, profiles=None, background=None)

    def adopt(self, x: Tensor) -> Tensor:
        """Re-encodes x (n, width) if it is in the standard encoding, as from a data module with no model attached."""
        if self.standard is None or x.shape[1] != self._standard_width:
            return x
        may_be_either = self.encoding == "native" and x.dtype != torch.float64
        if x.shape[1] == self.width and not (may_be_either and _look_standardised(x, self.standard)):
            return x
        rows, ends = x.detach().cpu().float().numpy(), np.cumsum([len(feature.names) for feature in self.standard])
        cells = [
            feature.decode(part) for feature, part in zip(self.standard, np.split(rows, ends[:-1], 1), strict=True)
        ]
        names = [feature.column for feature in self.standard]
        recoded = self.encode_features(Table("the batch", names, len(rows), cells.__getitem__))
        return torch.from_numpy(recoded).to(x.device)

    def open(self, source: Any, csv: CsvOptions | None = None) -> Source:
        vectors = (each.column for each in self.features if isinstance(each, Numeric) and each.kind == "vector")
        return open_rows(source, self.options_for(csv), self.hints, vectors)

    def options_for(self, csv: CsvOptions | None) -> CsvOptions | None:
        """The options with which to read another table: `csv`, with training's missing words unless it has its own."""
        if self.csv.missing is None or (csv is not None and csv.missing is not None):
            return csv
        return replace(csv or CsvOptions(), missing=self.csv.missing)

    def transform(self, source: Any, csv: CsvOptions | None = None) -> Tensor:
        """Encodes a file, a frame, an array, or records (dicts or a Series) as float32 (n, width), in its row order.

        Raises DataError for a missing column or an unreadable cell, and warns of columns that have drifted.
        """
        chunks = list(self.transform_chunks(self.open(source, csv), csv))
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

    def transform_chunks(self, source: Source, csv: CsvOptions | None = None) -> Iterator[Tensor]:
        """Encodes a source as `transform` does, a chunk of rows at a time."""
        if source.sparse is not None:  # Encoded at once, it takes one call a column, not one a chunk.
            yield from in_chunks(self.encoded(self.align(source.whole()), is_new=True), self.width)
            return
        names, refusals = None, Refusals()
        drift = DriftCheck(self._profiles)
        for chunk in source.chunks():
            names = names or self.align(chunk).names
            chunk = chunk if chunk.names is names else replace(chunk, names=names, named=True)
            x = self._encode(with_missing_words(chunk, self.options_for(csv)), refusals, drift)
            refusals.rows_before += chunk.rows
            if not refusals:  # Otherwise the rest is only searched for more mistakes.
                yield torch.from_numpy(x)
        refusals.check()
        drift.warn(source.origin)

    def encoded(self, table: Table, *, is_new: bool = False) -> Tensor | EncodedShards | EncodedSparse:
        """An aligned table as float32 (n, width): in memory, or for shards and sparse rows, made as it is read.

        If it `is_new`, one warning names the columns that have drifted from training's.
        """
        drift = DriftCheck(self._profiles) if is_new else None
        x: Tensor | EncodedShards | EncodedSparse
        if isinstance(table, StoredTable):
            x = EncodedShards(table, self.features, names := self.feature_columns(table), self.width)
            if drift is not None:
                sample_for(drift, table, self.features, names)
        elif is_sparse_table(table):
            x = EncodedSparse(table, self.features, names := self.feature_columns(table), self.width)
            if drift is not None:
                sample_entries_for(drift, table, self.features, names)
        else:
            x = torch.from_numpy(self.encode_features(table, drift))
        if drift is not None:
            drift.warn(table.origin)
        return x

    @cached_property
    def _profiles(self) -> dict[str, Profile]:
        if self.profiles is None:
            return {feature.column: Profile.implied_by(feature) for feature in self.features}
        return {name: Profile(**state) for name, state in json.loads(self.profiles).items()}

    def align(self, table: Table) -> Table:
        """Gives a table the training names by position, where one of the two has none. Other tables pass unchanged.

        Raises DataError unless its number of columns fits exactly one layout.
        """
        table = padded(table, self._feature_columns)
        if table.named and (self.named or all(map(table.find, self._feature_columns))):
            return table
        features, targets, everything = set(self._feature_columns), set(self.target_names), set(self.columns)
        layouts = {
            tuple(name for name in self.columns if name in kept)
            for kept in (everything, everything - targets, features | targets, features)
        }
        fitting = [layout for layout in layouts if len(layout) == len(table.names)]
        if len(fitting) != 1:
            counts = " or ".join(map(str, sorted({len(features), len(self.columns)})))
            raise DataError(
                f"{table.origin} has {len(table.names)} columns, which can only be matched by position; "
                f"give {counts} in the training order, or name them as in training ({quoted(self.columns, 3)})"
            )
        if table.named != self.named:
            log.info("the columns of %s are matched to those of training by position", table.origin)
        return replace(table, names=list(fitting[0]), named=True)

    def encode_features(self, table: Table, drift: DriftCheck | None = None) -> np.ndarray:
        """An aligned table as float32 (n, width). Columns are found by name, and others are ignored."""
        x = self._encode(table, refusals := Refusals(), drift)
        refusals.check()
        return x

    def _encode(self, table: Table, refusals: Refusals, drift: DriftCheck | None) -> np.ndarray:
        names, drift = self.feature_columns(table), drift if DriftCheck.can_judge(table.rows) else None
        return self._encoder.encode(table, names, refusals, drift)

    @cached_property
    def _encoder(self) -> FeatureEncoder:
        return FeatureEncoder(self.features, self.width)

    @cached_property
    def _feature_columns(self) -> list[str]:
        return [feature.column for feature in self.features]

    def feature_columns(self, table: Table) -> list[str]:
        """An aligned table's name for each feature. Raises DataError if it lacks one."""
        if table.has(self._feature_columns):
            return [*self._feature_columns]
        trained = set(self.columns)
        found = {feature.column: table.find(feature.column) for feature in self.features}
        # Where training had both "a" and "A", neither stands in for the other.
        missing = [name for name, match in found.items() if match is None or (match != name and match in trained)]
        if missing:
            spare = replace(table, names=[name for name in table.names if name not in trained])
            hint = advice if (advice := spare.advice(missing[0])).endswith("?") else "add it"
            raise DataError(f"{table.origin} lacks the training column {quoted(missing)}; {hint}")
        return [match for match in found.values() if match is not None]

    def state_dict(self) -> dict[str, Any]:
        """The fitted state, in builtins only, so that it loads with `torch.load(weights_only=True)`."""
        return {
            "format": FORMAT,
            "features": _dump(self.features),
            "targets": _dump(self.targets),
            "columns": list(self.columns),
            "named": self.named,
            "csv": asdict(self.csv),
            "split": asdict(self.split) if self.split else None,
            "id_column": as_builtins(self.id_column),
            "weight_column": as_builtins(self.weight_column),
            "encoding": self.encoding,
            "standard": self.standard and _dump(self.standard),
            "profiles": self.profiles,
            "background": self.background,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """The inverse of `state_dict`. Raises DataError for anything else, and for a state of a newer format."""
        if not isinstance(version := state.get("format"), int):
            raise DataError(
                f"this is no saved preprocessing, as it has no format among [{quoted(list(state))}]; "
                "give what Preprocessing.state_dict returned"
            )
        if version > FORMAT:
            raise DataError(
                f"the saved preprocessing has format {version}, but this version reads up to {FORMAT}; "
                "upgrade lightning-kan"
            )
        return cls(
            features=_load(state["features"]),
            targets=_load(state["targets"]),
            columns=list(state["columns"]),
            named=state["named"],
            csv=CsvOptions(**state["csv"]),
            split=SplitRecord(**state["split"]) if state["split"] else None,
            id_column=state["id_column"],
            weight_column=state["weight_column"],
            encoding=state.get("encoding", "standard"),
            standard=_load(state.get("standard") or []) or None,
            profiles=state.get("profiles"),
            background=state.get("background"),
        )


def _width(features: Sequence[Feature]) -> int:
    return sum(len(feature.names) for feature in features)


def _dump(encoders: Sequence[Feature | Target]) -> list[dict[str, Any]]:
    return [
        {"type": type(each).__name__, "fields": {part.name: getattr(each, part.name) for part in fields(each)}}
        for each in encoders
    ]


def _load(states: list[dict[str, Any]]) -> list[Any]:
    return [_ENCODERS[state["type"]](**state["fields"]) for state in states]


def _look_standardised(x: Tensor, features: Sequence[Numeric | OneHot]) -> bool:
    """Tell standardised rows from raw ones of the same width, by which are likelier under Cauchy's law, and say so."""
    moments = [(each.mean, each.scale) for each in features if isinstance(each, Numeric) and not each.gaps]
    if len(moments) < len(features):
        return True
    mean, scale = (torch.from_numpy(np.concatenate(each)) for each in zip(*moments, strict=True))
    rows, scale = x.detach().cpu().double(), torch.where(scale > 0, scale, 1)
    found = bool((rows.square().log1p() - ((rows - mean) / scale).square().log1p() - scale.log()).nansum() <= 0)
    warnings.warn(
        f"these {x.dtype} rows look {'standardised' if found else 'raw'}, and are taken so. To leave no doubt, give "
        "trees the table itself, or the float64 rows of `preprocessing.transform`",
        stacklevel=2,
    )
    return found
