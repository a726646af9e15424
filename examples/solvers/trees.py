"""Tell gamma rays from hadrons with boosted trees: `python trees.py [magic.parquet]`.

The simulated telescope events are by Bock, from UCI. Without them, the rows are made up.
"""

import sys

import lightning as L
import numpy as np

from lightning_kan import TableDataModule
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint, Plots
from lightning_kan.solvers import BoostedTrees

if sys.argv[1:]:
    table = TableDataModule(sys.argv[1], target="label", split_column="split")
else:
    x = np.random.default_rng(0).normal(size=(1000, 3))
    table = TableDataModule(x, target=x[:, 0] * x[:, 1] > 0.5)

best = BestCheckpoint("runs/trees")
trainer = L.Trainer(strategy="kan_ps", devices=1, logger=False, callbacks=[BackgroundAUPR(), best, Plots()])
trainer.fit(BoostedTrees(), table)

print(f"The pictures are in {best.folder / 'plots'}")
print(f"Best validation AUPR: {best.best_model_score:.4f}")
