"""Tables in, batches out: readers, fitted preprocessing, shards and the data module."""

from lightning_kan.data.errors import DataError
from lightning_kan.data.module import TableDataModule
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.data.shards.convert import convert
from lightning_kan.data.table import CsvOptions

__all__ = ["CsvOptions", "DataError", "Preprocessing", "TableDataModule", "convert"]
