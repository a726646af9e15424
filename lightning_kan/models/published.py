"""Takes over a FastKAN that was trained elsewhere: from its state dict, and into a model's plan."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kan.data import DataError
from lightning_kan.kan import FastKAN, FastKANLayer
from lightning_kan.models.plan import Plan

_FIRST_WEIGHT = "layers.0.spline_linear.weight"


def fastkan_in(stored: object) -> FastKAN | None:
    """Return the network whose state dict this is, or holds under some key. Its names may have a prefix."""
    if not isinstance(stored, Mapping):
        return None
    prefixes = [key.removesuffix(_FIRST_WEIGHT) for key in stored if str(key).endswith(_FIRST_WEIGHT)]
    if len(prefixes) == 1:
        return _built({key.removeprefix(prefixes[0]): stored[key] for key in stored if key.startswith(prefixes[0])})
    found = [] if prefixes else [*filter(None, map(fastkan_in, stored.values()))]
    if len(prefixes) > 1 or len(found) > 1:
        raise ValueError("it holds several FastKANs: save the state dict of one alone")
    return found[0] if found else None


def _built(state: dict[str, Tensor]) -> FastKAN:
    count = sum(bool(re.fullmatch(r"layers\.\d+\.spline_linear\.weight", key)) for key in state)
    try:
        grid, weights = state["layers.0.rbf.grid"], [state[f"layers.{i}.spline_linear.weight"] for i in range(count)]
        widths = [weights[0].shape[1] // len(grid), *map(len, weights)]
        with torch.random.fork_rng(devices=[]):
            network = FastKAN(
                widths, float(grid[0]), float(grid[-1]), len(grid), "layers.0.base_linear.weight" in state
            )
        network.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"its weights are not those of the published FastKAN ({' '.join(str(error).split())})"
        ) from error
    return network


def options_of(network: nn.Module) -> dict[str, Any]:
    """Return the model's options that a given network settles. Raises ValueError unless a checkpoint can rebuild it."""
    if type(network) is FastKAN:
        twin, layers = _built(network.state_dict()), [*network.layers]
        if all(map(_are_alike, layers, twin.layers)):
            grids = len(twin.state_dict()["layers.0.rbf.grid"])
            return {"recipe": "fastkan", "hidden": [layer.output_dim for layer in layers[:-1]], "num_grids": grids}
    raise ValueError(
        f"model.network is a {type(network).__name__} that a checkpoint could not rebuild, and a fit would replace it: "
        "give a lightning_kan.FastKAN with the published layers, or wrap yours in a LightningModule of your own"
    )


def _are_alike(layer: Any, twin: Any) -> bool:
    activation = getattr(layer, "base_activation", nn.functional.silu)
    is_silu = activation is nn.functional.silu or type(activation) is nn.SiLU
    return type(layer) is FastKANLayer and is_silu and abs(layer.rbf.denominator / twin.rbf.denominator - 1) < 1e-5


def taken_over(plan: Plan, network: nn.Module) -> tuple[Plan, dict[str, Tensor]]:
    """Return the plan of a fit that goes on from `network`, and its weights. Raises DataError if the data differs."""
    state, first, last = network.state_dict(), *(network.get_submodule("layers")[end] for end in (0, -1))  # type: ignore[index]
    outputs, prefix = last.output_dim, f"layers.{len(plan.widths) - 2}."
    if (plan.kind, plan.widths[-1], outputs) == ("labels", 1, 2):  # Two logits say only what their difference does.
        state |= {key: value.diff(dim=0) for key, value in state.items() if re.match(rf"{prefix}\w+_linear", key)}
        outputs = 1
    if (first.input_dim, outputs) != (plan.widths[0], plan.widths[-1]):
        raise DataError(
            f"the given FastKAN has (features, outputs) = {first.input_dim, last.output_dim}, but the data has "
            f"{plan.widths[0], plan.widths[-1]}"
        )
    layers = {"grid_min": first.rbf.grid_min, "grid_max": first.rbf.grid_max, "use_base_update": first.use_base_update}
    if plan.kind == "numbers":  # It predicts them in their own units.
        plan = replace(plan, means=[0.0] * outputs, spreads=[1.0] * outputs)
    return replace(plan, layers=layers), state
