"""A3C, ES and ARS, whose policies digest their own unrolls; and that IMPALA and APPO learn."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.algorithms.a3c import A3C
from asyncrl.algorithms.ars import ARS
from asyncrl.algorithms.es import ES, centred_ranks
from asyncrl.algorithms.evolution import perturbation
from asyncrl.algorithms.impala import IMPALA
from asyncrl.algorithms.settings import DigestSettings, ModelSettings
from asyncrl.data import AgentSpec, Results, Rows
from asyncrl.data.digests import Digest
from asyncrl.data.table import UnrollTable
from asyncrl.replay.digests import DigestQueue
from asyncrl.replay.source import Feedback
from asyncrl.wire import decode, encode
from tests.agents import Checker
from tests.runs import CHECKED, in_turn
from tests.simulators import Flaky, Guess
from tests.waiting import until

pytestmark = pytest.mark.anyio


def make_spec(kind, model=None, **learn):
    model, learn = ModelSettings(**model or {}).model_dump(), kind.Settings(**learn).model_dump()
    return AgentSpec(spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (1,)), model, learn, seed=0)


def play(policy, firsts, lasts):
    """Act on one stream, which is paid its row's number, and return the unroll."""
    table, slots = UnrollTable(len(firsts) - 1, policy.initial_state(1)), np.arange(1)
    table.grow(slots)
    for row, flags in enumerate(zip(firsts, lasts, lasts, strict=True)):
        flags = [np.array([flag], bool) for flag in flags]
        rows = Rows(slots, np.full((1, 3), 2.0, np.float32), np.array([row]), *flags)
        if (unrolls := table.add(slots, rows)[1]) is None:
            table.record(slots, policy.act(*table.pending(slots), True), 0)
    return unrolls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("anyio_backend", "algo", "settings"),
    [
        ("asyncio", "impala", {}),
        ("trio", "appo", {"env_config.continuous": True}),
        ("asyncio", "a3c", {"workers": 2, "env_config.offset": 50}),
        ("trio", "es", {"workers": 2, "env_config.offset": 50, "learn.max_lag": 0}),
        ("asyncio", "ars", {"inference.place": "main", "env_config.continuous": True}),
    ],
)
async def test_it_learns(tmp_path, algo, settings):
    common = {"env": Guess, "seed": 0, "window": 200, "workers": 1, "dir": tmp_path}
    stop = {"return": 0.95, "steps": 100_000}
    assert (await asyncrl.train(algo=algo, stop=stop, **common | settings)).reason == "return"
    assert (await asyncrl.evaluate(tmp_path, episodes=20)).mean_return == 1


@pytest.mark.slow
@in_turn("algo", ["ars", "es"])
async def test_many_envs_do_not_make_a_generation_overshoot(tmp_path, algo):
    class Bowl(Guess):
        def step(self, action):
            return [0], -float((action[0] - 2) ** 2), True, False, {}

    settings = {"env": Bowl, "env_config.continuous": True, "model.hidden": [], "workers": 2}
    stop = {"iterations": 100}
    await asyncrl.train(
        **settings, algo=algo, envs=64, dir=tmp_path, stop=stop, learn={"unroll": 8}
    )
    assert (await asyncrl.evaluate(tmp_path, env=Bowl, episodes=20)).mean_return > -0.3


@pytest.mark.slow
async def test_generations_go_on_while_a_worker_hangs(tmp_path):
    class Stuck(Flaky):
        action_space = spaces.Discrete(2)

    diary = tmp_path / "failed"
    Stuck.note = lambda self, event: event == "failing" and diary.touch()
    settings = {"env_config": {"how": "hold the GIL", "at": 1}, "faults.close_timeout": 0.2}
    async with asyncrl.open_run(
        env=Stuck, algo="es", envs=2, workers=2, dir=tmp_path / "run", **settings
    ) as run:
        await until(diary.exists)
        enough = run.metrics()["iterations"] + 3
        await until(lambda: run.metrics()["iterations"] >= enough)
    assert run.result.metrics["worker_restarts"] == 0


def test_a_pair_is_mirrored_replays_an_interrupted_trial_and_sends_no_weights():
    spec = make_spec(ES, {"hidden": []})
    policy = ES.policy(spec)
    policy.set_weights(ES(spec).weights())
    unrolls = play(policy, firsts=[1, 0, 0, 1, 0, 1, 0, 1], lasts=[0, 0, 1, 0, 0, 0, 1, 0])
    [pair] = policy.digest(unrolls)
    assert pair.keys() == {"seed", "generation", "returns", "observations"} and pair["returns"] == [
        1 + 2,
        6,
    ]
    assert pair["observations"]["count"] == 4 and policy.digest(unrolls) == []
    action = 0.05 * perturbation(pair["seed"], 4) @ [1, 2, 2, 2]
    np.testing.assert_allclose(unrolls.action[[0, 3, 5], 0, 0], [action, -action, -action], 1e-5)


def test_ranks_are_centred_and_ties_are_level():
    assert centred_ranks(np.array([[9e9, 1], [3, 3], [2, 4]])).round(2).tolist() == [
        [0.5, -0.5],
        [0, 0],
        [-0.3, 0.3],
    ]


def pairs(*returns):
    nothing = {"generation": 0, "observations": {"count": 0}}
    each = [{"seed": n, "returns": own, **nothing} for n, own in enumerate(returns)]
    return Results(each, 0)


def test_ars_follows_the_top_directions_scaled_by_their_spread():
    agent = ARS(make_spec(ARS, {"hidden": []}, lr=0.1, top=0.5))
    list(agent.learn(pairs([1, 2], [0, 8], [3, 1], [6, 2])))
    expected = 0.1 * (-8 * perturbation(1, 4) + 4 * perturbation(3, 4)) / 2 / np.std([0, 8, 6, 2])
    np.testing.assert_allclose(agent.network["layer0.weight"][0], expected[1:], 1e-5)


@pytest.mark.parametrize("kind", [ES, ARS])
def test_a_loaded_learner_goes_on_exactly_as_the_saved_one_would(kind):
    spec, batch = make_spec(kind), pairs([1, 2], [0, 8])
    first, second = kind(spec), kind(dataclasses.replace(spec, seed=1))
    list(first.learn(batch))
    second.load(decode(encode(first.save())))
    list(first.learn(batch)), list(second.learn(batch))
    assert encode(first.save()) == encode(second.save())


def test_a_workers_gradient_is_the_step_that_impala_takes_on_policy():
    model = {"normalize_observations": False, "memory": "gru"}
    agent, other = (k(make_spec(k, model, normalize_rewards=False)) for k in (A3C, IMPALA))
    policy = A3C.policy(dataclasses.replace(make_spec(A3C, model, normalize_rewards=False), seed=5))
    policy.set_weights(agent.weights())
    unrolls = play(policy, firsts=[1, 0, 0, 1, 0, 0], lasts=[0, 0, 1, 0, 0, 0])
    [ours] = agent.learn(Results(decode(encode(policy.digest(unrolls))), 0))
    [theirs] = other.learn(asyncrl.data.Batch(**vars(unrolls), valid=unrolls.stepped, env_steps=0))
    ours = {name: float(value) for name, value in ours.items()}
    assert ours == pytest.approx({name: float(theirs[name]) for name in ours}, rel=1e-4)
    np.testing.assert_allclose(*(a.optimizer.save()["momentum"] for a in (agent, other)), atol=1e-6)


@given(st.integers(1, 4), st.integers(0, 2), st.lists(st.integers(-1, 3)))
def test_the_queue_keeps_order_loses_nothing_and_stays_bounded(size, max_lag, events):
    queue, sent, taken, steps, acting = (
        DigestQueue(unroll=1, batch=size, max_lag=max_lag),
        [],
        [],
        0,
        False,
    )
    queue.ask([0])
    for count in events:
        if count < 0:
            queue.feedback(Feedback(0, steps, 0, [], is_new_learner=False))
        elif acting:
            sent += (results := list(range(len(sent), len(sent) + count)))
            queue.add(Digest(np.arange(1), count, results), None)
            queue.ask([0])
            acting = False
        acting |= bool(queue.grant()[0])
        for item in queue.next_batches():
            assert item.batch.env_steps == steps
            taken, steps = taken + item.batch.values, steps + item.counts["trained_steps"]
            assert len(item.batch.values) >= size and steps == len(sent) == len(taken)
        assert taken == sent[: len(taken)] and len(sent) - len(taken) < (1 + max_lag) * size + 3


async def test_a_policy_without_digest_is_explained(tmp_path):
    class Forgetful(Checker):
        class Settings(DigestSettings):
            pass

    with pytest.raises(asyncrl.UsageError, match="needs a method digest"):
        await asyncrl.train(**CHECKED | {"algo": Forgetful}, dir=tmp_path, workers=0)
