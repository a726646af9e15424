"""NMF, MDS, Cox and PET: a whole `Trainer.fit`, to the objective at which the peer stops."""

from collections.abc import Iterator
from itertools import takewhile
from time import perf_counter

import numpy as np
import pyarrow.parquet as pq
from scipy.spatial.distance import pdist, squareform
from scipy.special import gammaln, xlogy

from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.timing import Setting, StopAt, fit, race, side_by_side
from lightning_kan.data import ScanDataModule, SurvivalDataModule
from lightning_kan.solvers import MDS, NMF, PET, CoxLasso
from lightning_kan.solvers.pet import phantom, ring_system, simulate


def nmf(setting: Setting) -> Iterator[Row]:
    from sklearn import decomposition

    rows, columns = setting.scaled(4000, 3000)
    cases = [(f"{rows:,} x {columns:,}, rank 20", problems.low_rank(rows, columns, 20), 20)]
    if setting.data:
        cases.append(
            ("jasper_ridge, rank 4", np.load(setting.data / "matrices/jasper_ridge.npy").astype(np.float32), 4)
        )

    def against(solver: str, name: str, x: np.ndarray, rank: int) -> Row:
        peer = decomposition.NMF(rank, solver=solver, random_state=0)
        goal = float(np.square(x - peer.fit_transform(x) @ peer.components_).sum(dtype=float))
        (ours, result), (theirs, _) = side_by_side(
            setting.rounds, lambda: fit(NMF(rank), x, callbacks=[StopAt(goal)]), lambda: peer.fit(x)
        )
        return race(
            f"NMF, {name}", ours, theirs, f"scikit-learn {solver}", 2, valid=result.objective <= goal * (1 + 1e-5)
        )

    fit(NMF(2), cases[0][1], max_steps=2)
    return (against(solver, *case) for case in cases for solver in ("cd", "mu"))


def mds(setting: Setting) -> Iterator[Row]:
    from sklearn import manifold

    points = problems.clusters(*setting.scaled(3000))
    gaps = squareform(pdist(points))
    start = (centred := points - points.mean(0)) @ np.linalg.svd(centred, full_matrices=False)[2][:2].T

    def peer() -> np.ndarray:
        return manifold.smacof(gaps, init=start, n_init=1)[0]

    goal = float(np.square(pdist(points) - pdist(peer())).sum())
    fit(MDS(), points, max_steps=1)
    (theirs, _), *ours = side_by_side(
        setting.rounds,
        peer,
        lambda: fit(MDS(), points, callbacks=[StopAt(goal)]),
        lambda: fit(MDS(precomputed=True), gaps, callbacks=[StopAt(goal)]),
    )
    for given, (seconds, result) in zip(("points", "dissimilarities"), ours, strict=True):
        yield race(f"MDS, {len(points):,} {given}", seconds, theirs, "scikit-learn", 8, valid=result.objective <= goal)


def cox(setting: Setting) -> Iterator[Row]:
    x = np.random.default_rng(0).normal(size=setting.scaled(3000, 3000))
    for end in (0.1, 0.01):
        yield from _cox(setting, f"{len(x):,} x {x.shape[1]:,}", x, *problems.outcomes(x), end)


def lymphoma(setting: Setting) -> Iterator[Row]:
    if setting.data:
        frame = pq.read_table(setting.data / "tables/lymphoma.parquet").to_pandas()
        time, event = frame.pop("time").to_numpy(float), frame.pop("event").to_numpy(bool)
        for end in (0.1, 0.01):
            yield from _cox(setting, "lymphoma", np.ascontiguousarray(frame, float), time, event, end)


def _cox(setting: Setting, name: str, x: np.ndarray, time: np.ndarray, event: np.ndarray, end: float) -> Iterator[Row]:
    """Ours must come within 1e-6 of the best objective at every penalty. The peers keep their default tolerance.

    Where Coxnet is then faster but misses that objective, it is also timed at the loosest tolerance that does not.
    """
    from skglm.datafits import Cox
    from skglm.penalties import L1
    from skglm.solvers import ProxNewton
    from sksurv.linear_model import CoxnetSurvivalAnalysis
    from sksurv.util import Surv

    data, by_column, y = SurvivalDataModule(x, (time, event)), np.asfortranarray(x), np.column_stack([time, event])
    last = 10 * end * fit(CoxLasso(path_length=1), data).chosen_regularization
    penalties = fit(CoxLasso(last), data).path.regularization

    def coxnet(tolerance: float = 1e-7) -> np.ndarray:
        model = CoxnetSurvivalAnalysis(l1_ratio=1.0, alphas=penalties, tol=tolerance)
        return model.fit(by_column, Surv.from_arrays(event, time)).coef_.T

    def skglm(penalties: np.ndarray = penalties, patience: float = np.inf) -> np.ndarray:
        began = perf_counter()
        path, loss = [np.zeros(x.shape[1])], Cox(use_efron=False)
        for penalty in takewhile(lambda _: perf_counter() - began < patience, penalties):
            start = {"w_init": path[-1].copy(), "Xw_init": x @ path[-1]}
            path.append(ProxNewton(fit_intercept=False).solve(by_column, y, loss, L1(penalty), **start)[0])
        return np.array(path[1:])

    def objectives(path: np.ndarray) -> np.ndarray:
        order = np.argsort(-time)
        scores, ends = x[order] @ path.T, np.searchsorted(-time[order], -time[order], side="right") - 1
        losses = (np.logaddexp.accumulate(scores)[ends] - scores)[event[order]].sum(0) / len(x)
        return np.pad(
            losses + penalties[: len(path)] * abs(path).sum(1), (0, len(penalties) - len(path)), constant_values=np.inf
        )

    skglm(penalties[:2])
    first = {"Coxnet": side_by_side(1, coxnet)[0]}
    first["skglm"] = side_by_side(1, lambda: skglm(patience=first["Coxnet"][0]))[0]  # Beyond that it is the slower.
    faster = min(first, key=lambda peer: first[peer][0])
    (ours, result), (theirs, _) = side_by_side(
        setting.rounds, lambda: fit(CoxLasso(last), data), coxnet if faster == "Coxnet" else skglm
    )
    found, peers = objectives(result.path.coef.toarray()), {peer: objectives(path) for peer, (_, path) in first.items()}
    best = np.minimum.reduce([found, *peers.values()])
    excess, its_excess = ((each / best - 1).max() for each in (found, peers[faster]))
    what = f"Cox, {name}, 30 penalties down to {end:g} of the first"
    is_short = faster == "Coxnet" and theirs < ours and its_excess > 1e-6
    yield race(what, ours, theirs, f"{faster}, {its_excess:.0e} above", None if is_short else 1, valid=excess <= 1e-6)
    enough = (tol for tol in np.geomspace(1e-7, 1e-14, 22) if (objectives(coxnet(tol)) / best - 1).max() <= 1e-6)
    if is_short and (tolerance := next(enough, None)) is not None:
        (ours, _), (theirs, _) = side_by_side(
            setting.rounds, lambda: fit(CoxLasso(last), data), lambda: coxnet(tolerance)
        )
        yield race(
            "the same, with Coxnet within 1e-6 too",
            ours,
            theirs,
            f"Coxnet, tol={tolerance:.0e}",
            1,
            valid=excess <= 1e-6,
        )


def pet(setting: Setting) -> Iterator[Row]:
    (size,) = setting.scaled(128)
    counts, system = simulate(phantom(size), 2 * size)[0], ring_system(size, 2 * size).astype(float)
    back, data = system.T.tocsr(), ScanDataModule(counts, system=system)

    def mlem(iterations: int) -> np.ndarray:
        sensitivity = back @ np.ones(len(counts))
        image = np.full(size * size, counts.sum() / sensitivity.sum())
        for _ in range(iterations):
            image *= back @ (counts / np.maximum(system @ image, 1e-300)) / sensitivity
        return image

    def compare(iterations: int) -> Row:
        goal = ((means := system @ mlem(iterations)) - xlogy(counts, means) + gammaln(counts + 1)).sum()
        (ours, result), (theirs, _) = side_by_side(
            setting.rounds, lambda: fit(PET(), data, callbacks=[StopAt(goal)]), lambda: mlem(iterations)
        )
        what = f"PET, {size} x {size}, to {iterations} iterations' objective"
        return race(what, ours, theirs, "MLEM on SciPy", 3, valid=result.objective <= goal)

    fit(PET(), data, max_steps=1)
    return map(compare, (100, 300))
