"""Tell handwritten eights from the other digits, on two asynchronous workers.

The data is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak): 1,797 rows, a tenth of them eights.
"""

import sys

import lightning as L
from sklearn.datasets import load_digits

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint

pixels, digit = load_digits(return_X_y=True)
best = BestCheckpoint(sys.argv[1] if len(sys.argv) > 1 else "runs/digits")

trainer = L.Trainer(
    strategy="kan_ps",
    accelerator="cpu",
    devices=2,
    max_epochs=20,
    callbacks=[BackgroundAUPR(), best],
    logger=False,
)
trainer.fit(KANClassifier(), TableDataModule(pixels, digit == 8, batch_size=64))

print(f"Best validation AUPR: {best.best_model_score:.4f}")
print(f"Checkpoint: {best.best_model_path}")
