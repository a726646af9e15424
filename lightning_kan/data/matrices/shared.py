"""A `DistMatrix` as a solver's input. Each rank reads only the share that it holds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_kan._core.partition import steps
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.table import CHUNK_VALUES
from lightning_kan.data.matrices.dense import ArraySource
from lightning_kan.data.matrices.source import MatrixSource, Positions, numpy_type


def is_dist_matrix(given: object) -> bool:
    return hasattr(given, "resplit")


class SharedSource(MatrixSource):
    """Readable once `dealt` has put the rows, or the columns, where a solver wants them."""

    def __init__(self, matrix: Any) -> None:
        own = matrix.local.values().numel() if matrix.is_sparse else None
        self._matrix = matrix
        super().__init__("the DistMatrix", matrix.shape, numpy_type(matrix.dtype), own)

    def dealt(self, communicator: Any, axis: int | None) -> MatrixSource:
        matrix = self._matrix
        with communicator.together():
            self._check_ranks(communicator.rank, communicator.size)
        if axis is None:
            return ArraySource(matrix.to_dense().gather().cpu().numpy(), self.origin)
        source = SharedSource(matrix.resplit("columns" if axis else "rows"))
        if source.entries is not None:
            source.entries = int(communicator.reduce_numbers([source.entries])[0])
        return source

    def read(self, part: slice, axis: int, dtype: torch.dtype | None = None) -> Any:
        assert (part, ("rows", "columns")[axis]) == (self._matrix.part, self._matrix.split)
        return (self._matrix.T if axis else self._matrix).local.to(dtype or self.float_type)

    def entry_chunks(self, rank: int, ranks: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the rows, columns and values of this rank's entries."""
        self._check_ranks(rank, ranks)
        entries, matrix = self._matrix.local.cpu().to_sparse_coo().coalesce(), self._matrix
        firsts = [[matrix.part.start * (matrix.split == split)] for split in ("rows", "columns")]
        for part in steps(len(entries.values()), CHUNK_VALUES // 8):
            rows, columns = entries.indices()[:, part].numpy() + firsts
            yield rows, columns, entries.values()[part].numpy()

    def _check_ranks(self, rank: int, ranks: int) -> None:
        if ((own := self._matrix.communicator).rank, own.size) != (rank, ranks):
            raise DataError(
                f"the DistMatrix is split over {own.size} ranks, but the fit has {ranks}; "
                "give the Trainer the same ranks, as under torchrun"
            )

    def fill(self, out: np.ndarray, rows: slice, columns: Positions) -> None:
        raise DataError("only a fit takes a DistMatrix; on rank 0, give its `local` rows or what `gather` returns")
