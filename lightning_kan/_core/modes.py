"""Evaluation mode for the length of a prediction, which several threads may be making at once."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_kan._core.internals import members_of

_changing = threading.Lock()
_callers: Counter[int] = Counter()
_were_training: dict[int, list[dict[str, Any]]] = {}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Each part gets its own mode back when the last caller leaves. `eval` and `train` take longer than a row does."""
    key = id(module)
    with _changing:
        if not _callers[key]:
            parts = [module]
            for part in parts:
                parts += [child for child in members_of(part)[1].values() if child is not None]
            _were_training[key] = [vars(part) for part in parts if part.training]
            for state in _were_training[key]:
                state["training"] = False
        _callers[key] += 1
    try:
        yield
    finally:
        with _changing:
            _callers[key] -= 1
            if not _callers[key]:
                del _callers[key]
                for state in _were_training.pop(key):
                    state["training"] = True
