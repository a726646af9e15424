"""Emission tomography: a ring scanner's system matrix, a phantom to scan, and the reconstruction."""

from lightning_kan.solvers.pet.phantom import phantom, simulate
from lightning_kan.solvers.pet.ring import ring_system

__all__ = ["phantom", "ring_system", "simulate"]
