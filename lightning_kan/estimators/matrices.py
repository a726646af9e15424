"""The estimators of a plain matrix: NMF, MDS and Cox regression."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from lightning_kan import solvers
from lightning_kan.data import MatrixDataModule, SurvivalDataModule
from lightning_kan.estimators.base import Estimator, checked_weights


class _Embedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    n_components: int

    @property
    def _n_features_out(self) -> int:
        check_is_fitted(self)
        return self.n_components

    def __sklearn_tags__(self) -> Any:
        (tags := super().__sklearn_tags__()).input_tags.sparse = True
        return tags

    def transform(self, X: Any) -> np.ndarray:
        """Return (n, n_components) for new rows, with all that was fitted held fixed."""
        rows = self._matrix(X, reset=False)
        found: np.ndarray = self.module_.transform(rows).numpy()
        return found

    def _matrix(self, X: Any, *, reset: bool) -> Any:
        return self._checked(X, reset=reset)


class NMF(_Embedding):
    """Non-negative matrix factorisation of X (n, columns), in which NaN is a missing entry.

    Args:
        n_components: The rank.
        method, regularization, l1, tolerance, memory: As for `solvers.NMF`.
        max_steps, devices, accelerator, random_state: As for `KANClassifier`.

    Attributes:
        components_: H, shaped (n_components, columns).

    Example:
        >>> model = NMF(1).fit(x := np.outer([1.0, 2, 3], [1.0, 2]))
        >>> np.allclose(model.inverse_transform(model.transform(x)), x)
        True
    """

    def __init__(
        self,
        n_components: int = 10,
        *,
        method: Literal["hals", "multiplicative", "projected_gradient"] = "hals",
        regularization: float = 0.0,
        l1: float = 0.0,
        tolerance: float = 1e-4,
        memory: int | str | None = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: None = None) -> Self:
        data = MatrixDataModule(self._matrix(X, reset=True))
        with self._fitting() as seed:
            self.module_ = self._train(self._built(solvers.NMF, rank=self.n_components, seed=seed), data)
        self.components_ = self.module_.H.numpy()
        return self

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        found: np.ndarray = check_array(X) @ self.components_
        return found

    def _matrix(self, X: Any, *, reset: bool) -> Any:
        X = self._checked(X, reset=reset)
        if ((X if isinstance(X, np.ndarray) else X.data) < 0).any():
            raise ValueError("Negative values in data: NMF takes only 0 or more, and NaN for a missing entry")
        return X


class MDS(_Embedding):
    """Metric multidimensional scaling, which can also place new points.

    Args:
        n_components: The embedding's dimensions.
        precomputed, tolerance, memory: As for `solvers.MDS`.
        max_steps, devices, accelerator, random_state: As for `KANClassifier`.

    Attributes:
        embedding_, stress_: The fitted points (n, n_components), and the sum of their distances' squared errors.

    Example:
        >>> points = MDS().fit_transform([[0.0, 0, 1], [3, 0, 1], [0, 4, 1]])
        >>> round(float(np.linalg.norm(points[1] - points[2])), 3)
        5.0
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        precomputed: bool = False,
        tolerance: float = 1e-6,
        memory: int | str | None = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = tags.input_tags.allow_nan = self.precomputed
        return tags

    def fit(self, X: Any, y: None = None) -> Self:
        data = MatrixDataModule(self._checked(X, reset=True, ensure_min_samples=2))
        with self._fitting() as seed:
            self.module_ = self._train(self._built(solvers.MDS, dim=self.n_components, seed=seed), data)
        self.embedding_, self.stress_ = self.module_.embedding.numpy(), self.module_.objective
        return self

    def fit_transform(self, X: Any, y: None = None) -> np.ndarray:
        found: np.ndarray = self.fit(X).embedding_.copy()
        return found


class CoxLasso(Estimator):
    """Cox's proportional hazards model with an L1 penalty. `score` is Harrell's concordance.

    y is scikit-survival's structured array, a frame or array (n, 2) of times and events, or times (n) that all ended
    in an event.

    Args:
        strata, entry, impute: As for `SurvivalDataModule`. The first two are columns of a frame X.
        regularization, ties, unpenalized, path_length, standardize, folds, tolerance: As for `solvers.CoxLasso`.
        memory: Likewise.
        max_steps, devices, accelerator, random_state: As for `KANClassifier`.

    Attributes:
        coef_: The log hazard ratio of each of the module's `feature_names`.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> CoxLasso(0.1).fit(x, np.exp(-x[:, 0])).coef_.astype(bool).tolist()
        [True, False, False]
    """

    def __init__(
        self,
        regularization: float | Literal["auto", "cv"] | None = None,
        *,
        ties: Literal["breslow", "efron"] = "breslow",
        unpenalized: str | int | Sequence[str | int] = (),
        path_length: int = 30,
        standardize: bool = False,
        folds: int = 5,
        tolerance: float = 1e-4,
        memory: int | str | None = None,
        strata: str | Sequence[str] = (),
        entry: str | None = None,
        impute: Literal["mean"] | None = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = True
        tags.input_tags.allow_nan = self.get_params()["impute"] is not None
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        with self._fitting() as seed:
            data = self._cohort(self._features(X, reset=True), y, sample_weight, seed=seed)
            self.module_ = self._train(self._built(solvers.CoxLasso), data)
        self.coef_ = self.module_.coef.numpy()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the risk scores (n). A higher one means an earlier event."""
        rows = self._features(X, reset=False)
        found: np.ndarray = self.module_.predict(rows).numpy()
        return found

    def predict_survival(self, X: Any, times: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the times (t), by default those of the fitted events, and each row's chance (n, t) to outlast them."""
        rows = self._features(X, reset=False)
        times, chances = self.module_.survival(rows, times)
        return times.numpy(), chances.numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        data = self._cohort(self._features(X, reset=False), y, sample_weight)
        return float(self.module_.concordance(data))

    def _features(self, X: Any, *, reset: bool) -> Any:
        if not hasattr(X, "columns"):
            return self._checked(X, reset=reset, ensure_min_samples=1 + reset)
        if not reset:
            check_is_fitted(self)
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _cohort(self, X: Any, y: Any, sample_weight: Any, **options: Any) -> SurvivalDataModule:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if not hasattr(y, "columns") and (y := np.asarray(y)).dtype.names is None:
            y = check_array(y, ensure_2d=False, input_name="y")
            y = np.stack([y.ravel(), np.ones(len(y))], 1) if y.size == len(y) else y
        check_consistent_length(X, y)
        options |= {name: self.get_params()[name] for name in ("strata", "entry", "impute")}
        return SurvivalDataModule(X, y, sample_weight=checked_weights(sample_weight, len(y)), **options)
