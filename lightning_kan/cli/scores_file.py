"""The columns that `lightning-kan predict` writes."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_kan._core.table_files import Write
from lightning_kan._lightning.table_model import TableModel

_ROWS_AT_A_TIME = 1 << 16


class ScoresWriter(Callback):
    """A callback that writes scores as they come: any id, then `score`, or a column for each target or class.

    With `thresholds` (outputs), each score's flag follows. So do the `reasons` columns that moved a row's score most,
    or for several outputs its highest score, and by how much.
    """

    def __init__(
        self,
        write: Write,
        target_names: list[str],
        ids: tuple[str, Iterator[str | None]] | None,
        thresholds: Tensor | None = None,
        reasons: int = 0,
    ) -> None:
        self.rows = 0
        self._write, self._ids, self._thresholds, self._reasons = write, ids, thresholds, reasons
        self._columns = ["score"] if len(target_names) == 1 else target_names
        self._waiting: list[pa.Table] = []
        self._written = 0
        if ids is not None and ids[0] in self._columns:
            raise ValueError(f"the id column {ids[0]!r} has the name of a column of scores: rename it")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Tensor,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        scores = outputs.reshape(len(batch), -1).cpu().double()
        if scores.shape[1] != len(self._columns):
            raise ValueError(f"the model gave {scores.shape[1]} scores a row for {len(self._columns)} targets")
        columns: list[tuple[str, Any]] = [*zip(self._columns, scores.T.contiguous().numpy(), strict=True)]
        if self._ids is not None:
            columns.insert(0, (self._ids[0], pa.array(islice(self._ids[1], len(scores)), pa.string())))
        if self._thresholds is not None:
            names = ["flag"] if len(self._columns) == 1 else [f"flag_{name}" for name in self._columns]
            columns += zip(names, (scores >= self._thresholds).T.char().contiguous().numpy(), strict=True)
        if self._reasons:
            assert isinstance(pl_module, TableModel)
            columns += self._leading(pl_module, batch, scores.argmax(1).numpy())
        if len(dict(columns)) < len(columns):
            raise ValueError("the id column or a class has the name of a column of flags or reasons: rename it")
        self._waiting.append(pa.table(dict(columns)))
        self.rows += len(scores)
        if self.rows - self._written >= _ROWS_AT_A_TIME:
            self._flush()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush()

    def _leading(self, model: TableModel, x: Tensor, outputs: np.ndarray) -> Iterator[tuple[str, Any]]:
        found, rows = model.explain_encoded([x]), np.arange(len(x))
        values = found.values.reshape(len(x), len(found.feature_names), -1)[rows, :, outputs]
        for place, columns in enumerate(np.argsort(-abs(values), 1, kind="stable").T[: self._reasons], start=1):
            yield f"reason_{place}", pa.array(found.feature_names).take(columns)
            yield f"contribution_{place}", values[rows, columns]

    def _flush(self) -> None:
        if self._waiting:
            self._write(pa.concat_tables(self._waiting))
        self._waiting, self._written = [], self.rows
