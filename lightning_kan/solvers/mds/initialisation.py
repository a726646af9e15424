"""The first embedding: Torgerson's (1952) classical scaling with no n x n temporary, or else by shortest paths."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan.data import DataError
from lightning_kan.solvers.engine import Job

_SPARE_VECTORS, _DEPTH = 4, 6
_LANDMARKS, _LONGEST_PATH = 14, 64


def classical(times: Callable[[Tensor], Tensor], n: int, dim: int, seed: int, device: torch.device) -> Tensor:
    """Return coordinates (n, dim) from the leading eigenvectors of the inner products, which `times` multiplies by.

    They are found in a block Krylov space, in which large negative eigenvalues do no harm.
    """
    width = dim + _SPARE_VECTORS
    if n <= _DEPTH * width:
        images = times(basis := torch.eye(n, dtype=torch.float64, device=device))
    else:
        block = rng.draw(seed, range(n), range(width), normal=True).to(device)
        basis, images = block[:, :0], block[:, :0]
        for _ in range(_DEPTH):
            # A QR of all of it gives orthogonal columns even once the space has run out.
            block = torch.linalg.qr(torch.cat([basis, block], 1)).Q[:, -width:]
            basis, block = torch.cat([basis, block], 1), times(block)
            images = torch.cat([images, block], 1)
    values, vectors = torch.linalg.eigh(basis.T @ images)
    return _finished((basis @ vectors * values.clamp(min=0).sqrt()).flip(1), dim, seed)


def by_shortest_paths(gaps: Tensor, weights: Tensor, dim: int, job: Job) -> Tensor | None:
    """Place the points by their shortest paths to a few landmarks, after de Silva and Tenenbaum (2003).

    `gaps` and `weights` are this rank's rows. Returns the coordinates, or None if the paths are too long to find.
    Raises DataError if no path joins some points to the rest.
    """
    n, communicator = gaps.shape[1], job.communicator
    marks = torch.from_numpy(rng.hashed(job.seed, np.arange(n)).argsort()[: _LANDMARKS + dim]).to(gaps.device)
    paths = gaps.new_full((n, len(marks)), torch.inf)
    paths[marks, torch.arange(len(marks), device=gaps.device)] = 0

    def extend(block: slice) -> Tensor:
        steps = gaps[block].masked_fill(weights[block] == 0, torch.inf)
        return torch.stack([(steps + column).amin(1) for column in paths.T.contiguous()], 1)

    for _ in range(_LONGEST_PATH):
        shorter = communicator.all_gather(torch.cat([paths[:0], *job.blocks.map(len(gaps), extend)])).minimum(paths)
        paths, before = shorter, paths
        # The last small gains of many more passes would not change where the stress ends.
        if (paths >= 0.98 * before).all():
            break
    if (apart := paths[:, 0].isinf()).any() and torch.equal(paths.isinf(), before.isinf()):
        raise DataError(
            "the points fall into groups with no known pair between them, one of which has row "
            f"{int(apart.byte().argmax())}, counted from 0; fit each group alone"
        )
    if paths.isinf().any():
        return None
    squares = paths.double().square()
    squares = squares - squares[marks].mean(0)
    squares -= squares.mean(1, keepdim=True)
    values, vectors = torch.linalg.eigh(-squares[marks] / 2)
    scales = torch.where(values > 1e-9 * values[-1], values.rsqrt(), 0)
    return _finished((-squares @ (vectors * scales) / 2).flip(1), dim, job.seed)


def _finished(found: Tensor, dim: int, seed: int) -> Tensor:
    found = torch.nn.functional.pad(found[:, :dim], (0, max(0, dim - found.shape[1])))
    found = found - found.mean(0)
    # The signs are free, so each is fixed by the skew. The jitter parts points that only the projection made one.
    found *= torch.where(found.pow(3).sum(0) < 0, -1, 1)
    jitter = rng.draw(seed + 1, range(len(found)), range(dim), normal=True).to(found.device)
    return (found + 1e-9 * found.abs().max() * jitter).contiguous()
