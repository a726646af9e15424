"""The LightningModule that every solver is: an adapter between a Trainer and a `Driver`."""

import itertools
import math
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import pyarrow as pa
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from lightning_kan._core.checkpoint import CheckpointError, our_entry, stamp
from lightning_kan._core.history import PREFIX, Record
from lightning_kan._core.hyperparameters import MACHINE_OPTIONS, as_builtins, refuse_other_options
from lightning_kan._core.precision import exact_products
from lightning_kan._core.protocols import JobStrategy, ShardedSolver, implements, internal
from lightning_kan._core.sizes import parse_bytes
from lightning_kan._lightning import tracking
from lightning_kan._lightning.direct import solve_directly
from lightning_kan._lightning.loops import SolverFitLoop, install_solver_loop
from lightning_kan._lightning.module import BaseModule
from lightning_kan._lightning.trainer import (
    background_scoring,
    callbacks,
    callbacks_of,
    has_limit,
    monitored,
    solver_answers_monitors,
)
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.memory import own_share, shared_bytes
from lightning_kan.matrix.planner import MemoryPlan, make_plan
from lightning_kan.solvers import checks
from lightning_kan.solvers.driver import Driver, Effort, Limits, SolverSpec, Stopping
from lightning_kan.solvers.engine import Engine, Size, State

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Solver(BaseModule, ShardedSolver):
    """The base class of the solvers: a module whose `Engine` holds each rank's share, and takes one iteration a step.

    After a fit, rank 0's module holds the whole result on the host. A fit starts afresh unless it is given `ckpt_path`,
    or continues on the same Trainer. A subclass's constructor takes `tolerance`, `memory` and `memory_slack`, and its
    arguments become the `hparams`.

    Attributes:
        memory_plan: This rank's plan in the last fit.

    Example:
        >>> from lightning_kan.solvers import NMF
        >>> solver = NMF(rank=1)
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(solver, torch.ones(20, 10))
        >>> solver.converged, solver.objective < 1e-6
        (True, True)
    """

    _most_epochs = -1
    data_class: ClassVar[type[LightningDataModule]]
    budget: ClassVar[int] = 1000
    """The most steps, where the Trainer sets no limit."""
    shrinkable: ClassVar[str | None] = None
    """The option to lower when memory is short."""
    _plans_on_host: ClassVar[bool] = False
    """Whether its memory is the host's on any device."""
    _plans_by_entries: ClassVar[str | None] = None
    """What the stored entries are, for a solver whose data is always sparse."""
    _free_on_resume: ClassVar[frozenset[str]] = MACHINE_OPTIONS | {"tolerance", "patience"}

    def __init__(self) -> None:
        super().__init__()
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
        self._driver: Driver | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_driver": None}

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

        return {"objective": figures.by_step(self.step_record.objectives, "objective", type(self).__name__)}

    def predictions(self, data: Any) -> Iterator[pa.Table]:
        """Yield a row for each row of a data module, in order, as the program's `predict` writes them."""
        raise ValueError(f"{type(self).__name__} has nothing to predict: its result is in the run folder")

    def assess(self, data: Any, part: str) -> dict[str, float]:
        """Return figures for the rows marked "val" or "test", or for all rows if none is marked."""
        raise ValueError(f"{type(self).__name__} has no {part} score: its objective is in the run's summary.json")

    def findings(self) -> dict[str, float]:
        """Return what a run's summary says beyond the objective."""
        return {}

    def _stopping(self, limits: Limits) -> Stopping:
        return Stopping(self.budget, self.hparams.get("patience") if limits.max_steps is None else None)

    def snapshot_interval(self) -> int | None:
        return None

    # The result.

    @property
    def fitted(self) -> State:
        """The whole state. During a fit it is gathered, so every rank must ask, and only rank 0's is whole."""
        if self._driver is not None:
            return self._driver.state()
        self._check_is_fitted()
        return self._stored

    def _check_is_fitted(self) -> None:
        if self._driver is None and not self._stored:
            raise RuntimeError(
                f"this {type(self).__name__} has no result: fit it, or use load_from_checkpoint. Only rank 0 keeps one."
            )

    @property
    def step_record(self) -> Record:
        return Record.from_state(self.fitted) if self._driver is None else self._driver.record

    @property
    @internal
    def last_effort(self) -> Effort:
        assert self._effort is not None, "it has not been fitted"
        return self._effort

    @property
    def objective(self) -> float:
        return self.step_record.objective

    @property
    def history(self) -> list[float]:
        """The objective after each step."""
        return list(self.step_record.objectives)

    @property
    def converged(self) -> bool:
        return self.step_record.ended_well

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        destination = OrderedDict() if destination is None else destination
        state = self._stored if self._driver is None else self.fitted
        destination.update((prefix + name, value) for name, value in state.items())
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if state_dict and f"{PREFIX}objectives" not in state_dict:
            raise CheckpointError(f"this is not the state of a {type(self).__name__}")
        self._stored = {name: value.cpu() for name, value in state_dict.items()}
        return _Keys([], [])

    # Memory.

    @property
    def _spec(self) -> SolverSpec:
        return SolverSpec(
            type(self).__name__, self.engine_class(), dict(self.hparams), self.shrinkable, self._plans_on_host
        )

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
        if entries is None and self._plans_by_entries:
            raise ValueError(f"a plan for {type(self).__name__} needs entries, the number of {self._plans_by_entries}")
        return make_plan(self._spec.problem(Size(*shape, entries, dtype.itemsize, on_host=on_host)), devices, budget)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, self, solver=self._kind())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if our_entry(checkpoint).get("solver") != self._kind():
            held = our_entry(checkpoint).get("class", "an unknown class").rpartition(".")[2]
            raise CheckpointError(f"the checkpoint holds {held}, not {type(self).__name__}")
        fixed = {name: value for name, value in self.hparams.items() if name not in self._free_on_resume}
        refuse_other_options(type(self), fixed, checkpoint.get("hyper_parameters", {}))
        self._inherit_options(checkpoint)
        checkpoint.pop("loops", None)  # The record has the step, and whether steps are epochs may have changed.

    @internal
    def begin_checkpoints(self, capture: Callable[[], Any], paths: Sequence[Any]) -> Callable[[], None]:
        assert self._driver is not None
        # Other people's hooks may want to see every tensor.
        hooks = [
            self.state_dict,
            self.on_save_checkpoint,
            *(each.on_save_checkpoint for each in callbacks(self.trainer)),
        ]
        are_ours = all(hook.__module__.startswith(("lightning_kan.", "lightning.")) for hook in hooks)
        return self._driver.begin_checkpoints(capture, paths, jointly=bool(self.communicator.agree(are_ours)))

    def _kind(self) -> str:
        """Return the name of the class that has the engine, so that its subclasses share its checkpoints."""
        return next(kind for kind in type(self).__mro__ if "engine_class" in vars(kind)).__name__

    # The fit.

    @internal
    def make_driver(
        self,
        given: Any,
        limits: Limits | None = None,
        *,
        communicator: Communicator | None = None,
        state: State | None = None,
        double: bool = False,
    ) -> Driver:
        """Return a driver of this solver on what `fit` would be given. This needs no Trainer."""
        communicator, limits = communicator or Communicator(), limits or Limits()
        with communicator.together():
            if state is not None and not state:
                raise CheckpointError("there is no state to go on from: use a new Trainer, with ckpt_path to resume")
            data = self._open(given)
        driver = Driver(self._spec, data, self._stopping(limits), limits, communicator, state=state, double=double)
        self.memory_plan = driver.job.plan
        return driver

    @property
    def communicator(self) -> Communicator:
        """The ranks of the fit that is under way."""
        shared = strategy.solver_communicator() if implements(strategy := self.trainer.strategy, JobStrategy) else None
        return shared or Communicator(device=strategy.root_device)

    @property
    def _loop(self) -> SolverFitLoop:
        assert isinstance(self.trainer.fit_loop, SolverFitLoop)
        return self.trainer.fit_loop

    def _check_strategy(self) -> None:
        if not (
            isinstance(strategy := self.trainer.strategy, SingleDeviceStrategy) or implements(strategy, JobStrategy)
        ):
            raise ValueError(
                f"{type(self).__name__} shards its own state, which {type(strategy).__name__} cannot: "
                'use strategy="kan_ps", or one device'
            )

    def setup(self, stage: str) -> None:
        """For a fit, have the Trainer run a `SolverFitLoop`."""
        super().setup(stage)
        if stage != TrainerFn.FITTING:
            return
        trainer = self.trainer
        if self._sets_own_limit:
            self._undo.callback(setattr, trainer.fit_loop, "max_epochs", None)
        if trainer.strategy.root_device.type == "mps":
            raise ValueError('a solver needs float64, which Apple\'s MPS lacks: use accelerator="cpu"')
        if trainer.precision not in ("32-true", "64-true"):
            raise ValueError(f"a solver computes in float32 or float64, but precision is {trainer.precision!r}")
        self._undo.enter_context(exact_products())
        install_solver_loop(trainer, range(1) if _counts_epochs(trainer) else _Endless(), self._undo)
        for summary in callbacks_of(trainer, ModelSummary):  # It would be an empty table.
            self._undo.callback(callbacks(trainer).insert, callbacks(trainer).index(summary), summary)
            callbacks(trainer).remove(summary)

    def configure_optimizers(self) -> Any:
        """Start the engine, which is the optimiser. Any checkpoint is loaded by now, and no callback has begun."""
        trainer = self.trainer
        ends = [limit for limit in (trainer.max_steps, trainer.max_epochs) if limit is not None and limit != -1]
        max_steps = min(ends, default=math.inf) if has_limit(trainer) else None
        self._driver = driver = self.make_driver(
            self._loop.given,
            Limits(max_steps, trainer.min_steps or 0, bool(trainer.early_stopping_callbacks)),
            communicator=self.communicator,
            state=self._stored if trainer.ckpt_path is not None or trainer.global_step > 0 else None,
            double=trainer.precision == "64-true",
        )
        steps = driver.record.steps
        self._loop.restart_at_step(steps, int(min(steps, driver.max_steps)) if _counts_epochs(trainer) else 0)
        self._stop_if_done(driver)
        return []

    def on_train_start(self) -> None:
        solve_directly(self.trainer, Solver, self._undo)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        trainer, driver = self.trainer, self._driver
        assert driver is not None
        progress = driver.step()
        self._loop.count_step()
        self._stop_if_done(driver)
        metrics = ({} if progress.objective is None else {"objective": progress.objective}) | progress.metrics
        logs_scores, is_monitored = background_scoring(trainer) is None, solver_answers_monitors(trainer)
        with torch.no_grad():
            if is_last := trainer.should_stop or driver.done:
                driver.record_final_objective()
            if is_monitored or (logs_scores and is_last):
                metrics |= driver.engine.validate()
        # Every step is logged in full precision, where `self.log` would keep one in 50, in float32.
        logged = {name: x for name, x in metrics.items() if logs_scores or not name.startswith("val/")}
        shown = metrics if is_monitored else logged
        trainer.callback_metrics.update({name: torch.tensor(x, dtype=torch.float64) for name, x in shown.items()})
        trainer.progress_bar_metrics.update(itertools.islice(shown.items(), 2))
        if logged:
            tracking.record_scores(trainer, logged, trainer.global_step)

    def _stop_if_done(self, driver: Driver) -> None:
        self.trainer.should_stop |= driver.record.ended_well or (driver.done and not has_limit(self.trainer))

    def on_fit_end(self) -> None:
        assert self._driver is not None
        self._effort, state = self._driver.finish(), self._driver.state()
        self._stored, self._driver = state if self.trainer.is_global_zero else {}, None

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._driver = None


class _Endless:
    """The "batches" of a fit that is one epoch."""

    def __iter__(self) -> Iterator[int]:
        return itertools.count()


def _counts_epochs(trainer: Trainer) -> bool:
    """Tell whether each step must be an epoch. Otherwise Lightning's own checkpoint would be written at every step."""
    savers = callbacks_of(trainer, ModelCheckpoint)
    by_epoch = any(each.every_n_epochs and (each.save_top_k != 1 or each.every_n_epochs > 1) for each in savers)
    return trainer.max_epochs not in (None, -1) or bool(trainer.min_epochs or by_epoch or monitored(trainer))
