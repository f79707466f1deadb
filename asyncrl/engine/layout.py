"""The arguments of the kernels. Each is packed as 64-bit integers; arrays go by their addresses.

Every array is of contiguous float32, unless its field says otherwise.
"""

from enum import IntEnum, auto
from typing import NamedTuple

IDENTITY, TANH, RELU, ELU = range(4)
ACTIVATIONS = {"tanh": TANH, "relu": RELU, "elu": ELU}
BLOCK_ROWS = 256
"""So many rows go through all the dense layers before the next do, to stay in the CPU's cache."""
PADDING = 64
"""A packed matrix fits in its shape with both sides rounded up to a multiple of this."""


class DenseCall(NamedTuple):
    """Rows `start` to `stop` of a pass through some networks of one shape. `Layer`s follow it."""

    layers: int
    networks: int
    rows: int
    start: int
    stop: int
    shares_x: int
    x: int  # [rows, inputs] if that is so, or else [networks, rows, inputs].
    output_gradient: int  # [networks, rows, outputs]
    x_gradient: int  # Or 0, if it is not wanted.
    scratch: int  # Four arrays of `scratch_size`.
    scratch_size: int


class Layer(NamedTuple):
    """A linear layer and its activation."""

    inputs: int
    outputs: int
    is_inputs_first: int  # The weight is [networks, inputs, outputs]; or else the other way about.
    activation: int
    in_bfloat16: int
    weight: int
    bias: int  # [networks, outputs]
    values: int  # [networks, rows, outputs]: what it gives.
    weight_gradient: int  # Of these rows alone. Or 0, if neither this nor the next is wanted.
    bias_gradient: int


NORM_EPSILON = 1e-5


class NormCall(NamedTuple):
    """Batch or layer normalisation, and then an activation, for some networks."""

    is_batch: int
    activation: int
    networks: int
    rows: int
    size: int
    x: int  # [networks, rows, size]
    y: int
    scale: int  # [networks, size]
    shift: int
    mean: int  # [networks, size] for a batch, or else [networks, rows].
    variance: int
    x_gradient: int = 0
    y_gradient: int = 0
    scale_gradient: int = 0  # It begins as zeros, as does the next.
    shift_gradient: int = 0


class RecurrentCall(NamedTuple):
    """Streams `start` to `stop` of a pass through a GRU or an LSTM."""

    is_lstm: int
    size: int
    length: int
    streams: int
    start: int
    stop: int
    weight: int  # [size, gates]
    is_first: int  # [length, streams], in bytes.
    projected: int  # [length, streams, gates]: the inputs' share of the gates.
    states: int  # [length + 1, streams, state]: before each row, and after any clearing.
    outputs: int  # [length, streams, size]
    saved: int  # [length, streams, 5, size]: what the backward pass needs of the gates.
    output_gradient: int
    projected_gradient: int
    recalled_gradient: int  # [length, streams, gates]: of the state's product with the weight.
    carried: int  # [streams, state]: the state's gradient, from zero to that of the first state.
    scratch: int  # For the packed weight, and then [streams, gates].
    scratch_size: int  # Of the first of those.


class AdamCall(NamedTuple):
    """One step of Adam, with clipping."""

    size: int
    parameters: int
    gradient: int
    momentum: int
    second_moment: int
    steps: int  # One number, as are the next two.
    loss: int
    lr: int
    constants: int  # Four numbers: the two betas, epsilon, and the longest norm.
    results: int  # Three: the loss, or NaN if the step is skipped; the norm; and 1 or 0 for taken.


class ProductCall(NamedTuple):
    """`out = a @ b`, or `+=`. Strides count entries, and one of `b`'s is 1."""

    adds: int
    rows: int
    depth: int
    columns: int
    out: int
    a: int
    a_row_stride: int
    a_column_stride: int
    b: int
    b_row_stride: int
    b_column_stride: int
    scratch: int  # For `b`, packed.


class Op(IntEnum):
    """What a `LoopCall` does. Its operands are `out`, `a`, `b` and `c`."""

    # Entry by entry, in float32. A comparison gives 1 or 0.
    COPY = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    LESS = auto()
    LESS_OR_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    WHERE = auto()  # b if a else c
    LERP = auto()  # a + c * (b - a)
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    LOG1P = auto()
    TANH = auto()
    # Over the axis of `a`.
    SUM = auto()
    MIN = auto()
    MAX = auto()
    ARGMIN = auto()
    ARGMAX = auto()
    # With `b` as the index into the axis. One that is out of range gives a NaN, and sets `c` to 1.
    GATHER = auto()  # The axis is of `a`.
    SCATTER = auto()  # In this and the next, it is of `out`.
    SCATTER_ADD = auto()


FLOAT32, BOOL, INT64 = range(3)


class LoopCall(NamedTuple):
    """An `Op` for each index of three nested loops. Four `Operand`s follow it."""

    op: int
    outer: int
    middle: int
    inner: int
    axis_size: int
    axis_stride: int


class Operand(NamedTuple):
    """An array of one of the dtypes above, with its stride in entries for each loop."""

    address: int
    dtype: int
    outer: int
    middle: int
    inner: int


NEGLIGIBLE = 1e-25
"""Adam's averages under this become 0. An idle unit's would be subnormal, and slow a CPU badly."""


class HelperSlot(NamedTuple):
    """What a helper thread shares with the thread that it helps."""

    acquire: int  # CPython's two functions for its own kind of lock, which need no GIL.
    release: int
    offered: int  # Two such locks.
    done: int
    entry: int  # The part that is on offer.
    arguments: int


class SharedCall(NamedTuple):
    """A kernel and the arguments of its caller's own part. `SharedPart`s follow it."""

    entry: int
    arguments: int
    parts: int


class SharedPart(NamedTuple):
    """A further part, and the `HelperSlot` in which it is offered."""

    slot: int
    arguments: int
