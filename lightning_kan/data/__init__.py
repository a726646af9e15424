"""Readers of tables and matrices, fitted preprocessing, shards, and the data modules."""

from lightning_kan.data.errors import DataError
from lightning_kan.data.interactions import InteractionsDataModule
from lightning_kan.data.matrices.module import MatrixDataModule
from lightning_kan.data.module import TableDataModule
from lightning_kan.data.scan import ScanDataModule
from lightning_kan.data.shards.convert import convert
from lightning_kan.data.survival import SurvivalDataModule
from lightning_kan.data.table import CsvOptions

__all__ = [
    "CsvOptions",
    "DataError",
    "InteractionsDataModule",
    "MatrixDataModule",
    "ScanDataModule",
    "SurvivalDataModule",
    "TableDataModule",
    "convert",
]
