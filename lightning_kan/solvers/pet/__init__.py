"""Emission tomography: a ring scanner's system matrix, a phantom to scan, and the reconstruction."""

from lightning_kan.solvers.pet.scanner import phantom, ring_system, simulate

__all__ = ["phantom", "ring_system", "simulate"]
