"""Readers of numeric matrices, which do no preprocessing, and let each rank read only its own rows or columns."""

from lightning_kan.data.matrices.opening import open_matrix
from lightning_kan.data.matrices.source import MISSING_GENOTYPE, MatrixSource, RowReader

__all__ = ["MISSING_GENOTYPE", "MatrixSource", "RowReader", "open_matrix"]
