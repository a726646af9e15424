"""Unmix a hyperspectral image into four materials: `python nmf.py [jasper_ridge.npy]`.

Jasper Ridge is by NASA/JPL (AVIRIS), as prepared by Zhu and others. Without it, the spectra are made up.
"""

import sys

import lightning as L
import numpy as np

from lightning_kan.data import MatrixDataModule
from lightning_kan.solvers import NMF

if sys.argv[1:]:
    pixels = np.load(sys.argv[1])
else:
    random, bands = np.random.default_rng(0), np.linspace(0, 1, 100)
    spectra = np.exp(-(((bands - np.array([[0.1], [0.4], [0.6], [0.9]])) / 0.12) ** 2))
    pixels = random.poisson(1000 * random.dirichlet([0.3] * 4, 2000) @ spectra)

model = NMF(rank=4)
L.Trainer(strategy="kan_ps", devices=1, logger=False, enable_checkpointing=False).fit(model, MatrixDataModule(pixels))

model.pictures()["components"].savefig("components.png")
print(f"The first pixel holds {model.transform(pixels[:1])[0].numpy().round(1)} of each material.")
print(f"Explained: {1 - model.objective / np.square(pixels, dtype=float).sum():.4f}")
