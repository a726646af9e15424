"""The base class of the models of a table: the KANs, Falkon and BoostedTrees."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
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
from lightning_kan._core.shapley import Explanation, shapley_values
from lightning_kan._core.thresholds import Curves, curves_of, thresholds_for
from lightning_kan._lightning import tracking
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
    _curves: Curves | None = None
    _step_of_curves: int | None = None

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

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._curves = None

    def _bind_table(self, *, fitting: bool) -> TableDataModule | None:
        """Return the Trainer's table, if it has one, with its task and preprocessing settled for this model."""
        if self._trainer is None or not isinstance(table := datamodule(self.trainer), TableDataModule):
            return None
        table.bind(self, fitting=fitting)
        return table

    def _store_preprocessing(self, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, self, preprocessing=None if self.preprocessing is None else self.preprocessing.state_dict())
        if not self._is_training or self._step_of_curves == self.global_step:
            stamp(checkpoint, self, **self.validation_notes())

    def _restore_preprocessing(self, checkpoint: dict[str, Any]) -> None:
        state = our_entry(checkpoint)["preprocessing"]
        self.preprocessing = None if state is None else Preprocessing.from_state_dict(state)
        self.take_validation_notes({} if self._is_training else our_entry(checkpoint))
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

    def _encoded(self, rows: Any) -> Iterable[Tensor]:
        self._check_is_fitted()
        fitted = self.preprocessing
        return [_as_matrix(rows)] if fitted is None else fitted.transform_chunks(fitted.open(rows))

    @torch.no_grad()
    def _predict(self, rows: Any) -> Tensor:
        chunks, scores = self._encoded(rows), RowBuffer()
        with evaluating(self):
            for x in chunks:
                for part in x.split(_PREDICTION_ROWS) if x.shape[0] > _PREDICTION_ROWS else [x]:
                    scores.add(self.predict_step(part.to(self.device, self._input_dtype)))
        return scores.all().clone()

    # Decisions and reasons.

    def threshold(self, *, precision: float | None = None, recall: float | None = None) -> float | Tensor:
        """Return the probability from which flagging gave the validation rows this precision, or this recall.

        Of several that do, it is the one with the most of the other figure. Several labels or classes get one each.
        Raises ValueError if none does, or if these weights were never validated.
        """
        self._check_is_fitted()
        if self.task == "regression":
            raise ValueError(f"this {type(self).__name__} predicts numbers, which have no precision or recall")
        if self._curves is None:
            raise ValueError("these weights have no validation curve: use a run's best.ckpt, or call trainer.validate")
        found = thresholds_for(self._curves, self.output_names, precision, recall)
        return found.item() if len(found) == 1 else found

    def explain(self, rows: Any, background: Any = None, permutations: int = 1) -> Explanation:
        """Return what each of the table's columns adds to each row's logit, or predicted number: its Shapley value.

        Args:
            rows: Whatever the model predicts for.
            background: The rows to compare with, each of which costs as much time. By default up to 32 that are made up
                from the training columns' quantiles.
            permutations: Random orders of the columns for each of those. Up to six columns need none, and are exact.
        """
        if not (isinstance(permutations, int) and permutations >= 1):
            raise ValueError(f"permutations must be a whole number, at least 1; got {permutations!r}")
        others = None if background is None else torch.cat([*self._encoded(background)])
        return self.explain_encoded(self._encoded(rows), others, permutations)

    @internal
    @torch.no_grad()
    def explain_encoded(
        self, chunks: Iterable[Tensor], background: Tensor | None = None, permutations: int = 1
    ) -> Explanation:
        fitted = self.preprocessing
        if (background := background if background is not None or fitted is None else fitted.background_rows) is None:
            raise ValueError("this model holds no background rows: give a few dozen training rows as background")
        names = [f"x{i}" for i in range(background.shape[1])] if fitted is None else [x.column for x in fitted.features]
        owners = torch.arange(len(names)) if fitted is None else torch.from_numpy(fitted.owners)

        def model(x: Tensor) -> Tensor:
            return self(x.to(self.device, self._input_dtype)).reshape(len(x), -1).cpu().double()

        with evaluating(self):
            background = background.cpu()
            values = torch.cat([shapley_values(model, x.cpu(), background, owners, permutations) for x in chunks])
            base = model(background).mean(0).repeat(len(values), 1)
        return Explanation(values.squeeze(2).numpy(), base.squeeze(1).numpy(), names)

    def note_validation(self, outputs: Tensor, y: Tensor) -> None:
        if self.task == "classification" and len(y):
            self._curves = curves_of(self.inverse_link(outputs.double()), y)
            self._step_of_curves = self.global_step

    def validation_notes(self) -> dict[str, Any]:
        return {} if self._curves is None else {"curves": self._curves}

    def take_validation_notes(self, entries: dict[str, Any]) -> None:
        self._curves, self._step_of_curves = entries.get("curves"), self.global_step

    @property
    def _is_training(self) -> bool:
        return self._fitting and not self.trainer.state.stopped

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
        if prefix == "val":
            self.note_validation(outputs, y)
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
            logger = False if tracking.needs_own_name(self.trainer, name) else None
            self.log(name, value, prog_bar=name == on_the_bar, logger=logger, sync_dist=in_step, reduce_fx="max")
            if logger is False:
                tracking.record_scores(self.trainer, {name: value}, max(self.global_step - 1, 0))


def _as_matrix(rows: Any) -> Tensor:
    if is_path(rows):
        raise DataError(f"this model was trained on a loader's own tensors, so it cannot read '{rows}': give a tensor")
    if is_sparse(rows):
        raise DataError("this model was trained on a loader's own tensors, so it takes no sparse matrix: give a tensor")
    return torch.atleast_2d(rows if isinstance(rows, Tensor) else torch.tensor(np.asarray(rows)))
