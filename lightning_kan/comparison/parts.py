"""A table's training, validation and test rows in the form that trees take."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_kan.data import TableDataModule
from lightning_kan.data.batches import TableRows
from lightning_kan.data.preprocessing import Preprocessing


class Part(NamedTuple):
    x: Tensor
    """As the KAN takes it."""
    cells: np.ndarray
    """Float32 (n, features): numbers with NaN for a gap, and a category as its index."""
    y: Tensor
    weights: np.ndarray | None


class Parts(NamedTuple):
    train: Part
    val: Part
    test: Part
    categorical: list[int]
    """Which of the features are categories."""
    fitted: Preprocessing


def read_parts(table: TableDataModule) -> Parts:
    """Hold all the rows in memory. The trees get each text column as one categorical feature, and gaps as gaps."""
    loaders = table.train_dataloader(), table.val_dataloader(), table.test_dataloader()
    fitted = table.preprocessing
    categorical = [number for number, origin in enumerate(fitted.origins()) if origin.categories is not None]
    train, val, test = (_part(loader, fitted) for loader in loaders)
    return Parts(train, val, test, categorical, fitted)


def _part(loader: Any, fitted: Preprocessing) -> Part:
    rows = loader.dataset
    batches = [rows.__getitems__(range(len(rows)))] if isinstance(rows, TableRows) else list(loader)
    x, y, *weights = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    encoded, origins = x.numpy(), fitted.origins()
    cells = np.empty((len(x), len(origins)), np.float32, order="F")
    for number, origin in enumerate(origins):
        block = encoded[:, origin.columns]
        if origin.categories is not None:
            cells[:, number] = np.where(block.any(1), block.argmax(1), block.shape[1])
        else:
            cells[:, number] = (
                block[:, 0] if origin.gap is None else np.where(encoded[:, origin.gap], np.nan, block[:, 0])
            )
    return Part(x, cells, y, weights[0].numpy() if weights else None)
