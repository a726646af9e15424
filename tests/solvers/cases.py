"""A small problem for each solver, and ways to run one. The device tests use this too, so it needs only NumPy."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import lightning as L
import numpy as np
import pyarrow as pa
import torch

from lightning_kan import TableDataModule, solvers
from lightning_kan._core import rng
from lightning_kan._core.history import Record
from lightning_kan.data import InteractionsDataModule, MatrixDataModule, ScanDataModule, SurvivalDataModule
from lightning_kan.matrix import Communicator
from tests.ranks import on_ranks

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def trainer(**options):
    return L.Trainer(**{"accelerator": "cpu", "devices": 1, **QUIET, **options})


def fit(solver, data, ckpt_path=None, **options):
    with warnings.catch_warnings():
        if "max_steps" in options or "max_epochs" in options:
            warnings.simplefilter("ignore", solvers.ConvergenceWarning)
        trainer(**options).fit(solver, data, ckpt_path=ckpt_path)
    return solver


def stepped(solver, data, steps, ranks=1, *, state=None, kernels=True, prepare=lambda job: None):
    """Run the engine alone on ranks that are threads. Return rank 0's objectives, and the solver with its state."""
    opened = solver._open(data)

    def work(communicator):
        job = solver._spec.job(communicator)
        job.kernels = kernels
        prepare(job)
        engine = solver.engine_class()(opened, job)
        engine.start(state)
        record = Record()
        for _ in range(steps):
            progress = engine.step()
            record.add(progress.objective, progress.change, progress.score)
        return record, engine.state() | record.stored()

    results = on_ranks(ranks, work)
    assert all(np.array_equal(record.objectives, results[0][0].objectives, equal_nan=True) for record, _ in results)
    solver.load_state_dict(results[0][1])
    return solver


def low_rank(rows=40, columns=25, rank=3, noise=0.1, seed=0):
    random = np.random.default_rng(seed)
    return random.random((rows, rank)) @ random.random((rank, columns)) + noise * random.random((rows, columns))


def survival(rows=80, columns=30, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    time = np.ceil(4 * random.exponential(np.exp(-x[:, 0] + 0.7 * x[:, -1])))
    return x, time, random.random(rows) < 0.7


def table(rows=400, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 4))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.2 * random.normal(size=rows)


def interactions(users=90, items=31, seed=0):
    """Each user likes every third item, from one of three starts."""
    random = np.random.default_rng(seed)
    liked = (np.arange(users)[:, None] - np.arange(items)) % 3 == 0
    who, what = np.nonzero(random.random((users, items)) < np.where(liked, 0.6, 0.02))
    return pa.table({"user": who, "item": what, "weight": random.integers(1, 5, len(who))})


def scan(rows=150):
    system = rng.draw(0, range(rows), range(36)).numpy() ** 8
    return np.random.default_rng(0).poisson(
        system @ np.kron([[50.0, 5.0], [5.0, 20.0]], np.ones((3, 3))).ravel()
    ), system


def _spoilt(values, value):
    values = np.array(values, float)
    values[(-1,) * values.ndim] = value
    return values


def _survival(x=None):
    return SurvivalDataModule(survival()[0] if x is None else x, survival()[1:])


def _table(y, rows=None):
    x = table()[0]
    if rows is None:
        return TableDataModule(x, y)
    return TableDataModule(x[:rows], np.array([0, 1] * rows)[:rows], val_path=x[:10], val_labels=np.arange(10) % 2)


def _bad_weights():
    return InteractionsDataModule(interactions().set_column(2, "weight", [_spoilt(interactions()["weight"], -1)]))


@dataclass(frozen=True)
class Case:
    """`tiny` has fewer rows or features than three ranks. `bad` is wrong in its last row, and `complaint` says how."""

    solver: Callable
    data: Callable
    tiny: Callable
    bad: Callable
    complaint: str
    result: Callable
    closeness: float = 1e-6
    """How well runs on other ranks or devices agree."""
    monotone: bool = True


def _scores(solver):
    return solver(solver.preprocessing.transform(table(20, seed=1)[0]))


def _pair_scores(solver):
    return solver.user_factors.float() @ solver.item_factors.float().T


_RECOMMENDER = {
    "data": lambda: InteractionsDataModule(interactions()),
    "tiny": lambda: InteractionsDataModule(pa.table({"user": [1, 1, 2], "item": ["a", "b", "b"]})),
    "bad": _bad_weights,
    "complaint": "the weight is -1 in data row",
    "result": _pair_scores,
    "closeness": 2e-3,
}
_SUPERVISED = {
    "data": lambda: _table(table()[1] > 0.3),
    "tiny": lambda: _table(None, rows=2),
    "bad": lambda: TableDataModule(_spoilt(table()[0], math.inf), table()[1] > 0.3),
    "complaint": "infinite in data row 400",
    "result": _scores,
}
CASES = {
    "NMF": Case(
        lambda **options: solvers.NMF(3, **options),
        lambda: MatrixDataModule(low_rank()),
        lambda: MatrixDataModule(low_rank(2)),
        lambda: MatrixDataModule(_spoilt(low_rank(), -1)),
        "there is -1 in row 39, column 24",
        lambda solver: solver.W @ solver.H,
    ),
    "MDS": Case(
        lambda **options: solvers.MDS(**options),
        lambda: MatrixDataModule(table(60)[0]),
        lambda: MatrixDataModule(table(2)[0]),
        lambda: MatrixDataModule(_spoilt(table(60)[0], math.nan)),
        "missing value in row 59, column 3",
        lambda solver: solver.embedding,
    ),
    "PET": Case(
        lambda **options: solvers.PET(penalty="tv", regularization=0.1, **options),
        lambda: ScanDataModule(scan()[0], system=scan()[1]),
        lambda: ScanDataModule(scan(2)[0], system=scan(2)[1]),
        lambda: ScanDataModule(scan()[0], system=_spoilt(scan()[1], -1)),
        "there is -1 in row 149, column 35",
        lambda solver: solver.image,
    ),
    "CoxLasso": Case(
        lambda **options: solvers.CoxLasso(0.02, ties="efron", path_length=10, **options),
        _survival,
        lambda: _survival(survival()[0][:, :2]),
        lambda: _survival(_spoilt(survival()[0], math.inf)),
        "there is inf in row 79, column 29",
        lambda solver: solver.coef,
        1e-4,
    ),
    "Falkon": Case(lambda **options: solvers.Falkon(50, regularization=1e-4, **options), **_SUPERVISED, closeness=2e-3),
    "BoostedTrees": Case(
        # The parallel learner estimates a leaf's rows from its Hessian, so a least count would part the two.
        lambda **options: solvers.BoostedTrees(num_leaves=4, min_data_in_leaf=0, min_data_in_bin=1, **options),
        **_SUPERVISED,
    ),
    "ALS": Case(lambda **options: solvers.ALS(4, regularization=1.0, **options), **_RECOMMENDER),
    "BPR": Case(lambda **options: solvers.BPR(4, **options), **_RECOMMENDER, monotone=False),
}


def assert_same(case, first, second):
    np.testing.assert_allclose(first.history[-1], second.history[-1], rtol=case.closeness)
    ours, theirs = case.result(first), case.result(second)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=10 * case.closeness * float(theirs.abs().max()))


def read_pairs(data):
    """Return the ids, and the numbered chunks, of some interactions."""
    from lightning_kan.solvers.recommenders.dealing import Pairs

    with ExitStack() as stack:
        pairs = Pairs(data.open_interactions(), Communicator(), stack)
        return [ids.own for ids in pairs.ids], [*pairs.chunks()]
