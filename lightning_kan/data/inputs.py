"""One input table on its way from a file or frame to encoded tensors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core.protocols import Encoding, Task
from lightning_kan.data.columns import Choices, find_column, find_targets, labels_of_rows, read_weights, weightless_rows
from lightning_kan.data.encoding.background import draw_background
from lightning_kan.data.encoding.encoders import Numeric
from lightning_kan.data.encoding.leakage import copies_of_labels, warn_of_leakage
from lightning_kan.data.encoding.remarks import Merges, report_lost_labels
from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.encoding.targets import BinaryTarget, NumericTarget, Target, fit_targets, infer_task
from lightning_kan.data.errors import DataError, Refusals
from lightning_kan.data.holdout import (
    RowKeys,
    check_apart,
    check_parts,
    cross_validation_parts,
    read_keys,
    with_held_rows,
)
from lightning_kan.data.io import Source, names_files, open_labels, open_source
from lightning_kan.data.io.arrays import open_memory_labels
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.manifest import Column
from lightning_kan.data.io.shards import StoredTable
from lightning_kan.data.io.table import CsvOptions, Table
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.data.shards.cache import cached_shards, is_large, shards_in_place, storage_for
from lightning_kan.data.shards.convert import chosen_kinds
from lightning_kan.data.shards.encoding import EncodedShards, with_missing_words
from lightning_kan.data.splits import (
    TEST,
    TRAIN,
    VAL,
    Split,
    SplitRecord,
    check_split,
    identify,
    read_parts,
    split_rows,
)

_VALUES_SAMPLED = 1 << 19


class Input:
    """One table as the user gave it, read lazily and encoded once by `fitted`. If that is None, call `fit` first.

    Once the table is encoded, a pickled copy carries the encoded tensors in place of the raw data.
    """

    def __init__(self, source: Any, labels: Any, choices: Choices, fitted: Preprocessing | None) -> None:
        self.fitted = fitted
        self._given, self._given_labels = source, labels
        self._choices = choices
        self._source: Source | None = None
        self._table: Table | None = None
        self._x: Tensor | EncodedShards | EncodedSparse | None = None
        self._y: Tensor | None = None
        self._weights: Table | None = None
        self._weightless: np.ndarray | None = None
        self._marks: tuple[str | None, np.ndarray | None] | None = None
        self._keys: RowKeys | None = None
        self._key_columns: tuple[str | None, str | None] | None = None
        self._identity: tuple[str, list[float]] | None = None
        self._split: tuple[SplitRecord, Split] | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_source": None, "_table": None}
        if self.is_encoded and not names_files(self._given):
            state |= {"_given": None, "_given_labels": None}
        return state

    @property
    def is_encoded(self) -> bool:
        return self._x is not None

    def fit(self, encoding: Encoding) -> Preprocessing:
        """Splits the rows, fits a preprocessing on the training rows, and encodes the table with it."""
        table, choices = self._open(), self._choices
        labels, names = self._targets()
        column, parts = self.marks()
        weighed = self._weigh(labels, encoding)
        ignored = table.select(choices.ignore_columns, "ignore_columns")
        if labels is table:
            names = [name for name in names if name not in ignored] or names
        if parts is not None and not (parts == TRAIN).any():
            raise DataError(f"split column {column!r} marks no row as train; mark the rows to train on")
        rows = slice(None) if parts is None else parts == TRAIN
        merges, refusals = Merges() if choices.merge_spellings else None, Refusals()
        task = choices.task or "classification"
        targets = fit_targets(weighed, names, rows, task, choices.positive_label, merges, refusals)
        id_column, weight_column = self._id_column(table), self._weight_column(table)
        fit_features = partial(
            Preprocessing.fit,
            table,
            targets=targets,
            text_columns=table.select(choices.text_columns, "text_columns"),
            max_categories=choices.max_categories,
            encoding=encoding,
            merges=merges,
            refusals=refusals,
        )
        excluded = {*ignored, column, id_column, weight_column, self._named_keys()[0]}
        if refusals:  # This raises, with any features that need a decision too.
            fit_features(np.arange(table.rows)[rows], excluded={*excluded, *map(table.find, names)})
        y = self._encode_labels(targets, labels, weighed, names)
        split = self._split_rows(y, targets, choices.val_fraction, choices.seed)
        check_split(y, split, targets)
        if labels is not table:
            names = copies_of_labels(table, labels, names)
        fitted = fit_features(split.train, excluded={*excluded, *names})
        if merges is not None:
            merges.warn(table.origin)
        fitted.id_column, fitted.weight_column = id_column, weight_column
        self._x, self._y, self._identity, self.fitted = fitted.encoded(table), torch.from_numpy(y), None, fitted
        fitted.split = self.record()
        rows = torch.from_numpy(split.train[:: 1 + len(split.train) * max(fitted.width, 1024) // _VALUES_SAMPLED])
        fitted.background = draw_background(self._x.index_select(0, rows).numpy(), fitted.owners)
        if isinstance(targets[0], BinaryTarget):
            warn_of_leakage(self._sample(self._x), self._sample(self._y), fitted.feature_names)
        self._split, self._source, self._table = (fitted.split, split), None, None
        return fitted

    def infer_task(self, encoding: Encoding) -> Task:
        """Infers the task from the targets' values, and uses it from then on."""
        labels, names = self._targets()
        task = infer_task(self._weigh(labels, encoding), names)
        self._choices = replace(self._choices, task=task)
        return task

    def hold_out_test(self, share: float | tuple[int, int]) -> None:
        """Marks test rows: a fraction of the training rows, or fold `number` of `count`."""
        labels, names = self._targets()
        (column, parts), choices = self.marks(), self._choices
        merges, task = Merges() if choices.merge_spellings else None, choices.task or "classification"
        targets = fit_targets(labels, names, slice(None), task, choices.positive_label, merges, refusals := Refusals())
        refusals.check()
        parts = np.full(labels.rows, TRAIN, np.int8) if parts is None else parts
        y, keys = _encoded_labels(targets, labels, names), self.keys()
        if isinstance(share, tuple):
            if len(targets) == 1 and isinstance(targets[0], BinaryTarget):  # Each fold's rarer class may differ.
                self._choices = replace(choices, positive_label=targets[0].positive)
            parts = cross_validation_parts(y, targets, keys, *share, choices.seed)
        else:
            parts = with_held_rows(parts, TEST, y, targets, keys, share, choices.seed)
        self._marks, self._identity = (column, parts), None

    def marks(self) -> tuple[str | None, np.ndarray | None]:
        """The split column's name, and each row's TRAIN, VAL or TEST (n). Two Nones if there is no split."""
        if self._marks is None:
            if self._choices.split_column is None and self.fitted is None:
                return None, None
            column = self._split_column(table := self._open())
            self._marks = column, None if column is None else read_parts(table, column)
        return self._marks

    def keys(self) -> RowKeys:
        """Each row's group and time, where those are to be respected."""
        if self._keys is None:
            was_freed, names = self._table is None and self.is_encoded, self._named_keys()
            self._keys = (
                read_keys(self._open(), *names, merge=self._choices.merge_spellings) if any(names) else RowKeys()
            )
            if was_freed:
                self._source = self._table = None
        return self._keys

    def check_apart_from(self, other: "Input") -> None:
        """Raises DataError if another table's rows are not held out by this one's groups and times."""
        if any(names := self._named_keys()):
            table, parts = self._open(), self.marks()[1]
            rows = np.arange(table.rows) if parts is None else np.flatnonzero(parts == TRAIN)
            check_apart(table, rows, other._open(), *names, merge=self._choices.merge_spellings)

    def _named_keys(self) -> tuple[str | None, str | None]:
        if self._key_columns is None:
            self._key_columns = self._keys_in(self._open())
        return self._key_columns

    def _keys_in(self, table: Table) -> tuple[str | None, str | None]:
        choices, known = self._choices, self.fitted.split if self.fitted else None
        group = find_column(table, choices.group_column, known.group_column if known else None, "group_column")
        return group, find_column(table, choices.time_column, known.time_column if known else None, "time_column")

    def _split_rows(self, y: np.ndarray, targets: list[Target], fraction: float, seed: int) -> Split:
        parts = self._parts_to_split()
        if self._choices.all_rows and parts is not None:
            return Split(np.flatnonzero((parts == TRAIN) | (parts == VAL)), np.empty(0, np.int64))
        if not (keys := self.keys()).are_given:
            return split_rows(y, targets, parts, fraction, seed)
        if (marks := self.marks()[1]) is not None:
            check_parts(marks, keys)
        parts = np.full(len(y), TRAIN, np.int8) if parts is None else parts
        if fraction and not (parts == VAL).any():
            parts = with_held_rows(parts, VAL, y, targets, keys, fraction, seed)
        return Split(np.flatnonzero(parts == TRAIN), np.flatnonzero((parts == VAL) & bool(fraction)))

    def features(self) -> Tensor | EncodedShards | EncodedSparse:
        if self._x is None:
            self._x = self._preprocessing.encoded(self._open(), is_new=True)
        return self._x

    def encoded(self) -> tuple[Tensor | EncodedShards | EncodedSparse, Tensor]:
        """The encoded x (n, width) and y (n, labels). Frees the raw table, as nothing more is needed from it."""
        if self._y is None:
            labels, names = self._targets()
            weighed = self._weigh(labels, self._preprocessing.encoding)
            self._y = torch.from_numpy(self._encode_labels(self._preprocessing.targets, labels, weighed, names))
            self._named_keys()
        x = self.features()
        self._source = self._table = None
        return x, self._y

    def raw_columns(self) -> tuple[Table, list[str]]:
        """The raw table, read again if it was freed, and its name for each of the features."""
        table, self._source, self._table = self._open(), None, None
        table.preload(names := self._preprocessing.feature_columns(table))
        return table, names

    def weights(self, train: np.ndarray) -> Tensor | None:
        """The sample weights (n), if there are any, for training on these rows."""
        self.encoded()
        return None if self._weights is None else torch.from_numpy(read_weights(self._weights, train))

    def record(self) -> SplitRecord:
        """The `SplitRecord` of the fit if this is its table, whatever seed is now given, and otherwise a new one."""
        assert self._y is not None
        (column, parts), choices, known = self.marks(), self._choices, self._preprocessing.split
        self._identity = self._identity or identify(self._sample(self.features()), self._y.numpy(), parts)
        record = SplitRecord(column, choices.val_fraction, choices.seed, *self._identity, *self._named_keys())
        same = known is not None and known.is_of_the_same_table_as(record)
        if known and same and (known.group_column, known.time_column) != self._named_keys():
            raise DataError(
                "the model has trained on this table with another group_column or time_column, so the new validation "
                "rows would not be unseen; fit a new model"
            )
        # Whether rows are held out at all follows from whether there is a validation table now.
        return known if known and same and bool(known.val_fraction) == bool(record.val_fraction) else record

    def split_by(self, record: SplitRecord) -> Split:
        if self._split is None or self._split[0] != record:
            y = self.encoded()[1].numpy()
            split = self._split_rows(y, self._preprocessing.targets, record.val_fraction, record.seed)
            self._split = record, split
        return self._split[1]

    @property
    def streams(self) -> bool:
        """Whether the table should be read in chunks: it is not encoded yet, and is shards or a large file."""
        return not self.is_encoded and (self._open_source().converted or self._needs_converting)

    def feature_chunks(self) -> Iterator[Tensor]:
        return self._preprocessing.transform_chunks(self._open_source(), self._choices.csv)

    def ids(self) -> tuple[str, Iterator[str | None]] | None:
        """The id column's name, and its cells as text, which are read as they are taken. None where there is none."""
        source = self._open_source()
        if self._choices.id_column is None and self._preprocessing.id_column is None and not source.converted:
            return None
        if source.converted or self._needs_converting:
            table = self._preprocessing.align(source.whole() if source.converted else next(source.chunks()))
            chunks: Iterator[Table] = source.chunks()
        else:  # The features come from the same reading.
            chunks = iter([table := self._open()])
        if (name := self._id_column(table)) is None:
            return None
        if isinstance(table, StoredTable) and not table.stored(name).is_exact:
            raise DataError(f"column {name!r} was rounded in {table.origin}; convert the table with it as id_column")
        position = table.position(name)
        columns = (as_text(chunk.column(chunk.names[position])) for chunk in chunks)
        return name, (cell for column in columns for cell in column.to_pylist())

    @property
    def _preprocessing(self) -> Preprocessing:
        assert self.fitted is not None
        return self.fitted

    @staticmethod
    def _sample(table: Tensor | EncodedShards | EncodedSparse) -> np.ndarray:
        return table.index_select(0, torch.arange(0, len(table), 1 + len(table) // 1024)).numpy()

    @property
    def _csv(self) -> CsvOptions | None:
        return self.fitted.options_for(self._choices.csv) if self.fitted else self._choices.csv

    def _open_source(self) -> Source:
        if self._source is None:
            if self._given is None:
                raise DataError("there is no table: path is None, or a pickle kept only the encoded rows; give a path")
            self._source = open_source(self._given, self._csv, self._choices.hints(self.fitted))
        return self._source

    @cached_property
    def _needs_converting(self) -> bool:
        source, stream = self._open_source(), self._choices.stream
        return bool(source.files) and (is_large(source, self._choices.max_categories) if stream is None else stream)

    @property
    def _wants_only_numbers(self) -> bool:
        if self._csv is not None and self._csv.missing:
            return False
        if self.fitted is None:
            return self._choices.text_columns in ((), [])
        return all(isinstance(feature, Numeric) and feature.kind == "number" for feature in self.fitted.features)

    def _open(self) -> Table:
        if self._table is None:
            source = self._open_source()
            if self._needs_converting:
                most, reuse = self._choices.max_categories, self.fitted is not None
                lying = shards_in_place(source) if self._wants_only_numbers else None
                source = open_source(lying or cached_shards(source, self._storage, most, reuse=reuse))
            table = with_missing_words(source.whole(), self._csv)
            self._table = self.fitted.align(table) if self.fitted else table
        return self._table

    def _targets(self) -> tuple[Table, list[str]]:
        table = labels = self._open()
        choices = self._choices
        if self._given_labels is not None:
            hints = replace(choices, split_column=None).hints(None)
            labels = labels_of_rows(open_labels(self._given_labels, self._csv, hints), table, self._id_column(table))
            labels = with_missing_words(labels, self._csv)
        names = find_targets(labels, choices.target, self.fitted, apart=labels is not table)
        extra = filter(None, (self._split_column(table), self._weight_column(table)))
        table.preload([*extra, *(names if labels is table else ())])
        return labels, names

    def _split_column(self, table: Table) -> str | None:
        known = self.fitted.split.column if self.fitted and self.fitted.split else None
        return find_column(table, self._choices.split_column, known, "split_column")

    def _id_column(self, table: Table) -> str | None:
        """The id column that the options or the fit name, or else the one that shards were converted with."""
        found = find_column(table, self._choices.id_column, self.fitted.id_column if self.fitted else None, "id_column")
        if found is None and isinstance(table, StoredTable):
            keys = self._keys_in(table)
            return next((name for name in table.names if table.stored(name).kind == "id" and name not in keys), None)
        return found

    def _weight_column(self, table: Table) -> str | None:
        """The column of sample weights, or None if there are none or they are given as an array."""
        known = self.fitted.weight_column if self.fitted and self._choices.sample_weight is None else None
        return find_column(table, self._choices.weight_column, known, "sample_weight")

    def _storage(self, first: Table) -> list[Column | None]:
        """How shards must store each column of this first chunk, or None where that is left to its contents."""
        choices, fitted = self._choices, self.fitted
        table = fitted.align(first) if fitted else first
        if fitted is None:
            kinds = chosen_kinds(table, choices.text_columns, choices.ignore_columns, choices.id_column)
        else:
            kinds = {name: Column(name, "omitted") for name in table.names}
            kinds |= {name: storage_for(feature) for feature in fitted.features if (name := table.find(feature.column))}
        targets = [*map(table.find, fitted.target_names)] if fitted else []
        if choices.target is not None and self._given_labels is None:
            targets += table.select(choices.target, "target")
        regression = (fitted.task if fitted else choices.task) == "regression"
        for name in filter(None, targets):
            kinds[name] = Column(name, "number", offset=[0.0]) if regression else Column(name, "text")
        if marks := self._split_column(table):
            kinds[marks] = Column(marks, "text")
        group, time = self._keys_in(table)
        is_timed_alone = time in kinds and kinds[time].kind == "omitted"
        for key in filter(None, (self._id_column(table), group, time if is_timed_alone else None)):
            kinds[key] = Column(key, "id")
        if weight := self._weight_column(table):
            kinds[weight] = Column(weight, "number", offset=[0.0])
        return [*map(kinds.get, table.names)]

    def _weigh(self, labels: Table, encoding: Encoding) -> Table:
        """Reads the sample weights, and returns the labels: emptied at weight 0, unless the encoding is standard."""
        self._weights, parts = self._weight_table(), self.marks()[1]
        if self._weights is not None and encoding != "standard":
            self._weightless = weightless_rows(self._weights, parts)
        if self._weightless is None:
            return labels
        kept = pa.array(np.arange(labels.rows), mask=self._weightless)
        return replace(labels, read=lambda position: labels.take(labels.names[position], kept))

    def _encode_labels(self, targets: list[Target], labels: Table, weighed: Table, names: list[str]) -> np.ndarray:
        """Encodes the labels as `_weigh` returned them, and reports the rows that have none."""
        y = _encoded_labels(targets, weighed, names)
        lacking = np.isnan(y) if self._weightless is None else np.isnan(y) & ~self._weightless[:, None]
        are_words = not isinstance(targets[0], NumericTarget)
        report_lost_labels(labels, dict(zip(names, lacking.T, strict=True)), are_words=are_words)
        return y

    def _parts_to_split(self) -> np.ndarray | None:
        """The split column's parts, where a row of weight 0 neither trains nor validates."""
        parts = self.marks()[1]
        if self._weightless is None:
            return parts
        return np.where(self._weightless, TEST, TRAIN if parts is None else parts)

    def _weight_table(self) -> Table | None:
        """The weights as they were given, as a table of one column that refers to nothing else."""
        name = self._weight_column(table := self._open())
        if name is None:
            if self._choices.sample_weight is None:
                return None
            rows, table = table.rows, open_memory_labels(self._choices.sample_weight)
            if (table.rows, len(table.names)) != (rows, 1):
                raise DataError(
                    f"sample_weight is shaped {table.rows, len(table.names)}; give one for each of {rows} rows"
                )
        column = table.column(name or table.names[0])
        # Unlike a lambda, this reader can be pickled.
        return Table(table.origin, [name or "weights"], table.rows, [column].__getitem__, options=table.options)


def _encoded_labels(targets: list[Target], table: Table, names: list[str]) -> np.ndarray:
    columns, refusals = [], Refusals()
    for target, name in zip(targets, names, strict=True):
        try:
            columns.append(target.encode(table, name))
        except DataError as error:
            refusals.add(name, error)
    refusals.check()
    return np.stack(columns, axis=1)
