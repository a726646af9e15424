"""`KANRegressor`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan.data import DataError
from lightning_kan.data.io.values import needs_float64
from lightning_kan.models.objectives import squared_loss
from lightning_kan.models.options import check_options
from lightning_kan.models.plan import Kind, Plan
from lightning_kan.models.training import KANModule


class KANRegressor(KANModule):
    """A Gaussian-basis KAN that minimises the squared error. `forward` returns the targets in their own units.

    It trains on batches `(x, y)`: `x` shaped (n, features), and `y` (n) or (n, targets), with NaN for no value. A third
    tensor (n) weights the rows. Each target counts in units of its own spread. Options that are None follow the data's
    shape. With no limit on the Trainer, it stops by itself.

    Args:
        hidden: Each member's hidden widths.
        recipe: "tabular" is tuned for tables. "fastkan" is the published network, unchanged.
        members: How many networks the "tabular" recipe averages.
        num_grids: Gaussians for each input of each layer.
        learning_rate: The peak learning rate. The default is scaled up with the number of workers.
        weight_decay: The decoupled weight decay.
        dropout: The share of hidden units dropped, in the "tabular" recipe.
        optimizer: "soap" or "adamw". By default the "tabular" recipe uses SOAP, unless DeepSpeed splits its weights.
        backend: The kernel: "auto", "plain", "cpu" or "triton".
        cuda_graph: On a GPU, replay the forward and backward pass as one CUDA graph.
    """

    task = "regression"

    def __init__(
        self,
        hidden: Sequence[int] | None = None,
        recipe: Literal["tabular", "fastkan"] = "tabular",
        *,
        members: int | None = None,
        num_grids: int = 8,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        dropout: float | None = None,
        optimizer: Literal["soap", "adamw"] | None = None,
        backend: str = "auto",
        cuda_graph: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(as_builtins(self.hparams))
        check_options(self.hparams)
        # No buffer, since a change of precision would round that.
        self._units = torch.empty(2, 0)

    def predict(self, rows: Any) -> Tensor:
        """Return float64 predictions, shaped (n) or (n, targets), for rows like those of training.

        After training on a `TableDataModule`, that is a file, a frame or an array, and it is preprocessed here.
        """
        return self._predict(rows)

    def _respond(self, outputs: Tensor) -> Tensor:
        return outputs

    def _read_targets(self, y: Tensor) -> tuple[Kind, Tensor]:
        self._check_targets(y)
        return "numbers", y.double()

    def _check_targets(self, y: Tensor) -> None:
        if y.isinf().any():
            raise DataError("a target is infinite; give a finite number, or NaN for no value")

    def _build_head(self, plan: Plan) -> None:
        double = any(map(needs_float64, plan.means, plan.spreads))
        self._units = torch.tensor([plan.means, plan.spreads], dtype=torch.float64 if double else torch.float32)

    def _units_on(self, device: torch.device) -> Tensor:
        if self._units.device != device:
            self._units = self._units.to(device)
        return self._units

    def _head(self, outputs: Tensor) -> Tensor:
        units = self._units_on(outputs.device)
        return outputs * units[1] + units[0]

    def _loss(self, outputs: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        units = self._units_on(y.device)
        return squared_loss(outputs, (y - units[0]) / units[1], weights)

    def _evaluation_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ((outputs - y) / self._units[1].cpu()).square().nanmean()
