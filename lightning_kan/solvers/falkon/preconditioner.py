"""The two Cholesky factors of Rudi, Carratino and Rosasco's (2017) preconditioner. They are float64 for any data."""

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.solvers.falkon.kernel_functions import Kernel

_BLOCK = 256


class Preconditioner:
    """Applies an approximate inverse Hessian, and converts between the coefficients `alpha` and `beta`.

    With the centres' kernel `L L^T`, the solver works on `beta = L^T alpha`, whose length is the kernel norm.
    `rounding` is that of the rows' kernel. It sets the jitter, below which a direction would be only noise.
    """

    def __init__(self, function: Kernel, centres: Tensor, rounding: float) -> None:
        centres = centres.double()
        kernel = centres.new_empty(len(centres), len(centres))
        for part in steps(len(centres), _BLOCK):
            kernel[part, : part.stop] = function(centres[part], centres[: part.stop])
        # The other kernels have a low rank, so most of their directions are nothing but that noise.
        size = kernel.diagonal().mean() if function.is_radial else kernel.trace()
        self.lower = _cholesky(kernel, max(rounding, 1e-12) * (float(size) or 1.0))
        self._inner: Tensor | None = None

    def weigh(self, curvatures: Tensor, ridge: float) -> None:
        """Factor the Hessian as it would be if the centres, with these curvatures (centres), were all the rows."""
        self._inner = None
        lower, hessian = self.lower, torch.zeros_like(self.lower)
        for part in steps(len(lower), _BLOCK):
            rows = lower[part, : part.stop]
            weighted = rows * (curvatures[part, None] / len(lower))
            for band in steps(part.stop, 2 * _BLOCK):  # Only the lower triangle is read.
                hessian[band, : band.stop].addmm_(weighted[:, band].T, rows[:, : band.stop])
        self._inner = _cholesky(hessian, max(ridge, 1e-13 * float(hessian.diagonal().sum())))

    def coefficients(self, beta: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.lower.T, beta, upper=True)

    def pulled_back(self, slopes: Tensor) -> Tensor:
        """Turn a gradient by alpha into one by beta."""
        return torch.linalg.solve_triangular(self.lower, slopes, upper=False)

    def __call__(self, residual: Tensor) -> Tensor:
        assert self._inner is not None
        half = torch.linalg.solve_triangular(self._inner, residual, upper=False)
        return torch.linalg.solve_triangular(self._inner.T, half, upper=True)


def _cholesky(matrix: Tensor, jitter: float) -> Tensor:
    """Factor a matrix's lower triangle plus the jitter, which grows until that works. It changes the matrix."""
    for _ in range(20):
        matrix.diagonal().add_(jitter)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return factor
        del factor
        jitter *= 10
    raise FloatingPointError("the kernel of the centres overflows: lower the degree, or raise sigma")
