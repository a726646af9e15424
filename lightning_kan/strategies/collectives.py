"""Lightning's barriers, broadcasts and reductions for workers that do not keep in step."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_kan._distributed.exchange.client import Client
from lightning_kan._lightning import internals

T = TypeVar("T")

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda values: values.sum(0),
    "mean": lambda values: values.sum(0) / len(values),
    "avg": lambda values: values.sum(0) / len(values),
    "max": lambda values: values.amax(0),
    "min": lambda values: values.amin(0),
    "product": lambda values: values.prod(0),
}


def reduced(values: Tensor, reduce_op: Any) -> Tensor:
    """Reduce the ranks' values (ranks, ...) by an operation as Lightning names it."""
    name = getattr(reduce_op, "name", reduce_op or "sum").lower()
    if name not in _REDUCTIONS:
        raise ValueError(f"kan_ps has no reduction {reduce_op!r}; choose one of {', '.join(_REDUCTIONS)}")
    return _REDUCTIONS[name](values)


class StartUpCollectives(ParallelStrategy):
    """Collectives that really wait while the job starts, and are local to each worker from the start of training."""

    _warned_of_local_result = False

    @property
    @abstractmethod
    def _start_up_client(self) -> Client | None:
        """The way to the other workers, or None when nothing may wait for them."""

    def barrier(self, name: str | None = None) -> None:
        self._gather(None)

    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._start_up_client is None:
            return obj
        shared: T = self._gather(obj if self.global_rank == src else None)[src]
        return obj if self.global_rank == src else shared

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor
        if self._start_up_client is None:
            self._warn_of_local_result()
            return tensor.unsqueeze(0)
        return torch.stack(self._gather(tensor.detach().cpu())).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        # Loaders may differ in length here, and be empty, which Lightning's own check would refuse.
        if self.world_size == 1 or not isinstance(tensor, Tensor) or internals.lightning_is_measuring_a_loader():
            return tensor
        if self._start_up_client is None:
            self._warn_of_local_result()
            return tensor
        return reduced(self.all_gather(tensor), reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self._gather(bool(decision))
        return False not in votes if all else True in votes

    def _gather(self, value: Any) -> list[Any]:
        client = self._start_up_client
        return [value] if client is None else client.gather_objects(value)

    def _warn_of_local_result(self) -> None:
        if not self._warned_of_local_result:
            self._warned_of_local_result = True
            rank_zero_warn(
                "Once training has begun, kan_ps workers never wait for each other, so `sync_dist=True`, `reduce` and "
                "`all_gather` give each worker its own value. The logged one is rank 0's."
            )
