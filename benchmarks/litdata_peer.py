"""LitData's loaders over float32 rows on the local disk, in the calling process. It needs the `litdata` extra."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

_ROWS = 51_200


def loaders(folder: Path, features: int, batch_size: int) -> dict[str, Iterable[Any]]:
    """Return shuffling loaders by name. Each gives unscaled (batch, features) tensors and no labels."""
    x = torch.randn(_ROWS, features)

    def dataset(name: str, items: Iterable[torch.Tensor], block: int | None = None) -> StreamingDataset:
        (folder / name).mkdir()
        cache = Cache(str(folder / name), chunk_bytes="64MB", item_loader=block and TokensLoader())
        for index, item in enumerate(items):
            cache[index] = item
        cache.done()
        cache.merge()
        return StreamingDataset(str(folder / name), shuffle=True, item_loader=block and TokensLoader(block))

    return {
        "LitData, a row an item": StreamingDataLoader(dataset("rows", x), batch_size=batch_size),
        "LitData's mapped `TokensLoader`": StreamingDataLoader(
            dataset("tokens", (part.flatten() for part in x.split(batch_size)), features), batch_size=batch_size
        ),
        "LitData with batches that never change": dataset("batches", x.split(batch_size)),
    }
