"""The LightningModule that both KANs are: an adapter between a Trainer and `planning.py` and `step.py`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities import AttributeDict, rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kan._core.checkpoint import CheckpointError, our_entry, stamp
from lightning_kan._core.criteria import criterion_for
from lightning_kan._core.hyperparameters import chosen_options, refuse_other_options
from lightning_kan._core.protocols import Calibrated, TableRequest, Task, TunedForWorkers, implements, internal
from lightning_kan._lightning import zero
from lightning_kan._lightning.direct import (
    autocast_type,
    hook_that_may_change_weights,
    may_step_directly,
    step_directly,
)
from lightning_kan._lightning.patches import batches_unrounded
from lightning_kan._lightning.table_model import TableModel
from lightning_kan._lightning.trainer import (
    async_worker,
    background_scoring,
    callbacks,
    callbacks_of,
    ranks_keep_in_step,
    training_loaders,
    trains_in_child_processes,
)
from lightning_kan.data import DataError, TableDataModule
from lightning_kan.models import fused, gpu, published
from lightning_kan.models.defaults import MOST_EPOCHS, defaults_for
from lightning_kan.models.derived import DerivedColumns
from lightning_kan.models.objectives import Objective, by_member
from lightning_kan.models.options import KANOptions
from lightning_kan.models.plan import Plan
from lightning_kan.models.planning import Draft, TrainingData, plan_from_sample
from lightning_kan.models.replay import ReplayedStep, can_replay
from lightning_kan.models.sampling import sample_rows
from lightning_kan.models.schedule import DefaultEarlyStopping, Schedule, doublings_in
from lightning_kan.models.soap import as_adamw
from lightning_kan.models.step import TrainingStep, WeightAverage, as_input, make_optimizer
from lightning_kan.models.tabular import TabularKAN
from lightning_kan.models.target_encoding import recount_tables

_BUILT_WITH = ("num_grids", "dropout")


class KANModule(TableModel, TunedForWorkers):
    """The base of `KANClassifier` and `KANRegressor`.

    The network's shape follows the data, so it exists only from the start of `fit`, or once a checkpoint is loaded.
    """

    task: Task
    _most_epochs = MOST_EPOCHS
    _shape_options: ClassVar[tuple[str, ...]] = ("hidden", "recipe", "members", "num_grids")
    """The options that a checkpoint's weights depend on."""
    _objective: Objective
    _replayed: ReplayedStep | None = None
    _used: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self._options.check()
        self.network: nn.Module | None = None
        self._plan: Plan | None = None
        self._batches: int | None = None
        self._weighted = False
        self._prefetching = ExitStack()
        self._forget_training()

    def _forget_training(self) -> None:
        self._step: TrainingStep | None = None
        self._replayed = None
        self._late_loss: gpu.LateLoss | None = None
        self._unaveraged: dict[str, Tensor] | None = None
        """Where the state dict is a checkpoint's moving average, the weights from which a resume goes on."""

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        return (
            super().__getstate__() | dict.fromkeys(("_step", "_replayed", "_late_loss")) | {"_prefetching": ExitStack()}
        )

    def _catch_up(self) -> None:
        """Bring the weights up to date, for whoever is about to read them."""
        if self._replayed is not None:
            self._replayed.catch_up()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        self._catch_up()
        return super().state_dict(*arguments, **keywords)

    @property
    def _options(self) -> KANOptions:
        return KANOptions.of(self.hparams)

    def _check_is_fitted(self) -> None:
        if self.network is None or self._plan is None:
            raise RuntimeError(f"this {type(self).__name__} has no weights yet: fit it, or use load_from_checkpoint")

    @property
    @internal
    def network_plan(self) -> Plan:
        self._check_is_fitted()
        assert self._plan is not None
        return self._plan

    @property
    def _network(self) -> nn.Module:
        self._check_is_fitted()
        assert self.network is not None
        return self.network

    @property
    def _derived(self) -> DerivedColumns | None:
        return self.network.derive if isinstance(self.network, TabularKAN) else None

    # Predicting.

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` (..., features), as the training loader gave it, to (...) for one output, or (..., outputs)."""
        self._catch_up()
        rows = as_input(network := self._network, self._adopted(x.reshape(-1, x.shape[-1])))
        outputs = self._head(by_member(fused.outputs(network, rows)).mean(1))
        return outputs.reshape(x.shape[:-1] if outputs.shape[1] == 1 else (*x.shape[:-1], outputs.shape[1]))

    def _head(self, outputs: Tensor) -> Tensor:
        return self._objective.in_own_units(outputs)

    def inverse_link(self, outputs: Tensor) -> Tensor:
        return self._objective.inverse_link(outputs)

    # Setting up a fit.

    def table_request(self, *, fitting: bool) -> TableRequest:
        if self.preprocessing is not None:
            return TableRequest(self.task, self.preprocessing.encoding, self.preprocessing, on_device=True)
        if self._plan is not None:
            raise DataError(
                "this model was trained on a loader's own tensors, which a TableDataModule would rescale: "
                "give it a DataLoader, or call predict_proba or predict"
            )
        if self.network is not None:
            return TableRequest(self.task, "raw", on_device=True)
        return TableRequest(self.task, "lookup" if self._options.recipe == "tabular" else "robust", on_device=True)

    @internal
    def start_from_network(self, network: nn.Module) -> None:
        """Have the next fit go on from a FastKAN that was trained elsewhere, and take the options that it settles."""
        settled = published.options_of(network)
        for name, value in chosen_options(type(self), {name: self.hparams[name] for name in settled}).items():
            if value != settled[name]:
                raise ValueError(f"the given FastKAN has {name}={settled[name]!r}, but the model has {value!r}")
        replace(self._options, **settled).check()
        self.hparams.update(settled)
        self.network, self._plan, self.preprocessing = network, None, None

    @property
    def hparams_initial(self) -> Any:
        """What Lightning gives the loggers. An option that follows the data has the value that it took, if known."""
        if self._plan is None:
            return super().hparams_initial
        if self._fitting:
            optimizer, is_soap = self.trainer.optimizers[0], self._optimizer_options.uses_soap
            settings = getattr(optimizer, "optimizer", optimizer).defaults  # DeepSpeed wraps it.
            self._used = {"learning_rate": settings.get("lr"), "weight_decay": settings.get("weight_decay")}
            self._used |= {"hidden": self._plan.widths[1:-1], "members": self._plan.members}
            self._used["optimizer"] = "soap" if is_soap else "adamw"
            self._used["dropout"] = self.network.dropout.p if isinstance(self.network, TabularKAN) else 0.0
        options = {**super().hparams_initial, **self.hparams, **self._used}
        return AttributeDict({name: value for name, value in options.items() if value is not None})

    def configure_callbacks(self) -> list[Callback]:
        added = super().configure_callbacks()
        for earlier in callbacks_of(self.trainer, DefaultEarlyStopping):  # That of this Trainer's last fit.
            earlier.paced &= self._sets_own_limit
        if self._sets_own_limit and not self.trainer.early_stopping_callbacks:
            added.append(DefaultEarlyStopping(criterion_for(self.task), paced=self._options.recipe == "tabular"))
        return added

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._forget_training()
        if stage == TrainerFn.FITTING and self._plan is None and self.network is not None:
            self.start_from_network(self.network)
        trainer, table = self.trainer, self._bind_table(fitting=stage == TrainerFn.FITTING)
        if stage == TrainerFn.FITTING:
            self._check_it_can_be_trained()
            self._plan_the_fit(table)
            self._set_budget()
            zero.allow_torch_optimizer(trainer)
            zero.keep_layers_whole(trainer, self)
        if "16" in str(trainer.precision):
            self._undo.enter_context(batches_unrounded(trainer))

    def _set_budget(self, doublings: int = 0, at_least: int = 0) -> None:
        if self._sets_own_limit:
            epochs = defaults_for(self.network_plan, self._batches, (trainer := self.trainer).world_size).epochs
            trainer.fit_loop.max_epochs = max(max(epochs, trainer.min_epochs or 0) << doublings, at_least)

    def _check_it_can_be_trained(self) -> None:
        zero.refuse_split_weights(self)
        for callback in callbacks(self.trainer) if self._plan is None else ():
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                raise ValueError(
                    f"{type(callback).__name__} copies the model before it has been built from the data: leave it out, "
                    "since the tabular recipe averages its own weights"
                )
        if self._plan is None and trains_in_child_processes(self.trainer):
            rank_zero_warn("this strategy leaves your model with no weights: load a checkpoint, or use kan_ps or ddp")

    def _plan_the_fit(self, table: TableDataModule | None) -> None:
        trainer, sample = self.trainer, sample_rows(self._data.loading)
        # The first rank that has rows speaks for all, so that all build the same network.
        own = (
            [0, 0, 0]
            if sample is None
            else [trainer.world_size - trainer.global_rank, sample.batches or 0, sample.weighted]
        )
        first, batches, weighted = trainer.strategy.reduce(
            torch.tensor(own, device=self.device), reduce_op="max"
        ).tolist()
        if first == 0:
            raise DataError("the training loader gave no rows")
        self._batches, self._weighted, speaker = batches or None, bool(weighted), trainer.world_size - first
        if self._plan is None:
            self.preprocessing = None if table is None else table.preprocessing
            speaks = trainer.global_rank == speaker
            draft = plan_from_sample(sample, self._data, self._options) if speaks and sample is not None else None
            draft = trainer.strategy.broadcast(draft, speaker)
            assert draft is not None
            plan, weights = (
                (draft.plan, None) if self.network is None else published.taken_over(draft.plan, self.network)
            )
            self._build(draft._replace(plan=plan, batches=self._batches))
            if weights is not None:
                self._network.load_state_dict(weights)
        elif sample is not None:
            wanted = self._plan.widths[0], 1 if self._plan.kind == "classes" else self._plan.widths[-1]
            if (given := (self._adopted(sample.x).shape[1], sample.y.shape[1])) != wanted:
                raise DataError(f"the model has (features, targets) = {wanted}, but the data has {given}")
            self._recount()

    @property
    def _data(self) -> TrainingData:
        loading = partial(training_loaders, self.trainer)
        return TrainingData(loading, self.task, self._options.num_classes, self.preprocessing, self._input_dtype)

    def _build(self, draft: Draft) -> None:
        self.network = draft.build(self._options, self.dtype).train(self.training)  # type: ignore[arg-type]
        self._plan, self._objective = draft.plan, draft.objective

    def _recount(self) -> None:
        """Count the target statistics again. A checkpoint lacks the folds' sums, and a warm start has other rows."""
        if (derived := self._derived) is not None:
            device = next(self._network.parameters()).device
            recount_tables(derived.cpu(), self._data.for_statistics(self.network_plan))
            derived.to(device)

    # Training.

    @property
    def _optimizer_options(self) -> KANOptions:
        # DeepSpeed steps on flat pieces of the weights, and Apple's GPUs have no eigenvalue solver.
        no_soap = zero.is_sharded(self.trainer) or self.trainer.strategy.root_device.type == "mps"
        return replace(self._options, optimizer="adamw") if no_soap else self._options

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trainer = self.trainer
        in_step = ranks_keep_in_step(trainer) and torch.distributed.is_initialized()
        optimizer = make_optimizer(
            self.parameters(),
            self._optimizer_options,
            usual := defaults_for(self.network_plan, self._batches),
            trainer.world_size,
            # Lightning cannot clip for a fused optimiser under mixed precision.
            fused=not (trainer.gradient_clip_val and str(trainer.precision).endswith("mixed")),
            agree=partial(torch.distributed.broadcast, src=0) if in_step else None,
        )
        schedule = Schedule(optimizer, trainer, usual if self._options.learning_rate is None else None)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def prefers_server_steps(self, trainer: Any) -> bool:
        if self._options.recipe != "tabular" or not self.automatic_optimization:
            return False
        if (hook := hook_that_may_change_weights(trainer, KANModule)) is not None:
            rank_zero_info(
                f"kan_ps averages the weights, since {hook} may change them. If it does not, "
                'ParameterServerStrategy("gradient") is more accurate.'
            )
        return hook is None

    def start_average(self) -> None:
        self._step = TrainingStep(self._network, self._objective)
        if self._options.recipe == "tabular" and not zero.is_sharded(self.trainer):
            self._step.average = WeightAverage(self, self._unaveraged, self.global_step)

    def on_train_start(self) -> None:
        if async_worker(trainer := self.trainer) is None:
            self.start_average()
        assert self._step is not None
        options = self._options
        if {*self.parameters()} == {*self._network.parameters()} and may_step_directly(trainer, KANModule):
            self._step_directly(self._step)
        if self.device.type == "cuda":
            self._late_loss = gpu.LateLoss(trainer)
            self._undo.callback(self._prefetching.close)
            self._prefetching.enter_context(gpu.prefetching(trainer, self._step.check))
            if options.cuda_graph and zero.is_sharded(trainer):
                raise ValueError("DeepSpeed moves the weights between steps, so cuda_graph=True cannot be used with it")
            if options.cuda_graph:
                self._step.graph = gpu.GraphedLoss(
                    self._network, self._objective.loss, getattr(trainer, "scaler", None)
                )

    def _step_directly(self, step: TrainingStep) -> None:
        steps, kind, products = self._options.graph_steps, self.device.type, autocast_type(self.trainer)
        if (kind == "cuda" if steps is None else steps > 0) and can_replay(self._network):
            self._replayed = ReplayedStep(step, steps, products)
            self._undo.callback(self._replayed.catch_up)
        if self._replayed is not None or (kind, products) == ("cpu", None):
            step_directly(self.trainer, self._take_step, self._catch_up, "train/loss", self._undo)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        batch = x, *_ = self._adopted_batch(batch)
        loss = (self._step or TrainingStep(self._network, self._objective)).loss(batch)
        if self._late_loss is None:
            self._log_each_step("train/loss", loss, prog_bar=True, batch_size=len(x))
        else:
            self._log_each_step("train/loss", loss, logger=False, batch_size=len(x))
            self._late_loss.add(loss)
        return loss

    def _take_step(self, batch: Sequence[Tensor], optimizer: Optimizer, then: Callable[[], None] | None) -> Tensor:
        assert self._step is not None
        return (self._replayed or self._step).take(self._adopted_batch(batch), optimizer, self._steps_of_the_job, then)

    def _adopted_batch(self, batch: Sequence[Tensor]) -> tuple[Tensor, ...]:
        x, *rest = batch
        if not isinstance(x, Tensor):
            raise DataError("Lightning takes a list for several loaders: give DataLoader(batches, batch_size=None)")
        return self._adopted(x), *rest

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        if self._step is not None:
            self._step.finish(self._steps_of_the_job)

    @property
    def _steps_of_the_job(self) -> float:
        return self.global_step if (worker := async_worker(self.trainer)) is None else worker.job_steps()

    def end_average(self) -> None:
        if self._step is not None:
            self._step.finish(self._steps_of_the_job)
        self._show_average(True)

    def _show_average(self, average: bool) -> None:
        self._catch_up()
        if self._step is not None and self._step.average is not None:
            self._step.average.show(average)

    def on_train_end(self) -> None:
        self._show_average(True)
        self._prefetching.close()
        if self._late_loss is not None:
            self._late_loss.deliver(wait=True)
        self._forget_training()
        fused.forget(self._network)
        if self._derived is not None:
            self._derived.load_tables(self._derived.stored_tables)

    # Validating.

    def on_validation_model_zero_grad(self) -> None:
        self._catch_up()
        super().on_validation_model_zero_grad()

    def on_validation_epoch_start(self) -> None:
        self._show_average(True)
        super().on_validation_epoch_start()

    def on_validation_epoch_end(self) -> None:
        self._show_average(False)
        super().on_validation_epoch_end()

    def _measure(self, prefix: str, outputs: Tensor, y: Tensor) -> dict[str, float]:
        metrics = {}
        if not (self._fitting and background_scoring(self.trainer)):
            if self._fitting and implements(module := self, Calibrated):
                outputs = module.refit_calibration(outputs, y)
            metrics = super()._measure(prefix, outputs, y)
        return metrics | {f"{prefix}/loss": self._evaluation_loss(outputs, y)}

    def _evaluation_loss(self, outputs: Tensor, y: Tensor) -> float:
        return self._objective.evaluation_loss(outputs.reshape(len(y), -1), y.reshape(len(y), -1)).item()

    def tie_breaking_loss(self, outputs: Tensor, y: Tensor) -> float:
        return 0.0

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._plan is not None:
            tables = {} if self._derived is None else self._derived.stored_tables
            stamp(checkpoint, self, plan=self._plan.stored(), tables=tables)
            self._store_preprocessing(checkpoint)
        if self._step is not None and self._step.average is not None:
            trained = self._step.average.store(checkpoint["state_dict"])
            if "optimizer_states" in checkpoint:
                stamp(checkpoint, self, unaveraged=trained)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = our_entry(checkpoint)
        if "plan" not in entry or (entry["plan"]["kind"] == "numbers") != (self.task == "regression"):
            raise CheckpointError(f"the checkpoint is not one of a trained {type(self).__name__}")
        plan, built_with = Plan.from_stored(entry["plan"]), (self._plan, *map(self.hparams.get, _BUILT_WITH))
        shape = {name: self.hparams[name] for name in KANModule._shape_options}
        planned = {"hidden": plan.widths[1:-1], "members": plan.members}
        refuse_other_options(type(self), shape, shape | checkpoint.get("hyper_parameters", {}) | planned)
        self._inherit_options(checkpoint, self.hparams.keys() if self._fitting else self._shape_options)
        if built_with != (plan, *map(self.hparams.get, _BUILT_WITH)):
            if zero.is_split(self):
                raise CheckpointError("the checkpoint has other rows or options, from which DeepSpeed cannot resume")
            self._build(Draft(plan, {}, {}, self._batches))
        self._restore_preprocessing(checkpoint)
        if self._derived is not None:
            self._derived.load_tables(entry["tables"])
        self._step, self._unaveraged = None, entry.get("unaveraged")
        if self._fitting:
            if (table := self._bind_table(fitting=True)) is not None:
                self._batches = table.resume_batches(checkpoint) or self._batches
            self._set_budget(doublings_in(checkpoint), at_least=checkpoint.get("epoch", 0))
            zero.keep_layers_whole(self.trainer, self)
            if self.trainer.state.status == TrainerStatus.RUNNING:
                self._recount()
            if not self._optimizer_options.uses_soap and "optimizer_states" in checkpoint:
                checkpoint["optimizer_states"] = [*map(as_adamw, checkpoint["optimizer_states"])]
