"""A small language for vector kernels, embedded in Python.

A kernel's body runs once, when it is compiled, and each operation on a `Value` writes an LLVM instruction. So Python's
own loops and conditions are unrolled, while `span`, `runs`, `repeat` and `when` happen when the kernel runs. Only
instructions that every processor has appear, and no arithmetic is fused or reordered unless it says so.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, ClassVar, NamedTuple

from llvmlite import ir

from lightning_kan._native.target import LANES

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    return _builder.get()


def _operator(for_floats: str | None, for_integers: str | None, *, swapped: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        a, b = alike(other, self) if swapped else alike(self, other)
        return Value(getattr(builder(), str(for_floats if a.element == FLOAT else for_integers))(a.ir, b.ir))

    return apply


def _comparison(sign: str) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        a, b = alike(self, other)
        return Value((builder().fcmp_ordered if a.element == FLOAT else builder().icmp_signed)(sign, a.ir, b.ir))

    return apply


class Value:
    """A number, a truth value, or a vector of either. A scalar beside a vector is repeated in every lane.

    As in C, `//` and `%` round towards zero, `>>` shifts zeros in, and a comparison with NaN is false.
    """

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        is_vector = isinstance(value.type, ir.VectorType)
        self.element: ir.Type = value.type.element if is_vector else value.type
        self.lanes: int = value.type.count if is_vector else 1

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", swapped=True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", None), _operator("fdiv", None, swapped=True)
    __floordiv__, __mod__ = _operator(None, "sdiv"), _operator(None, "srem")
    __and__, __or__, __xor__ = _operator(None, "and_"), _operator(None, "or_"), _operator(None, "xor")
    __lshift__, __rshift__ = _operator(None, "shl"), _operator(None, "lshr")
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known until it runs: use `when` or `where`")

    def to(self, element: ir.Type) -> "Value":
        """Convert to another type of number. A float is cut off towards zero, and must fit."""
        if element == self.element:
            return self
        if FLOAT in (element, self.element):
            name = "sitofp" if element == FLOAT else "fptosi"
        else:
            name = "trunc" if element.width < self.element.width else "zext" if self.element.width == 1 else "sext"
        return Value(getattr(builder(), name)(self.ir, _type(element, self.lanes)))

    def bits_as(self, element: ir.Type) -> "Value":
        return Value(builder().bitcast(self.ir, _type(element, self.lanes)))

    def lane(self, index: int) -> "Value":
        return Value(builder().extract_element(self.ir, INT32(index)))


Operand = Value | float


class Run(NamedTuple):
    """An index for `lanes` neighbouring elements."""

    start: Value | int
    lanes: int = LANES

    @property
    def places(self) -> Value:
        """Each lane's own index, as int32."""
        return Value(ir.VectorType(INT32, self.lanes)(list(range(self.lanes)))) + self.start


class Pointer:
    """The address of an array. `p[i]` is an element, a `Run` of them, or those at each of a vector of indices."""

    def __init__(self, value: ir.Value, element: ir.Type) -> None:
        self.ir, self.element = value, element

    @classmethod
    def at(cls, address: Value, element: ir.Type) -> "Pointer":
        return cls(builder().inttoptr(address.ir, element.as_pointer()), element)

    def __add__(self, count: Value | int) -> "Pointer":
        return Pointer(builder().gep(self.ir, [constant(count, INT64).ir]), self.element)

    def __getitem__(self, index: Value | int | Run) -> Value:
        if isinstance(index, Value) and index.lanes > 1:
            return vector([self[index.lane(lane)] for lane in range(index.lanes)])
        return Value(builder().load(self._of(index), align=4))

    def __setitem__(self, index: Value | int | Run, value: Operand) -> None:
        lanes = index.lanes if isinstance(index, Run) else 1
        builder().store(constant(value, self.element, lanes).ir, self._of(index), align=4)

    def _of(self, index: Value | int | Run) -> ir.Value:
        if not isinstance(index, Run):
            return (self + index).ir
        return builder().bitcast((self + index.start).ir, _type(self.element, index.lanes).as_pointer())


class Variable:
    """A value that a loop or a branch may change."""

    def __init__(self, first: Value | int) -> None:
        self._like = first if isinstance(first, Value) else constant(first, INT64)
        self._place = local(self._like.ir.type, 1).ir
        self.value = self._like

    @property
    def value(self) -> Value:
        return Value(builder().load(self._place))

    @value.setter
    def value(self, new: Operand) -> None:
        builder().store(constant(new, self._like.element, self._like.lanes).ir, self._place)


# The types of a kernel's parameters.
Int = Annotated[Value, INT64]
Float = Annotated[Value, FLOAT]
Floats = Annotated[Pointer, FLOAT]
Int32s = Annotated[Pointer, INT32]
Ints = Annotated[Pointer, INT64]


class Kernel:
    """Decorates a function that returns nothing. It can be called from another kernel, or added to a program."""

    by_module: ClassVar[dict[str, list["Kernel"]]] = {}

    def __init__(self, body: Callable[..., None]) -> None:
        self.by_module.setdefault(body.__module__, []).append(self)
        self.body, self.name = body, f"{body.__module__}.{body.__name__}"
        annotations = [parameter.annotation for parameter in inspect.signature(body).parameters.values()]
        self.parameters = [(each.__origin__ is Pointer, each.__metadata__[0]) for each in annotations]
        """For each, whether it is a pointer, and the type of number."""

    def __call__(self, *arguments: Pointer | Operand) -> None:
        pairs = zip(arguments, self.parameters, strict=True)
        given = [each if isinstance(each, Pointer) else constant(each, element) for each, (_, element) in pairs]
        builder().call(self._function(builder().module), [each.ir for each in given])

    def write_entry(self, module: ir.Module) -> None:
        """Write the C function `void name(int64_t *arguments)`. A float is in the low bits of its word."""
        entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64.as_pointer()]), self.name)
        with _writing(entry):
            arguments: list[Pointer | Value] = []
            for place, (is_pointer, element) in enumerate(self.parameters):
                word = Pointer(entry.args[0], INT64)[place]
                number = word.to(INT32).bits_as(FLOAT) if element == FLOAT else word
                arguments.append(Pointer.at(word, element) if is_pointer else number)
            self(*arguments)

    def _function(self, module: ir.Module) -> ir.Function:
        if (name := f"{self.name}.body") not in module.globals:
            types = [element.as_pointer() if is_pointer else element for is_pointer, element in self.parameters]
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), name)
            function.linkage = "internal"
            function.attributes.add("noinline")
            with _writing(function):
                pairs = zip(function.args, self.parameters, strict=True)
                self.body(*(Pointer(each, kind) if is_pointer else Value(each) for each, (is_pointer, kind) in pairs))
        return module.globals[name]


@contextmanager
def _writing(function: ir.Function) -> Iterator[None]:
    variables, code = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(variables).branch(code)
    token = _builder.set(ir.IRBuilder(code))
    yield
    builder().ret_void()
    _builder.reset(token)


def _type(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def constant(number: Operand, element: ir.Type = FLOAT, lanes: int = 1) -> Value:
    """Return a number as a value of this type, in each of `lanes`."""
    if not isinstance(number, Value):
        one = element(float(number) if element == FLOAT else number)
        return Value(one if lanes == 1 else _type(element, lanes)([one] * lanes))
    if (number := number.to(element)).lanes == lanes:
        return number
    first = builder().insert_element(_type(element, lanes)(ir.Undefined), number.ir, INT32(0))
    return shuffle(Value(first), Value(first), [0] * lanes)


def alike(*operands: Operand) -> list[Value]:
    """Return the operands in one type: a float's if there is one, or else that of the first with the most lanes."""
    values = [each for each in operands if isinstance(each, Value)]
    widest = max(values, key=lambda value: value.lanes)
    has_float = any(isinstance(each, float) for each in operands) or any(each.element == FLOAT for each in values)
    return [constant(each, FLOAT if has_float else widest.element, widest.lanes) for each in operands]


def vector(scalars: Sequence[Value]) -> Value:
    whole = _type(scalars[0].element, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        whole = builder().insert_element(whole, scalar.ir, INT32(lane))
    return Value(whole)


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """Return these lanes of `a` followed by `b`."""
    return Value(builder().shuffle_vector(a.ir, b.ir, ir.VectorType(INT32, len(lanes))(list(lanes))))


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    if not isinstance(then, Value) and not isinstance(otherwise, Value):
        then = constant(then, FLOAT if isinstance(then, float) else INT64)
    a, b = alike(then, otherwise)
    lanes = max(a.lanes, condition.lanes)
    return Value(builder().select(condition.ir, *(constant(each, a.element, lanes).ir for each in (a, b))))


def intrinsic(name: str, *operands: Operand) -> Value:
    """Call one of LLVM's functions of floats, lane by lane."""
    values = alike(*operands)
    kind, suffix = values[0].ir.type, "f32" if values[0].lanes == 1 else f"v{values[0].lanes}f32"
    return Value(call(f"llvm.{name}.{suffix}", kind, *(value.ir for value in values)))


def call(name: str, result: ir.Type, *arguments: ir.Value) -> Any:
    if name not in (module := builder().module).globals:
        ir.Function(module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
    return builder().call(module.globals[name], arguments)


def local(element: ir.Type, count: int) -> Pointer:
    """Return a small array on the stack."""
    first = ir.IRBuilder(block := builder().function.entry_basic_block)
    first.position_at_start(block)
    return Pointer(first.alloca(element, count), element)


def when(condition: Value) -> AbstractContextManager[Any]:
    return builder().if_then(condition.ir)


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop."""
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def span(stop: Value | int, *, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
    """A `for` loop, upwards."""
    counter = Variable(start)
    with repeat(lambda: counter.value < stop):
        yield (index := counter.value)
        counter.value = index + step


def runs(count: Value | int, lanes: int = LANES) -> Iterator[Run]:
    """A loop over whole vectors, of which the last may reach beyond `count`."""
    return (Run(start, lanes) for start in span(count, step=lanes))


def exact_runs(count: Value) -> Iterator[Run]:
    """A loop over `count` elements: by vectors, and then the rest one by one."""
    yield from runs(whole := count & -LANES)
    for index in span(count, start=whole):
        yield Run(index, 1)
