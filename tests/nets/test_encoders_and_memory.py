import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.data import AgentSpec, Batch, Rows
from asyncrl.data.table import UnrollTable
from asyncrl.data.trees import tree_map
from asyncrl.engine.runner import Engine
from asyncrl.nets.encoders import Encoder
from asyncrl.nets.features import image_axes
from asyncrl.nets.memory import Cell
from asyncrl.nets.recurrent import Memory
from asyncrl.storage import checkpoints
from tests.encoders import Reader
from tests.tasks import Recall, Spot, Wordy

pytestmark = pytest.mark.anyio
LEARNING = {"seed": 0, "window": 200, "workers": 0, "learner.threads": 1, "faults.restart": False}
engines = pytest.mark.parametrize("engine", [None, Engine()], ids=["torch", "kernels"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_cell_equals_torchs(kind):
    torch.manual_seed(0)
    cell, x = Cell({"memory": kind, "memory_size": 3}), torch.randn(5, 2)
    theirs = (torch.nn.GRUCell if kind == "gru" else torch.nn.LSTMCell)(2, 3, bias=False)
    state = torch.randn(5, cell.state_size)
    expected = theirs(x, state) if kind == "gru" else torch.cat(theirs(x, state.split(3, 1)), 1)
    order = [0, 1, 2] if kind == "gru" else [0, 1, 3, 2]
    weights = [w.view(-1, 3, w.shape[1])[order].flatten(0, 1).T for w in theirs.parameters()]
    arguments = x @ weights[0], state, weights[1]
    torch.testing.assert_close(cell(*arguments), expected)
    in_numpy = cell(*(value.detach().numpy() for value in arguments))
    np.testing.assert_allclose(in_numpy, expected.detach(), atol=1e-6)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("seed", range(12))
@engines
def test_memory_over_unrolls_equals_a_loop_over_its_cell_in_outputs_and_gradients(
    kind, seed, engine
):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    length, width = [1, 2, 16, 17, 40, 129][seed % 6], int(rng.integers(1, 6))
    cell = Cell({"memory": kind, "memory_size": int(rng.integers(1, 20))})
    memory = Memory(cell, 3, generator, engine)
    memory.bias.data.normal_(generator=generator)
    x = torch.randn(length * width, 3, generator=generator, requires_grad=True)
    start = torch.randn(width, cell.state_size, generator=generator)
    # Some streams never begin an episode, and some begin one at every row.
    is_first = torch.tensor(rng.random((length, width)) < rng.choice([0, 0.1, 0.5, 1], width))

    state, outputs = start, []
    for row, clears in zip(x.view(length, width, 3), is_first, strict=True):
        state = cell(row @ memory.input + memory.bias, state * ~clears[:, None], memory.recurrent)
        outputs.append(state[:, : cell.size])
    expected, actual = torch.cat(outputs), memory(x, start, is_first)
    torch.testing.assert_close(actual, expected)
    with torch.no_grad():
        torch.testing.assert_close(memory(x, start, is_first), expected)
    upstream, leaves = torch.randn(expected.shape, generator=generator), [x, *memory.parameters()]
    gradients = (torch.autograd.grad(output, leaves, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@engines
def test_nothing_at_all_of_an_episode_reaches_the_next(kind, engine):
    cell = Cell({"memory": kind, "memory_size": 8})
    memory = Memory(cell, 3, torch.Generator().manual_seed(0), engine)
    is_first, later = torch.arange(9)[:, None] == 4, torch.ones(5, 3)
    earlier = torch.full((4, 3), 1e6, requires_grad=True)
    state = torch.zeros(1, cell.state_size)
    after_much = memory(torch.cat([earlier, later]), state + 50, is_first)[4:]
    after_little = memory(torch.cat([torch.zeros(4, 3), later]), state, is_first)[4:]
    assert torch.equal(after_much, after_little)
    assert not torch.autograd.grad(after_much.sum(), earlier)[0].any()


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
def test_the_learner_sees_what_the_policy_saw_across_resets_and_minibatches(memory):
    image = spaces.Box(0, 255, (16, 18, 3), np.uint8)
    space = spaces.Dict(eyes=spaces.Tuple([image, spaces.Discrete(3)]), at=spaces.Box(-1, 1, (2,)))
    model = ModelSettings(memory=memory, normalize_observations=False).model_dump()
    spec = AgentSpec(space, spaces.Discrete(4), model, {}, seed=0)
    agent, policy = PPO(spec), PPO.policy(dataclasses.replace(spec, seed=1))
    agent.network.action.weight.data *= 100
    policy.set_weights(agent.weights())
    table, slots, rng = UnrollTable(7, policy.initial_state(1)), np.arange(5), agent.rng
    table.grow(slots)
    space.seed(0)
    for _ in range(15):  # The second unroll begins with a memory.
        observation = tree_map(lambda *x: np.stack(x), *(space.sample() for _ in slots))
        flags = rng.random(5) < 0.2, *np.zeros((2, 5), bool)
        unrolls = table.add(slots, Rows(slots, observation, np.zeros(5), *flags))[1]
        table.record(slots, policy.act(*table.pending(slots), True), 0)
    batch = Batch(**vars(unrolls), valid=unrolls.stepped, env_steps=0)
    rows, parts = agent.prepare(batch), agent.split(batch.valid, 12, shuffle=True)
    assert len(parts) == 3 and sorted(np.concatenate(parts)) == list(np.flatnonzero(batch.valid))
    for part in parts:
        again = agent.heads.log_prob(agent.network(rows[part].observed)[0], rows[part].sample)
        for log_prob in (rows[part].log_prob, again.detach()):
            np.testing.assert_allclose(log_prob, batch.extras["log_prob"].flat[part], atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((84, 84), np.uint8, (0, 1)),
        ((210, 160, 3), np.uint8, (0, 1)),
        ((4, 84, 84), np.uint8, (1, 2)),
        ((4, 32, 32, 3), np.float32, (1, 2)),
        ((4, 3, 32, 32), np.uint8, (2, 3)),
        ((19, 19, 48), np.uint8, (0, 1)),
        ((64, 19, 19), np.uint8, (1, 2)),
        ((32, 32), np.float32, None),
        ((7, 7, 3), np.uint8, None),
        ((128,), np.uint8, None),
    ],
)
def test_what_counts_as_an_image(shape, dtype, axes):
    assert image_axes(spaces.Box(0, 255, shape, dtype)) == axes


def test_either_channel_order_gives_the_same_features():
    images = np.random.default_rng(0).integers(256, size=(2, 40, 50, 3), dtype=np.uint8)
    last, first = (
        Encoder(spaces.Box(0, 255, x.shape[1:], np.uint8), ModelSettings().model_dump(), 0).infer(x)
        for x in (images, images.transpose(0, 3, 1, 2))
    )
    assert last.any()
    np.testing.assert_array_equal(last, first)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
async def test_only_a_memory_solves_a_recall_task(tmp_path, memory):
    settings = {"envs": 32, "learn": {"unroll": 16, "epochs": 4, "lr": 3e-3}, **LEARNING}
    stop = {"return": 0.95, "steps": 30_000 if memory == "none" else 100_000}
    await asyncrl.train(env=Recall, dir=tmp_path, model={"memory": memory}, stop=stop, **settings)
    score = (await asyncrl.evaluate(tmp_path, episodes=100)).mean_return
    assert score < 0.7 if memory == "none" else score == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"learn": {"unroll": 32, "epochs": 4}, "env_config.channels_first": True}),
        ("dqn", {"learn": {"warmup": 100, "epsilon": 0.02, "batch": 32}, "model.hidden": [32]}),
        # These are pictures, which train in bfloat16 on a CPU that has it.
        ("ppo", {"learn": {"unroll": 32, "epochs": 4}, "env_config.zoom": 2}),
        ("dqn", {"learn": {"warmup": 100, "epsilon": 0.02, "batch": 32}, "env_config.zoom": 2}),
    ],
)
async def test_a_task_is_learned_from_pixels(tmp_path, algo, settings):
    stop = {"return": 0.95, "steps": 20_000}
    await asyncrl.train(env=Spot, algo=algo, dir=tmp_path, stop=stop, **LEARNING | settings)
    assert (await asyncrl.evaluate(tmp_path, episodes=50)).mean_return > 0.9


async def test_a_run_that_was_trained_on_a_gpu_evaluates_without_one(tmp_path):
    settings = {"learn": {"unroll": 8, "epochs": 1}, "stop": {"iterations": 1}, "envs": 2}
    result = await asyncrl.train(env=Spot, dir=tmp_path, **LEARNING | settings)
    on_cpu = await asyncrl.evaluate(tmp_path, episodes=6)
    checkpoint = checkpoints.load(result.checkpoint)
    moved = dataclasses.replace(checkpoint, settings=checkpoint.settings | {"device": "cuda:7"})
    checkpoints.save(tmp_path, moved, result.metrics)
    assert checkpoints.find(tmp_path).settings["device"] == "cuda:7"
    assert (await asyncrl.evaluate(tmp_path, episodes=6)).returns == on_cpu.returns
    with pytest.raises(asyncrl.UsageError, match="no such GPU"):
        await asyncrl.evaluate(tmp_path, episodes=6, device="cuda:7")


@pytest.mark.slow
@pytest.mark.parametrize("vectorize", ["sync", "vector_entry_point"])
async def test_atari_is_preprocessed_and_scored_unclipped(tmp_path, capfd, vectorize):
    settings = {
        "envs": 1,
        "vectorize": vectorize,
        "workers": 1,
        "learn": {"unroll": 64, "epochs": 1},
    }
    result = await asyncrl.train(
        env="ALE/Asterix-v5", dir=tmp_path, stop={"episodes": 1}, seed=0, **settings
    )
    assert checkpoints.find(tmp_path).spaces.observation.shape == (4, 84, 84)
    assert "Warning" not in capfd.readouterr().err
    assert result.metrics["episode_return"] % 50 == 0 < result.metrics["episode_return"]
    same = {"env": "ALE/Asterix-v5", "envs": 1, "workers": 0, "vectorize": vectorize}
    async with asyncrl.open_sampler(**same, policy=asyncrl.load_policy(tmp_path)) as sampler:
        assert sum(map(len, await sampler.sample(steps=2))) == 2


async def test_an_encoder_is_one_function_wherever_it_runs_or_is_refused(tmp_path):
    def moody(space):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.9))

    class Forgetful(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.basis = torch.randn(2, 3)

        def forward(self, observation):
            return observation @ self.basis

    settings = LEARNING | {
        "env": Recall,
        "stop": {"iterations": 2},
        "learn": {"lr": 0, "epochs": 1},
    }
    model = {"encoder": moody, "encoder_training": False}
    row = (await asyncrl.train(**settings, dir=tmp_path / "a", model=model)).metrics
    assert abs(row["kl"]) < 1e-6
    with pytest.raises(asyncrl.UsageError, match="register_buffer"):
        await asyncrl.train(**settings, dir=tmp_path / "b", model={"encoder": Forgetful})


@pytest.mark.slow
async def test_odd_entries_are_refused_or_ignored_or_read_by_ones_own_encoder(tmp_path):
    stop = {"return": 0.95, "steps": 20_000}
    settings = LEARNING | {"env": Wordy, "learn.unroll": 32, "stop": stop, "workers": 1}
    with pytest.raises(asyncrl.UsageError, match=r"model.ignore=\[odd/text\]"):
        await asyncrl.train(**settings, dir=tmp_path / "refused")
    with pytest.raises(asyncrl.UsageError, match="Did you mean 'odd/text'"):
        await asyncrl.train(**settings, dir=tmp_path / "refused", model={"ignore": ["odd/test"]})
    own = {"encoder": Reader, "encoder_config": {"size": 4}, "ignore": ["bit"]}
    for name, model in {"ignored": {"ignore": ["odd"]}, "read": own}.items():
        await asyncrl.train(**settings, dir=tmp_path / name, model=model)
        assert (await asyncrl.evaluate(tmp_path / name, episodes=20)).mean_return == 1
        env = Wordy()
        assert asyncrl.load_policy(tmp_path / name).predict(env.reset()[0])[0] == env.bit


async def test_an_encoder_without_a_name_must_be_given_again(tmp_path):
    def encoder(space):
        return torch.nn.Linear(2, 3)

    settings = LEARNING | {"env": Recall, "model.encoder": encoder, "learn.unroll": 4}
    await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 1})
    with pytest.raises(asyncrl.UsageError, match="Give it again"):
        await asyncrl.evaluate(tmp_path)
    assert len((await asyncrl.evaluate(tmp_path, model={"encoder": encoder})).returns) == 10
    assert asyncrl.load_policy(tmp_path, encoder=encoder).predict([0, 0])[0] in (0, 1)
    await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 2})
