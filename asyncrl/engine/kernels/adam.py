"""Adam (Kingma and Ba, 2015), with the gradient's norm and its clipping, in two passes."""

import math

from asyncrl.engine.kernels.vectors import (
    LANES,
    Pointer,
    absolute,
    broadcast,
    floats_at,
    if_less,
    load,
    reader,
    sqrt,
    store,
    total,
)
from asyncrl.engine.layout import NEGLIGIBLE, AdamCall

_read_call = reader(AdamCall)
_RUN = 1 << 10  # Squares that are summed in float32, before their sum joins the whole in float64.


def adam_step(arguments: Pointer) -> None:
    """Take one step, unless the loss or the gradient's norm is not finite."""
    call = _read_call(arguments)
    gradient = floats_at(call.gradient)
    squares = 0.0
    for start in range(0, call.size, _RUN):
        sums = broadcast(0.0)
        for i in range(start, min(start + _RUN, call.size), LANES):
            entries = load(gradient + i, call.size - i)
            sums = sums + entries * entries
        squares += total(sums)
    norm = math.sqrt(squares)
    loss = floats_at(call.loss)[0]
    results = floats_at(call.results)
    results[1] = norm
    is_finite = math.isfinite(loss) and math.isfinite(results[1])
    results[0] = loss if is_finite else math.nan
    results[2] = is_finite
    if not is_finite:
        return

    steps = floats_at(call.steps)
    steps[0] += 1
    constants = floats_at(call.constants)
    beta1, beta2, max_norm = constants[0], constants[1], constants[3]
    lr = floats_at(call.lr)[0]
    unbiased = math.sqrt(1 - math.pow(beta2 * 1.0, steps[0] * 1.0))
    step_size = broadcast(lr * unbiased / (1 - math.pow(beta1 * 1.0, steps[0] * 1.0)))
    epsilon = broadcast(constants[2] * unbiased)
    clipping = broadcast(max_norm / norm if norm > max_norm else 1.0)
    zero, negligible = broadcast(0.0), broadcast(NEGLIGIBLE)
    for i in range(0, call.size, LANES):
        count = call.size - i
        entries = load(gradient + i, count) * clipping
        at = floats_at(call.momentum) + i
        momentum = load(at, count) * beta1 + entries * (1 - beta1)
        store(at, count, if_less(absolute(momentum), negligible, zero, momentum))
        at = floats_at(call.second_moment) + i
        second_moment = load(at, count) * beta2 + entries * entries * (1 - beta2)
        store(at, count, if_less(second_moment, negligible, zero, second_moment))
        at = floats_at(call.parameters) + i
        store(at, count, load(at, count) - step_size * momentum / (sqrt(second_moment) + epsilon))
