"""Logged episodes in batches, and IQL, which learns from nothing else."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.dqn import DQN
from asyncrl.data.episode_files import EpisodeFolder
from asyncrl.data.episodes import Recording
from asyncrl.data.minari_datasets import to_minari
from asyncrl.data.samples import DEMONSTRATION, cut_transitions
from asyncrl.data.spaces import Spaces
from asyncrl.replay.buffer_source import SampleShape
from asyncrl.replay.demonstrations import LoggedBuffer
from asyncrl.storage import checkpoints
from asyncrl.training.progress import describe_row
from tests.runs import read_lines

pytestmark = pytest.mark.anyio


class Doors(gymnasium.Env):
    """Two steps. It pays 1 at the end if both actions copied their signs."""

    observation_space = spaces.Box(-1000, 1000, (2,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.score, self.time = self.np_random.integers(2), 0, 0
        return np.float32([self.sign, self.score]), {}

    def step(self, action):
        self.score += 1 if round(float(np.squeeze(action))) == self.sign else -1
        self.sign = self.np_random.integers(2)
        self.time += 1
        observation = np.float32([self.sign, self.score])
        return observation, float(self.score == 2), self.time == 2, False, {}


def write(folder, number, env, observations, actions, rewards, terminated=True):
    episode = Recording(
        id=number,
        env=0,
        start=0,
        observations=np.float32(observations),
        infos=[{}] * len(observations),
        actions=np.array(actions, env.action_space.dtype),
        rewards=np.array(rewards, float),
        extras={},
        versions=np.zeros(len(actions), int),
        state=(),
        terminated=terminated,
        truncated=not terminated,
        spaces=Spaces(env.observation_space, env.action_space),
    )
    EpisodeFolder(folder, fresh=False).write(episode)


def write_numbered(folder, count):
    """Episode n has 1 + n % 4 steps, observes [100 + n, time], and terminates if n is even."""
    for n in range(count):
        steps = 1 + n % 4
        observations = [[100 + n, time] for time in range(steps + 1)]
        write(folder, n, Doors(), observations, [n % 2] * steps, [1] * steps, n % 2 == 0)
    return {(n, time) for n in range(count) for time in range(1 + n % 4)}


def write_poor_play(folder, continuous):
    """A player who copies the sign only a third of the time."""
    env, rng = Doors(continuous), np.random.default_rng(0)
    for number in range(150):
        observations, actions, rewards = [env.reset(seed=number)[0]], [], []
        for _ in range(2):
            choice = env.sign if rng.random() < 1 / 3 else 1 - env.sign
            actions.append([0.1 + 0.8 * choice] if continuous else choice)
            observation, reward, *_ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        write(folder, number, env, observations, actions, rewards)


class Witness(DQN):
    seen = set()  # noqa: RUF012

    def learn(self, batch):
        is_logged = batch.extras[DEMONSTRATION]
        assert is_logged.sum() == 4 and (is_logged == (batch.observation[:, 0] >= 100)).all()
        for row in np.flatnonzero(is_logged):
            n, time = (batch.observation[row] - [100, 0]).astype(int)
            left = 1 + n % 4 - time
            steps = min(left, 2)
            assert batch.next_observation[row].tolist() == [100 + n, time + steps]
            assert (batch.action[row], batch.reward[row]) == (n % 2, [1, 1.5][steps - 1])
            assert batch.discount[row] == 0.5**steps * (n % 2 or left > 2)
            self.seen.add((n, time))
        yield from super().learn(batch)


@pytest.mark.parametrize("case", ["all held", "passing through", "minari"])
async def test_a_share_of_each_batch_is_logged_steps_and_all_of_them_come(
    tmp_path, monkeypatch, case
):
    source = tmp_path / "episodes"
    steps = write_numbered(source, 30)
    if case == "passing through":
        monkeypatch.setattr("asyncrl.replay.demonstrations.MOST_BYTES", 12 * 56)
    if case == "minari":
        pytest.importorskip("minari")
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
        to_minari(source, source := "tests/numbered-v0")
    monkeypatch.setattr(Witness, "seen", set())
    async with asyncrl.open_run(
        env=Doors,
        algo=Witness,
        workers=0,
        replay={"demonstrations": source, "demonstration_share": 0.25, "selector": "prioritized"},
        learn={"batch": 16, "n_step": 2, "gamma": 0.5, "warmup": 10, "ahead": 2, "unroll": 2},
        model={"hidden": [4]},
        faults={"restart": False},
        every={"log": 0.02},
        stop={"updates": 5000},
        dir=tmp_path / "run",
    ) as run:
        async for _ in run:
            if Witness.seen == steps:
                break
    assert Witness.seen == steps


async def steps_drawn(folder, capacity, shape, draws):
    """Return the observations that a buffer of the episodes in `folder` has trained on."""
    options = SimpleNamespace(demonstrations=[str(folder)], capacity=capacity)
    own_spaces = Spaces(Doors.observation_space, Doors().action_space)
    buffer = LoggedBuffer(options, shape, own_spaces, prepare=lambda rows: rows, seed=0)
    await buffer.fill()
    seen = set()
    for _ in range(draws):
        batch = buffer.sample(1000, 1000)
        if shape.length:
            batch = cut_transitions(batch, shape.n_step, 1)
        seen |= set(map(tuple, batch.observation[batch.weight > 0].tolist()))
        if draws > 1:
            await buffer._add_next()
    return seen


async def test_all_of_an_episode_that_is_longer_than_the_buffer_comes(tmp_path):
    write(tmp_path, 0, Doors(), [[0, time] for time in range(301)], [0] * 300, [0] * 300)
    seen = await steps_drawn(tmp_path, 100, SampleShape(), draws=30)
    assert seen == {(0, time) for time in range(300)}


async def test_with_memory_no_step_is_only_ever_context(tmp_path):
    steps = write_numbered(tmp_path, 12)
    shape = SampleShape(n_step=3, length=8, context=16, lookahead=3)
    assert await steps_drawn(tmp_path, 1000, shape, draws=1) == {(100 + n, t) for n, t in steps}


IQL = {
    "algo": "iql",
    "model.hidden": [32],
    "learn": {"batch": 64, "lr": 3e-3, "tau": 0.05},
    "seed": 0,
    "workers": 0,
    "stop": {"updates": 1000},
}


@pytest.mark.parametrize(("anyio_backend", "continuous"), [("asyncio", False), ("trio", True)])
async def test_iql_does_better_than_its_data_with_no_env(tmp_path, continuous):
    write_poor_play(data := tmp_path / "episodes", continuous)
    settings = IQL | {"replay.demonstrations": data}
    play = {"env": Doors, "env_config": {"continuous": continuous}, "episodes": 20, "workers": 0}
    result = await asyncrl.train(**settings, dir=tmp_path / "iql")
    assert result.metrics["env_steps"] == 0
    assert (await asyncrl.evaluate(result.dir, **play)).mean_return == 1
    cloned = await asyncrl.train(**settings, **{"learn.beta": 0}, dir=tmp_path / "cloned")
    assert (await asyncrl.evaluate(cloned.dir, **play)).mean_return == 0
    more = await asyncrl.train(dir=result.dir, stop={"updates": result.metrics["updates"] + 1})
    assert more.metrics["updates"] > result.metrics["updates"]


@pytest.mark.slow
async def test_iql_is_scored_by_its_env_and_then_learns_from_it(tmp_path):
    write_poor_play(data := tmp_path / "episodes", continuous=False)
    folder = tmp_path / "run"
    settings = IQL | {"env": Doors, "replay.demonstrations": data, "dir": folder, "window": 100}
    offline = (await asyncrl.train(**settings)).metrics
    assert offline["episode_return"] > 0.6 and offline["env_steps"] <= offline["updates"] + 100
    before, offline = offline, (await asyncrl.train(dir=folder, stop={"updates": 1500})).metrics
    steps, updates = (offline[key] - before[key] for key in ("env_steps", "updates"))
    assert steps <= updates + 100
    rows = len(read_lines(folder / "metrics.jsonl"))
    online = {"learn.online": True, "learn.train_ratio": 32, "every.log": 0.05}
    await asyncrl.train(dir=folder, **online, stop={"updates": offline["updates"] + 1000})
    returns = [row["episode_return"] for row in read_lines(folder / "metrics.jsonl")[rows:]]
    assert min(returns) > offline["episode_return"] - 0.2


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env": "CartPole-v1"}, "but the env has"),
        ({"replay.demonstrations": "nowhere"}, "holds no episodes"),
        ({"replay.demonstrations": "tests/missing-v0"}, "Minari can't load"),
        ({"replay.demonstrations": [], "env": Doors}, "iql needs episodes"),
        ({"algo": "dqn", "learn": {}}, "no env was given"),
        ({"stop": {"return": 1}}, "stop.return needs an env"),
    ],
)
async def test_what_cannot_be_learned_from_is_refused(tmp_path, monkeypatch, settings, complaint):
    if "Minari" in complaint:
        pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    write_numbered(data := tmp_path / "episodes", 2)
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(
            **IQL | {"replay.demonstrations": data} | settings, dir=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("observation", "action", "reward", "what"),
    [(np.nan, 0, 0, "an observation"), (0, 2, 0, "an action"), (0, 0, np.inf, "a reward")],
)
async def test_a_bad_value_is_refused_with_its_file(tmp_path, observation, action, reward, what):
    write(data := tmp_path / "episodes", 7, Doors(), [[0, 0], [observation, 0]], [action], [reward])
    with pytest.raises(asyncrl.UsageError, match=f"000007.msgpack has {what}"):
        await asyncrl.train(**IQL, replay={"demonstrations": data}, dir=tmp_path / "run")


async def test_offline_no_room_is_needed_for_rows_of_its_own(tmp_path):
    write_numbered(data := tmp_path / "episodes", 2)
    settings = IQL | {"learn.lr": [[0, 1e-3], [1, 0]], "dir": tmp_path / "a"}
    settings["stop"] = {"updates": 300}
    result = await asyncrl.train(**settings, replay={"demonstrations": data, "capacity": 1 << 40})
    assert result.metrics["lr"] == 0
    assert f"updates {result.metrics['updates']:,}  loss " in describe_row(result.metrics)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_ppo_goes_gently_from_a_clone_and_not_from_another_run(tmp_path):
    write_poor_play(data := tmp_path / "episodes", continuous=False)
    usual = {"env": Doors, "workers": 0, "learn.unroll": 4, "stop": {"iterations": 1}}
    await asyncrl.train(**usual, algo="bc", learn={"dataset": data}, dir=tmp_path / "bc")
    for source, name, max_kl in (("bc", "first", 0.002), ("first", "second", None)):
        await asyncrl.train(**usual, init={"run": tmp_path / source}, dir=tmp_path / name)
        learn = checkpoints.find(tmp_path / name).settings["learn"]
        assert (learn["max_kl"], learn["freeze_statistics"]) == (max_kl, bool(max_kl))
