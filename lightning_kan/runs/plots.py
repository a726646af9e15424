"""The pictures in a run's `plots/`."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lightning_kan.callbacks import Result
from lightning_kan.files import replacing
from lightning_kan.metrics import average_precision

_MOST_POINTS = 2000


def plot_precision_recall(scores: Tensor, labels: Tensor, path: Path) -> None:
    """Draw the curve of the labelled cells, pooled over the labels if there are several."""
    pooled = labels.ndim == 2 and labels.shape[1] > 1
    known = ~labels.flatten().isnan()
    score, label = scores.flatten()[known].double().numpy(), labels.flatten()[known].numpy()
    thresholds = np.unique(score[label == 1])[::-1]
    thresholds = thresholds[np.linspace(0, len(thresholds) - 1, min(len(thresholds), _MOST_POINTS)).round().astype(int)]
    true, flagged = (len(part) - np.searchsorted(np.sort(part), thresholds) for part in (score[label == 1], score))
    precision = true / flagged
    axes = _axes("Best checkpoint on the validation rows" + (", all labels pooled" if pooled else ""))
    name = f"AUPR {average_precision(score, label):.4f}"
    axes.step([0, *(true / true[-1])], [precision[0], *precision], where="pre", label=name)
    axes.axhline(label.mean(), color="grey", linestyle="--", label=f"chance {label.mean():.4f}")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.005), ylim=(0, 1.02))
    _save(axes, path)


def plot_progress(results: list[Result], path: Path) -> None:
    seconds, scores = np.array([(result.seconds, result.metrics["val/aupr"]) for result in results]).T
    best = int(np.nanargmax(scores))
    axes = _axes("Validation AUPR during training")
    axes.plot(seconds, scores, marker=".")
    axes.plot(seconds[best], scores[best], "o", label=f"best {scores[best]:.4f}, at step {results[best].step}")
    axes.set(xlabel="seconds", ylabel="AUPR", xlim=(0, None))
    _save(axes, path)


def _axes(title: str) -> Axes:
    # A bare Figure needs no display, and leaves a notebook's own pyplot state alone.
    axes = Figure(figsize=(6, 4), dpi=120, layout="constrained").add_subplot()
    axes.set_title(title)
    axes.grid(alpha=0.3)
    return axes


def _save(axes: Axes, path: Path) -> None:
    axes.legend()
    figure = axes.get_figure(root=True)
    assert figure is not None
    with replacing(path) as file:
        figure.savefig(file, format="png")
