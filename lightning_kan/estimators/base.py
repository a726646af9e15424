"""What all estimators share: checking X as scikit-learn does, and a fit that is silent and leaves no trace."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from lightning_kan._core import quiet
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan.runs.run import with_default_strategy

M = TypeVar("M", bound=LightningModule)
_GENERATORS = threading.RLock()  # torch's belong to the whole process, so fits on several threads take turns.


class Estimator(BaseEstimator):
    """A subclass's parameters that its module also has are passed on under the same names."""

    devices: int | list[int] | str
    accelerator: str
    max_steps: int | None
    random_state: Any
    module_: Any

    def _keep(self, parameters: dict[str, Any]) -> None:
        """Store a constructor's `locals()`."""
        for name in parameters.keys() - {"self"}:
            setattr(self, name, parameters[name])

    def _built(self, kind: type[M], **options: Any) -> M:
        shared = inspect.signature(kind).parameters.keys() & self.get_params(deep=False).keys()
        return kind(**{name: getattr(self, name) for name in shared} | options)

    @contextmanager
    def _fitting(self) -> Iterator[int]:
        """Yield the fit's seed, with which torch's generators are seeded until the context ends."""
        given = as_builtins(self.random_state)
        seed = given if isinstance(given, int) else int(check_random_state(given).randint(2**31))
        with _GENERATORS, isolate_rng(include_cuda=torch.cuda.is_initialized()), quiet.silent():
            torch.manual_seed(seed)
            yield seed

    def _trainer_options(self) -> dict[str, Any]:
        devices = as_builtins(self.devices)
        return with_default_strategy({"accelerator": self.accelerator, "devices": devices})

    def _train(self, module: M, data: Any, **options: Any) -> M:
        limit = {} if self.max_steps is None else {"max_steps": as_builtins(self.max_steps)}
        trainer = Trainer(**self._trainer_options() | quiet.BARE_TRAINER | limit | options)
        trainer.fit(module, data)
        return self._detached(module)

    @staticmethod
    def _detached(module: M) -> M:
        module.trainer = None
        return module.eval()

    def _checked(self, X: Any, *, reset: bool, **options: Any) -> Any:
        """Return X as an array or a sparse matrix of floats."""
        if not reset:
            check_is_fitted(self)
        gaps = "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True
        usual = {"accept_sparse": ["csr", "csc"], "dtype": [np.float64, np.float32], "ensure_all_finite": gaps}
        return validate_data(self, X, reset=reset, **usual | options)


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights: np.ndarray = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight is shaped {weights.shape}; give one for each of {rows} rows")
    if not weights.any():
        raise ValueError("every weight in sample_weight is zero; give some rows a weight")
    return weights
