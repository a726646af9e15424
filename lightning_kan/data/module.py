"""The LightningDataModule for a table that fits in memory."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_kan.data.batches import Batch, TableRows, collate
from lightning_kan.data.columns import (
    Labels,
    copies_of_labels,
    find_split_column,
    find_targets,
    names_columns,
    reading_hints,
)
from lightning_kan.data.errors import DataError
from lightning_kan.data.labels import BinaryTarget, fit_targets
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.data.sources import open_table
from lightning_kan.data.splits import TEST, TRAIN, Split, SplitRecord, check_split, fingerprint, read_parts, split_rows
from lightning_kan.data.table import CsvOptions, Table

log = logging.getLogger(__name__)


class TableDataModule(LightningDataModule):
    """A table in memory, for binary and multi-label classification.

    Batches are (x, y), in float32. x is (n, width). y is (n) for one target and (n, labels) for several, with NaN
    for an empty label. Nothing is read until a loader or `preprocessing` is asked for; a mistake in the data then
    raises DataError.

    Args:
        path: A CSV, TSV or Parquet file. From Python, also a pandas, polars or Arrow frame, or a 2-D array or tensor.
        target: The column of labels, as a name, a position or a glob, or a list of those. From Python, also the
            labels themselves, shaped (n) or (n, labels). A fitted preprocessing supplies the default.
        split_column: A column that holds train, val or test. A fitted preprocessing supplies the default.
        batch_size: The number of rows in a batch.
        val_fraction: The share of the training rows to hold out, where no row is marked for validation.
        seed: Chooses those rows.
        positive_label: The positive class. By default it is 1, true or yes, and otherwise the rarer class.
        ignore_columns: Columns that are not features, as names, positions or globs.
        text_columns: Columns to take as categories although they look like numbers or dates.
        max_categories: The most one-hot columns that a text column becomes.
        csv: Settles what a text file leaves ambiguous.
    """

    def __init__(
        self,
        path: str | Any,
        target: str | bool | int | Sequence[str | bool | int] | Labels | None = None,
        split_column: str | int | None = None,
        batch_size: int = 512,
        *,
        val_fraction: float = 0.15,
        seed: int = 0,
        positive_label: str | bool | int | float | None = None,
        ignore_columns: str | int | Sequence[str | bool | int] = (),
        text_columns: str | int | Sequence[str | bool | int] = (),
        max_categories: int = 64,
        csv: CsvOptions | None = None,
    ) -> None:
        super().__init__()
        for option, value, valid, wanted in (
            ("batch_size", batch_size, batch_size >= 1, "1 or more"),
            ("val_fraction", val_fraction, 0 < val_fraction < 1, "a share between 0 and 1, such as 0.15"),
            ("seed", seed, 0 <= seed < 2**32, "a whole number from 0 to 2**32 - 1"),
            ("max_categories", max_categories, max_categories >= 2, "2 or more"),
        ):
            if not valid:
                raise DataError(f"{option} is {value}; give {wanted}")
        self.path = path
        by_name = names_columns(target, path)
        self.target: Any = target if by_name else None
        self._labels = None if by_name else target
        self.split_column = split_column
        self.batch_size = batch_size
        self.val_fraction = float(val_fraction)
        self.seed = int(seed)
        self.positive_label = positive_label
        self.ignore_columns = ignore_columns
        self.text_columns = text_columns
        self.max_categories = max_categories
        self.csv = csv
        self._preprocessing: Preprocessing | None = None
        self._training = False
        self._forget()

    def _forget(self) -> None:
        self._table: Table | None = None
        self._x: Tensor | None = None
        self._y: Tensor | None = None
        self._marks: tuple[str | None, np.ndarray | None] | None = None
        self._split: tuple[SplitRecord, Split] | None = None

    @property
    def preprocessing(self) -> Preprocessing:
        """The fitted preprocessing. Reading it fits one on the training rows, unless one was set."""
        if self._preprocessing is None:
            self._preprocessing = self._fit()
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing) -> None:
        if preprocessing != self._preprocessing:
            self._forget()
        self._preprocessing = preprocessing

    @property
    def has_test_split(self) -> bool:
        """Whether the split column marks any row as test. Asking fits nothing."""
        parts = self._read_marks()[1]
        return parts is not None and bool((parts == TEST).any())

    def setup(self, stage: str) -> None:
        """Notes the stage, and reads nothing, since a checkpoint's preprocessing may be set after this hook."""
        self._training = stage == "fit"

    def train_dataloader(self) -> DataLoader[Batch]:
        """The training rows, shuffled. Records the choice of validation rows in `preprocessing`."""
        self._training = True
        return self._loader(self._training_split().train, shuffle=True)

    def val_dataloader(self) -> DataLoader[Batch]:
        """The validation rows. Outside a fit, all the rows of a new table that has no split column."""
        if self._training:
            return self._loader(self._training_split().val)
        record, (column, parts) = self._record(), self._read_marks()
        if parts is None and record != self.preprocessing.split:
            log.info("this is not the table of the fit, and it has no split column, so every row is validated")
            return self._loader(None)
        rows = self._split_by(record).val
        if len(rows) == 0:
            raise DataError(f"split column {column!r} marks no row as val; mark some, or remove it to score every row")
        return self._loader(rows)

    def test_dataloader(self) -> DataLoader[Batch]:
        """The test rows, or every row where there is no split column."""
        self._encoded()
        column, parts = self._read_marks()
        if parts is not None and not self.has_test_split:
            raise DataError(f"split column {column!r} marks no row as test; mark some, or remove it to score every row")
        return self._loader(None if parts is None else np.flatnonzero(parts == TEST))

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Every row, in input order, as x alone. With a fitted preprocessing it needs no target column."""
        x = self._features()
        self._table = None
        return DataLoader(TableRows(x), batch_size=self.batch_size, collate_fn=collate)

    def state_dict(self) -> dict[str, Any]:
        """The fitted preprocessing, if there is one yet."""
        return {} if self._preprocessing is None else {"preprocessing": self._preprocessing.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Installs the preprocessing that `state_dict` saved."""
        if "preprocessing" in state_dict:
            self.preprocessing = Preprocessing.from_state_dict(state_dict["preprocessing"])

    def prepare_for_workers(self, module: object, checkpoint: dict[str, Any]) -> list[Tensor]:
        """Encodes the table before `kan_ps` copies this module, under the preprocessing that the fit will install.

        Returns the tensors that nothing else refers to, which may therefore be moved into shared memory.
        """
        if is_overridden("prepare_data", self) or is_overridden("setup", self, TableDataModule):
            return []  # A subclass's hooks may have to run before there is a table to read.
        if isinstance(fitted := getattr(module, "preprocessing", None), Preprocessing):
            self.preprocessing = fitted
        self.load_state_dict(checkpoint.get(type(self).__qualname__, {}))
        self.train_dataloader()
        return list(self._encoded())

    def __getstate__(self) -> dict[str, Any]:
        """Once the table is encoded, a copy carries the encoded tensors in place of the raw data."""
        state = {**vars(self), "_table": None}
        if self._x is not None and not isinstance(self.path, str | os.PathLike):
            state |= {"path": None, "_labels": None}
        return state

    def _open(self) -> Table:
        if self._table is None:
            if self.path is None:
                raise DataError("there is no table: path is None, or a pickle kept only the encoded rows; give a path")
            fitted = self._preprocessing
            table = open_table(self.path, self.csv, reading_hints(self.target, self.split_column, fitted))
            self._table = fitted.align(table) if fitted else table
        return self._table

    def _read_marks(self) -> tuple[str | None, np.ndarray | None]:
        """The split column's name and its parts (n), or two Nones."""
        if self._marks is None:
            if self.split_column is None and self._preprocessing is None:
                return None, None
            column = find_split_column(self._open(), self.split_column, self._preprocessing)
            self._marks = column, None if column is None else read_parts(self._open(), column)
        return self._marks

    def _fit(self) -> Preprocessing:
        table = self._open()
        labels, names = find_targets(table, self.target, self._labels, None)
        column, parts = self._read_marks()
        ignored = table.select(self.ignore_columns, "ignore_columns")
        if labels is table:
            names = [name for name in names if name not in ignored] or names
        if parts is not None and not (parts == TRAIN).any():
            raise DataError(f"split column {column!r} marks no row as train; mark the rows to train on")
        rows = np.arange(table.rows) if parts is None else np.flatnonzero(parts == TRAIN)
        targets = fit_targets(labels, names, rows, self.positive_label)
        y = _encode_labels(targets, labels, names)
        split = split_rows(y, parts, self.val_fraction, self.seed)
        check_split(y, split, names)
        if labels is not table:
            names = copies_of_labels(table, labels)
        fitted = Preprocessing.fit(
            table,
            split.train,
            targets,
            excluded={*names, *ignored, *([column] if column else [])},
            text_columns=table.select(self.text_columns, "text_columns"),
            max_categories=self.max_categories,
        )
        x = fitted.encode_features(table)
        fitted.split = SplitRecord(column, self.val_fraction, self.seed, fingerprint(x, y, parts))
        self._x, self._y, self._marks = torch.from_numpy(x), torch.from_numpy(y), (column, parts)
        self._split, self._table = (fitted.split, split), None
        return fitted

    def _features(self) -> Tensor:
        fitted = self.preprocessing
        if self._x is None:
            self._x = torch.from_numpy(fitted.encode_features(self._open()))
        return self._x

    def _encoded(self) -> tuple[Tensor, Tensor]:
        """x (n, width) and y (n, labels). The raw table is let go, as nothing more is needed from it."""
        fitted = self.preprocessing
        if self._y is None:
            self._read_marks()
            labels, names = find_targets(self._open(), self.target, self._labels, fitted)
            self._y = torch.from_numpy(_encode_labels(fitted.targets, labels, names))
        x = self._features()
        self._table = None
        return x, self._y

    def _record(self) -> SplitRecord:
        """The record of the fit if this is its table, whatever seed this module has, and otherwise a new one."""
        x, y = self._encoded()
        column, parts = self._read_marks()
        record = SplitRecord(column, self.val_fraction, self.seed, fingerprint(x.numpy(), y.numpy(), parts))
        known = self.preprocessing.split
        return known if known and known.fingerprint == record.fingerprint else record

    def _split_by(self, record: SplitRecord) -> Split:
        if self._split is None or self._split[0] != record:
            y = self._encoded()[1].numpy()
            self._split = record, split_rows(y, self._read_marks()[1], record.val_fraction, record.seed)
        return self._split[1]

    def _training_split(self) -> Split:
        record = self._record()
        split = self._split_by(record)
        if record != self.preprocessing.split:
            check_split(self._encoded()[1].numpy(), split, self.preprocessing.target_names)
            self.preprocessing.split = record
        return split

    def _loader(self, rows: np.ndarray | None, *, shuffle: bool = False) -> DataLoader[Batch]:
        x, y = self._encoded()
        dataset = TableRows(x, y.squeeze(1), None if rows is None else torch.from_numpy(rows))
        return DataLoader(dataset, batch_size=self.batch_size, shuffle=shuffle, collate_fn=collate)


def _encode_labels(targets: Sequence[BinaryTarget], table: Table, names: Sequence[str]) -> np.ndarray:
    return np.stack([target.encode(table, name) for target, name in zip(targets, names, strict=True)], axis=1)
