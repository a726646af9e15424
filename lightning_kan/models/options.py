"""Refusing a bad option when a model is made, rather than in `fit`."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from lightning_kan.kan import FastKAN


def check_options(options: Mapping[str, Any]) -> None:
    hidden = [] if options["hidden"] is None else options["hidden"]
    if not isinstance(hidden, list) or not all(isinstance(width, int) and width > 0 for width in hidden):
        raise ValueError(f"hidden must be a list of positive widths, such as [64]; got {hidden!r}")
    if options["recipe"] not in ("tabular", "fastkan"):
        raise ValueError(f"recipe must be 'tabular' or 'fastkan'; got {options['recipe']!r}")
    if options["optimizer"] not in (None, "soap", "adamw"):
        raise ValueError(f"optimizer must be 'soap' or 'adamw'; got {options['optimizer']!r}")
    if (members := options["members"]) is not None and not (isinstance(members, int) and members > 0):
        raise ValueError(f"members must be a whole number, at least 1; got {members!r}")
    for name, limit in (("learning_rate", math.inf), ("weight_decay", math.inf), ("dropout", 1)):
        if options[name] is not None and not 0 <= options[name] < limit:
            raise ValueError(f"{name} must be at least 0 and less than {limit}; got {options[name]}")
    if options["recipe"] == "fastkan" and (members not in (None, 1) or options["dropout"]):
        raise ValueError("members and dropout belong to the 'tabular' recipe; 'fastkan' is the published network")
    with torch.random.fork_rng(devices=[]):
        FastKAN([3, 1], num_grids=options["num_grids"], backend=options["backend"])
