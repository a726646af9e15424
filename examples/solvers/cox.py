"""Find the genes that bear on survival: `python cox.py [lymphoma.parquet]`.

The lymphoma cohort is by Lenz and others, from the R package bujar. Without it, the cohort is made up.
"""

import sys

import lightning as L
import numpy as np

from lightning_kan.data import SurvivalDataModule
from lightning_kan.solvers import CoxLasso

if sys.argv[1:]:
    cohort = SurvivalDataModule(sys.argv[1], target=["time", "event"], val_fraction=0.3)
else:
    random = np.random.default_rng(0)
    genes = random.normal(size=(300, 1000))
    outcomes = 5 * random.exponential(np.exp(genes[:, 7] - genes[:, 42])), random.random(300) < 0.7
    cohort = SurvivalDataModule(genes, target=outcomes, val_fraction=0.3)

model = CoxLasso(regularization="auto", ties="efron")
L.Trainer(strategy="kan_ps", devices=1, logger=False, enable_checkpointing=False).fit(model, cohort)

model.pictures()["path"].savefig("path.png")
print(f"{model.coef.count_nonzero()} genes, at a penalty of {model.chosen_regularization:.3g}")
print(f"The first patient's chance to outlive 5 years: {model.survival(cohort, [5])[1][0, 0]:.2f}")
print(f"Concordance on the rows that chose the penalty: {model.concordance(cohort, 'val'):.3f}")
