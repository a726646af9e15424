"""The fastest that this machine multiplies and adds float32: independent chains of FMAs that never leave registers."""

import time

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lightning_kan._native import threads
from lightning_kan.kan.cpu import simd

_CHAINS = simd.REGISTERS * 3 // 4
_ROUNDS = 1_000_000


@simd.instruction(types.void, simd.pointer)
def _run_chains(builder: ir.IRBuilder, values: ir.Value) -> None:
    # Starting from memory and ending there keeps the compiler from merging or dropping any chain.
    places = [builder.gep(values, [simd.INT32(index * simd.LANES)]) for index in range(_CHAINS + 1)]
    half = simd.emit_load(builder, places.pop())
    chains = [cgutils.alloca_once_value(builder, simd.emit_load(builder, place)) for place in places]
    with cgutils.for_range(builder, cgutils.intp_t(_ROUNDS)):
        for chain in chains:
            builder.store(simd.emit_fma(builder, half, half, builder.load(chain)), chain)
    for place, chain in zip(places, chains, strict=True):
        simd.emit_store(builder, place, builder.load(chain))


@numba.cfunc(types.void(types.intp))
def _spin(address: int) -> None:
    _run_chains(simd.at(address))


def core_flops() -> float:
    """Return one core's floating-point operations a second, over a few milliseconds."""
    values = np.full((_CHAINS + 1) * simd.LANES, 0.5, np.float32)
    start = time.perf_counter()
    threads.run(_spin.address, values.ctypes.data, 1, owner=values)
    return 2 * simd.LANES * _CHAINS * _ROUNDS / (time.perf_counter() - start)
