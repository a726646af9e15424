"""The blocking evaluation pass of our models, in which every row counts exactly once."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_kan.rows import Rows


class EvaluationRows:
    """Collect outputs and labels of one shape batch by batch, and in the end those of all ranks."""

    def __init__(self) -> None:
        self._rows = Rows()

    def add(self, outputs: Tensor, y: Tensor) -> None:
        self._rows.add(torch.stack([outputs.cpu().double(), y.reshape(outputs.shape).cpu().double()], dim=-1))

    def take(self, module: LightningModule, loader: Any) -> tuple[Tensor, Tensor] | None:
        rows, self._rows = self._rows.all(), Rows()
        if len(rows) == 0 or module.trainer.sanity_checking:
            return None
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler) and torch.distributed.is_initialized():
            # The sampler deals rows out in turn, and repeats some at the end to make the ranks' shares equal.
            gathered = module.trainer.strategy.all_gather(rows.to(module.device)).cpu()
            rows = gathered.transpose(0, 1).flatten(0, 1)[: len(sampler.dataset)]  # type: ignore[arg-type]
        return rows[..., 0], rows[..., 1]


def log_on_every_rank(module: LightningModule, metrics: dict[str, float], on_the_bar: str) -> None:
    for name, value in metrics.items():
        # Every rank holds the same value. Saying so stops Lightning from advising `sync_dist` under `ddp`.
        in_step = torch.distributed.is_initialized()
        module.log(name, value, prog_bar=name == on_the_bar, sync_dist=in_step, reduce_fx="max")
