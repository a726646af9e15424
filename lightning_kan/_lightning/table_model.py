"""The base class of the models of a table: the KANs, Falkon and BoostedTrees."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_kan._core.buffers import RowBuffer
from lightning_kan._core.checkpoint import our_entry, stamp
from lightning_kan._core.criteria import criterion_for, one_against_rest
from lightning_kan._core.files import is_path
from lightning_kan._core.modes import evaluating
from lightning_kan._core.protocols import ReadsTables, Task, internal
from lightning_kan._lightning.module import BaseModule
from lightning_kan._lightning.trainer import datamodule
from lightning_kan.data import DataError, TableDataModule
from lightning_kan.data.io.sparse import is_sparse
from lightning_kan.data.preprocessing import Preprocessing

_PREDICTION_ROWS = 4096


class TableModel(BaseModule, ReadsTables):
    """A module that carries its table's preprocessing, predicts from raw rows, and scores every row exactly once.

    Attributes:
        task: "classification" or "regression".
        preprocessing: How a table's columns become `x`, if the model was fitted to a `TableDataModule`.
    """

    task: Task | None

    def __init__(self) -> None:
        super().__init__()
        self.preprocessing: Preprocessing | None = None
        self._evaluated = RowBuffer()

    @internal
    @abstractmethod
    def inverse_link(self, outputs: Tensor) -> Tensor:
        """Turn what `forward` returns into what the user gets: probabilities, or numbers."""

    # The preprocessing.

    @property
    def output_names(self) -> list[str] | None:
        """The targets or classes, in the order of the outputs, if the model was fitted to a table."""
        return None if self.preprocessing is None else self.preprocessing.output_names

    def _bind_table(self, *, fitting: bool) -> TableDataModule | None:
        """Return the Trainer's table, if it has one, with its task and preprocessing settled for this model."""
        if self._trainer is None or not isinstance(table := datamodule(self.trainer), TableDataModule):
            return None
        table.bind(self, fitting=fitting)
        return table

    def _store_preprocessing(self, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, self, preprocessing=None if self.preprocessing is None else self.preprocessing.state_dict())

    def _restore_preprocessing(self, checkpoint: dict[str, Any]) -> None:
        state = our_entry(checkpoint)["preprocessing"]
        self.preprocessing = None if state is None else Preprocessing.from_state_dict(state)
        if self.preprocessing is not None:
            self.task = self.preprocessing.task
        self._bind_table(fitting=False)

    @property
    def _input_dtype(self) -> torch.dtype:
        """The type of `x`. It is never half precision, which would round a category's code or a date's day."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def _adopted(self, x: Tensor) -> Tensor:
        """Return x (n, width) in this model's encoding, if it came from a table that was not told of the model."""
        return x if self.preprocessing is None else self.preprocessing.adopt(x)

    # Predicting.

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Predict for `x` or `(x, y)`, in float64 so that confident probabilities do not round into ties."""
        return self.inverse_link(self(batch if isinstance(batch, Tensor) else batch[0]).cpu().double())

    @torch.no_grad()
    def _predict(self, rows: Any) -> Tensor:
        self._check_is_fitted()
        fitted, scores = self.preprocessing, RowBuffer()
        chunks = [_as_matrix(rows)] if fitted is None else fitted.transform_chunks(fitted.open(rows))
        with evaluating(self):
            for x in chunks:
                for part in x.split(_PREDICTION_ROWS) if x.shape[0] > _PREDICTION_ROWS else [x]:
                    scores.add(self.predict_step(part.to(self.device, self._input_dtype)))
        return scores.all().clone()

    # The blocking evaluation pass.

    def has_stock_validation(self) -> bool:
        return type(self).validation_step is TableModel.validation_step

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._collect(*one_against_rest(self(batch[0]), batch[1]))

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._collect(*one_against_rest(self(batch[0]), batch[1]))

    def on_validation_epoch_start(self) -> None:
        self._evaluated = RowBuffer()

    def on_test_epoch_start(self) -> None:
        self._evaluated = RowBuffer()

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test", self.trainer.test_dataloaders)

    def _collect(self, outputs: Tensor, y: Tensor) -> None:
        self._evaluated.add(torch.stack([outputs.cpu().double(), y.reshape(outputs.shape).cpu().double()], dim=-1))

    def _measure(self, prefix: str, outputs: Tensor, y: Tensor) -> dict[str, float]:
        return criterion_for(self.task).measure(prefix, outputs, y, self.output_names)

    def _log_evaluation(self, prefix: str, loader: Any) -> None:
        rows, self._evaluated = self._evaluated.all(), RowBuffer()
        if len(rows) == 0 or self.trainer.sanity_checking:
            return
        sampler, in_step = getattr(loader, "sampler", None), torch.distributed.is_initialized()
        if isinstance(sampler, DistributedSampler) and in_step:
            # The sampler deals rows out in turn, and repeats some at the end to make the ranks' shares equal.
            gathered = self.trainer.strategy.all_gather(rows.to(self.device)).cpu()
            rows = gathered.transpose(0, 1).flatten(0, 1)[: len(sampler.dataset)]  # type: ignore[arg-type]
        on_the_bar = f"{prefix}/{criterion_for(self.task).name}"
        for name, value in self._measure(prefix, rows[..., 0], rows[..., 1]).items():
            # Every rank holds the same value. Saying so stops Lightning from advising `sync_dist` under `ddp`.
            self.log(name, value, prog_bar=name == on_the_bar, sync_dist=in_step, reduce_fx="max")


def _as_matrix(rows: Any) -> Tensor:
    if is_path(rows):
        raise DataError(f"this model was trained on a loader's own tensors, so it cannot read '{rows}': give a tensor")
    if is_sparse(rows):
        raise DataError("this model was trained on a loader's own tensors, so it takes no sparse matrix: give a tensor")
    return torch.atleast_2d(rows if isinstance(rows, Tensor) else torch.tensor(np.asarray(rows)))
