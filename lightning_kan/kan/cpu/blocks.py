"""Products, copies and transposes of cache-sized blocks of floats, for use inside kernels.

A *panel* is a block whose rows are ``PANEL`` floats apart. All three operands of a product are panels, so every address
in its inner loop is a constant offset, and a square panel takes half of a small level-1 cache.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lightning_kan.kan.cpu import simd
from lightning_kan.kan.cpu.simd import LANES, Pointer, kernel, load, prefetch, store, transpose_square

PANEL = 64
SQUARE = PANEL * PANEL
LINE = 16  # Floats in a cache line.

# The sums of a tile fill three quarters of the registers, which leaves the rest for a row of operands.
_TILE_ROWS = 6
_TILE_VECTORS = simd.REGISTERS // 8
_HEIGHTS = (_TILE_ROWS, 4, 1)
_WIDTHS = sorted({_TILE_VECTORS, 2, 1})
_UNROLL = 4


@simd.instruction(types.void, *[simd.pointer] * 4, *[types.int64] * 3, types.boolean)
def _multiply_tile(
    builder: ir.IRBuilder,
    c: ir.Value,
    a: ir.Value,
    b: ir.Value,
    upcoming: ir.Value,
    rows: ir.Value,
    depth: ir.Value,
    vectors: ir.Value,
    accumulate: ir.Value,
) -> None:
    """:func:`multiply` for one tile of ``rows`` in ``_HEIGHTS`` and ``vectors`` in ``_WIDTHS``, held in registers."""
    integer = depth.type

    def advance(start: ir.Value, floats: int, times: ir.Value | None = None) -> ir.Value:
        return builder.gep(start, [integer(floats) if times is None else builder.mul(integer(floats), times)])

    def emit_step(sums: list[list[ir.Value]], a_column: ir.Value, b_row: ir.Value) -> None:
        right = [simd.emit_load(builder, advance(b_row, j * LANES)) for j in range(len(sums[0]))]
        for i, row in enumerate(sums):
            left = simd.emit_splat(builder, builder.load(advance(a_column, i * PANEL)))
            for total, operand in zip(row, right, strict=True):
                builder.store(simd.emit_fma(builder, left, operand, builder.load(total)), total)

    def emit_tile(height: int, width: int) -> None:
        zero = simd.VECTOR([0.0] * LANES)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(width)] for _ in range(height)]
        start = integer(0)
        # Only the tile that does nearly all the work is worth the compile time of unrolling.
        if height >= 4 and width == _TILE_VECTORS:
            rounds = builder.sdiv(depth, integer(_UNROLL))
            with cgutils.for_range(builder, rounds) as loop:
                simd.emit_prefetch(builder, advance(upcoming, LINE, loop.index))
                # This tile's sums and the next one's rows of a. Narrower tiles have no instruction slots to spare.
                if width * LANES == PANEL:
                    for block in (c, advance(a, height * PANEL)):
                        line = advance(block, height * _UNROLL, loop.index)
                        simd.emit_prefetch(builder, line, cache_level=1)
                        simd.emit_prefetch(builder, advance(line, LINE), cache_level=1)
                a_column, b_row = advance(a, _UNROLL, loop.index), advance(b, _UNROLL * PANEL, loop.index)
                for step in range(_UNROLL):
                    emit_step(sums, advance(a_column, step), advance(b_row, step * PANEL))
            start = builder.mul(rounds, integer(_UNROLL))
        with cgutils.for_range(builder, depth, start=start) as loop:
            emit_step(sums, advance(a, 1, loop.index), advance(b, PANEL, loop.index))
        cells = [(advance(c, i * PANEL + j * LANES), sums[i][j]) for i in range(height) for j in range(width)]
        with builder.if_then(accumulate):
            for place, total in cells:
                builder.store(builder.fadd(builder.load(total), simd.emit_load(builder, place)), total)
        for place, total in cells:
            simd.emit_store(builder, place, builder.load(total))

    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(rows, integer(PANEL)), vectors), done)
    for height in _HEIGHTS:
        for width in _WIDTHS:
            case = builder.append_basic_block()
            switch.add_case(integer(height * PANEL + width), case)
            builder.position_at_end(case)
            emit_tile(height, width)
            builder.branch(done)
    builder.position_at_end(done)


@kernel
def multiply(
    c: Pointer, a: Pointer, b: Pointer, rows: int, depth: int, columns: int, accumulate: bool, upcoming: Pointer
) -> None:
    """Set or add to ``c`` (rows, columns) the product of ``a`` (rows, depth) and ``b`` (depth, columns), all panels.

    ``columns`` is rounded up to whole vectors. Memory from ``upcoming`` on, which need not exist, is fetched into the
    cache meanwhile.
    """
    column = np.int64(0)
    while column < columns:
        left = (columns - column + LANES - 1) // LANES
        vectors = _TILE_VECTORS if left >= _TILE_VECTORS else 2 if left >= 2 else 1
        row = np.int64(0)
        while row < rows:
            left = rows - row
            height = _TILE_ROWS if left >= _TILE_ROWS and left != 8 else 4 if left >= 4 else 1
            tile = c + (row * PANEL + column)
            _multiply_tile(tile, a + row * PANEL, b + column, upcoming, height, depth, vectors, accumulate)
            upcoming = upcoming + depth * (LINE // _UNROLL)
            row += height
        column += vectors * LANES


@kernel
def copy(panel: Pointer, source: Pointer, stride: int, rows: int, columns: int) -> None:
    """Copy a block of (rows, columns), whose rows are ``stride`` floats apart, into as many panels as it fills."""
    for row in range(rows):
        for first in range(0, columns, PANEL):
            to, start = panel + (first * rows + row * PANEL), source + (row * stride + first)
            count = min(PANEL, columns - first)
            whole = count - count % LANES
            for column in range(0, whole, LANES):
                prefetch(start + (2 * stride + column))
                store(to + column, load(start + column))
            for column in range(whole, count):
                to[column] = start[column]


@kernel
def transpose(
    target: Pointer, target_stride: int, source: Pointer, source_stride: int, rows: int, columns: int
) -> None:
    """Write the transpose of the ``source`` block (rows, columns) to ``target`` (columns, rows)."""
    whole_rows, whole_columns = rows - rows % LANES, columns - columns % LANES
    # The inner loop runs along the rows of the array that is not a panel, since memory is fetched ahead along rows.
    along_source = target_stride == PANEL
    array, stride = (source, source_stride) if along_source else (target, target_stride)
    for outer in range(0, whole_rows if along_source else whole_columns, LANES):
        for inner in range(0, whole_columns if along_source else whole_rows, LANES):
            for upcoming in range(outer + LANES, outer + 2 * LANES):
                prefetch(array + (upcoming * stride + inner))
            row, column = (outer, inner) if along_source else (inner, outer)
            to, start = target + (column * target_stride + row), source + (row * source_stride + column)
            transpose_square(to, target_stride, start, source_stride)
    for row in range(0 if whole_columns < columns else whole_rows, rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            target[column * target_stride + row] = source[row * source_stride + column]
