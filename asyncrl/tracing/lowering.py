"""Torch's commonest operations, in terms of the engine's kernels. Torch itself runs the rest.

A rule takes a `Program`, the operation's result, and then its arguments, and writes that result.
If it raises `Unsupported`, it must not yet have changed an argument.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from asyncrl.engine.layout import Op
from asyncrl.tracing.program import Program, Unsupported, Value

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By the operation's name. An in-place one, such as `add_`, has the rule of its plain one."""

_MEAN, _SUM = 1, 2  # Torch's numbers for the reductions of a loss.


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _same_as(op: Op, *, swapped: bool = False) -> Rule:
    return lambda p, out, *inputs: p.apply(op, *(inputs[::-1] if swapped else inputs), out=out)


def _filled_with(number: float) -> Rule:
    return lambda p, out, *_, **__: p.apply(Op.COPY, number, out=out)


RULES |= {
    "mul": _same_as(Op.MULTIPLY),
    "minimum": _same_as(Op.MINIMUM),
    "maximum": _same_as(Op.MAXIMUM),
    "clamp_min": _same_as(Op.MAXIMUM),
    "clamp_max": _same_as(Op.MINIMUM),
    "lt": _same_as(Op.LESS),
    "le": _same_as(Op.LESS_OR_EQUAL),
    "gt": _same_as(Op.LESS, swapped=True),
    "ge": _same_as(Op.LESS_OR_EQUAL, swapped=True),
    "eq": _same_as(Op.EQUAL),
    "ne": _same_as(Op.NOT_EQUAL),
    "where": _same_as(Op.WHERE),
    "lerp": _same_as(Op.LERP),
    "abs": _same_as(Op.ABS),
    "sqrt": _same_as(Op.SQRT),
    "exp": _same_as(Op.EXP),
    "log": _same_as(Op.LOG),
    "log1p": _same_as(Op.LOG1P),
    "tanh": _same_as(Op.TANH),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), _filled_with(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled_with(1)),
}


@_rule("clone", "_to_copy", "scalar_tensor")
def _copy_of(p: Program, out: Tensor, x: Value, **_: Any) -> None:
    if out.dtype is torch.int64 and not isinstance(x, Tensor):  # It might not fit a float32.
        raise Unsupported
    p.apply(Op.COPY, x, out=out)


@_rule("copy", "fill", "full", "full_like")
def _overwrite(p: Program, out: Tensor, like: Any, x: Value, *_: Any, **__: Any) -> None:
    _copy_of(p, out, x)


@_rule("add")
def _add(p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    p.apply(Op.ADD, a, b if alpha == 1 else p.apply(Op.MULTIPLY, b, alpha), out=out)


@_rule("sub")
def _subtract(p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    p.apply(Op.SUBTRACT, a, b if alpha == 1 else p.apply(Op.MULTIPLY, b, alpha), out=out)


@_rule("rsub")
def _subtract_from(p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    _subtract(p, out, b, a, alpha)


@_rule("div")
def _divide(p: Program, out: Tensor, a: Value, b: Value, rounding_mode: Any = None) -> None:
    if rounding_mode:
        raise Unsupported
    p.apply(Op.DIVIDE, a, b, out=out)


@_rule("neg")
def _negate(p: Program, out: Tensor, x: Tensor) -> None:
    p.apply(Op.MULTIPLY, x, -1, out=out)


@_rule("addcmul")
def _add_product(
    p: Program, out: Tensor, x: Tensor, a: Tensor, b: Tensor, value: float = 1
) -> None:
    _add(p, out, x, p.apply(Op.MULTIPLY, a, b), value)


@_rule("pow")
def _power(p: Program, out: Tensor, x: Value, exponent: Value) -> None:
    if isinstance(exponent, Tensor) or exponent not in (1, 2):
        raise Unsupported
    p.apply(Op.MULTIPLY, x, x if exponent == 2 else 1, out=out)


@_rule("expm1")
def _expm1(p: Program, out: Tensor, x: Tensor) -> None:
    """As tanh(x / 2) * (exp(x) + 1), which loses no digits near zero."""
    half = p.apply(Op.TANH, p.apply(Op.MULTIPLY, x, 0.5))
    p.apply(Op.MULTIPLY, half, p.apply(Op.ADD, p.apply(Op.EXP, x), 1), out=out)


@_rule("clamp")
def _clamp(
    p: Program, out: Tensor, x: Tensor, low: Value | None = None, high: Value | None = None
) -> None:
    x = x if low is None else p.apply(Op.MAXIMUM, x, low)
    p.apply(Op.MINIMUM, x, torch.inf if high is None else high, out=out)


@_rule("masked_fill")
def _masked_fill(p: Program, out: Tensor, x: Tensor, mask: Tensor, value: Value) -> None:
    p.apply(Op.WHERE, mask, value, x, out=out)


@_rule("logical_and", "bitwise_and")
def _both(p: Program, out: Tensor, a: Tensor, b: Tensor) -> None:
    p.apply(Op.WHERE, a, p.apply(Op.NOT_EQUAL, b, 0), 0, out=out)


@_rule("logical_or", "bitwise_or")
def _either(p: Program, out: Tensor, a: Tensor, b: Tensor) -> None:
    p.apply(Op.WHERE, a, 1, p.apply(Op.NOT_EQUAL, b, 0), out=out)


@_rule("logical_not", "bitwise_not")
def _not(p: Program, out: Tensor, x: Tensor) -> None:
    p.apply(Op.EQUAL, x, 0, out=out)


@_rule("relu")
def _relu(p: Program, out: Tensor, x: Tensor) -> None:
    p.apply(Op.MAXIMUM, x, 0, out=out)


@_rule("threshold_backward")
def _relu_backward(p: Program, out: Tensor, gradient: Tensor, x: Tensor, limit: float) -> None:
    p.apply(Op.WHERE, p.apply(Op.LESS_OR_EQUAL, x, limit), 0, gradient, out=out)


@_rule("tanh_backward")
def _tanh_backward(p: Program, out: Tensor, gradient: Tensor, y: Tensor) -> None:
    p.apply(Op.MULTIPLY, gradient, p.apply(Op.SUBTRACT, 1, p.apply(Op.MULTIPLY, y, y)), out=out)


@_rule("logaddexp")
def _log_add_exp(p: Program, out: Tensor, a: Tensor, b: Tensor) -> None:
    most = p.apply(Op.MAXIMUM, a, b)
    gap = p.apply(Op.SUBTRACT, p.apply(Op.MINIMUM, a, b), most)
    gap = p.apply(Op.WHERE, p.apply(Op.EQUAL, a, b), 0, gap)  # They may be infinite.
    p.apply(Op.ADD, most, p.apply(Op.LOG1P, p.apply(Op.EXP, gap)), out=out)


@_rule("reciprocal")
def _reciprocal(p: Program, out: Tensor, x: Tensor) -> None:
    p.apply(Op.DIVIDE, 1, x, out=out)


def _reduction(op: Op) -> Rule:
    def rule(p: Program, out: Tensor, x: Tensor, axes: Any = None, *_: Any, **__: Any) -> None:
        p.reduce(op, x, [axes] if isinstance(axes, int) else axes, out)

    return rule


def _extreme(op: Op, index_op: Op) -> Rule:
    """Return the rule for `min` or `max`, which give indices too if they are given an axis."""

    def rule(p: Program, out: Any, x: Tensor, axis: Any = None, keepdim: bool = False) -> None:
        if axis is None:
            p.reduce(op, x, None, out)
        elif isinstance(axis, int):
            p.reduce(op, x, [axis], out[0])
            p.reduce(index_op, x, [axis], out[1])
        else:
            raise Unsupported

    return rule


RULES |= {
    "sum": _reduction(Op.SUM),
    "amin": _reduction(Op.MIN),
    "amax": _reduction(Op.MAX),
    "argmin": _reduction(Op.ARGMIN),
    "argmax": _reduction(Op.ARGMAX),
    "min": _extreme(Op.MIN, Op.ARGMIN),
    "max": _extreme(Op.MAX, Op.ARGMAX),
}


@_rule("mean")
def _mean(p: Program, out: Tensor, x: Tensor, axes: Any = None, *_: Any, **__: Any) -> None:
    p.apply(Op.DIVIDE, p.reduce(Op.SUM, x, axes, out), x.numel() // out.numel(), out=out)


@_rule("_log_softmax")
def _log_softmax(p: Program, out: Tensor, x: Tensor, axis: int, to_float: bool) -> None:
    shifted = p.apply(Op.SUBTRACT, x, p.reduce(Op.MAX, x, [axis]))
    total = p.reduce(Op.SUM, p.apply(Op.EXP, shifted), [axis])
    p.apply(Op.SUBTRACT, shifted, p.apply(Op.LOG, total), out=out)


@_rule("_log_softmax_backward_data")
def _log_softmax_backward(
    p: Program, out: Tensor, gradient: Tensor, y: Tensor, axis: int, dtype: Any
) -> None:
    share = p.apply(Op.MULTIPLY, p.apply(Op.EXP, y), p.reduce(Op.SUM, gradient, [axis]))
    p.apply(Op.SUBTRACT, gradient, share, out=out)


def _reduce_losses(p: Program, out: Tensor, losses: Tensor, reduction: int) -> None:
    if reduction == _MEAN:
        _mean(p, out, losses)
    elif reduction == _SUM:
        p.reduce(Op.SUM, losses, None, out)
    else:
        p.apply(Op.COPY, losses, out=out)


@_rule("mse_loss")
def _squared_error(p: Program, out: Tensor, x: Tensor, y: Tensor, reduction: int = _MEAN) -> None:
    error = p.apply(Op.SUBTRACT, x, y)
    _reduce_losses(p, out, p.apply(Op.MULTIPLY, error, error), reduction)


@_rule("mse_loss_backward")
def _squared_error_backward(
    p: Program, out: Tensor, gradient: Tensor, x: Tensor, y: Tensor, reduction: int
) -> None:
    scaled = p.apply(Op.MULTIPLY, gradient, 2 / x.numel() if reduction == _MEAN else 2)
    p.apply(Op.MULTIPLY, p.apply(Op.SUBTRACT, x, y), scaled, out=out)


def _huber_slope(p: Program, error: Tensor, limit: float) -> Tensor:
    return p.apply(Op.MINIMUM, p.apply(Op.MAXIMUM, error, -limit), limit)


@_rule("huber_loss")
def _huber(
    p: Program, out: Tensor, x: Tensor, y: Tensor, reduction: int = _MEAN, limit: float = 1.0
) -> None:
    error = p.apply(Op.SUBTRACT, x, y)
    slope = _huber_slope(p, error, limit)
    rest = p.apply(Op.SUBTRACT, error, p.apply(Op.MULTIPLY, slope, 0.5))
    _reduce_losses(p, out, p.apply(Op.MULTIPLY, slope, rest), reduction)


@_rule("huber_loss_backward")
def _huber_backward(
    p: Program, out: Tensor, gradient: Tensor, x: Tensor, y: Tensor, reduction: int, limit: float
) -> None:
    scaled = p.apply(Op.DIVIDE, gradient, x.numel() if reduction == _MEAN else 1)
    p.apply(Op.MULTIPLY, _huber_slope(p, p.apply(Op.SUBTRACT, x, y), limit), scaled, out=out)


@_rule("cat")
def _concatenate(p: Program, out: Tensor, parts: Sequence[Tensor], axis: int = 0) -> None:
    start = 0
    for part in filter(Tensor.numel, parts):
        p.apply(Op.COPY, part, out=out.narrow(axis, start, part.shape[axis]))
        start += part.shape[axis]


@_rule("select_backward")
def _select_backward(p: Program, out: Tensor, gradient: Tensor, shape: Any, *place: int) -> None:
    p.apply(Op.COPY, 0, out=out)
    p.apply(Op.COPY, gradient, out=torch.ops.aten.select(out, *place))


@_rule("slice_backward")
def _slice_backward(p: Program, out: Tensor, gradient: Tensor, shape: Any, *place: int) -> None:
    p.apply(Op.COPY, 0, out=out)
    p.apply(Op.COPY, gradient, out=torch.ops.aten.slice(out, *place))


@_rule("gather")
def _gather(p: Program, out: Tensor, x: Tensor, axis: int, index: Tensor, **_: Any) -> None:
    p.index(Op.GATHER, out, x, axis, index)


@_rule("scatter_add")
def _scatter_add(
    p: Program, out: Tensor, x: Tensor, axis: int, index: Tensor, values: Tensor
) -> None:
    p.index(Op.SCATTER_ADD, p.apply(Op.COPY, x, out=out), values, axis, index)


@_rule("scatter")
def _scatter(
    p: Program, out: Tensor, x: Tensor, axis: int, index: Tensor, values: Value, **reduce: str
) -> None:
    if reduce or not isinstance(values, Tensor):
        raise Unsupported
    p.index(Op.SCATTER, p.apply(Op.COPY, x, out=out), values, axis, index)


def _spread(index: Tensor, axis: int, like: Tensor) -> Tensor:
    """Repeat a vector of indices for `axis` along all the other axes of `like`."""
    if index.ndim != 1 or not like.ndim:
        raise Unsupported
    strides = [0] * like.ndim
    strides[axis] = index.stride(0)
    return index.as_strided(like.shape, strides)


@_rule("index_select")
def _index_select(p: Program, out: Tensor, x: Tensor, axis: int, index: Tensor) -> None:
    _gather(p, out, x, axis, _spread(index, axis, out))


@_rule("index_add")
def _index_add(
    p: Program, out: Tensor, x: Tensor, axis: int, index: Tensor, values: Tensor, alpha: float = 1
) -> None:
    if alpha != 1:
        raise Unsupported
    _scatter_add(p, out, x, axis, _spread(index, axis, values), values)


@_rule("mm")
def _product(p: Program, out: Tensor, a: Tensor, b: Tensor) -> None:
    p.multiply(out, a, b, adds=False)


@_rule("addmm")
def _linear(p: Program, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> None:
    if scales or out is bias:
        raise Unsupported
    p.multiply(p.apply(Op.COPY, bias, out=out), a, b, adds=True)
