"""Checksums by which a resumed fit knows its data. They depend on the rows' order, but not on the rank count."""

import zlib

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan.matrix import sparse


def probe(places: range, seed: int = 0) -> np.ndarray:
    """Return a fixed pseudo-random number between 0 and 1 for each position."""
    return rng.as_share(rng.hashed(seed, np.arange(places.start, places.stop, places.step)))


def of_vector(values: np.ndarray, first: int = 0) -> float:
    """Return the checksum of the part of a vector that begins at `first`. Those of its parts add up to its own."""
    return float((np.abs(values, dtype=np.float64) * probe(range(first, first + len(values)))).sum())


def of_rows(rows: Tensor, first: int = 0) -> float:
    """Return the same for the rows, from `first` on, of a matrix with no negative entry."""
    across = torch.from_numpy(probe(range(rows.shape[1]), 1) / rows.shape[1]).to(rows.device, rows.dtype)
    return of_vector(sparse.times(rows, across[:, None])[:, 0].cpu().numpy(), first)


def of_names(stored: Tensor) -> float:
    return float(zlib.crc32(stored.numpy().data))
