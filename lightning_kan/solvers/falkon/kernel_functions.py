"""The kernel functions, in plain torch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The radial kernels, each with its default sigma as a share of the median distance between rows.
RADIAL = {"gaussian": 0.5**0.5, "laplacian": 1.0, "matern": 1.0}
KERNELS = (*RADIAL, "polynomial", "linear")


@dataclass(frozen=True)
class Kernel:
    """A kernel function of a row `x` and a centre `c`. `Falkon` gives the formula of each kind."""

    kind: str
    sigma: float
    nu: float = 1.5
    degree: int = 3

    @property
    def is_radial(self) -> bool:
        return self.kind in RADIAL

    @property
    def smoothness(self) -> float:
        """Matern's nu, of which the Laplacian kernel is the roughest case."""
        return 0.5 if self.kind == "laplacian" else self.nu

    def __call__(self, x: Tensor, centres: Tensor) -> Tensor:
        """Return the kernel (n, centres), in the type of `x`."""
        if self.kind == "linear":
            return x @ centres.T
        if self.kind == "polynomial":
            return (x @ centres.T).div_(self.sigma**2).add_(1).pow_(self.degree)
        # A product loses half the digits of a short distance, which only the smooth kernel does not feel.
        points, others = (each if self.kind == "gaussian" else each.double() for each in (x, centres))
        squares = torch.addmm(others.square().sum(1), points, others.T, alpha=-2).add_(points.square().sum(1, True))
        if self.kind == "gaussian":
            return squares.clamp_(min=0).mul_(-0.5 / self.sigma**2).exp_()
        r = squares.clamp(min=1e-30).sqrt().to(x.dtype) * (math.sqrt(2 * self.smoothness) / self.sigma)
        return (-r).exp() * (1 + (self.smoothness > 1) * r + (self.smoothness > 2) / 3 * r * r)


def default_sigma(kind: str, rows: Tensor) -> float:
    """Return a bandwidth from some rows: by the median distance between them, or their typical length."""
    rows = rows.double()
    if kind not in RADIAL:
        return float(rows.square().sum(1).mean().sqrt()) or 1.0
    distances = torch.pdist(rows)
    return float(distances[distances > 0].median()) * RADIAL[kind] if distances.any() else 1.0
