"""A KAN's network: planned from the data, built, run and stored."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import Tensor, nn

from lightning_kan._core.checkpoint import CheckpointError, our_entry, stamp
from lightning_kan._core.hyperparameters import chosen_options, inherited_options, refuse_other_options
from lightning_kan._lightning import zero
from lightning_kan._lightning.table_module import TableModel
from lightning_kan.data import DataError, TableDataModule
from lightning_kan.data.encoding.fitting import Encoding
from lightning_kan.kan import FastKAN
from lightning_kan.models.defaults import Defaults, defaults_for
from lightning_kan.models.derived import DerivedColumns
from lightning_kan.models.plan import Kind, Plan
from lightning_kan.models.planning import Draft, draw_plan, with_standardised_targets
from lightning_kan.models.sample import Sample, all_training_rows, sample_training_rows
from lightning_kan.models.statistics import recount_tables
from lightning_kan.models.tabular import TabularKAN

_BUILT_WITH = ("num_grids", "dropout")


class KANBase(TableModel):
    """The network exists from the start of `fit`, or once a checkpoint is loaded, since its shape follows the data."""

    _shape_options: ClassVar[tuple[str, ...]] = ("hidden", "recipe", "members", "num_grids")
    """The options that a checkpoint's weights depend on."""

    def __init__(self) -> None:
        super().__init__()
        self.network: nn.Module | None = None
        self._plan: Plan | None = None
        self._batches: int | None = None
        self._weighted = False

    # What differs between the classifier and the regressor.

    @abstractmethod
    def _read_targets(self, y: Tensor) -> tuple[Kind, Tensor]:
        """Return what a sample's `y` (n, targets) holds, and its float64 value for each output, with NaN for none."""

    @abstractmethod
    def _build_head(self, plan: Plan) -> None:
        """Make whatever follows the network."""

    @abstractmethod
    def _head(self, outputs: Tensor) -> Tensor:
        """Turn the mean of the members (n, outputs) into what `forward` returns."""

    @property
    def _encoding(self) -> Encoding:
        if self.preprocessing is not None:
            return self.preprocessing.encoding
        return "lookup" if self.hparams["recipe"] == "tabular" else "robust"

    # Predicting.

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` (..., features), as the training loader gave it, to (...) for one output, or (..., outputs)."""
        outputs = self._head(self._members(self._network(self._as_input(x.reshape(-1, x.shape[-1])))).mean(1))
        return outputs.reshape(x.shape[:-1] if outputs.shape[1] == 1 else (*x.shape[:-1], outputs.shape[1]))

    def _check_is_fitted(self) -> None:
        if self.network is None:
            raise RuntimeError(f"this {type(self).__name__} has no weights yet: fit it, or use load_from_checkpoint")

    @property
    def _network(self) -> nn.Module:
        self._check_is_fitted()
        assert self.network is not None
        return self.network

    def _as_input(self, x: Tensor) -> Tensor:
        # DeepSpeed changes the weights' type without telling the module.
        x, dtype = self._adopted(x), next(self._network.parameters()).dtype
        # Half precision would round a code or a day.
        return x.to(dtype if self._derived is None else torch.promote_types(dtype, torch.float32))

    @property
    def _derived(self) -> DerivedColumns | None:
        return self.network.derive if isinstance(self.network, TabularKAN) else None

    @staticmethod
    def _members(outputs: Tensor) -> Tensor:
        """Return a network's outputs as (n, members, outputs), in at least float32."""
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return outputs if outputs.ndim == 3 else outputs[:, None]

    # Building.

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
            if (given := (self._adopted(sample.x).shape[1], sample.y.shape[1])) != wanted:
                raise DataError(f"the model has (features, targets) = {wanted}, but the data has {given}")
            self._recount()

    def _build_on_every_rank(self, sample: Sample | None, speaker: int) -> None:
        draft: Draft | None = None
        if sample is not None and self.trainer.global_rank == speaker:
            kind, y = self._read_targets(sample.y)
            draft = draw_plan(
                self._as_planned(sample.x), kind, y, self._training_rows, self.preprocessing, self.hparams
            )
        draft = self.trainer.strategy.broadcast(draft, speaker)
        assert draft is not None
        self._build(draft.plan)
        self._network.load_state_dict(draft.buffers, strict=False)
        if self._derived is not None:
            self._derived.load_tables(draft.tables)

    def _as_planned(self, x: Tensor) -> Tensor:
        """Return x as the network will see it, since rounding can make two values one."""
        return self._adopted(x).to(self._input_dtype)

    def _training_rows(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for x, y, weights in all_training_rows(self.trainer):
            yield self._as_planned(x), self._read_targets(y)[1], weights

    def _recount(self) -> None:
        """A checkpoint lacks the sums by fold, and a warm start may be on other rows."""
        if (derived := self._derived) is not None and self._plan is not None:
            device = next(self._network.parameters()).device
            recount_tables(derived.cpu(), with_standardised_targets(self._training_rows, self._plan))
            derived.to(device)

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
        return defaults_for(plan, self._batches)

    def _give_preprocessing_to_table(self) -> None:
        if self._plan is not None and self.preprocessing is None and self._table() is not None:
            raise DataError(
                "this model was trained on a loader's own tensors, which a TableDataModule would rescale: "
                "give it a DataLoader, or call predict_proba or predict"
            )
        super()._give_preprocessing_to_table()

    # Checkpoints.

    @property
    def _fitting(self) -> bool:
        return self._trainer is not None and self.trainer.state.fn == TrainerFn.FITTING

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._plan is not None:
            tables = {} if self._derived is None else self._derived.stored_tables
            stamp(checkpoint, self, plan=self._plan.stored(), tables=tables)
            self._store_preprocessing(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = our_entry(checkpoint)
        if "plan" not in entry or (entry["plan"]["kind"] == "numbers") != (self.task == "regression"):
            raise CheckpointError(f"the checkpoint is not one of a trained {type(self).__name__}")
        plan, built_with = Plan.from_stored(entry["plan"]), (self._plan, *map(self.hparams.get, _BUILT_WITH))
        self._adopt_options(checkpoint, plan)
        if built_with != (plan, *map(self.hparams.get, _BUILT_WITH)):
            if zero.is_split(self):
                raise CheckpointError("the checkpoint has other rows or options, from which DeepSpeed cannot resume")
            self._build(plan)
        if self._fitting:
            zero.keep_layers_whole(self.trainer, self)
        self._restore_preprocessing(checkpoint)
        if self._derived is not None:
            self._derived.load_tables(entry["tables"])
            if self._fitting and self.trainer.state.status == TrainerStatus.RUNNING:
                self._recount()

    def _adopt_options(self, checkpoint: dict[str, Any], plan: Plan) -> None:
        """Take the options that were left at their defaults: all for a resume, and otherwise those of the shape."""
        shape = {name: self.hparams[name] for name in KANBase._shape_options}
        planned = {"hidden": plan.widths[1:-1], "members": plan.members}
        refuse_other_options(type(self), shape, shape | checkpoint.get("hyper_parameters", {}) | planned)
        inherited = inherited_options(chosen_options(type(self), self.hparams), checkpoint)
        names = self.hparams.keys() if self._fitting else self._shape_options
        self.hparams.update({name: inherited[name] for name in names if name in inherited})
