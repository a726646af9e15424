"""The pictures of a run's best model."""

import os

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_kan._core.checkpoint import BEST, read_any_checkpoint
from lightning_kan._core.criteria import BY_AUPR
from lightning_kan._core.files import as_path
from lightning_kan._lightning import tracking
from lightning_kan._lightning.trainer import callback_of, is_fast_dev_run
from lightning_kan.callbacks import effects
from lightning_kan.callbacks.background import BackgroundScore
from lightning_kan.callbacks.best_checkpoint import BestCheckpoint

PLOTS = "plots"


class Plots(Callback):
    """A callback that draws the best model on the validation rows, and gives the pictures to any `WandbLogger`.

    They are the precision-recall curve (for a regressor, predicted against true), the score against time, the features'
    importance, and the learned curves of the leading ones. The last two need `x` to be a matrix.

    Args:
        folder: Where to write: a folder or an fsspec URL. By default, `plots` in the folder of `BestCheckpoint`.

    Example:
        >>> from lightning_kan.callbacks import BackgroundAUPR
        >>> trainer = Trainer(accelerator="cpu", callbacks=[BackgroundAUPR(), BestCheckpoint("run"), Plots()])
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = None if folder is None else as_path(folder).absolute()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or is_fast_dev_run(trainer):
            return
        if callback_of(trainer, BestCheckpoint) is None:
            raise ValueError("Plots draws the best checkpoint: add BestCheckpoint() to the callbacks")
        if callback_of(trainer, BackgroundScore) is None:
            raise ValueError("Plots draws what a background callback scores: add one, or call a solver's pictures()")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        best, background = callback_of(trainer, BestCheckpoint), callback_of(trainer, BackgroundScore)
        if best is None or not best.best_model_path or background is None or background.snapshot_scorer is None:
            return
        from lightning_kan._core import figures  # Importing the package must not load matplotlib.

        assert best.folder is not None
        scorer, criterion, path = background.snapshot_scorer, background.score_criterion, best.folder / BEST
        scorer.module.load_state_dict(read_any_checkpoint(path)["state_dict"])
        loader = background._validation_loader(trainer)
        outputs, y = scorer.rows(loader)
        if criterion == BY_AUPR:
            pictures = {
                "precision_recall": figures.precision_recall({"": outputs}, y, "Best checkpoint, validation rows")
            }
        else:
            pictures = {"predictions": figures.predicted_against_true(outputs, y, scorer.names)}
        history = [(result.seconds, result.step, result.metrics[criterion.monitor]) for result in background.results]
        if (progress := figures.progress(history, criterion)) is not None:
            pictures[criterion.name] = progress
        if (found := effects.measure(scorer, loader, probabilities=criterion == BY_AUPR)) is not None:
            pictures["importance"] = figures.importance(found.importance, found.unit)
            pictures["curves"] = figures.curves(found.curves, found.output_names, found.response)
        folder = self.folder or path.parent / PLOTS
        tracking.upload_pictures(
            trainer, [figures.save(figure, folder / f"{name}.png") for name, figure in pictures.items()]
        )
