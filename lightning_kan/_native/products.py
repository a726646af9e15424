"""Matrix products for operands that fit in cache, in the manner of Goto and van de Geijn (2008), and other basics.

A block of sums stays in registers while the left operand is read one number at a time, in any layout, and the right
one in vectors, from a copy if its rows do not suit.
"""

from lightning_kan._native.functions import at_most, fma, total
from lightning_kan._native.language import (
    FLOAT,
    Float,
    Floats,
    Int,
    Kernel,
    Pointer,
    Run,
    Value,
    Variable,
    constant,
    exact_runs,
    repeat,
    runs,
    shuffle,
    span,
    vector,
    when,
    where,
)
from lightning_kan._native.program import Matrix, Program, Symbol
from lightning_kan._native.target import LANES, REGISTERS

_VECTORS = REGISTERS // 8
STRIP = _VECTORS * LANES
"""The columns of a block of sums."""
_DEPTH = min(256, 8192 // STRIP)
_EDGE_ROWS = 48


def multiply(
    program: Program, c: Matrix, a: Matrix, b: Matrix, scale: Symbol | float = 1.0, keep: Symbol | float = 0.0
) -> None:
    """Add `c = scale * a @ b + keep * c` to a task. With `keep` 0, `c` is not read."""
    assert c.across == 1
    assert 1 in (b.step, b.across)
    room, operands = program.scratch(1, (_DEPTH + _EDGE_ROWS) * STRIP, "product"), (a, a.step, a.across, b, b.step)
    program.add(_product, c, c.step, *operands, b.across, a.rows, b.columns, a.columns, scale, keep, room)


def copy(program: Program, target: Matrix, source: Matrix, scale: float = 1.0) -> None:
    """Add `target = scale * source` to a task. Unless both lie row by row, it goes one number at a time."""
    steps = target.step, target.across, source.step, source.across
    program.add(_copy, target, source, *steps, source.rows, source.columns, scale)


@Kernel
def _copy(
    target: Floats,
    source: Floats,
    step: Int,
    across: Int,
    its_step: Int,
    its_across: Int,
    rows: Int,
    columns: Int,
    scale: Float,
) -> None:
    whole = where(across.equals(1) & its_across.equals(1), columns & -LANES, 0)
    for row in span(rows):
        for at in runs(whole):
            (target + row * step)[at] = (source + row * its_step)[at] * scale
        for column in span(columns, start=whole):
            target[row * step + column * across] = source[row * its_step + column * its_across] * scale


@Kernel
def transpose(target: Floats, step: Int, source: Floats, its_step: Int, rows: Int, columns: Int) -> None:
    """Transpose `source` (rows, columns). Its last row is repeated, up to a whole number of vectors."""
    quarters = range(0, LANES, 4)
    for at in runs(rows):
        lines = [
            source + at_most(at.start + constant(lane, rows.element), rows - 1) * its_step for lane in range(LANES)
        ]
        for column in span(columns & -4, step=4):
            # Shuffles are cheap only within groups of four lanes, so the loads put each group in its place.
            four = [_joined([lines[first + row][Run(column, 4)] for first in quarters]) for row in range(4)]
            for _ in range(2):
                zips = [
                    [first + half + each for first in quarters for each in (0, LANES, 1, LANES + 1)] for half in (0, 2)
                ]
                four = [shuffle(four[row], four[row + 2], lanes) for row in range(2) for lanes in zips]
            for offset, values in enumerate(four):
                (target + (column + offset) * step)[at] = values
        for column in span(columns, start=columns & -4):
            (target + column * step)[at] = vector([line[column] for line in lines])


def _joined(parts: list[Value]) -> Value:
    while len(parts) > 1:
        parts = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@Kernel
def fill_rows(target: Floats, step: Int, values: Floats, rows: Int, columns: Int) -> None:
    """Fill each row, of whole vectors, with one of `values`."""
    for row in span(rows):
        value = values[row]
        for at in runs(columns):
            (target + row * step)[at] = value


@Kernel
def dots(sums: Floats, a: Floats, step: Int, b: Floats, rows: Int, columns: Int, scale: Float, adds: Int) -> None:
    """Set `sums` to `scale * a @ b`, or if `adds` add that, for a vector `b`. A row of `a` is whole vectors."""
    for row in span(rows):
        partial = Variable(constant(0.0, FLOAT, LANES))
        for at in runs(columns):
            partial.value = fma((a + row * step)[at], b[at], partial.value)
        sums[row] = fma(total(partial.value), scale, where(adds > 0, sums[row], 0.0))


def _strip_of(vectors: int) -> Kernel:
    def strip(
        c: Floats,
        c_step: Int,
        a: Floats,
        a_step: Int,
        a_across: Int,
        b: Floats,
        b_step: Int,
        rows: Int,
        depth: Int,
        scale: Float,
        keep: Float,
    ) -> None:
        top, places = Variable(0), [Run(number * LANES) for number in range(vectors)]

        def block(height: int) -> None:
            sums = [[Variable(constant(0.0, FLOAT, LANES)) for _ in places] for _ in range(height)]
            for k in span(depth):
                right = [(b + k * b_step)[at] for at in places]
                for row, of_row in enumerate(sums):
                    left = (a + (top.value + row) * a_step)[k * a_across]
                    for each, values in zip(of_row, right, strict=True):
                        each.value = fma(left, values, each.value)
            cells = [
                (c + (top.value + row) * c_step, *pair)
                for row in range(height)
                for pair in zip(places, sums[row], strict=True)
            ]
            with when(keep.equals(0.0)):
                for line, at, each in cells:
                    line[at] = each.value * scale
            with when(keep.differs(0.0)):
                for line, at, each in cells:
                    line[at] = fma(each.value, scale, line[at] * keep)
            top.value += height

        # Two blocks of four keep more sums in flight than one of six and one of two.
        with repeat(lambda: (rows - top.value >= 6) & (rows - top.value).differs(8)):
            block(6)
        with repeat(lambda: rows - top.value >= 4):
            block(4)
        with repeat(lambda: top.value < rows):
            block(1)

    strip.__name__ = f"strip_of_{vectors}"
    return Kernel(strip)


_STRIPS = {vectors * LANES: _strip_of(vectors) for vectors in (1, 2, 4) if vectors <= _VECTORS}


@Kernel
def _product(
    c: Floats,
    c_step: Int,
    a: Floats,
    a_step: Int,
    a_across: Int,
    b: Floats,
    b_step: Int,
    b_across: Int,
    rows: Int,
    columns: Int,
    depth: Int,
    scale: Float,
    keep: Float,
    room: Floats,
) -> None:
    blocks, left, edge = (depth + _DEPTH - 1) // _DEPTH, Variable(0), room + _DEPTH * STRIP
    deepest = ((depth + blocks - 1) // blocks + 3) & -4
    with repeat(lambda: left.value < columns):
        width = constant(LANES, columns.element)
        for wider in [*_STRIPS][1:]:
            width = where(columns - left.value > wider // 2, wider, width)
        used = at_most(columns - left.value, width)

        def strip(*arguments: Pointer | Value | float) -> None:
            for its_width, kernel in _STRIPS.items():
                with when(width.equals(its_width)):
                    kernel(*arguments)

        for near in span(depth, step=deepest):
            deep, kept = at_most(depth - near, deepest), where(near > 0, 1.0, keep)
            source, sums, factors = b + (near * b_step + left.value * b_across), c + left.value, a + near * a_across
            in_place = b_across.equals(1) & used.equals(width) & ((b_step <= 2 * STRIP) | (rows <= 6))
            with when(in_place):
                strip(sums, c_step, factors, a_step, a_across, source, b_step, rows, deep, scale, kept)
            with when(in_place.equals(0)):
                _pack(room, width, source, b_step, b_across, deep, used)
                with when(used.equals(width)):
                    strip(sums, c_step, factors, a_step, a_across, room, width, rows, deep, scale, kept)
                for top in span(where(used < width, rows, 0), step=_EDGE_ROWS):
                    height = at_most(rows - top, _EDGE_ROWS)
                    strip(edge, width, factors + top * a_step, a_step, a_across, room, width, height, deep, scale, 0.0)
                    for row in span(height):
                        line = sums + (top + row) * c_step
                        for at in exact_runs(used):
                            line[at] = (edge + row * width)[at] + where(kept.equals(0.0), 0.0, line[at] * kept)
        left.value += width


@Kernel
def _pack(room: Floats, width: Int, source: Floats, step: Int, across: Int, depth: Int, used: Int) -> None:
    with when(used < width):  # What was there before might be subnormal, which is slow.
        for at in runs(depth * width):
            room[at] = 0.0
    with when(across.differs(1)):
        transpose(room, width, source, across, used, depth)
    with when(across.equals(1) & used.equals(STRIP)):
        for k in span(depth):
            for start in range(0, STRIP, LANES):
                (room + k * STRIP)[Run(start)] = (source + k * step)[Run(start)]
    with when(across.equals(1) & (used < STRIP)):
        for k in span(depth):
            for at in exact_runs(used):
                (room + k * width)[at] = (source + k * step)[at]
