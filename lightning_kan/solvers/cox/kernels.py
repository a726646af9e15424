"""Passes over features that are stored one to a row, in any type, with float64 sums.

Each value is taken as its distance from its feature's mean, which for a missing genotype is 0.
"""

import numpy as np

from lightning_kan._core.jit import vectorised
from lightning_kan.data.matrices import MISSING_GENOTYPE


@vectorised
def _is_missing(value: float, lines: np.ndarray) -> bool:
    return (lines.itemsize == 1) & (value == MISSING_GENOTYPE)


@vectorised
def moments(
    lines: np.ndarray, fitted: np.ndarray, means: np.ndarray, spreads: np.ndarray, share: int, shares: int
) -> None:
    """Write each feature's mean and standard deviation over the rows in which `fitted` is 1."""
    for j in range(len(lines) * share // shares, len(lines) * (share + 1) // shares):
        line, first = lines[j], 0.0
        for i in range(len(line)):
            if fitted[i] and not _is_missing(line[i], lines):
                first = np.float64(line[i])  # From this, a constant feature's distances are exactly 0.
                break
        count, total, squares = 0.0, 0.0, 0.0
        for i in range(len(line)):
            counted = 0.0 if _is_missing(line[i], lines) else fitted[i]
            gap = counted * (line[i] - first)
            count, total, squares = count + counted, total + gap, squares + gap * gap
        count = max(count, 1.0)
        means[j], spreads[j] = first + total / count, np.sqrt(abs(squares / count - (total / count) ** 2))


@vectorised
def products(
    lines: np.ndarray,
    slots: np.ndarray,
    means: np.ndarray,
    vector: np.ndarray,
    out: np.ndarray,
    share: int,
    shares: int,
) -> None:
    """Write each chosen feature's product with a vector over the first rows."""
    for j in range(len(slots) * share // shares, len(slots) * (share + 1) // shares):
        line, mean, total = lines[slots[j]], means[j], 0.0
        for i in range(len(vector)):
            total += vector[i] * (0.0 if _is_missing(line[i], lines) else line[i] - mean)
        out[j] = total


@vectorised
def combine(lines: np.ndarray, slots: np.ndarray, means: np.ndarray, amounts: np.ndarray, out: np.ndarray) -> None:
    """Add `amounts` of the chosen features to `out`."""
    for j in range(len(slots)):
        if amounts[j]:
            line, mean, amount = lines[slots[j]], means[j], amounts[j]
            for i in range(len(out)):
                out[i] += amount * (0.0 if _is_missing(line[i], lines) else line[i] - mean)


@vectorised
def hessian_root(
    lines: np.ndarray,
    slots: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
    first: int,
    shares_of_risk: np.ndarray,
    roots: np.ndarray,
    running: np.ndarray,
    out: np.ndarray,
    share: int,
    shares: int,
) -> None:
    """Write `scale * root * (x - m)` for the rows from `first` on, and carry `m` on in `running`. See `Evaluation`.

    Four features go together, since each one's running mean must wait for its own last value.
    """
    last, at = len(slots) - 1, np.uint64(first)
    for j in range(4 * share, len(slots), 4 * shares):
        k, m, n = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        p, q, r, s = lines[slots[j]], lines[slots[k]], lines[slots[m]], lines[slots[n]]
        mean_p, mean_q, mean_r, mean_s = means[j], means[k], means[m], means[n]
        scale_p, scale_q, scale_r, scale_s = scales[j], scales[k], scales[m], scales[n]
        a, b, c, d = running[j], running[k], running[m], running[n]
        for i in range(len(roots)):
            row, root, weight = at + np.uint64(i), roots[i], shares_of_risk[i]
            e = (0.0 if _is_missing(p[row], lines) else p[row] - mean_p) - a
            f = (0.0 if _is_missing(q[row], lines) else q[row] - mean_q) - b
            g = (0.0 if _is_missing(r[row], lines) else r[row] - mean_r) - c
            h = (0.0 if _is_missing(s[row], lines) else s[row] - mean_s) - d
            out[j, i], out[k, i] = root * e * scale_p, root * f * scale_q
            out[m, i], out[n, i] = root * g * scale_r, root * h * scale_s
            a, b, c, d = a + weight * e, b + weight * f, c + weight * g, d + weight * h
        running[j], running[k], running[m], running[n] = a, b, c, d
