"""Putting a worker's share of the batches in place of a training loader's sampler."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_kan._core.internals import copy_loader
from lightning_kan._distributed.batches.order import RandomState, drawing, random_state
from lightning_kan._lightning.trainer import training_loaders_are_ready_made, uses_distributed_sampler


class WorkerSampler:
    """One worker's part of a sampler of batches, `whole`, to which it passes other attributes on.

    Left to itself it gives a lone worker all the batches, and each of several workers every n-th one, so that no row
    is repeated as padding and none is dropped. While `claimed` is set it gives those instead, and has no length.
    """

    def __init__(self, whole: Any, trainer: Trainer, seed: int, *, exact: bool) -> None:
        self.whole = whole
        self.claimed: Callable[[], Iterator[Any]] | None = None
        self.recorded: dict[int, RandomState] = {}
        """For a lone worker, the state from which the present epoch's order was drawn."""
        self._trainer = trainer
        self._rank, self._workers = trainer.global_rank, trainer.world_size
        self._seed = seed
        self._exact = exact

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "whole":
            raise AttributeError(name)
        return getattr(self.whole, name)

    def __len__(self) -> int:
        if self.claimed is not None:
            raise TypeError("how many batches a worker will claim is not known")
        if self._exact:
            return len(range(self._rank, len(self.whole), self._workers))
        # What Lightning plans its schedules on is the same for all, as it would be under `ddp`.
        return math.ceil(len(self.whole) / self._workers)

    def __iter__(self) -> Iterator[Any]:
        if self.claimed is not None:
            return self.claimed()
        return self._all() if self._workers == 1 else self._every_nth()

    def _all(self) -> Iterator[Any]:
        self.recorded = {self._trainer.current_epoch: random_state(self.whole)}
        yield from self.whole

    def _every_nth(self) -> Iterator[Any]:
        with drawing(self.whole, self._trainer.current_epoch, self._seed):
            mine = islice(self.whole, self._rank, None, self._workers)
            # A sampler without a length may be endless, so only its first item is drawn under the common seed.
            drawn = list(mine if has_length(self.whole) else islice(mine, 1))
        yield from drawn
        yield from mine


def with_worker_sampler(loader: object, trainer: Trainer, seed: int, *, exact: bool) -> object:
    """Return a copy of a training loader with a `WorkerSampler`, or the loader itself if it is one worker's own."""
    workers, ready_made = trainer.world_size, training_loaders_are_ready_made(trainer)
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        whole = getattr(loader, slot)
        sampler = whole.sampler if isinstance(whole, BatchSampler) else whole
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            # One that was built before `fit` has the caller's rank in every worker's copy.
            if ready_made and sampler.num_replicas == workers:
                sampler.rank = trainer.global_rank
            return loader
        if workers == 1 and hasattr(loader, "state_dict"):
            return loader  # It keeps its own position.
        if uses_distributed_sampler(trainer):
            return copy_loader(loader, **{slot: WorkerSampler(whole, trainer, seed, exact=exact)})
    if ready_made and workers > 1:
        rank_zero_warn(
            f"kan_ps does not split this training loader (an iterable, or use_distributed_sampler=False), and workers "
            f"that it starts get a copy of it. Unless it picks its own rows by the RANK environment variable, all "
            f"{workers} may train on the same ones: build it in `train_dataloader`, from `trainer.global_rank`."
        )
    return loader


def worker_sampler_of(loader: object) -> WorkerSampler | None:
    samplers = (getattr(loader, slot, None) for slot in ("batch_sampler", "sampler"))
    return next((sampler for sampler in samplers if isinstance(sampler, WorkerSampler)), None)


def has_length(sampler: Any) -> bool:
    try:
        len(sampler)
    except TypeError:
        return False
    return True
