"""What a learner gets of what simulators send, request by request."""

from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import count

import anyio
import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.algorithms.sac import SAC
from asyncrl.data import Decision
from tests.calling.clients import NUMBER, SPACES, Caller, ReplayWitness, Witness
from tests.runs import in_turn, read_lines
from tests.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture
def open_run(tmp_path):
    """Return what opens a run, and yields it with a function that makes a `Caller` of it."""
    Witness.batches.clear()
    Witness.may_learn.set()

    @asynccontextmanager
    async def open_run(algo=Witness, spaces=SPACES, **settings):
        simulators = {"listen": 0, "spaces": spaces} | settings.pop("simulators", {})
        if algo is ReplayWitness:
            settings["replay.selector"] = "fifo"
        opening = asyncrl.open_run(
            algo=algo, dir=tmp_path, workers=0, simulators=simulators, **settings
        )
        with ExitStack() as stack:

            def call():
                caller = Caller(tmp_path)
                stack.enter_context(caller.socket)
                return caller

            async with opening as run:
                try:
                    yield run, call
                finally:
                    Witness.may_learn.set()

    return open_run


async def batches(count):
    await until(lambda: len(Witness.batches) >= count)
    return Witness.batches[:count]


@in_turn("lag", [0, 1])
async def test_requests_become_rows_and_a_vanished_client_is_an_interruption(open_run, lag):
    async with open_run(learn={"unroll": 6, "max_lag": lag}) as (run, call):
        first = call()
        await first.play([1, 2, 3], terminated=True)
        await first.play([4, 5])
        first.hang_up()
        await until(lambda: run.metrics()["interrupted_episodes"] == 1)
        await call().play([6, 7], truncated=True, info={"is_success": True})
        [batch] = await batches(1)
        await until(lambda: run.metrics()["episodes"] == 2)
    assert batch.observation.ravel().tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert batch.reward.ravel().tolist() == [0, 2, 3, 0, 5, 0, 7]
    assert batch.valid.ravel().tolist() == [1, 1, 0, 1, 0, 1]
    assert batch.is_last.ravel().tolist() == [0, 0, 1, 0, 0, 0, 1]
    assert batch.is_terminal.ravel().tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert batch.extras["rows_before"].ravel().tolist() == [0, 1, 2, 0, 1, 0]
    row = run.result.metrics
    assert (row["env_steps"], row["episode_return"], row["success_rate"]) == (4, 6, 0.5)


async def test_each_agent_of_a_request_has_its_own_stream_and_a_bad_one_changes_none(open_run):
    async with open_run(learn={"unroll": 2, "max_lag": 0}, simulators={"clients": 2}) as (_, call):
        caller = call()
        for step in range(3):
            agents = {"a": {"observation": [step]}, 7: {"observation": [10 + step]}}
            bad = await caller.ask(agents=agents | {7: {"observation": [1, 2]}})
            assert bad["error"].startswith("agent 7: ")
            crowded = await caller.ask(agents=agents | {"c": agents["a"]})
            assert "all 2 places are taken" in crowded["error"]
            answers = {"a": {"action": [step]}, 7: {"action": [10 + step]}}
            assert await caller.ask(agents=agents) == {"agents": answers}
        [batch] = await batches(1)
    assert batch.observation[..., 0].T.tolist() == [[0, 1, 2], [10, 11, 12]]


async def test_agents_of_one_client_that_take_turns_never_wait_for_each_other(open_run):
    async with open_run(learn={"unroll": 3, "max_lag": 0}) as (run, call):
        caller = call()
        for step in range(60):
            await caller.ask(agents={"aab"[step % 3]: {"observation": [step]}})
        await until(lambda: run.metrics()["iterations"] >= 3)


async def test_a_client_waits_for_the_learner_unless_it_is_real_time(open_run):
    Witness.may_learn.clear()
    async with open_run(learn={"max_lag": 0}) as (run, call):
        patient = call()
        await patient.play([1, 2, 3, 4])
        await patient.send(observation=[5])
        await batches(1)

        hasty = call()
        assert await hasty.ask(real_time=True) == {}
        await hasty.play(list(range(13)))
        await until(lambda: run.metrics()["unused_steps"] == 12)
        patient.socket.setblocking(False)
        with pytest.raises(BlockingIOError):
            patient.socket.recv(1)
        patient.socket.setblocking(True)
        Witness.may_learn.set()
        assert await patient.receive() == {"action": [5]}


async def test_off_policy_all_of_a_real_time_clients_rows_are_used(open_run):
    Witness.may_learn.clear()
    async with open_run(ReplayWitness) as (run, call):
        caller = call()
        await caller.ask(real_time=True)
        await caller.play(list(range(45)))
        Witness.may_learn.set()
        for number in count(45):  # Steps earn training only while the learner keeps up.
            if len(Witness.batches) >= 40:
                break
            await caller.play([number])
        seen = [batch.observation.item() for batch in await batches(40)]
    assert seen == list(range(40)) and run.result.metrics["unused_steps"] == 0


async def test_a_silent_client_is_not_waited_for_and_may_come_back(open_run):
    async with open_run(learn={"max_lag": 0}, faults={"step_timeout": 0.2}) as (run, call):
        silent = call()
        await silent.play([100, 101])
        await call().play(list(range(9)))
        await batches(2)
        await silent.play([102], terminated=True)
        await until(lambda: run.metrics()["episode_return"] == 203)


async def play_with_an_override(caller):
    await caller.play([1, 2], action=[1])  # As it was told.
    await caller.play([3], action=[-5])
    await caller.play([4, 5, 6, 7, 8, 9])


async def test_on_policy_an_overridden_step_is_left_out(open_run):
    async with open_run() as (run, call):
        await play_with_an_override(call())
        [batch] = await batches(1)
        await until(lambda: run.metrics()["env_steps"] == 8)
    assert batch.valid.ravel().tolist() == [1, 0, 1, 1] and batch.stepped.all()
    assert run.result.metrics["overridden_steps"] == 1


async def test_off_policy_what_was_done_is_learned_from(open_run):
    async with open_run(ReplayWitness) as (_, call):
        await play_with_an_override(call())
        assert [batch.action.item() for batch in await batches(4)] == [1, -5, 3, 4]


async def test_the_critics_of_sac_read_the_action_that_was_taken(open_run):
    seen = []

    class Watched(SAC):
        def unit_actions(self, batch, head):
            seen.append(super().unit_actions(batch, head))
            return seen[-1]

    spaces = {"observation": NUMBER, "action": NUMBER | {"low": 0, "high": 8}}
    learn = {"warmup": 0, "batch": 4, "train_ratio": 4}
    async with open_run(Watched, spaces, learn=learn, model={"hidden": [4]}) as (_, call):
        caller = call()
        assert "not in Box" in (await caller.ask(observation=[0], action=[9]))["error"]
        for step in range(20):
            await caller.ask(observation=[step], action=[6])
        await until(lambda: seen)
    assert np.concatenate(seen).ravel().tolist() == [0.5] * 4 * len(seen)


async def test_an_episode_that_began_on_another_connection_is_learned_from_but_not_scored(open_run):
    async with open_run() as (run, call):
        caller = call()
        assert await caller.ask(observation=[0], terminated=True, resumed=True) == {}
        await caller.play([1], resumed=True)
        await caller.play([2], terminated=True)
        await caller.play([3, 4, 5], terminated=True, resumed=True)
        [batch] = await batches(1)
        await until(lambda: run.metrics()["episodes"])
    assert batch.valid.ravel().tolist() == [1, 0, 1, 1]
    assert (run.result.metrics["episodes"], run.result.metrics["episode_return"]) == (1, 9)


async def test_a_bad_value_costs_only_its_request(open_run):
    nan, inf = float("nan"), float("inf")
    bad = [{"observation": x} for x in ([nan], [inf], [1e300], [1, 2], "one", None, b"123", [[]])]
    bad += [{"reward": x} for x in (nan, -inf, 3e38, [1, 2], {})]
    bad += [{"action": [nan]}, {"action": [inf]}, {"info": 3}, {"resumed": 5}, {"rewards": 1}]
    async with open_run() as (_, call):
        caller = call()
        for number in range(5):
            for request in bad:
                assert "error" in await caller.ask(**{"observation": [0]} | request), request
            await caller.play([number])
        [batch] = await batches(1)
    assert batch.observation.ravel().tolist() == batch.reward.ravel().tolist() == [0, 1, 2, 3, 4]
    assert batch.valid.all()


async def test_the_first_client_declares_the_spaces_and_others_are_refused_by_name(
    open_run, tmp_path
):
    arm = {"type": "Dict", "spaces": {"angle": NUMBER, "grip": {"type": "Discrete", "n": 2}}}
    async with open_run(spaces=None) as (_, call):
        first = call()
        assert "First send {'spaces'" in (await first.ask(observation=[0]))["error"]
        assert first.greeting["observation_space"] is None
        assert "'type' is one of" in (await first.ask(spaces=SPACES | {"action": {}}))["error"]
        assert await first.ask(spaces=SPACES) == {}
        await first.play([1, 2])

        other = call()
        refusal = (await other.ask(spaces=SPACES | {"action": arm}))["error"]
        assert "its 'action' is absent, and the run's is {'type': 'Box', 'shape': [1]" in refusal
        assert await other.receive() is None
        await until(lambda: read_lines(tmp_path / "faults.jsonl"))
    assert asyncrl.load_policy(tmp_path).action_space == gymnasium.spaces.Box(-np.inf, np.inf, (1,))


async def test_wrappers_stand_between_a_client_and_its_rows(open_run):
    wrappers = [{"FrameStackObservation": {"stack_size": 1}}, {"ClipReward": {"max_reward": 1}}]
    spaces = SPACES | {"action": {"type": "Box", "shape": [1, 1]}}
    async with open_run(spaces=spaces, wrappers=wrappers) as (run, call):
        await call().play([1, 2, 3, 4, 5], terminated=True)
        [batch] = await batches(1)
        await until(lambda: run.metrics()["episode_return"] == 14)
    assert batch.observation.shape == (5, 1, 1, 1) and batch.reward.max() == 1


async def test_under_an_action_wrapper_replay_cannot_take_an_override(open_run):
    spaces = SPACES | {"action": NUMBER | {"low": -9, "high": 9}}
    async with open_run(ReplayWitness, spaces, wrappers=["ClipAction"]) as (_, call):
        caller = call()
        await caller.play([1])
        assert "ClipAction may change" in (await caller.ask(observation=[2], action=[0]))["error"]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "es"}, "not from rows"),
        ({"deterministic": True}, "can't be deterministic"),
        ({"algo": "dqn", "replay.hindsight": True}, "compute_reward"),
        ({"env": "CartPole-v1"}, "already gives the spaces"),
        ({"eval_envs": 2}, "eval_envs needs an env"),
        ({"wrappers": ["NormalizeObservation"]}, "running statistics"),
        ({"spaces": {"observation": NUMBER}}, "'observation' and 'action'"),
        ({"simulators": {"token": False, "tls": True}}, "only for loopback"),
    ],
)
async def test_what_cannot_go_with_simulators_is_refused(open_run, settings, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        async with open_run(**settings):
            await anyio.sleep_forever()


async def test_a_real_time_client_does_not_starve_the_others(open_run):
    Witness.may_learn.clear()
    async with open_run(ReplayWitness) as (run, call):
        hasty = call()
        await hasty.ask(real_time=True)
        await hasty.play(list(range(400)))
        Witness.may_learn.set()
        await call().play([1, 2, 3])
        assert run.metrics()["updates"] < 50  # It did not wait for all 400 to be trained on.


async def test_a_stop_is_confirmed_by_agents_whose_episodes_differ_in_length(open_run):
    async with open_run(stop={"return": 1}, window=3, learn={"max_lag": 0}) as (run, call):
        caller = call()
        with suppress(OSError):  # The run hangs up as it ends.
            for step in count():
                ends = {name: step % rows == rows - 1 for name, rows in (("a", 3), ("b", 8))}
                agents = {
                    n: {"observation": [0], "reward": 1, "truncated": x} for n, x in ends.items()
                }
                if not await caller.ask(agents=agents):
                    break
        assert (await run.wait()).reason == "return"


async def test_an_episode_that_never_ends_is_trained_on_and_its_evaluation_given_up(
    open_run, tmp_path
):
    async with open_run(eval={"every_steps": 1000, "max_steps": 10}) as (run, call):
        caller = call()
        await caller.play(list(range(120)))
        await until(lambda: run.metrics()["env_steps"] >= 109)
        [fault] = await until(lambda: read_lines(tmp_path / "faults.jsonl"))
    assert "outlast eval.max_steps" in fault["what"] and Witness.batches


async def test_an_episode_that_is_merely_long_is_scored_as_it_stands(open_run):
    evaluation = {"every_steps": 1000, "max_steps": 4, "episodes": 3}
    async with open_run(eval=evaluation) as (run, call):
        caller = call()
        for _ in range(20):
            await caller.play([1, 2, 3, 4, 5, 6, 7], terminated=True)
        await until(lambda: run.metrics()["eval/episode_return"] == 2 + 3 + 4 + 5)


async def test_during_an_evaluation_the_other_clients_still_wait_for_the_learner(open_run):
    class Telling(Witness):
        def act(self, rows, state, explore):
            return Decision(np.full_like(rows.observation, explore), state)

    async with open_run(Telling, eval={"every_steps": 1000, "episodes": 1}) as (_, call):
        scored, trained = call(), call()
        while await scored.ask(observation=[0]) != {"action": [0]}:  # Until it is played greedily.
            await scored.play([1], terminated=True)
        Witness.may_learn.clear()
        trained.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            await trained.play(list(range(100)))


async def test_an_action_that_is_sent_back_as_it_was_given_is_no_override(open_run):
    class Scale(gymnasium.ActionWrapper):
        def action(self, action):
            return action * np.array([0.3])  # In float64.

    async with open_run(wrappers=[Scale]) as (_, call):
        caller, reply = call(), {}
        for number in range(1, 6):
            reply = await caller.ask(observation=[number], **reply)
        [batch] = await batches(1)
    assert batch.valid.all()


async def test_evaluating_a_live_run_leaves_its_address_alone(open_run, tmp_path, caplog):
    caplog.set_level("INFO", "asyncrl")
    async with open_run() as (run, call), anyio.create_task_group() as tasks:
        await run.save()
        address = (tmp_path / "simulators/address").read_text()
        caplog.clear()
        tasks.start_soon(asyncrl.evaluate, tmp_path)
        await until(lambda: "waiting for simulators to call" in caplog.text)
        assert (tmp_path / "simulators/address").read_text() == address
        await call().play([1, 2])
        tasks.cancel_scope.cancel()
