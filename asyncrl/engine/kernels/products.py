"""Matrix products in float32.

The right-hand matrix is first packed into panels of a few columns. Then six rows of the result,
one panel wide, stay in registers while they are summed.
"""

from collections.abc import Callable
from typing import NamedTuple

from asyncrl.engine.kernels.vectors import (
    LANES,
    TARGET,
    Pointer,
    accessors,
    kernel,
    load,
    store,
    transpose_tile,
)

_WIDE = 4 * LANES if TARGET.has("avx512f") else LANES  # Six rows of this fill most registers.


class Matrix(NamedTuple):
    """A view of float32 numbers. Strides count entries, and one of the two is 1."""

    data: Pointer
    rows: int
    columns: int
    row_stride: int
    column_stride: int


@kernel
def matrix(data: Pointer, rows: int, columns: int) -> Matrix:
    """Return a view of contiguous rows."""
    return Matrix(data, rows, columns, columns, 1)


@kernel
def transposed(m: Matrix) -> Matrix:
    return Matrix(m.data, m.columns, m.rows, m.column_stride, m.row_stride)


@kernel
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@kernel
def copy_tile(m: Matrix, row: int, column: int, tile: Pointer, stride: int) -> None:
    """Copy a square of `LANES` from a matrix of contiguous rows, with zeros beyond its edges."""
    for i in range(LANES):
        count = m.columns - column if row + i < m.rows else 0
        store(tile + i * stride, LANES, load(m.data + (row + i) * m.row_stride + column, count))


@kernel
def pack(b: Matrix, packed: Pointer) -> None:
    """Copy `b` as panels, each of which has its rows together. Narrow ones follow the wide."""
    depth = round_up(b.rows, LANES)
    wide_columns = b.columns // _WIDE * _WIDE
    for column in range(0, b.columns, LANES):
        width = _WIDE if column < wide_columns else LANES
        within = column % width
        for row in range(0, b.rows, LANES):
            tile = packed + (column - within) * depth + row * width + within
            if b.column_stride == 1:
                copy_tile(b, row, column, tile, width)
            else:
                copy_tile(transposed(b), column, row, tile, width)
                transpose_tile(tile, width)


def _panel_product(width: int) -> Callable[[Matrix, Matrix, Pointer, int, bool], None]:
    broadcast, load, store = accessors(width)

    @kernel
    def multiply_panel(out: Matrix, a: Matrix, panel: Pointer, column: int, adds: bool) -> None:
        count = out.columns - column
        last = out.rows - 1
        for r0 in range(0, out.rows, 6):
            # At the end, the last row stands in for those that are missing.
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
            c, step = out.data + column, out.row_stride
            c0, c1, c2 = c + r0 * step, c + r1 * step, c + r2 * step
            c3, c4, c5 = c + r3 * step, c + r4 * step, c + r5 * step
            s0 = s1 = s2 = s3 = s4 = s5 = broadcast(0.0)
            if adds:
                s0, s1, s2 = load(c0, count), load(c1, count), load(c2, count)
                s3, s4, s5 = load(c3, count), load(c4, count), load(c5, count)
            step = a.row_stride
            for k in range(a.columns):
                b = load(panel + k * width, width)
                x = a.data + k * a.column_stride
                s0 = s0 + b * (x + r0 * step)[0]
                s1 = s1 + b * (x + r1 * step)[0]
                s2 = s2 + b * (x + r2 * step)[0]
                s3 = s3 + b * (x + r3 * step)[0]
                s4 = s4 + b * (x + r4 * step)[0]
                s5 = s5 + b * (x + r5 * step)[0]
            store(c0, count, s0)
            store(c1, count, s1)
            store(c2, count, s2)
            store(c3, count, s3)
            store(c4, count, s4)
            store(c5, count, s5)

    return multiply_panel


_multiply_wide = _panel_product(_WIDE)
_multiply_narrow = _panel_product(LANES)


@kernel
def multiply_packed(out: Matrix, a: Matrix, packed: Pointer, adds: bool) -> None:
    """Write to `out`, or add to it, the product of `a` and a matrix that `pack` has copied."""
    depth = round_up(a.columns, LANES)
    wide_columns = out.columns // _WIDE * _WIDE
    for column in range(0, wide_columns, _WIDE):
        _multiply_wide(out, a, packed + column * depth, column, adds)
    for column in range(wide_columns, out.columns, LANES):
        _multiply_narrow(out, a, packed + column * depth, column, adds)
