import dataclasses

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.config.registry import find_algorithm
from asyncrl.data import AgentSpec, Rows, Transitions
from asyncrl.storage import checkpoints
from asyncrl.wire import decode, encode

ALGORITHMS = ["dqn", "ddpg", "td3", "sac"]
SMALL = {
    "model.hidden": [32],
    "workers": 0,
    "learner.threads": 1,
    "seed": 0,
    "faults.restart": False,
}
B = 16


@pytest.fixture
def anyio_backend():
    """An algorithm can't tell them apart, and the roles are tested on both."""
    return "asyncio"


class Delayed(gymnasium.Env):
    """Copy the sign that is shown. The reward comes a step later, so it takes a bootstrap.

    A worse guess costs more. Were all wrong ones alike, an actor could stay stuck at a bound.
    """

    def __init__(self, continuous):
        self.observation_space = spaces.Dict(x=spaces.Box(-1, 1, (2,)))
        self.action_space = spaces.Dict(a=spaces.Box(3, 7, (1,)), b=spaces.Box(0, 9, (2, 1), int))
        if not continuous:
            self.observation_space["action_mask"] = spaces.MultiBinary(3)
            self.action_space = spaces.Discrete(3, start=4)

    def observe(self):
        return {"x": [self.sign, self.verdict], "action_mask": [1, 0, 1]}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.verdict = self.np_random.choice([-1, 1]), 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space and (isinstance(action, dict) or action != 5)
        if self.verdict:
            return self.observe(), float(self.verdict), True, False, {}
        guess = (action["a"][0] if isinstance(action, dict) else action) - 5
        self.sign, self.verdict = 0, 1 if guess * self.sign > 0 else -(1 + abs(guess)) / 3
        return self.observe(), 0, False, False, {}


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("algo", [*ALGORITHMS, "xqc"])
async def test_it_learns(tmp_path, algo):
    learn = {"batch": 64, "train_ratio": 32, "lr": 5e-3, "warmup": 400, "n_step": 1}
    learn |= {"epsilon": 0.05, "target_every": 20} if algo == "dqn" else {"tau": 0.1}
    learn |= {"alpha": 0.05} if algo == "sac" else {}
    result = await asyncrl.train(
        **SMALL,
        env=Delayed,
        env_config={"continuous": algo != "dqn"},
        algo=algo,
        learn=learn,
        replay={"selector": "prioritized" if algo in ("dqn", "td3") else "uniform"},
        window=100,
        stop={"return": 0.92, "steps": 20_000},
        dir=tmp_path,
    )
    assert result.reason == "return"
    assert (await asyncrl.evaluate(tmp_path, episodes=30)).mean_return == 1


@pytest.mark.anyio
@pytest.mark.parametrize(("algo", "name"), [("dqn", "epsilon"), ("td3", "noise")])
async def test_exploration_goes_on_from_where_it_was(tmp_path, algo, name):
    env = {"env": Delayed, "env_config.continuous": algo != "dqn"}
    learn = {name: [[0, 1], [10_000, 0]], "warmup": 0, "batch": 8, "train_ratio": 1, "ahead": 1}
    first = await asyncrl.train(
        **SMALL, **env, algo=algo, learn=learn, dir=tmp_path, stop={"steps": 1000}
    )
    before = checkpoints.find(tmp_path).snapshot.weights[name]
    assert before == pytest.approx(1 - first.metrics["env_steps"] / 10_000, abs=0.01)
    async with asyncrl.open_run(
        dir=tmp_path, stop={"updates": first.metrics["updates"] + 1}
    ) as run:
        await run.wait()
    assert before - 0.02 < checkpoints.find(tmp_path).snapshot.weights[name] <= before


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("algo", "env", "complaint"),
    [("dqn", "Pendulum-v1", "or sac for a Box"), ("sac", "CartPole-v1", "dqn for a Discrete")],
)
async def test_a_space_that_it_cannot_act_in_is_refused(tmp_path, algo, env, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(env=env, algo=algo, dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.anyio
async def test_it_starts_from_part_of_anothers_networks(tmp_path):
    settings = SMALL | {"env": "Pendulum-v1", "algo": "td3", "learn.warmup": 10**9}
    await asyncrl.train(**settings | {"learn.warmup": 0}, dir=tmp_path / "a", stop={"updates": 9})
    init = {"run": tmp_path / "a", "only": "network/critics*"}
    await asyncrl.train(**settings, init=init, dir=tmp_path / "b", stop={"steps": 1})
    a, b = (checkpoints.find(tmp_path / name).snapshot.state for name in "ab")
    for name, weights in b["network"].items():
        assert (weights == a["network"][name]).all() == name.startswith("critics")
    critics = [x.ravel() for name, x in b["network"].items() if name.startswith("critics")]
    assert (b["targets"]["critics"] == np.concatenate(critics)).all()
    assert b["optimizers"]["critics"]["steps"] == 0
    with pytest.raises(asyncrl.UsageError, match=r"has shape \(2, 4, 32\) in"):
        await asyncrl.train(**settings | {"model.hidden": [8]}, init=init, dir=tmp_path / "c")


def build(algo, seed=0, **learn):
    kind, env = find_algorithm(algo, stored=False).value, Delayed(algo != "dqn")
    model, learn = ModelSettings(hidden=[8, 8]).model_dump(), kind.Settings(**learn).model_dump()
    spec = AgentSpec(env.observation_space, env.action_space, model, learn, seed)
    return kind(spec), kind.policy(spec)


def transitions(seed=0):
    rng = np.random.default_rng(seed)

    def observe():
        return {"x": rng.normal(size=(B, 2)), "action_mask": rng.permuted([[1, 1, 0]] * B, axis=1)}

    extras = {"unit": rng.uniform(-1, 1, (B, 3)).astype(np.float32)}
    outcome = rng.normal(size=B) * 2, rng.choice([0, 0.9], B), observe()
    names = np.arange(B), np.arange(B), rng.random(B)
    return Transitions(*names, observe(), rng.integers(4, 7, B), extras, *outcome)


def plain_network(state, name, member, x):
    for layer in range(3):
        weight, bias = (
            state["network"][f"{name}.{kind}{layer}"][member] for kind in ("weight", "bias")
        )
        x = (np.tanh(x) if layer else x) @ weight + bias[0]
    return x


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("huber", [None, 1])
def test_the_dqn_loss_is_the_papers(double, dueling, huber):
    own = {"double": double, "dueling": dueling, "huber": huber}
    learner, _ = build("dqn", **own, lr=0.1, normalize_rewards=False)
    old, batch = learner.save(), transitions()
    for seed in range(1, 6):
        next(learner.learn(transitions(seed)))
    new, metrics = learner.save(), next(learner.learn(batch))

    def values(state, observation):
        outputs = plain_network(state, "q", 0, learner.inputs(observation, B))
        return (
            outputs[:, 3:] + outputs[:, :3] - outputs[:, :3].mean(1)[:, None]
            if dueling
            else outputs
        )

    errors, next_obs = np.zeros(B), batch.next_observation
    for i in range(B):
        allowed = np.flatnonzero(next_obs["action_mask"][i])
        best = max(allowed, key=values(new if double else old, next_obs)[i].__getitem__)
        target = batch.reward[i] + batch.discount[i] * values(old, next_obs)[i, best]
        errors[i] = abs(values(new, batch.observation)[i, batch.action[i] - 4] - target)
    assert metrics["priorities"] == pytest.approx(errors, abs=1e-4)
    losses = np.where(errors < (huber or np.inf), errors**2 / 2, errors - 0.5)
    assert metrics["loss"] == pytest.approx((losses * batch.weight).mean(), rel=1e-4)


@pytest.mark.parametrize("algo", ["ddpg", "td3", "sac"])
def test_the_critics_loss_is_the_papers(algo):
    learner, _ = build(algo, **{"alpha": 0.3} if algo == "sac" else {})
    state, batch = learner.save(), transitions()
    noise = np.random.default_rng(0).standard_normal((B, 3), np.float32)
    metrics = next(learner.learn(batch))
    obs, next_obs = (learner.inputs(x, B) for x in (batch.observation, batch.next_observation))

    def values(*inputs):
        members = range(1 if algo == "ddpg" else 2)
        return np.array(
            [plain_network(state, "critics", m, np.hstack(inputs))[:, 0] for m in members]
        )

    outputs, bonus = plain_network(state, "actor", 0, next_obs), 0
    if algo == "sac":
        normal = torch.distributions.Normal(
            *map(torch.tensor, (outputs[:, :3], np.exp(outputs[:, 3:])))
        )
        squashed = torch.distributions.TransformedDistribution(
            normal, torch.distributions.TanhTransform()
        )
        action = np.tanh(outputs[:, :3] + np.exp(outputs[:, 3:]) * noise.astype(np.float64))
        bonus = -0.3 * squashed.log_prob(torch.tensor(action)).sum(1).numpy()
    else:
        action = np.clip(
            np.tanh(outputs) + np.clip(0.2 * noise, -0.5, 0.5) * (algo == "td3"), -1, 1
        )
    reward = batch.reward / np.sqrt(np.mean(batch.reward**2))
    target = reward + batch.discount * (values(next_obs, action).min(0) + bonus)
    squares = (values(obs, batch.extras["unit"]) - target) ** 2
    assert metrics["loss"] == pytest.approx((squares * batch.weight).mean(), rel=1e-4)


@pytest.mark.parametrize(("target", "rises"), [(50, True), (-50, False)])
def test_sacs_temperature_moves_the_entropy_towards_its_target(target, rises):
    learner, _ = build("sac", target_entropy=target)
    first, second = (next(learner.learn(transitions()))["alpha"] for _ in range(2))
    assert (second > first) == rises and second != first


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_loaded_learner_goes_on_exactly_and_a_bad_batch_changes_no_weight(algo):
    (saved, _), (loaded, _) = build(algo), build(algo, seed=1)
    for seed in range(3):
        next(saved.learn(transitions(seed)))
    loaded.load(decode(encode(saved.save())))
    for learner in (saved, loaded):
        for seed in range(3):
            next(learner.learn(transitions(seed)))
    assert encode(before := saved.save()) == encode(loaded.save())
    bad = dataclasses.replace(transitions(), reward=np.full(B, np.nan))
    assert next(saved.learn(bad))["loss"].isnan()
    assert all(encode(before[k]) == encode(saved.save()[k]) for k in ("network", "targets"))


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_the_greedy_policy_is_the_learners_network(algo):
    (learner, policy), batch = build(algo), transitions()
    next(learner.learn(batch))
    policy.set_weights(learner.weights())
    decision = policy.act(Rows(batch.streams, batch.observation, *np.zeros((4, B))), (), False)
    x = learner.inputs(batch.observation, B)
    outputs = plain_network(learner.save(), "q" if algo == "dqn" else "actor", 0, x)[:, :3]
    if algo == "dqn":
        allowed = np.where(batch.observation["action_mask"], outputs, -np.inf)
        assert (decision.action == 4 + allowed.argmax(1)).all()
    else:
        assert decision.extras["unit"] == pytest.approx(np.tanh(outputs), abs=1e-5)
        assert decision.action["a"] == pytest.approx(5 + 2 * np.tanh(outputs[:, :1]), abs=1e-5)


@pytest.mark.anyio
async def test_a_resume_with_networks_of_other_shapes_is_refused(tmp_path):
    settings = {"env": "CartPole-v1", "algo": "dqn", "workers": 0, "dir": tmp_path}
    await asyncrl.train(**settings, stop={"steps": 10})
    with pytest.raises(asyncrl.UsageError, match=r"with any learn\.dueling"):
        await asyncrl.train(**settings, learn={"dueling": False}, stop={"steps": 5000})
