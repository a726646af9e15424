"""The two Cholesky factors of Rudi, Carratino and Rosasco's (2017) preconditioner."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_kan.matrix import Communicator
from lightning_kan.solvers.engine import Options
from lightning_kan.solvers.falkon.kernel_functions import RADIAL, Kernel
from lightning_kan.solvers.falkon.triangles import BAND, Triangle

_LEAST_PENALTY_IN_FLOAT32 = 2e-7


def storage(options: Options, rounding: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Return the types of the two factors, given that of the rows' kernel.

    The first is worked out in float64, and only then rounded, which moves it by far less than its jitter. The second
    is worked out in its own type, whose rounding the penalty must outweigh.
    """
    first = rounding if options["kernel"] in RADIAL else torch.float64
    return first, first if options["regularization"] >= _LEAST_PENALTY_IN_FLOAT32 else torch.float64


def bytes_needed(centres: int, ranks: int, types: tuple[torch.dtype, torch.dtype]) -> int:
    """Return what the rank with the largest share holds of the factors, and its room to work on them."""
    own = min(centres**2, centres * (centres + BAND * ranks) // (2 * ranks))
    return own * sum(kind.itemsize for kind in types) + 5 * 8 * min(BAND, centres) * centres


class Preconditioner:
    """Applies an approximate inverse Hessian, and converts between the coefficients `alpha` and `beta`. Collective.

    With the centres' kernel `L L^T`, the solver works on `beta = L^T alpha`, whose length is the kernel norm.
    `rounding` is the type of the rows' kernel. It sets the jitter, below which a direction would be only noise.
    """

    def __init__(
        self, function: Kernel, centres: Tensor, rounding: torch.dtype, options: Options, communicator: Communicator
    ) -> None:
        centres, (first, self._second) = centres.double(), storage(options, rounding)
        with communicator.together():
            self.lower = lower = Triangle(len(centres), torch.float64, communicator)

        def fill() -> None:
            for number, band in lower.bands.items():
                for part in lower.parts[: number + 1]:
                    band[:, part] = function(centres[lower.parts[number]], centres[part])

        diagonal = torch.cat([function(centres[part], centres[part]).diagonal() for part in lower.parts])
        # The other kernels have a low rank, so most of their directions are nothing but that noise.
        size = float(diagonal.mean() if function.is_radial else diagonal.sum())
        _factor(lower, fill, max(torch.finfo(rounding).eps, 1e-12) * (size or 1.0))
        with communicator.together():
            lower.narrow(first)
            self._inner = Triangle(len(centres), self._second, communicator)
        self._diagonal = diagonal

    def weigh(self, curvatures: Tensor, ridge: float) -> None:
        """Factor the Hessian as it would be if the centres, with these curvatures (centres), were all the rows."""
        inner, roots = self._inner, (curvatures / len(curvatures)).sqrt()

        def fill() -> None:
            for band in inner.bands.values():
                band.zero_()
            for number, rows in self.lower.everywhere():
                rows = rows.to(self._second) * roots[inner.parts[number], None].to(self._second)
                for own, band in inner.bands.items():
                    if own <= number:
                        band.addmm_(rows[:, inner.parts[own]].T, rows[:, : band.shape[1]])

        _factor(inner, fill, max(ridge, 1e-13 * float(roots.square() @ self._diagonal)))

    def coefficients(self, beta: Tensor) -> Tensor:
        return self.lower.solve_transposed(beta)

    def pulled_back(self, slopes: Tensor) -> Tensor:
        """Turn a gradient by alpha into one by beta."""
        return self.lower.solve(slopes)

    def __call__(self, residual: Tensor) -> Tensor:
        return self._inner.solve_transposed(self._inner.solve(residual))


def _factor(matrix: Triangle, fill: Callable[[], None], jitter: float) -> None:
    """Factor what `fill` writes, plus the jitter, which grows until that works."""
    for tries in range(20):
        fill()
        if matrix.factor(jitter * 10**tries):
            return
    raise FloatingPointError("the kernel of the centres overflows: lower the degree, or raise sigma")
