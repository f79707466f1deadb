"""Copies of an env are separate and alike, or the run finds out as it starts."""

from contextlib import nullcontext

import gymnasium
import pytest

import asyncrl
from asyncrl.config.sources import read_config
from asyncrl.envs.module_state import CodeSurvey, capture_values, restore_values
from tests import cues, games
from tests.runs import call

pytestmark = pytest.mark.anyio

QUICK = {"envs": 2, "seed": 0, "learn.unroll": 16, "stop.iterations": 2, "learner.threads": 1}
ONE = cues.Cues()


@pytest.mark.parametrize("vectorize", ["sync", "threads"])
@pytest.mark.parametrize(
    "env", [cues.InOneSimulator, cues.InOneClass, cues.InOneModule, lambda: ONE]
)
async def test_copies_that_share_their_state_are_refused_in_one_process(tmp_path, env, vectorize):
    with pytest.raises(asyncrl.UsageError, match="vectorize=async"):
        await asyncrl.train(env=env, dir=tmp_path / "run", workers=0, vectorize=vectorize, **QUICK)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("env", [cues.InOneSimulator, lambda: ONE])
async def test_by_default_they_get_a_process_each_and_are_learned(tmp_path, env):
    own = QUICK | {"envs": 3, "workers": 1, "learn.unroll": 64, "stop.iterations": 20}
    await asyncrl.train(env=env, dir=tmp_path, **own)
    assert read_config(tmp_path / "config.yaml").values["vectorize"] == "async"
    assert (await asyncrl.evaluate(tmp_path, env=env)).mean_return == 5


@pytest.mark.slow
def test_check_finds_them_and_suggests_the_remedy():
    out, _ = call("check", "tests.cues:InOneSimulator")
    assert "shares its state" in out and out.endswith("--set vectorize=async\n")


async def test_harmless_globals_are_not_taken_for_a_shared_simulator(tmp_path):
    assert CodeSurvey([cues.ReadsGlobals]).may_share_state()
    result = await asyncrl.train(env=cues.ReadsGlobals, dir=tmp_path, workers=0, **QUICK)
    assert result.metrics["episode_return"] == 5


class ChangesSides(cues.ReadsGlobals):
    """Every other episode is mirrored, whatever the seed. None ends within a trace."""

    is_mirrored = False

    def reset(self, seed=None, options=None):
        self.is_mirrored = not self.is_mirrored
        self.length = 50
        return super().reset(seed=seed)

    def observe(self):
        return super().observe()[:: -1 if self.is_mirrored else 1]


async def test_nor_is_state_that_outlasts_a_reset(tmp_path):
    result = await asyncrl.train(env=ChangesSides, dir=tmp_path, workers=0, **QUICK)
    assert result.reason == "iterations"


def test_an_env_that_uses_nothing_shared_is_spared_the_test():
    assert not CodeSurvey([cues.Cues]).may_share_state()


@pytest.mark.parametrize("env", [cues.ReadsGlobals, lambda: gymnasium.make("ReadsGlobals-v0")])
async def test_what_a_script_set_in_the_envs_module_reaches_the_workers(tmp_path, monkeypatch, env):
    spec = gymnasium.envs.registration.EnvSpec("ReadsGlobals-v0", "tests.cues:ReadsGlobals")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    monkeypatch.setattr(cues, "PAY", 2.0)
    monkeypatch.setattr(cues.OPTIONS, "bonus", 1.0)
    monkeypatch.setattr(cues.ReadsGlobals, "bonuses", (0.5, 0.5))
    result = await asyncrl.train(env=env, dir=tmp_path, workers=1, **QUICK)
    assert result.metrics["episode_return"] == 20


class Unloadable:
    bonus = 1.0

    def __reduce__(self):
        return int, ("not a number",)


async def test_a_value_that_cannot_reach_the_workers_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(cues, "OPTIONS", Unloadable())
    with pytest.raises(asyncrl.UsageError, match=r"reads tests\.cues\.OPTIONS"):
        await asyncrl.train(env=cues.ReadsGlobals, dir=tmp_path, workers=1, **QUICK)


class UnloadableWith(Unloadable):
    def __init__(self, contents):
        self.contents = contents

    def __reduce__(self):
        return int, (self.contents,)


@pytest.mark.parametrize(
    ("sent", "found", "is_same"),
    [({0, 8}, {8, 0}, True), ([1, 2], [2, 1], False), ({"ab"}, {"ba"}, False)],
)
def test_such_a_value_passes_only_if_the_worker_has_it_already(monkeypatch, sent, found, is_same):
    assert list(sent) != list(found)
    monkeypatch.setattr(cues, "OPTIONS", UnloadableWith(sent))
    captured = capture_values([cues.ReadsGlobals])
    monkeypatch.setattr(cues, "OPTIONS", UnloadableWith(found))
    with nullcontext() if is_same else pytest.raises(asyncrl.UsageError, match="OPTIONS"):
        restore_values(captured)


async def test_spaces_are_those_that_the_first_reset_leaves(tmp_path):
    await asyncrl.train(env=cues.LateSpace, dir=tmp_path, workers=0, **QUICK)
    assert asyncrl.load_policy(tmp_path).action_space.n == 4


async def test_a_later_change_of_the_actions_is_refused(tmp_path):
    own = {"env": cues.LateSpace, "env_config.at": 2, "workers": 0}
    with pytest.raises(asyncrl.UsageError, match="changed its action space in reset"):
        await asyncrl.train(**own, dir=tmp_path, **QUICK)


@pytest.mark.parametrize("env", [games.Factory, games.Abrupt])
async def test_the_check_keeps_to_each_agents_mask(tmp_path, env):
    illegal = []

    class Watched(env):
        def step(self, action):
            try:
                super().step(action)
            except AssertionError:
                illegal.append(action)
                raise

    await asyncrl.train(env=Watched, workers=0, dir=tmp_path, **QUICK)
    assert not illegal
