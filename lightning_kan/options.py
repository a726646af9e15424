"""The options of a model, as its checkpoints hold them."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

MACHINE_OPTIONS = frozenset({"memory", "memory_slack"})
"""These describe where a fit runs, so a resume does not take them from its checkpoint."""


def as_builtins(value: Any) -> Any:
    """Return options with NumPy's and torch's numbers as Python's. A checkpoint that held the former would not load."""
    if isinstance(value, Mapping):
        return {as_builtins(key): as_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_builtins(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value


def chosen_options(kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a class's options that are not at their defaults."""
    usual = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in usual.values())
    return {
        name: value
        for name, value in options.items()
        if (value != as_builtins(usual[name].default) if name in usual else takes_any and name[0] != "_")
    }
