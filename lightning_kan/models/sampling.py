"""Reading a training loader before a fit: a sample of its rows, or all. Rows of weight 0 are left out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from lightning_kan._core.internals import copy_loader
from lightning_kan.data import DataError
from lightning_kan.data.batches import NumberedBatches

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 65536, 1024, 1 << 22

Loading = Callable[[], Any]
"""Returns the training loader, or any other batches that can be read again."""


class Sample(NamedTuple):
    x: Tensor
    """Shaped (rows, features)."""
    y: Tensor
    """Shaped (rows, targets), as the loader gave it."""
    weighted: bool
    batches: int | None
    """How many batches an epoch has, if the loader knows."""


def sample_rows(loading: Loading) -> Sample | None:
    """Return some rows, or None if there are none. They neither depend on the random state nor change it."""
    with _fixed_random_state():
        loader = _shuffled(loading())
        held, rows = [], 0
        for batch in loader:
            held.append(_checked(batch))
            x = held[-1][0]
            if (rows := rows + len(x)) >= min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_VALUES // x.shape[1])):
                break
    if rows == 0:
        return None
    try:
        batches = len(loader)
    except TypeError:
        batches = None
    return Sample(*_joined(held)[:2], len(batch) == 3, batches)


def all_rows(loading: Loading) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield x, y (n, targets) and the weights (n) of an epoch, many batches at a time. The order is always the same."""
    with _fixed_random_state():
        batches = _shuffled(loading())
        if isinstance(shards := getattr(batches, "dataset", None), NumberedBatches):  # The loader has one rank's share.
            batches = (shards[0, number] for number in range(len(shards)))
        held, values = [], 0
        for batch in batches:
            held.append(_checked(batch))
            if (values := values + len(batch[0]) * max(batch[0].shape[1], _MOST_VALUES // _MOST_ROWS)) >= _MOST_VALUES:
                yield _joined(held)
                held, values = [], 0
        if held:
            yield _joined(held)


def _joined(batches: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    x, y, weights = map(torch.cat, zip(*batches, strict=True))
    # A sum is several times as fast as `isfinite`, but may overflow.
    if not x.sum().isfinite() and len(columns := (~x.isfinite()).any(0).nonzero()):
        column = int(columns[0])
        raise DataError(f"feature {column} holds NaN or infinity: fill it in, or let TableDataModule(x, y) do so")
    return x, y, weights


@contextmanager
def _fixed_random_state() -> Iterator[None]:
    with isolate_rng(include_cuda=False):
        torch.default_generator.manual_seed(0)
        yield


def _shuffled(loader: Any) -> Any:
    if isinstance(loader, Iterator):
        raise DataError(f"a {type(loader).__name__} can be read only once: give a DataLoader")
    if isinstance(loader, DataLoader):
        loader = copy_loader(loader, persistent_workers=False)
        if type(loader.batch_sampler) is BatchSampler and type(loader.batch_sampler.sampler) is SequentialSampler:
            # The first rows of a sorted table would give knots that span only a part of it.
            shuffled = BatchSampler(RandomSampler(loader.batch_sampler.sampler), loader.batch_sampler.batch_size, False)
            loader = copy_loader(loader, batch_sampler=shuffled) if len(loader) else loader
    return loader


def _checked(batch: Any) -> tuple[Tensor, Tensor, Tensor]:
    if not (
        isinstance(batch, list | tuple) and len(batch) in (2, 3) and all(isinstance(part, Tensor) for part in batch)
    ):
        raise DataError(f"a training batch must be the tensors (x, y) or (x, y, weight); got {_describe(batch)}")
    x, y, *weights = batch
    if weights and (weights[0].shape != x.shape[:1] or not weights[0].is_floating_point()):
        raise DataError(f"a batch's third tensor must be floating-point weights shaped (n); got {_describe(batch)}")
    if x.ndim != 2 or y.ndim not in (1, 2) or len(x) != len(y) or 0 in (*x.shape[1:], *y.shape[1:]):
        raise DataError(f"x must be shaped (n, features) and y (n) or (n, labels); got {_describe(batch)}")
    x, y, weight = x.cpu(), y.cpu(), weights[0].cpu() if weights else torch.ones(len(x))
    if weights and not weight.all():
        x, y, weight = x[weight != 0], y[weight != 0], weight[weight != 0]
    return x, y if y.ndim == 2 else y[:, None], weight


def _describe(batch: Any) -> str:
    if isinstance(batch, list | tuple):
        return f"({', '.join(map(_describe, batch[:4]))}{', ...' if len(batch) > 4 else ''})"
    return f"a tensor shaped {tuple(batch.shape)}" if isinstance(batch, Tensor) else f"a {type(batch).__name__}"
