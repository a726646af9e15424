"""The KAN for regression."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from lightning_kan.models.module import KANModule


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
        cuda_graph: On a GPU, replay the forward and backward pass as a CUDA graph in steps that Lightning takes too.
        graph_steps: How many whole steps one CUDA graph holds, where no hook watches them. 0 makes no such graph.

    Example:
        >>> import lightning, torch, lightning_kan
        >>> x, model = torch.randn(400, 3), KANRegressor()
        >>> trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
        >>> trainer.fit(model, lightning_kan.TableDataModule(x, x.sum(1)))
        >>> model.predict(x[:5]).shape
        torch.Size([5])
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
        graph_steps: int | None = None,
    ) -> None:
        super().__init__()

    def predict(self, rows: Any) -> Tensor:
        """Return float64 predictions, shaped (n) or (n, targets), for rows like those of training.

        After training on a `TableDataModule`, that is a file, a frame, an array or one record as a dict, and it is
        preprocessed here.
        """
        return self._predict(rows)
