"""Falkon, timed from raw rows, and BoostedTrees, beside LightGBM alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.accuracy import TARGETS
from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.timing import Setting, fit, race, side_by_side, speedup
from lightning_kan import TableDataModule
from lightning_kan.metrics import average_precision
from lightning_kan.solvers import BoostedTrees, Falkon


def generated(rows: int, *, binary: bool = False) -> Any:
    """Return what makes a data module of so many training rows, with a tenth as many to validate and to test."""
    x, y = problems.table(rows + rows // 10 * 2)
    y, (val, test) = y > 1 if binary else y, (slice(rows, rows + rows // 10), slice(rows + rows // 10, None))
    return lambda: TableDataModule(
        x[:rows], y[:rows], val_path=x[val], val_labels=y[val], test_path=x[test], test_labels=y[test]
    )


def _arrays(loader: Any) -> list[np.ndarray]:
    return [torch.cat(part).numpy() for part in zip(*loader, strict=True)]


def _on_magic(setting: Setting, solver: Any) -> Iterator[Row]:
    if setting.data:
        fit(solver, data := TableDataModule(setting.data / "tables/magic.parquet", "label", "split"))
        x, y = _arrays(data.test_dataloader())
        score = average_precision(solver(torch.from_numpy(x)), y)
        yield Row(f"{type(solver).__name__} with no options, test AUPR on magic", f"{score:.4f}", "", None, "")


def falkon(setting: Setting) -> Iterator[Row]:
    rows, centres = setting.scaled(100_000, 2000)
    yield from _falkon(setting, f"{rows:,} x 28", generated(rows), centres)
    if setting.data:
        yield from _falkon(
            setting, "casp", partial(TableDataModule, setting.data / "tables/casp.parquet", "rmsd", "split"), centres
        )
    yield from _on_magic(setting, Falkon())


def _falkon(setting: Setting, name: str, make: Any, centres: int) -> Iterator[Row]:
    """The peer solves directly for the weights of the same centres, with the same bandwidth, penalty and intercept."""
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge
    from sklearn.metrics.pairwise import rbf_kernel

    first = fit(Falkon(centres), data := make(), max_steps=1)
    points, gamma, penalty = first.centers.numpy(), 0.5 / first.sigma**2, first.hparams["regularization"]
    x, y = _arrays(data.train_dataloader())
    y = (y - y.mean()).astype(np.float32).ravel()
    kernel = partial(rbf_kernel, Y=points.astype(float), gamma=gamma)

    def direct(dtype: str, _: list[int]) -> Iterator[np.ndarray]:
        features = Nystroem(gamma=gamma, n_components=len(points), random_state=0).fit(points.astype(dtype))
        ridge = Ridge(len(x) * penalty, fit_intercept=False, copy_X=False)
        ridge.fit(features.transform(x.astype(dtype)), y.astype(dtype))
        yield (features.normalization_.T.astype(float) @ ridge.coef_)[np.argsort(features.component_indices_)]

    def objective(weights: np.ndarray) -> float:
        found = np.concatenate([kernel(part.astype(float)) @ weights for part in np.array_split(x, 50)])
        return float(np.mean((found - y) ** 2) + penalty * weights @ kernel(points.astype(float)) @ weights)

    return race(
        setting,
        f"Falkon, {name}, {centres:,} centres",
        lambda **limit: fit(Falkon(centres, tolerance=0), make(), **limit),
        {f"Nystroem + Ridge in {dtype}": partial(direct, dtype) for dtype in ("float32", "float64")},
        objective,
        lambda solver: solver.fitted["alpha"].numpy().ravel(),
        longest=50,
    )


def trees(setting: Setting) -> Iterator[Row]:
    """Both sides are LightGBM, so they do equal work."""
    import lightgbm

    def compare(rows: int) -> Iterator[Row]:
        fit(BoostedTrees(), data := generated(rows, binary=True)(), max_steps=1)
        train, val = _arrays(data.train_dataloader()), _arrays(data.val_dataloader())
        options = {
            "objective": "binary",
            "metric": "average_precision",
            "num_threads": setting.threads,
            "verbosity": -1,
        }

        def peer() -> Any:
            rows = lightgbm.Dataset(*train)
            return lightgbm.train(options, rows, 200, [lightgbm.Dataset(*val, reference=rows)])

        (ours, solver), (theirs, booster) = side_by_side(
            setting.rounds, lambda: fit(BoostedTrees(num_iterations=200), data), peer
        )
        what = f"BoostedTrees, {rows:,} x 28, 200 rounds, each validated"
        yield speedup(what, ours, theirs, "LightGBM")
        x, y = _arrays(data.test_dataloader())
        scores = [average_precision(found, y) for found in (solver(torch.from_numpy(x)), booster.predict(x))]
        yield Row("its test AUPR", *(f"{score:.4f}" for score in scores), None, "")

    for rows in setting.scaled(500_000, 100_000):
        yield from compare(rows)
    yield from _on_magic(setting, BoostedTrees())


def raw_trees(setting: Setting) -> Iterator[Row]:
    """From the file to the stopped model. LightGBM gets a frame with native categories, and the same stopping rule."""
    import lightgbm
    import pandas as pd

    def peer(path: Any, target: str) -> tuple[Any, Any]:
        frame = pd.read_parquet(path)
        y, parts = frame.pop(target), frame.pop("split")
        for name in frame.select_dtypes(["datetime", "datetimetz"]):
            frame[name] = (frame[name] - frame[name].min()).dt.total_seconds()
        frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude=["number", "bool"]), "category"))
        train, val = (lightgbm.Dataset(frame[parts == part], y[parts == part]) for part in ("train", "val"))
        options = {"objective": "binary", "metric": "average_precision", "early_stopping_round": 100, "verbosity": -1}
        booster = lightgbm.train(options | {"num_threads": setting.threads}, train, 2000, [val.set_reference(train)])
        return booster, frame[parts == "test"]

    for name in ("amazon_access", "hotel_bookings") if setting.data else ():
        path, target = setting.data / f"tables/{name}.parquet", TARGETS[name]
        (ours, (solver, data)), (theirs, (booster, test)) = side_by_side(
            setting.rounds,
            lambda path=path, target=target: (
                fit(BoostedTrees(), data := TableDataModule(path, target, "split")),
                data,
            ),
            partial(peer, path, target),
        )
        yield speedup(f"BoostedTrees, {name}, {len(solver.history)} rounds", ours, theirs, "LightGBM")
        x, y = _arrays(data.test_dataloader())
        scores = [average_precision(found, y) for found in (solver(torch.from_numpy(x)), booster.predict(test))]
        yield Row("its test AUPR", *(f"{score:.4f}" for score in scores), None, "")
