"""Drawing. Importing this loads matplotlib. Bare figures need no display, and leave a notebook's pyplot state alone."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from torch import Tensor

from lightning_kan._core.criteria import Criterion
from lightning_kan._core.explanations import Curve
from lightning_kan._core.files import AnyPath, replacing
from lightning_kan.metrics import average_precision

_MOST_POINTS = 2000
_MOST_LINES = 10
_LONGEST_NAME = 28


def precision_recall(models: Mapping[str, Tensor], labels: Tensor, title: str) -> Figure:
    """Draw each model's curve over the labelled cells, pooled over the labels if there are several."""
    pooled = labels.ndim == 2 and labels.shape[1] > 1
    figure, axes = one_plot(title + (", all labels pooled" if pooled else ""))
    known = ~labels.flatten().isnan()
    label = labels.flatten()[known].numpy()
    for name, scores in models.items():
        score = scores.flatten()[known].double().numpy()
        levels = np.unique(score[label == 1])[::-1]
        levels = levels[np.linspace(0, len(levels) - 1, min(len(levels), _MOST_POINTS)).round().astype(int)]
        true, flagged = (len(part) - np.searchsorted(np.sort(part), levels) for part in (score[label == 1], score))
        precision, legend = true / flagged, f"{name} AUPR {average_precision(score, label):.4f}".strip()
        axes.step([0, *(true / true[-1])], [precision[0], *precision], where="pre", label=legend)
    axes.axhline(label.mean(), color="grey", linestyle="--", label=f"chance {label.mean():.4f}")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.005), ylim=(0, 1.02))
    axes.legend()
    return figure


def predicted_against_true(predictions: Tensor, values: Tensor, names: list[str] | None) -> Figure:
    figure, axes = one_plot("Best checkpoint, validation rows")
    stride = 1 + len(values) // _MOST_POINTS
    predicted, true = (table.reshape(len(values), -1)[::stride].double().numpy().T for table in (predictions, values))
    for number, pair in enumerate(zip(true[:_MOST_LINES], predicted, strict=False)):
        axes.scatter(*pair, s=6, alpha=0.4, linewidths=0, label=shown(names[number] if names else f"target {number}"))
    middle = float(np.median(predicted[0]))
    axes.axline((middle, middle), slope=1, color="grey", linestyle="--")
    axes.set(xlabel="true", ylabel="predicted")
    axes.legend(markerscale=3)
    return figure


def progress(history: Sequence[tuple[float, int, float]], criterion: Criterion) -> Figure | None:
    """`history` holds seconds, step and score. Returns None where no score is a number."""
    if not (history := [point for point in history if not math.isnan(point[2])]):
        return None
    figure, axes = one_plot(f"Validation {criterion.title} during training")
    seconds, step, score = max(history, key=lambda point: criterion.merit(point[2]))
    axes.plot([point[0] for point in history], [point[2] for point in history], marker=".")
    axes.plot(seconds, score, "o", label=f"best {criterion.shown(score)}, at step {step}")
    axes.set(xlabel="seconds", ylabel=criterion.title, xlim=(0, None))
    axes.legend()
    return figure


def importance(changes: Mapping[str, float], unit: str) -> Figure:
    figure, axes = one_plot("Feature importance", height=1.4 + 0.22 * len(changes))
    axes.barh(range(len(changes)), [*changes.values()], tick_label=[*map(shown, changes)])
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.set_xlabel(f"mean change in the {unit} when the feature is shuffled")
    return figure


def curves(found: Sequence[Curve], output_names: list[str], response: str) -> Figure:
    across = min(3, len(found))
    down = math.ceil(len(found) / across)
    figure = Figure(figsize=(1.5 + 3.5 * across, 0.6 + 3 * down), dpi=110, layout="constrained")
    figure.suptitle("Learned curves of the leading features")
    names, first = [*map(shown, output_names[:_MOST_LINES])], None
    for place, curve in enumerate(found):
        axes = figure.add_subplot(down, across, place + 1, sharey=first)
        first = first or axes
        axes.set(xlabel=shown(curve.name), ylabel="" if place % across else response)
        axes.grid(alpha=0.3)
        axes.locator_params(nbins=5)
        axes.tick_params(labelleft=not place % across)
        _draw_curve(axes, curve)
    if first is not None and len(names) > 1:
        figure.legend(first.lines[: len(names)], names, loc="outside right center")
    return figure


def save(figure: Figure, path: AnyPath) -> AnyPath:
    if (engine := figure.get_layout_engine()) is not None:  # With one, `savefig` would draw everything twice.
        engine.execute(figure)
        figure.set_layout_engine(None)
    with replacing(path) as file:
        figure.savefig(file, format="png", pil_kwargs={"compress_level": 3})
    return path


def _draw_curve(axes: Axes, curve: Curve) -> None:
    means = curve.means[:, :_MOST_LINES]
    if isinstance(curve.places, list):
        axes.plot(means, "o")
        axes.set_xticks(range(len(means)), map(shown, curve.places), rotation=40, ha="right", fontsize="small")
        return
    axes.plot(curve.places, means, marker="o" if len(means) <= 20 else "", markersize=3)
    # Ticks at the foot show where the rows lie.
    ticks = curve.values[(curve.values >= curve.places[0]) & (curve.values <= curve.places[-1])][:300]
    axes.plot(ticks, np.full(len(ticks), 0.02), "|", color="grey", alpha=0.3, transform=axes.get_xaxis_transform())
    if curve.places.dtype.kind == "M":
        axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))


def one_plot(title: str, height: float = 4) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.5, height), dpi=110, layout="constrained")
    axes = figure.add_subplot(axisbelow=True)
    axes.set_title(title, y=1)  # Given no place, it measures every tick to find one.
    axes.grid(alpha=0.3)
    return figure, axes


def shown(name: str) -> str:
    """matplotlib reads text between dollars as mathematics, and leaves a leading underscore's line out of a legend."""
    name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    return (f" {name}" if name.startswith("_") else name).replace("$", r"\$")
