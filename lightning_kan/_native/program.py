"""A list of kernel calls that is recorded once, and then run by all threads with one call from Python.

A program is a series of *tasks*, whose *parts* the threads share. What a part computes does not depend on the thread
that takes it, so neither does the result.
"""

import ctypes
import os
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_kan._native import interpreter, threads
from lightning_kan._native.compiler import address_of
from lightning_kan._native.language import FLOAT, Kernel

_LINE = 16  # The floats in a cache line.
_SCHED_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value if os.name == "posix" else 0


class Symbol(NamedTuple):
    """An integer that is known only in a run: `slots[slot] + offset + step * the part's start`."""

    slot: int
    offset: int = 0
    step: int = 0


START = Symbol(interpreter.ZERO, step=1)
COUNT = Symbol(interpreter.COUNT)
PADDED_COUNT = Symbol(interpreter.PADDED_COUNT)
"""Where a part starts in its task's extent, how much of that it has, and the same rounded up to whole vectors."""
_ONCE, _WORKSPACE = Symbol(interpreter.ONE), interpreter.SHARED

Size = int | Symbol


@dataclass(frozen=True, slots=True)
class Matrix:
    """A view of 4-byte numbers in a run's memory. As an argument it stands for its address."""

    address: Symbol
    rows: Size
    columns: Size
    step: int
    """From one row to the next."""
    across: int = 1
    """From one column to the next."""

    @property
    def T(self) -> Self:
        return replace(self, rows=self.columns, columns=self.rows, step=self.across, across=self.step)

    def take(self, start: Size, rows: Size = 1) -> Self:
        """Return `rows` rows from `start`, which may be `START`."""
        slot, offset, step = self.address
        if isinstance(start, Symbol):
            return replace(self, address=Symbol(slot, offset, step + 4 * self.step), rows=rows)
        return replace(self, address=Symbol(slot, offset + 4 * self.step * start, step), rows=rows)

    def cut(self, start: Size, columns: Size) -> Self:
        return self.T.take(start, columns).T


Argument = Matrix | Tensor | Symbol | float | None


class Program:
    """Record with `task` and `add`, and then `run`, from any number of threads at once."""

    def __init__(self) -> None:
        self._tasks: list[list[int]] = []
        self._kept: list[Tensor] = []
        self._slots, self._floats, self._waits = _WORKSPACE + 1, {_WORKSPACE: 0, interpreter.OWN_SCRATCH: 0}, False
        self._named: dict[str, Matrix] = {}
        self._table: np.ndarray | None = None
        self._idle: list[_Memory] = []

    def input(self) -> Symbol:
        """Return what stands for the next of the values that `run` is given."""
        self._slots += 1
        return Symbol(self._slots - 1)

    def view(self, tensor: Tensor) -> Matrix:
        """Return a vector as one row, or a matrix."""
        tensor = torch.atleast_2d(tensor)
        return Matrix(self._symbol(tensor, is_float=False), *tensor.shape, *tensor.stride())

    def shared(self, rows: int, columns: int) -> Matrix:
        """Return memory for all tasks. It starts with any values, and its rows are padded to whole cache lines."""
        return self._allocate(_WORKSPACE, rows, columns)

    def scratch(self, rows: int, columns: int, name: str | None = None) -> Matrix:
        """As `shared`, but each thread has its own, which lasts for one part. One `name` is always the same memory."""
        if name is None:
            return self._allocate(interpreter.OWN_SCRATCH, rows, columns)
        if name not in self._named:
            self._named[name] = self.scratch(rows, columns)
        return self._named[name]

    def wait(self) -> None:
        """Let no later task start until all the earlier ones have ended."""
        self._waits = True

    def task(self, extent: Symbol = _ONCE, size: int = 1) -> None:
        """Begin a task, with a part for each `size` of `extent`."""
        self._tasks.append([0, extent.slot, size, self._waits])
        self._waits = False

    def add(self, kernel: Kernel, *arguments: Argument) -> None:
        """Add a call to the latest task. None is a null pointer."""
        self._tasks[-1] += address_of(kernel), len(arguments)
        for argument, (is_pointer, element) in zip(arguments, kernel.parameters, strict=True):
            self._tasks[-1] += self._symbol(argument, is_float=element == FLOAT and not is_pointer)

    def run(self, *inputs: int, alone: bool = False) -> None:
        """Run on torch's threads, or `alone`. An input is an integer, an address, or a float's `bits`."""
        if self._table is None:
            self._table = np.array([word for task in self._tasks for word in (len(task), *task[1:])] + [0], np.int64)
        # All of torch's threads or one: OpenMP would end and restart threads for a team of any other size.
        team = 1 if alone else torch.get_num_threads()
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = None
        if memory is None or memory.team < team:
            memory = self._memory(self._table, team)
        memory.job[: interpreter.TABLE] = 0
        memory.job[interpreter.SLOTS + _WORKSPACE + 1 :] = inputs
        threads.run(address_of(interpreter.work), memory.entry.data_ptr(), team, owner=(self, memory))
        self._idle.append(memory)

    def _memory(self, table: np.ndarray, team: int) -> "_Memory":
        shared, own = self._floats[_WORKSPACE], self._floats[interpreter.OWN_SCRATCH]
        floats = torch.empty(shared + team * own, dtype=torch.float32, device="cpu")
        job = np.zeros(interpreter.SLOTS + self._slots, np.int64)
        job[interpreter.TABLE], job[interpreter.YIELD] = table.ctypes.data, _SCHED_YIELD or 0
        job[interpreter.SLOTS + _WORKSPACE] = floats.data_ptr()
        job[interpreter.SCRATCH], job[interpreter.SCRATCH_BYTES] = floats.data_ptr() + 4 * shared, 4 * own
        return _Memory(team, job, torch.tensor([job.ctypes.data], device="cpu"), floats)

    def _allocate(self, slot: int, rows: int, columns: int) -> Matrix:
        start, step = self._floats[slot], -(-columns // _LINE) * _LINE
        step += _LINE * (step % (8 * _LINE) == 0)  # Otherwise a column would fall in a few of the cache's sets.
        self._floats[slot] += rows * step
        return Matrix(Symbol(slot, 4 * start), rows, columns, step)

    def _symbol(self, argument: Argument, *, is_float: bool) -> Symbol:
        if isinstance(argument, Matrix | Symbol):
            return argument.address if isinstance(argument, Matrix) else argument
        if isinstance(argument, Tensor):
            self._kept.append(argument.detach())
            return Symbol(interpreter.ZERO, argument.data_ptr())
        return Symbol(interpreter.ZERO, bits(argument or 0) if is_float else int(argument or 0))


class _Memory(NamedTuple):
    team: int
    job: np.ndarray
    entry: Tensor
    """The arguments of the interpreter."""
    floats: Tensor


def bits(number: float) -> int:
    return int(struct.unpack("i", ctypes.c_float(number))[0])
