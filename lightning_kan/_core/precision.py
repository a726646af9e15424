"""How far torch may round float32 products, which is a setting of the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_changing = threading.Lock()
_callers: list["Precision"] = []
"""Each holds the settings from before the first."""


class Precision:
    """The present settings, by both of torch's interfaces. The older cannot be read once the newer contradicts it."""

    def __init__(self) -> None:
        self._newer = [each.fp32_precision for each in _backends()]
        self._matmul, self._cudnn = "highest", True
        with suppress(RuntimeError):
            self._matmul = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            self._cudnn = torch.backends.cudnn.allow_tf32

    def apply(self) -> None:
        torch.set_float32_matmul_precision(self._matmul)
        torch.backends.cudnn.allow_tf32 = self._cudnn
        for backend, precision in zip(_backends(), self._newer, strict=True):
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


@contextmanager
def exact_products() -> Iterator[None]:
    """Allow no TF32 or bf16 in float32 matrix products, until the last of any number of threads has left."""
    with _changing:
        _callers.append(_callers[0] if _callers else Precision())
        torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        with _changing:
            before = _callers.pop()
            if not _callers:
                before.apply()


def _backends() -> list[Any]:
    """Each comes before those that inherit from it."""
    every: Any = torch.backends
    cudnn, mkldnn = every.cudnn, every.mkldnn
    return [every, cudnn, every.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
