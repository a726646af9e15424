"""Compiling a loop with Numba. Importing this loads Numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the GIL, and keep the code on disk where there is a folder to write to."""
    return _compiled(function, set())


def vectorised(function: Callable[..., Any]) -> Any:
    """As `compiled`, but sums may be reordered and fused. NaN and infinity keep their meaning."""
    return _compiled(function, {"reassoc", "contract", "nsz"})


def _compiled(function: Callable[..., Any], liberties: set[str]) -> Any:
    options = {"nogil": True, "error_model": "numpy", "fastmath": liberties or False}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # There is no folder to cache it in.
        return numba.njit(**options)(function)
