"""Float32 vectors and raw pointers as Numba types, sized for the processor that Numba compiles for.

LLVM's vectoriser neither keeps a tile of sums in registers nor uses 512-bit registers by default, so the kernels spell
their vectors out. Only target-independent LLVM instructions appear, so one source serves AVX-512, AVX2, SSE and NEON.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model

# Inside a kernel these are the Numba types below; no Python object stands for them.
Vector = Any
Pointer = Any


def _register_file() -> tuple[int, int]:
    """Return the floats in a vector register of the compilation target, and the number of such registers."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return 16, 32
    if "+avx" in enabled:
        return 8, 16
    return 4, 16 if triple.startswith("x86") else 32


LANES, REGISTERS = _register_file()

FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
VECTOR = ir.VectorType(FLOAT, LANES)
INT_VECTOR = ir.VectorType(INT32, LANES)

# Nothing is called from Python but the entry point, and the wrappers would take longer to compile than the functions.
kernel = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")
inline_kernel = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", forceinline=True)


class VectorType(types.Type):
    """``LANES`` floats. Arithmetic is lane by lane, and a scalar operand is repeated in every lane."""

    def can_convert_from(self, context: Any, other: types.Type) -> Any:
        return numba.core.typeconv.Conversion.safe if isinstance(other, types.Float) else None


class PointerType(types.Type):
    """The address of a float. ``p + n`` lies ``n`` floats further on, and ``p[n]`` is the float there."""


vector = VectorType("lightning_kan.Vector")
pointer = PointerType("lightning_kan.Pointer")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))
register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOAT.as_pointer()))


def instruction(result: types.Type, *operands: types.Type) -> Callable[[Callable[..., Any]], Any]:
    """Make ``emit(builder, *operands)``, which writes LLVM instructions, callable as ``name(*operands)`` in kernels."""

    def register(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *given: types.Type) -> Any:
            def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
                # Where vectors are spelt out, LLVM's unrolling and inlining only add to the compile time.
                builder.function.attributes.add("optsize")
                values = cgutils.unpack_tuple(builder, args[0])
                cast = [context.cast(builder, *triple) for triple in zip(values, given, operands, strict=True)]
                value = emit(builder, *cast)
                return context.get_dummy_value() if result == types.void else value

            return result(types.StarArgTuple(given)), lower

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return register


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(VECTOR(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, INT_VECTOR([0] * LANES))


def emit_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(address, VECTOR.as_pointer()), align=4)


def emit_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, VECTOR.as_pointer()), align=4)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    kind = ir.FunctionType(VECTOR, [VECTOR] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), [a, b, c])


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value, cache_level: int = 2) -> None:
    kind = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, INT32(0), INT32(4 - cache_level), INT32(1)])  # For reading, as data.


splat = instruction(vector, types.float32)(emit_splat)
load = instruction(vector, pointer)(emit_load)
store = instruction(types.void, pointer, vector)(emit_store)
fma = instruction(vector, vector, vector, vector)(emit_fma)
prefetch = instruction(types.void, pointer)(emit_prefetch)


@instruction(pointer, types.int64)
def at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """The pointer to an integer address."""
    return builder.inttoptr(address, FLOAT.as_pointer())


@instruction(types.int64, types.int64)
def take_ticket(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Add one to the int64 at an address, atomically, and return what it held before."""
    return builder.atomic_rmw("add", builder.inttoptr(address, address.type.as_pointer()), address.type(1), "monotonic")


@instruction(vector, vector, vector, vector, vector)
def if_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """``then if a < b else otherwise`` in each lane, so a NaN in ``a`` or ``b`` picks ``otherwise``."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(vector, vector)
def magnitude(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    bits = builder.and_(builder.bitcast(value, INT_VECTOR), INT_VECTOR([0x7FFFFFFF] * LANES))
    return builder.bitcast(bits, VECTOR)


@instruction(vector, vector)
def root(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    kind = ir.FunctionType(VECTOR, [VECTOR])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f32"), [value])


@instruction(types.float32, vector)
def total(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The sum of the lanes."""
    kind = ir.FunctionType(FLOAT, [FLOAT, VECTOR])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f32")
    return builder.call(function, [FLOAT(-0.0), value], fastmath=("reassoc", "nsz"))


@instruction(vector, vector)
def low_bits_as_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """``2 ** (n - 127)``, where ``n`` is the integer in the low bits of each lane's mantissa."""
    return builder.bitcast(builder.shl(builder.bitcast(value, INT_VECTOR), INT_VECTOR([23] * LANES)), VECTOR)


@instruction(types.void, pointer, types.int64, pointer, types.int64)
def transpose_square(
    builder: ir.IRBuilder, target: ir.Value, target_stride: ir.Value, source: ir.Value, source_stride: ir.Value
) -> None:
    """Transpose ``LANES`` rows of ``LANES`` floats, in registers."""

    def row(start: ir.Value, stride: ir.Value, index: int) -> ir.Value:
        return builder.gep(start, [builder.mul(stride, stride.type(index))])

    half = LANES // 2
    zips = [INT_VECTOR([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
    rows = [emit_load(builder, row(source, source_stride, index)) for index in range(LANES)]
    # Each perfect shuffle moves one bit of the row index into the lane index.
    for _ in range(half.bit_length()):
        rows = [builder.shuffle_vector(rows[index], rows[index + half], mask) for index in range(half) for mask in zips]
    for index, value in enumerate(rows):
        emit_store(builder, row(target, target_stride, index), value)


@lower_cast(types.Float, VectorType)
def _repeat(context: Any, builder: ir.IRBuilder, given: types.Type, wanted: types.Type, value: ir.Value) -> ir.Value:
    return emit_splat(builder, context.cast(builder, value, given, types.float32))


def _operator(function: Any, result: types.Type, operands: tuple[types.Type, ...], emit: Callable[..., Any]) -> None:
    """Give one of Python's operators a meaning for one of the types here."""

    @numba.core.typing.templates.infer_global(function)
    class Typing(numba.core.typing.templates.AbstractTemplate):
        def generic(self, given: tuple[types.Type, ...], keywords: Any) -> Any:
            return result(*operands) if operands[0] in given else None

    @lower_builtin(function, *operands)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return emit(builder, *args)


_operator(operator.add, vector, (vector, vector), ir.IRBuilder.fadd)
_operator(operator.sub, vector, (vector, vector), ir.IRBuilder.fsub)
_operator(operator.mul, vector, (vector, vector), ir.IRBuilder.fmul)
_operator(operator.truediv, vector, (vector, vector), ir.IRBuilder.fdiv)
_operator(operator.add, pointer, (pointer, types.int64), lambda builder, p, n: builder.gep(p, [n]))
_operator(
    operator.getitem, types.float32, (pointer, types.int64), lambda builder, p, n: builder.load(builder.gep(p, [n]))
)
_operator(
    operator.setitem,
    types.void,
    (pointer, types.int64, types.float32),
    lambda builder, p, n, value: builder.store(value, builder.gep(p, [n])),
)
