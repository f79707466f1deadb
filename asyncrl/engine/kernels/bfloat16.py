"""Matrix products of bfloat16 factors, summed in float32, by AMX or by AVX-512.

Both multiply words: 32 bits that hold two neighbours along the axis that is summed over. The
factors are rounded and packed as tiles of 16 by 16 words, and the result is made in blocks of 32
by 32. The left factor's tiles have a row for each of its rows. The right's have a row for each
pair of its rows.
"""

from typing import Any

from llvmlite import ir
from numba import types

from asyncrl.engine.kernels.products import Matrix, round_up, transposed
from asyncrl.engine.kernels.vectors import (
    INT64,
    LANES,
    POINTER,
    TARGET,
    VECTOR,
    Pointer,
    Vector,
    broadcast,
    call_llvm,
    instruction,
    kernel,
    load,
    shuffle,
    store,
    transpose_tile,
    vector_at,
)

_BLOCK = 2 * LANES
_TILE = LANES * LANES
_Row = tuple[Vector, Vector]
_BYTE = ir.IntType(8)
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


def _round(builder: Any, first: Any, second: Any) -> Any:
    return call_llvm(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)


@instruction(VECTOR, VECTOR, VECTOR)
def _words_along(builder: Any, first: Any, second: Any) -> Any:
    """Round two vectors that follow each other, and pair the neighbours within them."""
    return builder.bitcast(_round(builder, first, second), first.type)


@instruction(VECTOR, VECTOR, VECTOR)
def _words_across(builder: Any, first: Any, second: Any) -> Any:
    """Round two vectors, and pair each lane of one with the same lane of the other."""
    halves = _round(builder, first, second)
    lanes = [lane + side for lane in range(LANES) for side in (0, LANES)]
    return builder.bitcast(shuffle(builder, halves, halves, lanes), first.type)


@kernel
def _pack(m: Matrix, packed: Pointer, is_left: bool) -> None:
    """Pack the left factor, or the right one transposed, so that `m`'s columns are summed over.

    For each block of rows and each block of columns, there are two tiles.
    """
    depth = round_up(m.columns, _BLOCK) // _BLOCK
    for row in range(0, round_up(m.rows, _BLOCK), LANES):
        tile = packed + (row // _BLOCK * depth * 2 + row // LANES % 2) * _TILE
        for column in range(0, m.columns, _BLOCK):
            if m.column_stride == 1:
                for i in range(LANES):
                    count = m.columns - column if row + i < m.rows else 0
                    at = m.data + (row + i) * m.row_stride + column
                    words = _words_along(load(at, count), load(at + LANES, count - LANES))
                    store(tile + i * LANES, LANES, words)
            else:
                for i in range(LANES):
                    k = column + 2 * i
                    at = m.data + k * m.column_stride + row
                    first = load(at, m.rows - row if k < m.columns else 0)
                    second = load(at + m.column_stride, m.rows - row if k + 1 < m.columns else 0)
                    store(tile + i * LANES, LANES, _words_across(first, second))
            if (m.column_stride == 1) != is_left:
                transpose_tile(tile, LANES)
            tile = tile + 2 * _TILE


def _amx(builder: Any, name: str, *values: Any) -> None:
    """Build an AMX instruction. Plain integers are the numbers of tile registers."""
    operands = [_BYTE(value) if isinstance(value, int) else value for value in values]
    call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


@instruction(types.void, POINTER)
def _configure_tiles(builder: Any, scratch: Any) -> None:
    """Give all eight registers 16 rows of 64 bytes."""
    palette, row_bytes, rows = [1] + [0] * 15, [64, 0] * 8 + [0] * 16, [16] * 8 + [0] * 8
    table = ir.Constant(ir.ArrayType(_BYTE, 64), palette + row_bytes + rows)
    builder.store(table, builder.bitcast(scratch, table.type.as_pointer()))
    _amx(builder, "ldtilecfg", scratch)


@instruction(types.void)
def _release_tiles(builder: Any) -> None:
    _amx(builder, "tilerelease")


@instruction(types.void)
def _clear_sums(builder: Any) -> None:
    for register in range(4):
        _amx(builder, "tilezero", register)


@instruction(types.void, POINTER, POINTER)
def _add_tile_products(builder: Any, left: Any, right: Any) -> None:
    """Add the products of two tiles of each factor to the four registers of sums."""
    for register, factor, number in ((4, left, 0), (6, right, 0), (7, right, 1), (5, left, 1)):
        tile = builder.gep(factor, [INT64(number * _TILE)])
        _amx(builder, "tileloadd64", register, tile, INT64(4 * LANES))
    for register in range(4):
        _amx(builder, "tdpbf16ps", register, 4 + register // 2, 6 + register % 2)


@instruction(types.void, POINTER, types.int64)
def _store_sums(builder: Any, block: Any, stride: Any) -> None:
    for register in range(4):
        down = builder.mul(stride, INT64(register // 2 * LANES))
        corner = builder.gep(block, [builder.add(down, INT64(register % 2 * LANES))])
        _amx(builder, "tilestored64", register, corner, builder.mul(stride, INT64(4)))


@kernel
def _block_by_amx(block: Pointer, stride: int, left: Pointer, right: Pointer, depth: int) -> None:
    _clear_sums()
    for k in range(0, 2 * _TILE * depth, 2 * _TILE):
        _add_tile_products(left + k, right + k)
    _store_sums(block, stride)


@instruction(VECTOR, VECTOR, POINTER, VECTOR)
def _add_word_products(builder: Any, sums: Any, word: Any, words: Any) -> Any:
    """Add to each lane of `sums` the dot product of one word with that lane of `words`."""
    one = builder.load(vector_at(builder, word, 1), align=4)
    factors = shuffle(builder, one, one, [0] * LANES), words
    integers = [builder.bitcast(x, ir.VectorType(ir.IntType(32), LANES)) for x in factors]
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *integers)


@kernel
def _store_row(row: Pointer, first: Vector, second: Vector) -> None:
    store(row, LANES, first)
    store(row + LANES, LANES, second)


@kernel
def _add_row(first: Vector, second: Vector, word: Pointer, b: Vector, c: Vector) -> _Row:
    return _add_word_products(first, word, b), _add_word_products(second, word, c)


@kernel
def _block_by_avx(block: Pointer, stride: int, left: Pointer, right: Pointer, depth: int) -> None:
    """Sum eight rows at a time. With fewer, each product would wait for the one before it."""
    for row in range(0, _BLOCK, 8):
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = broadcast(0.0)
        t0 = t1 = t2 = t3 = t4 = t5 = t6 = t7 = broadcast(0.0)
        for k in range(0, 2 * _TILE * depth, 2 * _TILE):
            for i in range(LANES):
                a = left + k + row * LANES + i
                b = load(right + k + i * LANES, LANES)
                c = load(right + k + _TILE + i * LANES, LANES)
                s0, t0 = _add_row(s0, t0, a, b, c)
                s1, t1 = _add_row(s1, t1, a + LANES, b, c)
                s2, t2 = _add_row(s2, t2, a + 2 * LANES, b, c)
                s3, t3 = _add_row(s3, t3, a + 3 * LANES, b, c)
                s4, t4 = _add_row(s4, t4, a + 4 * LANES, b, c)
                s5, t5 = _add_row(s5, t5, a + 5 * LANES, b, c)
                s6, t6 = _add_row(s6, t6, a + 6 * LANES, b, c)
                s7, t7 = _add_row(s7, t7, a + 7 * LANES, b, c)
        _store_row(block + row * stride, s0, t0)
        _store_row(block + (row + 1) * stride, s1, t1)
        _store_row(block + (row + 2) * stride, s2, t2)
        _store_row(block + (row + 3) * stride, s3, t3)
        _store_row(block + (row + 4) * stride, s4, t4)
        _store_row(block + (row + 5) * stride, s5, t5)
        _store_row(block + (row + 6) * stride, s6, t6)
        _store_row(block + (row + 7) * stride, s7, t7)


@kernel
def _do_nothing(scratch: Pointer = None) -> None:
    pass


_HAS_AMX = TARGET.bfloat16 == "amx"
_begin = _configure_tiles if _HAS_AMX else _do_nothing
_end = _release_tiles if _HAS_AMX else _do_nothing
_multiply_block = _block_by_amx if _HAS_AMX else _block_by_avx


@kernel
def multiply_in_bfloat16(
    out: Matrix, a: Matrix, b: Matrix, adds: bool, left: Pointer, right: Pointer
) -> None:
    """Write `a @ b` to `out`, or add it. `left` and `right` are scratch for the packed factors."""
    block = left
    left = left + _BLOCK * _BLOCK
    _pack(a, left, True)
    _pack(transposed(b), right, False)
    depth = round_up(a.columns, _BLOCK) // _BLOCK
    _begin(block)
    for row in range(0, out.rows, _BLOCK):
        for column in range(0, out.columns, _BLOCK):
            corner = out.data + row * out.row_stride + column
            rows, columns = min(out.rows - row, _BLOCK), min(out.columns - column, _BLOCK)
            factors = left + row * depth * LANES, right + column * depth * LANES
            if rows == _BLOCK and columns == _BLOCK and not adds:
                _multiply_block(corner, out.row_stride, factors[0], factors[1], depth)
                continue
            _multiply_block(block, _BLOCK, factors[0], factors[1], depth)
            for i in range(rows):
                for j in range(0, columns, LANES):
                    at = corner + i * out.row_stride + j
                    before = load(at, columns - j if adds else 0)
                    store(at, columns - j, before + load(block + i * _BLOCK + j, LANES))
    _end()
