"""What a user has said about reading a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_kan.data.encoding.targets import Task
from lightning_kan.data.io.table import CsvOptions

Columns = str | int | Sequence[str | bool | int]


@dataclass(frozen=True)
class Choices:
    """`TableDataModule` documents these. `target` names columns, and `sample_weight` does or is the weights."""

    target: Any
    task: Task | None
    split_column: str | int | None
    id_column: str | int | None
    sample_weight: Any
    val_fraction: float
    seed: int
    positive_label: object
    ignore_columns: Columns
    text_columns: Columns
    max_categories: int
    csv: CsvOptions | None
    stream: bool | None

    @property
    def weight_column(self) -> str | int | None:
        return self.sample_weight if isinstance(self.sample_weight, str | int) else None
