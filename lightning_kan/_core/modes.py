"""Evaluation mode for the length of a prediction, which several threads may be making at once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn

from lightning_kan._core.internals import members_of

_changing = threading.Lock()
_callers: Counter[int] = Counter()
_restorers: dict[int, Callable[[], object]] = {}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """The module gets its mode back when the last caller leaves."""
    key = id(module)
    with _changing:
        if not _callers[key]:
            _restorers[key] = _evaluate(module)
        _callers[key] += 1
    try:
        yield
    finally:
        with _changing:
            _callers[key] -= 1
            if not _callers[key]:
                del _callers[key]
                _restorers.pop(key)()


def _evaluate(module: nn.Module) -> Callable[[], object]:
    """Return what undoes it. `eval` and `train` take longer than a row does, so are called only if overridden."""
    parts = [module]
    for part in parts:
        parts += [child for child in members_of(part)[1].values() if child is not None]
    if any(kind.train is not nn.Module.train or kind.eval is not nn.Module.eval for kind in {type(x) for x in parts}):
        restore = partial(module.train, module.training)
        module.eval()
        return restore
    states = [vars(part) for part in parts if part.training]

    def set_all(training: bool) -> None:
        for state in states:
            state["training"] = training

    set_all(False)
    return partial(set_all, True)
