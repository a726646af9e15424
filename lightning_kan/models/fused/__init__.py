"""The `tabular` network on a CPU as one native program, in tiles of rows that stay in cache.

`TabularKAN` and `Objective` are the specification, and run in its place wherever it does not apply.
"""

from lightning_kan.models.fused.dispatch import backpropagate, forget, loss, outputs

__all__ = ["backpropagate", "forget", "loss", "outputs"]
