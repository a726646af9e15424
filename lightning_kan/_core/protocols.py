"""What strategies, callbacks and modules may ask of each other, without importing each other."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

from lightning.pytorch import Trainer
from torch import Tensor

Method = TypeVar("Method")


def internal(method: Method) -> Method:
    """Mark a method of a public class as being for this package's other parts. It is no part of the public API."""
    vars(method)["is_internal"] = True
    return method


@dataclass
class WorkerReport:
    """What the server has heard of one worker in this fit."""

    rank: int
    steps: int = 0
    rows: int = 0
    exchanges: int = 0
    staleness: float = 0.0
    """The mean number of other workers' updates that the server took between two of this worker's."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Where its time went, if a `ScalingReport` is measuring that."""
    refused: int = 0
    """Updates turned away for holding NaN or infinity."""
    lost: str | None = None
    """Why the job went on without this worker, if it did."""


@dataclass
class JobReport:
    """The work of all workers, and the seconds from the start of training to the last worker's last step."""

    workers: list[WorkerReport]
    seconds: float


@runtime_checkable
class AsynchronousStrategy(Protocol):
    """A strategy whose ranks do not keep in step, so that nothing may wait for another rank during training."""

    def report(self) -> JobReport:
        """On rank 0: the job so far, or the last one."""

    def _epochs_done(self) -> float | None:
        """How far the whole job has got, where workers claim their batches from a shared counter."""

    def _share_seconds(self, seconds: dict[str, float]) -> None:
        """Put these times, and the strategy's own as "exchange", in this worker's line of the report."""

    def _server_version(self) -> int:
        """On rank 0: a number that grows whenever the server's weights change."""

    def _server_weights(self) -> AbstractContextManager[None]:
        """On rank 0: within this context the module holds the server's weights in place of its own."""

    def _announce(self, news: Any) -> None:
        """On rank 0: send a JSON value to every other rank, along with the server's next reply to it."""

    def _take_news(self) -> list[Any]:
        """On other ranks: what has been announced since the last call, each item once."""


def asynchronous_strategy(trainer: Trainer) -> AsynchronousStrategy | None:
    """Return the trainer's strategy if it is asynchronous and has more than one worker."""
    strategy: Any = trainer.strategy
    return strategy if trainer.world_size > 1 and _is_asynchronous(type(strategy)) else None


def is_solver(module: object) -> bool:
    """Tell whether a module shards its own state, so that its ranks must keep in step under any strategy."""
    return getattr(module, "_keeps_ranks_in_step", False)


def ranks_keep_in_step(trainer: Trainer) -> bool:
    return trainer.world_size > 1 and asynchronous_strategy(trainer) is None


def epochs_done(trainer: Trainer) -> float:
    """Return how many epochs the whole job has done, counting the present batch."""
    strategy: Any = trainer.strategy
    if _is_asynchronous(type(strategy)) and (done := strategy._epochs_done()) is not None:
        return float(done)
    within = (trainer.fit_loop.batch_idx + 1) / max(trainer.num_training_batches, 1)
    return trainer.current_epoch + min(within, 1.0)


# The check of a protocol is slow, and this is asked at every step.
_is_asynchronous: Callable[[type], bool] = functools.cache(lambda kind: issubclass(kind, AsynchronousStrategy))


def count_rows(batch: Any) -> int:
    """Return the length of the first tensor in a batch, or 0 if it holds none."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(count_rows, parts)), 0)
