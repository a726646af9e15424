"""LightningModules that are trained by gradient."""

from lightning_kan.models.classifier import KANClassifier

__all__ = ["KANClassifier"]
