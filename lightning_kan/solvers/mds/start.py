"""Torgerson's (1952) classical scaling, with no n x n temporary."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_kan.matrix import seeded

_SPARE_VECTORS, _DEPTH = 4, 6


def classical(times: Callable[[Tensor], Tensor], n: int, dim: int, seed: int, device: torch.device) -> Tensor:
    """Return coordinates (n, dim) from the leading eigenvectors of the inner products, which `times` multiplies by.

    They are found in a block Krylov space, in which large negative eigenvalues do no harm.
    """
    width = dim + _SPARE_VECTORS
    if n <= _DEPTH * width:
        images = times(basis := torch.eye(n, dtype=torch.float64, device=device))
    else:
        block = seeded.draw(seed, range(n), range(width), normal=True).to(device)
        basis, images = block[:, :0], block[:, :0]
        for _ in range(_DEPTH):
            # A QR of all of it gives orthogonal columns even once the space has run out.
            block = torch.linalg.qr(torch.cat([basis, block], 1)).Q[:, -width:]
            basis, images = torch.cat([basis, block], 1), torch.cat([images, block := times(block)], 1)
    values, vectors = torch.linalg.eigh(basis.T @ images)
    found = (basis @ vectors * values.clamp(min=0).sqrt()).flip(1)[:, :dim]
    found = torch.nn.functional.pad(found, (0, dim - found.shape[1]))
    # The signs are free, so each is fixed by the skew. The jitter parts points that only the projection made one.
    found *= torch.where(found.pow(3).sum(0) < 0, -1, 1)
    return found + 1e-9 * found.abs().max() * seeded.draw(seed + 1, range(n), range(dim), normal=True).to(device)
