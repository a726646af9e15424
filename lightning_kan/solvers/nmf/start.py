"""The first factors: Boutsidis and Gallopoulos's (2008) non-negative parts of the leading singular vectors.

The vectors come from a randomised range finder (Halko, Martinsson and Tropp, 2011).
"""

import torch
from torch import Tensor

from lightning_kan.matrix import DistMatrix, seeded

_SPARE_VECTORS, _POWERS = 4, 2
_FLOOR = 0.01


def first_factors(x: DistMatrix, rank: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return this rank's part of W's transpose (rank, rows), and H (rank, columns). Both grow as the root of `x`."""
    communicator, (_, columns) = x.shards.communicator, x.shape
    basis = seeded.draw(seed, range(columns), range(min(rank + _SPARE_VECTORS, columns)), normal=True).to(x.device)
    for _ in range(_POWERS):
        basis = torch.linalg.qr((x.T @ (x @ basis.to(x.dtype))).double()).Q
    images = (x @ basis.to(x.dtype)).to(torch.float64)
    turn = communicator.broadcast(torch.linalg.eigh(images.T @ images).eigenvectors.flip(1)[:, :rank].contiguous())
    left, right = (images @ turn).local.T, (basis @ turn).T
    lefts, rights = (torch.stack([factor, -factor]).clamp(min=0) for factor in (left, right))
    left_norms, right_norms = communicator.all_reduce(lefts.square().sum(2)).sqrt(), rights.norm(dim=2)
    chosen = (left_norms * right_norms).argmax(0), torch.arange(len(left), device=x.device)
    balance = (right_norms[chosen] / left_norms[chosen]).sqrt().nan_to_num(1, 1).clamp(min=1e-150)[:, None]
    factors = []
    for number, (factor, own) in enumerate(
        ((lefts[chosen] * balance, x.part), (rights[chosen] / balance, slice(0, columns)))
    ):
        # No value starts at 0, and components beyond the matrix's own rank start apart.
        typical = (left_norms[chosen][0] * right_norms[chosen][0] / x.shape[number]).sqrt()
        floor = (
            _FLOOR * typical * seeded.draw(seed + 1 + number, range(own.start, own.stop), range(rank)).T.to(x.device)
        )
        padded = torch.nn.functional.pad(factor, (0, 0, 0, rank - len(factor)))
        factors.append(padded.maximum(floor).to(x.dtype).contiguous())
    return factors[0], communicator.broadcast(factors[1])
