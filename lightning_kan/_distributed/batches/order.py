"""Drawing an epoch's order from a sampler, so that every worker and every resumed run draws the same one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_kan._core.rng import undisturbed

RandomState = dict[str, Any]
"""The state of every generator that a sampler may draw on, in types that a checkpoint can hold."""

_STOCK = (RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)


def seed_generators(*keys: int) -> int:
    """Seed the global generators of Python, NumPy and torch's CPU from some non-negative integers."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed


def random_state(sampler: Any) -> RandomState:
    name, words, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(words).tolist(), *rest),
        "torch": [generator.get_state() for generator in _torch_generators(sampler)],
    }


@contextmanager
def drawing(sampler: Any, epoch: int, key: int | RandomState) -> Iterator[None]:
    """Within this context the sampler gives the order of `epoch` under a seed or a recorded state.

    Afterwards every generator is as it was.
    """
    for part in _parts(sampler):
        if (set_epoch := getattr(part, "set_epoch", None)) is not None:
            set_epoch(epoch)
    stock = sampler.sampler if type(sampler) is BatchSampler else sampler
    # Another thread may draw on the global generators at any moment, so they are the last resort.
    if isinstance(key, int) and type(stock) in _STOCK:
        with _own_generator(stock, (key, epoch)):
            yield
    else:
        with undisturbed(), _global_generators(sampler, epoch, key):
            yield


@contextmanager
def _own_generator(sampler: Any, keys: tuple[Any, ...]) -> Iterator[None]:
    given = getattr(sampler, "generator", None)
    sampler.generator = torch.Generator().manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))
    try:
        yield
    finally:
        sampler.generator = given


@contextmanager
def _global_generators(sampler: Any, epoch: int, key: int | RandomState) -> Iterator[None]:
    before = random_state(sampler)
    try:
        if isinstance(key, int):
            seed = seed_generators(key, epoch)
            for generator in _torch_generators(sampler):
                generator.manual_seed(seed)
        else:
            _restore(sampler, key)
        yield
    finally:
        _restore(sampler, before)


def _restore(sampler: Any, state: RandomState) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    for generator, saved in zip(_torch_generators(sampler), state["torch"], strict=False):
        generator.set_state(saved)


def _parts(sampler: Any) -> list[Any]:
    return [sampler, getattr(sampler, "sampler", None)]


def _torch_generators(sampler: Any) -> list[torch.Generator]:
    own = (getattr(part, "generator", None) for part in _parts(sampler))
    return [torch.default_generator, *(generator for generator in own if isinstance(generator, torch.Generator))]
