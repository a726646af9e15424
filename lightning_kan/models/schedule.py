"""A KAN's early stopping and learning rate schedule under a Trainer."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lightning_kan._core.criteria import Criterion
from lightning_kan._core.protocols import Pacing
from lightning_kan._lightning.loops import epochs_done
from lightning_kan._lightning.trainer import async_worker, callbacks_of, ranks_keep_in_step
from lightning_kan.models.defaults import Defaults
from lightning_kan.models.soap import SOAP
from lightning_kan.models.step import rate_factor

_PATIENCE, _FEWEST_SCORES, _SHARE = 10, 4, 1 / 3
_LARGE_GAIN, _MOST_DOUBLINGS = 0.02, 2


class DefaultEarlyStopping(EarlyStopping, Pacing):
    """Early stopping after ten scores with no gain. If it is `paced`, it goes by the budget of epochs instead.

    It then waits for a third of the budget, since at a high learning rate much of the gain comes only as that falls.
    And if the last third still gained 0.02 in AUPR, or 2% in RMSE, it doubles the budget, up to twice. The schedule is
    then at its middle again.
    """

    def __init__(self, criterion: Criterion, *, paced: bool) -> None:
        super().__init__(criterion.monitor, mode=criterion.mode, patience=_PATIENCE, strict=False, check_finite=False)
        self._criterion, self.paced = criterion, paced
        self._scores: list[float] = []
        self._doublings = 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scores": list(self._scores), "doublings": self._doublings}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._scores, self._doublings = list(state_dict.get("scores", ())), state_dict.get("doublings", 0)

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        self._scores.append(float(current))
        return super()._evaluate_stopping_criteria(current)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.paced:
            return
        epochs = _SHARE * (trainer.max_epochs or 0)
        if trainer.current_epoch == 0:  # How often the scores come is not known yet, and a stream may never end.
            self.patience = max(_PATIENCE, math.ceil(epochs))
        else:
            self.patience = max(_FEWEST_SCORES, math.ceil(epochs * max(1.0, len(self._scores) / trainer.current_epoch)))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self.may_lengthen(trainer) and trainer.strategy.reduce_boolean_decision(self._is_still_gaining()):
            trainer.fit_loop.max_epochs, self._doublings = 2 * (trainer.current_epoch + 1), self._doublings + 1
            rank_zero_info(f"{self.monitor} is still improving, so the fit goes on to {trainer.max_epochs} epochs.")

    def may_lengthen(self, trainer: Trainer) -> bool:
        is_the_end = trainer.current_epoch + 1 == trainer.max_epochs and not trainer.should_stop
        # Asynchronous workers have shared out the epochs, and end one by one.
        return self.paced and is_the_end and self._doublings < _MOST_DOUBLINGS and async_worker(trainer) is None

    def _is_still_gaining(self) -> bool:
        merits = [*map(self._criterion.merit, self._scores)]
        if not (earlier := merits[: -math.ceil(_SHARE * len(merits))]):
            return False
        return merits[-1] - max(earlier) > _LARGE_GAIN * (1 if self.mode == "max" else abs(max(earlier)))


def doublings_in(checkpoint: dict[str, Any]) -> int:
    """Return how often the budget of a checkpoint's fit had been doubled."""
    states = checkpoint.get("callbacks", {}).items()
    return max(
        (state.get("doublings", 0) for key, state in states if DefaultEarlyStopping.__name__ in str(key)), default=0
    )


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


def _batches_to_a_step(trainer: Trainer) -> int:
    if (worker := async_worker(trainer)) is not None:
        return worker.gradients_to_a_step() or 1
    return trainer.world_size if ranks_keep_in_step(trainer) else 1


def _for_the_living(trainer: Trainer, usual: Defaults | None) -> float:
    if usual is None or (worker := async_worker(trainer)) is None:
        return 1.0
    gradients = worker.gradients_to_a_step()
    rate = usual.rate_for(worker.live_workers()) if gradients is None else usual.rate_for_server(gradients)
    return rate / usual.rate_for(trainer.world_size)


class Schedule(LambdaLR):
    """A scheduler that follows `rate_factor`. A resume keeps this fit's own peak learning rate and weight decay.

    `usual` are the defaults, if the peak is theirs. It then follows the number of asynchronous workers that are alive.
    """

    def __init__(self, optimizer: Optimizer, trainer: Trainer, usual: Defaults | None = None) -> None:
        def factor(_: int) -> float:
            for group in optimizer.param_groups if isinstance(optimizer, SOAP) else ():
                group["batches"] = float(_batches_to_a_step(trainer))
            return rate_factor(trainer.global_step, _progress(trainer)) * _for_the_living(trainer, usual)

        super().__init__(optimizer, factor)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        peaks = self.base_lrs
        super().load_state_dict(state_dict)
        for group, peak, stored in zip(self.optimizer.param_groups, peaks, self.base_lrs, strict=True):
            rate = group["lr"] * (peak / stored if stored else 0.0)
            group.update(lr=rate, initial_lr=peak, weight_decay=self.optimizer.defaults["weight_decay"])
        self.base_lrs = peaks
