"""Random numbers that do not depend on which rank draws them, and a lock on the global generators.

A counter-based number is a hash of a seed and a position: the output function of SplitMix64, by Steele, Lea and Flood.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.partition import steps

_NUMBERS_AT_A_TIME = 1 << 16


def mixed(state: Any) -> Any:
    """Hash an array of uint64. Numba compiles this for a single number too."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def hashed(seed: int, *positions: np.ndarray) -> np.ndarray:
    """Return a uint64 for each combination of positions, which are broadcast together."""
    state = mixed(np.array([seed % 2**64], np.uint64))
    for position in positions:
        state = mixed(state ^ position.astype(np.uint64))
    return state


def as_share(hashes: np.ndarray) -> np.ndarray:
    """Turn hashes into float64 that are uniform on (0, 1)."""
    return ((hashes >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def draw(seed: int, rows: range, columns: range, *, normal: bool = False, dtype: torch.dtype = torch.float64) -> Tensor:
    """Return those rows and columns of the seed's endless matrix of uniform or standard normal numbers."""
    out = torch.empty(len(rows), len(columns), dtype=dtype, device="cpu")
    for part in steps(len(rows), max(1, _NUMBERS_AT_A_TIME // max(len(columns), 1))):
        down, across = (np.arange(each.start, each.stop, each.step) for each in (rows[part], columns))
        shares = torch.from_numpy(as_share(hashed(seed, down[:, None], across)))
        out[part] = torch.special.ndtri(shares) if normal else shares
    return out


# Background scoring may fetch rows that draw on the global generators, just as a worker seeds them to draw the job's
# common order. A fetch that is stuck draws nothing, and must not stop the training.
_SECONDS_FOR_A_FETCH = 30.0

_changed = threading.Condition()
_fetching: set[int] = set()


@contextmanager
def fetching() -> Iterator[None]:
    with _changed:
        _fetching.add(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _fetching.discard(threading.get_ident())
            _changed.notify_all()


@contextmanager
def undisturbed() -> Iterator[None]:
    """Within this context no thread is `fetching`."""
    with _changed:
        _changed.wait_for(lambda: not _fetching, _SECONDS_FOR_A_FETCH)
        yield
