"""The Cox lasso (Tibshirani, 1997) along a path, with the features split over the ranks.

In a step the ranks screen their features by the strong rule of Tibshirani and others (2012), rank 0 solves on those
that pass, and all check the optimality conditions on the rest. The penalty moves on only once those hold.
"""

import copy
import difflib
import fnmatch
import logging
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from lightning_kan._core import rng
from lightning_kan.data import DataError, SurvivalDataModule
from lightning_kan.data.matrices.source import numpy_type
from lightning_kan.data.splits import TRAIN, VAL
from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers import signatures
from lightning_kan.solvers.cox import path
from lightning_kan.solvers.cox.features import Features, with_means_for_gaps
from lightning_kan.solvers.cox.likelihood import Evaluation, Likelihood, concordance
from lightning_kan.solvers.cox.path import Point
from lightning_kan.solvers.cox.working_set import WorkingSet, allowed_slack
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State, pack_json

log = logging.getLogger(__name__)

# Where a path ends, as a share of the least penalty that leaves every coefficient at 0.
_ENDS = {None: 0.1, "auto": 0.01, "cv": 0.01, 0: 0.001}
_FEWEST_NEWCOMERS, _PLANNED_MEMBERS = 64, 500


class CoxEngine(Engine):
    calm_steps = 1
    _now: Point
    _evaluation: Evaluation

    @staticmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        members, own = min(size.rows, size.columns, _PLANNED_MEMBERS), -(-size.columns // ranks)
        folds = options["folds"] if options["regularization"] == "cv" else 0
        member = size.rows * (3 * size.itemsize + 4) * size.on_host + 16 * members
        held = {
            "the features": replace(size, rows=size.columns, columns=size.rows).share(ranks),
            "their means and slopes": 64 * own,
            "the times and scores": 160 * size.rows,
            f"a working set of {members}": members * member * (1 + folds),
        }
        row = 40 * size.rows * (not size.on_host or size.entries is not None)
        return Needs(held, row, max(1, min(own, (1 << 19 if size.on_host else 1 << 25) // size.rows)))

    def __init__(self, data: SurvivalDataModule, job: Job) -> None:
        self._job, self._communicator, self._seed, options = job, job.communicator, data.seed, job.options
        self._chooses = options["regularization"] == "auto"
        with job.communicator.together():
            self._cohort = cohort = data.read_cohort(hold_out=self._chooses)
            source, names = cohort.features, cohort.features.names()
            self._free = _find(options["unpenalized"], names, cohort.covariate_names, cohort.levels)
            fitted, self._held = (np.flatnonzero((cohort.parts == part) & (cohort.weight > 0)) for part in (TRAIN, VAL))
            if self._chooses and math.isnan(self._concordance(np.zeros(len(self._held)))):
                raise DataError(
                    "regularization='auto' needs held-out rows with an event before another's time; hold out more"
                )
        source = source.dealt(job.communicator, 1)
        is_small = (data.dtype or source.dtype) == "int8" and source.entries is None
        asked = None if data.dtype == "int8" else data.dtype
        dtype = torch.int8 if is_small else job.float_type(asked, source.float_type)
        plan = job.make_plan(Size(*source.shape, source.entries, dtype.itemsize, on_host=job.kernels))
        counted, imputes = np.isin(np.arange(source.shape[0]), fitted), data.impute is not None
        self._features = Features(source, dtype, counted, job, imputes=imputes)
        self._covariates = with_means_for_gaps(torch.from_numpy(cohort.covariates), torch.from_numpy(counted)).numpy()
        self._dtype, self._room, spreads = numpy_type(dtype), plan.spare, self._features.spreads
        self._units = np.where(spreads > 0, spreads, 1) if options["standardize"] else np.ones(len(spreads))
        """What each of this rank's coefficients is multiplied by in the penalty."""
        self._use_rows(fitted, self._held)
        described = {"columns": names, "named": source.column_names() is not None, "covariates": cohort.covariate_names}
        self._fixed = {
            "feature_names": pack_json(described),
            "alleles": pack_json(source.alleles()),
            "fills_gaps": torch.tensor(is_small or imputes),
            "levels": pack_json(cohort.levels),
            "strata": pack_json(
                {"columns": cohort.stratum_columns, "names": cohort.stratum_names, "entry": cohort.entry_columns}
            ),
        }
        self.rows, self.signature = len(fitted), self._signature()

    def _use_rows(self, fitted: np.ndarray, held: np.ndarray) -> None:
        self._rows, self._likelihood = self._likelihood_of(fitted)
        self._held, order = held, np.concatenate([self._rows, held])
        given = self._covariates, self._dtype, self._room, self._communicator.device
        self._set = WorkingSet(self._likelihood, order, len(fitted), *given)
        self._members, self._path = np.empty(0, np.int64), list[Point]()
        self._chosen: State = {}

    def _likelihood_of(self, rows: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        """Return the rows in the order that their likelihood takes, and that."""
        cohort, is_efron = self._cohort, self._job.options["ties"] == "efron"
        rows = rows[np.lexsort((-cohort.time[rows], cohort.strata[rows]))]
        outcomes, entry = (cohort.time[rows], cohort.event[rows], cohort.weight[rows]), cohort.entry
        return rows, Likelihood(*outcomes, is_efron, cohort.strata[rows], None if entry is None else entry[rows])

    def _signature(self) -> list[float]:
        cohort = self._cohort
        probe = signatures.probe(range(len(cohort.time)))
        own = signatures.of_vector(self._features.products(probe - probe.mean()), self._features.part.start)
        marked: tuple[np.ndarray, ...] = (
            cohort.time,
            cohort.event,
            cohort.weight,
            cohort.parts,
            self._covariates.ravel(),
        )
        marked += (cohort.strata,) * bool(cohort.stratum_columns) + (() if cohort.entry is None else (cohort.entry,))
        sums = [*map(signatures.of_vector, marked), *self._communicator.reduce_numbers([own])]
        return [*cohort.features.shape, *sums, signatures.of_names(self._fixed["feature_names"])]

    def start(self, state: State | None) -> None:
        if state is None:
            self._admit(self._free)
            self._solve(0.0)
            if self._communicator.rank == 0 and abs(self._set.standardised).max(initial=0) > 15:
                log.warning(
                    "the unpenalised features order the events almost perfectly, so a coefficient may be infinite"
                )
            self._plan = self._planned_penalties()
            self._now = replace(self._now, regularization=self._plan[0])
            if self._job.options["regularization"] == "cv":
                deviances = self._cross_validate()
                self._fixed["cv"] = torch.tensor([self._plan[: len(deviances)], deviances], dtype=torch.float64)
                self._plan = self._plan[: int(np.argmin(deviances)) + 1]
        else:
            self._fixed |= {"cv": state["cv"]} if "cv" in state else {}
            self._path, (self._now,) = Point.read_all(state, "path"), Point.read_all(state, "now")
            self._chosen = {name: value for name, value in state.items() if name.startswith("chosen.")}
            self._plan = state["planned"].tolist()
            self._admit(np.sort(self._now.positions[self._now.positions < self._width]))
            # The members are now sorted, and the present solution must list its features in their order.
            positions = self._set_positions()
            self._now = replace(self._now, positions=positions, values=self._now.values_at(positions))
            if self._communicator.rank == 0:
                values, scales = self._now.values, self._set.scales
                self._set.standardised = np.divide(values, scales, out=np.zeros_like(values), where=scales > 0)
            self._solve(None)

    def step(self) -> Progress:
        if not self._is_done():
            penalty, before = self._plan[len(self._path)], self._now.regularization
            self._screen(penalty, max(0.0, 2 * penalty - before))
            solved = self._solve(penalty, guess=penalty != before)
            unsettled = not solved or bool(self._violations(penalty).any())
            if not self._communicator.reduce_numbers([unsettled])[0]:
                self._path.append(self._now.without_zeros())
                if self._chooses and self._best() == len(self._path) - 1:
                    self._choose()
        now = self._now
        metrics = {"regularization": now.regularization, "nonzero": float(np.count_nonzero(now.values))}
        metrics |= {} if math.isnan(now.concordance) else {"val/concordance": now.concordance}
        return Progress(now.loss + self._plan[-1] * now.norm, 0.0 if self._is_done() else math.inf, metrics)

    def _cross_validate(self) -> list[float]:
        """Return each penalty's deviance for an event (Verweij and van Houwelingen, 1993), to long past the best.

        A fold's is what its rows add to the likelihood of all, at the solution for the others.
        """
        cohort, count, rows = self._cohort, self._job.options["folds"], np.sort(self._rows)
        if (events := np.count_nonzero(cohort.event[rows])) < count:
            raise DataError(f"there are {events} events for {count} folds; lower folds, or give the regularization")
        dealt = np.lexsort((rng.hashed(self._seed, rows), cohort.event[rows])).argsort() % count
        folds, deviances = [copy.copy(self) for _ in range(count)], list[float]()
        for number, fold in enumerate(folds):
            fold._use_rows(rows[dealt != number], rows[dealt == number])
            fold._admit(self._free)
            fold._solve(0.0)
            fold._now = replace(fold._now, regularization=self._plan[0])
        while len(deviances) < len(self._plan) and not self._is_long_past(np.argmin(deviances or [0]), len(deviances)):
            added = 0.0
            for fold in folds:
                while len(fold._path) == len(deviances):
                    fold.step()
                if self._communicator.rank == 0:
                    scores = np.empty(len(cohort.time))
                    scores[np.concatenate([fold._rows, fold._held])] = fold._set.scores(fold._set.standardised)
                    added += self._likelihood(scores[self._rows]).loss * self._likelihood.total
                    added -= fold._now.loss * fold._likelihood.total
            deviances.append(self._communicator.agree(2 * added / (cohort.weight * cohort.event)[rows].sum()))
        return deviances

    def final_objective(self) -> float | None:
        return self._path[self._best()].objective if self._chooses and self._path else None

    def state(self) -> State:
        if not (self._chooses and self._path):
            self._choose()
        points = path.stored(self._path, "path") | path.stored([self._now], "now")
        return self._fixed | self._chosen | points | {"planned": torch.tensor(self._plan, dtype=torch.float64)}

    @property
    def _width(self) -> int:
        return self._cohort.features.shape[1]

    def _set_positions(self) -> np.ndarray:
        return np.concatenate([self._width + np.arange(len(self._cohort.covariates)), self._members])

    def _best(self) -> int:
        return int(np.argmax([point.concordance for point in self._path]))

    def _is_done(self) -> bool:
        best = self._best() if self._chooses and self._path else 0
        return len(self._path) == len(self._plan) or (best > 0 and self._is_long_past(best, len(self._path)))

    def _is_long_past(self, best: int | np.integer, done: int) -> bool:
        """The small penalties cost the most, and cannot win once the score has long been worse than its best."""
        return bool(best < done - max(10, len(self._plan) // 3))

    def _planned_penalties(self) -> list[float]:
        asked, length = self._job.options["regularization"], self._job.options["path_length"]
        greatest = self._communicator.reduce_numbers([abs(self._slopes)[self._outsiders()].max(initial=0)], "max")[0]
        last = greatest * _ENDS[asked] if asked in _ENDS else asked
        if last >= greatest or length == 1:
            return [0.0 if asked == 0 else last]
        return [*np.geomspace(greatest, last, length)[:-1].tolist(), 0.0 if asked == 0 else last]

    def _outsiders(self) -> np.ndarray:
        part, outside = self._features.part, self._features.spreads > 0
        outside[self._members[(self._members >= part.start) & (self._members < part.stop)] - part.start] = False
        return outside

    def _violations(self, penalty: float) -> np.ndarray:
        spreads, violating = self._features.spreads / self._units, self._outsiders() & (abs(self._slopes) > penalty)
        slack = allowed_slack(penalty / spreads[violating], self._job.options["tolerance"]) * spreads[violating]
        return abs(self._slopes[violating]) > penalty + slack

    def _screen(self, penalty: float, threshold: float) -> None:
        """Drop the idle members whose slope is below the threshold, and admit the steepest outsiders above it."""
        first, steep = self._features.part.start, abs(self._slopes) >= threshold
        values = self._now.values[len(self._cohort.covariates) :]
        most = max(_FEWEST_NEWCOMERS, np.count_nonzero(values))
        outsiders = self._outsiders()
        outside = np.flatnonzero(steep & outsiders)
        outside = outside[np.argsort(-abs(self._slopes[outside]), kind="stable")[:most]]
        own = first + np.flatnonzero(steep & ~outsiders), first + outside, abs(self._slopes[outside])
        staying, newcomers, slopes = map(np.concatenate, zip(*self._communicator.gather_objects(own), strict=True))
        if penalty != self._now.regularization:  # Within one penalty the set only grows, so that the steps must end.
            kept = (values != 0) | _among(self._members, staying) | _among(self._members, self._free)
            self._members = self._members[kept]
            if self._communicator.rank == 0:
                self._set.keep(kept)
        self._admit(np.sort(newcomers[np.argsort(-slopes, kind="stable")[:most]]))

    def _admit(self, positions: np.ndarray) -> None:
        if len(positions):
            lines, moments = self._features.to_first_rank(positions)
            self._members = np.append(self._members, positions)
            if self._communicator.rank == 0:
                self._set.add(lines, moments)

    def _solve(self, penalty: float | None, *, guess: bool = False) -> bool:
        """Solve on rank 0, or with no penalty only evaluate. Then find every feature's slope."""
        positions, n = self._set_positions(), len(self._cohort.time)
        penalised = (positions < self._width) & ~_among(positions, self._free)
        # One message: each row's slope, the coefficients, the loss, norm and concordance, and whether it was solved.
        news = np.zeros(n + len(positions) + 4)
        if self._communicator.rank == 0:
            scales = self._set.scales
            units = penalised / np.where(scales > 0, scales, 1) if self._job.options["standardize"] else penalised
            if penalty is None:
                scores = self._set.scores(self._set.standardised)
                self._evaluation, solved = self._set.evaluate(scores), True
            else:
                ahead = self._guess(penalty, positions) if guess else None
                tolerance = self._job.options["tolerance"]
                self._evaluation, scores, solved = self._set.solve(penalty * units, tolerance, ahead)
            news[self._rows], news[n:-4] = self._evaluation.slopes, self._set.coefficients
            agreement = self._concordance(scores[len(self._rows) :])
            news[-4:] = self._evaluation.loss, (abs(news[n:-4]) * units).sum(), agreement, solved
        self._communicator.broadcast(torch.from_numpy(news))
        values, (loss, norm, agreement, solved) = news[n:-4].copy(), news[-4:].tolist()
        if penalty is not None:
            self._now = Point(penalty, positions, values, loss, norm, agreement)
        self._slopes = self._features.products(news[:n]) / self._units
        return bool(solved)

    def _guess(self, penalty: float, positions: np.ndarray) -> np.ndarray | None:
        """Return a warm start, extrapolated along the line through the last two solutions."""
        if len(self._path) < 2 or not penalty:
            return None
        (earlier, last), now, scales = self._path[-2:], self._set.standardised, self._set.scales
        length = math.log(penalty / last.regularization) / math.log(last.regularization / earlier.regularization)
        ahead = now + length * (now - earlier.values_at(positions) / np.where(scales > 0, scales, 1))
        return np.where(ahead * now > 0, ahead, 0.0)

    def _concordance(self, scores: np.ndarray) -> float:
        cohort, held = self._cohort, self._held
        outcomes = cohort.time[held], cohort.event[held], cohort.weight[held], cohort.strata[held]
        return concordance(scores, *outcomes) if len(held) else math.nan

    def _choose(self) -> None:
        """Make the present solution the result."""
        self._chosen = path.stored([self._now], "chosen")
        if self._communicator.rank == 0:
            events = np.flatnonzero(self._cohort.event[self._rows])
            keys = np.stack([each[self._rows[events]] for each in (self._cohort.strata, self._cohort.time)], 1)
            (strata, times), first = (found := np.unique(keys, axis=0, return_index=True))[0].T.copy(), found[1]
            log_hazards = self._evaluation.log_hazards[events[first]]
            arrays = {"means": self._set.means, "times": times, "log_hazards": log_hazards, "strata": strata}
            self._chosen |= {f"chosen.{name}": torch.from_numpy(array) for name, array in arrays.items()}


def _among(positions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Tell which positions are in the sorted `others`. A small problem would feel `numpy.isin`'s fixed cost."""
    return np.searchsorted(others, positions) < np.searchsorted(others, positions, side="right")


def _find(wanted: list[str | int], names: list[str], covariates: list[str], levels: Collection[str]) -> np.ndarray:
    """Return the sorted positions of the features that names, globs or positions stand for."""
    found: set[int] = set()
    for item in wanted:
        if isinstance(item, int):
            matches = [item % len(names)] if -len(names) <= item < len(names) else []
        elif item in names:
            matches = [names.index(item)]
        elif item in levels:
            matches = [i for i, name in enumerate(names) if name.startswith(f"{item}=")]
        else:
            matches = [i for i, name in enumerate(names) if fnmatch.fnmatchcase(name, item)]
        if not matches and item not in covariates and item not in levels:
            close = difflib.get_close_matches(str(item), names[:100_000], n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"give a name, or a position below {len(names)}"
            raise DataError(f"unpenalized holds {item!r}, which is no feature; {advice}")
        found.update(matches)
    return np.array(sorted(found), np.int64)
