"""Plots of the solvers' results. Importing this loads matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from torch import Tensor

from lightning_kan._core.figures import one_plot, shown

_MOST_LINES, _MOST_LABELS, _MOST_POINTS = 10, 60, 20_000


def by_step(values: Sequence[float], what: str, title: str) -> Figure:
    figure, axes = one_plot(title)
    known = np.flatnonzero(np.isfinite(series := np.array(values, float)))
    axes.plot(known + 1, series[known], marker="." if len(known) <= 100 else "")
    if len(known) and series[known].min() > 0 and series[known].max() > 30 * series[known].min():
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="step", ylabel=what)
    return figure


def components(left: Tensor, right: Tensor) -> Figure:
    """Draw the rows of H that contribute most, each scaled by the root mean square of its column of W."""
    scaled = (left[:: 1 + len(left) // _MOST_POINTS].double().square().mean(0).sqrt()[:, None] * right).numpy()
    figure, axes = one_plot("The leading components")
    for k in np.argsort(-np.linalg.norm(scaled, axis=1))[:_MOST_LINES]:
        axes.plot(scaled[k], linewidth=1, label=f"component {k}")
    axes.set(xlabel="column", ylabel="typical contribution", ylim=(0, None))
    axes.legend(fontsize="small")
    return figure


def embedding(points: Tensor, names: list[str] | None) -> Figure:
    figure, axes = one_plot("The embedding" + (", first two dimensions" if points.shape[1] > 2 else ""), height=5.5)
    drawn = np.pad(points[:: 1 + len(points) // _MOST_POINTS].numpy(), ((0, 0), (0, 1)))[:, :2]
    axes.scatter(drawn[:, 0], drawn[:, 1], s=18 if len(drawn) <= 500 else 3, linewidths=0)
    for name, point in zip(names, drawn, strict=True) if names and len(names) <= _MOST_LABELS else ():
        axes.annotate(shown(name), point, (3, 3), textcoords="offset points", fontsize="small")
    axes.margins(0.1)
    axes.set_aspect("equal", "datalim")
    return figure


def image(activity: Tensor) -> Figure:
    figure, axes = one_plot("The reconstruction" + (", middle slice" if activity.ndim > 2 else ""), height=5.5)
    while activity.ndim > 2:
        activity = activity[len(activity) // 2]
    axes.grid(visible=False)
    figure.colorbar(axes.imshow(np.atleast_2d(activity.numpy()), cmap="magma", vmin=0), label="activity")
    return figure


def cox_path(penalties: np.ndarray, coef: Any, concordance: np.ndarray, names: list[str], chosen: float) -> Figure:
    figure, axes = one_plot("The coefficients along the path", height=4.5)
    used = np.unique(coef.indices)
    paths = coef[:, used].toarray()
    for place, k in enumerate(np.argsort(-abs(paths).max(0, initial=0))[:200]):
        if place < _MOST_LINES:
            axes.plot(penalties, paths[:, k], label=shown(names[used[k]]), zorder=3)
        else:
            axes.plot(penalties, paths[:, k], color="0.8", linewidth=0.6)
    axes.axvline(chosen, color="grey", linestyle="--", label="the result")
    axes.set(xlabel="regularization", ylabel="coefficient")
    if len(penalties) and penalties.min() > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.invert_xaxis()
    if not np.isnan(concordance).all():
        (beside := axes.twinx()).plot(penalties, concordance, "k:", label="concordance")
        beside.set_ylabel("held-out concordance")
    figure.legend(fontsize="small", loc="outside right upper")
    return figure
