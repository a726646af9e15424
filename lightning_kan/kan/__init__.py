"""FastKAN as plain ``nn.Module``s, and the kernels that run it. Nothing here knows of Lightning."""

from lightning_kan.kan.graphs import GraphedStep
from lightning_kan.kan.modules import FastKAN, FastKANLayer

__all__ = ["FastKAN", "FastKANLayer", "GraphedStep"]
