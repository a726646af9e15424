"""Running a copy of a module over a loader: every row once, and without drawing on the global random numbers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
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

from lightning_kan._core.buffers import RowBuffer
from lightning_kan._core.criteria import one_against_rest
from lightning_kan._core.internals import copy_loader
from lightning_kan._core.protocols import Calibrated, ReadsTables, implements
from lightning_kan._core.rng import fetching
from lightning_kan._core.streams import on_stream
from lightning_kan._lightning import zero
from lightning_kan.callbacks.snapshot import replicate
from lightning_kan.metrics import check_shapes


def steady_loader(loader: Any) -> Iterable[Any]:
    """Return a loader of the same rows that can be read again and again from another thread."""
    if isinstance(loader, dict | list | tuple):
        members = list(loader.values() if isinstance(loader, dict) else loader)
        if any(isinstance(member, DataLoader) for member in members):
            if len(members) > 1:
                raise ValueError(f"there are {len(members)} validation loaders: give one as the callback's `loader`")
            loader = members[0]
    if isinstance(loader, Iterator):
        raise ValueError(f"a {type(loader).__name__} can be read only once, but it is scored often: give a DataLoader")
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
    return copy_loader(loader, **changes)


class Scorer:
    """A copy of the trainer's module, in evaluation mode, that takes any weights and leaves the original alone."""

    def __init__(self, trainer: Trainer) -> None:
        self.module = replicate(trainer.lightning_module).to(zero.device_for_whole_weights(trainer))
        self.names: list[str] | None = getattr(self.module, "output_names", None)
        # Our own models convert their input for themselves, since half precision would round its codes.
        as_it_is = zero.is_sharded(trainer) or implements(self.module, ReadsTables)
        self._convert = None if as_it_is else trainer.precision_plugin.convert_input
        self._stream = torch.cuda.Stream(self.module.device) if self.module.device.type == "cuda" else None

    @contextmanager
    def beside_training(self, ready: torch.cuda.Event | None) -> Iterator[None]:
        """On a GPU, work on a stream of its own from `ready` on, so that its waits are not for the training steps."""
        if ready is not None:
            ready.synchronize()
        with on_stream(self._stream):
            yield

    def outputs(self, x: Any) -> Tensor:
        x = x if self._convert is None else self._convert(x)
        if self._stream is not None and isinstance(x, Tensor) and x.is_cpu:
            x = x.pin_memory()
        outputs = self.module(move_data_to_device(x, self.module.device))
        if not isinstance(outputs, Tensor):
            raise ValueError(f"scoring needs the module's forward to return a tensor; got {type(outputs).__name__}")
        return outputs

    @torch.no_grad()
    def rows(self, loader: Iterable[Any]) -> tuple[Tensor, Tensor]:
        """Return the outputs and `y` of all `(x, y)` batches, on the CPU. Several classes get a column each."""
        all_scores, all_labels = RowBuffer(), RowBuffer()
        for batch in _fetched(loader):
            if not isinstance(batch, list | tuple) or len(batch) != 2:
                got = f"{len(batch)} items" if isinstance(batch, list | tuple) else type(batch).__name__
                raise ValueError(f"scoring needs batches of (x, y); got {got}")
            scores, labels = self.outputs(batch[0]), torch.as_tensor(batch[1]).cpu()
            # A `squeeze()` in the module also removes the row axis from a batch of one.
            if len(labels) == 1 and scores.ndim < 2:
                scores = scores.reshape(labels.shape if scores.numel() == labels.numel() else (1, -1))
            scores, labels = one_against_rest(scores, labels)
            check_shapes(tuple(scores.shape), tuple(labels.shape))
            all_scores.add(scores)
            all_labels.add(labels if labels.dtype == torch.float64 else labels.float())
        return all_scores.all(), all_labels.all()

    def calibrated_rows(self, weights: dict[str, Any], loader: Iterable[Any]) -> tuple[Tensor, Tensor]:
        """Load `weights`, and return `rows` as they are once the module has calibrated itself on them."""
        self.module.load_state_dict(weights)
        scores, labels = self.rows(loader)
        if implements(module := self.module, Calibrated) and len(scores):
            scores = module.refit_calibration(scores, labels)
        return scores, labels

    def calibration(self) -> dict[str, Tensor]:
        return module.calibration_state() if implements(module := self.module, Calibrated) else {}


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
