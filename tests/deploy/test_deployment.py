"""A policy in a loop that the caller owns: its actions, wrappers, candidates and refusals."""

import itertools
import threading
from dataclasses import dataclass

import anyio
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.data import Decision, Rows
from asyncrl.data.trees import tree_map
from tests.deploy.envs import Smoothed, Weather, env_loop, train
from tests.runs import ROOT
from tests.shops import Clerk, Doubled, HiddenSteps, Shop

CARTPOLE = ROOT / "tests/fixtures/run-format-1"
SHOP = {"observation_space": Shop.observation_space, "action_space": spaces.Discrete(2)}
BOX = {"env_config": {"actions": "box"}}
RUNS = {
    "masks and memory": {"model.memory": "lstm"},
    "heads": {
        "wrappers": [
            {"SplitHead": {"groups": {"x": [1], "y": [0]}}},
            {"DiscretizeHeads": {"bins": 5}},
        ],
        "env_config": {"actions": "box"},
    },
    "frames": BOX
    | {
        "wrappers": [
            "FlattenObservation",
            {"FrameStackObservation": {"stack_size": 3}},
            {"TimeLimit": {"max_episode_steps": 50}},
            "TimeAwareObservation",
        ]
    },
    "own and skipping": BOX | {"wrappers": [Smoothed, Doubled], "model.memory": "gru"},
    "dqn": {"algo": "dqn", "env_config": {"actions": "one"}},
}


@pytest.mark.parametrize("name", RUNS)
def test_the_actions_are_those_of_the_env_loop_in_every_episode(tmp_path, name):
    expected = env_loop(train(tmp_path, **RUNS[name]), 10)[:10]
    assert len(set(map(repr, expected))) > 1
    env = Weather(**RUNS[name].get("env_config", {}))
    threads = threading.active_count()
    with asyncrl.open_blocking_deployment(tmp_path) as agent:
        for _ in range(2):
            observation, reward, actions = env.reset()[0], None, []
            for _ in range(10):
                actions.append(agent.act(observation, reward))
                observation, reward, *_ = env.step(actions[-1])
            agent.finish(observation, reward, truncated=True)
            np.testing.assert_equal(actions, expected)
    assert threading.active_count() <= threads


@dataclass
class Till:
    """A state of the caller's own, which `observe` turns into an observation of `Shop`."""

    hour: int


def observe(till):
    return {"till": [till.hour] * 2, "hour": till.hour}


class Insider:
    """An async policy that reads the raw state, and counts rows and rewards in its memory.

    It raises at hour 13, and hangs from hour 99.
    """

    observation_space = Shop.observation_space
    action_space = spaces.Box(0, 1e3, (3,))

    def initial_state(self, count):
        return np.zeros((count, 2))

    async def act(self, rows, state, explore):
        [till] = rows.domain_states
        if till.hour == 13:
            raise ZeroDivisionError("unlucky")
        await anyio.sleep(0 if till.hour < 99 else 99)
        state = state + np.array([1, rows.reward[0]])
        return Decision([[till.hour, *state[0]]], state)


@pytest.mark.anyio
async def test_converters_apply_and_a_policy_reads_the_raw_state_with_fresh_memory():
    converters = {
        "to_observation": observe,
        "to_action": lambda action, till: (till, action.tolist()),
    }
    async with asyncrl.open_deployment(Insider(), **converters) as agent:
        assert await agent.act(Till(7)) == (Till(7), [7, 1, 0])
        assert await agent.act(Till(8), 2.5) == (Till(8), [8, 2, 2.5])
        await agent.finish(Till(9), 1)
        assert await agent.act(Till(3)) == (Till(3), [3, 1, 0])
    with pytest.raises(asyncrl.UsageError, match="closed"):
        await agent.act(Till(3))


@pytest.mark.anyio
@pytest.mark.parametrize("wrappers", [[], ["ClipAction"]])
@pytest.mark.parametrize("hour", [13, 99])
async def test_after_an_error_or_a_cancellation_later_calls_raise(wrappers, hour):
    policy = Insider()
    policy.action_space = spaces.Box(-np.inf, np.inf, (3,))
    async with asyncrl.open_deployment(policy, to_observation=observe, wrappers=wrappers) as agent:
        await agent.act(Till(1))
        with (
            pytest.raises(ZeroDivisionError if hour == 13 else TimeoutError),
            anyio.fail_after(99 if hour == 13 else 0.05),
        ):
            await agent.act(Till(hour), 0)
        for call in (agent.act, agent.finish):
            with pytest.raises(asyncrl.RunFailed, match="an earlier call"):
                await call(Till(2), 0)


@pytest.mark.anyio
async def test_bad_input_is_refused_and_costs_nothing():
    async with asyncrl.open_deployment(CARTPOLE, monitor={"steps": True}) as agent:
        with pytest.raises(asyncrl.UsageError, match="no episode to finish"):
            await agent.finish([0] * 4, 0)
        await agent.act([0, 0, 0.1, 0])
        for *call, complaint in (
            ([0] * 3, 0, "shape"),
            ([np.nan] * 4, 0, "NaN"),
            ([0] * 4, "x", "reward"),
            ([0] * 4, 0, "x", "info"),
        ):
            with pytest.raises(asyncrl.UsageError, match=complaint):
                await agent.act(*call)
        assert await agent.act([0, 0, 0.1, 1], 1) == 1 and agent.journal.decisions == 1


@pytest.mark.anyio
async def test_five_acts_and_a_finish_count_five_steps():
    declared = {"doubt": "count", "alarm": {"step": "count", "epoch": "max"}}
    watching = {
        "statistics": declared,
        "monitor": {"rewards": True},
        "wrappers": [{"TimeLimit": {"max_episode_steps": 2}}],
    }
    async with asyncrl.open_deployment(
        Clerk(), to_observation=observe, **SHOP, **watching
    ) as agent:
        for hour in range(5):
            await agent.act(Till(hour), 2 if hour else None)
            asyncrl.emit(agent, "alarm")
        await agent.finish(Till(5), 2)
    assert (agent.journal.decisions, agent.journal.done) == (5, True)
    assert agent.journal.close_epoch() == {
        "base_steps": 5,
        "stats/doubt": 2,
        "stats/alarm": 1,
        "stats/reward/original": 10,
        "stats/reward/processed": 10,
    }


class Opaque(gymnasium.Wrapper):
    """Changes nothing, but has a `step` of its own, and so needs a thread."""

    def step(self, action):
        return self.env.step(action)


def test_wrappers_do_the_same_whether_or_not_they_need_a_thread(tmp_path):
    run = train(tmp_path / "run", **RUNS["heads"])
    threads = threading.active_count()
    outcomes = []
    for extra in ([], [Opaque]):
        settings = {"wrappers": RUNS["heads"]["wrappers"] + extra, "monitor": {"rewards": True}}
        folder = tmp_path / str(len(extra))
        env = Weather("box")
        log = []
        with asyncrl.open_blocking_deployment(run, record={"dir": folder}, **settings) as agent:
            for _ in range(2):
                observation, reward = env.reset()[0], None
                for time in range(4):
                    log.append(agent.act(observation, reward))
                    rewards = [event.value for event in agent.journal.events("reward")]
                    assert rewards == ([reward, reward] if time else [])
                    assert agent.journal.time == time
                    observation, reward, *_ = env.step(log[-1])
                agent.finish(observation, reward)
            assert threading.active_count() <= threads + len(extra)
        columns = asyncrl.to_columns(asyncrl.read_episodes(folder)) | {"id": None}
        outcomes.append([log, columns, agent.journal.close_epoch()])
    np.testing.assert_equal(*outcomes)


def test_a_users_action_wrapper_is_asked_once_for_each_action():
    class Alternating(gymnasium.ActionWrapper):
        actions = itertools.cycle([0, 1])

        def action(self, action):
            return next(self.actions)

    with asyncrl.open_blocking_deployment(CARTPOLE, wrappers=[Alternating]) as agent:
        assert [agent.act([0] * 4, 0) for _ in range(4)] == [0, 1, 0, 1]
        with pytest.raises(asyncrl.UsageError, match="Alternating shows"):
            agent.candidates([0] * 4, 0, k=2)


def test_no_time_limit_cuts_a_repeated_action_short():
    wrappers = [{"TimeLimit": {"max_episode_steps": 2}}, Doubled]
    with asyncrl.open_blocking_deployment(CARTPOLE, wrappers=wrappers) as agent:
        actions = [agent.act([0, 0, 0.1 * side, side], 0) for side in [1, -1] * 4]
    assert actions == [1] * 8


def test_wrappers_see_the_time_limit_of_training_wherever_it_came_from(tmp_path):
    def make():
        return gymnasium.make("CartPole-v1", max_episode_steps=7)

    run = train(tmp_path, env=make, wrappers=["TimeAwareObservation"])
    with asyncrl.open_blocking_deployment(run) as agent:
        assert agent.act([0] * 4) in (0, 1)


def test_a_wrapper_whose_statistics_are_lost_is_refused_unless_given_again(tmp_path):
    run = asyncrl.load_policy(train(tmp_path, env="CartPole-v1", wrappers=["NormalizeObservation"]))
    run.wrapper_statistics = {}  # As in a checkpoint of format 1.
    with pytest.raises(asyncrl.UsageError, match="NormalizeObservation kept statistics"):
        asyncrl.open_blocking_deployment(run).__enter__()
    with asyncrl.open_blocking_deployment(run, wrappers=["NormalizeObservation"]) as agent:
        assert agent.act([0] * 4) in (0, 1)


def test_the_callers_info_is_left_alone_and_a_lost_recording_ends_nothing(caplog):
    class Full:
        def write(self, recording):
            raise OSError("no space left")

    settings = {"wrappers": ["RecordEpisodeStatistics"], "record": {"writer": Full}}
    info = {}
    with asyncrl.open_blocking_deployment(CARTPOLE, **settings) as agent:
        for _ in range(2):
            agent.act([0] * 4, info=info)
            agent.finish([0] * 4, 1, info=info)
    assert info == {} and "the recorder raised OSError: no space left" in caplog.text


def test_a_mask_may_come_in_info():
    observations = spaces.Dict(observation=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))
    policy = asyncrl.RandomPolicy(observations, spaces.Discrete(3), seed=0)
    with asyncrl.open_blocking_deployment(policy) as agent:
        assert {agent.act(0, 0, {"action_mask": [1, 0, 1]}) for _ in range(40)} == {0, 2}


@pytest.mark.parametrize("explore", [False, True])
def test_only_exploring_varies_the_action(explore):
    with asyncrl.open_blocking_deployment(CARTPOLE, explore=explore) as agent:
        assert len({agent.act([0] * 4, 0) for _ in range(200)}) == 1 + explore


@pytest.mark.anyio
async def test_two_calls_at_once_are_refused():
    async with (
        asyncrl.open_deployment(Insider(), to_observation=observe) as agent,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(agent.act, Till(99))
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(asyncrl.UsageError, match="one episode at a time"):
            await agent.act(Till(1))
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("render", [None, lambda till: np.full((4, 6, 3), till.hour)])
def test_ten_acts_and_a_finish_record_eleven_states(tmp_path, render):
    recording = {"record": {"dir": tmp_path, "states": True}, "render": render}
    with asyncrl.open_blocking_deployment(
        Clerk(), to_observation=observe, **SHOP, **recording
    ) as agent:
        till = Till(0)
        for till.hour in range(10):
            agent.act(till, till.hour)
        agent.finish(Till(10), 10, truncated=True)
        [episode] = asyncrl.read_episodes(tmp_path)
    assert episode.domain_states == [{"hour": hour} for hour in range(11)]
    assert episode.rewards.tolist() == list(range(1, 11)) and episode.truncated
    if render:
        assert episode.frames[:, 0, 0, 0].tolist() == list(range(11))
    else:
        assert episode.frames is None


def test_candidates_are_the_best_of_all_allowed_actions_in_order(tmp_path):
    policy = asyncrl.load_policy(
        train(tmp_path, env_config={"actions": "choices"}, **{"learn.lr": 0.01})
    )
    observation, _ = Weather("choices").reset()
    heads = policy.inner.heads
    with asyncrl.open_blocking_deployment(
        policy, to_action=lambda action, _: repr(action)
    ) as agent:
        every = agent.candidates(observation, k=1000)
        assert agent.candidates(observation, 0, k=7) == every[:7]
        assert agent.act(observation, 0) == every[0].action
    samples = np.array(list(itertools.product(*map(range, [2, 3, 2, 3, 2, 2, 2]))), np.float32)
    columns = tree_map(lambda x: np.array([x] * len(samples)), observation)
    rows = Rows(np.arange(len(samples)), columns, *np.zeros((4, len(samples))))
    chances = np.exp(
        heads.log_prob(policy.inner.parameters(rows, policy.inner.run_network(rows)[0]), samples)
    )
    assert len({candidate.action for candidate in every}) == len(every) < len(samples)
    assert [c.probability for c in every] == pytest.approx(
        sorted(chances[chances > 0])[::-1], rel=1e-3
    )


@pytest.mark.anyio
async def test_candidates_go_through_wrappers_and_the_one_taken_is_recorded(tmp_path):
    class Ranking:
        observation_space = spaces.Discrete(9)
        action_space = spaces.Discrete(4)

        def act(self, rows, state, explore):
            raise AssertionError

        async def candidates(self, rows, state, k):
            return Decision([1, 3, 0], (), {"probability": [0.2, 0.5, 0.3]})

    settings = {
        "action_space": spaces.Box(0, 8, ()),
        "wrappers": [{"DiscretizeHeads": {"bins": 4}}],
    }
    settings |= {
        "to_action": lambda action, state: float(action + state),
        "record": {"dir": tmp_path},
    }
    async with asyncrl.open_deployment(Ranking(), **settings) as agent:
        assert await agent.candidates(1, k=2) == [(8, 0.5), (2, 0.3)]
        agent.take((await agent.candidates(2, 0, k=3))[2])
        await agent.finish(3, 0)
    assert next(asyncrl.read_episodes(tmp_path)).actions.tolist() == [3, 1]


def test_dqn_ranks_allowed_actions_and_continuous_policies_have_no_candidates(tmp_path):
    observation = Weather("one").reset()[0] | {"action_mask": [1, 0, 1]}
    with asyncrl.open_blocking_deployment(train(tmp_path / "a", **RUNS["dqn"])) as agent:
        first, second = agent.candidates(observation, k=3)
        assert {first.action, second.action} == {-1, 1} and first.action == agent.act(observation)
        assert first.probability + second.probability == pytest.approx(1)
    with asyncrl.open_blocking_deployment(train(tmp_path / "b", **BOX)) as agent:
        with pytest.raises(asyncrl.UsageError, match="discrete head"):
            agent.candidates(observation, k=2)
        assert agent.act(observation).shape == (2,)


class ReadingState(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + self.unwrapped.state


class Asking(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + self.env.get_wrapper_attr("lives")


class Restarting(gymnasium.Wrapper):
    def reset(self, **arguments):
        return self.env.reset() and self.env.reset()


class Awaiting(gymnasium.Wrapper):
    async def step(self, action):
        return await self.env.step(action)


@pytest.mark.parametrize(
    ("wrapper", "complaint"),
    [
        ("AtariPreprocessing", "AtariPreprocessing can't work when the caller owns the loop"),
        ("AddRenderObservation", "AddRenderObservation can't work"),
        (ReadingState, "ReadingState can't work .* reads the env's state"),
        ([Opaque, Asking, Opaque], "Asking can't work .* reads the env's lives"),
        (Restarting, "Restarting can't work .* resets the env by itself"),
        (Awaiting, "Awaiting can't work .* is async"),
        ("FlattenObservation", None),
        (
            {"FrameStackObservation": {"stack_size": 2}},
            "the spaces and wrappers that it was trained with",
        ),
    ],
)
def test_a_wrapper_that_needs_the_env_is_refused_by_name(wrapper, complaint):
    def act():
        wrappers = wrapper if isinstance(wrapper, list) else [wrapper]
        with asyncrl.open_blocking_deployment(CARTPOLE, wrappers=wrappers) as agent:
            return agent.act([0, 0, 0.1, 1])

    if complaint is None:
        assert act() == 1
    else:
        with pytest.raises(asyncrl.UsageError, match=complaint):
            act()


def test_steps_hidden_in_reset_are_the_callers_to_take_and_rule_out_candidates():
    with asyncrl.open_blocking_deployment(CARTPOLE, wrappers=[HiddenSteps]) as agent:
        assert [agent.act([0, 0, 0.1, 1], 0) for _ in range(4)] == [0, 0, 1, 1]
        agent.finish([0] * 4, 0)
        with pytest.raises(asyncrl.UsageError, match="HiddenSteps"):
            agent.candidates([0] * 4, k=2)


@pytest.mark.parametrize(
    ("policy", "settings", "complaint"),
    [
        (Clerk(), {}, "Give one of Gymnasium's as observation_space="),
        (Clerk, {}, "Give an object with an act method"),
        (CARTPOLE, {"record": {"dir": "x", "frames": True}}, "no env to render"),
        (CARTPOLE, {"explor": True}, "Did you mean 'explore'"),
        (Insider(), {"to_observation": lambda _: observe(Till(0))}, "async. Use open_deployment"),
    ],
)
def test_what_cannot_be_deployed_is_refused(policy, settings, complaint):
    with (
        pytest.raises(asyncrl.UsageError, match=complaint),
        asyncrl.open_blocking_deployment(policy, **settings) as agent,
    ):
        agent.act(Till(0))
