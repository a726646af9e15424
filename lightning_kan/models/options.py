"""A KAN's options, checked when the model is made rather than in `fit`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from lightning_kan.kan import FastKAN
from lightning_kan.models.class_weights import ClassWeight, check_class_weight


@dataclass(frozen=True)
class KANOptions:
    """The arguments of `KANClassifier`, which documents them, and of `KANRegressor`."""

    hidden: list[int] | None = None
    recipe: str = "tabular"
    members: int | None = None
    num_grids: int = 8
    learning_rate: float | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    class_weight: ClassWeight | None = None
    calibrate: bool | None = None
    num_classes: int | None = None
    optimizer: str | None = None
    backend: str = "auto"
    cuda_graph: bool = False
    graph_steps: int | None = None

    @classmethod
    def of(cls, hparams: Mapping[str, Any]) -> Self:
        return cls(**{each.name: hparams[each.name] for each in fields(cls) if each.name in hparams})

    @property
    def uses_soap(self) -> bool:
        return self.optimizer == "soap" or (self.optimizer is None and self.recipe == "tabular")

    def check(self) -> None:
        """Raise ValueError for the first bad option."""
        hidden = [] if self.hidden is None else self.hidden
        if not isinstance(hidden, list) or not all(isinstance(width, int) and width > 0 for width in hidden):
            raise ValueError(f"hidden must be a list of positive widths, such as [64]; got {hidden!r}")
        if self.recipe not in ("tabular", "fastkan"):
            raise ValueError(f"recipe must be 'tabular' or 'fastkan'; got {self.recipe!r}")
        if self.optimizer not in (None, "soap", "adamw"):
            raise ValueError(f"optimizer must be 'soap' or 'adamw'; got {self.optimizer!r}")
        for name, least in (("members", 1), ("num_classes", 2), ("graph_steps", 0)):
            if (count := vars(self)[name]) is not None and not (isinstance(count, int) and count >= least):
                raise ValueError(f"{name} must be a whole number, at least {least}; got {count!r}")
        for name, limit in (("learning_rate", math.inf), ("weight_decay", math.inf), ("dropout", 1)):
            if (value := vars(self)[name]) is not None and not 0 <= value < limit:
                raise ValueError(f"{name} must be at least 0 and less than {limit}; got {value}")
        if self.recipe == "fastkan" and (self.members not in (None, 1) or self.dropout):
            raise ValueError("members and dropout belong to the 'tabular' recipe; 'fastkan' is the published network")
        check_class_weight(self.class_weight)
        with torch.random.fork_rng(devices=[]):
            FastKAN([3, 1], num_grids=self.num_grids, backend=self.backend)
