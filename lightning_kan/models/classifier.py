"""`KANClassifier`."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan.data import DataError
from lightning_kan.data.encoding.targets import MOST_CLASSES, NO_CLASS
from lightning_kan.data.errors import quoted
from lightning_kan.models.calibration import Calibration
from lightning_kan.models.class_weights import ClassWeight, ClassWeights, check_class_weight
from lightning_kan.models.objectives import class_loss, label_loss
from lightning_kan.models.options import check_options
from lightning_kan.models.plan import Kind, Plan
from lightning_kan.models.training import KANModule

_TIE_DIGITS = 5  # Rounding alone must not break a tie.


class KANClassifier(KANModule):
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
        cuda_graph: On a GPU, replay the forward and backward pass as one CUDA graph.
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
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(as_builtins(self.hparams))
        check_options(self.hparams)
        check_class_weight(self.hparams["class_weight"])
        num_classes = self.hparams["num_classes"]
        if num_classes is not None and not (isinstance(num_classes, int) and num_classes >= 2):
            raise ValueError(f"num_classes must be a whole number, at least 2; got {num_classes!r}")
        self.calibration: Calibration | None = None
        self._class_weights: ClassWeights | None = None

    def predict_proba(self, rows: Any) -> Tensor:
        """Return float64 probabilities, shaped (n) or (n, labels or classes), for rows like those of training.

        After training on a `TableDataModule`, that is a file, a frame or an array, and it is preprocessed here.
        """
        return self._predict(rows)

    def _respond(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) if self._is_exclusive else outputs.sigmoid()

    def _calibrate(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Refit the calibration, if there is to be one, to held-out rows, and return their new logits.

        `logits` are from `forward` in evaluation mode, and `labels` of the same shape hold 0, 1 or NaN.
        """
        wanted = self.hparams["calibrate"]
        if wanted is None:  # Weights may be there to correct the rows' shares, which the validation rows would undo.
            wanted = self.hparams["recipe"] == "tabular" and not self._weighted
        if not wanted or self.calibration is None:
            return logits
        return self.calibration.refit(logits.reshape(len(logits), -1), labels.reshape(len(logits), -1)).view_as(logits)

    def _loss_for_ties(self, logits: Tensor, labels: Tensor) -> float:
        """Return the loss of what `calibrate` returned, by which `BestCheckpoint` chooses among equal AUPRs."""
        loss = self._evaluation_loss(logits.reshape(len(labels), -1), labels.reshape(len(labels), -1))
        return round(loss.item(), _TIE_DIGITS)

    def on_fit_start(self) -> None:
        assert self._plan is not None
        given, names = self.hparams["class_weight"], self.preprocessing.class_spellings if self.preprocessing else None
        self._class_weights = None if given is None else ClassWeights(given, self._plan, names, self.device)

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.calibration is not None
        self.calibration.reset()  # It was that of other weights.

    @property
    def _is_exclusive(self) -> bool:
        return self._plan is not None and self._plan.kind == "classes"

    def _read_targets(self, y: Tensor) -> tuple[Kind, Tensor]:
        classes = self.hparams["num_classes"]
        if self.preprocessing is not None:
            found = len(self.preprocessing.classes or "01")
            if classes not in (None, found):
                raise DataError(f"num_classes is {classes}, but the table's training rows have {found}; leave it out")
            classes = found
        elif classes is None:
            classes = _count_classes(y) if _are_indices(y) else 2
        if classes <= 2:
            _check_labels(y)
            return "labels", y.double()
        _check_indices(y, classes)
        return "classes", torch.where(y < 0, math.nan, (y == torch.arange(classes)).double())

    def _check_targets(self, y: Tensor) -> None:
        assert self._plan is not None
        _check_indices(y, self._plan.widths[-1]) if self._is_exclusive else _check_labels(y)

    def _build_head(self, plan: Plan) -> None:
        self.calibration = Calibration(plan.widths[-1], exclusive=plan.kind == "classes")

    def _head(self, outputs: Tensor) -> Tensor:
        return outputs if self.training or self.calibration is None else self.calibration(outputs)

    def _loss(self, outputs: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        if self._class_weights is not None:
            outputs, weights = self._class_weights.apply(outputs, y, weights)
        return class_loss(outputs, y, weights) if self._is_exclusive else label_loss(outputs, y, weights)

    def _evaluation_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -(outputs * y).sum(1).nanmean() if self._is_exclusive else label_loss(outputs[:, None], y)


def _are_indices(y: Tensor) -> bool:
    return not y.is_floating_point() and y.shape[1:] in ((), (1,))


def _count_classes(y: Tensor) -> int:
    found = y.long().unique()
    classes, present = int(found[-1]) + 1, found[found >= 0].tolist()
    if classes > 2 and (present[0] != 0 or classes > min(2 * len(present), MOST_CLASSES, len(y) // 2 + 2)):
        raise DataError(
            f"the labels ({quoted(present)}) do not look like classes counted from 0: renumber them, set num_classes, "
            "or for numbers use KANRegressor"
        )
    return classes


def _check_labels(y: Tensor) -> None:
    if len(unknown := y[(y != 0) & (y != 1) & ~y.isnan()]):
        fix = "set num_classes" if _are_indices(y) else "give their indices as integers, shaped (n)"
        raise DataError(
            f"labels must be 0, 1, or NaN for no label; found {unknown[0].item():g}. For more classes, {fix}"
        )


def _check_indices(y: Tensor, classes: int) -> None:
    if not _are_indices(y):
        raise DataError(f"the indices of {classes} classes must be integers shaped (n); got {y.dtype} {tuple(y.shape)}")
    indices = y.long()
    if len(unknown := indices[((indices < 0) | (indices >= classes)) & (indices != NO_CLASS)]):
        raise DataError(
            f"a row is of class {unknown[0].item()}, but the model has classes 0 to {classes - 1}, and {NO_CLASS} for "
            "no label; correct it, or set num_classes"
        )
