"""The output of `lightning-kan predict`."""

import csv
from typing import IO, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor


class ScoresWriter(Callback):
    """Write each batch's scores to a CSV as they come: a column `score`, or one for each of several targets."""

    def __init__(self, file: IO[str], target_names: list[str]) -> None:
        self.rows = 0
        self._columns = ["score"] if len(target_names) == 1 else target_names
        self._writer = csv.writer(file, lineterminator="\n")
        self._writer.writerow(self._columns)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Tensor,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        scores = outputs.reshape(len(batch), -1)
        if scores.shape[1] != len(self._columns):
            raise ValueError(f"the model gave {scores.shape[1]} scores a row for {len(self._columns)} targets")
        self._writer.writerows(scores.tolist())
        self.rows += len(scores)
