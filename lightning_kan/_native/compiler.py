"""Compiles the kernels of one Python module together, on first use, and keeps the code beside its bytecode."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import threading
from pathlib import Path
from types import ModuleType

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from lightning_kan._native import target
from lightning_kan._native.language import Kernel

_DIGEST_BYTES = 32
_compiling = threading.Lock()


@functools.cache
def address_of(kernel: Kernel) -> int:
    """Return the address of the C function that `Kernel.write_entry` describes."""
    with _compiling:
        return int(_library(sys.modules[kernel.body.__module__]).get_function_address(kernel.name))


@functools.cache
def _library(module: ModuleType) -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(target.TRIPLE).create_target_machine(target.CPU, target.FEATURES, jit=True)
    written = ir.Module(module.__name__)
    written.triple, written.data_layout = target.TRIPLE, str(machine.target_data)
    for kernel in Kernel.by_module[module.__name__]:
        kernel.write_entry(written)
    processor = hashlib.sha256(f"{target.TRIPLE} {target.CPU} {target.FEATURES}".encode()).hexdigest()[:8]
    file = Path(importlib.util.cache_from_source(str(module.__file__))).with_suffix(f".{processor}.o")
    source = str(written)
    stored = b""
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
    if stored[:_DIGEST_BYTES] != _digest(source, code := stored[_DIGEST_BYTES:]):
        code = _compile(source, machine)
        with contextlib.suppress(OSError):  # A folder that cannot be written only costs the time to compile.
            file.parent.mkdir(parents=True, exist_ok=True)
            (partial := file.with_suffix(f".{os.getpid()}")).write_bytes(_digest(source, code) + code)
            partial.replace(file)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _digest(source: str, code: bytes) -> bytes:
    """Tell code that is damaged, or is not that of these instructions."""
    return hashlib.sha256(f"{llvmlite.__version__} {source}".encode() + code).digest()


def _compile(source: str, machine: llvm.TargetMachine) -> bytes:
    parsed = llvm.parse_assembly(source)
    parsed.verify()
    # The vectors are spelt out, so these would only add to the time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))
