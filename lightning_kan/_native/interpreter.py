"""The kernel that runs a program. Any number of threads may run it on one job.

A *job* is an array of int64: the fields below, and then the slots. A *table* lists the tasks, each as its length in
words, the slot of its extent, the size of a part, whether it waits for all before it, and its calls. A call is a
kernel's address, the number of arguments, and for each a slot, an offset and a step: its value is
`slots[slot] + offset + step * the part's start`. A length of 0 ends the table.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from lightning_kan._native.functions import at_most
from lightning_kan._native.language import (
    INT32,
    INT64,
    Ints,
    Kernel,
    Pointer,
    Value,
    Variable,
    builder,
    call,
    local,
    repeat,
    span,
    when,
    where,
)
from lightning_kan._native.target import IS_X86, LANES

# The counters have a cache line each.
TICKETS, FINISHED, THREADS, TABLE, SCRATCH, SCRATCH_BYTES, YIELD, SLOTS = 0, 8, 16, 17, 18, 19, 20, 24
# The slots that each thread has for itself, and the first that all share.
ZERO, ONE, OWN_SCRATCH, COUNT, PADDED_COUNT, SHARED = range(6)
HEADER, MOST_ARGUMENTS = 4, 24
_SPINS = 2000
_FLUSH_TO_ZERO = 1 << 15


@Kernel
def work(job: Ints) -> None:
    """Take the parts of the tasks in order, until none is left."""
    own, arguments = local(INT64, SHARED), local(INT64, MOST_ARGUMENTS)
    own[ZERO], own[ONE], own[OWN_SCRATCH] = 0, 1, job[SCRATCH] + _count_up(job + THREADS) * job[SCRATCH_BYTES]

    def slot(number: Value) -> Value:
        return where(number < SHARED, own[at_most(number, SHARED - 1)], job[number + SLOTS])

    table, place = Pointer.at(job[TABLE], INT64), Variable(0)
    ticket, first, awaited = Variable(_count_up(job + TICKETS)), Variable(0), Variable(0)
    with _without_subnormals(), repeat(lambda: table[place.value] > 0):
        task = table + place.value
        extent, size = slot(task[1]), task[2]
        awaited.value = where(task[3] > 0, first.value, awaited.value)
        with repeat(lambda: (ticket.value - first.value) * size < extent):
            _wait_for(job, awaited.value)
            start = (ticket.value - first.value) * size
            own[COUNT] = at_most(extent - start, size)
            own[PADDED_COUNT] = (own[COUNT] + LANES - 1) & -LANES
            word = Variable(HEADER)
            with repeat(lambda: word.value < task[0]):
                entry = task + word.value
                for number in span(entry[1]):
                    terms = entry + (number * 3 + 2)
                    arguments[number] = slot(terms[0]) + terms[1] + terms[2] * start
                _call(entry[0], arguments)
                word.value += entry[1] * 3 + 2
            _count_up(job + FINISHED)
            ticket.value = _count_up(job + TICKETS)
        first.value += (extent + size - 1) // size
        place.value += task[0]


def _count_up(counter: Pointer) -> Value:
    return Value(builder().atomic_rmw("add", counter.ir, INT64(1), "acq_rel"))


def _wait_for(job: Pointer, parts: Value) -> None:
    """Spin, and after a while offer the core to others, one of which may be the thread that is awaited."""
    spins = Variable(0)
    with repeat(lambda: Value(builder().load_atomic((job + FINISHED).ir, "acquire", 8)) < parts):
        spins.value += 1
        if IS_X86:
            call("llvm.x86.sse2.pause", ir.VoidType())
        with when((spins.value > _SPINS) & job[YIELD].differs(0)):
            _call(job[YIELD])


def _call(address: Value, *arguments: Pointer) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.ir.type for argument in arguments])
    builder().call(builder().inttoptr(address.ir, kind.as_pointer()), [argument.ir for argument in arguments])


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """Round results below 1e-38 to zero. On x86 each costs some 100 cycles, and Gaussians' tails hold many."""
    if not IS_X86:
        yield
        return
    modes = local(INT32, 2)
    before, during = (builder().bitcast((modes + place).ir, ir.IntType(8).as_pointer()) for place in range(2))
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), before)
    modes[1] = modes[0] | _FLUSH_TO_ZERO
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), during)
    yield
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), before)
