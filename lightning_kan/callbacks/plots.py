"""The pictures of a run's best model."""

import os

import numpy as np
import pyarrow as pa
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_kan._core.checkpoint import BEST, read_any_checkpoint
from lightning_kan._core.criteria import BY_AUPR
from lightning_kan._core.files import as_path
from lightning_kan._core.protocols import ReadsTables, implements
from lightning_kan._core.table_files import write_tables
from lightning_kan._core.thresholds import curves_of
from lightning_kan._lightning import tracking
from lightning_kan._lightning.trainer import callback_of, is_fast_dev_run
from lightning_kan.callbacks import effects
from lightning_kan.callbacks.background import BackgroundScore
from lightning_kan.callbacks.best_checkpoint import BestCheckpoint
from lightning_kan.callbacks.scoring import Scorer

PLOTS = "plots"


class Plots(Callback):
    """A callback that draws the best model on the validation rows, and gives the pictures to the loggers.

    They are the precision-recall curve (for a regressor, predicted against true), the score against time, the features'
    importance, and the learned curves of the leading ones. The last two need `x` to be a matrix. Their
    numbers, and those of the precision-recall curve, are written beside them as CSV.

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
        loader = background.ranking_loader(trainer)
        outputs, y = scorer.rows(loader)
        tables = {}
        if criterion == BY_AUPR:
            title = "Best checkpoint, validation rows"
            pictures = {"precision_recall": figures.precision_recall({"": outputs}, y, title)}
            tables["precision_recall"] = _curves_table(scorer, outputs, y)
        else:
            pictures = {"predictions": figures.predicted_against_true(outputs, y, scorer.names)}
        history = [(result.seconds, result.step, result.metrics[criterion.monitor]) for result in background.results]
        if (progress := figures.progress(history, criterion)) is not None:
            pictures[criterion.name] = progress
        if (found := effects.measure(scorer, loader, probabilities=criterion == BY_AUPR)) is not None:
            pictures["importance"] = figures.importance(found.importance, found.unit)
            pictures["curves"] = figures.curves(found.curves, found.output_names, found.response)
            tables |= found.tables()
        folder = self.folder or path.parent / PLOTS
        for name, table in tables.items():
            write_tables(folder / f"{name}.csv", table)
        tracking.upload_pictures(
            trainer, [figures.save(figure, folder / f"{name}.png") for name, figure in pictures.items()]
        )


def _curves_table(scorer: Scorer, outputs: Tensor, y: Tensor) -> pa.Table:
    """Our models' thresholds are probabilities, and any other module's are its own scores."""
    if implements(model := scorer.module, ReadsTables) and scorer.scores is None:
        model.note_validation(outputs, y)
    curves = scorer.notes().get("curves") or curves_of(outputs.double(), y)
    columns = dict(zip(("threshold", "precision", "recall"), curves["points"].T.contiguous().numpy(), strict=True))
    if len(counts := curves["counts"].numpy()) == 1:
        return pa.table(columns)
    return pa.table({"output": np.repeat(scorer.names or np.arange(len(counts)), counts), **columns})
