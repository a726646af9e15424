"""Matrices that are split over ranks, the collectives beneath them, and the memory planner."""

from lightning_kan.matrix.communicator import Communicator, RankLostError
from lightning_kan.matrix.dist_matrix import DistMatrix
from lightning_kan.matrix.planner import MemoryPlan, MemoryPlanError

__all__ = ["Communicator", "DistMatrix", "MemoryPlan", "MemoryPlanError", "RankLostError"]
