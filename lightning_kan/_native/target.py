"""The processor that kernels are compiled for. Numba's variables choose another, so that one setting serves both."""

import os

import llvmlite.binding as llvm


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system. The processor's name then stands for them.
        return ""


TRIPLE: str = llvm.get_process_triple()
CPU: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "" if CPU == "generic" else _host_features())
IS_X86 = TRIPLE.startswith("x86")

LANES = 16 if "+avx512f" in FEATURES.split(",") else 8 if "+avx" in FEATURES.split(",") else 4
"""The floats in a vector register."""
REGISTERS = 16 if IS_X86 and LANES < 16 else 32
