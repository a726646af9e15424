"""What Falkon and BoostedTrees share: reading a table as the KAN does, being scored, and predicting."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.criteria import criterion_for, one_against_rest
from lightning_kan._core.protocols import Encoding, TableRequest, Task
from lightning_kan._lightning.table_model import TableModel
from lightning_kan.data import DataError, TableDataModule
from lightning_kan.data.batches import TableRows
from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.encoding.targets import NO_CLASS
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.solvers.module import Solver


@dataclass(frozen=True)
class Examples:
    """The training and validation rows, of which any rank can read any. Their labels are in memory."""

    train: TableRows
    val: TableRows
    preprocessing: Preprocessing

    @property
    def classes(self) -> int:
        """The number of classes if there are three or more, and otherwise 0."""
        return len(self.preprocessing.classes or ())

    @property
    def entries(self) -> int | None:
        """The stored entries of the training table, if it is sparse."""
        return self.train.x.entries.nnz if isinstance(self.train.x, EncodedSparse) else None

    @cached_property
    def val_labels(self) -> Tensor:
        assert self.val.y is not None
        return self.val.y[self.val.rows]

    def features(self, rows: TableRows, which: slice | Tensor) -> Tensor:
        """Return x (n, width). It is filled in pieces, as rows from shards are."""
        chosen = rows.rows[which]
        kind = torch.float64 if self.preprocessing.encoding == "native" else torch.float32
        out = torch.empty(len(chosen), self.preprocessing.width, dtype=kind)
        for target, part in zip(out.split(step := 1 + (1 << 20) // out.shape[1]), chosen.split(step), strict=True):
            if len(part):
                target.copy_(rows.x.index_select(0, part))
        return out

    def labels(self, rows: TableRows, which: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return y and its weights, both float64 (n, targets). An empty label is 0, with a weight of 0."""
        assert rows.y is not None
        chosen = rows.rows[which]
        y = rows.y[chosen].reshape(len(chosen), len(self.preprocessing.targets)).double()
        known = y != NO_CLASS if self.classes else ~y.isnan()
        weights = known.double() if rows.weights is None else known * rows.weights[chosen, None].double()
        return torch.where(known, y, 0), weights

    def signature(self) -> list[float]:
        y, weights = self.labels(self.train)
        sample = self.features(self.train, slice(0, None, 1 + len(y) // 256))
        places = torch.arange(1, len(y) + 1, dtype=torch.float64)[:, None]
        return [
            *y.shape,
            float((places * weights * (1 + y.abs())).sum()),
            float(sample.double().nan_to_num().abs().mean()),
        ]


class SupervisedSolver(Solver, TableModel):
    """A solver that predicts a table's target.

    The task follows the target: numbers with fractions or over 20 values are for regression, the rest are classes.
    `forward` maps preprocessed rows (n, width) to logits or numbers, in float64: (n) for one output, else (n, outputs).
    """

    data_class = TableDataModule
    _encoding: ClassVar[Encoding] = "robust"

    def __init__(self) -> None:
        super().__init__()
        self.task = None

    @abstractmethod
    def _outputs(self, x: Tensor) -> Tensor:
        """Return what `forward` does, always as (n, outputs)."""

    def _wanted_task(self) -> Task | None:
        """Return the task that the options call for, if they do."""
        return None

    def table_request(self, *, fitting: bool) -> TableRequest:
        if fitting or self.preprocessing is None:  # A new fit starts afresh, with the table's own preprocessing.
            return TableRequest(self._wanted_task(), self._encoding)
        return TableRequest(self.preprocessing.task, self.preprocessing.encoding, self.preprocessing)

    def snapshot_interval(self) -> int:
        return 1

    def _open(self, given: Any) -> Examples:
        if not isinstance(given, TableDataModule):
            got = "no data" if given is self else f"a {type(given).__name__}"
            raise ValueError(
                f"{type(self).__name__} takes a TableDataModule, which also wraps arrays; fit was given {got}"
            )
        given.bind(self)
        train, self.preprocessing = given.encoded_train_rows(), given.preprocessing
        val = given.val_dataloader().dataset  # A subclass may have its own.
        assert isinstance(val, TableRows)
        return Examples(train, val, self.preprocessing)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit":
            self._bind_table(fitting=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self._store_preprocessing(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._restore_preprocessing(checkpoint)

    # Predicting.

    def forward(self, x: Tensor) -> Tensor:
        x = self._adopted(x) if x.ndim == 2 else x
        if self.preprocessing is not None and (x.ndim != 2 or x.shape[1] != self.preprocessing.width):
            raise DataError(f"x is shaped {tuple(x.shape)}, but the model takes (n, {self.preprocessing.width})")
        return self._outputs(x).squeeze(1)

    def inverse_link(self, outputs: Tensor) -> Tensor:
        if self.task == "regression":
            return outputs
        return outputs.softmax(1) if self.preprocessing and self.preprocessing.classes else outputs.sigmoid()

    def predict_proba(self, rows: Any) -> Tensor:
        """Return the probabilities for a file, frame or array: (n) for one binary target, else (n, outputs)."""
        if self.task == "regression":
            raise ValueError(f"this {type(self).__name__} was fitted for regression: call predict")
        return self._predict(rows)

    def predict(self, rows: Any) -> Tensor:
        """Return the numbers that a regression predicts for a file, frame or array: (n), or (n, targets)."""
        if self.task == "classification":
            raise ValueError(f"this {type(self).__name__} was fitted for classification: call predict_proba")
        return self._predict(rows)

    def tie_breaking_loss(self, outputs: Tensor, y: Tensor) -> float:
        return 0.0 if self.task == "regression" else _log_loss(outputs, y)


def measure(examples: Examples, outputs: Tensor) -> tuple[dict[str, float], float]:
    """Return the validation figures of the outputs (n, outputs) for all validation rows, and their merit."""
    if not len(examples.val):
        return {}, np.nan
    fitted, y = examples.preprocessing, examples.val_labels
    criterion = criterion_for(fitted.task)
    rows = one_against_rest(outputs.cpu().squeeze(1), y)
    metrics = criterion.measure("val", *rows, fitted.output_names)
    merit = np.nan if np.isnan(score := metrics[criterion.monitor]) else criterion.merit(score)
    # Easy rows reach an AUPR of 1 long before the probabilities are any good.
    return metrics, merit + 1e-9 / (1 + _log_loss(*rows)) if merit >= 1 else merit


def _log_loss(logits: Tensor, labels: Tensor) -> float:
    return float(torch.nn.functional.softplus(logits * (1 - 2 * labels.reshape(logits.shape))).nanmean())
