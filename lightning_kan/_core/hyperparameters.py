"""The options of a model, as its checkpoints hold them."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_kan._core.checkpoint import CheckpointError

MACHINE_OPTIONS = frozenset({"memory", "memory_slack", "backend", "cuda_graph", "graph_steps"})
"""The options that describe where a fit runs, which a resume does not take from its checkpoint."""


def as_builtins(value: Any) -> Any:
    """Return options with NumPy's and torch's numbers as Python's. A checkpoint that held the former would not load."""
    if isinstance(value, Mapping):
        return {as_builtins(key): as_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_builtins(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value


def chosen_options(kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a class's options that are not at their defaults."""
    usual: dict[str, inspect.Parameter] = {}
    takes_any = False
    for part in kind.__mro__:  # A subclass may pass its keywords on.
        own = inspect.signature(part).parameters
        usual = {**own, **usual}
        if all(each.kind is not each.VAR_KEYWORD for each in own.values()):
            break
        takes_any = True
    return {
        name: value
        for name, value in options.items()
        if (value != as_builtins(usual[name].default) if name in usual else takes_any and name[0] != "_")
    }


def inherited_options(chosen: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that a model takes from a checkpoint: all but the `chosen` ones and the machine's."""
    stored = checkpoint.get("hyper_parameters", {})
    return {name: value for name, value in stored.items() if name not in chosen and name not in MACHINE_OPTIONS}


def refuse_other_options(kind: type, options: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Raise CheckpointError if one of `options` is neither at its default nor what a checkpoint has stored."""
    for name, value in sorted(chosen_options(kind, options).items()):
        if stored.get(name) != value:
            raise CheckpointError(f"the checkpoint has {name}={stored.get(name)!r}, but the model has {value!r}")
