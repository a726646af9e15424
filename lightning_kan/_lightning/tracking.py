"""Giving a run's config, pictures and model to Weights & Biases. Without a `WandbLogger`, nothing happens."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from lightning_kan._core.files import AnyPath, local_copy


def record_config(trainer: Trainer, config: dict[str, Any]) -> None:
    for logger in _loggers(trainer):
        logger.log_hyperparams(config)


def record_summary(trainer: Trainer, summary: dict[str, Any]) -> None:
    for logger in _loggers(trainer):
        logger.experiment.summary.update(summary)


def upload_pictures(trainer: Trainer, paths: list[AnyPath]) -> None:
    for logger in _loggers(trainer):
        for path in paths:
            with local_copy(path, keep=False) as file:
                logger.log_image(f"plots/{path.stem}", [str(file)], step=trainer.global_step)


def upload_model(trainer: Trainer, path: AnyPath, metadata: dict[str, Any]) -> None:
    """Upload a checkpoint that nothing will write again, under the names of Lightning's own artifacts."""
    for logger in _loggers(trainer):
        import wandb

        artifact = wandb.Artifact(f"model-{logger.experiment.id}", type="model", metadata=metadata)
        with local_copy(path) as file:
            artifact.add_file(str(file), name="model.ckpt")
        logger.experiment.log_artifact(artifact, aliases=["latest", "best"])


def _loggers(trainer: Trainer) -> Iterable[WandbLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)] if trainer.is_global_zero else []
