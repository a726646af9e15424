"""Each worker's share of an epoch: every n-th batch, so that no row is repeated as padding and none is dropped."""

import random
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_kan import _private


def seed_generators(*keys: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU from some non-negative integers."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Share:
    """Every `workers`-th item of a sampler, starting at `rank`, from an order that all workers draw alike."""

    def __init__(self, items: Iterable[Any], rank: int, workers: int, seed: int, epoch: Callable[[], int]) -> None:
        self._items = items
        self._rank = rank
        self._workers = workers
        self._seed = seed
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(self._rank, len(cast(Sized, self._items)), self._workers))

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch()
        for sampler in (self._items, getattr(self._items, "sampler", None)):
            if (set_epoch := getattr(sampler, "set_epoch", None)) is not None:
                set_epoch(epoch)
        with isolate_rng(include_cuda=False):
            seed_generators(self._seed, epoch)
            mine = islice(self._items, self._rank, None, self._workers)
            # A sampler without a length may be endless, so only its first item is drawn under the common seed.
            drawn = list(mine if _has_length(self._items) else islice(mine, 1))
        yield from drawn
        yield from mine


def share_of(loader: object, trainer: Trainer, seed: int) -> object:
    """Return this worker's part of a training loader, or the loader itself where the user builds one per worker."""
    rank, workers = trainer.global_rank, trainer.world_size
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        items = getattr(loader, slot)
        sampler = items.sampler if isinstance(items, BatchSampler) else items
        if isinstance(sampler, DistributedSampler):
            if not _private.training_loaders_are_ready_made(trainer) or sampler.num_replicas != workers:
                return loader
            # Built once by the caller, it has the caller's rank in every worker's copy.
            sampler.rank = rank
            return loader
        if _private.uses_distributed_sampler(trainer):
            share = Share(items, rank, workers, seed, lambda: trainer.current_epoch)
            return _private.copy_loader(loader, **{slot: share})
    if _private.training_loaders_are_ready_made(trainer):
        rank_zero_warn(
            f"Each of the {workers} workers got a copy of the same training loader, which kan_ps does not split (an "
            "iterable, or use_distributed_sampler=False). Unless it picks its own rows by the RANK environment "
            "variable, all will train on the same rows: build it in `train_dataloader`, from `trainer.global_rank`."
        )
    return loader


def _has_length(items: Any) -> bool:
    try:
        len(items)
    except TypeError:
        return False
    return True
