"""Compiled twins of `em.project` and `em.sums`, for a sparse matrix. A row is projected back while it is in cache."""

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.jit import vectorised
from lightning_kan.solvers import threads

_ROWS_AT_A_TIME = 64


def project(system: Tensor, counts: Tensor, background: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
    arrays = *_arrays(system), counts.numpy(), background.numpy(), image.numpy()

    def work(share: int, shares: int) -> tuple[float, np.ndarray]:
        back = np.zeros(len(image))
        return _project(*arrays, back, share, shares), back

    results = threads.spread(4 * len(system.values()), work)
    return image.new_tensor(sum(total for total, _ in results)), torch.from_numpy(sum(back for _, back in results))


def sums(system: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = np.zeros(system.shape[0]), np.zeros(system.shape[1])
    _sums(*_arrays(system), rows, columns)
    return torch.from_numpy(rows), torch.from_numpy(columns)


def _arrays(system: Tensor) -> list[np.ndarray]:
    """Return a CSR matrix's arrays. The indices are unsigned, so that using one needs no test for a negative number."""
    indices = (each.numpy().view(f"u{each.element_size()}") for each in (system.crow_indices(), system.col_indices()))
    return [*indices, system.values().numpy()]


@vectorised
def _sums(starts: np.ndarray, pixels: np.ndarray, values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    for row in range(len(rows)):
        total = 0.0
        for entry in range(starts[row], starts[row + 1]):
            total += values[entry]
            columns[pixels[entry]] += values[entry]
        rows[row] = total


@vectorised
def _project(
    starts: np.ndarray,
    pixels: np.ndarray,
    values: np.ndarray,
    counts: np.ndarray,
    background: np.ndarray,
    image: np.ndarray,
    back: np.ndarray,
    share: int,
    shares: int,
) -> float:
    total = 0.0
    for top in range(share * _ROWS_AT_A_TIME, len(counts), shares * _ROWS_AT_A_TIME):
        for row in range(top, min(top + _ROWS_AT_A_TIME, len(counts))):
            if counts[row] > 0:
                mean = background[row]
                for entry in range(starts[row], starts[row + 1]):
                    mean += values[entry] * image[pixels[entry]]
                ratio = counts[row] / mean
                total += counts[row] * np.log(ratio)
                for entry in range(starts[row], starts[row + 1]):
                    back[pixels[entry]] += values[entry] * ratio
    return total
