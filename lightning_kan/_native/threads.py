"""Runs a C function on several threads at once.

Torch's OpenMP threads spin for milliseconds after each operation, and would starve a second pool on the same cores.
So the kernels borrow those very threads where they can. Numba's threading layers are not used at all.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_IMPORTING_PROCESS = os.getpid()


def run(function: int, argument: int, threads: int, owner: object) -> None:
    """Call the C function ``void function(void *)`` on up to ``threads`` threads, this one included, without the GIL.

    Return when every call that began has ended. ``owner`` is kept alive until then, even if the wait is interrupted.
    """
    if threads == 1:
        _from_address(function)(argument)
    # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
    elif os.getpid() == _IMPORTING_PROCESS and (parallel := _openmp_parallel()) is not None:
        parallel(function, argument, threads, 0)
    else:
        _run_in_pool(_from_address(function), argument, threads, owner)


@functools.cache
def _from_address(function: int) -> Callable[[int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)


@functools.cache
def _openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """Return what ``#pragma omp parallel`` calls in the runtime that torch is linked to, if it has one."""
    if "ATen parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    for library in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        with contextlib.suppress(OSError, AttributeError):
            prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
            return prototype(("GOMP_parallel", ctypes.CDLL(str(library))))
    return None


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's thread pool. A forked child would inherit its parent's without the threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="lightning-kan-kernel")


def _run_in_pool(function: Callable[[int], None], argument: int, threads: int, owner: object) -> None:
    def call(owner: object) -> None:
        function(argument)

    others = []
    with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter is shutting down.
        for _ in range(threads - 1):
            others.append(_pool(os.getpid()).submit(call, owner))
    call(owner)
    for other in others:
        if not other.cancel():
            other.result()
