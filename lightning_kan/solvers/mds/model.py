"""`MDS`: the LightningModule, and the transform of new points."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core.partition import shifted, steps
from lightning_kan.data import DataError, MatrixDataModule
from lightning_kan.data.matrices import MatrixSource, RowReader
from lightning_kan.matrix import sparse
from lightning_kan.solvers import checks
from lightning_kan.solvers.engine import Engine, unpack_json
from lightning_kan.solvers.mds import stress
from lightning_kan.solvers.mds.engine import MDSEngine
from lightning_kan.solvers.module import Solver


class MDS(Solver):
    """Metric multidimensional scaling: finds an `embedding` (n, dim) whose distances match the given ones.

    It minimises the stress: the sum over pairs `i < j` of `w_ij (d_ij - |x_i - x_j|)^2`.

    Args:
        dim: The dimensions of the embedding.
        precomputed: Whether the matrix holds the dissimilarities `d` (n, n). Otherwise its rows are Euclidean points.
        seed: Seeds the initialisation. By default that of `seed_everything`, or 0.
        tolerance: Stop once the stress falls by less than this share of itself in a step.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.

    Example:
        >>> from lightning import Trainer
        >>> model, points = MDS(dim=2), torch.tensor([[0.0, 0, 1], [3, 0, 1], [0, 4, 1]])
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(model, MatrixDataModule(points))
        >>> torch.pdist(model.embedding).round(decimals=3).tolist()
        [3.0, 4.0, 5.0]
    """

    data_class = MatrixDataModule

    def __init__(
        self,
        dim: int = 2,
        *,
        precomputed: bool = False,
        seed: int | None = None,
        tolerance: float = 1e-6,
        memory: int | str | None = None,
        memory_slack: float = 0.9,
    ) -> None:
        super().__init__()
        checks.whole_numbers(self.hparams, "dim")
        checks.choice(self.hparams, "precomputed", False, True)

    @staticmethod
    def engine_class() -> type[Engine]:
        return MDSEngine

    @property
    def embedding(self) -> Tensor:
        """The points (n, dim), in float64."""
        return self.fitted["embedding"]

    def transform(self, rows: Any) -> Tensor:
        """Place new points (m, dim), with the fitted ones fixed. `rows` is a `MatrixDataModule` or its `path`.

        With `precomputed`, each row holds a new point's dissimilarities to the n fitted ones. Any weights are (m, n).
        """
        return torch.cat([*self._placed(self._open(rows))[1]])

    def predictions(self, data: MatrixDataModule) -> Iterator[pa.Table]:
        source, blocks = self._placed(data)
        return source.result_tables(blocks, [f"dim{k}" for k in range(self.hparams["dim"])])

    def results(self) -> dict[str, Any]:
        return {"embedding.npy": self.embedding}

    def pictures(self) -> dict[str, Any]:
        from lightning_kan.solvers import figures

        names = unpack_json(self.fitted["row_names"])
        return super().pictures() | {"embedding": figures.embedding(self.embedding, names)}

    def _placed(self, data: MatrixDataModule) -> tuple[MatrixSource, Iterator[Tensor]]:
        state, n, names = self.fitted, len(self.embedding), unpack_json(self.fitted["column_names"])
        source, points = data.open_matrix(names), state.get("points")
        columns = source.find_columns(names, n if points is None else points.shape[1])
        weighing = data.open_weights((source.shape[0], n), source)
        reader = None if weighing is None else RowReader(weighing.blocks())

        def placed(given: Tensor, rows: slice) -> Tensor:
            if points is None:
                advice = "a dissimilarity must be finite, and 0 or more"
                checks.refuse_entries(wanted := given, rows.start, source, advice, gaps=True)
            else:
                checks.refuse_entries(given, rows.start, source, "MDS needs every coordinate", signed=True)
                wanted = stress.distances((given - state["centre"]) / state["unit"], points) * state["unit"]
            weights = (~wanted.isnan()).double()
            if weighing is not None and reader is not None:
                weights *= sparse.dense(sparse.as_matrix(reader.take(len(given))))
                checks.refuse_weights(weights, rows.start, weighing)
            if (alone := weights.sum(1) == 0).any():
                row = rows.start + int(alone.byte().argmax())
                raise DataError(f"row {row} of {source.origin}, counted from 0, has no known dissimilarity; remove it")
            return stress.place(self.embedding, wanted.nan_to_num(0), weights)

        def blocks() -> Iterator[Tensor]:
            first = 0
            for block in map(sparse.as_matrix, source.blocks(columns)):
                for part in steps(block.shape[0], max(1, (1 << 18) // n)):
                    yield placed(sparse.dense(sparse.take_rows(block, part)), shifted(part, first))
                first += block.shape[0]

        return source, blocks()
