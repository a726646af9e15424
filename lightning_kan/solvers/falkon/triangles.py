"""A lower-triangular matrix that is split over the ranks, and stores next to nothing above its diagonal."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.matrix import Communicator

BAND = 256
_NEGLIGIBLE = 1e-15  # Products of smaller float32 numbers are subnormal, and many times slower.


class Triangle:
    """Its rows are cut into bands, which end at the diagonal and are dealt to the ranks in turn.

    Vectors are float64 (n, k), whole and alike on every rank. All methods but `narrow` are collective.

    Attributes:
        bands: This rank's, by their number.
        parts: The rows of every band.
    """

    def __init__(self, size: int, dtype: torch.dtype, communicator: Communicator) -> None:
        self._communicator, self._dtype, self.parts = communicator, dtype, [*steps(size, BAND)]
        own = [*enumerate(self.parts)][communicator.rank :: communicator.size]
        self.bands = {k: self._empty(part.stop - part.start, part.stop) for k, part in own}
        self._scratch = torch.empty(min(size, BAND) * size, dtype=torch.float64, device=communicator.device)

    def narrow(self, dtype: torch.dtype) -> None:
        """Store it in another type, a band at a time."""
        self._dtype = dtype
        for number in self.bands:
            self.bands[number] = _flushed(self.bands[number].to(dtype))

    def everywhere(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each band in turn on every rank."""
        for number in range(len(self.parts)):
            yield number, self._shared(number)

    def factor(self, jitter: float) -> bool:
        """Overwrite a symmetric matrix, plus the jitter on its diagonal, with its Cholesky factor, if it has one."""
        for number, part in enumerate(self.parts):
            if (band := self.bands.get(number)) is not None:
                before, corner = band[:, : part.start], band[:, part]
                corner.addmm_(before, before.T, alpha=-1).diagonal().add_(jitter)
                root, failed = torch.linalg.cholesky_ex(corner)
                corner.copy_(_flushed(root)).masked_fill_(failed != 0, torch.nan)
            done = self._shared(number)
            if not done[-1, -1].isfinite():
                return False
            for band in (band for later, band in self.bands.items() if later > number):
                left = torch.addmm(band[:, part], band[:, : part.start], done[:, : part.start].T, alpha=-1)
                band[:, part] = _flushed(torch.linalg.solve_triangular(done[:, part].T, left, upper=True, left=False))
        return True

    def times(self, vectors: Tensor) -> Tensor:
        out = torch.zeros_like(vectors)
        for number in self.bands:
            out[self.parts[number]] = self._precise(number) @ vectors[: self.parts[number].stop]
        return self._communicator.all_reduce(out)

    def solve(self, vectors: Tensor) -> Tensor:
        out = vectors.clone(memory_format=torch.contiguous_format)
        for number, part in enumerate(self.parts):
            if number in self.bands:
                band = self._precise(number)
                left = out[part] - band[:, : part.start] @ out[: part.start]
                out[part] = torch.linalg.solve_triangular(band[:, part], left, upper=False)
            self._communicator.broadcast(out[part], number % self._communicator.size)
        return out

    def solve_transposed(self, vectors: Tensor) -> Tensor:
        out, taken = vectors.new_zeros(2, *vectors.shape)
        for number, part in reversed([*enumerate(self.parts)]):
            left = vectors[part] - self._communicator.all_reduce(taken[part])
            if number in self.bands:
                band = self._precise(number)
                out[part] = torch.linalg.solve_triangular(band[:, part].T, left, upper=True)
                taken[: part.start].addmm_(band[:, : part.start].T, out[part])
        return self._communicator.all_reduce(out)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._communicator.device)

    def _shared(self, number: int) -> Tensor:
        part = self.parts[number]
        if (band := self.bands.get(number)) is None:
            band = self._scratch.view(self._dtype)[: (part.stop - part.start) * part.stop].view(-1, part.stop)
        return self._communicator.broadcast(band, number % self._communicator.size)

    def _precise(self, number: int) -> Tensor:
        band = self.bands[number]
        return band if band.dtype == torch.float64 else self._scratch[: band.numel()].view_as(band).copy_(band)


def _flushed(values: Tensor) -> Tensor:
    return torch.hardshrink(values, _NEGLIGIBLE) if values.dtype == torch.float32 else values
