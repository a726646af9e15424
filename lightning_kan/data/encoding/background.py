"""The made-up rows against which a model's scores are explained. A checkpoint holds them, and no row of the table."""

import base64

import numpy as np
import torch
from torch import Tensor

_MOST_ROWS, _FEWEST_ROWS, _ROWS_TIMES_COLUMNS = 32, 2, 2048


def draw_background(sample: np.ndarray, owners: np.ndarray) -> str:
    """Returns, as text, a Latin hypercube of encoded rows: each column's quantiles, in an order of its own.

    `owners` (width) has the table's column of each column of x. Wide tables get fewer rows, as each costs more.
    """
    firsts = np.unique(owners, return_index=True)[1]
    count = min(max(_ROWS_TIMES_COLUMNS // len(firsts), _FEWEST_ROWS), _MOST_ROWS)
    quantiles = ((np.arange(count) + 0.5) * len(sample) / count).astype(int)
    shuffled = quantiles[np.random.RandomState(0).rand(count, len(firsts)).argsort(0)]
    rows = np.take_along_axis(sample[:, firsts].argsort(0, kind="stable"), shuffled, 0)
    return base64.b64encode(
        np.take_along_axis(sample, rows[:, owners], 0).astype(f"<f{sample.itemsize}").tobytes()
    ).decode()


def read_background(text: str, width: int, kind: type[np.floating]) -> Tensor:
    return torch.from_numpy(
        np.frombuffer(base64.b64decode(text), np.dtype(kind).newbyteorder("<")).astype(kind).reshape(-1, width)
    )
