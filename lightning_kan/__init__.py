"""FastKAN on tuned kernels, an asynchronous parameter server and background AUPR for PyTorch Lightning.

Importing this package registers the strategies "kan_ps", "kan_ps_ensemble" and "kan_deepspeed", and hides
Lightning's start-up tips.
"""

from lightning_kan._core.collector import paused as _paused

with _paused():
    from lightning_kan import callbacks, data, matrix, metrics, solvers, strategies
    from lightning_kan._core.checkpoint import CheckpointError, find_best_checkpoint
    from lightning_kan._core.quiet import hide_banners as _hide_banners
    from lightning_kan.data import TableDataModule
    from lightning_kan.kan import FastKAN, FastKANLayer
    from lightning_kan.models import KANClassifier, KANRegressor
    from lightning_kan.runs.fit import fit

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "FastKAN",
    "FastKANLayer",
    "KANClassifier",
    "KANRegressor",
    "TableDataModule",
    "callbacks",
    "data",
    "find_best_checkpoint",
    "fit",
    "matrix",
    "metrics",
    "solvers",
    "strategies",
]

_hide_banners()
