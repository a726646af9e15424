"""The LightningDataModule for a table."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_kan._core import quiet
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import (
    Encoding,
    ReadsTables,
    SharedData,
    TableRequest,
    Task,
    implements,
    internal,
    task_of,
)
from lightning_kan.data.batches import Batch, StreamedBatches, TableRows
from lightning_kan.data.batching import USUAL_SIZE, Batching, loader_of
from lightning_kan.data.columns import Choices, Labels, names_columns, plain_labels, plain_names
from lightning_kan.data.encoding.targets import NO_CLASS
from lightning_kan.data.errors import DataError
from lightning_kan.data.holdout import folds_by_keys
from lightning_kan.data.inputs import Input
from lightning_kan.data.io import names_files
from lightning_kan.data.io.arrays import held_whole
from lightning_kan.data.io.table import CsvOptions, Table
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.data.splits import TEST, Split, check_split, check_validation

log = logging.getLogger(__name__)


class TableDataModule(LightningDataModule, SharedData):
    """The data module for a table of any size, for classification or regression.

    Batches are (x, y). x is float32 (n, width). y is float (n) for one target and (n, targets) for several, with NaN
    for an empty cell; for a target of three or more classes it is int64 (n), with -100 for an empty one. Nothing is
    read until a loader or `preprocessing` is asked for; a mistake in the data then raises DataError.

    Args:
        path: A file (CSV, Parquet, Arrow, ORC, JSON Lines, LIBSVM, xlsx or NumPy), a folder, a glob or a list, by
            path or URL. From Python, also a frame, an Arrow data set or stream, or a 2-D array or sparse matrix.
        target: The column of labels, as a name, a position or a glob, or a list of those. From Python, also the
            labels themselves, shaped (n) or (n, labels). A fitted preprocessing supplies the default.
        split_column: A column that holds train, val or test. A fitted preprocessing supplies the default.
        batch_size: The number of rows in a batch. With `device_batches`, a large table's default grows.
        task: "classification" or "regression". By default the model's own, or for a solver what the target holds.
        val_fraction: The share of the training rows to hold out, where no row is marked for validation.
        seed: Chooses those rows, and the order in which shards are read.
        val_path: A table of validation rows, in place of any held out.
        test_path: A table of test rows.
        labels: A file of labels, in which `target` then names columns. Its rows are matched by `id_column` if it has
            that, and otherwise in order.
        val_labels: The same for `val_path`.
        test_labels: The same for `test_path`.
        sample_weight: A column of weights, or from Python the weights. Training batches are then (x, y, weight).
        id_column: A column that is no feature, and that `predict` writes beside the scores.
        positive_label: The positive class. By default it is 1, true or yes, and otherwise the rarer class.
        ignore_columns: Columns that are not features, as names, positions or globs.
        text_columns: Columns to take as categories although they look like numbers or dates.
        max_categories: The most one-hot columns that a text column becomes. The default KAN makes none.
        csv: Settles what a text file leaves ambiguous.
        stream: Whether to keep a file on disk, as shards in the cache folder. By default, one of over 512 MB is.
        merge_spellings: Whether categories and classes that differ only in case, padding or a number's form, such as
            1 and 1.0, are one. A fitted preprocessing keeps its own choice.
        device_batches: Whether a fit's batches are shuffled and decoded on the device that trains, which keeps the
            table if it fits. By default they are for our KANs on a GPU.
        max_batch_size: The most to which the default `batch_size` then grows.
        group_column: A column, such as a customer's id, none of whose groups may have rows in two parts of the split.
            It is no feature.
        time_column: A column of dates or numbers. The validation rows are then the latest.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> table = TableDataModule(x, target=x.sum(1) > 1, batch_size=64)
        >>> [tuple(part.shape) for part in next(iter(table.train_dataloader()))]
        [(64, 3), (64,)]
    """

    def __init__(
        self,
        path: list[str] | str | Any,
        target: str | bool | int | Sequence[str | bool | int] | Labels | None = None,
        split_column: str | int | None = None,
        batch_size: int = 512,
        *,
        task: Task | None = None,
        val_fraction: float = 0.15,
        seed: int = 0,
        val_path: str | Any = None,
        test_path: str | Any = None,
        labels: str | Any = None,
        val_labels: str | Any = None,
        test_labels: str | Any = None,
        sample_weight: str | int | Labels | None = None,
        id_column: str | int | None = None,
        positive_label: str | bool | int | float | None = None,
        ignore_columns: str | int | Sequence[str | bool | int] = (),
        text_columns: str | int | Sequence[str | bool | int] = (),
        max_categories: int = 64,
        csv: CsvOptions | None = None,
        stream: bool | None = None,
        merge_spellings: bool = True,
        device_batches: bool | None = None,
        max_batch_size: int = 16384,
        group_column: str | int | None = None,
        time_column: str | int | None = None,
    ) -> None:
        super().__init__()
        path, val_path, test_path = map(plain_names, (path, val_path, test_path))
        target, sample_weight = plain_names(target, path), plain_names(sample_weight, path)
        for option, value, valid, wanted in (
            ("batch_size", batch_size, batch_size >= 1, "1 or more"),
            ("max_batch_size", max_batch_size, max_batch_size >= USUAL_SIZE, f"{USUAL_SIZE} or more, or a batch_size"),
            ("task", task, task in (None, *get_args(Task)), "classification or regression"),
            ("val_fraction", val_fraction, 0 < val_fraction < 1, "a share between 0 and 1, such as 0.15"),
            ("seed", seed, 0 <= seed < 2**32, "a whole number from 0 to 2**32 - 1"),
            ("max_categories", max_categories, max_categories >= 2, "2 or more"),
        ):
            if not valid:
                raise DataError(f"{option} is {value}; give {wanted}")
        for part, table, its_labels in (("val", val_path, val_labels), ("test", test_path, test_labels)):
            if table is None and its_labels is not None:
                raise DataError(f"{part}_labels is given without {part}_path; give the table that they belong to")
        if not names_columns(target, path):
            if labels is not None:
                raise DataError("both target and labels hold labels; give one, or let target name columns")
            target, labels = None, target
        self.path, self.val_path, self.test_path = map(held_whole, (path, val_path, test_path))
        self.batch_size = as_builtins(batch_size)
        self._device_batches, self._max_batch_size = device_batches, int(max_batch_size)
        self._suits_a_device = False
        self._batching = Batching()
        given = {"path": labels, "val_path": val_labels, "test_path": test_labels}
        self._labels = {option: plain_labels(its_labels) for option, its_labels in given.items()}
        self._choices = Choices(
            target=target,
            task=task,
            split_column=split_column,
            id_column=id_column,
            sample_weight=sample_weight,
            val_fraction=float(val_fraction) if val_path is None else 0.0,
            seed=int(seed),
            positive_label=positive_label,
            ignore_columns=ignore_columns,
            text_columns=text_columns,
            max_categories=max_categories,
            csv=csv,
            stream=stream,
            merge_spellings=merge_spellings,
            group_column=group_column,
            time_column=time_column,
        )
        self._preprocessing: Preprocessing | None = None
        self._encoding: Encoding = "standard"
        self._was_given_preprocessing = False
        self._inputs: dict[str, Input] = {}
        self._training = False
        self._task = self._choices.task
        self._test_share: float | tuple[int, int] = 0.0
        self._undo = ExitStack()

    @property
    def preprocessing(self) -> Preprocessing:
        """The fitted preprocessing. Reading it fits one on the training rows, unless one was set."""
        if self._preprocessing is None:
            has_keys = (self._choices.group_column, self._choices.time_column) != (None, None)
            for held in (self.val_path, self.test_path) if has_keys else ():
                if held is not None:
                    self._input().check_apart_from(Input(held, None, self._choices, None))
            self._preprocessing, self._was_given_preprocessing = self._input().fit(self._encoding), False
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing) -> None:
        if preprocessing != self._preprocessing:
            self._inputs, self._was_given_preprocessing = {}, True
        self._preprocessing = preprocessing

    @property
    def has_test_split(self) -> bool:
        """Whether there is a test table, or the split column marks any row as test. Asking fits nothing."""
        if self.test_path is not None:
            return True
        parts = self._input().marks()[1]
        return parts is not None and bool((parts == TEST).any())

    @internal
    def given_task(self) -> Task | None:
        return self._task

    @internal
    def hold_out_test(self, fraction: float) -> None:
        """Make a share of the training rows the test rows, as validation rows are chosen. Nothing may be fitted yet."""
        if self._preprocessing is not None or self.has_test_split:
            raise DataError("test rows can only be held out of a table that has none, before it is fitted")
        self._test_share, self._inputs = fraction, {}

    @internal
    def with_test_fold(self, number: int, count: int) -> Self:
        """Return an unfitted copy whose test rows are fold `number` of `count`."""
        if self.test_path is not None or self._choices.split_column is not None:
            raise DataError("folds split the rows for themselves; leave out test_path and split_column")
        (fold := self._unfitted())._test_share = number, count
        return fold

    @internal
    def with_all_rows(self) -> Self:
        """Return an unfitted copy that trains on the validation rows too, and so has none."""
        if self.val_path is not None:
            raise DataError("a refit cannot join val_path to the training rows; mark them in one table's split_column")
        (whole := self._unfitted())._choices = replace(self._choices, val_fraction=0.0, all_rows=True)
        return whole

    def _unfitted(self) -> Self:
        fresh: dict[str, Any] = {
            "_preprocessing": None,
            "_inputs": {},
            "_undo": ExitStack(),
            "_batching": Batching(),
            "trainer": None,
        }
        vars(twin := object.__new__(type(self))).update(vars(self) | fresh)
        return twin

    @internal
    def bind(self, module: object, *, fitting: bool = True) -> None:
        """Settle the task and the encoding for `module`. This is the one place where they are decided.

        The task is the module's, or else the option's, the preprocessing's or what the target holds, in that order. A
        preprocessing that the module brings is used as it is; otherwise the table fits one when it is first needed.
        Binding again changes nothing. Raises DataError if the option `task` conflicts with the module's.
        """
        request = TableRequest(task_of(module), "standard")
        if implements(module, ReadsTables):
            request = module.table_request(fitting=fitting)
        if request.preprocessing is not None:
            self.preprocessing = request.preprocessing
        self._encode_for(request.encoding)
        self._suits_a_device = request.on_device
        task, present = request.task, self._choices.task if self._preprocessing is None else self._preprocessing.task
        if implements(module, ReadsTables):
            task = module.task = task or self._task or present or self._input().infer_task(self._encoding)
        if task is None:
            return
        if self._task not in (None, task):
            raise DataError(f"the table has task={self._task!r}, but {type(module).__name__} is for {task}")
        if task != (present or "classification"):
            self._preprocessing, self._inputs = None, {}
        self._choices = replace(self._choices, task=task)

    @internal
    def read_for_fit(self) -> None:
        """Read, check and encode the rows of a fit now, so that a mistake in them shows before anything starts."""
        self.encoded_train_rows()
        self.encoded_val_rows()
        if self.test_path is not None:
            self.encoded_test_rows()

    def _encode_for(self, encoding: Encoding) -> None:
        self._encoding, fitted = encoding, self._preprocessing
        if fitted is None or fitted.encoding == encoding or self.path is None:
            return
        if not self._was_given_preprocessing:
            self._preprocessing, self._inputs = None, {}
        elif fitted.encoding in ("lookup", "native"):  # Its codes would be taken for numbers.
            self._preprocessing, self._inputs = fitted.as_standard(), {}

    def setup(self, stage: str) -> None:
        """Bind to the module. Nothing is fitted yet, since a checkpoint's preprocessing may be set after this hook."""
        self._training = stage == "fit"
        if self.trainer is not None:
            self.bind(self.trainer.lightning_module, fitting=self._training)
            self._undo.close()
            self._undo.enter_context(quiet.ignoring(quiet.FEW_LOADER_WORKERS))
            self._batching = Batching(self._device_for(self.trainer) if self._training else None)
            self._undo.callback(self._batching.close)

    def _device_for(self, trainer: Trainer) -> torch.device | None:
        device = trainer.strategy.root_device
        if (wanted := self._device_batches) is None:  # These hooks expect batches on the host.
            hooks = itertools.product(
                ("on_before_batch_transfer", "transfer_batch_to_device"), (self, trainer.lightning_module)
            )
            wanted = self._suits_a_device and device.type == "cuda" and not any(is_overridden(*each) for each in hooks)
        return device if wanted else None

    def teardown(self, stage: str) -> None:
        self._undo.close()

    def on_exception(self, exception: BaseException) -> None:
        self._undo.close()

    def train_dataloader(self) -> DataLoader[Batch]:
        """The training rows, shuffled."""
        rows = self.encoded_train_rows()
        sizes = self.batch_size, self._max_batch_size, self.preprocessing.width
        return self._batching.training(self.trainer, rows, *sizes, self._choices.seed)

    @internal
    def encoded_train_rows(self) -> TableRows:
        """The training rows in order. Records the choice of validation rows in `preprocessing`."""
        self._training = True
        table, train = self._fitted_input(), self._training_split().train
        rows = self._rows(table, train, table.weights(train))
        rows.folded = self.preprocessing.has_folds
        if rows.folded and table.keys().are_given:
            rows.folds = folds_by_keys(table.keys().of(train))
        return rows

    def val_dataloader(self) -> DataLoader[Batch]:
        """The validation rows. Outside a fit, all the rows of a new table that has no split column."""
        return self._batching.validation(self.trainer, self.encoded_val_rows(), self.batch_size)

    @internal
    def encoded_val_rows(self) -> TableRows:
        if self.val_path is not None:
            table = self._fitted_input("val_path")
            if not table.is_encoded:
                check_validation(table.encoded()[1].numpy(), self.preprocessing.targets)
            return self._rows(table, None)
        table = self._fitted_input()
        if self._training:
            return self._rows(table, self._training_split().val)
        table.encoded()
        record, (column, parts), known = table.record(), table.marks(), self.preprocessing.split
        if known is not None and known.is_of_the_same_table_as(record) and not known.val_fraction:
            raise DataError("this table was trained on whole; give the validation table as path or val_path")
        if parts is None and record != known:
            log.info("this is not the table of the fit, and it has no split column, so every row is validated")
            return self._rows(table, None)
        rows = table.split_by(record).val
        if len(rows) == 0:
            raise DataError(f"split column {column!r} marks no row as val; mark some, or remove it to score every row")
        return self._rows(table, rows)

    def test_dataloader(self) -> DataLoader[Batch]:
        """The test table, or the test rows, or every row where there is no split column."""
        return loader_of(self.trainer, self.encoded_test_rows(), batch_size=self.batch_size)

    @internal
    def encoded_test_rows(self) -> TableRows:
        if self.test_path is not None:
            return self._rows(self._fitted_input("test_path"), None)
        table = self._fitted_input()
        table.encoded()
        column, parts = table.marks()
        if parts is not None and not self.has_test_split:
            raise DataError(f"split column {column!r} marks no row as test; mark some, or remove it to score every row")
        known = self.preprocessing.split
        if parts is None and known is not None and known.is_of_the_same_table_as(table.record()):
            log.warning("This is the table of the fit, and it has no test rows, so the training rows are scored too.")
        return self._rows(table, None if parts is None else np.flatnonzero(parts == TEST))

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Every row, in input order, as x alone. With a fitted preprocessing it needs no target column."""
        table = self._fitted_input()
        if table.streams:
            return loader_of(self.trainer, StreamedBatches(table.feature_chunks, self.batch_size), batch_size=None)
        return loader_of(self.trainer, TableRows(table.features()), batch_size=self.batch_size)

    @internal
    def raw_columns(self, option: str) -> tuple[Table, list[str]]:
        """The table that "path", "val_path" or "test_path" gives, and its name for each of the features."""
        return self._fitted_input(option).raw_columns()

    @internal
    def row_ids(self) -> tuple[str, Iterator[str | None]] | None:
        """The id column's name, and its cells as text in input order. None where the table has no id column."""
        return self._fitted_input().ids()

    def state_dict(self) -> dict[str, Any]:
        """The fitted preprocessing, if there is one yet, and any order of batches that a resume must keep."""
        state = {} if self._preprocessing is None else {"preprocessing": self._preprocessing.state_dict()}
        return state | ({} if self._batching.stratified is None else {"stratified": [*self._batching.stratified]})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Installs the preprocessing that `state_dict` saved."""
        if "preprocessing" in state_dict:
            self.preprocessing = Preprocessing.from_state_dict(state_dict["preprocessing"])
            self._batching.resume(state_dict.get("stratified"))

    @internal
    def resume_batches(self, checkpoint: dict[str, Any]) -> int | None:
        """Take up a checkpoint's order of batches early. Return an epoch's number of them, if that has changed."""
        earlier = self._batching.stratified
        if state := checkpoint.get(type(self).__qualname__):
            self._batching.resume(state.get("stratified"))
        return None if self._batching.stratified == earlier else len(self.train_dataloader())

    def prepare_for_workers(self, module: object, checkpoint: dict[str, Any]) -> list[Tensor]:
        if is_overridden("prepare_data", self) or is_overridden("setup", self, TableDataModule):
            return []  # A subclass's hooks may have to run before there is a table to read.
        self.bind(module)
        self.load_state_dict(checkpoint.get(type(self).__qualname__, {}))
        self.encoded_train_rows()
        self.encoded_val_rows()
        encoded = [part for table in self._inputs.values() if table.is_encoded for part in table.encoded()]
        return [part for part in encoded if isinstance(part, Tensor)]

    def __getstate__(self) -> dict[str, Any]:
        """Once a table is encoded, a copy carries the encoded tensors in place of the raw data."""
        state = {**vars(self), "_labels": dict(self._labels), "_undo": ExitStack(), "_batching": Batching()}
        for option, table in self._inputs.items():
            if table.is_encoded and not names_files(state[option]):
                # For the other two, None would say that there is no such table.
                state[option], state["_labels"][option] = None if option == "path" else (), None
        return state

    def _input(self, option: str = "path") -> Input:
        if option not in self._inputs:
            choices = self._choices
            if option != "path":
                choices = replace(choices, split_column=None, sample_weight=None, id_column=None)
                choices = replace(choices, group_column=None, time_column=None)
            self._inputs[option] = Input(getattr(self, option), self._labels[option], choices, self._preprocessing)
            if option == "path" and self._test_share:
                self._inputs[option].hold_out_test(self._test_share)
        return self._inputs[option]

    def _fitted_input(self, option: str = "path") -> Input:
        fitted, table = self.preprocessing, self._input(option)
        table.fitted = fitted
        return table

    def _training_split(self) -> Split:
        table = self._fitted_input()
        y = table.encoded()[1].numpy()
        split = table.split_by(record := table.record())
        if record != self.preprocessing.split:
            check_split(y, split, self.preprocessing.targets)
            self.preprocessing.split = record
        if len(split.val) == 0 and self.val_path is None and not self._choices.all_rows:
            check_validation(y[:0], self.preprocessing.targets)
        return split

    def _rows(self, table: Input, rows: np.ndarray | None, weights: Tensor | None = None) -> TableRows:
        x, y = table.encoded()
        y = y.squeeze(1) if self.preprocessing.classes is None else y.squeeze(1).nan_to_num(NO_CLASS).long()
        return TableRows(x, y, None if rows is None else torch.from_numpy(rows), weights)
