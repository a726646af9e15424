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
    source = Path(str(module.__file__))
    processor = hashlib.sha256(f"{target.CPU} {target.FEATURES}".encode()).hexdigest()[:8]
    file = Path(importlib.util.cache_from_source(str(source))).with_suffix(f".{processor}.o")
    stored = b""
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
    if stored[:_DIGEST_BYTES] != _digest(source, code := stored[_DIGEST_BYTES:]):
        code = _compile(module, machine)
        with contextlib.suppress(OSError):  # A folder that cannot be written only costs the time to compile.
            file.parent.mkdir(parents=True, exist_ok=True)
            (partial := file.with_suffix(f".{os.getpid()}")).write_bytes(_digest(source, code) + code)
            partial.replace(file)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _digest(source: Path, code: bytes) -> bytes:
    """Tell stale or damaged code. A kernel may draw on any of the package's constants."""
    return hashlib.sha256(_sources() + source.read_bytes() + code).digest()


@functools.cache
def _sources() -> bytes:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *map(Path.read_bytes, files)])).digest()


def _compile(module: ModuleType, machine: llvm.TargetMachine) -> bytes:
    written = ir.Module(module.__name__)
    written.triple, written.data_layout = target.TRIPLE, str(machine.target_data)
    for kernel in Kernel.by_module[module.__name__]:
        kernel.write_entry(written)
    parsed = llvm.parse_assembly(str(written))
    parsed.verify()
    # The vectors are spelt out, so these would only add to the time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))
