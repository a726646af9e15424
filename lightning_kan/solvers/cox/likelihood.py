"""Cox's (1972) partial likelihood with Breslow's (1974) or Efron's (1977) ties, in O(n), and Harrell's concordance.

Rows come sorted by stratum and falling time, so that each risk set is a prefix of its stratum. Sums are carried as
logarithms, since risk scores can lie thousands apart. Late entry has its own loop, in `late_entry.py`.
"""

from typing import NamedTuple

import numpy as np

from lightning_kan._core.jit import compiled
from lightning_kan.solvers.cox import late_entry


class Evaluation(NamedTuple):
    """The loss at some risk scores, and its derivatives. Each array has a value for each row.

    Attributes:
        slopes: The loss's derivative by the row's score.
        shares: The row's share of the risk of all rows up to it.
        curvatures: With `m` the risk-weighted mean of `x` over the rows before it, Breslow's Hessian is the sum of
            `curvature (x - m) (x - m)^T`. For Efron's it is close to that. A stratum's first row has a share of 1.
        log_hazards: The logarithm of the baseline's cumulative hazard at the row's time.
    """

    loss: float
    slopes: np.ndarray
    shares: np.ndarray
    curvatures: np.ndarray
    log_hazards: np.ndarray


class Likelihood:
    """Minus the log partial likelihood, over the total weight. Weights must be above 0."""

    def __init__(
        self,
        time: np.ndarray,
        event: np.ndarray,
        weight: np.ndarray,
        efron: bool,
        strata: np.ndarray | None = None,
        entry: np.ndarray | None = None,
    ) -> None:
        is_new = np.zeros(len(time) - 1, bool) if strata is None else strata[1:] != strata[:-1]
        self._starts = np.flatnonzero(np.concatenate([[True], is_new | (time[1:] != time[:-1]), [True]]))
        self._firsts = self._starts.searchsorted(np.flatnonzero(np.concatenate([[True], is_new, [True]])))
        """Where each stratum begins among the distinct times."""
        self.total = float(weight.sum())
        self._event, self._weight, self._efron = event, weight, efron
        self._ends = None if entry is None else late_entry.ends(time, entry, self._starts, self._firsts)

    def __call__(self, scores: np.ndarray) -> Evaluation:
        out = np.empty((4, len(scores)))
        given = scores, self._weight, self._event, self._starts, self._firsts, self._efron, self.total, out
        loss = _evaluate_strata(*given) if self._ends is None else late_entry.evaluate(*given, self._ends)
        return Evaluation(loss, *out)


@compiled
def _evaluate_strata(
    scores: np.ndarray,
    weight: np.ndarray,
    event: np.ndarray,
    starts: np.ndarray,
    firsts: np.ndarray,
    efron: bool,
    total: float,
    out: np.ndarray,
) -> float:
    loss = 0.0
    for stratum in range(len(firsts) - 1):
        loss += _evaluate(scores, weight, event, starts[firsts[stratum] : firsts[stratum + 1] + 1], efron, total, out)
    return loss


@compiled
def _evaluate(
    scores: np.ndarray,
    weight: np.ndarray,
    event: np.ndarray,
    starts: np.ndarray,
    efron: bool,
    total: float,
    out: np.ndarray,
) -> float:
    slopes, shares, curvatures, log_hazards = out[0], out[1], out[2], out[3]
    groups = len(starts) - 1
    # For each time: the risk set's log sum; and times that sum, the hazard and what its own events are spared.
    log_sums, hazards, spared = np.empty(groups), np.zeros(groups), np.zeros(groups)
    loss, peak, held = 0.0, -np.inf, 0.0
    for group in range(groups):
        for i in range(starts[group], starts[group + 1]):
            if scores[i] > peak:
                held, peak = held * np.exp(peak - scores[i]), scores[i]
            risk = weight[i] * np.exp(scores[i] - peak)
            held += risk
            shares[i] = risk / held
        log_sums[group] = peak + np.log(held)
        events, mass, tied = 0, 0.0, 0.0
        for i in range(starts[group], starts[group + 1]):
            slopes[i] = weight[i] * np.exp(scores[i] - peak) / held
            if event[i]:
                events, mass, tied = events + 1, mass + weight[i], tied + slopes[i]
                loss += weight[i] * (log_sums[group] - scores[i])
        for earlier in range(events):
            gone = earlier / events if efron else 0.0
            left = 1 - gone * tied
            loss += mass / events * np.log(left) if gone else 0.0
            hazards[group] += mass / events / left
            spared[group] += mass / events * gone / left
    cumulative, log_hazard = 0.0, -np.inf
    for group in range(groups - 1, -1, -1):
        if group + 1 < groups:
            cumulative *= np.exp(log_sums[group] - log_sums[group + 1])
        if hazards[group]:
            cumulative += hazards[group]
            log_hazard = np.log(cumulative) - log_sums[group]
        for i in range(starts[group], starts[group + 1]):
            expected = slopes[i] * (cumulative - spared[group] * event[i])
            slopes[i] = (expected - weight[i] * event[i]) / total
            curvatures[i] = expected * (1 - shares[i]) / total
            log_hazards[i] = log_hazard
    return loss / total


def concordance(
    scores: np.ndarray, time: np.ndarray, event: np.ndarray, weight: np.ndarray, strata: np.ndarray | None = None
) -> float:
    """Return the weighted share of comparable pairs in which the earlier event has the higher score, in O(n log n).

    Equal scores count half. An event is comparable with all later times, and with rows censored at its own.
    Only rows of one stratum are compared. With no comparable pair it is NaN.
    """
    strata = np.zeros(len(time), np.int64) if strata is None else strata
    order, agreeing, comparable = np.lexsort((event, -time, strata)), 0.0, 0.0
    for rows in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        own = _count_pairs(np.unique(scores[rows], return_inverse=True)[1], time[rows], event[rows], weight[rows])
        agreeing, comparable = agreeing + own[0], comparable + own[1]
    return agreeing / comparable if comparable else float("nan")


@compiled
def _count_pairs(ranks: np.ndarray, time: np.ndarray, event: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    """Return the concordant and the comparable pairs' weights. A Fenwick tree holds the rows that outlast this one."""
    tree, equal = np.zeros(len(ranks) + 1), np.zeros(len(ranks))
    agreeing, comparable, later, added = 0.0, 0.0, 0.0, 0
    for i in range(len(ranks)):
        if not event[i]:
            continue
        while time[added] > time[i] or not event[added]:
            equal[ranks[added]] += weight[added]
            later += weight[added]
            node = ranks[added] + 1
            while node < len(tree):
                tree[node] += weight[added]
                node += node & -node
            added += 1
        lower, node = equal[ranks[i]] / 2, ranks[i]
        while node > 0:
            lower += tree[node]
            node -= node & -node
        agreeing += weight[i] * lower
        comparable += weight[i] * later
    return agreeing, comparable
