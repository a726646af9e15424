"""Scoring a pandas frame, by the default KAN and by CatBoost: ``python -m benchmarks.scoring --data FOLDER``.

Both have one thread, are fitted as in `benchmarks.accuracy`, and run in turn. A time is the median over the rounds, in
CPU seconds. The KAN gets the raw frame. CatBoost gets one whose dates are already in parts and whose text has no gaps.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import catboost
import pandas as pd
import torch
from lightning.pytorch import Trainer, seed_everything

from benchmarks.accuracy import REGRESSIONS, TARGETS
from benchmarks.report import hardware, positive
from lightning_kan import KANClassifier, KANRegressor, TableDataModule
from lightning_kan.callbacks import BackgroundAUPR, BackgroundRMSE, BestCheckpoint
from lightning_kan.runs.comparison.contenders import _PATIENCE, _ROUNDS

_TABLES = [name for name, target in TARGETS.items() if isinstance(target, str)]
_SINGLE_ROWS = 64
_LEAST_SECONDS = 0.05

Score = Callable[[pd.DataFrame], object]


def _kan(name: str, table: pd.DataFrame, path: Path) -> tuple[Score, Score]:
    """Return what scores a frame, and what only encodes it. The model is fitted unless `path` holds it."""
    kind, scoring = (KANRegressor, BackgroundRMSE) if name in REGRESSIONS else (KANClassifier, BackgroundAUPR)
    if not path.exists():
        seed_everything(0, verbose=False)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            callbacks = [scoring(), best := BestCheckpoint(folder, save_last=False)]
            bare = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            trainer = Trainer(accelerator="cpu", devices=1, callbacks=callbacks, **bare)
            trainer.fit(kind(), TableDataModule(table, TARGETS[name], "split"))
            Path(best.best_model_path).rename(path)
    model = kind.load_from_checkpoint(path).eval()
    return model.predict if name in REGRESSIONS else model.predict_proba, model.preprocessing.transform


def _for_trees(features: pd.DataFrame) -> pd.DataFrame:
    columns = {}
    for name, cells in features.items():
        if cells.dtype.kind == "M":
            seconds = (cells - pd.Timestamp(0)).dt.total_seconds()
            columns[name] = seconds
            columns |= {f"{name} {part}": getattr(cells.dt, part) for part in ("hour", "day_of_week", "month")}
        else:
            columns[name] = cells if cells.dtype.kind in "biuf" else cells.fillna("")
    return pd.DataFrame(columns)


def _catboost(name: str, features: pd.DataFrame, table: pd.DataFrame, path: Path) -> Score:
    kind = catboost.CatBoostRegressor if name in REGRESSIONS else catboost.CatBoostClassifier
    if not path.exists():
        text = [column for column, dtype in features.dtypes.items() if dtype.kind not in "biuf"]
        parts = [table["split"] == part for part in ("train", "val")]
        train, val = (catboost.Pool(features[rows], table[TARGETS[name]][rows], text) for rows in parts)
        model = kind(iterations=_ROUNDS, random_seed=0, thread_count=1, allow_writing_files=False, verbose=False)
        model.fit(train, eval_set=val, early_stopping_rounds=_PATIENCE).save_model(str(path))
    model = kind().load_model(str(path))
    return partial(model.predict if name in REGRESSIONS else model.predict_proba, thread_count=1)


def _seconds(score: Score, frames: list[pd.DataFrame]) -> float:
    """Return the mean CPU time for a frame, over as many passes as the clock needs."""
    began = time.process_time()
    for passes in itertools.count(1):
        for frame in frames:
            score(frame)
        if (taken := time.process_time() - began) >= _LEAST_SECONDS:
            return taken / passes / len(frames)


def measure(name: str, data: Path, models: Path, rounds: int) -> list[list[float]]:
    """Return, for one row and for the test split, the seconds of the KAN, of its encoding alone, and of CatBoost."""
    table = pd.read_parquet(data / f"tables/{name}.parquet")
    raw = table.drop(columns=[TARGETS[name], "split"])
    prepared, is_test = _for_trees(raw), table["split"] == "test"
    scores = [*_kan(name, table, models / f"{name}.ckpt"), _catboost(name, prepared, table, models / f"{name}.cbm")]
    tests = [raw[is_test], raw[is_test], prepared[is_test]]
    found = []
    for cut in (lambda test: [test.iloc[[row]] for row in range(_SINGLE_ROWS)]), (lambda test: [test]):
        works = [(score, cut(test)) for score, test in zip(scores, tests, strict=True)]
        times = [[_seconds(*work) for work in works] for _ in range(rounds + 1)][1:]  # The first round warms up.
        found.append([*map(statistics.median, zip(*times, strict=True))])
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoring", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with tables/adult.parquet and the others")
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--models", type=Path, help="a folder that keeps the fitted models between runs")
    parser.add_argument("--rounds", type=positive, default=7)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    print(f"{hardware()} pandas {pd.__version__}, CatBoost {catboost.__version__}, one thread.\n")
    heads = [f"{what}: KAN | Its encoding | CatBoost | Ratio" for what in ("One row, µs", "Test split, ms")]
    print(f"| Table | {' | '.join(heads)} |\n|---|{'--:|' * 8}")
    ratios: tuple[list[float], list[float]] = [], []
    with tempfile.TemporaryDirectory() as scratch:
        (models := options.models or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in options.tables:
            cells, times = [], measure(name, options.data, models, options.rounds)
            for seconds, each, (unit, form) in zip(times, ratios, [(1e6, ",.0f"), (1e3, ",.1f")], strict=True):
                each.append(seconds[0] / seconds[-1])
                cells += [*(f"{value * unit:{form}}" for value in seconds), f"{each[-1]:.2f}x"]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("| Geometric mean |", *(f"| | | {statistics.geometric_mean(each):.2f}x |" for each in ratios))


if __name__ == "__main__":
    main()
