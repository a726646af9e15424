"""LightningModules that are trained by gradient."""

from lightning_kan.models.classifier import KANClassifier
from lightning_kan.models.regressor import KANRegressor

__all__ = ["KANClassifier", "KANRegressor"]
