"""`CoxLasso`: the LightningModule, its risk scores and its survival curves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core.hyperparameters import MACHINE_OPTIONS
from lightning_kan.data import DataError, SurvivalDataModule
from lightning_kan.data.matrices import MatrixSource
from lightning_kan.data.splits import SPELLINGS
from lightning_kan.solvers import checks
from lightning_kan.solvers.cox.path import Point
from lightning_kan.solvers.driver import Limits, Stopping
from lightning_kan.solvers.engine import Engine, unpack_json
from lightning_kan.solvers.module import Solver


@dataclass(frozen=True, eq=False)
class CoxPath:
    """The regularisation path: the penalty, objective and held-out concordance (k) of each of its k solutions.

    `coef` holds their coefficients, as a SciPy CSR array (k, features).
    """

    regularization: np.ndarray
    objective: np.ndarray
    concordance: np.ndarray
    coef: Any


class CoxLasso(Solver):
    """Cox's proportional hazards model with an L1 penalty, fitted along a path from the penalty that leaves it empty.

    It minimises minus the log partial likelihood over n, plus `regularization` times the L1 norm of the coefficients,
    in the input's units. With sample weights, n is their sum. The result is `coef` (features), with its `path`.

    Args:
        regularization: Where the path ends. By default at a tenth of where it starts. "auto" goes on to a hundredth,
            and keeps the penalty with the best concordance on held-out rows. "cv" takes the one with the least
            cross-validated deviance, and then fits all rows.
        ties: How tied event times are counted.
        unpenalized: Features that are not penalised, as names, positions or globs.
        path_length: The number of penalties, which are evenly spaced in their logarithm.
        tolerance: By how much a slope may miss the optimality condition, as a share of the penalty.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.
        standardize: Whether to penalise each coefficient times its feature's deviation. `coef` keeps the input's units.
        folds: For "cv".

    Example:
        >>> from lightning import Trainer
        >>> model, x = CoxLasso(0.1), np.random.default_rng(0).normal(size=(100, 3))
        >>> data = SurvivalDataModule(x, (np.exp(-x[:, 0]), np.ones(100)))  # Feature 0 hastens the event.
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(model, data)
        >>> model.coef.sign().tolist()
        [1.0, 0.0, 0.0]
    """

    data_class = SurvivalDataModule
    _free_on_resume = MACHINE_OPTIONS  # The part of the path that is done was solved to the old tolerance.

    def __init__(
        self,
        regularization: float | Literal["auto", "cv"] | None = None,
        *,
        ties: Literal["breslow", "efron"] = "breslow",
        unpenalized: str | int | Sequence[str | int] = (),
        path_length: int = 30,
        tolerance: float = 1e-4,
        memory: int | str | None = None,
        memory_slack: float = 0.9,
        standardize: bool = False,
        folds: int = 5,
    ) -> None:
        super().__init__()
        if regularization not in (None, "auto", "cv"):
            checks.amounts(self.hparams, "regularization")
        checks.choice(self.hparams, "ties", "breslow", "efron")
        checks.whole_numbers(self.hparams, "path_length")
        checks.whole_numbers(self.hparams, "folds", least=2)
        given = self.hparams["unpenalized"]
        self.hparams["unpenalized"] = free = [] if given is None else given if isinstance(given, list) else [given]
        if not all(type(item) in (str, int) for item in free):
            raise ValueError(f"unpenalized must hold names or positions, and no mask; got {given!r}")

    @staticmethod
    def engine_class() -> type[Engine]:
        from lightning_kan.solvers.cox.engine import CoxEngine

        return CoxEngine

    def _stopping(self, limits: Limits) -> Stopping:
        return Stopping(self.budget + 10 * self.hparams["path_length"])

    @property
    def feature_names(self) -> list[str]:
        """The matrix's columns, and then any covariates."""
        names = unpack_json(self.fitted["feature_names"])
        return [*names["columns"], *names["covariates"]]

    @property
    def coef(self) -> Tensor:
        """The coefficient of each of `feature_names`, in float64."""
        coef = np.zeros(len(self.feature_names))
        coef[self._chosen.positions] = self._chosen.values
        return torch.from_numpy(coef)

    @property
    def chosen_regularization(self) -> float:
        """The penalty at which `coef` was found."""
        return self._chosen.regularization

    @property
    def path(self) -> CoxPath:
        from scipy.sparse import csr_array

        state, points = self.fitted, Point.read_all(self.fitted, "path")
        arrays = state["path.values"].numpy(), state["path.positions"].numpy(), np.cumsum([0, *state["path.sizes"]])
        coef = csr_array(arrays, shape=(len(points), len(self.feature_names)), copy=True).sorted_indices()
        penalties, concordances = (state[f"path.{name}"].numpy().copy() for name in ("regularization", "concordance"))
        objectives = np.array([point.objective for point in points])
        return CoxPath(penalties, objectives, concordances, coef)

    def predict(self, rows: Any) -> Tensor:
        """Return the risk scores (n), `x @ coef`. `rows` is a `SurvivalDataModule` or its `path`, with no target."""
        return torch.cat([*self._scores(self._open(rows))[1]])[:, 0] + self._centre

    def survival(self, rows: Any, times: Any = None) -> tuple[Tensor, Tensor]:
        """Return the times (t), by default those of the fitted events, and each row's chance (n, t) to outlast them."""
        data, known = self._open(rows), self.fitted["chosen.times"]
        times = known.unique() if times is None else torch.as_tensor(times, dtype=torch.float64).reshape(-1)
        scores = torch.cat([*self._scores(data)[1]])
        strata, owners = self._strata_of(data, len(scores)), self.fitted.get("chosen.strata", torch.zeros_like(known))
        logs = scores.expand(-1, len(times)).clone()
        for stratum in strata.unique():
            own = owners == stratum
            log_hazards = torch.cat([known.new_tensor([-torch.inf]), self.fitted["chosen.log_hazards"][own]])
            logs[strata == stratum] += log_hazards[torch.searchsorted(known[own], times, right=True)]
        return times, logs.exp_().neg_().exp_()

    def _strata_of(self, data: SurvivalDataModule, rows: int) -> Tensor:
        if not (fitted := self._stored_json("strata")).get("columns"):
            return torch.zeros(rows)
        features = unpack_json(self.fitted["feature_names"])
        only = features["columns"] if features["named"] else None
        codes, names = data.read_strata(fitted["columns"], only, self._stored_json("levels"))
        numbers = {name: number for number, name in enumerate(fitted["names"])}
        if unknown := [name for name in names if name not in numbers]:
            raise DataError(f"the fit had no stratum {unknown[0]}, so it has no baseline for that; leave its rows out")
        return torch.tensor([numbers[name] for name in names])[codes]

    def _stored_json(self, name: str) -> dict[str, Any]:
        return unpack_json(self.fitted[name]) if name in self.fitted else {}

    def predictions(self, data: SurvivalDataModule) -> Iterator[pa.Table]:
        source, blocks = self._scores(data)
        return source.result_tables((block + self._centre for block in blocks), ["score"])

    def concordance(self, data: SurvivalDataModule | Any, part: str | Any = None) -> float:
        """Return Harrell's C on all rows of the data, or on those that it marks or holds out as "val" or "test".

        It also takes the `path` and `target` of a `SurvivalDataModule`, as `concordance(X, y)`.
        """
        from lightning_kan.solvers.cox.likelihood import concordance

        if not isinstance(data, SurvivalDataModule):
            data, part = SurvivalDataModule(data, part), None
        features, hold_out = unpack_json(self.fitted["feature_names"]), self.hparams["regularization"] == "auto"
        only = features["columns"] if features["named"] else None
        cohort = data.read_cohort(hold_out=hold_out and part == "val", only=only, known=self._stored_json("levels"))
        rows = cohort.parts == SPELLINGS[part] if part and cohort.parts.any() else np.ones(len(cohort.time), bool)
        if not rows.any():
            raise DataError(f"no row is marked as {part}; mark some, or leave the split out to score every row")
        strata = cohort.strata if cohort.stratum_columns else self._strata_of(data, len(rows)).numpy()
        given = self.predict(data).numpy(), cohort.time, cohort.event, cohort.weight, strata
        return concordance(*(each[rows] for each in given))

    def assess(self, data: SurvivalDataModule, part: str) -> dict[str, float]:
        return {"concordance": self.concordance(data, part)}

    def findings(self) -> dict[str, float]:
        chosen = self._chosen
        found = {"regularization": chosen.regularization, "nonzero": int(np.count_nonzero(chosen.values))}
        return found | ({} if np.isnan(chosen.concordance) else {"val_concordance": chosen.concordance})

    def results(self) -> dict[str, Any]:
        path = self.path
        nonzero = np.diff(path.coef.indptr)
        figures = {"regularization": path.regularization, "objective": path.objective, "nonzero": nonzero}
        figures |= {} if np.isnan(path.concordance).all() else {"val_concordance": path.concordance}
        coef = {"feature": self.feature_names, "coef": self.coef.numpy()}
        if (alleles := unpack_json(self.fitted["alleles"])) is not None:
            coef["allele"] = alleles[0] + [None] * (len(self.feature_names) - len(alleles[0]))
        tables = {"coef.csv": pa.table(coef), "path.csv": pa.table(figures)}
        if "cv" in self.fitted:
            tables["cv.csv"] = pa.table([*self.fitted["cv"].numpy()], ["regularization", "deviance"])
        return tables

    def pictures(self) -> dict[str, Any]:
        from lightning_kan.solvers import figures

        path, chosen = self.path, self.chosen_regularization
        drawn = figures.cox_path(path.regularization, path.coef, path.concordance, self.feature_names, chosen)
        return super().pictures() | {"path": drawn}

    @property
    def _chosen(self) -> Point:
        return Point.read_all(self.fitted, "chosen")[0]

    @property
    def _centre(self) -> float:
        return float(self.fitted["chosen.means"].numpy() @ self._chosen.values)

    def _scores(self, data: SurvivalDataModule) -> tuple[MatrixSource, Iterator[Tensor]]:
        """Return the features, and blocks (m, 1) of centred scores. Only the features that count are read."""
        stored, chosen = unpack_json(self.fitted["feature_names"]), self._chosen
        names, known = stored["columns"], stored["columns"] if stored["named"] else None
        used = np.flatnonzero(chosen.values)
        used = used[np.argsort(chosen.positions[used])]
        positions, values = chosen.positions[used], chosen.values[used]
        means = self.fitted["chosen.means"].numpy()[used]
        count = int(np.searchsorted(positions, len(names)))
        wanted = [stored["covariates"][position - len(names)] for position in positions[count:]]
        fills_gaps = bool(self.fitted["fills_gaps"]) or data.impute is not None
        opening = partial(data.open_features, known, wanted, self._stored_json("levels"), gaps=fills_gaps)
        (source, covariates), strata = opening(), self._stored_json("strata")
        aside = strata.get("columns", []) + strata.get("entry", [])
        if known is None and aside and source.shape[1] == len(names) + len(aside):  # An array laid out as the fit's.
            source, covariates = opening(aside=aside)
        columns = source.find_columns(known, len(names), positions[:count])
        assert columns is not None
        swapped = _swapped(unpack_json(self.fitted["alleles"]), source, positions[:count], columns)
        beside = values[count:] @ np.nan_to_num(covariates - means[count:, None])

        def blocks() -> Iterator[Tensor]:
            first = 0
            for block in source.blocks(columns):
                block = block if isinstance(block, np.ndarray) else block.toarray()
                gaps = np.where(swapped, 2 - block, block) - means[:count]
                if fills_gaps:
                    gaps[np.isnan(gaps)] = 0
                if len(wrong := np.argwhere(~np.isfinite(gaps))):
                    place = source.place(first + wrong[0, 0], columns[wrong[0, 1]])
                    raise DataError(f"there is a missing or infinite value in {place}; give a finite number")
                yield torch.from_numpy(gaps @ values[:count] + beside[first : first + len(gaps)])[:, None]
                first += len(gaps)

        return source, blocks()


def _swapped(
    fitted: list[list[str]] | None, source: MatrixSource, positions: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Tell which of these columns count the other allele than the fit's. Raises DataError for a third allele."""
    if fitted is None or (given := source.alleles()) is None:
        return np.zeros(len(columns), bool)
    ours, theirs = np.array(fitted, object)[:, positions], np.array(given, object)[:, columns]
    # PLINK writes 0 for an allele that a cohort lacks.
    same, swapped = (((pair == theirs) | (theirs == "0")).all(0) for pair in (ours, ours[::-1]))
    if (wrong := ~(same | swapped)).any():
        k = int(wrong.argmax())
        raise DataError(
            f"variant {source.names()[columns[k]]!r} of {source.origin} has the alleles {'/'.join(theirs[:, k])}, "
            f"but the fit had {'/'.join(ours[:, k])}; put both on the same strand"
        )
    return swapped & ~same
