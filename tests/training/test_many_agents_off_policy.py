"""Many agents with replay, each policy's own settings, and critics that see the env's state."""

from collections import Counter

import numpy as np
import pytest

import asyncrl
from asyncrl.algorithms.settings import TransitionSettings
from asyncrl.config.registry import find_algorithm
from asyncrl.data.rows import ENV_STATE, NEXT_ENV_STATE
from asyncrl.storage import checkpoints
from tests import games
from tests.agents import check
from tests.runs import in_turn, read_lines

pytestmark = pytest.mark.anyio
QUIET = {"workers": 0, "seed": 0, "learner.threads": 1, "faults.restart": False}
SMALL = {"model.hidden": [16], "learn": {"warmup": 64, "batch": 16, "train_ratio": 16}}
APART = {"policy_map": {"a": "one", "*": "other"}}


class ReplayAuditor(games.Auditor):
    """It raises unless each step of a `Wages` agent comes whole, once, and to its own policy."""

    class Settings(TransitionSettings):
        unroll: int = 3
        batch: int = 2
        warmup: int = 0
        train_ratio: float = 1

    def __init__(self, spec):
        super().__init__(spec)
        self.name = spec.name

    def learn(self, batch):
        (env, agent, row, life), after = batch.observation.T, batch.next_observation.T
        check(3 * env + agent == batch.streams, "a row is in another agent's stream")
        check((agent == 0) == (self.name == "one"), "a row is in another policy's buffer")
        check(batch.reward == batch.action, "a reward went to another action")
        check(after == [env, agent, row + 1, life], "a row is lost, or a step crosses a restart")
        check((batch.discount > 0) | (agent == 0), "a false termination")
        for stream, number, own_life in zip(batch.streams, row, life, strict=True):
            due = self.due.get((stream, own_life), number)
            check(number - due in (0, 1), "a step is lost or repeated")  # 1 is past a last row.
            self.due[stream, own_life] = number + 1
        self.steps += len(row)
        yield {"steps": self.steps}


@in_turn(
    ("env", "settings"),
    [
        (games.ParallelWages, {"env_config.fails_every": 23}),
        (games.TurnWages, {"env_config.fails_every": 23, "learn.unroll": 1}),
        (games.TurnWages, {"learn.unroll": 7}),
    ],
)
async def test_each_step_reaches_its_policys_buffer_whole(tmp_path, env, settings):
    common = {"algo": ReplayAuditor, "envs": 3, "workers": 0, "seed": 0, "replay.selector": "fifo"}
    result = await asyncrl.train(
        env=env, dir=tmp_path, **common, **APART, **settings, stop={"updates": 300}
    )
    assert all("the market crashed" in f["what"] for f in read_lines(tmp_path / "faults.jsonl"))
    assert result.metrics["policy/one/steps"] > 50 < result.metrics["policy/other/steps"]


async def test_each_policy_has_its_own_model_ratio_and_buffer_and_keeps_them(tmp_path):
    own = {"model": {"hidden": [5, 7], "memory": "gru"}, "learn": {"train_ratio": 4, "context": 1}}
    settings = {"env": games.Signals, "algo": "dqn", "replay.selector": "prioritized"}
    settings |= QUIET | SMALL | APART | {"policies": {"one": own, "other": None}, "learn.ahead": 2}
    first = await asyncrl.train(**settings, dir=tmp_path, stop={"updates": 500})

    def count_updates():
        progress = checkpoints.find(tmp_path).snapshot.state["progress"]
        return progress["one"][1], progress["other"][1]

    one, other = count_updates()
    assert other / one == pytest.approx(4, rel=0.2)
    policy = asyncrl.load_policy(tmp_path)
    assert policy.weights["one/layer1.weight"].size == 5 * 7
    assert (
        policy.predict([0], actor="a")[1].shape == (1, 64)
        and policy.predict([0], actor="b")[1] == ()
    )

    free = {"learn.train_ratio": -1, "policies.one.learn.train_ratio": -1}
    assert set(checkpoints.find(tmp_path).replay["buffers"]) == {"one/training", "other/training"}
    await asyncrl.train(dir=tmp_path, **free, stop={"updates": first.metrics["updates"] + 20})
    assert count_updates()[0] > one and not read_lines(tmp_path / "faults.jsonl")
    with pytest.raises(asyncrl.UsageError, match=r"policies\.one\.model\.hidden"):
        await asyncrl.train(dir=tmp_path, **{"policies.one.model.hidden": [3]})


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"policies.shared.learn.unroll": 4}, "can't differ among policies"),
        ({"policies.shared.learn.lrr": 1}, "policies.shared.learn.lrr"),
        ({"policies.shared.model.hidden": "wide"}, "policies.shared.model.hidden"),
        ({"env": games.Bidding, "model.critic_state": True}, "state_space"),
        ({"env": "CartPole-v1", "model.critic_state": True}, "has one agent"),
    ],
)
async def test_a_mistake_is_named(tmp_path, settings, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(
            **{"env": games.Signals} | QUIET | settings, dir=tmp_path, stop={"steps": 1}
        )


@pytest.mark.parametrize(("algo", "memory"), [("ppo", "none"), ("sac", "none"), ("sac", "gru")])
async def test_each_step_comes_with_the_state_before_it_and_after_it(tmp_path, algo, memory):
    seen = Counter()

    class Watched(find_algorithm(algo, stored=False).value):
        def shape_rewards(self, batch):
            is_real = batch.valid if algo == "ppo" else batch.weight > 0
            reward = super().shape_rewards(batch)
            before, after = (batch.extras[key][is_real] for key in (ENV_STATE, NEXT_ENV_STATE))
            step, weather = before[:, 1:].argmax(1), before[:, 0]
            assert (after[:, 1:].argmax(1) == step + 1).all()
            assert (np.sign(reward[is_real]) == weather).all() and (after[:, 0] == weather).all()
            seen.update(step.tolist())
            return reward

    settings = QUIET | (SMALL if algo == "sac" else {"learn.unroll": 5})
    settings |= {"model.critic_state": True, "model.memory": memory, "env_config.continuous": True}
    await asyncrl.train(
        env=games.Signals, algo=Watched, **settings, dir=tmp_path, stop={"updates": 30}
    )
    assert seen[0] and seen[1]


@pytest.mark.slow
async def test_the_state_makes_values_exact_and_no_deployment_needs_it(tmp_path):
    losses = []
    for has_state in (False, True):
        settings = QUIET | {"model.critic_state": has_state, "learn.lr": 3e-3}
        result = await asyncrl.train(
            env=games.Signals, **settings, dir=tmp_path / str(has_state), stop={"steps": 6000}
        )
        losses.append(result.metrics["policy/shared/value_loss"])
    assert losses[1] < losses[0] / 10
    with asyncrl.open_blocking_deployment(result.dir) as agent:
        assert [agent.act([0]), agent.act([1])] == [0, 1]
    asyncrl.export(result.dir, tmp_path / "policy.onnx")
    assert (await asyncrl.evaluate(result.dir, against=tmp_path / "False")).draws == 10


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["dqn", "td3", "sac", "xqc"])
async def test_off_policy_algorithms_learn_with_many_agents(tmp_path, algo):
    settings = QUIET | SMALL | APART | {"env_config.continuous": algo != "dqn"}
    settings |= {"model.critic_state": True, "learn.lr": 3e-3, "learn.gamma": 0.5}
    settings["learn"] = settings["learn"] | {"batch": 64, "train_ratio": 32}
    await asyncrl.train(
        env=games.Signals, algo=algo, **settings, dir=tmp_path, stop={"steps": 5000}
    )
    policy = asyncrl.load_policy(tmp_path)
    misses = [abs(np.sum(policy.predict([x], actor=who)[0]) - x) for x in (0, 1) for who in "ab"]
    assert np.mean(misses) < 0.3  # Chance is 0.5.
