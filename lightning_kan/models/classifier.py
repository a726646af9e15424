"""The KAN for classification."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from lightning_kan._core.protocols import Calibrated
from lightning_kan.models.calibration import Calibration
from lightning_kan.models.class_weights import ClassWeight, ClassWeights
from lightning_kan.models.module import KANModule
from lightning_kan.models.planning import Draft

_TIE_DIGITS = 5  # Rounding alone must not break a tie.


class KANClassifier(KANModule, Calibrated):
    """A Gaussian-basis KAN for binary, multi-label and multi-class targets. `forward` returns logits.

    It trains on batches `(x, y)`, with `x` shaped (n, features). `y` is (n) or (n, labels), holding 0, 1, or NaN for no
    label; or it holds the integer indices (n) of three or more classes, with -100 for none. A third tensor (n) weights
    the rows. Options that are None follow the data's shape. With no limit on the Trainer, it stops by itself.

    Args:
        hidden: Each member's hidden widths.
        recipe: "tabular" is tuned for tables. "fastkan" is the published network, unchanged.
        members: How many networks the "tabular" recipe averages.
        num_grids: Gaussians for each input of each layer.
        learning_rate: The peak learning rate. The default is scaled up with the number of workers.
        weight_decay: The decoupled weight decay.
        dropout: The share of hidden units dropped, in the "tabular" recipe.
        class_weight: "balanced", a weight for each class in order, or weights by class. It changes which mistakes
            training minds most; the scores stay probabilities.
        calibrate: Whether to calibrate the probabilities on the validation rows. By default the "tabular" recipe does,
            unless the training rows have weights.
        num_classes: How many classes the indices from a loader stand for, if a sample of its rows may lack some.
        optimizer: "soap" or "adamw". By default the "tabular" recipe uses SOAP, unless DeepSpeed splits its weights.
        backend: The kernel: "auto", "plain", "cpu" or "triton".
        cuda_graph: On a GPU, replay the forward and backward pass as a CUDA graph in steps that Lightning takes too.
        graph_steps: How many whole steps one CUDA graph holds, where no hook watches them. 0 makes no such graph.

    Example:
        >>> import lightning, torch, lightning_kan
        >>> x, model = torch.randn(400, 3), KANClassifier()
        >>> trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
        >>> trainer.fit(model, lightning_kan.TableDataModule(x, x.sum(1) > 1))
        >>> model.predict_proba(x[:5]).shape
        torch.Size([5])
    """

    task = "classification"
    _shape_options = (*KANModule._shape_options, "num_classes")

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
        class_weight: ClassWeight | None = None,
        calibrate: bool | None = None,
        num_classes: int | None = None,
        optimizer: Literal["soap", "adamw"] | None = None,
        backend: str = "auto",
        cuda_graph: bool = False,
        graph_steps: int | None = None,
    ) -> None:
        super().__init__()
        self.calibration: Calibration | None = None

    def predict_proba(self, rows: Any) -> Tensor:
        """Return float64 probabilities, shaped (n) or (n, labels or classes), for rows like those of training.

        After training on a `TableDataModule`, that is a file, a frame, an array or one record as a dict, and it is
        preprocessed here.
        """
        return self._predict(rows)

    def refit_calibration(self, logits: Tensor, labels: Tensor) -> Tensor:
        wanted = self._options.calibrate
        if wanted is None:  # Weights may be there to correct the rows' shares, which the validation rows would undo.
            wanted = self._options.recipe == "tabular" and not self._weighted
        if not wanted or self.calibration is None:
            return logits
        return self.calibration.refit(logits.reshape(len(logits), -1), labels.reshape(len(logits), -1)).view_as(logits)

    def calibration_state(self) -> dict[str, Tensor]:
        state = {} if self.calibration is None else self.calibration.state_dict(prefix="calibration.")
        return {name: value.to("cpu", copy=True) for name, value in state.items()}

    def tie_breaking_loss(self, outputs: Tensor, y: Tensor) -> float:
        return round(self._evaluation_loss(outputs, y), _TIE_DIGITS)

    def on_fit_start(self) -> None:
        given, names = self._options.class_weight, self.preprocessing.class_spellings if self.preprocessing else None
        self._objective.class_weights = (
            None if given is None else ClassWeights(given, self.network_plan, names, self.device)
        )

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.calibration is not None
        self.calibration.reset()  # It was that of other weights.

    def _build(self, draft: Draft) -> None:
        super()._build(draft)
        self.calibration = Calibration(draft.plan.widths[-1], exclusive=draft.plan.kind == "classes")

    def _head(self, outputs: Tensor) -> Tensor:
        return outputs if self.training or self.calibration is None else self.calibration(outputs)
