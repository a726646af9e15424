"""Running a module over a validation loader: every row once, and without drawing on the global random numbers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_kan import _private
from lightning_kan.generators import fetching
from lightning_kan.metrics import check_shapes
from lightning_kan.rows import Rows


def steady_loader(loader: Any) -> Iterable[Any]:
    """Return a loader of the same rows that can be read again and again from another thread."""
    if isinstance(loader, dict | list | tuple):
        members = list(loader.values() if isinstance(loader, dict) else loader)
        if any(isinstance(member, DataLoader) for member in members):
            if len(members) > 1:
                raise ValueError(f"there are {len(members)} validation loaders: give one as BackgroundAUPR(loader)")
            loader = members[0]
    if isinstance(loader, Iterator):
        raise ValueError(
            f"a {type(loader).__name__} can be read only once, but AUPR is scored often: give a DataLoader"
        )
    if not isinstance(loader, DataLoader):
        return loader  # type: ignore[no-any-return, unused-ignore]
    # Without a generator of its own, even a loader that does not shuffle draws a seed from the global one.
    changes: dict[str, Any] = {"generator": torch.Generator().manual_seed(0)}
    if isinstance(loader.dataset, IterableDataset):
        if loader.batch_size is not None:
            changes |= {"drop_last": False, "batch_sampler": BatchSampler(loader.sampler, loader.batch_size, False)}
    elif type(loader.batch_sampler) is BatchSampler:
        rows = _fixed_order(loader.batch_sampler.sampler)
        changes["batch_sampler"] = BatchSampler(rows, loader.batch_sampler.batch_size, drop_last=False)
    else:
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        changes[slot] = _fixed_order(getattr(loader, slot))
    return _private.copy_loader(loader, **changes)


@torch.no_grad()
def score_rows(
    module: LightningModule, loader: Iterable[Any], convert: Callable[[Any], Any] = lambda x: x
) -> tuple[Tensor, Tensor]:
    """Return `module(convert(x))` and `y` for all `(x, y)` batches, on the CPU."""
    all_scores, all_labels = Rows(), Rows()
    for batch in _fetched(loader):
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            got = f"{len(batch)} items" if isinstance(batch, list | tuple) else type(batch).__name__
            raise ValueError(f"AUPR is scored on batches of (x, y); got {got}")
        scores = module(move_data_to_device(convert(batch[0]), module.device))
        if not isinstance(scores, Tensor):
            raise ValueError(f"AUPR needs the module's forward to return a tensor; got {type(scores).__name__}")
        labels = torch.as_tensor(batch[1]).cpu()
        # A `squeeze()` in the module also removes the row axis from a batch of one.
        if len(labels) == 1 and scores.numel() == labels.numel():
            scores = scores.reshape(labels.shape)
        check_shapes(tuple(scores.shape), tuple(labels.shape))
        all_scores.add(scores)
        all_labels.add(labels.float())
    return all_scores.all(), all_labels.all()


def _fetched(loader: Iterable[Any]) -> Iterator[Any]:
    batches, end = iter(loader), object()
    while True:
        with fetching():
            batch = next(batches, end)
        if batch is end:
            return
        yield batch


def _fixed_order(sampler: Any) -> Iterable[Any]:
    if type(sampler) is DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    with isolate_rng(include_cuda=False):
        return list(sampler)
