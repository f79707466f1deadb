"""Every algorithm against every feature, held to the table in docs/algorithms.md."""

import re

import numpy as np
import pytest

import asyncrl
from asyncrl.algorithms import BUILT_IN
from tests import games, tasks
from tests.encoders import Projection
from tests.runs import ROOT, read_lines

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

# The settings that call for each feature, and what a refusal must say.
FEATURES = {
    "nested spaces": ({"env": tasks.Nested}, None),
    "masks": ({"env": tasks.Nested, "env_config": {"masked": True}}, "can't act in"),
    "pixels": ({"env": tasks.Spot}, "takes no images"),
    "own encoder": ({"env": tasks.Recall, "model.encoder": Projection}, "no model.encoder"),
    "memory": ({"env": tasks.Recall, "model.memory": "lstm"}, None),
    "critic only": ({"env": tasks.Nested, "model.critic_only": ["body/1"]}, None),
    "hindsight": ({"env": tasks.Reach, "replay.hindsight": True}, "no replay buffer|only with"),
    "demonstrations": ({"env": tasks.Recall}, "no replay buffer"),
    "many agents": ({"env": games.Bidding}, "has many agents"),
    "coroutine envs": ({"env": tasks.AwaitedRecall}, None),
    "resume": ({"env": tasks.Recall}, None),
}
CONTINUOUS = "ddpg", "td3", "sac", "xqc"
OF_REPLAY = "hindsight", "demonstrations"


def read_table():
    text = (ROOT / "docs/algorithms.md").read_text().partition("## What combines")[2]
    head, _, *rows = re.search(r"(\|.*\n)+", text)[0].splitlines()
    features = [cell.strip() for cell in head.split("|")[2:-1]]
    return {
        (row.split("`")[1], feature): cell.strip() == "yes"
        for row in rows
        for feature, cell in zip(features, row.split("|")[2:-1], strict=True)
    }


CELLS = [(algo, feature) for algo in BUILT_IN for feature in FEATURES]


async def record_random_play(settings, folder):
    env = {"env": settings["env"], "env_config": settings.get("env_config", {})}
    sample = env["env"](**env["env_config"])
    policy = asyncrl.RandomPolicy(sample.observation_space, sample.action_space, seed=0)
    async with asyncrl.open_evaluator(policy, **env, workers=0, record={"dir": folder}) as judge:
        await judge.evaluate()


def test_the_table_is_whole_and_has_three_full_rows():
    assert set(table := read_table()) == set(CELLS)
    general = FEATURES.keys() - OF_REPLAY
    assert all(table[algo, feature] for algo in ("ppo", "impala", "appo") for feature in general)


@pytest.mark.parametrize(
    ("anyio_backend", "algo", "feature"),
    [(["asyncio", "trio"][(n + n // len(FEATURES)) % 2], *cell) for n, cell in enumerate(CELLS)],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_a_cell_works_or_is_refused_at_the_start(tmp_path, algo, feature, device):
    (own, reason), folder = FEATURES[feature], tmp_path / "run"
    learn = {"unroll": 8}
    if algo in ("dqn", "iql", *CONTINUOUS):
        learn |= {"warmup": 16, "batch": 8, "train_ratio": 4, "length": 4, "context": 2}
    elif algo in ("es", "ars"):
        learn |= {"batch": 2}
    settings = {"algo": algo, "envs": 2, "workers": 0, "model.hidden": [8], "learn": learn, **own}
    settings |= {"dir": folder, "faults.restart": False, "learner.threads": 1, "device": device}
    if algo in CONTINUOUS and feature != "masks":
        settings["env_config"] = {"continuous": True}
    if algo == "bc" and feature != "many agents":
        learn |= {"dataset": tmp_path / "episodes", "steps": 2, "minibatch": 8}
        await record_random_play(own, learn["dataset"])
    if (algo == "iql" or feature == "demonstrations") and feature != "many agents":
        settings["replay.demonstrations"] = tmp_path / "demonstrations"
        await record_random_play(settings, settings["replay.demonstrations"])
    elif algo == "iql":  # With `learn.online` and no episodes, it is like any other.
        settings["replay.demonstrations"] = tmp_path / "demonstrations"
    if not read_table()[algo, feature]:
        with pytest.raises(asyncrl.UsageError, match=reason):
            await asyncrl.train(**settings, stop={"updates": 1})
        assert not folder.exists()
        return
    first = (await asyncrl.train(**settings, stop={"updates": 3})).metrics
    assert first["updates"] >= 3 and first["skipped_updates"] == 0
    if feature == "resume":
        more = (await asyncrl.train(dir=folder, stop={"updates": first["updates"] + 1})).metrics
        assert more["updates"] > first["updates"] and more["env_steps"] >= first["env_steps"]
        assert first in read_lines(folder / "metrics.jsonl")
    scores = await asyncrl.evaluate(folder, episodes=2, explore=True)
    assert len(scores.returns) == 2
    assert_it_was_used(feature, asyncrl.load_policy(folder), scores)


def assert_it_was_used(feature, policy, scores):
    shapes = [weight.shape for weight in policy.weights.values()]
    match feature:
        case "nested spaces":  # Four numbers, and a choice of four.
            assert policy.inner.features.size == 8 and scores.lengths == [4, 4]
        case "critic only":
            seen = np.zeros((2, 2))
            given = [{"body": (seen,)}, *({"body": (seen, hidden)} for hidden in range(4))]
            assert len({str(policy.predict(x)[0]) for x in given}) == 1
            assert policy.inner.features.size == 4
        case "hindsight":
            assert 0 <= scores.statistics["success_rate"] <= 1
        case "masks":
            for allowed in range(3):
                observation = policy.observation_space.sample() | {
                    "action_mask": np.eye(3)[allowed]
                }
                assert policy.predict(observation, explore=True)[0]["arm"][0] == 1 + allowed
        case "pixels":
            assert any(len(shape) == 4 for shape in shapes)  # A convolution's.
        case "own encoder":
            assert (5, 2) in shapes
        case "memory":  # What was shown first is still there a step later.
            left, right = (policy.predict([0, 0], policy.predict([x, 0])[1])[1] for x in (-1, 1))
            assert not np.array_equal(left, right)
        case "many agents":
            assert any(name.startswith("policy/") for name in scores.statistics)
        case "coroutine envs":  # Only a step that is awaited moves its clock.
            assert scores.lengths == [6, 6]
