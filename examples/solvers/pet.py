"""Scan a phantom with a ring of detectors, and reconstruct it under total variation: `python pet.py`."""

import lightning as L
import numpy as np

from lightning_kan.data import ScanDataModule
from lightning_kan.solvers import PET
from lightning_kan.solvers.pet import phantom, simulate

counts, truth = simulate(phantom(64), detectors=160, total=1e6)

model = PET(size=64, penalty="tv", regularization=0.3)
L.Trainer(strategy="kan_ps", devices=1, logger=False, enable_checkpointing=False).fit(model, ScanDataModule(counts))

model.pictures()["image"].savefig("image.png")
print(f"Relative error: {np.linalg.norm(model.image.numpy() - truth) / np.linalg.norm(truth):.3f}")
