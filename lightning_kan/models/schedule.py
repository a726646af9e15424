"""A KAN's early stopping and learning rate schedule under a Trainer."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lightning_kan._core.criteria import Criterion
from lightning_kan._lightning.loops import epochs_done
from lightning_kan._lightning.trainer import callbacks_of, ranks_keep_in_step
from lightning_kan.models.step import rate_factor

_PATIENCE = 10


class DefaultEarlyStopping(EarlyStopping):
    """Early stopping that waits for ten scores with no gain, or for `share` of the budget's epochs if that is more."""

    def __init__(self, criterion: Criterion, share: float) -> None:
        super().__init__(criterion.monitor, mode=criterion.mode, patience=_PATIENCE, strict=False, check_finite=False)
        self._share = share

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.patience = max(_PATIENCE, int(self._share * (trainer.max_epochs or 0)))


def _progress(trainer: Trainer) -> float:
    """Return the share of the fit that is done, by whichever limit is nearest.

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
    return progress


class Schedule(LambdaLR):
    """A scheduler that follows `rate_factor`. A resume keeps this fit's own peak learning rate and weight decay."""

    def __init__(self, optimizer: Optimizer, trainer: Trainer) -> None:
        super().__init__(optimizer, lambda _: rate_factor(trainer.global_step, _progress(trainer)))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        peaks = self.base_lrs
        super().load_state_dict(state_dict)
        for group, peak, stored in zip(self.optimizer.param_groups, peaks, self.base_lrs, strict=True):
            rate = group["lr"] * (peak / stored if stored else 0.0)
            group.update(lr=rate, initial_lr=peak, weight_decay=self.optimizer.defaults["weight_decay"])
        self.base_lrs = peaks
