"""The partial likelihood where a row is at risk only after its entry, in O(n log n).

A row is then in a run of the risk sets. A binary tree over the times sums along such runs with no subtraction, which
would lose a small risk set beside the large risks that have left it.
"""

import numpy as np

from lightning_kan._core.jit import compiled


@compiled
def ends(time: np.ndarray, entry: np.ndarray, starts: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Return for each row the first of the falling distinct times at which it has not yet entered."""
    out, negated = np.empty(len(time), np.int64), -time[starts[:-1]]
    for stratum in range(len(firsts) - 1):
        first, last = firsts[stratum], firsts[stratum + 1]
        rows = slice(starts[first], starts[last])
        out[rows] = first + np.searchsorted(negated[first:last], -entry[rows])
    return out


@compiled
def _along(tree: np.ndarray, first: int, end: int, amount: float) -> float:
    """Add `amount` to the nodes that make up the leaves from `first` to before `end`, and return their sum."""
    first, end, total = first + len(tree) // 2, end + len(tree) // 2, 0.0
    while first < end:
        if first & 1:
            tree[first] += amount
            total += tree[first]
        if end & 1:
            tree[end - 1] += amount
            total += tree[end - 1]
        first, end = (first + 1) >> 1, end >> 1
    return total


@compiled
def evaluate(
    scores: np.ndarray,
    weight: np.ndarray,
    event: np.ndarray,
    starts: np.ndarray,
    firsts: np.ndarray,
    efron: bool,
    total: float,
    out: np.ndarray,
    ends: np.ndarray,
) -> float:
    """Fill `out` as `Evaluation` says, but with the curvatures of a bound on the Hessian, and return the loss."""
    slopes, shares, curvatures, log_hazards = out[0], out[1], out[2], out[3]
    groups, peak, loss = len(starts) - 1, scores.max(), 0.0
    risks, sums, hazards = weight * np.exp(scores - peak), np.zeros(2 * groups), np.zeros(2 * groups)
    spared = np.zeros(groups)
    for group in range(groups):
        for i in range(starts[group], starts[group + 1]):
            _along(sums, group, ends[i], risks[i])
    for node in range(2, 2 * groups):
        sums[node] += sums[node >> 1]
    for group in range(groups):
        events, mass, tied = 0, 0.0, 0.0
        for i in range(starts[group], starts[group + 1]):
            if event[i]:
                events, mass, tied = events + 1, mass + weight[i], tied + risks[i]
                loss += weight[i] * (peak - scores[i])
        for earlier in range(events):
            gone = earlier / events if efron else 0.0
            left = sums[groups + group] - gone * tied
            loss += mass / events * np.log(left) if left > 1e-290 else np.inf
            hazards[groups + group] += mass / events / left
            spared[group] += mass / events * gone / left
    for node in range(groups - 1, 0, -1):
        hazards[node] = hazards[2 * node] + hazards[2 * node + 1]
    for stratum in range(len(firsts) - 1):
        so_far = 0.0
        for group in range(firsts[stratum], firsts[stratum + 1]):
            log_hazard = np.log(_along(hazards, group, firsts[stratum + 1], 0.0)) - peak
            for i in range(starts[group], starts[group + 1]):
                expected = risks[i] * (_along(hazards, group, ends[i], 0.0) - spared[group] * event[i])
                so_far += expected
                slopes[i], log_hazards[i] = (expected - weight[i] * event[i]) / total, log_hazard
                shares[i] = expected / so_far if so_far > 0 else 1.0
                curvatures[i] = expected * (1 - shares[i]) / total
    return loss / total
