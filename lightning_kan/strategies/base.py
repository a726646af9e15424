"""The base of `kan_ps`: what it tells Lightning about this process, and Lightning's collectives."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_kan._distributed.launch.launcher import Launcher

T = TypeVar("T")

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda values: values.sum(0),
    "mean": lambda values: values.sum(0) / len(values),
    "avg": lambda values: values.sum(0) / len(values),
    "max": lambda values: values.amax(0),
    "min": lambda values: values.amin(0),
    "product": lambda values: values.prod(0),
}


class LaunchedStrategy(ParallelStrategy):
    """A strategy whose ranks are placed by our `Launcher`, and whose collectives all rest on one gather.

    Where no rank may wait for another, each collective gives the rank its own value.
    """

    workers_per_device: int
    _own_launcher: Launcher
    _warned_of_local_result = False

    @property
    @abstractmethod
    def _gather(self) -> Callable[[Any], list[Any]] | None:
        """What returns every rank's value in rank order, or None while nothing may wait."""

    @property
    def _is_alone(self) -> bool:
        """A job of one worker gathers too if others may join it, who are then given the same results."""
        return self.world_size == 1 and self._gather is None

    @property
    def launcher(self) -> Any:
        return self._own_launcher

    @property
    def world_size(self) -> int:
        placement = self._own_launcher.placement
        return 1 if self._own_launcher.evaluating and placement.rendezvous is None else placement.world_size

    @property
    def global_rank(self) -> int:
        return self._own_launcher.placement.rank

    @property
    def local_rank(self) -> int:
        return self._own_launcher.placement.local_rank

    @property
    def node_rank(self) -> int:
        return self.global_rank // self._own_launcher.placement.local_workers

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        # A machine that joins may start more workers than the job's own have.
        return self.parallel_devices[self.local_rank // self.workers_per_device % len(self.parallel_devices)]

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        if self._gather is not None:
            self._gather(None)

    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._gather is None:
            return obj
        shared: T = self._gather(obj if self.global_rank == src else None)[src]
        return obj if self.global_rank == src else shared

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._is_alone:
            return tensor
        if self._gather is None:
            self._warn_of_local_result()
            return tensor.unsqueeze(0)
        return torch.stack(self._gather(tensor.detach().cpu())).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._is_alone or not isinstance(tensor, Tensor) or self._own_launcher.evaluating:
            return tensor
        if self._gather is None:
            self._warn_of_local_result()
            return tensor
        if (name := getattr(reduce_op, "name", reduce_op or "sum").lower()) not in _REDUCTIONS:
            raise ValueError(f"kan_ps has no reduction {reduce_op!r}; choose one of {', '.join(_REDUCTIONS)}")
        return _REDUCTIONS[name](self.all_gather(tensor))

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = [bool(decision)] if self._gather is None else self._gather(bool(decision))
        return False not in votes if all else True in votes

    def _warn_of_local_result(self) -> None:
        if not self._warned_of_local_result:
            self._warned_of_local_result = True
            rank_zero_warn(
                "Once training has begun, kan_ps workers never wait for each other, so `sync_dist=True`, `reduce` and "
                "`all_gather` give each worker its own value. The logged one is rank 0's."
            )
