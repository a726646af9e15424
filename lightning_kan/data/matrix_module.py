"""The LightningDataModule for a plain matrix."""

from collections.abc import Sequence
from typing import Any, Literal

from lightning.pytorch import LightningDataModule

from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import internal
from lightning_kan.data.errors import DataError
from lightning_kan.data.io.table import CsvOptions
from lightning_kan.data.matrices.opening import open_matrix
from lightning_kan.data.matrices.source import MatrixSource, in_another_order


class MatrixDataModule(LightningDataModule):
    """A matrix (rows, columns) for `NMF` or `MDS`. Every row is fitted, unscaled, and each rank reads only its own.

    Args:
        path: An npy, npz (dense or SciPy sparse), mtx or PLINK bed file, or any table that `TableDataModule` reads.
            It may be at any fsspec URL. From Python, also an array, a tensor, a sparse matrix, a data frame or a
            `DistMatrix`. An empty cell or NaN is missing.
        weights: A matrix of weights, in any of those forms: of the entries for `NMF`, and of the pairs for `MDS`.
            Where a weight is 0 or False, the value plays no part.
        id_column: The column that names the rows. By default a first or last column of distinct words does.
        ignore_columns: Columns to leave out, as names, positions or globs.
        dtype: The type to compute in. By default the narrower one that holds the input exactly.
        csv: Settles what a text file leaves ambiguous.

    Example:
        >>> data = MatrixDataModule([[1.0, 2.0], [3.0, float("nan")]], weights=[[1, 2], [1, 0]])
        >>> from_a_file = MatrixDataModule("spectra.csv", id_column="sample", dtype="float32")  # Read at the fit.
    """

    def __init__(
        self,
        path: str | Any,
        *,
        weights: str | Any = None,
        id_column: str | int | None = None,
        ignore_columns: str | int | Sequence[str | bool | int] = (),
        dtype: Literal["float32", "float64"] | None = None,
        csv: CsvOptions | None = None,
    ) -> None:
        super().__init__()
        if dtype not in (None, "float32", "float64"):
            raise DataError(f"dtype is {dtype!r}; give 'float32' or 'float64'")
        self.path, self.weights, self.dtype, self.csv = path, weights, as_builtins(dtype), csv
        self._aside = {"id_column": id_column, "ignore_columns": ignore_columns}

    @internal
    def open_matrix(self, only: list[str] | None = None) -> MatrixSource:
        """Open the matrix without reading it. With `only`, a table's other columns are left out."""
        return open_matrix(self.path, self.csv, self._aside, only)

    @internal
    def open_weights(self, shape: tuple[int, int], beside: MatrixSource) -> MatrixSource | None:
        """Open any weights. Raises DataError unless they have this shape, and any names in the order of `beside`."""
        if self.weights is None:
            return None
        source = open_matrix(self.weights, self.csv)
        if source.shape != shape:
            raise DataError(f"the weights in {source.origin} are shaped {source.shape}; give them the shape {shape}")
        if in_another_order(source.column_names(), beside.column_names()) or (
            (names := source.row_names()) and in_another_order(names, beside.row_names())
        ):
            raise DataError(f"the weights in {source.origin} have the matrix's names in another order; sort them alike")
        return source
