"""The classifier's and the regressor's side of scikit-learn's interface, over any model of a table."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from lightning_kan._core.protocols import Task
from lightning_kan._core.shapley import Explanation
from lightning_kan.data import TableDataModule
from lightning_kan.data.encoding.targets import PAIRS
from lightning_kan.data.io.arrays import is_record
from lightning_kan.estimators.base import Estimator, checked_weights


class TableEstimator(Estimator):
    """X is a frame with any kinds of column, an array, or a sparse matrix. To predict for, it may also be records."""

    _task: Task

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X (n, columns) and y, which is (n), or (n, outputs) for several labels or targets."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        X, y = self._table(X, reset=True), check_array(y, ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(X, y)
        weights = checked_weights(sample_weight, len(y))
        with self._fitting() as seed:
            labels = self._labels(y, weights)
            self.module_ = self._fit(X, seed, target=labels, sample_weight=weights, task=self._task)
        return self

    def explain(self, X: Any, background: Any = None, permutations: int = 1) -> Explanation:
        """Return each column's Shapley value for each row, as the module's `explain` does."""
        rows, others = self._table(X, reset=False), None if background is None else self._table(background, reset=False)
        found: Explanation = self.module_.explain(rows, others, permutations)
        return found

    def _fit(self, X: Any, seed: int, **table: Any) -> Any:
        """Return the fitted module. `table` are options of its `TableDataModule`."""
        raise NotImplementedError

    def _labels(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        raise NotImplementedError

    def _data(self, X: Any, seed: int, **options: Any) -> TableDataModule:
        return TableDataModule(X, seed=seed % 2**32, **options)

    def _table(self, X: Any, *, reset: bool) -> Any:
        if not reset:
            check_is_fitted(self)
            if is_record(X) or (isinstance(X, list) and X and isinstance(X[0], Mapping)):
                return X
        if hasattr(X, "columns"):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        has_text = getattr(X, "dtype", np.dtype(float)).kind in "OUS" or isinstance(X, list | tuple)
        options = {"dtype": None, "ensure_all_finite": False} if has_text else {}
        X = np.array(X, object) if isinstance(X, list | tuple) else X
        return self._checked(X, reset=reset, ensure_min_samples=1 + reset, **options)


class Classifier(ClassifierMixin, TableEstimator):
    """Of two classes, the one that AUPR, `threshold` and `explain` are about is `positive_class_`."""

    _task = "classification"
    pos_label: Any
    _costs: Any = 1.0
    """What missing each class costs."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (n, classes), in the order of `classes_`, or (n, labels)."""
        rows = self._table(X, reset=False)
        found: np.ndarray = self.module_.predict_proba(rows).numpy()
        if self._is_multilabel:
            return found
        probabilities = np.zeros((len(found), len(self.classes_)))
        probabilities[:, self._outputs] = found if found.ndim == 2 else np.stack([1 - found, found], 1)
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class, after any class weights. For a wanted precision or recall, see `threshold`."""
        probabilities = self.predict_proba(X) * self._costs
        return (
            (probabilities > 0.5).astype(self._dtype) if self._is_multilabel else self.classes_[probabilities.argmax(1)]
        )

    def _labels(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        check_classification_targets(y)
        self._is_multilabel, self._dtype = type_of_target(y) == "multilabel-indicator", y.dtype
        if self._is_multilabel:
            self.classes_ = np.arange(y.shape[1])
            return y == y.max()
        self.classes_, codes = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        counts = np.bincount(codes if weights is None else codes[weights > 0], minlength=len(self.classes_))
        self._outputs = np.flatnonzero(counts)
        """The class of each of the module's own."""
        if len(self._outputs) < 2:
            raise ValueError(f"y has only 1 class among the rows with a weight; {type(self).__name__} needs two")
        if len(self._outputs) == 2:
            self._outputs = self._with_the_positive_last(self._outputs, counts)
            self.positive_class_ = self.classes_[self._outputs[1]]
        (places := np.zeros(len(self.classes_), np.int64))[self._outputs] = np.arange(len(self._outputs))
        return places[codes]

    def _with_the_positive_last(self, pair: np.ndarray, counts: np.ndarray) -> np.ndarray:
        classes = self.classes_[pair].tolist()
        if self.pos_label is not None and self.pos_label not in classes:
            raise ValueError(f"pos_label is {self.pos_label!r}; give one of {classes}")
        words = tuple(str(label).lower().removesuffix(".0") for label in classes)
        if self.pos_label is not None:
            is_last = self.pos_label == classes[1]
        else:
            is_last = words in PAIRS or (words[::-1] not in PAIRS and counts[pair[1]] <= counts[pair[0]])
        return pair if is_last else pair[::-1]


class Regressor(RegressorMixin, TableEstimator):
    _task = "regression"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Any) -> np.ndarray:
        """Return (n), or (n, targets) if y was shaped so."""
        rows = self._table(X, reset=False)
        found: np.ndarray = self.module_.predict(rows).numpy()
        return found.reshape(len(found), *self._target_shape)

    def _labels(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        self._target_shape = y.shape[1:]
        return y.astype(np.float64)
