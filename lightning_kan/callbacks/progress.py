"""What a run prints while it works: the model's size, and its progress."""

import math
import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar
from lightning.pytorch.utilities import rank_zero_info
from tqdm.auto import tqdm

_SECONDS_BETWEEN_DRAWINGS, _SECONDS_BETWEEN_LINES = 0.2, 30.0


class ModelSize(ModelSummary):
    """A summary in one line. Lightning's table counts 0 FLOPs for a module that has no `example_input_array`."""

    @staticmethod
    def summarize(summary_data: Any, total: int, trainable: int, megabytes: float, *_: Any, **__: Any) -> None:  # type: ignore[override]
        rank_zero_info(f"The model has {trainable:,} trainable parameters, and takes {megabytes:,.1f} MB.")


class Progress(ProgressBar):
    """One bar for a whole fit or pass, drawn five times a second. A log gets a line every 30 seconds in its place.

    Lightning's own bars draw at every batch, which can take as long as the step, and do so into a file too.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None
        self._place: tuple[str, int, float] = ("", 0, math.inf)
        self._due = 0.0

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
        tqdm.write(sep.join(map(str, values)), file, end)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        epoch, batches = trainer.current_epoch, trainer.num_training_batches
        steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        if 0 < (in_all := (trainer.max_epochs or 0) * batches) < steps * trainer.accumulate_grad_batches:
            self._reach(f"Epoch {epoch}", epoch * int(batches) + batch_idx + 1, in_all)
        else:
            self._reach("Training", trainer.global_step, steps)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn == "validate":
            self.has_dataloader_changed(dataloader_idx)
            self._reach("Validating", batch_idx + 1, self.total_val_batches_current_dataloader)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.has_dataloader_changed(dataloader_idx)
        self._reach("Testing", batch_idx + 1, self.total_test_batches_current_dataloader)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._reach("Predicting", batch_idx + 1, trainer.num_predict_batches[dataloader_idx])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.should_stop or self._place[1] >= self._place[2]:  # Others print before `on_train_end` comes here.
            self._close()

    def on_train_end(self, *_: Any) -> None:
        self._close()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._close()

    on_test_epoch_end = on_predict_end = on_exception = on_train_end  # type: ignore[assignment]

    def _reach(self, title: str, done: int, total: float) -> None:
        self._place = title, done, total
        if not self._enabled or (now := time.monotonic()) < self._due:
            return
        if self._bar is None:
            # With `disable=None`, tqdm draws only on a terminal or in a notebook's widget.
            known = None if math.isinf(total) else total
            self._bar = tqdm(desc=title, total=known, initial=done, file=sys.stdout, disable=None, dynamic_ncols=True)
        elif self._bar.disable:
            out_of = "" if math.isinf(total) else f" of {int(total):,}"
            print(", ".join([f"{title}: {done:,}{out_of}", *self._figures()]), flush=True)
        else:
            self._draw(self._bar)
        self._due = now + (_SECONDS_BETWEEN_LINES if self._bar.disable else _SECONDS_BETWEEN_DRAWINGS)

    def _figures(self) -> list[str]:
        return [f"{name}={value:.4g}" for name, value in self.trainer.progress_bar_metrics.items()]

    def _draw(self, bar: tqdm) -> None:
        title, bar.n, _ = self._place
        bar.set_description_str(title, refresh=False)
        bar.set_postfix_str(", ".join(self._figures()))

    def _close(self) -> None:
        if self._bar is not None and not self._bar.disable:
            self._draw(self._bar)
            self._bar.close()
        self._bar, self._due = None, 0.0
