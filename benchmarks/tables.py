"""The tables that the benchmarks of several workers train on."""

import pyarrow as pa
import torch
from torch import Tensor

from benchmarks.contenders import Problem
from lightning_kan import TableDataModule

RANDOM, GENERATED = "random", "generated"

_FEATURES = 24
_POSITIVE_SHARE = 0.02


def generated(rows: int) -> tuple[Tensor, Tensor]:
    """Return 24 normal features, and labels whose log-odds hold curves and interactions of 16. About 2% are 1."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, _FEATURES, generator=generator)
    curves = torch.sin(2 * x[:, 0:3]).sum(1) + x[:, 3:6].abs().sum(1) + 0.5 * x[:, 6:10].sum(1)
    interactions = x[:, 10] * x[:, 11] + torch.tanh(2 * x[:, 12]) * x[:, 13] + 2 * ((x[:, 14] > 0.5) & (x[:, 15] < 0))
    latent = curves + interactions + torch.rand(rows, generator=generator).logit(1e-7)
    return x, (latent > latent.kthvalue(round(rows * (1 - _POSITIVE_SHARE))).values).float()


def open_table(name: str, rows: int) -> TableDataModule:
    """Return `rows` training rows of noise or of `generated`, or a Parquet file with a `label` and a `split`."""
    if name == RANDOM:
        problem = Problem.random((768, 1), rows + 512, batches=1)
        return TableDataModule(problem.x.numpy(), problem.y.squeeze(1).numpy(), val_fraction=512 / (rows + 512))
    if name == GENERATED:
        x, y = generated(rows + rows // 10 + rows // 5)
        split = ["train"] * rows + ["val"] * (rows // 10) + ["test"] * (rows // 5)
        columns = {f"x{index}": column.contiguous().numpy() for index, column in enumerate(x.T)}
        return TableDataModule(pa.table(columns | {"label": y.numpy(), "split": split}), "label", "split")
    return TableDataModule(name, "label", "split")
