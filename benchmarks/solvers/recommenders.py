"""ALS and BPR against Ben Frederickson's `implicit`."""

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.timing import Setting, fit, race, side_by_side
from lightning_kan.data.ids import Ids
from lightning_kan.solvers import ALS, BPR

_STEPS = 10


def _matrix(solver: Any, pairs: pa.Table) -> csr_matrix:
    """Return the pairs with the solver's numbering, and its confidences if it has them."""
    places = [
        Ids.from_tensor(solver.fitted[f"{side}_ids"]).find(pairs[side].combine_chunks()) for side in ("user", "item")
    ]
    values = 1 + solver.hparams.get("confidence", 0) * pairs["weight"].to_numpy()
    return csr_matrix((values.astype(np.float32), places), (len(solver.user_factors), len(solver.item_factors)))


def _peer(solver: Any, matrix: csr_matrix, threads: int, seed: int = 0, **options: Any) -> tuple[Any, float]:
    """Return `implicit`'s model, and its seconds for a step. It asks for one BLAS thread beside its own."""
    from implicit.cpu.als import AlternatingLeastSquares
    from implicit.cpu.bpr import BayesianPersonalizedRanking

    seconds: list[float] = []
    options |= {"factors": solver.hparams["factors"], "num_threads": threads, "random_state": seed}
    with threadpool_limits(1, "blas"):
        if isinstance(solver, ALS):
            model = AlternatingLeastSquares(regularization=solver.hparams["regularization"], **options)
        else:
            model = BayesianPersonalizedRanking(**options)
        model.fit(matrix, show_progress=False, callback=lambda step, elapsed, *_: seconds.append(elapsed))
    return model, statistics.mean(seconds)


def _speed(setting: Setting, kind: type, target: float) -> tuple[Row, Any, Any, csr_matrix]:
    users, items, count = setting.scaled(100_000, 10_000, 2_000_000)
    pairs = problems.interactions(users, items, count)
    matrix, ours, theirs = _matrix(solver := fit(kind(), pairs, max_steps=1), pairs), [], []
    (_, solver), (_, peer) = side_by_side(
        setting.rounds,
        lambda: (
            ours.append((done := fit(kind(tolerance=0), pairs, max_steps=_STEPS)).last_effort.seconds / _STEPS),
            done,
        )[1],
        lambda: (theirs.append((done := _peer(solver, matrix, setting.threads, iterations=_STEPS))[1]), done[0])[1],
    )
    what = f"{kind.__name__}, {users:,} x {items:,}, {len(pairs):,} pairs, 64 factors, a step"
    return race(what, statistics.median(ours), statistics.median(theirs), "implicit", target), solver, peer, matrix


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
        model = _peer(solver, matrix, setting.threads, seed, **options)[0]
        factors = {name: torch.from_numpy(getattr(model, name)) for name in ("user_factors", "item_factors")}
        solver.load_state_dict(solver.state_dict() | factors)
        return solver.evaluate(held)["recall"]

    chosen = max(grid, key=lambda options: peer(val, 0, options))
    theirs, ours = statistics.median(peer(test, seed, chosen) for seed in range(setting.rounds)), recalls["float32"]
    name = f"{kind.__name__}, recall@10 on online_retail"
    yield Row(name, f"{ours:.4f}", f"{theirs:.4f}, implicit", 1000 * (theirs - ours), "thousandths lower", 5, True)
    gap = 1000 * abs(recalls["float16"] - ours)
    yield Row(
        "the same with float16", f"{recalls['float16']:.4f}", f"{ours:.4f}, float32", gap, "thousandths apart", 5, True
    )


def als(setting: Setting) -> Iterator[Row]:
    from implicit.cpu._als import calculate_loss

    row, solver, peer, matrix = _speed(setting, ALS, 2)
    yield row
    pairs = ((solver.user_factors.numpy(), solver.item_factors.numpy()), (peer.user_factors, peer.item_factors))
    losses = [calculate_loss(matrix, *factors, solver.hparams["regularization"]) for factors in pairs]
    yield Row(
        f"its loss after {_STEPS} steps",
        *(f"{loss:.5g}" for loss in losses),
        losses[0] / losses[1],
        "of the peer's",
        1.005,
        True,
    )
    yield from _recall(setting, ALS, [{"iterations": 15}, {"iterations": 50}])


def bpr(setting: Setting) -> Iterator[Row]:
    yield _speed(setting, BPR, 1)[0]
    grid = [{"learning_rate": rate, "regularization": ridge} for rate in (0.01, 0.05) for ridge in (0.002, 0.01)]
    yield from _recall(setting, BPR, grid)
