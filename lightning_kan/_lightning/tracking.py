"""Gives a run's options, scores, pictures and model to W&B, MLflow and TensorBoard, each as it can hold them.

A tracker that fails gives a warning, since the run folder has all of this too.
"""

import logging
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_kan._core.files import AnyPath, local_copy

log = logging.getLogger(__name__)

_OF_ONE_OUTPUT = re.compile(r"(\w+/(?:aupr|rmse))/(.*)", re.S)


def record_config(trainer: Trainer, config: dict[str, Any]) -> None:
    """The module's own options reach every logger through Lightning, as they are really used."""

    def record(logger: Logger) -> None:
        if isinstance(logger, WandbLogger):
            logger.log_hyperparams(config)
        elif isinstance(logger, MLFlowLogger):
            logger.log_hyperparams({name: part for name, part in config.items() if name != "model"})
        elif isinstance(logger, TensorBoardLogger):  # It shows only the first set of hyperparameters that it gets.
            logger.experiment.add_text("config", f"```\n{yaml.safe_dump(config)}```")

    _for_each(trainer, "the config", record)


def needs_own_name(trainer: Trainer, name: str) -> bool:
    """Whether a score must go through `record_scores`, since some logger cannot take its name."""
    return bool(_OF_ONE_OUTPUT.fullmatch(name)) and any(isinstance(each, MLFlowLogger) for each in trainer.loggers)


def record_scores(trainer: Trainer, scores: Mapping[str, float], step: int, *, save: bool = False) -> None:
    def record(logger: Logger) -> None:
        is_mlflow = isinstance(logger, MLFlowLogger)
        logger.log_metrics({_for_mlflow(name) if is_mlflow else name: x for name, x in scores.items()}, step=step)
        if save:
            logger.save()

    _for_each(trainer, "scores", record)


def record_summary(trainer: Trainer, summary: dict[str, Any]) -> None:
    numbers = {name: x for name, x in summary.items() if isinstance(x, int | float) and math.isfinite(x)}

    def record(logger: Logger) -> None:
        if isinstance(logger, WandbLogger):
            logger.experiment.summary.update(summary)
        elif isinstance(logger, MLFlowLogger | TensorBoardLogger):
            logger.log_metrics({name: float(x) for name, x in numbers.items()}, step=trainer.global_step)
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.close()

    _for_each(trainer, "the summary", record)


def upload_pictures(trainer: Trainer, paths: list[AnyPath]) -> None:
    def upload(logger: Logger) -> None:
        from matplotlib.image import imread

        for path in paths if isinstance(logger, WandbLogger | MLFlowLogger | TensorBoardLogger) else ():
            with local_copy(path, keep=False) as file:
                if isinstance(logger, WandbLogger):
                    logger.log_image(f"plots/{path.stem}", [str(file)], step=trainer.global_step)
                elif isinstance(logger, MLFlowLogger):
                    logger.experiment.log_artifact(logger.run_id, str(file), "plots")
                elif isinstance(logger, TensorBoardLogger):
                    picture = imread(file)[:, :, :3]
                    logger.experiment.add_image(f"plots/{path.stem}", picture, trainer.global_step, dataformats="HWC")

    _for_each(trainer, "the pictures", upload)


def upload_model(trainer: Trainer, path: AnyPath, metadata: dict[str, Any]) -> None:
    """Upload a checkpoint that nothing will write again. W&B gets it under the names of Lightning's own artifacts."""

    def upload(logger: Logger) -> None:
        if isinstance(logger, WandbLogger):
            import wandb

            artifact = wandb.Artifact(f"model-{logger.experiment.id}", type="model", metadata=metadata)
            with local_copy(path) as file:
                artifact.add_file(str(file), name="model.ckpt")
            logger.experiment.log_artifact(artifact, aliases=["latest", "best"])
        elif isinstance(logger, MLFlowLogger):
            with local_copy(path) as file:
                logger.experiment.log_artifact(logger.run_id, str(file), "model")

    _for_each(trainer, "the best model", upload)


def finalize_early(trainer: Trainer) -> None:
    """Finalize the trackers of a fit that has ended well, and drop any that fails. Lightning would raise from `fit`."""

    def finalize(logger: Logger) -> None:
        if isinstance(logger, WandbLogger | MLFlowLogger | TensorBoardLogger):
            logger.finalize("success")

    failed = _for_each(trainer, "the end of the run", finalize)
    trainer.loggers = [logger for logger in trainer.loggers if logger not in failed]


def _for_mlflow(name: str) -> str:
    """Its file store makes a file of each name, so `val/aupr` cannot also be a folder."""
    if (found := _OF_ONE_OUTPUT.fullmatch(name)) is None:
        return name
    return f"{found[1]}_of_" + re.sub(r"[^a-zA-Z0-9_ -]", lambda odd: f".{ord(odd[0]):x}", found[2])


def _for_each(trainer: Trainer, what: str, give: Callable[[Logger], None]) -> list[Logger]:
    """Return the loggers that failed."""
    failed: list[Logger] = []
    for logger in trainer.loggers if trainer.is_global_zero else ():
        try:
            give(logger)
        except Exception as error:  # Each tracker has exceptions of its own.
            if not isinstance(logger, WandbLogger | MLFlowLogger | TensorBoardLogger):
                raise
            log.warning("%s did not take %s: %s", type(logger).__name__, what, error)
            failed.append(logger)
    return failed
