"""When our models stop if nobody says, and their rate along the way."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lightning_kan._core.criteria import Criterion
from lightning_kan._core.protocols import epochs_done, ranks_keep_in_step
from lightning_kan._lightning.trainer import callbacks_of

_PATIENCE = 10
_WARM_UP_STEPS, _LONGEST_WARM_UP = 10, 0.1
_FINAL_RATE = 0.02


class DefaultEarlyStopping(EarlyStopping):
    """Wait for ten scores with no gain, or for `share` of the budget's epochs if that is more."""

    def __init__(self, criterion: Criterion, share: float) -> None:
        super().__init__(criterion.monitor, mode=criterion.mode, patience=_PATIENCE, strict=False, check_finite=False)
        self._share = share

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.patience = max(_PATIENCE, int(self._share * (trainer.max_epochs or 0)))


def rate_factor(trainer: Trainer) -> float:
    """Return the share of the full rate for the next step: a short warm-up, then a cosine down to a fiftieth.

    It is worked out from where the trainer stands, so it stays right on a resume with other limits or workers.
    """
    progress = 0.0
    if trainer.max_steps > 0:
        progress = trainer.global_step / trainer.max_steps
    if (epochs := trainer.max_epochs or 0) > 0:
        progress = max(progress, epochs_done(trainer) / epochs)
    # Ranks that keep in step must have the same rate, and their clocks differ.
    for timer in () if ranks_keep_in_step(trainer) else callbacks_of(trainer, Timer):
        if (remaining := timer.time_remaining()) is not None:
            progress = max(progress, (elapsed := timer.time_elapsed()) / max(elapsed + remaining, 1e-9))
    cosine = (1 + math.cos(math.pi * min(progress, 1.0))) / 2
    warmth = max((trainer.global_step + 1) / _WARM_UP_STEPS, progress / _LONGEST_WARM_UP)
    return min(1.0, warmth) * (_FINAL_RATE + (1 - _FINAL_RATE) * cosine)


class Schedule(LambdaLR):
    """Follow `rate_factor`. A resume keeps the peak rate and weight decay that this fit's optimiser was built with."""

    def __init__(self, optimizer: Optimizer, trainer: Trainer) -> None:
        super().__init__(optimizer, lambda _: rate_factor(trainer))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        peaks = self.base_lrs
        super().load_state_dict(state_dict)
        for group, peak, stored in zip(self.optimizer.param_groups, peaks, self.base_lrs, strict=True):
            rate = group["lr"] * (peak / stored if stored else 0.0)
            group.update(lr=rate, initial_lr=peak, weight_decay=self.optimizer.defaults["weight_decay"])
        self.base_lrs = peaks
