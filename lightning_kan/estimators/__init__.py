"""scikit-learn estimators over the same modules. They return NumPy, print nothing and leave no files."""

from lightning_kan.estimators.matrices import MDS, NMF, CoxLasso
from lightning_kan.estimators.recommenders import ALS, BPR
from lightning_kan.estimators.tables import FalkonClassifier, FalkonRegressor, KANClassifier, KANRegressor

__all__ = [
    "ALS",
    "BPR",
    "MDS",
    "NMF",
    "CoxLasso",
    "FalkonClassifier",
    "FalkonRegressor",
    "KANClassifier",
    "KANRegressor",
]
