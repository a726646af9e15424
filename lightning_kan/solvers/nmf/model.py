"""`NMF`: the LightningModule, and the transform of new rows."""

from collections.abc import Iterator
from typing import Any, Literal

import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.data import MatrixDataModule
from lightning_kan.data.matrices import MatrixSource, RowReader
from lightning_kan.matrix import sparse
from lightning_kan.solvers import checks
from lightning_kan.solvers.engine import Engine, unpack_json
from lightning_kan.solvers.module import Solver
from lightning_kan.solvers.nmf import entries, updates
from lightning_kan.solvers.nmf.engine import NMFEngine, penalised

_SWEEPS_AT_A_TIME, _MOST_ROUNDS = 25, 200


class NMF(Solver):
    """Non-negative matrix factorisation of X (rows, columns) as `W` (rows, rank) times `H` (rank, columns).

    It minimises the squared Frobenius error over the entries that are not missing, plus the penalties.

    Args:
        rank: The number of components.
        method: The update rule. "hals", hierarchical alternating least squares with momentum, is by far the fastest.
        regularization: The strength of the L2 penalty, the sum of squares of W and of H.
        l1: The strength of the L1 penalty, the sum of W and of H.
        seed: Seeds the initialisation. By default that of `seed_everything`, or 0.
        tolerance: Stop once the objective falls by less than this share of itself in a step.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.

    Example:
        >>> from lightning import Trainer
        >>> model, x = NMF(rank=1), torch.tensor([[1.0, 2.0], [2.0, 4.0], [3.0, 6.0]])
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(model, MatrixDataModule(x))
        >>> torch.allclose(model.W @ model.H, x, atol=1e-3)
        True
    """

    data_class = MatrixDataModule
    shrinkable = "rank"

    def __init__(
        self,
        rank: int = 10,
        *,
        method: Literal["hals", "multiplicative", "projected_gradient"] = "hals",
        regularization: float = 0.0,
        l1: float = 0.0,
        seed: int | None = None,
        tolerance: float = 1e-4,
        memory: int | str | None = None,
        memory_slack: float = 0.9,
    ) -> None:
        super().__init__()
        checks.whole_numbers(self.hparams, "rank")
        checks.choice(self.hparams, "method", *updates.METHODS)
        checks.amounts(self.hparams, "regularization", "l1")

    @staticmethod
    def engine_class() -> type[Engine]:
        return NMFEngine

    @property
    def W(self) -> Tensor:
        return self.fitted["W"]

    @property
    def H(self) -> Tensor:
        return self.fitted["H"]

    def transform(self, rows: Any) -> Tensor:
        """Return the W (n, rank) that best fits new rows with H fixed. `rows` is a `MatrixDataModule` or its `path`."""
        return torch.cat([*self._transformed(self._open(rows))[1]])

    def predictions(self, data: MatrixDataModule) -> Iterator[pa.Table]:
        source, blocks = self._transformed(data)
        return source.result_tables(blocks, [f"component{k}" for k in range(len(self.H))])

    def results(self) -> dict[str, Any]:
        return {"W.npy": self.W, "H.npy": self.H}

    def pictures(self) -> dict[str, Any]:
        from lightning_kan.solvers import figures

        return super().pictures() | {"components": figures.components(self.W, self.H)}

    def _transformed(self, data: MatrixDataModule) -> tuple[MatrixSource, Iterator[Tensor]]:
        names = unpack_json(self.fitted["column_names"])
        source = data.open_matrix(names)
        weighing, columns = data.open_weights(source.shape, source), source.find_columns(names, self.H.shape[1])

        def blocks() -> Iterator[Tensor]:
            first, reader = 0, None if weighing is None else RowReader(weighing.blocks(columns))
            for block in map(sparse.as_matrix, source.blocks(columns)):
                weights = None if reader is None else sparse.as_matrix(reader.take(block.shape[0]))
                checked = entries.checked(block, weights, first, source, weighing)
                for part in steps(block.shape[0], max(1, (1 << 22) // len(self.H) ** 2)):
                    yield self._solve(checked.take(part))
                first += block.shape[0]

        return source, blocks()

    def _solve(self, rows: entries.Entries) -> Tensor:
        from lightning_kan.solvers.nmf import kernels

        penalties = self.hparams["regularization"], self.hparams["l1"]
        gram, cross = penalised(*rows.equations_of_rows(self.H.double()), *penalties)
        left = torch.zeros_like(cross)
        for _ in range(_MOST_ROUNDS):
            left, before = kernels.hals(left, gram, cross, _SWEEPS_AT_A_TIME), left
            if ((left - before).abs() <= 1e-9 * left.amax(0)).all():
                break
        return left.T.to(self.H.dtype)
