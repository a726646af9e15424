"""The contracts between modules, data modules, callbacks and strategies, which do not import each other.

A class takes on a contract by listing the protocol last among its bases. mypy then checks its methods, a missing one
fails at construction, and `implements` finds it. Any other LightningModule is served without one.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeGuard, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_kan._core.history import Record
from lightning_kan._core.scaling import JobReport

T = TypeVar("T")

Task = Literal["classification", "regression"]
Encoding = Literal["standard", "robust", "lookup", "raw", "native"]
"""How a table's columns become `x`.

| | For | Numbers | Categories | Dates |
|---|---|---|---|---|
| standard | any module | standardised | one-hot | a number |
| robust | Falkon, the trees, `recipe="fastkan"` | standardised without outliers | one-hot | a number |
| lookup | the `tabular` recipe | standardised without outliers | a code | a day and a time |
| raw | a FastKAN that was trained elsewhere | as they are | refused | refused |

The last three also take a column that is typed as text for text, and leave out rows of weight 0.
"""


def implements(value: object, protocol: Callable[..., T]) -> TypeGuard[T]:
    """Tell whether the value's class declares the protocol. Unlike `isinstance`, this evaluates no property."""
    return protocol in type(value).__mro__


def internal(method: T) -> T:
    """Mark a method of a public class as being for this package's other parts. It is no part of the public API."""
    vars(method)["is_internal"] = True
    return method


# What is asked of a module.


def task_of(module: object) -> Task | None:
    """Return the `task` attribute by which any module may say what it is for."""
    task = getattr(module, "task", None)
    return task if task in ("classification", "regression") else None


@dataclass(frozen=True)
class TableRequest:
    """How a module wants a table to be read.

    Attributes:
        task: None leaves the choice to the table.
        preprocessing: The module's own fitted `Preprocessing`, which the table must then use.
        on_device: Whether it gains from large batches that are made on its GPU.
    """

    task: Task | None
    encoding: Encoding
    preprocessing: Any = None
    on_device: bool = False


class ReadsTables(Protocol):
    """A model of a table: a KAN, Falkon or BoostedTrees. Its `forward` takes `x` in any precision."""

    task: Task | None

    @internal
    @abstractmethod
    def table_request(self, *, fitting: bool) -> TableRequest:
        """Say how the table must be read. `TableDataModule.bind` settles that, and then sets `task`."""

    @internal
    @abstractmethod
    def has_stock_validation(self) -> bool:
        """Tell whether `validation_step` only collects scores, so that background scoring can replace it."""

    @internal
    @abstractmethod
    def tie_breaking_loss(self, outputs: Tensor, y: Tensor) -> float:
        """Return the loss that chooses between snapshots with equal validation scores."""

    @internal
    @abstractmethod
    def note_validation(self, outputs: Tensor, y: Tensor) -> None:
        """Keep what `threshold` needs, from the validation rows as `one_against_rest` gives them."""

    @internal
    @abstractmethod
    def validation_notes(self) -> dict[str, Any]:
        """Return that, as entries for a checkpoint of the same weights."""

    @internal
    @abstractmethod
    def take_validation_notes(self, entries: dict[str, Any]) -> None: ...


class Calibrated(Protocol):
    """A module that calibrates its probabilities on the validation rows."""

    @internal
    @abstractmethod
    def refit_calibration(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Fit to `forward`'s logits and to labels of the same shape (0, 1 or NaN), and return the new logits."""

    @internal
    @abstractmethod
    def calibration_state(self) -> dict[str, Tensor]:
        """Return a copy on the host of the entries of the state dict that `refit_calibration` changes."""


class TunedForWorkers(Protocol):
    """A module that knows how several asynchronous workers train it best."""

    @internal
    @abstractmethod
    def prefers_server_steps(self, trainer: Any) -> bool:
        """Tell whether plain `"kan_ps"` should have the server step its optimiser."""

    @internal
    @abstractmethod
    def start_average(self) -> None:
        """Begin any moving average, and put in place the weights that are trained, for the server to start from."""

    @internal
    @abstractmethod
    def end_average(self) -> None:
        """Take the present weights in, which on rank 0 are the server's last, and put the average in their place."""


class ShardedSolver(Protocol):
    """A module that splits its own state over the ranks, which must therefore keep in step under any strategy."""

    @property
    @internal
    @abstractmethod
    def step_record(self) -> Record:
        """The history of its steps."""

    @property
    @abstractmethod
    def objective(self) -> float:
        """The objective of its result."""

    @property
    @abstractmethod
    def communicator(self) -> Any:
        """The `Communicator` of the fit that is under way."""

    @internal
    @abstractmethod
    def begin_checkpoints(self, capture: Callable[[], Any], paths: Sequence[Any]) -> Callable[[], None]:
        """On every rank, start to write what `capture` returns on rank 0. Return the rest of the last write."""

    @internal
    @abstractmethod
    def snapshot_interval(self) -> int | None:
        """Return the default number of steps between background scores, if it has one."""


# What is asked of a data module, a callback and a strategy.


class SharedData(Protocol):
    """A data module that can load its data once, in the calling process, for all workers to map."""

    @internal
    @abstractmethod
    def prepare_for_workers(self, module: object, checkpoint: dict[str, Any]) -> list[Tensor]:
        """Load the data for a fit of `module` from `checkpoint`. Return the tensors that may move to shared memory."""


class BackgroundScoring(Protocol):
    """A callback that logs the validation scores itself, from snapshots, so that a module must not log them too."""

    loader: Any
    """What it scores, if that is not the fit's validation loader."""


class Pacing(Protocol):
    """A callback that may lengthen the fit at the end of its last epoch, and so needs every score by then."""

    @abstractmethod
    def may_lengthen(self, trainer: Any) -> bool:
        """Tell whether it will decide that at the end of the present epoch."""


class AsyncWorker(Protocol):
    """One of several workers that share weights through a parameter server, and never wait for each other."""

    @abstractmethod
    def before_step(self, optimizer: Optimizer, scale: Tensor | float) -> None:
        """Count a step, whose gradients are ready and multiplied by `scale`. The other workers' may be mixed in."""

    @abstractmethod
    def job_steps(self) -> float:
        """Return the `global_step` of a worker with an equal share of the work that is in the server's weights."""

    @abstractmethod
    def live_workers(self) -> int: ...

    @abstractmethod
    def gradients_to_a_step(self) -> int | None:
        """Return how many batches' gradients the server now averages for a step, or None if it averages weights."""

    @abstractmethod
    def report(self) -> JobReport:
        """On rank 0: return all workers' figures so far."""

    @abstractmethod
    def share_seconds(self, seconds: dict[str, float]) -> None:
        """Put these times, and the time of the exchanges, in this worker's line of the report."""

    @abstractmethod
    def server_version(self) -> int:
        """On rank 0: return a number that grows whenever the server's weights change."""

    @abstractmethod
    def server_weights(self) -> AbstractContextManager[None]:
        """On rank 0: within this context the module holds the server's weights in place of its own."""

    @abstractmethod
    def workers_lost(self) -> int:
        """On rank 0: return how many workers the job has lost so far."""

    @abstractmethod
    def has_wound_down(self) -> bool:
        """Tell whether the fit was cut short, and left this rank's module with the server's weights."""

    @abstractmethod
    def ask_for_requeue(self) -> None:
        """On other ranks: pass SLURM's requeue signal on to rank 0."""

    @abstractmethod
    def is_asked_to_requeue(self) -> bool:
        """On rank 0: tell whether another rank has done so."""

    @abstractmethod
    def announce(self, news: Any) -> None:
        """On rank 0: send a JSON value to every other rank, along with the server's next reply to it."""

    @abstractmethod
    def take_news(self) -> list[Any]:
        """On other ranks: return what has been announced since the last call."""


class JobStrategy(Protocol):
    """A strategy that runs a solver's ranks in step, and any other module's asynchronously."""

    @internal
    @abstractmethod
    def async_worker(self) -> AsyncWorker | None:
        """Return this process's part in the fit that is under way, if that has several asynchronous workers."""

    @internal
    @abstractmethod
    def solver_communicator(self) -> Any:
        """Return the `Communicator` of the solver's fit that is under way, or None if there is only one rank."""
