"""What `KANClassifier` and `KANRegressor` share: being built from the data, trained, scored and stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lightning_kan import _private, sharded
from lightning_kan.checkpoints import CheckpointError, our_entry, stamp
from lightning_kan.criteria import criterion_for, one_against_rest
from lightning_kan.data import DataError, Preprocessing, TableDataModule
from lightning_kan.data.labels import Task
from lightning_kan.evaluation import EvaluationRows, log_on_every_rank
from lightning_kan.kan import FastKAN
from lightning_kan.models import gpu, schedule
from lightning_kan.models.averaging import WeightAverage
from lightning_kan.models.defaults import MOST_EPOCHS, Defaults, defaults_for, draw_plan
from lightning_kan.models.plan import Kind, Plan
from lightning_kan.models.sample import Sample, sample_training_rows
from lightning_kan.models.tabular import TabularKAN
from lightning_kan.options import chosen_options
from lightning_kan.rows import Rows

Method = TypeVar("Method", bound=Callable[..., Any])

_PREDICTION_ROWS = 4096


def _replaced_by_background_score(validation_step: Method) -> Method:
    """Tell the background callback that, with it, a fit need not run this method."""
    vars(validation_step)["_replaced_by_background_score"] = True
    return validation_step


class KANModule(LightningModule, ABC):
    """The network exists from the start of `fit`, or once a checkpoint is loaded, since its shape follows the data."""

    task: ClassVar[Task]
    _shape_options: ClassVar[tuple[str, ...]] = ("hidden", "recipe", "members", "num_grids")
    """The options that a checkpoint's weights depend on."""

    def __init__(self) -> None:
        super().__init__()
        self.network: nn.Module | None = None
        self._plan: Plan | None = None
        self.preprocessing: Preprocessing | None = None
        """How a table's columns become `x`, if the model was trained from a `TableDataModule`."""
        self._evaluated = EvaluationRows()
        self._fitting = self._sets_own_limit = self._weighted = False
        self._batches: int | None = None
        self._undo: ExitStack | None = None
        self._average: WeightAverage | None = None
        self._resumed_weights: dict[str, Tensor] | None = None
        self._late_loss: gpu.LateLoss | None = None
        self._graphed: gpu.GraphedLoss | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_undo", "_average", "_late_loss", "_graphed"))

    # What differs between the two.

    @abstractmethod
    def _read_targets(self, y: Tensor) -> tuple[Kind, Tensor]:
        """Return what a sample's `y` (n, targets) holds, and its float64 value for each output, with NaN for none."""

    @abstractmethod
    def _starting_outputs(self, plan: Plan) -> Tensor:
        """Return the network's outputs that are best with no look at the features."""

    @abstractmethod
    def _build_head(self, plan: Plan) -> None:
        """Make whatever follows the network."""

    @abstractmethod
    def _head(self, outputs: Tensor) -> Tensor:
        """Turn the mean of the members (n, outputs) into what `forward` returns."""

    @abstractmethod
    def _loss(self, outputs: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the loss of the network's outputs (n, members, outputs) for `y` (n, targets)."""

    @abstractmethod
    def _check_targets(self, y: Tensor) -> None:
        """Raise DataError for a value that the model cannot be trained on."""

    @abstractmethod
    def _evaluation_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the loss of what `EvaluationRows` has collected."""

    @abstractmethod
    def _respond(self, outputs: Tensor) -> Tensor:
        """Turn what `forward` returns into what the user gets: probabilities, or numbers."""

    # Options.

    def _adopt_options(self, checkpoint: dict[str, Any]) -> None:
        """Take from a checkpoint the options that were left at their defaults: all for a resume, else the shape's."""
        stored, chosen = checkpoint.get("hyper_parameters", {}), chosen_options(type(self), self.hparams)
        names = self.hparams.keys() - {"backend", "cuda_graph"} if self._fitting else self._shape_options
        self.hparams.update({name: stored[name] for name in names if name in stored and name not in chosen})

    # Predicting.

    @property
    def output_names(self) -> list[str] | None:
        """The targets or classes, in the order of the outputs, if the model was trained from a table."""
        return None if self.preprocessing is None else self.preprocessing.output_names

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` (..., features), as the training loader gave it, to (...) for one output, or (..., outputs)."""
        outputs = self._head(self._members(self._network(self._as_input(x.reshape(-1, x.shape[-1])))).mean(1))
        return outputs.reshape(x.shape[:-1] if outputs.shape[1] == 1 else (*x.shape[:-1], outputs.shape[1]))

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Respond to `x` or `(x, y)`, in float64 so that confident probabilities do not round into ties."""
        return self._respond(self(batch if isinstance(batch, Tensor) else batch[0]).cpu().double())

    @torch.no_grad()
    def _predict(self, rows: Any) -> Tensor:
        fitted, training = self.preprocessing, self.training
        chunks = [_as_matrix(rows)] if fitted is None else fitted.transform_chunks(fitted.open(rows))
        try:
            scores = Rows()
            for part in (part for x in chunks for part in x.split(_PREDICTION_ROWS)):
                scores.add(self.eval().predict_step(part.to(self.device, self.dtype)))
            return scores.all().clone()
        finally:
            self.train(training)

    @property
    def _network(self) -> nn.Module:
        if self.network is None:
            raise RuntimeError(f"this {type(self).__name__} has no weights yet: fit it, or use load_from_checkpoint")
        return self.network

    def _as_input(self, x: Tensor) -> Tensor:
        # DeepSpeed changes the weights' type without telling the module.
        return x.to(next(self._network.parameters()).dtype)

    @staticmethod
    def _members(outputs: Tensor) -> Tensor:
        """Return a network's outputs as (n, members, outputs), in at least float32."""
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return outputs if outputs.ndim == 3 else outputs[:, None]

    # Building.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        # By the first hook, Lightning has replaced "no limit" with 1,000 epochs and a warning.
        self._fitting = trainer is not None and trainer.state.fn == TrainerFn.FITTING
        self._sets_own_limit = trainer is not None and self._fitting and schedule.has_no_limit(trainer)
        if trainer is not None and self._sets_own_limit:
            trainer.fit_loop.max_epochs = MOST_EPOCHS

    def configure_callbacks(self) -> list[Callback]:
        trainer, added = self.trainer, list[Callback]()
        if self._sets_own_limit and not trainer.early_stopping_callbacks:
            # At the tabular recipe's high rate, much of the gain comes only as the rate falls.
            share = 0.5 if self.hparams["recipe"] == "tabular" else 0.0
            added.append(schedule.DefaultEarlyStopping(criterion_for(self), share))
        prefetches = any(isinstance(callback, gpu.Prefetch) for callback in _private.callbacks(trainer))
        if self._fitting and trainer.strategy.root_device.type == "cuda" and not prefetches:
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
        if "16" in str(trainer.precision):
            self._undo = ExitStack()
            self._undo.enter_context(_private.batches_unrounded(trainer))

    def teardown(self, stage: str) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo = None

    def _check_it_can_be_trained(self) -> None:
        sharded.refuse_split_weights(self)
        for callback in _private.callbacks(self.trainer) if self._plan is None else ():
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                raise ValueError(
                    f"{type(callback).__name__} copies the model before it has been built from the data: leave it out, "
                    "since the tabular recipe averages its own weights"
                )
        if self._plan is None and _private.trains_in_child_processes(self.trainer):
            rank_zero_warn("this strategy leaves your model with no weights: load a checkpoint, or use kan_ps or ddp")

    def _plan_the_fit(self, table: TableDataModule | None) -> None:
        trainer, sample = self.trainer, sample_training_rows(self.trainer)
        # The first rank that has rows speaks for all, so that all build the same network.
        precedence = trainer.world_size - trainer.global_rank
        own = [0, 0, 0] if sample is None else [precedence, sample.batches or 0, sample.weighted]
        agreed = trainer.strategy.reduce(torch.tensor(own, device=self.device), reduce_op="max")
        first, batches, weighted = agreed.tolist()
        if first == 0:
            raise DataError("the training loader gave no rows")
        self._batches, self._weighted = batches or None, bool(weighted)
        if self._plan is None:
            self.preprocessing = None if table is None else table.preprocessing
            self._build_on_every_rank(sample, trainer.world_size - first)
        elif sample is not None:
            wanted = self._plan.widths[0], 1 if self._plan.kind == "classes" else self._plan.widths[-1]
            if (given := (sample.x.shape[1], sample.y.shape[1])) != wanted:
                raise DataError(f"the model has (features, targets) = {wanted}, but the data has {given}")
        assert self._plan is not None
        if self._sets_own_limit:
            trainer.fit_loop.max_epochs = max(self._defaults(self._plan).epochs, trainer.min_epochs or 0)
        sharded.allow_torch_optimizer(trainer)
        sharded.keep_layers_whole(trainer, self)

    def _build_on_every_rank(self, sample: Sample | None, speaker: int) -> None:
        news = None
        if sample is not None and self.trainer.global_rank == speaker:
            # As the network will see them, since rounding can make two values one.
            x = sample.x.to(torch.float64 if self.dtype == torch.float64 else torch.float32)
            self._build(plan := draw_plan(x, *self._read_targets(sample.y), self._batches, self.hparams))
            if isinstance(self.network, TabularKAN):
                self.network.fit_to(sample.x, self._starting_outputs(plan))
            news = plan, dict(self._network.named_buffers())
        plan, buffers = self.trainer.strategy.broadcast(news, speaker)
        if news is None:
            self._build(plan)
            self._network.load_state_dict(buffers, strict=False)

    def _build(self, plan: Plan) -> None:
        options = self.hparams
        network: nn.Module
        if plan.columns is None:
            network = FastKAN(plan.widths, num_grids=options["num_grids"], backend=options["backend"])
        else:
            dropout = self._defaults(plan).dropout if options["dropout"] is None else options["dropout"]
            network = TabularKAN(plan, num_grids=options["num_grids"], dropout=dropout, backend=options["backend"])
        self.network, self._plan = network.to(self.dtype).train(self.training), plan
        self._build_head(plan)

    def _defaults(self, plan: Plan) -> Defaults:
        return defaults_for(plan.kind, plan.widths[-1], plan.columns, self._batches)

    def _table(self) -> TableDataModule | None:
        table = _private.datamodule(self)
        return table if isinstance(table, TableDataModule) else None

    def _give_preprocessing_to_table(self) -> None:
        if (table := self._table()) is None or self._plan is None:
            return
        if self.preprocessing is None:
            raise DataError(
                "this model was trained on a loader's own tensors, which a TableDataModule would rescale: "
                "give it a DataLoader, or call predict_proba or predict"
            )
        table.preprocessing = self.preprocessing

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._plan is not None:
            preprocessing = None if self.preprocessing is None else self.preprocessing.state_dict()
            stamp(checkpoint, self, plan=self._plan.stored(), preprocessing=preprocessing)
        if self._average is not None:
            trained = self._average.store(checkpoint["state_dict"])
            if "optimizer_states" in checkpoint:
                stamp(checkpoint, self, unaveraged=trained)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = our_entry(checkpoint)
        if "plan" not in entry or (entry["plan"]["kind"] == "numbers") != (self.task == "regression"):
            raise CheckpointError(f"the checkpoint is not one of a trained {type(self).__name__}")
        plan = Plan.from_stored(entry["plan"])
        stored = {**checkpoint.get("hyper_parameters", {}), "hidden": plan.widths[1:-1], "members": plan.members}
        for name, value in chosen_options(
            type(self), {name: self.hparams[name] for name in KANModule._shape_options}
        ).items():
            if stored.get(name, value) != value:
                raise CheckpointError(f"the checkpoint has {name}={stored[name]!r}, but the model has {value!r}")
        built_with = self._plan, self.hparams["num_grids"], self.hparams["dropout"]
        self._adopt_options(checkpoint)
        if built_with != (plan, self.hparams["num_grids"], self.hparams["dropout"]):
            if sharded.is_split(self):
                raise CheckpointError("the checkpoint has other rows or options, from which DeepSpeed cannot resume")
            self._build(plan)
        self._average, self._resumed_weights = None, entry.get("unaveraged")
        if self._fitting:
            sharded.keep_layers_whole(self.trainer, self)
        state = entry["preprocessing"]
        self.preprocessing = None if state is None else Preprocessing.from_state_dict(state)
        self._give_preprocessing_to_table()

    # Training.

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trainer, plan = self.trainer, self._plan
        assert plan is not None
        rate, decay, tabular = self.hparams["learning_rate"], self.hparams["weight_decay"], plan.columns is not None
        optimizer = torch.optim.AdamW(
            [parameter for parameter in self.parameters() if parameter.requires_grad],
            lr=self._defaults(plan).rate * math.sqrt(trainer.world_size) if rate is None else rate,
            betas=(0.9, 0.95 if tabular else 0.999),
            weight_decay=self._defaults(plan).weight_decay if decay is None else decay,
            # Lightning cannot clip for a fused optimiser under mixed precision.
            fused=not (trainer.gradient_clip_val and str(trainer.precision).endswith("mixed")),
        )
        scheduler = schedule.Schedule(optimizer, trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        trainer, on_gpu = self.trainer, self.device.type == "cuda"
        # Several workers' weights are an average already, or are split up.
        averaged = self.hparams["recipe"] == "tabular" and trainer.world_size == 1 and not sharded.is_sharded(trainer)
        self._average = WeightAverage(self, self._resumed_weights) if averaged else None
        self._late_loss, self._graphed = gpu.LateLoss(trainer) if on_gpu else None, None
        if on_gpu and self.hparams["cuda_graph"]:
            if sharded.is_sharded(trainer):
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
            self.log("train/loss", loss, prog_bar=True, batch_size=len(x))
        else:
            self.log("train/loss", loss, logger=False, batch_size=len(x))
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

    # Evaluation.

    @_replaced_by_background_score
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluated.add(*one_against_rest(self(batch[0]), batch[1]))

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._evaluated.add(*one_against_rest(self(batch[0]), batch[1]))

    def on_validation_epoch_start(self) -> None:
        self._show_average(True)
        self._evaluated = EvaluationRows()

    def on_test_epoch_start(self) -> None:
        self._evaluated = EvaluationRows()

    def on_validation_epoch_end(self) -> None:
        self._show_average(False)
        self._log_evaluation("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test", self.trainer.test_dataloaders)

    def _log_evaluation(self, prefix: str, loader: Any) -> None:
        if (rows := self._evaluated.take(self, loader)) is None:
            return
        (outputs, y), criterion, metrics = rows, criterion_for(self), {}
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        if not (fitting and any(hasattr(each, "_scores_in_background") for each in _private.callbacks(self.trainer))):
            if fitting and (calibrate := getattr(self, "_calibrate", None)) is not None:
                outputs = calibrate(outputs, y)
            metrics = criterion.measure(prefix, outputs, y, self.output_names)
        metrics[f"{prefix}/loss"] = self._evaluation_loss(outputs.reshape(len(y), -1), y.reshape(len(y), -1)).item()
        log_on_every_rank(self, metrics, on_the_bar=f"{prefix}/{criterion.name}")


def _as_matrix(rows: Any) -> Tensor:
    return torch.atleast_2d(rows if isinstance(rows, Tensor) else torch.tensor(np.asarray(rows)))
