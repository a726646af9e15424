"""Compiling a loop with Numba. Importing this loads Numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the GIL, and keep the code on disk where there is a folder to write to."""
    return _compiled(function, set())


def vectorised(function: Callable[..., Any]) -> Any:
    """As `compiled`, but sums may be reordered and fused. NaN and infinity keep their meaning."""
    return _compiled(function, {"reassoc", "contract", "nsz"})


def _compiled(function: Callable[..., Any], liberties: set[str]) -> Any:
    options = {"nogil": True, "error_model": "numpy", "fastmath": liberties or False}
    try:
        kernel = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # There is no folder to cache it in.
        return numba.njit(**options)(function)
    load_or_compile = kernel.compile

    def despite_the_cache(signature: Any) -> Any:
        try:
            return load_or_compile(signature)
        except Exception:  # A damaged file may raise anything. A fault of the function's own is raised again below.
            with suppress(OSError):
                FunctionCache(function).flush()
            return load_or_compile(signature)

    kernel.compile = despite_the_cache
    return kernel
