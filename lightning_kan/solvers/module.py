"""The LightningModule that every solver is."""

import os
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import pyarrow as pa
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from lightning_kan._core import quiet
from lightning_kan._core.checkpoint import CheckpointError, our_entry, stamp
from lightning_kan._core.history import PREFIX, Record
from lightning_kan._core.hyperparameters import (
    MACHINE_OPTIONS,
    as_builtins,
    chosen_options,
    inherited_options,
    refuse_other_options,
)
from lightning_kan._lightning import internals
from lightning_kan._lightning.module import StoredModule
from lightning_kan._lightning.trainer import callbacks_of, has_limit
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.memory import own_share, parse_bytes, shared_bytes
from lightning_kan.matrix.planner import MemoryPlan, Problem, make_plan
from lightning_kan.solvers import checks
from lightning_kan.solvers.driver import Effort, Endless, Loop, Stopping, counts_epochs
from lightning_kan.solvers.engine import Engine, Job, Size, State

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Solver(StoredModule):
    """A thin module over an `Engine`, which holds each rank's share for the length of a fit.

    After a fit, rank 0's module holds the whole result on the host. A fit starts afresh unless it is given `ckpt_path`,
    or continues on the same Trainer. A subclass's constructor takes `tolerance`, `memory` and `memory_slack`, and its
    arguments become the `hparams`.

    Attributes:
        memory_plan: This rank's plan in the last fit.
    """

    _keeps_ranks_in_step = True
    data_class: ClassVar[type[LightningDataModule]]
    budget: ClassVar[int] = 1000
    """The most steps, where the Trainer sets no limit."""
    shrinkable: ClassVar[str | None] = None
    """The option to lower when memory is short."""
    _plans_on_host: ClassVar[bool] = False
    """Whether its memory is the host's on any device."""
    _free_on_resume: ClassVar[frozenset[str]] = MACHINE_OPTIONS | {"tolerance", "patience"}

    def __init__(self) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(as_builtins(dict(self.hparams)))
        if missing := [name for name in ("tolerance", "memory", "memory_slack") if name not in self.hparams]:
            raise TypeError(f"the constructor of {type(self).__name__} must take {', '.join(missing)}")
        checks.amounts(self.hparams, "tolerance")
        if not 0 < self.hparams["memory_slack"] <= 1:
            raise ValueError(f"memory_slack must be above 0 and at most 1; got {self.hparams['memory_slack']}")
        if self.hparams["memory"] is not None:
            parse_bytes(self.hparams["memory"])
        self.automatic_optimization = False
        self._effort: Effort | None = None
        self.memory_plan: MemoryPlan | None = None
        self._stored: State = {}
        self._loop: Loop | None = None
        self._undo: ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loop": None, "_undo": None}

    # What each solver has of its own.

    @staticmethod
    @abstractmethod
    def engine_class() -> type[Engine]:
        """Import and return the engine. Its constructor takes the data module and a `Job`."""

    def _open(self, given: Any) -> Any:
        """Return what the engine reads, given what was passed to `fit`. It is called on every rank."""
        if isinstance(given, self.data_class):
            return given
        if given is None or isinstance(given, LightningModule | LightningDataModule | DataLoader):
            got = "no data" if given is None or given is self else f"a {type(given).__name__}"
            raise ValueError(f"{type(self).__name__} takes a {self.data_class.__name__}, but fit was given {got}")
        return self.data_class(given)

    def results(self) -> dict[str, Any]:
        """Return what a run writes beside the checkpoint, by file name: tensors, Arrow tables or text."""
        return {}

    def pictures(self) -> dict[str, "Figure"]:
        """Return the pictures of the result, by name. This loads matplotlib."""
        from lightning_kan.solvers import figures

        return {"objective": figures.by_step(self._record.objectives, "objective", type(self).__name__)}

    def predictions(self, data: Any) -> Iterator[pa.Table]:
        """Yield a row for each row of a data module, in order, as the program's `predict` writes them."""
        raise ValueError(f"{type(self).__name__} has nothing to predict: its result is in the run folder")

    def assess(self, data: Any, part: str) -> dict[str, float]:
        """Return figures for the rows marked "val" or "test", or for all rows if none is marked."""
        raise ValueError(f"{type(self).__name__} has no {part} score: its objective is in the run's summary.json")

    def findings(self) -> dict[str, float]:
        """Return what a run's summary says beyond the objective."""
        return {}

    def _stopping(self) -> Stopping:
        return Stopping(self.budget, None if has_limit(self.trainer) else self.hparams.get("patience"))

    # The result.

    @property
    def fitted(self) -> State:
        """The whole state. During a fit it is gathered, so every rank must ask, and only rank 0's is whole."""
        if self._loop is not None:
            return self._loop.state()
        self._check_is_fitted()
        return self._stored

    def _check_is_fitted(self) -> None:
        if self._loop is None and not self._stored:
            raise RuntimeError(
                f"this {type(self).__name__} has no result: fit it, or use load_from_checkpoint. Only rank 0 keeps one."
            )

    @property
    def _record(self) -> Record:
        return Record.from_state(self.fitted) if self._loop is None else self._loop.record

    @property
    def objective(self) -> float:
        return self._record.objective

    @property
    def history(self) -> list[float]:
        """The objective after each step."""
        return list(self._record.objectives)

    @property
    def converged(self) -> bool:
        return self._record.ended_well

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        destination = OrderedDict() if destination is None else destination
        state = self._stored if self._loop is None else self.fitted
        destination.update((prefix + name, value) for name, value in state.items())
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if state_dict and f"{PREFIX}objectives" not in state_dict:
            raise CheckpointError(f"this is not the state of a {type(self).__name__}")
        self._stored = {name: value.cpu() for name, value in state_dict.items()}
        return _Keys([], [])

    # Memory.

    def _problem(self, size: Size) -> Problem:
        needs, setting = self.engine_class().needs, self.shrinkable
        value = self.hparams[setting] if setting else 1

        def needs_with(ranks: int, value: int) -> Any:
            return needs(size, ranks, dict(self.hparams) | ({setting: value} if setting else {}))

        return Problem(type(self).__name__, needs_with, setting, value)

    def plan(
        self,
        shape: tuple[int, int],
        *,
        entries: int | None = None,
        dtype: torch.dtype = torch.float32,
        devices: int = 1,
        accelerator: str = "cpu",
    ) -> MemoryPlan:
        """Return each rank's plan for data of this shape, without reading or allocating anything.

        The budget is the option `memory`, or else what is free here now: on the first GPU, or on the host, shared by
        all ranks. `entries` is for sparse data. Raises `MemoryPlanError`, which names what would fit, if it does not.
        """
        asked = {"rows": shape[0], "columns": shape[1], "devices": devices, "accelerator": accelerator}
        checks.whole_numbers(as_builtins(asked), "rows", "columns", "devices")
        checks.choice(asked, "accelerator", "cpu", "cuda", "gpu")
        on_host = accelerator == "cpu" or self._plans_on_host
        if (given := self.hparams["memory"]) is not None:
            budget = parse_bytes(given)
        elif on_host or torch.cuda.is_available():
            device = torch.device("cpu" if on_host else "cuda:0")
            budget = int(self.hparams["memory_slack"] * own_share(device, shared_bytes(device) / (devices**on_host)))
        else:
            raise ValueError("there is no GPU here to measure: give the option memory, such as '16GB'")
        return make_plan(self._problem(Size(*shape, entries, dtype.itemsize, on_host=on_host)), devices, budget)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, self, solver=self._kind())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if our_entry(checkpoint).get("solver") != self._kind():
            held = our_entry(checkpoint).get("class", "an unknown class").rpartition(".")[2]
            raise CheckpointError(f"the checkpoint holds {held}, not {type(self).__name__}")
        fixed = {name: value for name, value in self.hparams.items() if name not in self._free_on_resume}
        refuse_other_options(type(self), fixed, checkpoint.get("hyper_parameters", {}))
        self.hparams.update(inherited_options(chosen_options(type(self), self.hparams), checkpoint))
        checkpoint.pop("loops", None)  # The record has the step, and whether steps are epochs may have changed.

    def _kind(self) -> str:
        """Return the name of the class that has the engine, so that its subclasses share its checkpoints."""
        return next(kind for kind in type(self).__mro__ if "engine_class" in vars(kind)).__name__

    # The fit.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is None or trainer.state.fn != TrainerFn.FITTING:
            return
        if not (isinstance(trainer.strategy, SingleDeviceStrategy) or hasattr(trainer.strategy, "communicator")):
            raise ValueError(
                f"{type(self).__name__} shards its own state, which {type(trainer.strategy).__name__} cannot: "
                'use strategy="kan_ps", or one device'
            )
        # By the first hook, Lightning has replaced "no limit" with 1,000 epochs and a warning.
        if trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = -1

    def configure_optimizers(self) -> Any:
        return []

    def setup(self, stage: str) -> None:
        if stage != TrainerFn.FITTING:
            return
        trainer, self._undo = self.trainer, ExitStack()
        if trainer.precision not in ("32-true", "64-true"):
            raise ValueError(f"a solver computes in float32 or float64, but precision is {trainer.precision!r}")
        self._undo.enter_context(quiet.ignoring(quiet.FEW_BATCHES))
        given = self._undo.enter_context(
            internals.training_on(trainer, range(1) if counts_epochs(trainer) else Endless())
        )
        self._undo.enter_context(internals.checks_at_epoch_end(trainer))
        callbacks = internals.callbacks(trainer)
        for summary in callbacks_of(trainer, ModelSummary):  # It would be an empty table.
            self._undo.callback(callbacks.insert, callbacks.index(summary), summary)
            callbacks.remove(summary)
        # That is after any checkpoint is loaded, and before any callback takes the fit as begun.
        self._undo.enter_context(internals.before_strategy_setup(trainer, lambda: self._start(given)))

    @property
    def communicator(self) -> Communicator:
        """The ranks of the fit that is under way."""
        strategy = self.trainer.strategy
        return getattr(strategy, "communicator", None) or Communicator(device=strategy.root_device)

    def _start(self, given: Any) -> None:
        trainer = self.trainer
        communicator = self.communicator
        resuming = trainer.ckpt_path is not None or trainer.global_step > 0
        with communicator.together():
            if resuming and not self._stored:
                raise CheckpointError("there is no state to go on from: use a new Trainer, with ckpt_path to resume")
            data = self._open(given)
        job = self._job(communicator, double=trainer.precision == "64-true")
        engine = self.engine_class()(data, job)
        self._loop = Loop(trainer, job, engine, self._stored if resuming else None, self._stopping())
        self.memory_plan = job.plan
        self._loop.begin()

    def _job(self, communicator: Communicator, *, double: bool = False) -> Job:
        seed = self.hparams.get("seed")
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        on_host = communicator.device.type == "cpu"
        seed, options = int(communicator.agree(seed)), dict(self.hparams)
        return Job(communicator, options, self._problem, seed, double, on_host, self._plans_on_host)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        assert self._loop is not None
        with torch.no_grad():
            self._loop.step()

    def on_fit_end(self) -> None:
        assert self._loop is not None
        self._effort = self._loop.finish(type(self).__name__)
        state = self._loop.state()
        self._stored = state if self.trainer.is_global_zero else {}
        self._loop = None

    def teardown(self, stage: str) -> None:
        if self._undo is not None:
            self._undo.close()
        self._loop = self._undo = None
