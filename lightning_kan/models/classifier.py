"""`KANClassifier`."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lightning_kan import _private
from lightning_kan.checkpoints import CheckpointError, our_entry, stamp
from lightning_kan.data import DataError, Preprocessing, TableDataModule
from lightning_kan.kan import FastKAN
from lightning_kan.models import schedule
from lightning_kan.models.evaluation import EvaluationRows
from lightning_kan.models.loss import masked_loss
from lightning_kan.models.sample import Sample, sample_training_rows
from lightning_kan.models.tabular import TabularKAN
from lightning_kan.rows import Rows

Method = TypeVar("Method", bound=Callable[..., Any])

_PREDICTION_ROWS = 4096


def _replaced_by_background_aupr(validation_step: Method) -> Method:
    """Tell `BackgroundAUPR` that, with it, a fit need not run this method."""
    vars(validation_step)["replaced_by_background_aupr"] = True
    return validation_step


class KANClassifier(LightningModule):
    """A Gaussian-basis KAN for binary and multi-label targets.

    It trains on batches `(x, y)`: `x` shaped (n, features), and `y` (n) or (n, labels), holding 0, 1, or NaN for a
    label that is masked. A third tensor (n) weights the rows.

    The input and output widths come from the data, so the network exists from the start of
    `fit`, or once a checkpoint is loaded. With no limit on the Trainer, it stops by itself.

    Args:
        hidden: The hidden widths.
        recipe: "tabular" scales each feature on its own. "fastkan" is the published network, unchanged.
        num_grids: Gaussians for each input of each layer.
        lr: AdamW's peak rate. By default 0.001, scaled up with the number of workers.
        weight_decay: AdamW's weight decay.
        dropout: The share of hidden units dropped, in the "tabular" recipe.
        backend: The kernel: "auto", "plain" or "cpu".
    """

    shape_options = ("hidden", "recipe", "num_grids")
    """The options that a checkpoint's weights depend on."""

    def __init__(
        self,
        hidden: Sequence[int] = (64,),
        recipe: Literal["tabular", "fastkan"] = "tabular",
        *,
        num_grids: int = 8,
        lr: float | None = None,
        weight_decay: float = 0.01,
        dropout: float = 0.1,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(hidden, Sequence) or not all(isinstance(width, int) and width > 0 for width in hidden):
            raise ValueError(f"hidden must be a list of positive widths, such as [64]; got {hidden!r}")
        if recipe not in ("tabular", "fastkan"):
            raise ValueError(f"recipe must be 'tabular' or 'fastkan'; got {recipe!r}")
        if lr is not None and not 0 <= lr < math.inf:
            raise ValueError(f"lr must be finite and not negative; got {lr}")
        if not 0 <= weight_decay < math.inf:
            raise ValueError(f"weight_decay must be finite and not negative; got {weight_decay}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and less than 1; got {dropout}")
        hidden = list(hidden)
        self.save_hyperparameters()
        with torch.random.fork_rng(devices=[]):
            FastKAN([3, 1], num_grids=num_grids, backend=backend)  # Refuses a bad option now rather than in `fit`.
        self.network: nn.Module | None = None
        self.preprocessing: Preprocessing | None = None
        """How a table's columns become `x`, if the model was trained from a `TableDataModule`."""
        self._widths: tuple[int, int] | None = None
        self._evaluated = EvaluationRows()
        self._fitting = self._sets_own_limit = False

    @property
    def target_names(self) -> list[str] | None:
        return None if self.preprocessing is None else self.preprocessing.target_names

    def forward(self, x: Tensor) -> Tensor:
        """Return logits shaped (n), or (n, labels) for several, from `x` as the training loader gave it."""
        if self.network is None:
            raise RuntimeError("this KANClassifier has no weights yet: fit it, or use load_from_checkpoint")
        logits: Tensor = self.network(x.to(self.dtype))
        return logits.squeeze(-1)

    @torch.no_grad()
    def predict_proba(self, rows: Any) -> Tensor:
        """Return float64 probabilities, shaped (n) or (n, labels), for rows in the form that the model was trained on.

        After training on a `TableDataModule`, that is a file, a frame or an array, and it is preprocessed here.
        """
        fitted, training = self.preprocessing, self.training
        chunks = [torch.as_tensor(rows)] if fitted is None else fitted.transform_chunks(fitted.open(rows))
        try:
            scores = Rows()
            for part in (part for x in chunks for part in x.split(_PREDICTION_ROWS)):
                scores.add(self.eval().predict_step(part.to(self.device)))
            return scores.all().clone()
        finally:
            self.train(training)

    # Building.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        # By the first hook, Lightning has replaced "no limit" with 1,000 epochs and a warning.
        self._fitting = trainer is not None and trainer.state.fn == TrainerFn.FITTING
        self._sets_own_limit = trainer is not None and self._fitting and schedule.has_no_limit(trainer)
        if trainer is not None and self._sets_own_limit:
            trainer.fit_loop.max_epochs = schedule.MOST_EPOCHS

    def configure_callbacks(self) -> list[Callback]:
        stops_early = self._sets_own_limit and not self.trainer.early_stopping_callbacks
        return [schedule.default_early_stopping()] if stops_early else []

    def setup(self, stage: str) -> None:
        self._give_preprocessing_to_table()
        if stage != TrainerFn.FITTING:
            return
        table = self._table()
        sample = sample_training_rows(self.trainer)
        # A rank whose own loader is empty learns the widths from the others.
        sizes = [0, 0, 0] if sample is None else [sample.x.shape[1], sample.y.shape[1], sample.batches or 0]
        agreed = self.trainer.strategy.reduce(torch.tensor(sizes, device=self.device), reduce_op="max")
        inputs, labels, batches = agreed.tolist()
        if inputs == 0:
            raise DataError("the training loader gave no rows")
        if self._sets_own_limit:
            self.trainer.fit_loop.max_epochs = schedule.default_epochs(self.trainer, batches)
        if self._widths is None:
            self.preprocessing = None if table is None else table.preprocessing
            self._build(inputs, labels, sample)
        elif self._widths != (inputs, labels):
            raise DataError(f"the model has (features, labels) = {self._widths}, but the data has {(inputs, labels)}")

    def _build(self, inputs: int, labels: int, sample: Sample | None = None) -> None:
        options = self.hparams
        widths = [inputs, *options["hidden"], labels]
        network: nn.Module
        if options["recipe"] == "fastkan":
            network = FastKAN(widths, num_grids=options["num_grids"], backend=options["backend"])
        else:
            network = TabularKAN(
                widths, num_grids=options["num_grids"], dropout=options["dropout"], backend=options["backend"]
            )
            if sample is not None:
                network.start_at_rates(sample.y)
                if self.preprocessing is None:
                    network.standardise_like(sample.x)
                network.centre_like(sample.x)
        self.network, self._widths = network.type(self.dtype).train(self.training), (inputs, labels)

    def _table(self) -> TableDataModule | None:
        table = _private.datamodule(self)
        return table if isinstance(table, TableDataModule) else None

    def _give_preprocessing_to_table(self) -> None:
        if (table := self._table()) is None or self._widths is None:
            return
        if self.preprocessing is None:
            raise DataError(
                "this model was trained on a loader's own tensors, which a TableDataModule would rescale: "
                "give it a DataLoader, or call predict_proba"
            )
        table.preprocessing = self.preprocessing

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._widths is not None:
            preprocessing = None if self.preprocessing is None else self.preprocessing.state_dict()
            stamp(checkpoint, self, inputs=self._widths[0], labels=self._widths[1], preprocessing=preprocessing)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = our_entry(checkpoint)
        if "inputs" not in entry:
            raise CheckpointError("the checkpoint is not one of a trained KANClassifier")
        for name in self.shape_options:
            stored = checkpoint.get("hyper_parameters", {}).get(name, self.hparams[name])
            if stored != self.hparams[name]:
                raise CheckpointError(f"the checkpoint has {name}={stored!r}, but the model has {self.hparams[name]!r}")
        defaults = inspect.signature(KANClassifier).parameters
        for name in ("lr", "weight_decay") if self._fitting else ():  # Unless these are given, a resume keeps them.
            if self.hparams[name] == defaults[name].default:
                self.hparams[name] = checkpoint.get("hyper_parameters", {}).get(name, self.hparams[name])
        if self._widths != (entry["inputs"], entry["labels"]):
            self._build(entry["inputs"], entry["labels"])
        state = entry["preprocessing"]
        self.preprocessing = None if state is None else Preprocessing.from_state_dict(state)
        self._give_preprocessing_to_table()

    # Training.

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trainer = self.trainer
        if (rate := self.hparams["lr"]) is None:
            rate = schedule.default_rate(trainer, centred=self.hparams["recipe"] == "tabular")
        optimizer = torch.optim.AdamW(
            [parameter for parameter in self.parameters() if parameter.requires_grad],
            lr=rate,
            weight_decay=self.hparams["weight_decay"],
            # Lightning cannot clip for a fused optimiser under mixed precision.
            fused=not (trainer.gradient_clip_val and str(trainer.precision).endswith("mixed")),
        )
        scheduler = schedule.Schedule(optimizer, trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, y, *weights = batch
        loss = masked_loss(self(x), y, *weights)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(x))
        return loss

    # Evaluation.

    @_replaced_by_background_aupr
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluated.add(self(batch[0]), batch[1])

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluated.add(self(batch[0]), batch[1])

    def on_validation_epoch_start(self) -> None:
        self._evaluated = EvaluationRows()

    def on_test_epoch_start(self) -> None:
        self._evaluated = EvaluationRows()

    def on_validation_epoch_end(self) -> None:
        self._evaluated.log(self, "val", self.trainer.val_dataloaders, self.target_names)

    def on_test_epoch_end(self) -> None:
        self._evaluated.log(self, "test", self.trainer.test_dataloaders, self.target_names)

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return probabilities for `x` or `(x, y)`, in float64 so that confident scores do not round into ties."""
        logits: Tensor = self(batch if isinstance(batch, Tensor) else batch[0])
        return logits.cpu().double().sigmoid()
