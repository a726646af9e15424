"""Falkon, timed from raw rows, and BoostedTrees, timed like its peer from preprocessed ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.timing import Setting, fit, race, side_by_side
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
        yield Row(f"{type(solver).__name__} with no options, test AUPR on magic", f"{score:.4f}", "", score, "", 0.9)


def falkon(setting: Setting) -> Iterator[Row]:
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    rows, centres = setting.scaled(100_000, 2000)
    cases = [(f"{rows:,} x 28", generated(rows))]
    if setting.data:
        cases.append(("casp", lambda: TableDataModule(setting.data / "tables/casp.parquet", "rmsd", "split")))

    def compare(name: str, make: Any) -> Iterator[Row]:
        sigma = fit(Falkon(centres), data := make(), max_steps=1).sigma
        (x, y), (x_test, y_test) = _arrays(data.train_dataloader()), _arrays(data.test_dataloader())
        features = Nystroem(gamma=0.5 / sigma**2, n_components=centres, random_state=0)
        (ours, solver), (theirs, peer) = side_by_side(
            setting.rounds,
            lambda: fit(Falkon(centres), make()),
            lambda: make_pipeline(features, Ridge(len(x) * 1e-6)).fit(x, y.astype(np.float32)),
        )
        yield race(f"Falkon, {name}, {centres:,} centres", ours, theirs, "Nystroem + Ridge", 4)
        errors = [
            np.mean((found - y_test) ** 2) for found in (solver(torch.from_numpy(x_test)).numpy(), peer.predict(x_test))
        ]
        yield Row(
            "its test mean squared error",
            *(f"{error:.4g}" for error in errors),
            errors[0] / errors[1],
            "of the peer's",
            1.01,
            True,
        )

    for case in cases:
        yield from compare(*case)
    yield from _on_magic(setting, Falkon())


def trees(setting: Setting) -> Iterator[Row]:
    import lightgbm

    def compare(rows: int) -> Row:
        fit(BoostedTrees(), data := generated(rows, binary=True)(), max_steps=1)
        train, val = _arrays(data.train_dataloader()), _arrays(data.val_dataloader())
        options = {
            "objective": "binary",
            "metric": "average_precision",
            "num_threads": setting.threads,
            "verbosity": -1,
        }

        def peer() -> None:
            rows = lightgbm.Dataset(*train)
            lightgbm.train(options, rows, 200, [lightgbm.Dataset(*val, reference=rows)])

        (ours, _), (theirs, _) = side_by_side(setting.rounds, lambda: fit(BoostedTrees(num_iterations=200), data), peer)
        what = f"BoostedTrees, {rows:,} x 28, 200 rounds, each validated"
        return Row(what, f"{ours:.3g} s", f"{theirs:.3g} s, LightGBM", ours / theirs, "of its time", 1.1, True)

    yield from map(compare, setting.scaled(500_000, 100_000))
    yield from _on_magic(setting, BoostedTrees())
