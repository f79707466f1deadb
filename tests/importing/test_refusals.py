"""What can't be imported is refused with its cause and a remedy, and leaves nothing behind."""

import base64
import errno
import io
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import pytest
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import asyncrl
from asyncrl import UsageError
from asyncrl.importing import archives, pickles
from asyncrl.storage import checkpoints
from tests.importing.models import ENV, Noise, imported, make_model, rewrite

pytestmark = pytest.mark.anyio


class Doubling(FlattenExtractor):
    """It has no weights, so only its name shows that it is there."""

    def forward(self, observations):
        return 2 * super().forward(observations)


class OwnPolicy(ActorCriticPolicy):
    pass


class Touching:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "model.zip"
    make_model("PPO", Noise(), steps=8).save(path)
    return path


async def refusal(file, folder, **settings):
    """Return the error that importing `file` raises, having checked that it left nothing."""
    with pytest.raises(UsageError) as caught:
        settings = {"env": ENV, "workers": 0} | settings
        await asyncrl.import_model(file, dir=folder / "runs/new", **settings)
    assert not (folder / "runs").exists()
    return str(caught.value)


def with_attributes(**changes):
    return {"data": lambda data: json.dumps(json.loads(data) | changes)}


def with_tensors(changes):
    def change(data):
        stream = io.BytesIO()
        torch.save(torch.load(io.BytesIO(data), weights_only=True) | changes, stream)
        return stream.getvalue()

    return {"policy.pth": change}


def with_pickle(change):
    members = {"archive/data.pkl": change}
    return {"policy.pth": lambda data: rewrite(io.BytesIO(data), io.BytesIO(), members).getvalue()}


@pytest.mark.parametrize(
    ("algorithm", "observation", "options", "cause"),
    [
        ("A2C", "box", {}, "a model of A2C"),
        ("PPO", "box", {"use_sde": True}, "gSDE"),
        ("SAC", "box", {"use_sde": True}, "gSDE"),
        ("PPO", "image", {"policy": "CnnPolicy"}, "a CNN"),
        ("PPO", "image", {}, "an image"),
        ("PPO", "box", {"policy": OwnPolicy}, "custom policy class"),
        ("TD3", "box", {"policy_kwargs": {"features_extractor_class": Doubling}}, "Doubling"),
        ("PPO", "box", {"policy_kwargs": {"activation_fn": nn.LeakyReLU}}, "LeakyReLU"),
        ("PPO", "box", {"policy_kwargs": {"activation_fn": lambda: nn.ELU(2)}}, "activation"),
    ],
)
async def test_other_models_are_refused_by_name(algorithm, observation, options, cause, tmp_path):
    make_model(algorithm, Noise(observation), **options).save(tmp_path / "model.zip")
    error = await refusal(tmp_path / "model.zip", tmp_path, env_config={"observation": observation})
    assert cause in error and "--algo bc" in error


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (with_attributes(policy_class={"__module__": "sb3_contrib.tqc.policies"}), "TQC"),
        (
            with_attributes(policy_class={"__module__": "sb3_contrib.common.recurrent.policies"}),
            "RecurrentPPO",
        ),
        (with_tensors({"mlp_extractor.policy_net.1.weight": torch.ones(16)}), "policy_net.1"),
        (with_tensors({"action_net.bias": torch.full((3,), torch.nan)}), "not finite"),
        (with_tensors({"action_net.bias": torch.ones(4)}), "don't fit"),
        (with_tensors({"log_std": torch.ones(1)}), "log_std"),
        (with_tensors({"log_std": torch.ones(3, dtype=torch.int64)}), "other than floats"),
        (with_tensors({"log_std": torch.ones(1).expand(1 << 20, 1 << 20)}), "fit its storage"),
        (with_pickle(lambda data: data[:-40]), "damaged"),
        (with_pickle(lambda data: b"N" * ((1 << 20) + 9)), "opcodes"),
        ({"policy.pth": None}, "lacks 'policy.pth'"),
        ({"data": None}, "lacks 'data'"),
        ({"data": lambda data: "[" * 100_000}, "damaged"),
        ({"data": lambda data: bytes(1 << 26) + data}, "at most 67,108,864"),
        (with_attributes(observation_space=None), "a space is missing"),
        (with_attributes(gamma="high"), "damaged"),
        (with_attributes(gamma=7), "'learn.gamma' in"),
        (with_attributes(n_steps=1 << 40), "'learn.unroll' in"),
    ],
)
async def test_a_changed_file_is_refused(changes, cause, good, tmp_path):
    assert cause in await refusal(rewrite(good, tmp_path / "model.zip", changes), tmp_path)


async def test_what_is_no_model_is_refused(good, tmp_path):
    (tmp_path / "half.zip").write_bytes(good.read_bytes()[:9000])
    (tmp_path / "text.zip").write_text("hello")
    os.mkfifo(tmp_path / "pipe.zip")
    with zipfile.ZipFile(tmp_path / "bzip.zip", "w", zipfile.ZIP_BZIP2) as file:
        file.writestr("data", "{}")
    with (tmp_path / "huge.zip").open("wb") as file:
        file.truncate(archives.MAX_BYTES + 1)
    causes = {
        "half": "cut short",
        "text": "a zip was expected",
        "pipe": "is not a file",
        "bzip": "compressed",
        "huge": "at most",
        "absent": "does not exist",
    }
    for name, cause in causes.items():
        assert cause in await refusal(tmp_path / f"{name}.zip", tmp_path)


async def test_no_pickle_in_a_file_runs(good, tmp_path):
    mark = tmp_path / "mark"
    pickled = pickle.dumps(Touching(mark))
    attribute = {":serialized:": base64.b64encode(pickled).decode()}
    for changes in (with_pickle(lambda _: pickled), with_attributes(action_space=attribute)):
        await refusal(rewrite(good, tmp_path / "model.zip", changes), tmp_path)
    (tmp_path / "statistics.pkl").write_bytes(pickled)
    error = await refusal(good, tmp_path, vec_normalize=tmp_path / "statistics.pkl")
    assert "holds no VecNormalize" in error and not mark.exists()
    pickle.loads(pickled)
    assert mark.exists()


def test_a_deeply_nested_key_is_never_hashed():
    nested = b")" + b"\x85" * 300_000
    assert pickles.describe(b"\x80\x04}" + nested + b"Ns.") == {}


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_garbled_tensors_raise_only_what_becomes_a_usage_error(good):
    whole = zipfile.ZipFile(good).read("policy.pth")
    rng = random.Random(0)

    def garble(data):
        garbled = bytearray(data)
        garbled[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(garbled)

    refused = 0
    for _ in range(150):
        data = rewrite(io.BytesIO(whole), io.BytesIO(), {"archive/data.pkl": garble}).getvalue()
        try:
            with archives.refusing_damage(good, "model.save"):
                file = archives.TorchFile(data)
                for described in file.contents.values():
                    file.tensor(described)
        except UsageError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env_config": {"observation": "wide"}}, "has the observations Box(-50.0, 50.0, (3,)"),
        ({"env_config": {"observation": "other bounds"}}, "the env has Box(-5.0, 5.0"),
        ({"env_config": {"action": "unit"}}, "has the actions"),
        ({"env_config": {"action": "discrete"}}, "has the actions"),
        ({"wrappers": ["NormalizeObservation"]}, "running statistics"),
        ({"env": None}, "--env"),
        ({"env": "Nowhere-v0"}, "Nowhere"),
        ({"algo": "sac"}, "needs it to be ppo"),
        ({"model": {"hidden": [3]}}, "needs it to be [16, 8]"),
        ({"model": {"normalize_observations": True}}, "needs it to be False"),
        ({"model": {"distributions": {"Box": "squashed_gaussian"}}}, "needs it to be unset"),
        ({"init": {"run": "elsewhere"}}, "needs it to be unset"),
        ({"learn": {"lr_": 1}}, "unknown setting"),
        ({"vec_normalize": True}, "should be a file"),
        ({"vec_normalize": "absent.pkl"}, "does not exist"),
    ],
)
async def test_settings_that_dont_fit_the_model_are_refused(settings, cause, good, tmp_path):
    assert cause in await refusal(good, tmp_path, **settings)


@pytest.mark.parametrize(
    ("algorithm", "observation"), [("PPO", "box"), ("SAC", "doubles"), ("TD3", "unit")]
)
async def test_a_model_that_needs_its_vec_normalize_is_refused_without(
    algorithm, observation, tmp_path
):
    model = make_model(algorithm, VecNormalize(DummyVecEnv([lambda: Noise(observation)])), steps=8)
    model.save(tmp_path / "model.zip")
    config = {"observation": observation}
    error = await refusal(tmp_path / "model.zip", tmp_path, env_config=config)
    assert "--set vec_normalize=FILE" in error
    assert await imported(model, tmp_path, env_config=config, vec_normalize=False)


async def test_a_model_that_may_need_a_vec_normalize_is_warned_of(tmp_path, caplog):
    await imported(make_model("SAC", Noise(), steps=8), tmp_path)
    assert "vec_normalize=FILE" in caplog.text


async def test_statistics_that_dont_fit_are_refused(good, tmp_path):
    statistics = tmp_path / "statistics.pkl"
    VecNormalize(DummyVecEnv([lambda: Noise("wide")])).save(statistics)
    assert "other observations" in await refusal(good, tmp_path, vec_normalize=statistics)

    env = VecNormalize(DummyVecEnv([lambda: Noise("dict")]), norm_obs_keys=["a"])
    env.save(statistics)
    make_model("PPO", env).save(tmp_path / "model.zip")
    error = await refusal(tmp_path / "model.zip", tmp_path, vec_normalize=statistics)
    assert "norm_obs_keys leave out z" in error


async def test_a_folder_that_holds_a_run_is_left_untouched(good, tmp_path):
    def contents():
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}

    await asyncrl.import_model(good, dir=tmp_path, env=ENV, workers=0)
    before = contents()
    with pytest.raises(UsageError, match="holds a run already"):
        await asyncrl.import_model(good, dir=tmp_path, env=ENV, workers=0)
    assert contents() == before


async def test_anothers_config_is_not_overwritten(good, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(UsageError, match="not a run's folder"):
        await asyncrl.import_model(good, dir=tmp_path, env=ENV, workers=0)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine: 1"]


async def test_a_full_disk_leaves_nothing(good, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoints, "create_file", fail)
    assert "No space left" in await refusal(good, tmp_path)
