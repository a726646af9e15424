"""FastKAN on tuned kernels, an asynchronous parameter server and background AUPR for PyTorch Lightning.

Importing this package registers the strategies "kan_ps", "kan_ps_ensemble" and "kan_deepspeed".
"""

from lightning_kan import callbacks, matrix, metrics, solvers, strategies
from lightning_kan.checkpoints import find_best_checkpoint
from lightning_kan.data import TableDataModule
from lightning_kan.kan import FastKAN, FastKANLayer
from lightning_kan.models import KANClassifier, KANRegressor
from lightning_kan.runs.notebook import fit

__all__ = [
    "FastKAN",
    "FastKANLayer",
    "KANClassifier",
    "KANRegressor",
    "TableDataModule",
    "callbacks",
    "find_best_checkpoint",
    "fit",
    "matrix",
    "metrics",
    "solvers",
    "strategies",
]
