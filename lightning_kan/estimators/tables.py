"""The estimators of a table's target: the KANs and Falkon."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted

from lightning_kan import models, solvers
from lightning_kan.callbacks import BackgroundAUPR, BackgroundRMSE
from lightning_kan.data.batching import USUAL_SIZE
from lightning_kan.estimators.supervised import Classifier, Regressor, TableEstimator
from lightning_kan.runs.refit import Refit

_FEWEST_VALIDATION_ROWS = 3


class _KAN(TableEstimator):
    refit: bool
    val_fraction: float
    batch_size: int | None
    group_column: str | int | None
    time_column: str | int | None

    def _module(self) -> Any:
        raise NotImplementedError

    def _fit(self, X: Any, seed: int, **table: Any) -> Any:
        table |= {name: getattr(self, name) for name in ("val_fraction", "group_column", "time_column")}
        table |= {} if self.batch_size is None else {"batch_size": self.batch_size, "max_batch_size": USUAL_SIZE}
        data, y = self._data(X, seed, **table), table["target"]
        is_tiny = len(y) * self.val_fraction < _FEWEST_VALIDATION_ROWS
        if is_tiny or (self._task == "classification" and y.ndim == 1 and np.bincount(y)[1:].max() < 2):
            self.best_score_ = self.best_step_ = None
            return self._train(self._module(), data.with_all_rows(), limit_val_batches=0)
        (scoring := BackgroundRMSE() if self._task == "regression" else BackgroundAUPR()).hold_best()
        module = self._train(self._module(), data, callbacks=[scoring], num_sanity_val_steps=0)
        self.best_score_, self.best_step_ = scoring.load_best(module)
        if not self.refit:
            return module
        again = Refit(self._trainer_options())(module, data.with_all_rows(), self.best_step_)
        return self._detached(again)


class KANClassifier(Classifier, _KAN):
    """A KAN for binary, multi-class and multi-label targets. It holds rows out, and keeps its best AUPR on them.

    Args:
        hidden, recipe, members, num_grids, learning_rate, weight_decay, dropout: As for `models.KANClassifier`.
        class_weight, calibrate, optimizer: Likewise.
        pos_label: Of two classes, the positive one. By default 1, true or yes, and otherwise the rarer.
        val_fraction: The share of the rows to hold out. A table that would have under three holds none out.
        group_column, time_column: Columns of X by which to hold them out, as for `TableDataModule`.
        refit: Whether to fit again on all rows, for as many steps as were best.
        batch_size: The rows of a step. By default 512, or more for a large table on a GPU.
        max_steps: The most steps of each worker. By default they follow the data.
        devices, accelerator: As for a Trainer. Several devices train through `kan_ps`.
        random_state: Seeds the split and the training.

    Attributes:
        module_: The fitted LightningModule.
        best_score_, best_step_: Its validation AUPR and its step, or None if no rows were held out.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(400, 3))
        >>> model = KANClassifier(max_steps=20).fit(x, np.where(x.sum(1) > 1, "fraud", "ok"))
        >>> model.predict([[2, 2, 2], [-1, 0, 0]]).tolist(), model.predict_proba(x).shape
        (['fraud', 'ok'], (400, 2))
    """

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
        class_weight: Any = None,
        calibrate: bool | None = None,
        optimizer: Literal["soap", "adamw"] | None = None,
        pos_label: Any = None,
        val_fraction: float = 0.15,
        group_column: str | int | None = None,
        time_column: str | int | None = None,
        refit: bool = False,
        batch_size: int | None = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())

    def threshold(self, *, precision: float | None = None, recall: float | None = None) -> float | np.ndarray:
        """Return the probability of `positive_class_` from which flagging gave the held-out rows this figure."""
        check_is_fitted(self)
        found = self.module_.threshold(precision=precision, recall=recall)
        return found if isinstance(found, float) else found.numpy()

    def _module(self) -> Any:
        weights = self.class_weight if self._is_multilabel or self.class_weight is None else self._costs[self._outputs]
        return self._built(models.KANClassifier, class_weight=weights)

    def _labels(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        labels, given, self._costs = super()._labels(y, weights), self.class_weight, 1.0
        if given is not None and not self._is_multilabel:
            by_class = given if isinstance(given, Mapping | str) else dict(zip(self.classes_, given, strict=True))
            self._costs = compute_class_weight(by_class, classes=self.classes_, y=y.ravel())
        return labels


class KANRegressor(Regressor, _KAN):
    """A KAN for one or several numbers. It holds rows out, and keeps its best RMSE on them.

    Args:
        hidden, recipe, members, num_grids, learning_rate, weight_decay, dropout: As for `models.KANRegressor`.
        optimizer: Likewise.
        val_fraction, group_column, time_column, refit, batch_size, max_steps, devices: As for `KANClassifier`.
        accelerator, random_state: Likewise.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(400, 3))
        >>> KANRegressor(max_steps=40).fit(x, x.sum(1)).score(x, x.sum(1)) > 0.9
        True
    """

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
        val_fraction: float = 0.15,
        group_column: str | int | None = None,
        time_column: str | int | None = None,
        refit: bool = False,
        batch_size: int | None = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())

    def _module(self) -> Any:
        return self._built(models.KANRegressor)


class _Falkon(TableEstimator):
    def _fit(self, X: Any, seed: int, **table: Any) -> Any:
        return self._train(self._built(solvers.Falkon, seed=seed), self._data(X, seed, **table).with_all_rows())


class FalkonClassifier(Classifier, _Falkon):
    """Kernel logistic regression on Nystrom centres, fitted to all rows.

    Args:
        centers, regularization, kernel, sigma, nu, degree, loss, tolerance, memory: As for `solvers.Falkon`.
        pos_label, max_steps, devices, accelerator, random_state: As for `KANClassifier`.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> FalkonClassifier(50).fit(x, (x**2).sum(1) < 1).predict([[0, 0], [2, 2]]).tolist()
        [True, False]
    """

    def __init__(
        self,
        centers: Any = 2000,
        *,
        regularization: float = 1e-6,
        kernel: Literal["gaussian", "laplacian", "matern", "polynomial", "linear"] = "gaussian",
        sigma: Any = None,
        nu: float = 1.5,
        degree: int = 3,
        loss: Literal["squared", "logistic"] | None = None,
        tolerance: float = 1e-4,
        memory: int | str | None = None,
        pos_label: Any = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())


class FalkonRegressor(Regressor, _Falkon):
    """Kernel ridge regression on Nystrom centres, fitted to all rows.

    Args:
        centers, regularization, kernel, sigma, nu, degree, tolerance, memory: As for `solvers.Falkon`.
        max_steps, devices, accelerator, random_state: As for `KANClassifier`.

    Example:
        >>> x = np.linspace(0, 3, 200)[:, None]
        >>> FalkonRegressor(20).fit(x, np.sin(x[:, 0])).predict([[1.0]]).round(2).tolist()
        [0.84]
    """

    def __init__(
        self,
        centers: Any = 2000,
        *,
        regularization: float = 1e-6,
        kernel: Literal["gaussian", "laplacian", "matern", "polynomial", "linear"] = "gaussian",
        sigma: Any = None,
        nu: float = 1.5,
        degree: int = 3,
        tolerance: float = 1e-4,
        memory: int | str | None = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())
