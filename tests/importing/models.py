"""Make models with the real Stable-Baselines3, import them, and compare what the two compute."""

import zipfile

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.config.registry import find_algorithm
from asyncrl.data import AgentSpec
from asyncrl.storage import checkpoints

OBSERVATIONS = {
    "box": spaces.Box(-50, 50, (3,)),
    "other bounds": spaces.Box(-5, 5, (3,)),
    "wide": spaces.Box(-50, 50, (4,)),
    "doubles": spaces.Box(-50, 50, (2, 3), np.float64),
    "uneven": spaces.Box(np.float32([-1, -2, -3]), np.float32([1, 2, 3])),
    "unit": spaces.Box(5, 6, (3,)),
    "discrete": spaces.Discrete(7),
    "image": spaces.Box(0, 255, (1, 36, 36), np.uint8),
    "dict": spaces.Dict(
        [
            ("z", spaces.Box(-50, 50, (2,))),
            ("choice", spaces.Discrete(3)),
            ("choices", spaces.MultiDiscrete([2, 3])),
            ("bits", spaces.MultiBinary(2)),
            ("a", spaces.Box(-1, 1, (2,))),
        ]
    ),
}
OBSERVATIONS["sorted dict"] = spaces.Dict(sorted(OBSERVATIONS["dict"].items()))
ACTIONS = {
    "discrete": spaces.Discrete(4),
    "choices": spaces.MultiDiscrete([2, 5, 3]),
    "bits": spaces.MultiBinary(3),
    "box": spaces.Box(np.float32([-3, 0.25, -1]), np.float32([1, 4, -0.5])),
    "unit": spaces.Box(-1, 1, (3,)),
}
ENV = "tests.importing.models:Noise"


class Noise(gymnasium.Env):
    """Gives random observations and rewards, and a mask in `info` that allows one action."""

    def __init__(self, observation="box", action="box"):
        self.observation_space = OBSERVATIONS[observation]
        self.action_space = ACTIONS[action]
        self.info = {"action_mask": np.int8([1, 0, 0, 0])} if action == "discrete" else {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), dict(self.info)

    def step(self, action):
        reward = 30 * self.np_random.random()
        return self.observation_space.sample(), reward, reward < 3, False, dict(self.info)


def make_model(
    algorithm, env, *, steps=0, net_arch=(16, 8), policy=None, policy_kwargs=None, **own
):
    """Return a small model, trained for a few `steps`, whose every weight has been disturbed."""
    for seed, space in enumerate([*OBSERVATIONS.values(), *ACTIONS.values()]):
        space.seed(seed)
    is_dict = isinstance(env.observation_space, spaces.Dict)
    usual = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
    if algorithm != "PPO":
        usual = {} if algorithm == "A2C" else {"buffer_size": 99, "learning_starts": 4}
    net_arch = list(net_arch) if isinstance(net_arch, tuple) else net_arch
    model = getattr(sb3, algorithm)(
        policy or ("MultiInputPolicy" if is_dict else "MlpPolicy"),
        env,
        policy_kwargs={"net_arch": net_arch} | (policy_kwargs or {}),
        seed=0,
        device="cpu",
        **usual | own,
    )
    if steps:
        model.learn(steps)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


async def imported(model, folder, env=ENV, **settings):
    """Save `model` in `folder`, import it, and return the run."""
    model.save(folder / "model.zip")
    settings = {"env": env, "workers": 0} | settings
    return await asyncrl.import_model(folder / "model.zip", dir=folder / "run", **settings)


def assert_acts_alike(model, run, space, prepare=lambda observation: observation):
    """Compare greedy actions. `prepare` makes the model's input from the env's observation."""
    policy = asyncrl.load_policy(run)
    observations = [space.sample() for _ in range(60)]
    theirs = np.array([model.predict(prepare(x), deterministic=True)[0] for x in observations])
    ours = np.array([policy.predict(x)[0] for x in observations])
    assert len(np.unique(theirs, axis=0)) > 1, "a constant action would prove little"
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def learner_of(run):
    """Return the learner that resuming `run` would begin with."""
    saved = checkpoints.find(run)
    spec = AgentSpec(
        observation_space=saved.spaces.observation,
        action_space=saved.spaces.action,
        model=saved.settings["model"],
        learn=saved.settings["learn"],
        seed=0,
        engine="torch",
    )
    learner = find_algorithm(saved.settings["algo"], stored=False).value(spec)
    learner.load(saved.snapshot.state)
    return learner


def rewrite(source, target, changes):
    """Copy a zip. `changes` has a function of each member to change, or None for one to drop."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            change = changes.get(name, bytes)
            if change:
                new.writestr(name, change(old.read(name)))
    return target
