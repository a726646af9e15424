"""Draw a map from road distances: `python mds.py [eurodist.csv]`.

The distances between 21 European cities are from R's `datasets`. Without them, the towns are made up.
"""

import sys

import lightning as L
import numpy as np

from lightning_kan.data import MatrixDataModule
from lightning_kan.solvers import MDS

towns = np.random.default_rng(0).random((30, 2)) * 1000
roads = sys.argv[1] if sys.argv[1:] else abs(towns[:, None] - towns).sum(2)

model = MDS(dim=2, precomputed=True)
L.Trainer(strategy="kan_ps", devices=1, logger=False, enable_checkpointing=False).fit(model, MatrixDataModule(roads))

model.pictures()["embedding"].savefig("embedding.png")
pairs = len(model.embedding) * (len(model.embedding) - 1) / 2
print(f"Typical error in km: {(model.objective / pairs) ** 0.5:.0f}")
