"""ALS and BPR against Ben Frederickson's `implicit`."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.timing import Setting, fit, race, resuming, side_by_side, speedup
from lightning_kan import estimators
from lightning_kan.data.ids import Ids
from lightning_kan.solvers import ALS, BPR

_EPOCHS = 10


def _matrix(solver: Any, pairs: pa.Table) -> csr_matrix:
    """Return the pairs with the solver's numbering, and its confidences if it has them."""
    places = [
        Ids.from_tensor(solver.fitted[f"{side}_ids"]).find(pairs[side].combine_chunks()) for side in ("user", "item")
    ]
    values = 1 + solver.hparams.get("confidence", 0) * pairs["weight"].to_numpy()
    return csr_matrix((values.astype(np.float32), places), (len(solver.user_factors), len(solver.item_factors)))


def _peer(
    solver: Any,
    matrix: csr_matrix,
    threads: int,
    seed: int = 0,
    start: Any = None,
    callback: Any = None,
    **options: Any,
) -> Any:
    """Fit `implicit`'s model, from the factors `start` if given. It asks for one BLAS thread beside its own."""
    from implicit.cpu.als import AlternatingLeastSquares
    from implicit.cpu.bpr import BayesianPersonalizedRanking

    options |= {"factors": solver.hparams["factors"], "num_threads": threads, "random_state": seed}
    with threadpool_limits(1, "blas"):
        if isinstance(solver, ALS):
            model = AlternatingLeastSquares(regularization=solver.hparams["regularization"], **options)
        else:
            model = BayesianPersonalizedRanking(**options)
        model.user_factors, model.item_factors = start or (None, None)
        model.fit(matrix, show_progress=False, callback=callback)
    return model.user_factors, model.item_factors


def _problem(setting: Setting, kind: type) -> tuple[str, Any, pa.Table, csr_matrix]:
    """Ours indexes the table of pairs in its own time, while the peer is given the matrix."""
    users, items, count = setting.scaled(100_000, 10_000, 2_000_000)
    solver = fit(kind(), pairs := problems.interactions(users, items, count), max_steps=1)
    what = f"{kind.__name__}, {users:,} x {items:,}, {len(pairs):,} pairs, 64 factors"
    return what, solver, pairs, _matrix(solver, pairs)


def _recall(setting: Setting, kind: type, grid: list[dict[str, Any]]) -> Iterator[Row]:
    """A fifth of the pairs are the test. On a tenth, `implicit` chooses among `grid`; ours keeps its defaults."""
    if not setting.data:
        return
    pairs = pq.read_table(setting.data / "matrices/online_retail.parquet")
    draws = np.random.default_rng(0).random(len(pairs))
    train, val, test = (pairs.filter(chosen) for chosen in (draws < 0.7, (draws >= 0.7) & (draws < 0.8), draws >= 0.8))
    recalls = {}
    for storage in ("float16", "float32"):
        solvers = [fit(kind(storage=storage, seed=seed), train) for seed in range(setting.rounds)]
        recalls[storage] = statistics.median(solver.evaluate(test)["recall"] for solver in solvers)
    matrix = _matrix(solver := solvers[0], train)

    def peer(held: pa.Table, seed: int, options: dict[str, Any]) -> float:
        found = _peer(solver, matrix, setting.threads, seed, **options)
        factors = dict(zip(("user_factors", "item_factors"), map(torch.from_numpy, found), strict=True))
        solver.load_state_dict(solver.state_dict() | factors)
        return solver.evaluate(held)["recall"]

    chosen = max(grid, key=lambda options: peer(val, 0, options))
    theirs, ours = statistics.median(peer(test, seed, chosen) for seed in range(setting.rounds)), recalls["float32"]
    name = f"{kind.__name__}, recall@10 on online_retail"
    yield Row(name, f"{ours:.4f}", f"{theirs:.4f}, implicit", None, "")
    yield Row("the same with float16", f"{recalls['float16']:.4f}", "", None, "")


def als(setting: Setting) -> Iterator[Row]:
    from implicit.cpu._als import calculate_loss

    what, first, pairs, matrix = _problem(setting, ALS)
    yield from race(
        setting,
        what,
        lambda **limit: fit(ALS(tolerance=0), pairs, **limit),
        {
            "implicit": resuming(
                lambda steps, start: _peer(first, matrix, setting.threads, start=start, iterations=steps)
            )
        },
        lambda factors: calculate_loss(matrix, *factors, first.hparams["regularization"]),
        lambda solver: (solver.user_factors.numpy(), solver.item_factors.numpy()),
        longest=60,
    )
    yield from _recall(setting, ALS, [{"iterations": 15}, {"iterations": 50}])


def bpr(setting: Setting) -> Iterator[Row]:
    """The two sample and weigh their losses differently, so they do equal work, and recall stands beside the time."""
    what, first, pairs, matrix = _problem(setting, BPR)
    ours, theirs = list[float](), list[float]()

    def record(epoch: int, seconds: float, *_: Any) -> None:
        theirs.append(seconds)

    side_by_side(
        setting.rounds,
        lambda: ours.append(fit(BPR(tolerance=0), pairs, max_steps=_EPOCHS).last_effort.seconds / _EPOCHS),
        lambda: _peer(first, matrix, setting.threads, callback=record, iterations=_EPOCHS),
    )
    yield speedup(f"{what}, an epoch", statistics.median(ours), statistics.median(theirs), "implicit")
    grid = [{"learning_rate": rate, "regularization": ridge} for rate in (0.01, 0.05) for ridge in (0.002, 0.01)]
    yield from _recall(setting, BPR, grid)


def serving(setting: Setting) -> Iterator[Row]:
    """The ten best unseen items, from the same factors."""
    from implicit.cpu.als import AlternatingLeastSquares

    what, _, _, matrix = _problem(setting, ALS)
    ours, peer = estimators.ALS(max_steps=2).fit(matrix), AlternatingLeastSquares(64, num_threads=setting.threads)
    peer.user_factors, peer.item_factors, module = ours.user_factors, ours.item_factors, ours.module_
    rows, everyone = [matrix[user] for user in range(min(2000, matrix.shape[0]))], np.arange(matrix.shape[0])
    works = {
        f"{len(rows):,} calls for one user": [
            lambda: [module.recommend(user) for user in range(len(rows))],
            lambda: [ours.recommend(*pair) for pair in enumerate(rows)],
            lambda: [peer.recommend(*pair) for pair in enumerate(rows)],
        ],
        "all users": [module.recommend, *(partial(each.recommend, everyone, matrix) for each in (ours, peer))],
    }
    for name, (*own, theirs) in works.items():

        def on_one_blas_thread(theirs: Any = theirs) -> None:
            with threadpool_limits(1, "blas"):
                theirs()

        times = [seconds for seconds, _ in side_by_side(setting.rounds, *own, theirs, on_one_blas_thread)]
        for way, seconds in zip(("the module", "the estimator"), times, strict=False):
            yield speedup(f"{what}: {name}, {way}", seconds, min(times[2:]), "implicit")
