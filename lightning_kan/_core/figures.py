"""Drawing. Importing this loads matplotlib. Bare figures need no display, and leave a notebook's pyplot state alone."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from torch import Tensor

from lightning_kan._core.criteria import Criterion
from lightning_kan._core.explanations import Curve
from lightning_kan._core.files import AnyPath, replacing
from lightning_kan._core.thresholds import operating_points
from lightning_kan.metrics import average_precision

_MOST_POINTS = 2000
_MOST_LINES = 10
_LINE, _MOST_LINES_OF_A_NAME, _MOST_FEATURES = 34, 4, 20
_MOST_CELLS = 1 << 21
_ROOM_FOR_A_LABEL = 0.24  # Of an axis.


def precision_recall(models: Mapping[str, Tensor], labels: Tensor, title: str) -> Figure:
    """Draw each model's curve over the labelled cells, pooled over the labels if there are several."""
    pooled = labels.ndim == 2 and labels.shape[1] > 1
    figure, axes = one_plot(title + (", all labels pooled" if pooled else ""))
    stride = 1 + labels.numel() // _MOST_CELLS if pooled else 1
    models, labels = {name: scores[::stride] for name, scores in models.items()}, labels[::stride]
    known = ~labels.flatten().isnan()
    label = labels.flatten()[known].numpy()
    for name, scores in models.items():
        score = scores.flatten()[known].double().numpy()
        _, precision, recall = operating_points(score, label).T
        legend = f"{name} AUPR {average_precision(score, label):.4f}".strip()
        axes.step([0, *recall], [*precision[:1], *precision], where="pre", label=legend)
    axes.axhline(label.mean(), color="grey", linestyle="--", label=f"chance {label.mean():.4f}")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.005), ylim=(0, 1.02))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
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
    names, sizes = [*map(shown, changes)][:_MOST_FEATURES], [*changes.values()][:_MOST_FEATURES]
    figure, axes = one_plot("Feature importance", height=1.4 + (0.04 + 0.18 * _lines_in(names)) * len(names))
    axes.barh(range(len(names)), sizes, tick_label=names)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    figure.supxlabel(f"mean change in the {unit} when the feature is shuffled", fontsize="medium")
    return figure


def curves(found: Sequence[Curve], output_names: list[str], response: str) -> Figure:
    across = min(3, len(found))
    down = math.ceil(len(found) / across)
    texts = [[*map(shown, curve.places)] for curve in found if isinstance(curve.places, list)]
    height = max([3.0, *(0.9 + 0.17 * len(names) * _lines_in(names) for names in texts)])
    figure = Figure(
        figsize=(1.5 + (4.6 if texts else 3.8) * across, 0.6 + height * down), dpi=110, layout="constrained"
    )
    figure.suptitle("Learned curves of the leading features")
    # Of many classes, those that the features move most. All panels have the same scale.
    outputs = np.sort(np.argsort(-sum(np.ptp(curve.means, 0) for curve in found), kind="stable")[:_MOST_LINES])
    every = np.concatenate([curve.means[:, outputs] for curve in found])
    margin = 0.08 * (np.ptp(every) or 1.0)
    for place, curve in enumerate(found):
        (axes := figure.add_subplot(down, across, place + 1)).grid(alpha=0.3)
        axes.locator_params(nbins=5)
        draw = _draw_categories if isinstance(curve.places, list) else _draw_numbers
        draw(
            axes, curve._replace(means=curve.means[:, outputs]), response, (every.min() - margin, every.max() + margin)
        )
        axes.set_title(shown(curve.name), fontsize="medium", y=1)
    if len(outputs) > 1:
        names = [shown(output_names[output]) for output in outputs]
        title = f"{len(names)} of {len(output_names)}" if len(names) < len(output_names) else None
        figure.legend(figure.axes[0].lines[: len(names)], names, loc="outside right center", title=title)
    return figure


def save(figure: Figure, path: AnyPath) -> AnyPath:
    if (engine := figure.get_layout_engine()) is not None:  # With one, `savefig` would draw everything twice.
        engine.execute(figure)
        figure.set_layout_engine(None)
    with replacing(path) as file:
        figure.savefig(file, format="png", pil_kwargs={"compress_level": 3})
    return path


def _draw_categories(axes: Axes, curve: Curve, response: str, limits: tuple[float, float]) -> None:
    """They go down the side, where a name has a line to itself."""
    axes.plot(curve.means, range(len(curve.places)), "o")
    axes.set_yticks(range(len(curve.places)), map(shown, curve.places), fontsize="small")
    axes.set(xlabel=response, xlim=limits, ylim=(len(curve.places) - 0.5, -0.5))


def _draw_numbers(axes: Axes, curve: Curve, response: str, limits: tuple[float, float]) -> None:
    axes.set(ylabel=response, ylim=limits)
    means = curve.means
    if curve.places.dtype.kind == "f":
        _fit_axis(axes, curve)
    axes.plot(curve.places, means, marker="o" if len(means) <= 20 else "", markersize=3)
    # Ticks at the foot show where the rows lie.
    ticks = curve.values[(curve.values >= curve.places[0]) & (curve.values <= curve.places[-1])][:300]
    axes.plot(ticks, np.full(len(ticks), 0.02), "|", color="grey", alpha=0.3, transform=axes.get_xaxis_transform())
    if curve.places.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def _fit_axis(axes: Axes, curve: Curve) -> None:
    """Use a logarithmic axis if on a linear one most rows would lie in a tenth of it."""
    (low, high), (first, last) = np.quantile(curve.values, [0.05, 0.8]), curve.places[[0, -1]]
    if high - low < (last - first) / 10 and len(sizes := abs(curve.values[curve.values != 0])):
        unit = 10 ** np.floor(np.log10(np.quantile(sizes, 0.1)))
        if first > 0 and last > 20 * first:
            axes.set_xscale("log")
        elif first <= 0 and max(-first, last) > 20 * unit:
            axes.set_xscale("symlog", linthresh=unit, linscale=0.7)
        else:
            return
        axes.set_xticks(_decades_apart(axes, first, last, unit))
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}" if abs(value) < 1e7 else f"{value:.0e}")
        axes.minorticks_off()


def _decades_apart(axes: Axes, first: float, last: float, unit: float) -> list[float]:
    """Return 0 and powers of ten, with room for each one's label. matplotlib's own ticks crowd around 0."""
    least, most = np.log10([first if first > 0 else unit, max(-first, last)])
    powers = [sign * 10.0**power for power in range(math.floor(least), math.floor(most) + 1) for sign in (1, -1)]
    ticks = [tick for tick in (0.0, *powers) if first <= tick <= last]
    start, end, *places = axes.xaxis.get_transform().transform(np.array([first, last, *ticks]))
    kept: dict[float, float] = {}
    for tick, place in zip(ticks, places, strict=True):
        if all(abs(place - other) >= _ROOM_FOR_A_LABEL * (end - start) for other in kept.values()):
            kept[tick] = place
    return sorted(kept)


def _lines_in(names: list[str]) -> int:
    return 1 + max((name.count("\n") for name in names), default=0)


def one_plot(title: str, height: float = 4) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.5, height), dpi=110, layout="constrained")
    axes = figure.add_subplot(axisbelow=True)
    axes.set_title(title, y=1)  # Given no place, it measures every tick to find one.
    axes.grid(alpha=0.3)
    return figure, axes


def shown(name: str) -> str:
    """matplotlib reads text between dollars as mathematics, and leaves a leading underscore's line out of a legend."""
    if len(name) > _LINE:
        name = textwrap.fill(name.replace("_", "_ "), _LINE, max_lines=_MOST_LINES_OF_A_NAME, placeholder="…")
        name = name.replace("_ ", "_")
    return (f" {name}" if name.startswith("_") else name).replace("$", r"\$")
