"""Callbacks that work with any LightningModule."""

from lightning_kan.callbacks.background_aupr import BackgroundAUPR, Result
from lightning_kan.callbacks.best_checkpoint import BestCheckpoint
from lightning_kan.callbacks.scaling_report import ScalingReport

__all__ = ["BackgroundAUPR", "BestCheckpoint", "Result", "ScalingReport"]
