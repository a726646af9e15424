"""NMF, MDS, Cox and PET: a whole `Trainer.fit`, to within 0.1% of the best objective that any contender reaches."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from scipy.optimize import Bounds, minimize
from scipy.spatial.distance import pdist, squareform
from scipy.special import gammaln, xlogy
from threadpoolctl import threadpool_limits

from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.timing import GAP, Peer, Setting, fit, race, resuming, side_by_side
from lightning_kan.data import ScanDataModule, SurvivalDataModule
from lightning_kan.solvers import MDS, NMF, PET, CoxLasso
from lightning_kan.solvers.pet import phantom, ring_system, simulate


def nmf(setting: Setting) -> Iterator[Row]:
    rows, columns = setting.scaled(4000, 3000)
    yield from _nmf(setting, f"{rows:,} x {columns:,}", problems.low_rank(rows, columns, 20), 20)
    if setting.data:
        x = np.load(setting.data / "matrices/jasper_ridge.npy").astype(np.float32)
        yield from _nmf(setting, "jasper_ridge", x, 4)


def _nmf(setting: Setting, name: str, x: np.ndarray, rank: int) -> Iterator[Row]:
    from sklearn.decomposition import non_negative_factorization

    def advance(solver: str, init: str, iterations: int, factors: Any) -> Any:
        options = {"solver": solver, "tol": 0, "max_iter": iterations, "random_state": 0}
        start = factors or (None, None)
        return non_negative_factorization(x, *start, rank, init="custom" if factors else init, **options)[:2]

    setups = [("cd", "nndsvd"), ("cd", "nndsvda"), ("cd", "random"), ("mu", "nndsvda")]
    return race(
        setting,
        f"NMF, {name}, rank {rank}",
        lambda **limit: fit(NMF(rank, tolerance=0), x, **limit),
        {f"scikit-learn's {solver} from {init}": resuming(partial(advance, solver, init)) for solver, init in setups},
        lambda factors: float(np.square(x - factors[0] @ factors[1]).sum(dtype=float)),
        lambda solver: (solver.W.numpy(), solver.H.numpy()),
        longest=2000,
    )


def mds(setting: Setting) -> Iterator[Row]:
    """The peer is given the distances and a classical start, both of which ours works out in its time."""
    from sklearn.manifold import smacof

    points = problems.clusters(*setting.scaled(3000))
    gaps = squareform(distances := pdist(points))
    start = (centred := points - points.mean(0)) @ np.linalg.svd(centred, full_matrices=False)[2][:2].T

    def advance(iterations: int, embedding: np.ndarray | None) -> np.ndarray:
        return smacof(gaps, init=start if embedding is None else embedding, n_init=1, max_iter=iterations, eps=0)[0]

    return race(
        setting,
        f"MDS, {len(points):,} points",
        lambda **limit: fit(MDS(tolerance=0), points, **limit),
        {"scikit-learn": resuming(advance)},
        lambda embedding: float(np.square(distances - pdist(embedding)).sum()),
        lambda solver: solver.embedding.numpy(),
        longest=200,
    )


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
    """Each contender is timed at the loosest of its tolerances that is within `GAP` of the best at every penalty."""
    from skglm.datafits import Cox
    from skglm.penalties import L1
    from skglm.solvers import ProxNewton
    from sksurv.linear_model import CoxnetSurvivalAnalysis
    from sksurv.util import Surv

    data, by_column, y = SurvivalDataModule(x, (time, event)), np.asfortranarray(x), np.column_stack([time, event])
    last = 10 * end * fit(CoxLasso(path_length=1), data).chosen_regularization
    penalties = fit(CoxLasso(last), data).path.regularization

    def ours(tolerance: float) -> np.ndarray:
        return fit(CoxLasso(last, tolerance=tolerance), data).path.coef.toarray()

    def coxnet(tolerance: float) -> np.ndarray:
        model = CoxnetSurvivalAnalysis(l1_ratio=1.0, alphas=penalties, tol=tolerance)
        return model.fit(by_column, Surv.from_arrays(event, time)).coef_.T

    def skglm(tolerance: float, patience: float = np.inf, penalties: np.ndarray = penalties) -> np.ndarray:
        began = perf_counter()
        path, loss = [np.zeros(x.shape[1])], Cox(use_efron=False)
        for penalty in takewhile(lambda _: perf_counter() - began < patience, penalties):
            start = {"w_init": path[-1].copy(), "Xw_init": x @ path[-1]}
            solver = ProxNewton(tol=tolerance, fit_intercept=False)
            path.append(solver.solve(by_column, y, loss, L1(penalty), **start)[0])
        return np.array(path[1:])

    def objectives(path: np.ndarray) -> np.ndarray:
        order = np.argsort(-time)
        scores, ends = x[order] @ path.T, np.searchsorted(-time[order], -time[order], side="right") - 1
        losses = (np.logaddexp.accumulate(scores)[ends] - scores)[event[order]].sum(0) / len(x)
        return np.pad(
            losses + penalties[: len(path)] * abs(path).sum(1), (0, len(penalties) - len(path)), constant_values=np.inf
        )

    skglm(1e-4, penalties=penalties[:3])  # Compiles it.
    (_, tight), (patience, its_tight) = side_by_side(1, partial(ours, 1e-6), partial(coxnet, 1e-8))
    best = np.minimum(objectives(tight), objectives(its_tight))
    contenders = {"ours": ours, "Coxnet": coxnet, "skglm": partial(skglm, patience=2 * patience + 1)}
    loosest = {}
    for who, path in contenders.items():
        for tolerance in (scale * 10.0**-power for power in range(1, 11) for scale in (3, 1)):
            if ((found := objectives(path(tolerance))) <= best * (1 + GAP)).all():
                loosest[who] = tolerance
            if who in loosest or (who == "skglm" and np.isinf(found[-1])):
                break
    timed = side_by_side(setting.rounds, *(partial(contenders[who], tolerance) for who, tolerance in loosest.items()))
    seconds = {who: each for who, (each, _) in zip(loosest, timed, strict=True)}
    shown = {who: f"{seconds[who]:.3g} s, tolerance {loosest[who]:.0e}" for who in loosest}
    for peer in ("Coxnet", "skglm"):
        yield Row(
            f"Cox, {name}, 30 penalties down to {end:g} of the first, against {peer}",
            shown.get("ours", "never"),
            shown.get(peer, f"not in {2 * patience + 1:.3g} s"),
            seconds[peer] / seconds["ours"] if {"ours", peer} <= seconds.keys() else None,
            "x as fast",
        )


def pet(setting: Setting) -> Iterator[Row]:
    """The peers are given their transposes and subsets of the system matrix ready made."""
    (size,) = setting.scaled(128)
    counts, system = simulate(phantom(size), 2 * size)[0], ring_system(size, 2 * size).astype(float)
    data, back = ScanDataModule(counts, system=system), system.T.tocsr()
    sensitivity = back @ np.ones(len(counts))
    flat = np.full(size * size, counts.sum() / sensitivity.sum())

    def loss(means: np.ndarray) -> float:
        return float((means - xlogy(counts, means)).sum() + constant)

    def osem(subsets: int) -> Peer:
        parts = [(system[k::subsets], system[k::subsets].T.tocsr(), counts[k::subsets]) for k in range(subsets)]
        totals = [its_back @ np.ones(len(seen)) for _, its_back, seen in parts]

        def advance(iterations: int, image: np.ndarray | None) -> np.ndarray:
            image = flat if image is None else image
            for (forward, its_back, seen), total in [*zip(parts, totals, strict=True)] * iterations:
                gains = its_back @ (seen / (forward @ image).clip(1e-300))
                image = image * np.divide(gains, total, out=np.ones_like(total), where=total > 0)
            return image

        return resuming(advance)

    def lbfgsb(stops: list[int]) -> Iterator[np.ndarray]:
        scale, images = np.sqrt(flat / sensitivity), []  # EM's preconditioner at the start.

        def loss_and_gradient(z: np.ndarray) -> tuple[float, np.ndarray]:
            means = (system @ (scale * z)).clip(1e-10)
            return loss(means), scale * (sensitivity - back @ (counts / means))

        options = {"jac": True, "bounds": Bounds(0), "options": {"maxiter": stops[-1], "ftol": 0, "gtol": 0}}
        with threadpool_limits(1, "blas"):  # Its products are too small to share between threads.
            minimize(loss_and_gradient, flat / scale, callback=lambda z: images.append(scale * z), **options)
        return (images[stop - 1] for stop in stops if stop <= len(images))

    constant = gammaln(counts + 1).sum()
    return race(
        setting,
        f"PET, {size} x {size}",
        lambda **limit: fit(PET(tolerance=0), data, **limit),
        {"MLEM": osem(1), "OSEM, 4 subsets": osem(4), "OSEM, 16 subsets": osem(16), "SciPy's L-BFGS-B": lbfgsb},
        lambda image: loss(system @ image),
        lambda solver: solver.image.numpy().ravel(),
        longest=1000,
    )
