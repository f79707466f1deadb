"""Batch normalisation (Ioffe and Szegedy, 2015) and layer normalisation (Ba et al., 2016)."""

import math

from asyncrl.engine.kernels.activations import activate, before_activation
from asyncrl.engine.kernels.vectors import (
    LANES,
    Pointer,
    Vector,
    broadcast,
    floats_at,
    kernel,
    load,
    reader,
    sqrt,
    store,
    total,
)
from asyncrl.engine.layout import NORM_EPSILON, NormCall

_read_call = reader(NormCall)


def normalize_forward(arguments: Pointer) -> None:
    """Fill in `y`, `mean` and `variance`."""
    call = _read_call(arguments)
    for network in range(call.networks):
        if call.is_batch:
            for column in range(0, call.size, LANES):
                _columns_forward(call, network, column)
        else:
            for row in range(call.rows):
                _row_forward(call, network, row)


def normalize_backward(arguments: Pointer) -> None:
    """Fill in the gradients of `x`, `scale` and `shift`."""
    call = _read_call(arguments)
    for network in range(call.networks):
        if call.is_batch:
            for column in range(0, call.size, LANES):
                _columns_backward(call, network, column)
        else:
            for row in range(call.rows):
                _row_backward(call, network, row)


@kernel
def _write_output(call: NormCall, at: int, unit: int, count: int, standard: Vector) -> None:
    """Scale, shift and activate. `at` is an entry's place in `x`, and `unit` is in `scale`."""
    scale, shift = (
        load(floats_at(call.scale) + unit, count),
        load(floats_at(call.shift) + unit, count),
    )
    store(floats_at(call.y) + at, count, activate(standard * scale + shift, call.activation))


@kernel
def _before_activation(call: NormCall, at: int, count: int) -> Vector:
    gradient = load(floats_at(call.y_gradient) + at, count)
    return before_activation(gradient, load(floats_at(call.y) + at, count), call.activation)


@kernel
def _columns_forward(call: NormCall, network: int, column: int) -> None:
    x, count = floats_at(call.x), call.size - column
    unit, first = network * call.size + column, network * call.rows * call.size + column
    mean = variance = broadcast(0.0)
    for row in range(call.rows):
        at = first + row * call.size
        mean = mean + load(x + at, count)
    mean = mean / call.rows
    for row in range(call.rows):
        at = first + row * call.size
        centred = load(x + at, count) - mean
        variance = variance + centred * centred
    variance = variance / call.rows
    store(floats_at(call.mean) + unit, count, mean)
    store(floats_at(call.variance) + unit, count, variance)
    inverse = 1.0 / sqrt(variance + NORM_EPSILON)
    for row in range(call.rows):
        at = first + row * call.size
        _write_output(call, at, unit, count, (load(x + at, count) - mean) * inverse)


@kernel
def _columns_backward(call: NormCall, network: int, column: int) -> None:
    x, count = floats_at(call.x), call.size - column
    unit, first = network * call.size + column, network * call.rows * call.size + column
    mean = load(floats_at(call.mean) + unit, count)
    inverse = 1.0 / sqrt(load(floats_at(call.variance) + unit, count) + NORM_EPSILON)
    of_scale = of_shift = broadcast(0.0)
    for row in range(call.rows):
        at = first + row * call.size
        gradient = _before_activation(call, at, count)
        of_scale = of_scale + gradient * (load(x + at, count) - mean) * inverse
        of_shift = of_shift + gradient
    store(floats_at(call.scale_gradient) + unit, count, of_scale)
    store(floats_at(call.shift_gradient) + unit, count, of_shift)
    factor = load(floats_at(call.scale) + unit, count) * inverse
    for row in range(call.rows):
        at = first + row * call.size
        standard = (load(x + at, count) - mean) * inverse
        through_statistics = (of_shift + standard * of_scale) * (1.0 / call.rows)
        gradient = _before_activation(call, at, count) - through_statistics
        store(floats_at(call.x_gradient) + at, count, gradient * factor)


@kernel
def _row_forward(call: NormCall, network: int, row: int) -> None:
    size, place = call.size, network * call.rows + row
    x, y = floats_at(call.x) + place * size, floats_at(call.y) + place * size
    sums = squares = broadcast(0.0)
    for i in range(0, size, LANES):
        sums = sums + load(x + i, size - i)
    mean = total(sums) / size
    for i in range(0, size, LANES):
        store(y + i, size - i, load(x + i, size - i) - mean)
        centred = load(y + i, size - i)  # Read back, so that lanes past the end are zero.
        squares = squares + centred * centred
    variance = total(squares) / size
    floats_at(call.mean)[place] = mean
    floats_at(call.variance)[place] = variance
    inverse = 1.0 / math.sqrt(variance + NORM_EPSILON)
    for i in range(0, size, LANES):
        standard = load(y + i, size - i) * inverse
        _write_output(call, place * size + i, network * size + i, size - i, standard)


@kernel
def _row_backward(call: NormCall, network: int, row: int) -> None:
    size, place = call.size, network * call.rows + row
    x, of_x = floats_at(call.x) + place * size, floats_at(call.x_gradient) + place * size
    mean = floats_at(call.mean)[place]
    inverse = 1.0 / math.sqrt(floats_at(call.variance)[place] + NORM_EPSILON)
    sums = products = broadcast(0.0)
    for i in range(0, size, LANES):
        count, unit = size - i, network * size + i
        gradient = _before_activation(call, place * size + i, count)
        standard = (load(x + i, count) - mean) * inverse
        of_scale = floats_at(call.scale_gradient) + unit
        of_shift = floats_at(call.shift_gradient) + unit
        store(of_scale, count, load(of_scale, count) + gradient * standard)
        store(of_shift, count, load(of_shift, count) + gradient)
        of_standard = gradient * load(floats_at(call.scale) + unit, count)
        store(of_x + i, count, of_standard)
        sums = sums + of_standard
        products = products + of_standard * standard
    of_mean, of_spread = total(sums) / size, total(products) / size
    for i in range(0, size, LANES):
        standard = (load(x + i, size - i) - mean) * inverse
        gradient = load(of_x + i, size - i) - of_mean - standard * of_spread
        store(of_x + i, size - i, gradient * inverse)
