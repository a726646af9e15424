"""The LightningDataModule for an emission scan."""

from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule

from lightning_kan._core.files import as_path, is_path
from lightning_kan._core.protocols import internal
from lightning_kan.data.errors import DataError
from lightning_kan.data.io import names_files
from lightning_kan.data.io.arrays import NumpyFile, as_array
from lightning_kan.data.io.cache import cached_copy
from lightning_kan.data.io.table import CsvOptions
from lightning_kan.data.matrices import MatrixSource, open_matrix


class ScanDataModule(LightningDataModule):
    """The counts (bins) of an emission scan, for `PET`.

    Args:
        path: The counts, as an array or a file that `MatrixDataModule` reads. For a ring scanner there is one for each
            pair of detectors `i < j`, in the order of `numpy.triu_indices`, or a square matrix with those above its
            diagonal. With `system` there is one for each of its rows, in any shape.
        system: Your own system matrix (bins, pixels), sparse or dense. Each rank reads only its own rows.
        background: The expected counts that do not come from the image, such as randoms: a number, or one for each bin.
        csv: Settles what a text file leaves ambiguous.

    Example:
        >>> ring = ScanDataModule(np.array([5, 9, 4, 6, 8, 3]), background=0.5)  # The 6 pairs of 4 detectors.
        >>> own = ScanDataModule(np.array([5, 9, 4, 6]), system=np.eye(4))  # 4 bins and 4 pixels.
    """

    def __init__(
        self,
        path: str | Any,
        *,
        system: str | Any = None,
        background: float | str | Any = 0.0,
        csv: CsvOptions | None = None,
    ) -> None:
        super().__init__()
        self.path, self.system, self.background, self.csv = path, system, background, csv

    @internal
    def read_scan(self) -> tuple[np.ndarray, np.ndarray, MatrixSource | None]:
        """Return the counts (bins), the background (bins), and any system matrix, not yet read."""
        counts, system = self._read(self.path, "the counts"), None
        if self.system is not None:
            system = open_matrix(self.system, self.csv)
            if system.shape[0] != len(counts):
                raise DataError(
                    f"there are {len(counts):,} counts, but the system matrix {system.origin} is shaped "
                    f"{system.shape}; give it a row for each count and a column for each pixel"
                )
        background = self._read(self.background, "the background")
        if len(background) not in (1, len(counts)):
            raise DataError(
                f"the background has {len(background):,} values; give one, or one for each of {len(counts):,}"
            )
        return counts, np.broadcast_to(background, counts.shape), system

    def _read(self, given: Any, what: str) -> np.ndarray:
        if is_path(given) and (path := as_path(given)).suffix.lower() == ".npy" and path.is_file():
            values = NumpyFile.load(cached_copy(path), repr(str(given)))[""]
        elif names_files(given) or hasattr(given, "columns") or hasattr(given, "tocsr"):
            blocks = open_matrix(given, self.csv).blocks()
            values = np.concatenate([block if isinstance(block, np.ndarray) else block.toarray() for block in blocks])
        else:
            values = as_array(given)
        if values.dtype.kind not in "biuf":
            raise DataError(f"{what} must be real numbers; got {values.dtype}")
        if self.system is None and values.ndim == 2 and 1 not in values.shape:
            if values.shape[0] != values.shape[1]:
                raise DataError(
                    f"the shape of {what} is {values.shape}; for a ring scanner give one value for each pair of "
                    "detectors, as a vector or a square matrix, or else give your own system matrix"
                )
            above, below = (each[np.triu_indices(len(values), 1)] for each in (values, values.T))
            if below.any() and not np.array_equal(above, below):
                raise DataError(f"the square matrix of {what} is not symmetric; put each pair above the diagonal")
            values = above
        values = values.astype(np.float64).reshape(-1)
        if (wrong := ~(np.isfinite(values) & (values >= 0))).any():
            raise DataError(f"bin {wrong.argmax()} of {what}, counted from 0, is {values[wrong][0]:g}; give 0 or more")
        return values
