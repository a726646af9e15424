"""What each feature does to a model's output: how much it matters, and its curve in its own units.

Importance is the mean change in the output when a feature is shuffled among the rows, after Breiman (2001). A curve is
Friedman's partial dependence (2001): the mean prediction when every row is given the same value of the feature.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core.explanations import Curve, Origin
from lightning_kan.callbacks.scoring import Scorer

_MOST_VALUES = 1 << 21
_ROWS_TO_DRAW_FROM, _ROWS_TO_SHUFFLE, _ROWS_IN_A_CURVE = 8192, 1024, 64
_SHUFFLED, _CURVES = 40, 6
_MOST_OUTPUTS = 1 << 16
_POINTS, _CATEGORIES = 64, 12

Model = Callable[[Tensor], Tensor]


class Effects(NamedTuple):
    importance: dict[str, float]
    """Of the features that were measured, the largest first."""
    unit: str
    curves: list[Curve]
    response: str
    output_names: list[str]

    def tables(self) -> dict[str, pa.Table]:
        """Return the importances, and the curves with a row for each point and a column for each output."""
        means = np.concatenate([curve.means for curve in self.curves]).T
        names = [self.response.replace(" ", "_")] if len(means) == 1 else [f"mean_{x}" for x in self.output_names]
        points = {
            "feature": [curve.name for curve in self.curves for _ in curve.places],
            "value": [str(place) for curve in self.curves for place in curve.places],
        }
        return {
            "importance": pa.table({"feature": [*self.importance], "importance": [*self.importance.values()]}),
            "curves": pa.table(points | dict(zip(names, np.ascontiguousarray(means), strict=True))),
        }


def measure(scorer: Scorer, loader: Iterable[Any], *, probabilities: bool) -> Effects | None:
    """Return the features' effects, if `x` is a matrix of floats. With `probabilities`, the outputs are logits."""
    if scorer.scores is not None or (rows := _some_rows(scorer.batches(loader))) is None:
        return None
    x, y = rows
    fitted: Any = getattr(scorer.module, "preprocessing", None)
    origins = (
        fitted.origins()
        if hasattr(fitted, "origins")
        else [Origin(f"x{i}", slice(i, i + 1)) for i in range(x.shape[1])]
    )

    def model(x: Tensor) -> Tensor:
        found = scorer.outputs(x).reshape(len(x), -1).cpu().double()
        return found.diff() if probabilities and (found.shape[1], y[0].numel()) == (2, 1) else found

    with torch.no_grad():  # With a thousand classes, a row costs many times as much.
        few = x[: min(_ROWS_TO_SHUFFLE, max(_MOST_OUTPUTS // model(x[:2]).shape[1], 16))]
    candidates = _likely_to_matter(model, few, origins)
    with torch.no_grad():
        outputs = model(few)
        changes = {origin: (model(_shuffled(few, origin)) - outputs).abs().mean().item() for origin in candidates}
        leading = sorted(changes, key=lambda origin: -changes[origin])
        exclusive = outputs.shape[1] > 2 and y[0].numel() == 1

        def predict(x: Tensor) -> Tensor:
            return model(x) if not probabilities else model(x).softmax(1) if exclusive else model(x).sigmoid()

        curves = [
            _curve(predict, x, few[: min(_ROWS_IN_A_CURVE, max(_MOST_OUTPUTS // 16 // outputs.shape[1], 8))], origin)
            for origin in leading[:_CURVES]
        ]
    names = scorer.names or [str(number) for number in range(outputs.shape[1])]
    unit, response = ("log-odds", "mean probability") if probabilities else ("prediction", "mean prediction")
    return Effects({origin.name: changes[origin] for origin in leading}, unit, curves, response, names)


def _some_rows(loader: Iterable[Any]) -> tuple[Tensor, Tensor] | None:
    """Return rows from all over the loader, which may be sorted, in a random order; and one batch's `y`."""
    generator, kept, keys = torch.Generator().manual_seed(0), list[Tensor](), torch.empty(0)
    for x, y in loader:
        if not (isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()):
            return None
        most = max(16, min(_ROWS_TO_DRAW_FROM, _MOST_VALUES // x.shape[1]))
        kept, labels = [*kept, x.cpu()], torch.as_tensor(y)
        keys = torch.cat([keys, torch.rand(len(x), generator=generator)])
        if len(keys) > 2 * most:
            keys, chosen = keys.topk(most)
            kept = [torch.cat(kept)[chosen]]
    return (torch.cat(kept)[keys.topk(min(most, len(keys))).indices], labels) if len(keys) else None


def _shuffled(x: Tensor, origin: Origin) -> Tensor:
    changed = x.clone()
    for columns in [origin.columns] + ([] if origin.gap is None else [slice(origin.gap, origin.gap + 1)]):
        changed[:, columns] = x[:, columns].roll(1, 0)
    return changed


def _likely_to_matter(model: Model, x: Tensor, origins: list[Origin]) -> list[Origin]:
    """Among many features, find those worth shuffling from one gradient, taken part of the way to the shuffled rows."""
    if len(origins) <= _SHUFFLED:
        return origins
    step = x.roll(1, 0) - x
    with torch.enable_grad():
        outputs = model(between := (x + step / 4).requires_grad_())
        if not outputs.requires_grad:
            return origins
        signs = torch.randint(2, outputs.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        (slopes,) = torch.autograd.grad((outputs * signs).sum(), between, materialize_grads=True)
    changes = (slopes * step).abs().mean(0)
    # A code is looked up, and so is a date's day. Neither has a slope.
    looked_up = [origin for origin in origins if origin.is_code or origin.is_date]
    sloping = [origin for origin in origins if not (origin.is_code or origin.is_date)]
    sizes = {each: changes[each.columns].sum() + (0 if each.gap is None else changes[each.gap]) for each in sloping}
    return looked_up + sorted(sloping, key=lambda origin: -float(sizes[origin]))[:_SHUFFLED]


def _curve(predict: Model, x: Tensor, rows: Tensor, origin: Origin) -> Curve:
    block = x[:, origin.columns]
    block = known if len(known := block[~block.isnan().any(1)]) else block.nan_to_num()  # Trees keep their gaps.
    places: Any
    if origin.categories is not None:
        counts = block[:, 0].long().bincount() if origin.is_code else block.sum(0)
        commonest = counts.argsort(descending=True, stable=True)[
            : min(_CATEGORIES, max(1, int(counts.count_nonzero())))
        ]
        settings = commonest[:, None] if origin.is_code else torch.eye(block.shape[1])[commonest]
        places, values = [(origin.categories or ["(missing)"])[i] for i in commonest], np.empty(0)
    else:
        # Points follow both the rows and the range, so that neither a crowded stretch nor a sparse one is skipped.
        present = block if origin.gap is None or x[:, origin.gap].all() else block[x[:, origin.gap] == 0]
        seen = present[:, 0].double().numpy()
        points = np.unique(seen)
        if len(points) > _POINTS:
            points = np.quantile(seen, np.linspace(0.005, 0.995, _POINTS // 2), method="nearest")
            points = np.unique([*points, *np.linspace(points[0], points[-1], _POINTS // 2)])
        settings, places, values = (
            torch.from_numpy(points)[:, None],
            origin.in_own_units(points),
            origin.in_own_units(seen),
        )
        if values.dtype.kind == "f":  # A zero that was standardised comes back as a rounding error.
            noise = 1e-6 * abs(values).mean()
            places, values = (np.where(abs(each) < noise, 0.0, each) for each in (places, values))
    means = []
    for some in settings.split(max(1, _MOST_VALUES // rows.numel())):
        changed = rows.repeat(len(some), 1, 1)
        # A date's curve is over the days, and each row keeps its time of day.
        changed[:, :, origin.columns.start : origin.columns.start + some.shape[1]] = some[:, None].to(x.dtype)
        if origin.gap is not None:
            changed[:, :, origin.gap] = 0
        means.append(predict(changed.flatten(0, 1)).unflatten(0, (len(some), -1)).mean(1))
    return Curve(origin.name, places, torch.cat(means).numpy(), values)
