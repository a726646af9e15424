"""What all models of a table share: the KANs, Falkon and BoostedTrees."""

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_kan._core.buffers import Rows
from lightning_kan._core.checkpoint import our_entry, stamp
from lightning_kan._core.criteria import criterion_for, one_against_rest
from lightning_kan._lightning import internals
from lightning_kan._lightning.module import StoredModule
from lightning_kan.data import DataError, TableDataModule
from lightning_kan.data.encoding.targets import Task
from lightning_kan.data.preprocessing import Preprocessing

Method = TypeVar("Method", bound=Callable[..., Any])
_PREDICTION_ROWS = 4096


def _replaced_by_background_score(validation_step: Method) -> Method:
    """Tell the background callback that, with it, a fit need not run this method."""
    vars(validation_step)["_replaced_by_background_score"] = True
    return validation_step


class TableModel(StoredModule):
    """It carries its table's preprocessing, predicts from raw rows, and is scored on every row exactly once.

    Attributes:
        task: "classification" or "regression".
        preprocessing: How a table's columns become `x`, if the model was fitted to a `TableDataModule`.
    """

    task: Task | None

    def __init__(self) -> None:
        super().__init__()
        self.preprocessing: Preprocessing | None = None
        self._evaluated = EvaluationRows()

    @abstractmethod
    def _respond(self, outputs: Tensor) -> Tensor:
        """Turn what `forward` returns into what the user gets: probabilities, or numbers."""

    # The preprocessing.

    @property
    def output_names(self) -> list[str] | None:
        """The targets or classes, in the order of the outputs, if the model was fitted to a table."""
        return None if self.preprocessing is None else self.preprocessing.output_names

    def _table(self) -> TableDataModule | None:
        table = internals.datamodule(self)
        return table if isinstance(table, TableDataModule) else None

    def _give_preprocessing_to_table(self) -> None:
        if self.preprocessing is not None and (table := self._table()) is not None:
            table.preprocessing = self.preprocessing

    def _store_preprocessing(self, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, self, preprocessing=None if self.preprocessing is None else self.preprocessing.state_dict())

    def _restore_preprocessing(self, checkpoint: dict[str, Any]) -> None:
        state = our_entry(checkpoint)["preprocessing"]
        self.preprocessing = None if state is None else Preprocessing.from_state_dict(state)
        self._give_preprocessing_to_table()

    @property
    def _input_dtype(self) -> torch.dtype:
        """Never half precision, which would round a category's code or a date's day."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def _adopted(self, x: Tensor) -> Tensor:
        """Return x (n, width) in this model's encoding, if it came from a table that was not told of the model."""
        return x if self.preprocessing is None else self.preprocessing.adopt(x)

    # Predicting.

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Respond to `x` or `(x, y)`, in float64 so that confident probabilities do not round into ties."""
        return self._respond(self(batch if isinstance(batch, Tensor) else batch[0]).cpu().double())

    @torch.no_grad()
    def _predict(self, rows: Any) -> Tensor:
        self._check_is_fitted()
        fitted, training = self.preprocessing, self.training
        chunks = [_as_matrix(rows)] if fitted is None else fitted.transform_chunks(fitted.open(rows))
        try:
            scores = Rows()
            for part in (part for x in chunks for part in x.split(_PREDICTION_ROWS)):
                scores.add(self.eval().predict_step(part.to(self.device, self._input_dtype)))
            return scores.all().clone()
        finally:
            self.train(training)

    # The blocking evaluation pass.

    @_replaced_by_background_score
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluated.add(*one_against_rest(self(batch[0]), batch[1]))

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluated.add(*one_against_rest(self(batch[0]), batch[1]))

    def on_validation_epoch_start(self) -> None:
        self._evaluated = EvaluationRows()

    def on_test_epoch_start(self) -> None:
        self._evaluated = EvaluationRows()

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test", self.trainer.test_dataloaders)

    def _measure(self, prefix: str, outputs: Tensor, y: Tensor) -> dict[str, float]:
        return criterion_for(self).measure(prefix, outputs, y, self.output_names)

    def _log_evaluation(self, prefix: str, loader: Any) -> None:
        if (rows := self._evaluated.take(self, loader)) is not None:
            log_on_every_rank(self, self._measure(prefix, *rows), on_the_bar=f"{prefix}/{criterion_for(self).name}")


def _as_matrix(rows: Any) -> Tensor:
    if isinstance(rows, str | os.PathLike):
        raise DataError(f"this model was trained on a loader's own tensors, so it cannot read '{rows}': give a tensor")
    return torch.atleast_2d(rows if isinstance(rows, Tensor) else torch.tensor(np.asarray(rows)))


class EvaluationRows:
    """Collect outputs and labels of one shape batch by batch, and in the end those of all ranks."""

    def __init__(self) -> None:
        self._rows = Rows()

    def add(self, outputs: Tensor, y: Tensor) -> None:
        self._rows.add(torch.stack([outputs.cpu().double(), y.reshape(outputs.shape).cpu().double()], dim=-1))

    def take(self, module: LightningModule, loader: Any) -> tuple[Tensor, Tensor] | None:
        rows, self._rows = self._rows.all(), Rows()
        if len(rows) == 0 or module.trainer.sanity_checking:
            return None
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler) and torch.distributed.is_initialized():
            # The sampler deals rows out in turn, and repeats some at the end to make the ranks' shares equal.
            gathered = module.trainer.strategy.all_gather(rows.to(module.device)).cpu()
            rows = gathered.transpose(0, 1).flatten(0, 1)[: len(sampler.dataset)]  # type: ignore[arg-type]
        return rows[..., 0], rows[..., 1]


def log_on_every_rank(module: LightningModule, metrics: dict[str, float], on_the_bar: str) -> None:
    for name, value in metrics.items():
        # Every rank holds the same value. Saying so stops Lightning from advising `sync_dist` under `ddp`.
        in_step = torch.distributed.is_initialized()
        module.log(name, value, prog_bar=name == on_the_bar, sync_dist=in_step, reduce_fx="max")
