"""A GPU computes what the CPU does, and is seldom waited for. Without one, it is simulated."""

import dataclasses
import warnings
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.settings import TransitionSettings
from asyncrl.config.registry import find_algorithm
from asyncrl.data.trees import fetch
from asyncrl.nets.tensors import choose_device, to_arrays, to_tensors
from tests.batches import BOX, DISCRETE, make_spec, rows, transitions, unrolls
from tests.gpu.simulated import simulated_gpu

UNEVEN = spaces.MultiDiscrete([2, 5])
EPOCHS = {"epochs": 3, "minibatch": 32, "entropy": 0.01}
SQUASHED = {"distributions": {"Box": "squashed_gaussian"}}
CASES = {
    "ppo": ("ppo", make_spec(DISCRETE, learn=EPOCHS)),
    "ppo uneven": ("ppo", make_spec(UNEVEN, learn=EPOCHS)),
    "ppo squashed": ("ppo", make_spec(BOX, SQUASHED, EPOCHS)),
    # Over its many steps, a usual step size would let differences of rounding grow.
    "ppo picture": ("ppo", make_spec(DISCRETE, learn=EPOCHS | {"lr": 5e-5}, has_picture=True)),
    "ppo lstm": ("ppo", make_spec(BOX, {"memory": "lstm"}, EPOCHS)),
    "appo gru": ("appo", make_spec(DISCRETE, {"memory": "gru"}, EPOCHS)),
    "impala": ("impala", make_spec(DISCRETE)),
    "dqn": ("dqn", make_spec(DISCRETE, learn={"target_every": 2})),
    "dqn picture": ("dqn", make_spec(DISCRETE, has_picture=True)),
    "ddpg": ("ddpg", make_spec(BOX)),
    "td3": ("td3", make_spec(BOX)),
    "sac": ("sac", make_spec(BOX)),
    "xqc": ("xqc", make_spec(BOX)),
    "iql": ("iql", make_spec(BOX)),
    "iql masked": ("iql", make_spec(DISCRETE)),
    "sac picture": ("sac", make_spec(BOX, has_picture=True)),
}
REAL = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("real", "traced")]


@pytest.fixture(params=["simulated", *REAL])
def gpu(request):
    return request.param


@contextmanager
def using(gpu):
    """Yield a function that returns the counts so far. Of a real GPU, only `waits` is counted."""
    if gpu == "simulated":
        with simulated_gpu() as counts:
            yield counts.copy
        return
    with (
        warnings.catch_warnings(record=True) as caught,
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: Counter(waits=sum("synchronizing" in str(w.message) for w in caught))
        finally:
            torch.cuda.set_sync_debug_mode("default")


def on(gpu, spec):
    return dataclasses.replace(spec, device="cuda", trace=gpu == "traced")


def load(case):
    name, spec = CASES[case]
    kind = find_algorithm(name, stored=False).value
    is_off_policy = issubclass(kind.Settings, TransitionSettings)
    make_batch = transitions if is_off_policy else unrolls
    return kind, spec, [make_batch(spec, seed) for seed in range(8)], is_off_policy


def learn(learner, batches):
    steps = [metrics for batch in batches for metrics in learner.learn(batch)]
    values = fetch([metrics[name] for metrics in steps for name in sorted(metrics)])
    return np.concatenate([np.ravel(np.asarray(x, np.float32)) for x in values])


@pytest.mark.parametrize("case", CASES)
def test_learning_equals_the_cpus_and_waits_only_for_its_results(gpu, case):
    kind, spec, batches, is_off_policy = load(case)
    first, later = batches[:4], batches[4:]
    reference = kind(dataclasses.replace(spec, engine="torch"))
    expected = learn(reference, first), learn(reference, later)
    with using(gpu) as count:
        learner = kind(on(gpu, spec))
        early = learn(learner, first)
        before = count()
        metrics = early, learn(learner, later)
        counts = count() - before
        weights = learner.weights()
    # A ReLU that is all but zero may open on one device alone, and Adam makes a whole step of that.
    close = {"rtol": 0.02, "atol": 0.04} if "picture" in case else {"rtol": 2e-3, "atol": 2e-3}
    torch.testing.assert_close(metrics, expected, **close)
    torch.testing.assert_close(weights, reference.weights(), **close)
    # On-policy, the host also needs each batch's values, to estimate its advantages.
    assert counts["waits"] == 1 + (0 if is_off_policy else len(later))
    if gpu == "traced" and case not in ("ppo lstm", "appo gru", "impala"):
        assert learner.tracer.runs, learner.tracer.obstacle
    if gpu == "simulated" and is_off_policy:
        assert counts["uploads"] == len(later)


def test_a_batchs_pictures_are_uploaded_once_however_many_epochs_there_are():
    kind, spec, [batch, *_], _ = load("ppo picture")
    with simulated_gpu() as counts:
        learner = kind(on("simulated", spec))
        counts.clear()
        learn(learner, [batch])
    assert 1 < counts["uploaded_bytes"] / batch.observation["picture"].nbytes < 1.05


@pytest.mark.parametrize("case", ["sac", "td3", "dqn"])
def test_a_batch_that_is_not_finite_changes_nothing(gpu, case):
    kind, spec, batches, _ = load(case)
    bad = dataclasses.replace(batches[0], reward=batches[0].reward * np.nan)
    with using(gpu):
        learner = kind(on(gpu, spec))
        learn(learner, batches)
        before = learner.save()
        losses = [float(metrics["loss"]) for _ in range(2) for metrics in learner.learn(bad)]
        after = learner.save()
    assert np.isnan(losses).all()
    for key in ("network", "targets", "optimizers"):
        torch.testing.assert_close(after[key], before[key], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("action", "model", "has_picture", "count", "uses_gpu"),
    [
        (DISCRETE, {}, True, 3, True),
        (BOX, {"memory": "lstm"}, True, 3, True),
        (BOX, {"hidden": [256, 256]}, False, 500, True),
        (BOX, {"hidden": [256, 256]}, False, 3, False),
    ],
)
def test_acting_takes_one_trip_to_the_gpu_if_it_is_worth_any(
    gpu, action, model, has_picture, count, uses_gpu
):
    spec = make_spec(action, model, has_picture=has_picture)
    kind = find_algorithm("ppo", stored=False).value
    versions = [kind(dataclasses.replace(spec, seed=seed)).weights() for seed in range(3)]

    def act(policy, weights):
        policy.set_weights(weights)
        decision = policy.act(rows(spec, count), policy.initial_state(count), False)
        return decision.extras, decision.state

    expected = [act(kind.policy(spec), weights) for weights in versions]
    with using(gpu) as read:
        policy = kind.policy(on(gpu, spec))
        decisions = [act(policy, weights) for weights in versions]
        before = read()
        policy.act(rows(spec, count), policy.initial_state(count), True)
        counts = read() - before
    torch.testing.assert_close(decisions, expected, rtol=1e-3, atol=1e-4)
    assert counts["waits"] == uses_gpu
    assert gpu != "simulated" or counts["uploads"] == uses_gpu


def test_arrays_of_any_dtype_and_layout_come_back_as_they_went(gpu):
    numbers = np.arange(30).reshape(2, 3, 5)
    arrays = {
        "bits": numbers % 2 == 0,
        "bytes": numbers.astype(np.uint8)[:, :, ::2],
        "none": np.zeros((4, 0), np.float32),
        "one": np.array(0.1),
        "transposed": numbers.T,
    }
    with using(gpu):
        back = to_arrays(to_tensors(arrays, choose_device("cuda")))
    torch.testing.assert_close(back, {name: x.copy() for name, x in arrays.items()}, rtol=0, atol=0)


def test_the_simulation_notices_mixed_devices_and_hidden_waits():
    with simulated_gpu() as counts:
        x = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="on the GPU and on the CPU"):
            x + torch.ones(3)
        with pytest.raises(TypeError):
            (2 * x).numpy()
        assert counts["waits"] == 0
        assert x[x > 0].sum().item() == 3
        assert counts["waits"] == 2


def test_a_gpu_that_torch_lists_but_cannot_use_is_a_usage_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 100)
    with pytest.raises(asyncrl.UsageError, match="can't use that GPU"):
        choose_device("cuda:99")
