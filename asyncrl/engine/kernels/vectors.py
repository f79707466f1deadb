"""SIMD vectors and pointers for Numba, which has neither.

A vector has a fixed number of float32 lanes. LLVM spreads it over the registers that the CPU has.
Vectors take `+`, `-`, `*` and `/`, with each other and with numbers. A pointer takes `+`.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, register_model

from asyncrl.engine.target import Target

TARGET = Target.from_environment()
LANES = 16
OPTIONS = {"error_model": "numpy", "_nrt": False}  # So a kernel neither raises nor allocates.

Vector: TypeAlias = Any
Pointer: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
POINTER = types.CPointer(types.float32)
_POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD

# Numba's decorators, with the types that it doesn't give them.
type_callable: Callable[..., Callable[[Any], None]] = extending.type_callable
lower_builtin: Callable[..., Callable[[Any], Any]] = extending.lower_builtin


def kernel(function: Function) -> Function:
    """Compile a function that kernels call."""
    compiled: Function = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function)
    return compiled


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for a vector."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.lanes))


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make something for kernels to call, from a function that builds its LLVM instructions.

    That function takes a builder, and a value of each of the Numba types in `parameters`.
    """

    def decorate(build: Callable[..., Any]) -> Any:
        def declared(*arguments: Any) -> None:
            raise NotImplementedError("only a kernel can call this")

        def typer(*given: Any) -> Any:
            return result(*parameters)

        # Numba reads a signature, which must have no `*`.
        names = [inspect.Parameter(f"x{n}", _POSITIONAL) for n in range(len(parameters))]
        typer.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
        type_callable(declared)(lambda context: typer)

        @lower_builtin(declared, *parameters)
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return build(builder, *values) or context.get_dummy_value()

        return declared

    return decorate


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Call one of LLVM's intrinsic functions."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    """Pick `lanes` from those of `a` followed by those of `b`."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT32, len(lanes)), lanes))


def _repeat(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    return shuffle(builder, builder.insert_element(empty, value, INT32(0)), empty, [0] * lanes)


def vector_at(builder: Any, pointer: Any, lanes: int = LANES) -> Any:
    """Return `pointer` as one to a vector."""
    return builder.bitcast(pointer, ir.VectorType(FLOAT, lanes).as_pointer())


def accessors(lanes: int) -> tuple[Any, Any, Any]:
    """Return `broadcast(number)`, `load(pointer, count)` and `store(pointer, count, vector)`.

    The last two touch only the first `count` lanes, or all if it is more. The rest load as zero.
    """
    vector, llvm_vector = VectorType(lanes), ir.VectorType(FLOAT, lanes)

    def mask(builder: Any, count: Any) -> Any:
        numbers = ir.Constant(ir.VectorType(INT32, lanes), list(range(lanes)))
        counts = _repeat(builder, builder.trunc(count, INT32), lanes)
        return builder.icmp_signed("<", numbers, counts)

    @instruction(vector, types.float32)
    def broadcast(builder: Any, number: Any) -> Any:
        return _repeat(builder, number, lanes)

    @instruction(vector, POINTER, types.int64)
    def load(builder: Any, pointer: Any, count: Any) -> Any:
        address = vector_at(builder, pointer, lanes)
        result = cgutils.alloca_once(builder, llvm_vector)
        with builder.if_else(builder.icmp_signed(">=", count, INT64(lanes)), True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=4), result)
            with part:
                values = address, INT32(4), mask(builder, count), llvm_vector(None)
                name = f"llvm.masked.load.v{lanes}f32.p0"
                builder.store(call_llvm(builder, name, llvm_vector, *values), result)
        return builder.load(result)

    @instruction(types.void, POINTER, types.int64, vector)
    def store(builder: Any, pointer: Any, count: Any, value: Any) -> None:
        address = vector_at(builder, pointer, lanes)
        with builder.if_else(builder.icmp_signed(">=", count, INT64(lanes)), True) as (whole, part):
            with whole:
                builder.store(value, address, align=4)
            with part:
                values = value, address, INT32(4), mask(builder, count)
                call_llvm(builder, f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), *values)

    return broadcast, load, store


VECTOR = VectorType(LANES)
broadcast, load, store = accessors(LANES)


def _define_arithmetic(function: Any, method: str) -> None:
    @type_callable(function)
    def infer(context: Any) -> Any:
        def typer(a: Any, b: Any) -> Any:
            return next((x for x in (a, b) if isinstance(x, VectorType)), None)

        return typer

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    @lower_builtin(function, types.Number, VectorType)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = []
        for value, kind in zip(values, signature.args, strict=True):
            if not isinstance(kind, VectorType):
                number = context.cast(builder, value, kind, types.float32)
                value = _repeat(builder, number, signature.return_type.lanes)
            operands.append(value)
        return getattr(builder, method)(*operands, flags=["contract"])  # So they may be fused.


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


@type_callable(operator.add)
def _infer_offset(context: Any) -> Any:
    def typer(pointer: Any, offset: Any) -> Any:
        is_offset = isinstance(pointer, types.CPointer) and isinstance(offset, types.Integer)
        return pointer if is_offset else None

    return typer


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _lower_offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@instruction(POINTER, types.int64)
def floats_at(builder: Any, address: Any) -> Any:
    """Return a pointer to the float32 numbers at `address`."""
    return builder.inttoptr(address, FLOAT.as_pointer())


@instruction(types.CPointer(types.uint8), types.int64)
def bytes_at(builder: Any, address: Any) -> Any:
    """Return a pointer to the bytes at `address`."""
    return builder.inttoptr(address, ir.IntType(8).as_pointer())


@instruction(types.CPointer(types.int64), types.int64)
def integers_at(builder: Any, address: Any) -> Any:
    """Return a pointer to the 64-bit integers at `address`."""
    return builder.inttoptr(address, INT64.as_pointer())


@instruction(POINTER)
def local_lanes(builder: Any) -> Any:
    """Return a pointer to one vector's room, on the calling kernel's stack."""
    return cgutils.alloca_once(builder, FLOAT, size=LANES)


@instruction(types.void, types.int64, types.int64)
def call_entry(builder: Any, entry: Any, arguments: Any) -> None:
    """Call the entry at one address, with the arguments at another."""
    kind = ir.FunctionType(ir.VoidType(), [INT64])
    builder.call(builder.inttoptr(entry, kind.as_pointer()), [arguments])


@instruction(types.int32, types.int64, types.int64, types.int32)
def call_lock(builder: Any, function: Any, lock: Any, waits: Any) -> Any:
    """Call CPython's function that acquires or releases `lock`.

    A release takes no second argument and returns nothing, which C's calling conventions allow.
    """
    kind = ir.FunctionType(INT32, [INT64, INT32])
    return builder.call(builder.inttoptr(function, kind.as_pointer()), [lock, waits])


def reader(kind: Any) -> Any:
    """Return a function that reads a named tuple of `layout.py` from a pointer to its integers."""
    count = len(kind._fields)

    @instruction(types.NamedUniTuple(types.int64, count, kind), types.CPointer(types.int64))
    def read(builder: Any, pointer: Any) -> Any:
        array = builder.bitcast(pointer, ir.ArrayType(INT64, count).as_pointer())
        return builder.load(array, align=1)

    return read


@instruction(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where `a < b`, which no NaN is, and `otherwise` in the rest."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_equal(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """As `if_less`, for `a == b`."""
    return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)


def _lane_by_lane(name: str, count: int = 1) -> Any:
    """Return LLVM's function of that name, for `count` vectors."""

    @instruction(VECTOR, *[VECTOR] * count)
    def apply(builder: Any, *vectors: Any) -> Any:
        return call_llvm(builder, f"llvm.{name}.v{LANES}f32", vectors[0].type, *vectors)

    return apply


absolute, sqrt, log = map(_lane_by_lane, ("fabs", "sqrt", "log"))
minimum, maximum = _lane_by_lane("minimum", 2), _lane_by_lane("maximum", 2)  # They keep a NaN.


def _across_lanes(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Return what reduces a vector to one number, given a builder of the step for two halves."""

    @instruction(types.float32, VECTOR)
    def reduce(builder: Any, x: Any) -> Any:
        while x.type.count > 1:
            lanes = list(range(x.type.count))
            halves = lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :]
            x = combine(builder, *(shuffle(builder, x, x, half) for half in halves))
        return builder.extract_element(x, INT32(0))

    return reduce


def _extreme(name: str, builder: Any, a: Any, b: Any) -> Any:
    return call_llvm(builder, f"llvm.{name}.v{a.type.count}f32", a.type, a, b)


total = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
least = _across_lanes(partial(_extreme, "minimum"))
most = _across_lanes(partial(_extreme, "maximum"))


@instruction(VECTOR, VECTOR)
def as_exponent(builder: Any, x: Any) -> Any:
    """Shift the lowest bits of each lane to where a float32 has its exponent."""
    integers = ir.VectorType(INT32, LANES)
    shifted = builder.shl(builder.bitcast(x, integers), ir.Constant(integers, [23] * LANES))
    return builder.bitcast(shifted, x.type)


@instruction(types.void, POINTER, types.int64)
def transpose_tile(builder: Any, tile: Any, stride: Any) -> None:
    """Transpose `LANES` rows of `LANES` entries in place. Rows are `stride` entries apart."""
    offsets = [builder.mul(stride, INT64(row)) for row in range(LANES)]
    addresses = [vector_at(builder, builder.gep(tile, [offset])) for offset in offsets]
    rows = [builder.load(address, align=4) for address in addresses]
    half = LANES // 2
    interleaved = [lane + side for lane in range(LANES) for side in (0, LANES)]
    for _ in range(LANES.bit_length() - 1):  # So many perfect shuffles make a transposition.
        rows = [
            shuffle(builder, rows[row], rows[row + half], lanes)
            for row in range(half)
            for lanes in (interleaved[:LANES], interleaved[LANES:])
        ]
    for row, address in zip(rows, addresses, strict=True):
        builder.store(row, address, align=4)
