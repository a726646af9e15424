"""A `DistMatrix` as a solver's input. Each rank reads only the share that it holds."""

from typing import Any

import numpy as np
import torch

from lightning_kan.data.errors import DataError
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
            if (matrix.communicator.rank, matrix.communicator.size) != (communicator.rank, communicator.size):
                raise DataError(
                    f"the DistMatrix is split over {matrix.communicator.size} ranks, but the fit has "
                    f"{communicator.size}; give the Trainer the same ranks, as under torchrun"
                )
        if axis is None:
            return ArraySource(matrix.to_dense().gather().cpu().numpy(), self.origin)
        source = SharedSource(matrix.resplit("columns" if axis else "rows"))
        if source.entries is not None:
            source.entries = int(communicator.reduce_numbers([source.entries])[0])
        return source

    def read(self, part: slice, axis: int, dtype: torch.dtype | None = None) -> Any:
        assert (part, ("rows", "columns")[axis]) == (self._matrix.part, self._matrix.split)
        return (self._matrix.T if axis else self._matrix).local.to(dtype or self.float_type)

    def fill(self, out: np.ndarray, rows: slice, columns: Positions) -> None:
        raise DataError("only a fit takes a DistMatrix; on rank 0, give its `local` rows or what `gather` returns")
