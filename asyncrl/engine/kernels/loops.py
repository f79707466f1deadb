"""The small operations of a loss, on arrays of any strides, and a program of calls of kernels."""

import math
from collections.abc import Callable

from asyncrl.engine.kernels.activations import exp, tanh
from asyncrl.engine.kernels.products import Matrix, matrix, multiply_packed, pack
from asyncrl.engine.kernels.vectors import (
    LANES,
    Pointer,
    Vector,
    absolute,
    broadcast,
    bytes_at,
    call_entry,
    floats_at,
    if_equal,
    if_less,
    integers_at,
    kernel,
    least,
    load,
    local_lanes,
    log,
    maximum,
    minimum,
    most,
    reader,
    sqrt,
    store,
    total,
)
from asyncrl.engine.layout import BOOL, FLOAT32, LoopCall, Op, Operand, ProductCall

_read_loop = reader(LoopCall)
_read_operand = reader(Operand)
_read_product = reader(ProductCall)
_LOOP_SIZE = len(LoopCall._fields)
_OPERAND_SIZE = len(Operand._fields)
_RUN = 256


def run_program(arguments: Pointer) -> None:
    """Make some calls. The arguments are their count, and then each one's entry and arguments."""
    for number in range(arguments[0]):
        call_entry(arguments[1 + 2 * number], arguments[2 + 2 * number])


def product(arguments: Pointer) -> None:
    """Multiply two matrices."""
    call = _read_product(arguments)
    a = Matrix(floats_at(call.a), call.rows, call.depth, call.a_row_stride, call.a_column_stride)
    b = Matrix(floats_at(call.b), call.depth, call.columns, call.b_row_stride, call.b_column_stride)
    pack(b, floats_at(call.scratch))
    out = matrix(floats_at(call.out), call.rows, call.columns)
    multiply_packed(out, a, floats_at(call.scratch), call.adds != 0)


def loop(arguments: Pointer) -> None:
    """Do an `Op`."""
    call = _read_loop(arguments)
    operands = arguments + _LOOP_SIZE
    out, a = _read_operand(operands), _read_operand(operands + _OPERAND_SIZE)
    b, c = _read_operand(operands + 2 * _OPERAND_SIZE), _read_operand(operands + 3 * _OPERAND_SIZE)
    for i in range(call.outer):
        for j in range(call.middle):
            if call.op >= Op.SUM.value:
                _along_axes(call, out, a, b, c, (i, j, 0))
                continue
            if _are_simple(out, a, b, c):
                _apply_simply(call, out, a, b, c, (i, j, 0))
                continue
            for k in range(0, call.inner, LANES):
                at, count = (i, j, k), min(call.inner - k, LANES)
                x, y, z = _load(a, at, count), _load(b, at, count), _load(c, at, count)
                _store(out, at, count, _apply(call.op, x, y, z))


@kernel
def _are_simple(out: Operand, a: Operand, b: Operand, c: Operand) -> bool:
    """Say whether all are floats, and in the inner loop contiguous; or an input, constant."""
    are_floats = out.dtype == a.dtype == b.dtype == c.dtype == FLOAT32
    return are_floats and out.inner == 1 and max(a.inner, b.inner, c.inner) <= 1


def _inner_loop(apply: Callable[[int, Vector, Vector, Vector], Vector]) -> Callable[..., None]:
    @kernel
    def run(
        call: LoopCall, out: Operand, a: Operand, b: Operand, c: Operand, at: tuple[int, int, int]
    ) -> None:
        results = floats_at(out.address) + _offset(out, at)
        xs = floats_at(a.address) + _offset(a, at)
        ys, zs = floats_at(b.address) + _offset(b, at), floats_at(c.address) + _offset(c, at)
        x, y, z = _load(a, at, 1), _load(b, at, 1), _load(c, at, 1)
        for k in range(0, call.inner, LANES):
            count = call.inner - k
            if a.inner:
                x = load(xs + k, count)
            if b.inner:
                y = load(ys + k, count)
            if c.inner:
                z = load(zs + k, count)
            store(results + k, count, apply(call.op, x, y, z))

    return run


@kernel
def _apply_simply(
    call: LoopCall, out: Operand, a: Operand, b: Operand, c: Operand, at: tuple[int, int, int]
) -> None:
    """Do one inner loop, whose operands `_are_simple`, with little to decide for each vector."""
    if call.op <= Op.MULTIPLY.value or call.op == Op.LERP.value:
        _loop_of_arithmetic(call, out, a, b, c, at)
    else:
        _loop_of_any(call, out, a, b, c, at)


@kernel
def _offset(x: Operand, at: tuple[int, int, int]) -> int:
    return at[0] * x.outer + at[1] * x.middle + at[2] * x.inner


@kernel
def _get(x: Operand, offset: int) -> float:
    """Return an entry of floats or of booleans."""
    if x.dtype == FLOAT32:
        return float(floats_at(x.address)[offset])
    return 1.0 if bytes_at(x.address)[offset] else 0.0


@kernel
def _put(x: Operand, offset: int, value: float) -> None:
    if x.dtype == FLOAT32:
        floats_at(x.address)[offset] = value
    elif x.dtype == BOOL:
        bytes_at(x.address)[offset] = value != 0
    else:
        integers_at(x.address)[offset] = int(value) if abs(value) < 2.0**62 else -1


@kernel
def _load(x: Operand, at: tuple[int, int, int], count: int) -> Vector:
    offset = _offset(x, at)
    if x.inner == 0:
        return broadcast(_get(x, offset) if x.address else 0.0)
    if x.inner == 1 and x.dtype == FLOAT32:
        return load(floats_at(x.address) + offset, count)
    lanes = local_lanes()
    for lane in range(count):
        lanes[lane] = _get(x, offset + lane * x.inner)
    return load(lanes, count)


@kernel
def _store(x: Operand, at: tuple[int, int, int], count: int, values: Vector) -> None:
    offset = _offset(x, at)
    if x.inner == 1 and x.dtype == FLOAT32:
        store(floats_at(x.address) + offset, count, values)
        return
    lanes = local_lanes()
    store(lanes, LANES, values)
    for lane in range(count):
        _put(x, offset + lane * x.inner, lanes[lane])


@kernel
def _apply_arithmetic(op: int, a: Vector, b: Vector, c: Vector) -> Vector:
    """Do one of the commonest `Op`s. This is short enough for the compiler to put it in a loop."""
    if op == Op.COPY.value:
        return a
    if op == Op.ADD.value:
        return a + b
    if op == Op.SUBTRACT.value:
        return a - b
    if op == Op.MULTIPLY.value:
        return a * b
    # LERP, from the nearer end, so that both ends are exact.
    return if_less(absolute(c), broadcast(0.5), a + c * (b - a), b - (b - a) * (1.0 - c))


@kernel
def _apply(op: int, a: Vector, b: Vector, c: Vector) -> Vector:
    zero, one = broadcast(0.0), broadcast(1.0)
    if op <= Op.MULTIPLY.value or op == Op.LERP.value:
        return _apply_arithmetic(op, a, b, c)
    if op == Op.DIVIDE.value:
        return a / b
    if op == Op.MINIMUM.value:
        return minimum(a, b)
    if op == Op.MAXIMUM.value:
        return maximum(a, b)
    if op == Op.LESS.value:
        return if_less(a, b, one, zero)
    if op == Op.LESS_OR_EQUAL.value:
        return if_less(a, b, one, if_equal(a, b, one, zero))
    if op == Op.EQUAL.value:
        return if_equal(a, b, one, zero)
    if op == Op.NOT_EQUAL.value:
        return if_equal(a, b, zero, one)
    if op == Op.WHERE.value:
        return if_equal(a, zero, c, b)
    if op == Op.ABS.value:
        return absolute(a)
    if op == Op.SQRT.value:
        return sqrt(a)
    if op == Op.EXP.value:
        return exp(a)
    if op == Op.LOG.value:
        return log(a)
    if op == Op.LOG1P.value:  # The quotient makes up for the digits that the sum loses.
        added = a + 1.0
        return if_equal(added, one, a, log(added) * if_equal(added, a, one, a / (added - 1.0)))
    return tanh(a)


_loop_of_arithmetic = _inner_loop(_apply_arithmetic)
_loop_of_any = _inner_loop(_apply)


@kernel
def _along_axes(
    call: LoopCall, out: Operand, a: Operand, b: Operand, c: Operand, at: tuple[int, int, int]
) -> None:
    """Do one inner loop of an `Op` that has an axis: by vectors, where memory allows."""
    is_reduction = call.op <= Op.MAX.value and out.dtype == a.dtype == FLOAT32
    if is_reduction and call.axis_stride == 1 and call.axis_size >= LANES:
        for k in range(call.inner):
            row = floats_at(a.address) + _offset(a, (at[0], at[1], k))
            _put(out, _offset(out, (at[0], at[1], k)), _reduce_row(call.op, row, call.axis_size))
    elif is_reduction and a.inner == 1:
        for k in range(0, call.inner, LANES):
            count = min(call.inner - k, LANES)
            first = floats_at(a.address) + _offset(a, (at[0], at[1], k))
            results = _reduce_vectors(call.op, first, count, call.axis_size, call.axis_stride)
            _store(out, (at[0], at[1], k), count, results)
    else:
        for k in range(call.inner):
            _along_axis(call, out, a, b, c, (at[0], at[1], k))


@kernel
def _combine(op: int, a: Vector, b: Vector) -> Vector:
    if op == Op.SUM.value:
        return a + b
    return minimum(a, b) if op == Op.MIN.value else maximum(a, b)


@kernel
def _reduce_vectors(op: int, first: Pointer, count: int, size: int, stride: int) -> Vector:
    """Combine `size` vectors of `count` lanes, in runs, as a long float32 sum loses digits."""
    results = broadcast(0.0)
    for start in range(0, size, _RUN):
        run = load(first + start * stride, count)
        for index in range(start + 1, min(start + _RUN, size)):
            run = _combine(op, run, load(first + index * stride, count))
        results = _combine(op, results, run) if start else run
    return results


@kernel
def _reduce_row(op: int, row: Pointer, size: int) -> float:
    """Return the sum, the least or the most of at least `LANES` contiguous floats."""
    whole = size // LANES
    results = _reduce_vectors(op, row, LANES, whole, LANES)
    if op == Op.SUM.value:
        return float(total(results + load(row + whole * LANES, size - whole * LANES)))
    results = _combine(op, results, load(row + (size - LANES), LANES))  # This overlaps the others.
    return float(least(results) if op == Op.MIN.value else most(results))


@kernel
def _along_axis(
    call: LoopCall, out: Operand, a: Operand, b: Operand, c: Operand, at: tuple[int, int, int]
) -> None:
    op, stride = call.op, call.axis_stride
    source, place = _offset(a, at), _offset(out, at)
    if op >= Op.GATHER.value:
        index = integers_at(b.address)[_offset(b, at)]
        if not 0 <= index < call.axis_size:
            _put(out, place, math.nan)
            _put(c, 0, 1.0)
        elif op == Op.GATHER.value:
            _put(out, place, _get(a, source + index * stride))
        else:
            place += index * stride
            before = _get(out, place) if op == Op.SCATTER_ADD.value else 0.0
            _put(out, place, before + _get(a, source))
        return
    result, best = _get(a, source), 0
    seeks_least = op == Op.MIN.value or op == Op.ARGMIN.value
    for index in range(1, call.axis_size):
        value = _get(a, source + index * stride)
        if op == Op.SUM.value:
            result += value
        elif not (math.isnan(result) or (value >= result if seeks_least else value <= result)):
            result, best = value, index
    _put(out, place, best if op >= Op.ARGMIN.value else result)
