"""The forward and backward passes of a stack of dense layers."""

from asyncrl.engine.kernels.activations import activate, before_activation
from asyncrl.engine.kernels.bfloat16 import multiply_in_bfloat16
from asyncrl.engine.kernels.products import Matrix, matrix, multiply_packed, pack, transposed
from asyncrl.engine.kernels.vectors import (
    LANES,
    TARGET,
    Pointer,
    floats_at,
    kernel,
    load,
    reader,
    store,
)
from asyncrl.engine.layout import BLOCK_ROWS, DenseCall, Layer

_read_call = reader(DenseCall)
_read_layer = reader(Layer)
_CALL_SIZE = len(DenseCall._fields)
_LAYER_SIZE = len(Layer._fields)


@kernel
def _multiply_in_float32(
    out: Matrix, a: Matrix, b: Matrix, adds: bool, left: Pointer, right: Pointer
) -> None:
    pack(b, right)
    multiply_packed(out, a, right, adds)


_multiply_fast = _multiply_in_float32 if TARGET.bfloat16 == "none" else multiply_in_bfloat16


@kernel
def _multiply(call: DenseCall, layer: Layer, out: Matrix, a: Matrix, b: Matrix, adds: bool) -> None:
    left = floats_at(call.scratch)
    if layer.in_bfloat16:
        _multiply_fast(out, a, b, adds, left, left + call.scratch_size)
    else:
        _multiply_in_float32(out, a, b, adds, left, left + call.scratch_size)


@kernel
def _weight(layer: Layer, address: int, network: int) -> Matrix:
    """Return one network's weight, or its gradient, as [inputs, outputs]."""
    data = floats_at(address) + network * layer.inputs * layer.outputs
    if layer.is_inputs_first:
        return matrix(data, layer.inputs, layer.outputs)
    return transposed(matrix(data, layer.outputs, layer.inputs))


@kernel
def _block(call: DenseCall, address: int, network: int, start: int, columns: int) -> Matrix:
    """Return the block that begins at row `start`, of an array [networks, rows, columns]."""
    data = floats_at(address) + (network * call.rows + start) * columns
    return matrix(data, min(call.stop - start, BLOCK_ROWS), columns)


def dense_forward(arguments: Pointer) -> None:
    """Fill in each layer's `values`."""
    call = _read_call(arguments)
    for network in range(call.networks):
        of_x = 0 if call.shares_x else network
        for start in range(call.start, call.stop, BLOCK_ROWS):
            x = _block(call, call.x, of_x, start, _read_layer(arguments + _CALL_SIZE).inputs)
            for number in range(call.layers):
                layer = _read_layer(arguments + _CALL_SIZE + number * _LAYER_SIZE)
                y = _block(call, layer.values, network, start, layer.outputs)
                _multiply(call, layer, y, x, _weight(layer, layer.weight, network), False)
                bias = floats_at(layer.bias) + network * layer.outputs
                for row in range(y.rows):
                    for column in range(0, y.columns, LANES):
                        at, count = y.data + row * y.columns + column, y.columns - column
                        summed = load(at, count) + load(bias + column, count)
                        store(at, count, activate(summed, layer.activation))
                x = y


@kernel
def _through_activation(
    layer: Layer, network: int, y: Matrix, gradient: Matrix, out: Matrix, adds: bool
) -> None:
    """Write the gradient of a layer's sums to `out`, and its total to the bias's gradient."""
    bias_gradient = floats_at(layer.bias_gradient) + network * layer.outputs
    for row in range(y.rows):
        for column in range(0, y.columns, LANES):
            at, count = row * y.columns + column, y.columns - column
            of_output = load(gradient.data + at, count)
            of_sum = before_activation(of_output, load(y.data + at, count), layer.activation)
            store(out.data + at, count, of_sum)
            if layer.bias_gradient:
                before = load(bias_gradient + column, count if adds or row else 0)
                store(bias_gradient + column, count, before + of_sum)


def dense_backward(arguments: Pointer) -> None:
    """Fill in the gradients that are wanted, given the `values` of a forward pass."""
    call = _read_call(arguments)
    layers = arguments + _CALL_SIZE
    outputs = _read_layer(layers + (call.layers - 1) * _LAYER_SIZE).outputs
    for network in range(call.networks):
        of_x = 0 if call.shares_x else network
        for start in range(call.start, call.stop, BLOCK_ROWS):
            adds = start > call.start
            gradient = _block(call, call.output_gradient, network, start, outputs)
            own = floats_at(call.scratch) + 2 * call.scratch_size
            spare = own + call.scratch_size
            for number in range(call.layers - 1, -1, -1):
                layer = _read_layer(layers + number * _LAYER_SIZE)
                y = _block(call, layer.values, network, start, layer.outputs)
                of_sums = matrix(own, y.rows, y.columns)
                _through_activation(layer, network, y, gradient, of_sums, adds)

                x = _block(call, call.x, of_x, start, layer.inputs)
                if number:
                    below = _read_layer(layers + (number - 1) * _LAYER_SIZE)
                    x = _block(call, below.values, network, start, layer.inputs)
                if layer.weight_gradient:
                    out = _weight(layer, layer.weight_gradient, network)
                    if layer.is_inputs_first:
                        _multiply(call, layer, out, transposed(x), of_sums, adds)
                    else:
                        _multiply(call, layer, transposed(out), transposed(of_sums), x, adds)

                weight = transposed(_weight(layer, layer.weight, network))
                if number:
                    gradient = matrix(spare, y.rows, layer.inputs)
                    _multiply(call, layer, gradient, of_sums, weight, False)
                    own, spare = spare, own
                elif call.x_gradient:
                    out = _block(call, call.x_gradient, of_x, start, layer.inputs)
                    _multiply(call, layer, out, of_sums, weight, network > of_x)
