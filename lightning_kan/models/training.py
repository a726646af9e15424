"""How a KAN is trained: its limits, optimiser, steps and moving average."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from lightning_kan._core import quiet
from lightning_kan._core.checkpoint import our_entry, stamp
from lightning_kan._core.criteria import criterion_for
from lightning_kan._core.protocols import ranks_keep_in_step
from lightning_kan._lightning import internals, zero
from lightning_kan._lightning.trainer import callbacks_of, has_limit, scores_in_background
from lightning_kan.data import DataError
from lightning_kan.models import gpu, schedule
from lightning_kan.models.averaging import WeightAverage
from lightning_kan.models.defaults import BETAS, MOST_EPOCHS, defaults_for
from lightning_kan.models.module import KANBase
from lightning_kan.models.soap import SOAP, as_adamw


class KANModule(KANBase):
    """What `KANClassifier` and `KANRegressor` share."""

    def __init__(self) -> None:
        super().__init__()
        self._sets_own_limit = False
        self._undo: ExitStack | None = None
        self._average: WeightAverage | None = None
        self._resumed_weights: dict[str, Tensor] | None = None
        self._late_loss: gpu.LateLoss | None = None
        self._graphed: gpu.GraphedLoss | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_undo", "_average", "_late_loss", "_graphed"))

    @abstractmethod
    def _loss(self, outputs: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the loss of the network's outputs (n, members, outputs) for `y` (n, targets)."""

    @abstractmethod
    def _check_targets(self, y: Tensor) -> None:
        """Raise DataError for a value that the model cannot be trained on."""

    @abstractmethod
    def _evaluation_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the loss of what `EvaluationRows` has collected."""

    # Setting up.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        # By the first hook, Lightning has replaced "no limit" with 1,000 epochs and a warning.
        self._sets_own_limit = self._fitting and self.trainer.max_epochs is None and not has_limit(self.trainer)
        if self._sets_own_limit:
            self.trainer.fit_loop.max_epochs = MOST_EPOCHS

    def configure_callbacks(self) -> list[Callback]:
        trainer, added = self.trainer, super().configure_callbacks()
        if self._sets_own_limit and not trainer.early_stopping_callbacks:
            # At the tabular recipe's high rate, much of the gain comes only as the rate falls.
            share = 0.5 if self.hparams["recipe"] == "tabular" else 0.0
            added.append(schedule.DefaultEarlyStopping(criterion_for(self), share))
        if self._fitting and trainer.strategy.root_device.type == "cuda" and not callbacks_of(trainer, gpu.Prefetch):
            added.append(gpu.Prefetch())
        return added

    def setup(self, stage: str) -> None:
        trainer, self._average, self._resumed_weights = self.trainer, None, None
        self.teardown(stage)
        if (table := self._table()) is not None:
            table._suit(self)
        self._give_preprocessing_to_table()
        if stage == TrainerFn.FITTING:
            self._check_it_can_be_trained()
            self._plan_the_fit(table)
            assert self._plan is not None
            if self._sets_own_limit:
                epochs = defaults_for(self._plan, self._batches, trainer.world_size).epochs
                trainer.fit_loop.max_epochs = max(epochs, trainer.min_epochs or 0)
            zero.allow_torch_optimizer(trainer)
            zero.keep_layers_whole(trainer, self)
        self._undo = ExitStack()
        self._undo.enter_context(quiet.ignoring(quiet.FEW_BATCHES, quiet.OWN_EARLY_STOPPING))
        if "16" in str(trainer.precision):
            self._undo.enter_context(internals.batches_unrounded(trainer))

    def teardown(self, stage: str) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo = None

    def _check_it_can_be_trained(self) -> None:
        zero.refuse_split_weights(self)
        for callback in internals.callbacks(self.trainer) if self._plan is None else ():
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                raise ValueError(
                    f"{type(callback).__name__} copies the model before it has been built from the data: leave it out, "
                    "since the tabular recipe averages its own weights"
                )
        if self._plan is None and internals.trains_in_child_processes(self.trainer):
            rank_zero_warn("this strategy leaves your model with no weights: load a checkpoint, or use kan_ps or ddp")

    # Training.

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trainer, plan = self.trainer, self._plan
        assert plan is not None
        rate, decay, tabular = self.hparams["learning_rate"], self.hparams["weight_decay"], plan.columns is not None
        weights, usual = [weight for weight in self.parameters() if weight.requires_grad], self._defaults(plan)
        options: dict[str, Any] = {
            "lr": usual.rate_for(trainer.world_size) if rate is None else rate,
            "betas": BETAS if tabular else (0.9, 0.999),
            "weight_decay": usual.weight_decay if decay is None else decay,
        }
        optimizer: torch.optim.AdamW
        if self._uses_soap:
            in_step = ranks_keep_in_step(trainer) and torch.distributed.is_initialized()
            optimizer = SOAP(weights, **options, agree=partial(torch.distributed.broadcast, src=0) if in_step else None)
        else:
            # Lightning cannot clip for a fused optimiser under mixed precision.
            fused = not (trainer.gradient_clip_val and str(trainer.precision).endswith("mixed"))
            optimizer = torch.optim.AdamW(weights, **options, fused=fused)
        scheduler = schedule.Schedule(optimizer, trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @property
    def _uses_soap(self) -> bool:
        """DeepSpeed steps on flat pieces of the weights, and Apple's GPUs have no eigenvalue solver."""
        wanted = self.hparams["optimizer"] or ("soap" if self.hparams["recipe"] == "tabular" else "adamw")
        return (
            wanted == "soap" and not zero.is_sharded(self.trainer) and self.trainer.strategy.root_device.type != "mps"
        )

    def on_train_start(self) -> None:
        trainer, on_gpu = self.trainer, self.device.type == "cuda"
        # Several workers' weights are an average already, or are split up.
        averaged = self.hparams["recipe"] == "tabular" and trainer.world_size == 1 and not zero.is_sharded(trainer)
        self._average = WeightAverage(self, self._resumed_weights) if averaged else None
        self._late_loss, self._graphed = gpu.LateLoss(trainer) if on_gpu else None, None
        if on_gpu and self.hparams["cuda_graph"]:
            if zero.is_sharded(trainer):
                raise ValueError("DeepSpeed moves the weights between steps, so cuda_graph=True cannot be used with it")
            self._graphed = gpu.GraphedLoss(self._network, self._batch_loss, getattr(trainer, "scaler", None))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, *rest = batch
        if not isinstance(x, Tensor):
            raise DataError("Lightning takes a list for several loaders: give DataLoader(batches, batch_size=None)")
        x = self._as_input(x)
        if x.is_cpu:  # For a GPU, `Prefetch` has done so on the host, where it costs no wait.
            self._check_batch(batch)
        loss = self._batch_loss(self._network(x), *rest) if self._graphed is None else self._graphed(x, *rest)
        if self._late_loss is None:
            internals.log_at_each_step(self, "train/loss", loss, prog_bar=True, batch_size=len(x))
        else:
            internals.log_at_each_step(self, "train/loss", loss, logger=False, batch_size=len(x))
            self._late_loss.add(loss)
        return loss

    def _check_batch(self, batch: Sequence[Tensor]) -> None:
        """Raise DataError if a training batch that is on the host has a target that cannot be trained on."""
        if batch[1].is_cpu:
            self._check_targets(batch[1])

    def _batch_loss(self, outputs: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._loss(self._members(outputs), y if y.ndim == 2 else y[:, None], weights)

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        if self._average is not None:
            self._average.update(self.global_step)

    def _show_average(self, average: bool) -> None:
        if self._average is not None:
            self._average.show(average)

    def on_train_end(self) -> None:
        self._show_average(True)
        if self._late_loss is not None:
            self._late_loss.deliver(wait=True)
        self._average = self._resumed_weights = self._late_loss = self._graphed = None
        if self._derived is not None:
            self._derived.load_tables(self._derived.stored_tables)

    # Where the moving average takes the place of the trained weights.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._average is not None:
            trained = self._average.store(checkpoint["state_dict"])
            if "optimizer_states" in checkpoint:
                stamp(checkpoint, self, unaveraged=trained)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._average, self._resumed_weights = None, our_entry(checkpoint).get("unaveraged")
        if self._fitting and not self._uses_soap and "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = [*map(as_adamw, checkpoint["optimizer_states"])]

    def on_validation_epoch_start(self) -> None:
        self._show_average(True)
        super().on_validation_epoch_start()

    def on_validation_epoch_end(self) -> None:
        self._show_average(False)
        super().on_validation_epoch_end()

    def _measure(self, prefix: str, outputs: Tensor, y: Tensor) -> dict[str, float]:
        metrics = {}
        if not (self._fitting and scores_in_background(self.trainer)):
            if self._fitting and (calibrate := getattr(self, "_calibrate", None)) is not None:
                outputs = calibrate(outputs, y)
            metrics = super()._measure(prefix, outputs, y)
        loss = self._evaluation_loss(outputs.reshape(len(y), -1), y.reshape(len(y), -1))
        return metrics | {f"{prefix}/loss": loss.item()}
