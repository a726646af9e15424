"""Readers of tables and matrices, fitted preprocessing, shards, and the data modules."""

from lightning_kan.data.errors import DataError
from lightning_kan.data.interactions_module import InteractionsDataModule
from lightning_kan.data.io.table import CsvOptions
from lightning_kan.data.matrix_module import MatrixDataModule
from lightning_kan.data.scan_module import ScanDataModule
from lightning_kan.data.shards.convert import convert
from lightning_kan.data.survival_module import SurvivalDataModule
from lightning_kan.data.table_module import TableDataModule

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
