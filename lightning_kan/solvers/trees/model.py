"""The BoostedTrees module."""

import re
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_kan.data.labels import Task
from lightning_kan.solvers import checks, texts
from lightning_kan.solvers.engine import Engine
from lightning_kan.solvers.loop import has_limit
from lightning_kan.solvers.supervised import SupervisedSolver
from lightning_kan.solvers.trees.engine import TreesEngine, parameters_in
from lightning_kan.solvers.trees.library import lightgbm

_PATIENCE = 100
_FOR_CLASSES = re.compile(r"binary|multiclass.*|softmax|ova|ovr|cross_entropy|xentropy")


class BoostedTrees(SupervisedSolver):
    """Gradient-boosted trees by LightGBM, whose data-parallel learner runs over the Trainer's ranks. A round is a step.

    With no limit given it stops after 100 rounds without a better validation AUPR or RMSE. Wherever early stopping is
    in use, it predicts with the best round.

    Args:
        num_leaves: The most leaves in a tree.
        learning_rate: What each tree is shrunk by.
        tolerance: Stop once the training loss falls by less than this share of itself in a round.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.
        parameters: Any other parameter of LightGBM's, such as `objective`, `num_iterations`, `early_stopping_round` or
            `device_type`. An unknown name is refused.
    """

    budget = 2000
    steps_between_scores = 25
    free_on_resume = SupervisedSolver.free_on_resume | {
        "num_iterations",
        "n_estimators",
        "early_stopping_round",
        "num_threads",
        "device_type",
    }

    def __init__(
        self,
        *,
        num_leaves: int = 31,
        learning_rate: float = 0.1,
        tolerance: float = 1e-6,
        memory: int | str | None = None,
        memory_slack: float = 0.9,
        **parameters: Any,
    ) -> None:
        super().__init__()
        self._parsed: tuple[Tensor, list[Any]] | None = None
        checks.whole_numbers(self.hparams, "num_leaves", least=2)
        checks.amounts(self.hparams, "learning_rate", zero=False)
        given = parameters_in(self.hparams)
        if not isinstance(given.get("objective", ""), str):
            raise ValueError("objective must be the name of one of LightGBM's own, which a checkpoint can hold")
        if "metric" in given:
            warnings.warn("metric plays no part: rounds are scored by validation AUPR or RMSE", stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parsed": None}

    @staticmethod
    def engine_class() -> type[Engine]:
        return TreesEngine

    def wanted_task(self) -> Task | None:
        if (objective := parameters_in(self.hparams).get("objective")) is None:
            return None
        return "classification" if _FOR_CLASSES.fullmatch(objective) else "regression"

    def most_steps(self) -> int:
        return int(parameters_in(self.hparams).get("num_iterations", self.budget))

    def patience(self) -> int | None:
        given = parameters_in(self.hparams)
        has_end = has_limit(self.trainer) or "num_iterations" in given or self.trainer.early_stopping_callbacks
        return max(0, given.get("early_stopping_round", 0 if has_end else _PATIENCE)) or None

    @property
    def rounds(self) -> int:
        """The number of rounds with which it predicts."""
        record = self.record
        # DART rescales its earlier trees, so that they no longer make the model that they once did.
        can_go_back = record.stops_early and parameters_in(self.hparams).get("boosting") != "dart"
        return (record.best_step if can_go_back else None) or record.steps

    @property
    def boosters(self) -> list[Any]:
        """A `lightgbm.Booster` of `rounds` rounds for each target. They take preprocessed rows."""
        stored = self.fitted["models"]
        if self._parsed is None or self._parsed[0] is not stored:
            self._parsed = stored, [lightgbm().Booster(model_str=model) for model in texts.unpack(stored)]
        for booster in self._parsed[1]:
            booster.best_iteration = self.rounds
        return self._parsed[1]

    def outputs(self, x: Tensor) -> Tensor:
        options = {"raw_score": self.task != "regression", "num_threads": torch.get_num_threads()}
        rows, count = x.detach().cpu().numpy(), len(self.output_names or ())
        columns = [booster.predict(rows, **options) for booster in self.boosters if len(rows)]
        return torch.from_numpy(np.column_stack(columns) if columns else np.empty((0, count)))

    def results(self) -> dict[str, Any]:
        models = [booster.model_to_string() for booster in self.boosters]
        return (
            {"model.txt": models[0]} if len(models) == 1 else {f"model-{k}.txt": text for k, text in enumerate(models)}
        )
