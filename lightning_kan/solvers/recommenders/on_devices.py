"""The search for each user's best items in plain torch, as it runs on GPUs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.precision import exact_products
from lightning_kan.matrix.memory import shared_bytes
from lightning_kan.solvers.recommenders import ranking


class Search:
    """`Catalogue.best` on one device, among the items `rows`. They stay there if they take under half of its room."""

    def __init__(self, device: torch.device, items: Tensor, rows: np.ndarray | None) -> None:
        self._device, self._rows = device, rows
        self._items = items.to(device) if 2 * items.nbytes < shared_bytes(device) else items

    def __call__(self, queries: np.ndarray, k: int, barred: tuple[np.ndarray, np.ndarray]) -> tuple[Any, Any]:
        pairs, rows = ranking.entries(*barred), self._rows
        if rows is not None:
            pairs = pairs[:, np.isin(pairs[1], rows)]
            pairs[1] = rows.searchsorted(pairs[1])
        users, who, what = (torch.from_numpy(each).to(self._device) for each in (queries, *pairs))
        with exact_products():
            found = ranking.best_items(users, self._items, (who.contiguous(), what), min(k, len(self._items)))
        scores, best = (each.cpu().numpy() for each in found)
        return best if rows is None else np.where(best < 0, -1, rows[best]), scores


def searches_on(devices: Any, items: Tensor, excluded: np.ndarray | None, among: np.ndarray | None) -> list[Search]:
    """Return a search for each of a list of devices, or for each of so many GPUs."""
    if isinstance(devices, int | np.integer):
        if not 0 < devices <= (count := torch.cuda.device_count()):
            raise ValueError(f"devices is {devices}, but this machine has {count} GPUs; leave it out to use the CPU")
        devices = [f"cuda:{number}" for number in range(devices)]
    elif isinstance(devices, str | torch.device):
        devices = [devices]
    if excluded is not None:
        among = np.setdiff1d(np.arange(len(items)) if among is None else among, excluded)
    items = items if among is None else items[among]
    return [Search(torch.device(device), items, among) for device in devices]
