"""Settings as people give them: their forms, their memory limits and their secrets."""

import json
from urllib.parse import quote, quote_plus

import pytest

import asyncrl
from asyncrl.config.layers import SettingLayers
from asyncrl.config.reference import list_settings
from asyncrl.config.registry import Component, find_algorithm, find_env
from asyncrl.config.sources import read_config
from asyncrl.config.training import resolve_training
from asyncrl.secret_values import fill_secrets
from asyncrl.stats.faults import Fault
from tests.agents import Checker
from tests.runs import CHECKED, on_asyncio, on_trio
from tests.simulators import Counting

SECRET = "s3cret-of-the-simulator"


def stored_settings(tmp_path, text):
    """Resolve a file of settings for CartPole, and return them as a run would store them."""
    (tmp_path / "mes réglages.yaml").write_text(f"seed: 0\n{text}", "utf-8")
    layers = SettingLayers(given=[read_config(tmp_path / "mes réglages.yaml")])
    algorithm = find_algorithm(layers.value("algo") or "ppo", stored=False)
    return resolve_training(layers, find_env("CartPole-v1", stored=False), algorithm).stored


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("algo: PPO", ""),
        ("envs: 1e2\nreplay: {capacity: 1_000}", "envs: 100\nreplay: {capacity: 1000}"),
        ("learn: {lr: 1e-4, unroll: '64'}", "learn: {lr: 0.0001, unroll: 64}"),
        (
            "model: {activation: ReLU, memory: GRU}\ndevice: CPU",
            "model: {activation: relu, memory: gru}",
        ),
        ("learn:\nwrappers:\nsinks:\npolicies:\ncluster:\n  ray:\neval:\n  env_config:", ""),
        ("deterministic: yes", "deterministic: true"),
    ],
)
def test_a_setting_as_typed_gives_the_same_run(tmp_path, typed, clean):
    assert stored_settings(tmp_path, typed) == stored_settings(tmp_path, clean)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("learn:\n  lr: 1\n  lr: 2", "'learn.lr', at line 3 and line 4. Keep one"),
        ("learn.lr: 1\nlearn:\n  lr: 2", "'learn.lr', at line 2 and line 4"),
        ("learn:\n\tlr: 1", "line 3, column 1: found a tab. Use spaces"),
        ("learn:\n  epochs: many", "'learn.epochs' in .*yaml, line 3 can't be 'many'"),
        ("model.hidden:\n- 64\n- x", "'model.hidden.1' in .*, line 2"),
        ("envs: true", "line 2 can't be True: it should be a number"),
        ("learn: {batch_size: 64}", "Did you mean 'learn.minibatch'"),
        ("algo: dqn\nlearn: {batch_size: 64}", "Did you mean 'learn.batch'"),
        ("total_timesteps: 1e6", "Did you mean 'stop.steps'"),
        ("envs: 2.5", "line 2 can't be 2.5"),
        ("listen: ${env:PORT}", "'listen' in .*line 2 can't have"),
        ("envs: 1e12", "less than or equal"),
        ("envs: 1e6", "1,000,000 envs need at least 20.0 GB"),
        ("model: {hidden: [32768, 32768]}", "weights of model need"),
        ("model.cnn: [[32768, 8, 4], [32768, 4, 2]]", "weights of model need"),
        ("algo: sac\nlearn.critics: 64\nmodel.hidden: [8192, 8192]", "weights of model need"),
        ("env_config: {key: ${env:KEY}}", "line 2, .* in quotes"),
        ("envs: 1\n---\nenvs: 2", "line 3, .*Remove the ---"),
        ("algo: [ppo]", "'algo' in .*line 2 can't be"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, monkeypatch, text, complaint):
    monkeypatch.setattr("asyncrl.config.limits.free_memory", lambda: 8 << 30)
    with pytest.raises(asyncrl.UsageError, match=complaint):
        stored_settings(tmp_path, text)


@pytest.mark.anyio
@on_trio
async def test_a_batch_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncrl.config.limits.free_memory", lambda: 10**8)
    with pytest.raises(asyncrl.UsageError, match="4,000,000 rows of"):
        await asyncrl.train(**CHECKED, workers=0, learn={"unroll": 1e6}, dir=tmp_path)


class Guarded(Counting):
    """An env that needs the secret, and at its first start quotes it in an error."""

    def __init__(self, login):
        assert login == {"url": f"sim://{SECRET}@host"}
        if not asyncrl.env_context().restarts:
            raise ConnectionError(f"can't reach {login['url']}")
        super().__init__()


class Licensed(Checker):
    """An agent that needs the secret, as a setting of its entries."""

    class Settings(Checker.Settings):
        key: str = ""
        """What the licence server wants."""

    def __init__(self, spec):
        assert spec.learn["key"] == SECRET
        super().__init__(spec)


@pytest.mark.slow
@pytest.mark.anyio
@on_asyncio
async def test_a_secret_reaches_the_env_and_the_agent_but_no_file(tmp_path, monkeypatch, caplog):
    settings = {"env": Guarded, "algo": Licensed, "envs": 1, "dir": tmp_path}
    settings |= {"env_config.login.url": "sim://${env:KEY}@host", "learn.key": "${env:KEY}"}
    with pytest.raises(asyncrl.UsageError, match="export KEY="):
        await asyncrl.train(**settings)
    monkeypatch.setenv("KEY", SECRET)
    await asyncrl.train(**settings, stop={"iterations": 1})
    assert len((await asyncrl.evaluate(tmp_path, episodes=1)).returns) == 1
    files = {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert SECRET.encode() not in b"".join(files.values()) and SECRET not in caplog.text
    assert all(b"${env:KEY}" in files[name] for name in ("config.yaml", "faults.jsonl"))


def test_the_reference_has_an_agents_own_settings_and_an_envs_preset():
    entries = {entry.name: entry for entry in list_settings(Component(Licensed, "mine"))}
    assert entries["learn.key"].meaning == "What the licence server wants."
    ppo = list_settings(find_algorithm("ppo", stored=False), find_env("CartPole-v1", stored=False))
    assert {entry.name: entry.default for entry in ppo}["learn.unroll"] == "32"


@pytest.mark.parametrize("form", [str, repr, json.dumps, quote, quote_plus])
def test_a_secret_is_hidden_however_an_error_quotes_it(monkeypatch, form):
    monkeypatch.setenv("KEY", "a/b c\\é'SECRET")
    fault = Fault.of("env 0", OSError(form(fill_secrets("${env:KEY}"))))
    assert "${env:KEY}" in fault.what and "SECRET" not in str(fault).replace(__file__, "")


@pytest.mark.anyio
@on_asyncio
@pytest.mark.parametrize("settings", [{"envs": 10**6}, {"envs": 1000, "unroll": 1 << 20}])
async def test_a_sampler_that_cannot_fit_is_refused(monkeypatch, settings):
    monkeypatch.setattr("asyncrl.config.limits.free_memory", lambda: 8 << 30)
    with pytest.raises(asyncrl.UsageError, match="GB of memory is free"):
        await asyncrl.open_sampler(env="CartPole-v1", **settings).__aenter__()
