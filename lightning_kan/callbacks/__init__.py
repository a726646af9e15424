"""Callbacks that work with any LightningModule."""

from lightning_kan._core.scaling import JobReport, WorkerReport
from lightning_kan.callbacks.background import BackgroundAUPR, BackgroundRMSE, Result
from lightning_kan.callbacks.best_checkpoint import BestCheckpoint
from lightning_kan.callbacks.plots import Plots
from lightning_kan.callbacks.scaling_report import ScalingReport

__all__ = [
    "BackgroundAUPR",
    "BackgroundRMSE",
    "BestCheckpoint",
    "JobReport",
    "Plots",
    "Result",
    "ScalingReport",
    "WorkerReport",
]
