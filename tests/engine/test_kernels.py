"""The kernels compute what plain torch does, on each kind of CPU that this one can stand in for."""

import dataclasses
import math
import platform
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.td3 import TD3
from asyncrl.engine import runner
from asyncrl.engine.runner import Engine, launch
from asyncrl.engine.target import Target, this_cpu
from asyncrl.nets.dense import MLP, dense
from asyncrl.nets.ensemble import Ensemble, frozen
from asyncrl.nets.memory import Cell
from asyncrl.nets.normalization import Normalization
from asyncrl.nets.recurrent import Memory
from tests.batches import BOX, DISCRETE, make_spec, transitions, unrolls

HERE = this_cpu()
OTHERS = {
    "avx512bf16": dataclasses.replace(HERE, bfloat16="avx512"),
    "avx2": Target("haswell", "+avx2,+fma", "none"),
    "sse2": Target("x86-64", "+sse2", "none"),
}
ACTIVATIONS = st.sampled_from(["tanh", "relu", "elu"])
SIZES = st.sampled_from([1, 2, 15, 16, 17, 33, 64, 65, 101])
ROWS = st.sampled_from([1, 5, 6, 7, 32, 255, 257, 600])
GUARD = 4096


@pytest.fixture(
    scope="module",
    params=["here", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)],
)
def target(request):
    if request.param != "here" and not HERE.has(request.param):
        pytest.skip(f"this {platform.machine()} CPU has no {request.param}")
    return OTHERS.get(request.param, HERE)


@pytest.fixture(scope="module", autouse=True)
def eager_threads_and_guarded_scratch():
    """Split any work among threads, and check that nothing outside the scratch is written.

    The scratch begins as NaNs, so that a result that is read before it is written shows too.
    """
    given_out = []

    def scratch(size, part):
        given_out.append(torch.full((size + 2 * GUARD,), math.nan))
        return given_out[-1][GUARD:].data_ptr()

    def launch_and_check(kernel, parts):
        launch(kernel, parts)
        assert all(x[:GUARD].isnan().all() and x[-GUARD:].isnan().all() for x in given_out)
        given_out.clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_WORTH_A_THREAD", 1)
        for module in ("dense", "recurrent"):
            patch.setattr(f"asyncrl.engine.{module}.scratch", scratch)
            patch.setattr(f"asyncrl.engine.{module}.launch", launch_and_check)
        yield


def results(output, leaves):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad(output, leaves, upstream)]


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= tolerance * (theirs.norm() + 0.1)


def is_kernel(output):
    return output.grad_fn.name() == "_NodeBackward"


@given(
    sizes=st.lists(SIZES, min_size=2, max_size=4),
    rows=ROWS,
    activation=ACTIVATIONS,
    activate_last=st.booleans(),
    threads=st.integers(1, 3),
)
def test_linear_layers(target, sizes, rows, activation, activate_last, threads):
    torch.manual_seed(0)
    layers = MLP(sizes, activation, None).layers
    x = torch.randn(sizes[0], rows, requires_grad=True)
    ours, theirs = (
        dense(2 * x.T, layers, activation, engine, activate_last=activate_last)
        for engine in (Engine(threads, False, target), None)
    )
    assert is_kernel(ours) and not is_kernel(theirs)
    leaves = [x, *layers.parameters()]
    assert_near(results(ours, leaves), results(theirs, leaves), 2e-5)


def run_ensemble(engine, sizes, rows, activation, count):
    generator = torch.Generator().manual_seed(0)
    model = {"hidden": sizes[1:-1], "activation": activation}
    network = Ensemble(sizes[0], sizes[-1], model, generator, engine, count)
    x = torch.randn(rows, sizes[0], generator=generator, requires_grad=True)
    with frozen(network):
        through = results(network(x), [x])
    assert is_kernel(through[0]) == bool(engine)
    with torch.no_grad():
        unrecorded = network(x)
    return [*results(network(x), [x, *network.parameters()]), *through, unrecorded]


@given(
    sizes=st.lists(SIZES, min_size=2, max_size=4),
    rows=ROWS,
    activation=ACTIVATIONS,
    count=st.integers(1, 3),
    threads=st.integers(1, 3),
)
def test_ensembles(target, sizes, rows, activation, count, threads):
    engines = Engine(threads, False, target), None
    assert_near(*(run_ensemble(e, sizes, rows, activation, count) for e in engines), 2e-5)


@pytest.mark.parametrize("rows", [1, 33, 256, 300])
@pytest.mark.parametrize("hidden", [[128, 128], [129, 161, 255]])
def test_bfloat16_products_are_near_those_of_float32(target, rows, hidden):
    engine, sizes = Engine(2, True, target), [5, *hidden, 101]
    ours, theirs = (run_ensemble(e, sizes, rows, "tanh", 2) for e in (engine, None))
    assert_near(ours, theirs, 0.01)
    assert ((ours[0] - theirs[0]).abs().max() > 1e-5) == engine.uses_bfloat16

    layers = MLP([130, *hidden], "elu", None).layers
    x = torch.randn(rows, 130, requires_grad=True)
    outputs = (dense(x, layers, "elu", e, has_rounded_inputs=True) for e in (engine, None))
    assert_near(*(results(y, [x, *layers.parameters()]) for y in outputs), 0.01)


def test_the_inputs_and_the_outputs_of_wide_networks_keep_all_their_digits():
    engines = Engine(bfloat16=True), None
    assert_near(*(run_ensemble(e, [256, 256, 256], 64, "tanh", 1) for e in engines), 2e-5)


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
def test_activations_are_exact_over_all_sizes_and_keep_a_nan(target, activation):
    sizes = torch.cat([torch.logspace(-30, 30, 2000), torch.linspace(0, 20, 2000)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])[:, None]
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    y = dense(x, [layer], activation, Engine(target=target), activate_last=True)
    # Older releases of torch compute ELU as exp(x) - 1, which is not exact near 0.
    exact = {"tanh": torch.tanh, "relu": torch.relu, "elu": lambda x: x.where(x > 0, x.expm1())}
    expected = exact[activation](x.double()).float()
    torch.testing.assert_close(y, expected, rtol=4e-7, atol=0, equal_nan=True)


@given(
    kind=st.sampled_from(["batch", "layer"]),
    sizes=st.lists(SIZES.filter(lambda size: size > 2), min_size=3, max_size=4),
    rows=ROWS.filter(lambda rows: rows > 1),
    activation=ACTIVATIONS,
    count=st.integers(1, 3),
    threads=st.integers(1, 2),
)
def test_normalized_ensembles(target, kind, sizes, rows, activation, count, threads):
    def run(engine):
        generator = torch.Generator().manual_seed(0)
        model = {"hidden": sizes[1:-1], "activation": activation}
        network = Ensemble(sizes[0], sizes[-1], model, generator, engine, count, kind)
        for parameter in network.normalizations.parameters():
            parameter.data.normal_(generator=generator)
        x = torch.randn(rows, sizes[0], generator=generator, requires_grad=True)
        # Batch normalisation leaves a bias before it a gradient that is all rounding.
        leaves = [p for name, p in network.named_parameters() if "bias" not in name]
        return [*results(network(x), [x, *leaves]), *network.buffers(), network.eval()(x)]

    assert_near(run(Engine(threads, False, target)), run(None), 2e-4)


@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_a_normalization_is_torchs(kind):
    ours = Normalization(kind, 1, 20, "elu", Engine())
    theirs = nn.BatchNorm1d(20, momentum=0.01) if kind == "batch" else nn.LayerNorm(20)
    for is_training in (True, True, False):
        x = 3 * torch.randn(9, 20) + 5
        expected = nn.functional.elu(theirs.train(is_training)(x))
        torch.testing.assert_close(ours.train(is_training)(x[None])[0], expected)


@given(
    kind=st.sampled_from(["gru", "lstm"]),
    size=SIZES,
    length=st.sampled_from([2, 3, 20]),
    streams=st.sampled_from([1, 2, 7, 13]),
    threads=st.integers(1, 3),
)
def test_memory(target, kind, size, length, streams, threads):
    cell = Cell({"memory": kind, "memory_size": size})
    is_first = torch.tensor(np.random.default_rng(size).random((streams, length)) < 0.2).T

    def run(engine):
        generator = torch.Generator().manual_seed(0)
        memory = Memory(cell, 3, generator, engine)
        x = torch.randn(length * streams, 3, generator=generator, requires_grad=True)
        state = torch.randn(streams, cell.state_size, generator=generator, requires_grad=True)
        output = memory(x, state, is_first)
        assert is_kernel(output) == bool(engine)
        return results(output, [x, state, *memory.parameters()])

    assert_near(run(Engine(threads, target=target)), run(None), 5e-5)


@pytest.mark.parametrize(
    ("kind", "action", "model", "learn"),
    [
        (PPO, DISCRETE, {}, {"epochs": 2, "minibatch": 64, "entropy": 0.1}),
        (PPO, BOX, {"shared": True, "memory": "gru"}, {"epochs": 2, "minibatch": 64}),
        (DQN, DISCRETE, {"activation": "relu"}, {"target_every": 2}),
        (TD3, BOX, {}, {"tau": 0.5}),
        (SAC, BOX, {"activation": "elu"}, {"tau": 0.5}),
    ],
)
def test_an_algorithm_learns_alike_with_either_engine(kind, action, model, learn):
    histories = []
    for engine in ("kernels", "torch"):
        spec = make_spec(action, model, learn | {"lr": 0.01}, engine=engine, threads=2, trace=False)
        learner, make_batch = kind(spec), unrolls if kind is PPO else transitions
        assert bool(learner.engine) == (engine == "kernels")
        steps = [step for seed in range(4) for step in learner.learn(make_batch(spec, seed))]
        metrics = [{name: np.asarray(x, float) for name, x in step.items()} for step in steps]
        histories.append([metrics, learner.weights()])
    torch.testing.assert_close(*histories, rtol=2e-3, atol=2e-4)


def uses_every_node(engine):
    """Return a function of [6, 3] that uses each kind of node twice, and its parameters."""
    torch.manual_seed(0)
    generator, model = torch.default_generator, {"hidden": [5], "activation": "tanh"}
    memory = Memory(Cell({"memory": "gru", "memory_size": 4}), 3, generator, engine)
    ensemble = Ensemble(4, 4, model, generator, engine, 1, "layer")
    network = MLP([4, 8, 3], "tanh", engine)

    def once(x):
        remembered = memory(x, torch.zeros(2, 4), torch.tensor(np.eye(3, 2, -1, bool)))
        return network(ensemble(remembered)[0])

    return lambda x: once(once(x)), list(nn.ModuleList([memory, ensemble, network]).parameters())


def penalize_the_slope(function, x, parameters):
    slope, *first = torch.autograd.grad(
        function(x).abs().sum(), [x, *parameters], create_graph=True
    )
    return first, torch.autograd.grad(slope.norm(), parameters, materialize_grads=True)


def autocast(function, x, parameters):
    with torch.autocast("cpu"):
        y = function(x)
    return torch.autograd.grad(y.float().sum(), parameters)


def jacobian(function, x, parameters):
    return torch.autograd.functional.jacobian(function, x, vectorize=True)


@pytest.mark.parametrize("use", [penalize_the_slope, autocast, jacobian])
def test_what_else_autograd_can_do_is_done_as_in_torch(use):
    def run(engine):
        function, parameters = uses_every_node(engine)
        return use(function, torch.randn(6, 3, requires_grad=True), parameters)

    torch.testing.assert_close(run(Engine()), run(None), rtol=1e-3, atol=1e-5)


def test_an_ensemble_runs_with_the_weights_that_it_is_given():
    model = {"hidden": [5], "activation": "tanh"}
    network = Ensemble(3, 2, model, torch.default_generator, Engine())
    zeros = {name: torch.zeros_like(x) for name, x in network.named_parameters()}
    assert not torch.func.functional_call(network, zeros, torch.ones(4, 3)).any()


def test_what_kernels_cannot_take_goes_to_torch():
    network, x = MLP([3, 8, 2], "relu", Engine()), torch.randn(4, 5, 3)
    expected = network(x)
    torch.testing.assert_close(torch.vmap(network)(x), expected)
    assert network(x[:0]).shape == (0, 5, 2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        network(torch.randn(4, 7))
    torch.testing.assert_close(network.double()(x.double()), expected.double(), atol=1e-6, rtol=0)
    network.float().layers[1].register_forward_hook(lambda layer, inputs, output: output + 1)
    torch.testing.assert_close(network(x), expected + 1)
    network.layers[1] = nn.Linear(9, 2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        network(x)


def test_a_part_that_no_helper_has_begun_is_done_by_the_caller(monkeypatch):
    def run(engine):
        monkeypatch.setattr(runner._of_thread, "helpers", [])
        return run_ensemble(engine, [5, 40, 3], 64, "tanh", 2)

    expected = run(Engine(3))
    monkeypatch.setattr(threading.Thread, "start", lambda self: None)
    torch.testing.assert_close(run(Engine(3)), expected, rtol=0, atol=0)


def test_helpers_end_with_the_thread_that_they_help():
    before, during = set(threading.enumerate()), set()

    def work():
        run_ensemble(Engine(3), [5, 40, 3], 64, "tanh", 2)
        during.update(threading.enumerate())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    helpers = during - before - {thread}
    for helper in helpers:
        helper.join(60)
    assert len(helpers) == 2 and not any(helper.is_alive() for helper in helpers)
