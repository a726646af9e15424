"""Matrices of numbers, taken as they are, of which each rank reads its own rows or columns."""

from lightning_kan.data.matrices.opening import open_matrix
from lightning_kan.data.matrices.source import MISSING_GENOTYPE, MatrixSource, RowReader

__all__ = ["MISSING_GENOTYPE", "MatrixSource", "RowReader", "open_matrix"]
