"""Self-play against a pool: who meets whom, what is learned from, and what is kept."""

import dataclasses
import shutil
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.opponent_pool import CHANCES, NUMBERS, OpponentPool, OpponentPoolSpec
from asyncrl.algorithms.self_play_policy import SelfPlayPolicy
from asyncrl.algorithms.settings import ModelSettings, OnPolicySettings, TransitionSettings
from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.config.registry import find_algorithm
from asyncrl.config.resolve import find_env
from asyncrl.config.training import resolve_training
from asyncrl.data import Decision
from asyncrl.data.joint import join_spaces
from asyncrl.data.policy_map import PolicyMap
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.spaces import Spaces
from asyncrl.nets.features import Features
from asyncrl.storage import checkpoints
from asyncrl.training.progress import describe_row
from tests import games
from tests.agents import Weightless
from tests.runs import ROOT, read_lines

pytestmark = pytest.mark.anyio
QUIET = {"workers": 0, "seed": 0, "learner.threads": 1, "faults.restart": False}
TICTACTOE = {"env": "classic/tictactoe-v3", "learn": {"unroll": 16, "epochs": 1}}


class Middling(Weightless):
    """Always bids 1, and notes the observations of its own moves. It needs `workers=0`."""

    learned = Counter()  # noqa: RUF012

    class Settings(OnPolicySettings):
        unroll: int = 5

    def __init__(self, spec):
        pass

    def initial_state(self, count):
        return ()

    def act(self, rows, state, explore):
        return Decision(np.ones(len(rows.streams), int))

    def learn(self, batch):
        valid = batch.valid
        self.note(batch.observation[:-1][valid], batch.action[valid], batch.reward[1:][valid])
        yield {}

    def note(self, *columns):
        self.learned.update(zip(*(column.tolist() for column in columns), strict=True))


class ReplayMiddling(Middling):
    class Settings(TransitionSettings):
        warmup: int = 0
        train_ratio: float = 1
        ahead: int = 2

    def learn(self, batch):
        self.note(batch.observation, batch.action, batch.reward)
        yield {}


class Low:
    bid = 0

    def __init__(self, spec):
        pass

    def act(self, rows, state, explore):
        return Decision(np.full(len(rows.streams), self.bid))


class High(Low):
    bid = 2


class Counting(Low):
    """Takes the first free square, and checks its memory against the board. It is async."""

    def initial_state(self, count):
        return np.zeros(count, int)

    async def act(self, rows, state, explore):
        own_pieces = rows.observation["observation"][..., 0].sum((1, 2))
        assert (own_pieces == state)[~rows.is_last].all()
        return Decision(rows.observation["action_mask"].argmax(1), state + 1)


@pytest.mark.parametrize("algo", [Middling, ReplayMiddling])
async def test_only_its_own_moves_are_learned_from_on_both_sides_and_mostly_where_it_loses(
    tmp_path, algo
):
    Middling.learned.clear()
    pool = {"opponents": [Low, High], "current": 0}
    result = await asyncrl.train(
        env=games.Bidding, algo=algo, self_play=pool, **QUIET, dir=tmp_path, stop={"steps": 3000}
    )
    learned = Middling.learned
    assert learned.keys() == {(side, 1, reward) for side in (0, 1) for reward in (-1, 1)}
    assert learned[0, 1, -1] == pytest.approx(learned[1, 1, -1], rel=0.15)
    assert learned[0, 1, -1] > 4 * learned[0, 1, 1]
    row = result.metrics
    assert (
        row["self_play/against/Low/win_rate"] == 1 and row["self_play/against/High/win_rate"] == 0
    )
    assert row["self_play/win_rate"] < 0.1 and "wins" in describe_row(row)


async def test_an_opponent_keeps_its_memory_through_a_game(tmp_path):
    pool = {"opponents": [Counting, "Random"], "pool": 2, "every": 100}
    settings = TICTACTOE | QUIET | {"model.memory": "gru", "self_play": pool}
    row = (await asyncrl.train(**settings, dir=tmp_path, stop={"steps": 1500})).metrics
    assert 0 < row["self_play/against/Counting/win_rate"] < 1 and row["self_play/pool"] == 2
    assert "rating" in describe_row(row)


def test_the_pool_favours_the_versions_that_win_and_rates_by_them():
    pool = OpponentPool(OpponentPoolSpec(size=2, every=10, current=0.2, fixed=()))
    for steps in (0, 9, 10):
        pool.add_version_if_due(steps, lambda steps=steps: {"w": np.array(steps)})
    for _ in range(400):
        for score in (1, 1, 1, 0):
            pool.add_game(2, score)
    # Winning three games in four is 191 Elo points.
    assert pool.metrics()["self_play/rating"] == pytest.approx(191, abs=10)
    for _ in range(200):
        pool.add_game(1, 0)
    weights = pool.weights()
    assert weights[NUMBERS].tolist() == [0, 1, 2] and weights["opponents:2/w"] == 10
    assert weights[CHANCES] == pytest.approx([0.2, 0.75, 0.05], abs=0.02)

    pool.add_version_if_due(20, lambda: {"w": np.array(20)})
    again = OpponentPool(OpponentPoolSpec(size=2, every=10, current=0.2, fixed=()))
    again.load(pool.save())
    assert again.weights()[NUMBERS].tolist() == [0, 2, 3] and again.metrics() == pool.metrics()


def test_a_version_that_a_restarted_learner_numbers_alike_replaces_the_lost_one():
    class Notes(Low):
        built = []  # noqa: RUF012

        def initial_state(self, count):
            return ()

        def set_weights(self, weights):
            self.built.append(int(weights["w"]))

    game = games.Bidding()
    each = Spaces(game.observation_space("a"), game.action_space("a"))
    joint = join_spaces({"a": each, "b": each})
    joint = dataclasses.replace(joint, policy_map=PolicyMap({"a": "all", "b": "all"}, [], []))
    policy = SelfPlayPolicy(Notes, AgentTemplate(ModelSettings().model_dump(), {}, 0), joint, ())
    for value in (1, 1, 2):
        pool = OpponentPool(OpponentPoolSpec(size=2, every=10, current=0, fixed=()))
        pool.add_version_if_due(0, lambda value=value: {"all/w": np.array(value)})
        policy.set_weights({"all/w": np.array(0)} | pool.weights())
    assert [value for value in Notes.built if value] == [1, 2]


def test_a_full_pool_spans_the_whole_run_and_is_densest_at_its_end():
    pool = OpponentPool(OpponentPoolSpec(size=8, every=1, current=0, fixed=()))
    for steps in range(1000):
        pool.add_version_if_due(steps, dict)
    _, *numbers = pool.weights()[NUMBERS]
    gaps = np.diff([0, *numbers])
    assert len(numbers) == 8 and numbers[-1] == 1000
    assert gaps.max() < 400 and gaps[-3:].sum() < gaps[:3].sum() / 3


async def test_a_resumed_run_has_its_pool_and_needs_no_other_run(tmp_path):
    other, folder = tmp_path / "older", tmp_path / "run"
    await asyncrl.train(
        **TICTACTOE, **QUIET, model={"hidden": [3], "memory": "lstm"}, dir=other, stop={"steps": 1}
    )
    settings = TICTACTOE | QUIET | {"self_play": {"pool": 9, "every": 300, "opponents": other}}
    settings["eval"] = {"against": other, "every_steps": 10_000, "episodes": 2}
    first = (await asyncrl.train(**settings, dir=folder, stop={"steps": 1000})).metrics
    shutil.rmtree(other)
    assert not any("opponents" in name for name in asyncrl.load_policy(folder).weights)
    row = (await asyncrl.train(dir=folder, stop={"iterations": first["iterations"] + 1})).metrics
    assert 3 <= first["self_play/pool"] <= row["self_play/pool"]
    assert "self_play/against/older/win_rate" in row and "eval/against/older/win_rate" in row


async def test_the_best_is_chosen_by_opponents_or_by_rating_and_otherwise_not_at_all(tmp_path):
    async def train(name, **settings):
        common = {
            "env": games.Bidding,
            "eval.every_steps": 300,
            "learn.unroll": 16,
            "learn.lr": 1e-2,
        }
        return await asyncrl.train(
            **common | QUIET | settings, dir=tmp_path / name, stop={"steps": 1000}
        )

    plain = await train("plain")
    assert plain.best is None and not (plain.dir / "best").exists()
    assert "eval.against" in read_lines(plain.dir / "faults.jsonl")[0]["what"]

    judged = await train("judged", eval={"against": [Low, High]})
    best = checkpoints.metrics_of(judged.best)
    assert best["eval/against/Low/win_rate"] == best["eval/against/High/draw_rate"] == 1
    assert best["eval/win_rate"] == best["eval/episode_return"] == 0.5

    class Together(games.Bidding):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, {agent: -float(action) for agent, action in actions.items()}, *rest

    perfect = await train("together", env=Together)
    assert checkpoints.metrics_of(perfect.best)["eval/episode_return"] == 0

    rated = await train("rated", self_play={"pool": 3})
    assert checkpoints.metrics_of(rated.best)["self_play/rating"] > 20


@pytest.mark.parametrize(
    ("first", "later", "metric"),
    [
        ({}, {"every_steps": 90}, "self_play/rating"),
        ({}, {"against": "random"}, "eval/episode_return"),
        ({"against": "random", "metric": "self_play/rating"}, {"episodes": 2}, "self_play/rating"),
        ({"metric": "eval/episode_return"}, {"every_steps": 90}, "eval/episode_return"),
    ],
)
def test_a_resumed_run_keeps_a_metric_that_was_chosen(first, later, metric):
    def resolve(evaluation, stored):
        given = {"env": "classic/tictactoe-v3", "self_play.pool": 2, "eval": evaluation}
        layers = SettingLayers(given=[Layer("given", given)], stored=Layer("stored", stored))
        return resolve_training(layers, find_env(layers), find_algorithm("ppo", stored=False))

    stored = resolve({"every_steps": 100} | first, {}).stored
    assert resolve(later, stored).settings.eval.metric == metric


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env": "CartPole-v1", "self_play.pool": 1}, "nobody to play against"),
        ({"self_play.opponents": "randm"}, "does not exist"),
        ({"self_play.opponents": [3]}, "a class with an act method"),
        ({"self_play.opponents": "tests.games:Bidding"}, "not a class with an act method"),
        ({"eval.against": "random"}, "without eval.every_steps"),
        ({"self_play.pool": 1, "stop": {"self_play/ratings": 1}}, "self_play/rating"),
    ],
)
async def test_a_mistake_is_named(tmp_path, settings, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(
            **{"env": games.Bidding, "stop": {"steps": 1}} | QUIET | settings, dir=tmp_path
        )


@pytest.mark.parametrize(
    ("space", "is_board"),
    [
        (spaces.Box(0, 1, (6, 7, 2), np.int8), True),
        (spaces.Box(0, 1, (8, 8, 111), bool), True),
        (spaces.Box(-1, 1, (5, 5), np.int64), True),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), False),
        (spaces.Box(0, 1, (6, 7, 2)), False),
        (spaces.Box(0, 1000, (6, 7), np.int64), False),
    ],
)
def test_a_board_is_told_from_a_table(space, is_board):
    assert bool(Features(space, dict(ModelSettings(small_boards=True))).encoded_paths) == is_board
    assert not Features(space, dict(ModelSettings())).encoded_paths


@pytest.mark.slow
async def test_the_example_of_connect_four_has_a_cnn_and_its_searches_are_strong(tmp_path):
    config = ROOT / "examples/connect_four.yaml"
    await asyncrl.train(config=config, envs=8, **QUIET, dir=tmp_path, stop={"steps": 500})
    assert any(weight.ndim == 4 for weight in asyncrl.load_policy(tmp_path).weights.values())
    searches = ROOT / "examples/connect_four.py"
    for name in ("Depth2", "Depth4"):
        scores = await asyncrl.evaluate(
            tmp_path, against=f"{searches}:{name}", explore=True, episodes=20
        )
        assert scores.losses >= 16
