"""The forward and backward passes of a GRU or an LSTM through time.

Each of the `_*_forward` and `_*_backward` functions does one vector of one stream's row. Its
pointers are to that vector in the first gate or part, and the others are `size` further each.
"""

from asyncrl.engine.kernels.activations import sigmoid, tanh
from asyncrl.engine.kernels.products import Matrix, matrix, multiply_packed, pack, transposed
from asyncrl.engine.kernels.vectors import (
    LANES,
    Pointer,
    broadcast,
    bytes_at,
    floats_at,
    kernel,
    load,
    reader,
    store,
)
from asyncrl.engine.layout import RecurrentCall

_read_call = reader(RecurrentCall)
_SAVED = 5


@kernel
def _lstm_forward(
    size: int, n: int, x: Pointer, h: Pointer, before: Pointer, after: Pointer, saved: Pointer
) -> None:
    """`x` is the inputs' share of the gates, `h` is the state's, and `n` counts the lanes."""
    input_gate = sigmoid(load(x, n) + load(h, n))
    forget_gate = sigmoid(load(x + size, n) + load(h + size, n))
    output_gate = sigmoid(load(x + 2 * size, n) + load(h + 2 * size, n))
    content = tanh(load(x + 3 * size, n) + load(h + 3 * size, n))
    cell = forget_gate * load(before + size, n) + input_gate * content
    squashed = tanh(cell)
    store(after, n, output_gate * squashed)
    store(after + size, n, cell)
    store(saved, n, input_gate)
    store(saved + size, n, forget_gate)
    store(saved + 2 * size, n, output_gate)
    store(saved + 3 * size, n, content)
    store(saved + 4 * size, n, squashed)


@kernel
def _lstm_backward(
    size: int, n: int, of_x: Pointer, carried: Pointer, before: Pointer, saved: Pointer
) -> None:
    """Turn `carried` from the gradient of the next state into the direct part of this one's."""
    input_gate, forget_gate = load(saved, n), load(saved + size, n)
    output_gate, content = load(saved + 2 * size, n), load(saved + 3 * size, n)
    squashed = load(saved + 4 * size, n)
    of_output = load(carried, n)
    of_cell = load(carried + size, n) + of_output * output_gate * (1.0 - squashed * squashed)
    store(of_x, n, of_cell * content * input_gate * (1.0 - input_gate))
    store(of_x + size, n, of_cell * load(before + size, n) * forget_gate * (1.0 - forget_gate))
    store(of_x + 2 * size, n, of_output * squashed * output_gate * (1.0 - output_gate))
    store(of_x + 3 * size, n, of_cell * input_gate * (1.0 - content * content))
    store(carried, n, broadcast(0.0))
    store(carried + size, n, of_cell * forget_gate)


@kernel
def _gru_forward(
    size: int, n: int, x: Pointer, h: Pointer, before: Pointer, after: Pointer, saved: Pointer
) -> None:
    reset_gate = sigmoid(load(x, n) + load(h, n))
    update_gate = sigmoid(load(x + size, n) + load(h + size, n))
    recalled = load(h + 2 * size, n)
    proposal = tanh(load(x + 2 * size, n) + reset_gate * recalled)
    store(after, n, proposal + update_gate * (load(before, n) - proposal))
    store(saved, n, reset_gate)
    store(saved + size, n, update_gate)
    store(saved + 2 * size, n, proposal)
    store(saved + 3 * size, n, recalled)


@kernel
def _gru_backward(
    size: int,
    n: int,
    of_x: Pointer,
    of_h: Pointer,
    carried: Pointer,
    before: Pointer,
    saved: Pointer,
) -> None:
    reset_gate, update_gate = load(saved, n), load(saved + size, n)
    proposal, recalled = load(saved + 2 * size, n), load(saved + 3 * size, n)
    of_output = load(carried, n)
    of_proposal = of_output * (1.0 - update_gate) * (1.0 - proposal * proposal)
    of_reset = of_proposal * recalled * reset_gate * (1.0 - reset_gate)
    of_update = of_output * (load(before, n) - proposal) * update_gate * (1.0 - update_gate)
    store(of_x, n, of_reset)
    store(of_x + size, n, of_update)
    store(of_x + 2 * size, n, of_proposal)
    store(of_h, n, of_reset)
    store(of_h + size, n, of_update)
    store(of_h + 2 * size, n, of_proposal * reset_gate)
    store(carried, n, of_output * update_gate)


@kernel
def _clear(data: Pointer, size: int) -> None:
    for i in range(0, size, LANES):
        store(data + i, size - i, broadcast(0.0))


def recurrent_forward(arguments: Pointer) -> None:
    """Fill in `states` from its first row on, and `outputs` and `saved`."""
    call = _read_call(arguments)
    size, count = call.size, call.stop - call.start
    gates = size * (4 if call.is_lstm else 3)
    width = size * (2 if call.is_lstm else 1)
    packed = floats_at(call.scratch)
    recalled = matrix(packed + call.scratch_size, count, gates)
    pack(matrix(floats_at(call.weight), size, gates), packed)
    for time in range(call.length):
        first = time * call.streams + call.start
        states = floats_at(call.states) + first * width
        for stream in range(count):
            if bytes_at(call.is_first)[first + stream]:
                _clear(states + stream * width, width)
        multiply_packed(recalled, Matrix(states, count, size, width, 1), packed, False)
        for stream in range(count):
            row = first + stream
            for i in range(0, size, LANES):
                x = floats_at(call.projected) + row * gates + i
                h = recalled.data + stream * gates + i
                before = states + stream * width + i
                after = before + call.streams * width
                saved = floats_at(call.saved) + row * _SAVED * size + i
                if call.is_lstm:
                    _lstm_forward(size, size - i, x, h, before, after, saved)
                else:
                    _gru_forward(size, size - i, x, h, before, after, saved)
                store(floats_at(call.outputs) + row * size + i, size - i, load(after, size - i))


def recurrent_backward(arguments: Pointer) -> None:
    """Fill in the gradients. For an LSTM, `recalled_gradient` is `projected_gradient` itself."""
    call = _read_call(arguments)
    size, count = call.size, call.stop - call.start
    gates = size * (4 if call.is_lstm else 3)
    width = size * (2 if call.is_lstm else 1)
    packed = floats_at(call.scratch)
    of_states = Matrix(floats_at(call.carried) + call.start * width, count, size, width, 1)
    pack(transposed(matrix(floats_at(call.weight), size, gates)), packed)
    for time in range(call.length - 1, -1, -1):
        first = time * call.streams + call.start
        of_recalled = matrix(floats_at(call.recalled_gradient) + first * gates, count, gates)
        for stream in range(count):
            row = first + stream
            for i in range(0, size, LANES):
                n = size - i
                carried = of_states.data + stream * width + i
                of_output = load(floats_at(call.output_gradient) + row * size + i, n)
                store(carried, n, load(carried, n) + of_output)
                of_x = floats_at(call.projected_gradient) + row * gates + i
                before = floats_at(call.states) + row * width + i
                saved = floats_at(call.saved) + row * _SAVED * size + i
                if call.is_lstm:
                    _lstm_backward(size, n, of_x, carried, before, saved)
                else:
                    of_h = of_recalled.data + stream * gates + i
                    _gru_backward(size, n, of_x, of_h, carried, before, saved)
        multiply_packed(of_states, of_recalled, packed, True)
        for stream in range(count):
            if bytes_at(call.is_first)[first + stream]:
                _clear(of_states.data + stream * width, width)
