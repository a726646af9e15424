"""LightningModules whose state is split over the ranks, and in which one iteration is one step."""

from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers.cox.model import CoxLasso
from lightning_kan.solvers.driver import ConvergenceWarning
from lightning_kan.solvers.engine import Engine, Job, Progress, Size
from lightning_kan.solvers.falkon.model import Falkon
from lightning_kan.solvers.mds.model import MDS
from lightning_kan.solvers.module import Solver
from lightning_kan.solvers.nmf.model import NMF
from lightning_kan.solvers.pet.model import PET
from lightning_kan.solvers.recommenders.models import ALS, BPR
from lightning_kan.solvers.trees.model import BoostedTrees

__all__ = [
    "ALS",
    "BPR",
    "MDS",
    "NMF",
    "PET",
    "BoostedTrees",
    "ConvergenceWarning",
    "CoxLasso",
    "Engine",
    "Falkon",
    "Job",
    "Needs",
    "Progress",
    "Size",
    "Solver",
]
