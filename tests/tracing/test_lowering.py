"""A trace of any operation gives what torch does, on other values than it was traced with."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional

from asyncrl.engine.runner import Engine
from asyncrl.tracing import cpu
from asyncrl.tracing.lowering import RULES
from asyncrl.tracing.tracer import Tracer


def accumulate(a, b, index):
    total = torch.tensor(1.0)
    total += a.sum()
    changed = a.clone()
    changed[0] = b[0]
    changed[1:].mul_(b[1:]).add_(b[1:], alpha=2).clamp_(-1, 1)
    return changed.masked_fill_(b > 1, 3) + total


# Each takes two tensors of one shape, [N, M, K], and indices into their last axis, [N, M, 1].
IN_KERNELS = {
    "arithmetic": lambda a, b, _: (2 - a) * b - a.sub(b, alpha=3) / (b.square() + 1) + -(a**1),
    "broadcasting": lambda a, b, _: a[:, :1] * b[:1] + a[0, 0, 0] - b.mean(0).mT.mT,
    "in place": accumulate,
    "extremes": lambda a, b, _: torch.min(a, b) + torch.max(a, b[0]) + a.clamp_min(0).clamp_max(1),
    "clamp": lambda a, b, _: (
        a.clamp(-1, 0.5) + a.clamp(max=0) + a.clamp(b.detach(), b.detach() + 1)
    ),
    "comparisons": lambda a, b, _: (a < b) * a + (a <= 0) * b + (a > b) * 2.0 + (a.detach() >= b),
    "logic": lambda a, b, _: torch.where(((a == b) | ~(a > 0)) & (b != 1), a, b),
    "functions": lambda a, b, _: a.exp() + b.tanh() + (a * a + 1).sqrt().log() + b.relu(),
    "near zero": lambda a, b, _: ((a * 1e-9).expm1() + (b * 1e-9).log1p()) * 1e9,
    "log of a sum": lambda a, b, _: torch.logaddexp(a * 30, b),
    "mixtures": lambda a, b, _: a.lerp(b, 0.3) + a.lerp(b, 1.0) + a.addcmul(a, b, value=2),
    "sums": lambda a, b, _: a.sum(0) * b.sum((1, 2)).sum() + a.mean(-1, True) + b.mean(),
    "least and most": lambda a, b, _: a.amin(0) + b.amax(1, True) + a.min(0).values + b.max(),
    "along rows": lambda a, b, _: a.amin(2) * b.amax(2) + a.sum(2) + a.amax(1).sum(1, True),
    "arguments": lambda a, b, _: a.gather(2, b.argmax(2, True)) + a.gather(2, b.argmin(2, True)),
    "softmax": lambda a, b, _: (a * 50).log_softmax(-1) + b.log_softmax(0),
    "squared error": lambda a, b, _: sum(
        functional.mse_loss(a, b, reduction=how) for how in ("none", "mean", "sum")
    ),
    "huber": lambda a, b, _: sum(
        functional.huber_loss(a, b.detach(), how, 0.7) * b for how in ("none", "mean", "sum")
    ),
    "parts": lambda a, b, _: torch.cat([a[:, 1:], b[:, :0], *b.chunk(2, 1), a[:, 0, None]], 1),
    "indices": lambda a, b, i: a.gather(2, i) * b.index_select(2, i[:, 0, 0]).sum(2, True),
    "whole numbers": lambda a, b, i: a.gather(2, (b[..., :1] > 9).float().long()),
    "products": lambda a, b, _: (
        functional.linear(a[0], b[0], b[0, :, 0]) + a[:, :, 0].T @ b[..., 0]
    ),
    "constants": lambda a, b, _: a * torch.full_like(a, 2) + b.new_ones(1) * b + torch.zeros(1),
    "magnitudes": lambda a, b, _: a.detach().abs() * b + (b * b + 1).reciprocal().detach() * a,
}
IN_TORCH = {
    "no rule": lambda a, b, _: a.sin() * b.softmax(1) + functional.layer_norm(a, a.shape[-1:]),
    "other dtypes": lambda a, b, i: (a.double() * b).float() + (i + 2**40 - 2**40),
    "several results": lambda a, b, _: a.sort(1).values + torch.var_mean(b, 0, correction=0)[0],
    "options": lambda a, b, _: a.div(b, rounding_mode="floor").detach() + a**3 + b.max(a),
    "changes an argument": lambda a, b, _: functional.rrelu(a) * b,
    "many axes": lambda a, b, _: a.sum((0, 2)) * b.sum(),
}
REDUCTIONS = torch.amin, torch.amax, torch.sum
SHAPES = [(2, 2, 1), (3, 17, 2), (33, 5, 40)]


def draw(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    a, b = torch.randn(2, *shape, generator=generator)
    b[0, 0] = a[0, 0]  # Ties.
    return a, b, torch.randint(shape[2], (*shape[:2], 1), generator=generator)


def with_gradients(formula):
    def function(a, b, index):
        leaves = [x.detach().requires_grad_() for x in (a, b)]
        value = formula(*leaves, index)
        of_a, of_b = torch.autograd.grad(value, leaves, value.tanh(), materialize_grads=True)
        return {"value": value.detach(), "of a": of_a, "of b": of_b}

    return function


def make_tracer():
    return Tracer(partial(cpu.trace_on_cpu, Engine()))


def assert_same(traced, expected, **close):
    torch.testing.assert_close(traced, expected, **close)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", IN_KERNELS | IN_TORCH)
def test_values_and_gradients_are_torchs(name, shape):
    function, tracer = with_gradients((IN_KERNELS | IN_TORCH)[name]), make_tracer()
    for seed in range(3):
        inputs = draw(shape, seed)
        expected = function(*inputs)
        assert_same(tracer.call(function, *inputs), expected, rtol=2e-4, atol=2e-4)
    assert tracer.runs == 2, tracer.obstacle


def test_a_long_sum_keeps_its_digits():
    function, tracer = lambda x: {"columns": x.sum(0), "all": x.sum()}, make_tracer()
    x = torch.full((1 << 16, 16), 0.1)
    tracer.call(function, x)
    assert_same(tracer.call(function, x), function(x), rtol=1e-5, atol=0)
    assert tracer.runs == 1


def test_a_trace_is_run_only_by_the_thread_that_made_it():
    function, tracer = lambda x: {"twice": 2 * x}, make_tracer()
    tracer.call(function, torch.ones(3))
    with ThreadPoolExecutor(1) as other:
        other.submit(tracer.call, function, torch.ones(3)).result()
    assert tracer.runs == 0


def test_every_rule_is_tried_above(monkeypatch):
    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, mock.Mock(wraps=rule))
    monkeypatch.setattr("asyncrl.tracing.guards.Guards.refuse", lambda self, obstacle: None)
    for formula in IN_KERNELS.values():
        make_tracer().call(with_gradients(formula), *draw(SHAPES[1], 0))
    used = {rule._mock_wraps for rule in RULES.values() if rule.called}
    assert not [name for name, rule in RULES.items() if rule._mock_wraps not in used]


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: torch.min(a, b) + a.clamp(-1, 1) * 0,
        lambda a, b: torch.stack([a.amin(0), a.amax(0), a.max(0).values, a.argmax(0).float()]),
        lambda a, b: torch.stack([a.exp(), a.log(), a.log1p(), a.expm1(), a.tanh(), a.relu()]),
        lambda a, b: torch.logaddexp(a, b),
        lambda a, b: torch.stack([a < b, a <= b, a == b, a != b, a >= b]).float(),
        lambda a, b: torch.stack([a, b]).log_softmax(0),
        lambda a, b: torch.stack([f(torch.cat([b, b * 0.5], 1), 1) for f in REDUCTIONS]),
        lambda a, b: torch.stack([f(torch.cat([b, a[:, 1:9]], 1), 1) for f in REDUCTIONS[:2]]),
    ],
)
def test_infinities_and_nans_come_out_as_in_torch(formula):
    odd = torch.tensor([-math.inf, -1e9, -200, -1, 0, 1, 88.5, 200, math.inf, math.nan])
    a, b = torch.meshgrid(odd, odd, indexing="xy")
    function, tracer = lambda a, b: {"value": formula(a, b)}, make_tracer()
    tracer.call(function, torch.ones_like(a), torch.ones_like(b))
    assert_same(tracer.call(function, a, b), function(a, b), equal_nan=True)
    assert tracer.runs == 1


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    def pick(x, index):
        return {"read": x.gather(0, index), "written": x.scatter_add(0, index, x)}

    tracer, x = make_tracer(), torch.ones(3)
    tracer.call(pick, x, torch.tensor([0]))
    with pytest.raises(IndexError, match="out of range"):
        tracer.call(pick, x, torch.tensor([index]))
    good = x, torch.tensor([2])
    assert_same(tracer.call(pick, *good), pick(*good))
    assert tracer.runs == 2


def test_random_numbers_are_drawn_anew_for_each_run():
    def noisy(x):
        return {"sum": x + torch.randn_like(x), "dropped": functional.dropout(x)}

    tracer, x = make_tracer(), torch.ones(50)
    torch.manual_seed(0)
    traced = [tracer.call(noisy, x) for _ in range(3)]
    torch.manual_seed(0)
    for outputs in traced:
        assert_same(outputs, noisy(x))
    assert tracer.runs == 2
