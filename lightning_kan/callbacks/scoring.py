"""Running a copy of a module over a loader: every row once, and without drawing on the global random numbers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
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
from lightning_kan._lightning.transfer import transfer_hooks
from lightning_kan.callbacks.snapshot import replicate
from lightning_kan.metrics import check_shapes

_OWN = ". Give the callback scores=, a function of the module and a batch that returns (scores, labels)"

Scores = Callable[[Any, Any], tuple[Any, Any]]
"""Takes a module and a batch, and returns the batch's scores and labels."""


def sampled(loader: Any, most: int | None) -> Any | None:
    """Return a `steady_loader` of a fixed random sample, if it has more rows than `most` and can give any of them."""
    batches = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if most is None or type(batches) is not BatchSampler or not isinstance(rows := batches.sampler, range | list):
        return None
    if len(rows) <= most:
        return None
    chosen = np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False, shuffle=False))
    sample = [rows[place] for place in chosen.tolist()]
    return copy_loader(loader, batch_sampler=BatchSampler(sample, batches.batch_size, drop_last=False))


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
    """A copy of the trainer's module, in evaluation mode, that takes any weights and leaves the original alone.

    If it `classifies`, two logits for one label count as their difference.
    """

    def __init__(self, trainer: Trainer, scores: Scores | None = None, *, classifies: bool = True) -> None:
        self.scores, self._classifies = scores, classifies
        self.module = replicate(trainer.lightning_module).to(zero.device_for_whole_weights(trainer))
        self.names: list[str] | None = getattr(self.module, "output_names", None)
        # Our own models convert their input for themselves, since half precision would round its codes.
        as_it_is = zero.is_sharded(trainer) or implements(self.module, ReadsTables)
        self._convert = None if as_it_is else trainer.precision_plugin.convert_input
        self._transfer = transfer_hooks(trainer, self.module)
        self._stream = torch.cuda.Stream(self.module.device) if self.module.device.type == "cuda" else None

    @contextmanager
    def beside_training(self, ready: torch.cuda.Event | None) -> Iterator[None]:
        """On a GPU, work on a stream of its own from `ready` on, so that its waits are not for the training steps."""
        with on_stream(self._stream):
            if ready is not None:
                ready.synchronize()
            yield

    def outputs(self, x: Any) -> Tensor:
        x = x if self._convert is None else self._convert(x)
        if self._stream is not None and isinstance(x, Tensor) and x.is_cpu:
            x = x.pin_memory()
        outputs = self.module(move_data_to_device(x, self.module.device))
        if not isinstance(outputs, Tensor):
            raise ValueError(
                f"scoring needs the module's forward to return a tensor; got {type(outputs).__name__}{_OWN}"
            )
        return outputs

    @torch.no_grad()
    def rows(self, loader: Iterable[Any]) -> tuple[Tensor, Tensor]:
        """Return the outputs and `y` of all `(x, y)` batches, on the CPU. Several classes get a column each."""
        all_scores, all_labels = RowBuffer(), RowBuffer()
        for batch in self.batches(loader):
            scores, labels = (torch.as_tensor(part) for part in self._scores_of(batch))
            labels = labels.cpu()
            # A `squeeze()` in the module also removes the row axis from a batch of one.
            if len(labels) == 1 and scores.ndim < 2:
                scores = scores.reshape(labels.shape if scores.numel() == labels.numel() else (1, -1))
            if self._classifies and scores.shape[1:] == (2,) and labels.shape[1:] in ((), (1,)):
                scores = scores.cpu().double().diff().reshape(labels.shape)
                labels = torch.where(labels < 0, torch.nan, labels)
            scores, labels = one_against_rest(scores, labels)
            check_shapes(tuple(scores.shape), tuple(labels.shape))
            all_scores.add(scores)
            all_labels.add(labels if labels.dtype == torch.float64 else labels.float())
        return all_scores.all(), all_labels.all()

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yield a loader's batches. If there are transfer hooks or `scores`, they are as a step would get them."""
        for batch in _fetched(loader):
            if self._transfer is None and self.scores is None:
                yield batch
                continue
            batch = batch if self._convert is None else self._convert(batch)
            yield move_data_to_device(batch, self.module.device) if self._transfer is None else self._transfer(batch)

    def _scores_of(self, batch: Any) -> tuple[Any, Any]:
        pair = batch if self.scores is None else self.scores(self.module, batch)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            got = f"{len(pair)} items" if isinstance(pair, list | tuple) else type(pair).__name__
            if self.scores is not None:
                raise ValueError(f"scores must return (scores, labels); got {got}")
            raise ValueError(f"scoring needs batches of (x, y); got {got}{_OWN}")
        return self.outputs(pair[0]) if self.scores is None else pair[0], pair[1]

    def calibrated_rows(self, weights: dict[str, Any], loader: Iterable[Any]) -> tuple[Tensor, Tensor]:
        """Load `weights`, and return `rows` as they are once the module has calibrated itself on them."""
        self.module.load_state_dict(weights)
        scores, labels = self.rows(loader)
        if implements(module := self.module, Calibrated) and len(scores) and self.scores is None:
            scores = module.refit_calibration(scores, labels)
        if implements(model := self.module, ReadsTables) and self.scores is None:
            model.note_validation(scores, labels)
        return scores, labels

    def notes(self) -> dict[str, Any]:
        return module.validation_notes() if implements(module := self.module, ReadsTables) else {}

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
