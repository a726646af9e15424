"""The blocking evaluation pass of our models, in which every row counts exactly once."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_kan import _private
from lightning_kan.metrics import aupr_metrics
from lightning_kan.models.loss import masked_loss
from lightning_kan.rows import Rows


class EvaluationRows:
    """Collect logits and labels batch by batch, then log the loss and AUPR over those of all ranks."""

    def __init__(self) -> None:
        self._rows = Rows()

    def add(self, logits: Tensor, y: Tensor) -> None:
        self._rows.add(torch.stack([logits.cpu().double(), y.reshape(logits.shape).cpu().double()], dim=-1))

    def log(self, module: LightningModule, prefix: str, loader: Any, names: list[str] | None) -> None:
        rows, self._rows = self._rows.all(), Rows()
        if len(rows) == 0 or module.trainer.sanity_checking:
            return
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler) and torch.distributed.is_initialized():
            # The sampler deals rows out in turn, and repeats some at the end to make the ranks' shares equal.
            gathered = module.trainer.strategy.all_gather(rows.to(module.device)).cpu()
            rows = gathered.transpose(0, 1).flatten(0, 1)[: len(sampler.dataset)]  # type: ignore[arg-type]
        logits, y = rows.unbind(-1)
        metrics = {f"{prefix}/loss": masked_loss(logits, y).item()}
        in_background = any(hasattr(callback, "logs_val_aupr") for callback in _private.callbacks(module.trainer))
        if not (in_background and module.trainer.state.fn == TrainerFn.FITTING):
            metrics = aupr_metrics(prefix, logits, y, names) | metrics
        for name, value in metrics.items():
            # Every rank holds the same value. Saying so stops Lightning from advising `sync_dist` under `ddp`.
            in_step = torch.distributed.is_initialized()
            module.log(name, value, prog_bar=name == f"{prefix}/aupr", sync_dist=in_step, reduce_fx="max")
