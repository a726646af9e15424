"""The features of a Cox model, split over the ranks and held in their own type."""

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.partition import even_counts, parts
from lightning_kan.data import DataError
from lightning_kan.data.matrices import MISSING_GENOTYPE, MatrixSource
from lightning_kan.matrix import sparse
from lightning_kan.solvers import threads
from lightning_kan.solvers.cox import kernels
from lightning_kan.solvers.engine import Job


def with_means_for_gaps(lines: Tensor, fitted: Tensor) -> Tensor:
    """Return features (k, n) with each NaN replaced by its feature's mean over the `fitted` (n) rows that have one."""
    values = sparse.stored(lines)
    if not (gaps := values.isnan()).any():
        return lines
    counted = fitted.double()[:, None]
    sums, lacking = (
        sparse.times(sparse.with_values(lines, x.double()), counted)
        for x in (values.nan_to_num(0, torch.inf, -torch.inf), gaps)
    )
    means = (sums / (counted.sum() - lacking).clamp(min=1)).to(values.dtype)
    if sparse.is_sparse(lines):
        means = means[sparse.entries(lines)[0], 0]
    return sparse.with_values(lines, torch.where(gaps, means, values))


class Features:
    """This rank's features, `part`, stored one to a row. The methods are collective.

    `means` and `spreads` are their means and standard deviations over the fitted rows.
    """

    def __init__(
        self, source: MatrixSource, dtype: torch.dtype, fitted: np.ndarray, job: Job, *, imputes: bool = False
    ) -> None:
        self._job, communicator = job, job.communicator
        self._counts = even_counts(source.shape[1], communicator.size)
        self.part = parts(self._counts)[communicator.rank]
        with communicator.together():
            self._lines = sparse.as_matrix(source.read(self.part, 1, dtype)).to(communicator.device)
            if imputes and dtype != torch.int8:
                self._lines = with_means_for_gaps(self._lines, torch.from_numpy(fitted).to(communicator.device))
            self._fused = job.kernels and not sparse.is_sparse(self._lines)
            self.means, self.spreads = self._moments(fitted.astype(np.float64))
            if (wrong := ~np.isfinite(self.spreads)).any():
                column = int(wrong.argmax())
                line = sparse.dense(sparse.take_rows(self._lines, slice(column, column + 1)))[0]
                row = int(line.abs().nan_to_num(torch.inf, torch.inf).argmax())
                held = "a missing value" if line[row].isnan() else f"{float(line[row]):g}"
                raise DataError(
                    f"there is {held} in {source.place(row, self.part.start + column)}; give a finite number. "
                    "With impute='mean', and among dense int8 genotypes, a missing one counts as the mean"
                )

    def products(self, vector: np.ndarray) -> np.ndarray:
        """Return the product of each of this rank's centred features with a vector (n) whose sum is 0. It is local."""
        out = np.empty(len(self.means))
        if self._fused:
            arrays = self._lines.numpy(), np.arange(len(out)), self.means, vector, out
            threads.spread(self._lines.numel(), lambda *share: kernels.products(*arrays, *share))
        else:
            column = torch.from_numpy(vector).to(self._lines.device)[:, None]

            def work(part: slice) -> None:
                block = sparse.take_rows(self._lines, part)
                block = block.double() if sparse.is_sparse(block) else self._centred(block, self.means[part])
                out[part] = sparse.times(block, column)[:, 0].cpu().numpy()

            self._job.blocks.run(len(out), work)
        return np.where(self.spreads > 0, out, 0.0)

    def to_first_rank(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return on rank 0 the features at these sorted positions (k, n), and their means and spreads (k, 2)."""
        communicator = self._job.communicator
        own = positions[(positions >= self.part.start) & (positions < self.part.stop)] - self.part.start
        if sparse.is_sparse(self._lines):
            lines = [sparse.dense(sparse.take_rows(self._lines, slice(j, j + 1))) for j in own.tolist()]
            chosen = torch.cat([self._lines.values().new_empty(0, self._lines.shape[1]), *lines])
        else:
            chosen = self._lines.index_select(0, torch.from_numpy(own).to(self._lines.device))
        received = np.diff(np.searchsorted(positions, np.cumsum([0, *self._counts]))) * (communicator.rank == 0)
        counts = [len(own)] + [0] * (communicator.size - 1), received.tolist()
        moments = torch.from_numpy(np.stack([self.means[own], self.spreads[own]], 1))
        return communicator.exchange(chosen.cpu(), *counts).numpy(), communicator.exchange(moments, *counts).numpy()

    def _moments(self, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, spreads = np.empty((2, self._lines.shape[0]))
        if self._fused:
            arrays = self._lines.numpy(), fitted, means, spreads
            threads.spread(self._lines.numel(), lambda *share: kernels.moments(*arrays, *share))
            return means, spreads
        counted = torch.from_numpy(fitted).to(self._lines.device)

        def work(part: slice) -> None:
            block = sparse.dense(sparse.take_rows(self._lines, part))
            present = counted * (block != MISSING_GENOTYPE if block.dtype == torch.int8 else torch.ones_like(block))
            first = block.gather(1, present.argmax(1, keepdim=True)).double()
            gaps, count = (block - first) * present, present.sum(1).clamp(min=1)
            mean = gaps.sum(1) / count
            means[part] = (first[:, 0] + mean).cpu().numpy()
            spreads[part] = (gaps.square().sum(1) / count - mean**2).abs().sqrt().cpu().numpy()

        self._job.blocks.run(len(means), work)
        return means, spreads

    @staticmethod
    def _centred(block: Tensor, means: np.ndarray) -> Tensor:
        gaps = block - torch.from_numpy(means).to(block.device)[:, None]
        return gaps.masked_fill_(block == MISSING_GENOTYPE, 0) if block.dtype == torch.int8 else gaps
