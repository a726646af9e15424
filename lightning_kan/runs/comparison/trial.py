"""Fitting, timing and scoring one contender."""

import statistics
import time
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_kan._core.criteria import BY_AUPR, BY_RMSE, Criterion, one_against_rest
from lightning_kan.data import TableDataModule
from lightning_kan.runs.comparison.contenders import Fit
from lightning_kan.runs.comparison.parts import Parts

_PREDICTIONS = 3


class Trial(NamedTuple):
    scores: Tensor
    """Of the test rows, shaped (n, outputs)."""
    fit_seconds: float
    rows_per_second: float
    """Of prediction."""


def run_trial(fit: Fit, table: TableDataModule, parts: Parts, seed: int, threads: int) -> Trial:
    """Fit and time one model. Both times leave out reading and encoding the table, which is done once for all."""
    began = time.perf_counter()
    predict = fit(table, parts, seed, threads)
    fit_seconds, seconds = time.perf_counter() - began, []
    for _ in range(_PREDICTIONS):
        began = time.perf_counter()
        scores = predict()
        seconds.append(time.perf_counter() - began)
    return Trial(scores, fit_seconds, len(scores) / statistics.median(seconds))


def truth(parts: Parts) -> tuple[Criterion, Tensor]:
    """Return what the test rows are judged by, and their values with a column for each output."""
    y, classes = parts.test.y, parts.fitted.classes
    if classes is not None:
        y = one_against_rest(torch.zeros(len(y), len(classes)), y)[1]
    return BY_RMSE if parts.fitted.task == "regression" else BY_AUPR, y.reshape(len(y), -1)
