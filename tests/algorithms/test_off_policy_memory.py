"""Off-policy memory: transitions are cut from sequences, and learning remembers as acting did."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.data import AgentSpec, Rows, Sequences
from asyncrl.data.samples import cut_transitions
from tests import tasks
from tests.replay.histories import Histories


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_cut_transitions_are_those_that_a_buffer_of_transitions_gives(seed, n_step):
    histories = Histories(seed)
    of_transitions = histories.buffer(999, n_step=n_step, gamma=0.9, selector="fifo")
    of_sequences = histories.buffer(999, length=4 + n_step, context=2)
    histories.fill(of_transitions, of_sequences)
    expected = of_transitions.sample(of_transitions.available)
    places = {action: place for place, action in enumerate(expected.action.tolist())}
    cut = cut_transitions(of_sequences.sample(50), n_step, 0.9)
    is_real = cut.weight > 0
    assert is_real.tolist() == [action in places for action in cut.action.tolist()]
    assert 100 < is_real.sum() < len(is_real) == 200
    chosen = [places[action] for action in cut.action[is_real].tolist()]
    for name in ("streams", "observation", "reward", "discount", "next_observation"):
        np.testing.assert_allclose(getattr(cut, name)[is_real], getattr(expected, name)[chosen])


class Hooked(DQN):
    def __init__(self, spec):
        super().__init__(spec)
        self.network.register_forward_hook(lambda module, inputs, outputs: None)


@pytest.mark.parametrize("kind", [DQN, Hooked])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_from_a_stored_state_the_learner_has_the_values_that_acting_had(kind, cell):
    model = ModelSettings(hidden=[8], memory=cell, memory_size=4, normalize_observations=False)
    learn = {"n_step": 1, "dueling": False}
    spaces_ = spaces.Box(-9, 9, (2,)), spaces.Discrete(3)
    spec = AgentSpec(*spaces_, model.model_dump(), learn, 0, find_algorithm=lambda: kind)
    learner, policy, rng = kind(spec), DQN.policy(spec), np.random.default_rng(0)
    policy.set_weights(learner.weights())
    observation = rng.normal(size=(7, 5, 2)).astype(np.float32)
    is_first = rng.random((7, 5)) < 0.2
    first_state = state = rng.normal(size=policy.initial_state(5).shape).astype(np.float32)
    acted = []
    for seen, opens in zip(observation, is_first, strict=True):
        rows = Rows(np.arange(5), seen, *np.zeros((4, 5)))
        outputs, state = policy.outputs(rows, state * ~opens[:, None])
        acted.append(outputs)
    never, zeros = np.zeros((7, 5), bool), np.zeros((7, 5), int)
    names = np.arange(5), np.arange(5), np.ones(5)
    columns = observation, zeros + 1.0, is_first, never, never, zeros, {}, zeros
    sequences = Sequences(*names, first_state, *columns, context=2)
    batch = learner.unpack(cut_transitions(sequences, 1, 0.9), sequences)
    values = learner.act_on(learner.encode(batch.obs)).view(4, 5, 3)
    torch.testing.assert_close(values, torch.tensor(np.array(acted[2:6])), atol=1e-5, rtol=1e-4)
    for _ in range(4):
        assert next(learner.learn(sequences))["priorities"].shape == (5,)
    assert learner.tracer.runs, learner.tracer.obstacle


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("algo", "cell"), [("dqn", "lstm"), ("td3", "gru"), ("xqc", "gru")])
async def test_it_learns_what_needs_a_memory(tmp_path, algo, cell):
    learn = {"batch": 64, "train_ratio": 32, "lr": 3e-3, "length": 4, "context": 4}
    learn |= {"epsilon": 0.05, "target_every": 20} if algo == "dqn" else {"tau": 0.05}
    result = await asyncrl.train(
        env=tasks.Recall,
        env_config={"delay": 3, "continuous": algo != "dqn"},
        algo=algo,
        model={"memory": cell, "memory_size": 16, "hidden": [32]},
        learn=learn,
        replay={"selector": "prioritized" if algo == "dqn" else "uniform"},
        workers=0,
        seed=0,
        window=100,
        stop={"return": 0.9, "steps": 30_000},
        dir=tmp_path,
    )
    assert result.reason == "return"
