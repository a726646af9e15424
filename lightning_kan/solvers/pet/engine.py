"""Shepp and Vardi's (1982) MLEM with the bins split, and the image on every rank.

Nesterov's momentum acts on the logarithm of the image, which keeps it positive. Where that fails to lower the objective
the plain step is taken and the momentum starts again, so unlike ordered subsets it converges to the minimum itself.
"""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_kan.data import DataError, ScanDataModule
from lightning_kan.data.matrices import MatrixSource
from lightning_kan.matrix import sparse
from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers import checks, signatures
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State, number, relative_fall
from lightning_kan.solvers.pet import em
from lightning_kan.solvers.pet.scanner import detectors_for, image_shape, ring_system

log = logging.getLogger(__name__)

T = TypeVar("T")

# A pixel at exactly 0 could never grow again.
_FLOOR, _LONGEST_LEAP = 1e-12, 4.0
# With momentum, a step can be up to a third longer than the plain one and still be stable.
_OVERSTEP = 0.3
_STORED = ("image", "plain", "flows")


class PETEngine(Engine):
    @staticmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        held = {"the system matrix": size.share(ranks), "the counts": 40 * size.rows, "the images": 256 * size.columns}
        row = 4 * size.share(1) // size.rows + 32
        return Needs(held, row, min(-(-size.rows // ranks), max(1, (1 << 23 if size.on_host else 1 << 30) // row)))

    def __init__(self, data: ScanDataModule, job: Job) -> None:
        self._job, self._communicator, communicator = job, job.communicator, job.communicator
        with communicator.together():
            counts, background, source = data.read_scan()
            self._shape = shape = _shape_of_image(job.options["size"], len(counts), source)
        part, self._system = (
            self._own_ring(len(counts)) if source is None else self._own_rows(source.dealt(communicator, 0))
        )
        self._counts = torch.tensor(counts[part], device=communicator.device)
        self._background = torch.tensor(background[part], device=communicator.device)
        self._sensitivity, blind = self._sensitivities()
        lost, y = float(self._counts[blind].sum()), self._counts.masked_fill_(blind, 0)
        own = y.sum(), (self._background - y).sum(), (y - torch.xlogy(y, y) + torch.lgamma(y + 1)).sum()
        lost, self._total, self._offset, self._saturated = communicator.reduce_numbers([lost, *map(float, own)])
        if lost and communicator.rank == 0:
            log.warning("%g counts are left out, as their bins see no pixel and have no background", lost)
        self._level = self._total / float(self._sensitivity.sum())
        penalty = job.options["penalty"]
        self._penalty = em.Penalty(penalty, 0.0 if penalty == "none" else job.options["regularization"])
        marked = counts, background, self._sensitivity.flatten().cpu().numpy()
        self.rows, self.signature = len(counts), [len(counts), *shape, *map(signatures.of_vector, marked)]

    def _own_ring(self, bins: int) -> tuple[slice, Tensor]:
        """Plan the memory, and return this rank's bins of a ring with their rows of its system matrix."""
        communicator, shape = self._communicator, self._shape
        # Dealt in turn, since a detector's lines to its neighbours miss the image.
        part = slice(communicator.rank, None, communicator.size)
        self._job.make_plan(Size(bins, math.prod(shape), bins * sum(shape) // 4, on_host=self._job.kernels))
        with communicator.together():
            return part, sparse.as_matrix(ring_system(shape, detectors_for(bins) or 0, part)).to(communicator.device)

    def _own_rows(self, source: MatrixSource) -> tuple[slice, Tensor]:
        """Plan the memory, and return this rank's bins with their rows of the user's own system matrix."""
        communicator, job = self._communicator, self._job
        part, dtype = source.row_shares(communicator.size)[communicator.rank], job.float_type(None, source.float_type)
        job.make_plan(Size(*source.shape, source.entries, dtype.itemsize, on_host=job.kernels))
        with communicator.together():
            rows = sparse.as_matrix(source.read(part, 0, dtype)).to(communicator.device)
            checks.refuse_entries(rows, part.start, source, "a system matrix holds finite values of 0 or more")
        return part, rows

    def _sensitivities(self) -> tuple[Tensor, Tensor]:
        """Return each pixel's sum over all bins, and which of this rank's bins see no pixel and have no background."""
        sensitivity = self._counts.new_zeros(math.prod(self._shape))
        blind = torch.zeros_like(self._counts, dtype=torch.bool)
        for part, (along_bins, along_pixels) in self._blockwise(lambda form, part, rows: (part, form.sums(rows))):
            blind[part] = along_bins + self._background[part] == 0
            sensitivity += along_pixels
        sensitivity = self._communicator.all_reduce(sensitivity).view(self._shape)
        if not sensitivity.any():
            raise DataError(
                "no bin sees any pixel, as the system matrix is all 0; give one with entries, or more detectors"
            )
        return sensitivity, blind

    def start(self, state: State | None) -> None:
        if state is None:
            self._image = self._plain = self._floored(torch.full_like(self._sensitivity, self._level))
            self._flows, self._run = self._image.new_zeros(len(self._shape), *self._shape), 0
        else:
            self._image, self._plain, self._flows = (state[name].to(self._communicator.device) for name in _STORED)
            self._run = int(state["run"])
        self._excess, self._emissions = self._evaluate(self._image)

    def step(self) -> Progress:
        before = self._excess
        plain, self._flows = self._penalty.m_step(self._image, self._emissions, self._sensitivity, self._flows)
        plain = self._floored(plain)
        momentum = self._run / (self._run + 3) * self._job.options["accelerate"]
        leap = _log_ratio(plain, self._plain).mul_(momentum)
        leap.add_(_log_ratio(plain, self._image), alpha=_OVERSTEP * bool(momentum))
        after, emissions = self._evaluate(image := self._floored(leap.exp_().mul_(plain)))
        self._run += 1
        if not after <= before and momentum:
            after, emissions = self._evaluate(image := plain)
            self._run = 1
        self._plain = plain
        if after <= before:
            self._image, self._excess, self._emissions = image, after, emissions
        return Progress(self._excess + self._saturated, relative_fall(before, self._excess, 1e-13 * self._total))

    def state(self) -> State:
        arrays = zip(_STORED, (self._image, self._plain, self._flows), strict=True)
        return {name: array.cpu() for name, array in arrays} | {"run": number(self._run)}

    def _floored(self, image: Tensor) -> Tensor:
        image = image.clamp(min=_FLOOR * self._level)
        return image if self._penalty.strength else image.masked_fill_(self._sensitivity == 0, 0)

    def _blockwise(self, work: Callable[[Any, slice, Tensor], T]) -> Iterable[T]:
        """Give `work` the module that projects, and some bins with their rows. The kernels need no blocks."""
        if self._job.kernels and sparse.is_sparse(self._system):
            from lightning_kan.solvers.pet import kernels

            return [work(kernels, slice(None), self._system)]
        return self._job.blocks.map(
            len(self._counts), lambda part: work(em, part, sparse.take_rows(self._system, part))
        )

    def _evaluate(self, image: Tensor) -> tuple[float, Tensor]:
        """Return how far the objective is above that of a perfect fit, and the emissions expected of each pixel."""
        flat, sums = image.flatten(), image.new_zeros(image.numel() + 1)

        def work(form: Any, part: slice, rows: Tensor) -> tuple[Tensor, Tensor]:
            return form.project(rows, self._counts[part], self._background[part], flat)

        for total, back in self._blockwise(work):
            sums[0] += total
            sums[1:] += back
        self._communicator.all_reduce(sums)
        excess = float(sums[0] + (self._sensitivity * image).sum()) + self._offset + self._penalty(image)
        return self._communicator.agree(excess), image * sums[1:].view(self._shape)


def _log_ratio(image: Tensor, earlier: Tensor) -> Tensor:
    return (image / earlier).nan_to_num_(1).clamp_(1 / _LONGEST_LEAP, _LONGEST_LEAP).log_()


def _shape_of_image(size: int | list[int] | None, bins: int, system: MatrixSource | None) -> tuple[int, ...]:
    if system is None:
        if (detectors := detectors_for(bins)) is None:
            raise DataError(
                f"there are {bins:,} counts, which is not one for each pair of any number of detectors; "
                "give n (n - 1) / 2 of them, or your own system matrix"
            )
        return image_shape(size or max(1, detectors // 2))
    pixels = system.shape[1]
    if size is None and math.isqrt(pixels) ** 2 != pixels:
        raise DataError(f"the system matrix has {pixels:,} columns, which is no square; give the image's sides as size")
    if math.prod(shape := image_shape(size or math.isqrt(pixels))) != pixels:
        raise DataError(
            f"size gives an image shaped {shape}, but the system matrix has {pixels:,} columns; make them agree"
        )
    return shape
