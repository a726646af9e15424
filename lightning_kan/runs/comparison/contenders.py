"""Each model's fit. It returns what gives the test rows' scores: probabilities or numbers, shaped (n, outputs).

The trees get the raw columns: every category natively, and a date as its seconds, hour, weekday and month. They keep
their libraries' defaults, with up to 2,000 rounds, and stop after 100 with no gain on the validation rows. They get a
model for each of several targets.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_kan._core import quiet
from lightning_kan.callbacks import BackgroundAUPR, BackgroundRMSE
from lightning_kan.data import TableDataModule
from lightning_kan.models import KANClassifier, KANRegressor
from lightning_kan.runs.comparison.parts import Part, Parts

Predict = Callable[[], Tensor]
Fit = Callable[[TableDataModule, Parts, int, int], Predict]
"""Takes the table, its rows, a seed and the number of threads."""

_ROUNDS, _PATIENCE = 2000, 100
_PREDICTION_ROWS = 4096


def check_trees_are_installed() -> None:
    if missing := [name for name in ("catboost", "lightgbm") if find_spec(name) is None]:
        raise ModuleNotFoundError(f"compare needs {' and '.join(missing)}: pip install 'lightning-kan[boosting]'")


def kan(**options: Any) -> Fit:
    """`options` are those of `KANClassifier` or `KANRegressor`."""
    return neural(lambda parts: (KANRegressor if parts.fitted.task == "regression" else KANClassifier)(**options))


def neural(build: Callable[[Parts], LightningModule]) -> Fit:
    """Fit a module on the CPU as a run does, and keep its best weights."""

    def fit(table: TableDataModule, parts: Parts, seed: int, threads: int) -> Predict:
        scoring = BackgroundRMSE() if parts.fitted.task == "regression" else BackgroundAUPR()
        scoring.hold_best()
        with isolate_rng(include_cuda=False), _on_threads(threads), quiet.silent():
            torch.default_generator.manual_seed(seed)
            options: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "callbacks": [scoring]}
            Trainer(**options | quiet.BARE_TRAINER).fit(model := build(parts), table)
            scoring.load_best(model)

        rows = parts.test.rows()
        test = rows.x.index_select(0, rows.rows)

        @torch.no_grad()
        def predict() -> Tensor:
            with _on_threads(threads):
                scores = [model.eval().predict_step(x) for x in test.split(_PREDICTION_ROWS)]
            return torch.cat(scores).reshape(len(test), -1)

        return predict

    return fit


def catboost(table: TableDataModule, parts: Parts, seed: int, threads: int) -> Predict:
    import catboost as library

    numeric = [column for column in range(parts.train.cells.shape[1]) if column not in parts.categorical]

    def pool(cells: np.ndarray, y: np.ndarray | None = None, weights: np.ndarray | None = None) -> Any:
        codes = cells[:, parts.categorical].astype(np.int64).astype(bytes).astype(object)
        numbers = cells[:, numeric].astype(np.float32) if numeric else None
        features = library.FeaturesData(numbers, codes if parts.categorical else None)
        return library.Pool(features, y, weight=weights)

    regression, models = parts.fitted.task == "regression", []
    for train, val in _by_target(parts):
        model = (library.CatBoostRegressor if regression else library.CatBoostClassifier)(
            iterations=_ROUNDS,
            early_stopping_rounds=_PATIENCE,
            random_seed=seed,
            thread_count=threads,
            allow_writing_files=False,
            verbose=False,
        )
        models.append(model.fit(pool(*train), eval_set=pool(*val) if len(val[0]) else None))

    def predict() -> Tensor:
        rows, kind = pool(parts.test.cells), "RawFormulaVal" if regression else "Probability"
        scores = [model.predict(rows, prediction_type=kind, thread_count=threads) for model in models]
        return _joined([score[:, 1] if score.shape[1:] == (2,) else score for score in scores])

    return predict


def lightgbm(table: TableDataModule, parts: Parts, seed: int, threads: int) -> Predict:
    import lightgbm as library

    options: dict[str, Any] = {"objective": "binary", "seed": seed, "num_threads": threads, "verbosity": -1}
    if parts.fitted.task == "regression":
        options["objective"] = "regression"
    elif (classes := parts.fitted.classes) is not None:
        options |= {"objective": "multiclass", "num_class": len(classes)}
    models = []
    for (cells, y, weights), val in _by_target(parts):
        rows = library.Dataset(cells, y, weight=weights, categorical_feature=parts.categorical)
        held_out = [rows.create_valid(*val[:2])] if len(val[0]) else []
        stopping: list[Any] = [library.early_stopping(_PATIENCE, verbose=False)] * len(held_out)
        models.append(library.train(options, rows, _ROUNDS, held_out, callbacks=stopping))
    return lambda: _joined([model.predict(parts.test.cells, num_threads=threads) for model in models])


Rows = tuple[np.ndarray, np.ndarray, np.ndarray | None]


def _by_target(parts: Parts) -> Iterator[tuple[Rows, Rows]]:
    def labelled(part: Part, target: int) -> Rows:
        y = part.y.reshape(len(part.y), -1)[:, target].numpy()
        known = y >= 0 if parts.fitted.classes else ~np.isnan(y)
        rows = slice(None) if known.all() else known
        return part.cells[rows], y[rows], None if part.weights is None else part.weights[rows]

    for target in range(len(parts.fitted.targets)):
        yield labelled(parts.train, target), labelled(parts.val, target)


def _joined(scores: list[Any]) -> Tensor:
    return torch.from_numpy(np.column_stack(scores))


@contextmanager
def _on_threads(count: int) -> Iterator[None]:
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)
