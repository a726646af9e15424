"""A solver's predictions as tables."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from torch import Tensor


def as_tables(blocks: Iterable[Tensor], columns: list[str], row_names: list[str] | None) -> Iterator[pa.Table]:
    """Name the columns of each block (n, columns), and put any names of the rows before them, as `id`."""
    first = 0
    for block in blocks:
        ids = {} if row_names is None else {"id": pa.array(row_names[first : first + len(block)], pa.string())}
        yield pa.table(ids | dict(zip(columns, block.double().T.contiguous().numpy(), strict=True)))
        first += len(block)
