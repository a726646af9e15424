"""`BoostedTrees`: the LightningModule, and its predictions."""

import re
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.hyperparameters import chosen_options
from lightning_kan._core.protocols import Task
from lightning_kan.solvers import checks
from lightning_kan.solvers.driver import Limits, Stopping
from lightning_kan.solvers.engine import Engine, unpack_json
from lightning_kan.solvers.supervised import SupervisedSolver
from lightning_kan.solvers.trees import columns
from lightning_kan.solvers.trees.engine import TreesEngine, as_outputs, parameters_in
from lightning_kan.solvers.trees.library import by_main_names, lightgbm

_PATIENCE = 100
_COUNTS = {"num_leaves": 2, "max_bin": 2, "num_iterations": 1, "bin_construct_sample_cnt": 1, "early_stopping_round": 0}
_FOR_CLASSES = re.compile(r"binary|multiclass.*|softmax|ova|ovr|cross_entropy|xentropy", re.IGNORECASE)


class BoostedTrees(SupervisedSolver):
    """Gradient-boosted trees by LightGBM, whose data-parallel learner runs over the Trainer's ranks. A round is a step.

    With no limit given it stops after 100 rounds without a better validation AUPR or RMSE. Wherever early stopping is
    in use, it predicts with the best round. For n rows, `predict` and `predict_proba` return (n), or (n, outputs).

    Args:
        num_leaves: The most leaves in a tree.
        learning_rate: The factor by which each tree is shrunk.
        tolerance: Stop once the training loss falls by less than this share of itself in a round.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.
        parameters: Any other parameter of LightGBM's, such as `objective`, `num_iterations`, `early_stopping_round` or
            `device_type`. An unknown name is refused. Constraints and other options by column take the positions or
            names of the table's feature columns, as in `monotone_constraints={"price": -1}`.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_kan import TableDataModule
        >>> model, x = BoostedTrees(num_iterations=20), torch.linspace(-1, 1, 200)[:, None]
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(model, TableDataModule(x, x[:, 0] > 0))
        >>> (model.predict_proba(torch.tensor([[-0.5], [0.5]])) > 0.5).tolist()
        [False, True]
    """

    budget = 2000
    _plans_on_host = True
    _encoding = "native"
    _free_on_resume = SupervisedSolver._free_on_resume | {
        "num_iterations",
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
        # Under their main names, so that an alias takes the place of a default, and is known again on a resume.
        given = by_main_names(chosen_options(BoostedTrees, parameters_in(self.hparams)))
        for name in parameters:
            del self.hparams[name]
        self.hparams.update(given)
        checks.amounts(self.hparams, "learning_rate", zero=False)
        for name, least in _COUNTS.items():
            checks.whole_numbers(given, *given.keys() & {name}, least=least)
        if not isinstance(given.get("objective", ""), str):
            raise ValueError("objective must be the name of one of LightGBM's own, which a checkpoint can hold")
        if "metric" in given:
            warnings.warn("metric plays no part: rounds are scored by validation AUPR or RMSE", stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parsed": None}

    @staticmethod
    def engine_class() -> type[Engine]:
        return TreesEngine

    def _wanted_task(self) -> Task | None:
        if (objective := parameters_in(self.hparams).get("objective")) is None:
            return None
        return "classification" if _FOR_CLASSES.fullmatch(objective) else "regression"

    def snapshot_interval(self) -> int:
        return 25

    def _stopping(self, limits: Limits) -> Stopping:
        planned = self.hparams.get("num_iterations")
        has_end = limits.max_steps is not None or planned or limits.stops_early
        return Stopping(
            self.budget, self.hparams.get("early_stopping_round", 0 if has_end else _PATIENCE) or None, planned
        )

    @property
    def rounds(self) -> int:
        """The number of rounds with which it predicts."""
        record = self.step_record
        # DART rescales its earlier trees, so that they no longer make the model that they once did.
        can_go_back = record.stops_early and self.hparams.get("boosting") != "dart"
        return (record.best_step if can_go_back else None) or record.steps

    @property
    def boosters(self) -> list[Any]:
        """A `lightgbm.Booster` for each target, which predicts with `rounds` rounds. They take x, or a frame."""
        stored = self.fitted["models"]
        if self._parsed is None or self._parsed[0] is not stored:
            self._parsed = stored, [lightgbm().Booster(model_str=model) for model in unpack_json(stored)]
            assert self.preprocessing is not None
            for booster in self._parsed[1]:
                booster.pandas_categorical = [*columns.categories(self.preprocessing).values()]
        for booster, grown in zip(self._parsed[1], self.fitted["grown"][self.rounds - 1].tolist(), strict=True):
            booster.best_iteration = grown
        return self._parsed[1]

    @property
    def _input_dtype(self) -> torch.dtype:
        is_native = self.preprocessing is not None and self.preprocessing.encoding == "native"
        return torch.float64 if is_native else super()._input_dtype

    def _outputs(self, x: Tensor) -> Tensor:
        assert self.preprocessing is not None
        rows, count = x.detach().cpu().numpy(), len(self.preprocessing.output_names)
        found = [booster.predict(rows, num_threads=torch.get_num_threads()) for booster in self.boosters if len(rows)]
        return as_outputs(np.column_stack(found) if found else np.empty((0, count)), self.preprocessing)

    def findings(self) -> dict[str, float]:
        return {"rounds": self.rounds}

    def results(self) -> dict[str, Any]:
        models = [booster.model_to_string() for booster in self.boosters]
        return {"model.txt" if len(models) == 1 else f"model-{k}.txt": text for k, text in enumerate(models)}
