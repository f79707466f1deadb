"""Put one folder through a seeded, random series of events, and check what must survive them."""

import json
import random
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import pairwise

import anyio
import numpy as np
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.config.sources import read_config
from asyncrl.data import Decision
from asyncrl.storage import checkpoints
from asyncrl.storage.layout import metric_lines
from tests.runs import flags, launch
from tests.shops import Clerk, Shop
from tests.waiting import wait_until

USERS_NAMES = (
    *("notes.txt", "address", "token", ".config.yaml.draft", "best/model.zip", "best-1/mine"),
    *("checkpoints/500/model.pt", "checkpoints/.trash/x", "best/checkpoints/7/model.pt"),
    "replay/000001.msgpack",
)


class PaysTheAction(Shop):
    """An env whose reward is the action times `odds`. Its port changes nothing."""

    def __init__(self, odds=1, port=0):
        super().__init__(length=2, actions=spaces.Discrete(1000))
        self.odds = odds

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.odds * action), *rest


class Erratic(Clerk):
    """An agent that gets better and worse as it learns."""

    def act(self, rows, state, explore):
        return Decision(np.full(len(rows.streams), self.action))

    def set_weights(self, weights):
        self.action = weights["lessons"] * 7919 % 1000


class FolderModel:
    """A run's folder, and a model of what must survive in it.

    Each public method but `check` is one event. The attributes are the model.
    """

    def __init__(self, root, seed):
        self.rng = random.Random(seed)
        self.run = root / "run"
        self.other_run = root / "other_run"
        self.settings = {
            "env": f"{__file__}:PaysTheAction",
            "algo": f"{__file__}:Erratic",
            "env_config": {"odds": 1, "port": 0},
            "seed": 1,
            "stop": {"iterations": 1e9},
            "envs": 2,
            "workers": 0,
            "keep_checkpoints": 1,
            "eval": {"every_steps": 20, "episodes": 1},
            "every": {"log": 0.005, "save": 0.05},
        }
        self.users_files = {}
        self.notes = []
        self.best_ever = {}  # By env_config: the best score that was ever in best/.
        self.outcomes = Counter()
        to_restore = self.settings | {"dir": self.other_run, "stop": {"iterations": 9}}
        anyio.run(partial(asyncrl.train, **to_restore))

    def train(self, **more):
        try:
            anyio.run(partial(self._train, more))
        except asyncrl.UsageError as error:
            assert "every checkpoint in" in str(error) or (more and "holds a run" in str(error))
            self.outcomes["refused"] += 1
            return
        self.outcomes["restored" if more else "trained"] += 1
        shown = read_config(self.run / "config.yaml").values["env_config"]
        for path in checkpoints.numbered(self.run / "best"):
            assert checkpoints.load(path).settings["env_config"] == shown
        last = self._rows()[-1]
        saved = checkpoints.find(self.run).metrics["counts"]
        assert last["iterations"] == saved["iterations"] and shown == self.settings["env_config"]

    def restore(self):
        self.train(restore=self.other_run)

    def kill(self):
        settings = self.settings | {"every": {"log": 0.005, "save": self.rng.choice([0.001, 99])}}
        status = self.run / "status.json"
        goal = self.rng.choice([0, 1, 200])
        with launch("train", *flags(settings), "--dir", self.run) as process:

            def has_gone_far_enough():
                with suppress(FileNotFoundError):
                    shown = json.loads(status.read_text())
                    return shown["pid"] == process.pid and shown["metrics"]["iterations"] >= goal

            wait_until(lambda: process.poll() is not None or has_gone_far_enough())
            self.outcomes["killed" if process.poll() is None else "refused"] += 1

    def change_settings(self):
        key = self.rng.choice(["odds", "port"])
        self.settings["env_config"] = self.settings["env_config"] | {key: self.rng.randint(1, 3)}
        self.settings["envs"] = self.rng.randint(1, 4)

    def damage(self):
        paths = checkpoints.numbered(self.run / self.rng.choice([".", "best"]))
        for path in paths[-1:]:
            (path / self.rng.choice(["manifest.json", "weights.safetensors"])).write_bytes(b"{")
            self.best_ever = self._best_scores()

    def remove_checkpoints(self):
        for path in checkpoints.numbered(self.run):
            for name in ("manifest.json", "weights.safetensors", "learner.msgpack", "run.msgpack"):
                (path / name).unlink()

    def add_users_file(self):
        if (self.run / "config.yaml").exists():
            path = self.run / self.rng.choice(USERS_NAMES)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.users_files.setdefault(path, self.rng.randbytes(9)))

    def add_users_note(self):
        """Add a note to a checkpoint and to the metrics. It may move along with what it is in."""
        note = f"note {self.rng.random()}\n"
        for path in checkpoints.numbered(self.run)[-1:]:
            for file in (path / "notes.md", self.run / "metrics.jsonl"):
                with file.open("a") as text:
                    text.write(f"\n{note}")
                self.notes.append((file.name, note))

    def check(self):
        """Assert that the user's files, each env's best score and a single history are intact."""
        for path, data in self.users_files.items():
            assert path.read_bytes() == data
        for name, note in self.notes:
            assert any(note in path.read_text() for path in self.run.rglob(name))
        scores = self._best_scores()
        assert all(scores.get(env, -1) >= record for env, record in self.best_ever.items())
        self.best_ever = scores
        for before, after in pairwise(self._rows()):
            assert all(before[key] <= after[key] for key in ("seconds", "env_steps", "iterations"))

    async def _train(self, more):
        async with asyncrl.open_run(**self.settings, **more, dir=self.run) as run:
            start = run.metrics()["iterations"]
            async for row in run:
                if row["iterations"] > start + 20 and "eval/env_steps" in row:
                    break

    def _rows(self):
        return list(metric_lines(self.run).rows())

    def _best_scores(self):
        scores = {}
        for folder in self.run.rglob("best*"):
            for path in checkpoints.numbered(folder):
                with suppress(checkpoints.Damaged):
                    env = str(checkpoints.load(path).settings["env_config"])
                    score = checkpoints.metrics_of(path)["eval/episode_return"]
                    scores[env] = max(scores.get(env, score), score)
        return scores


WEIGHTS = {
    FolderModel.train: 6,
    FolderModel.kill: 3,
    FolderModel.change_settings: 3,
    FolderModel.restore: 2,
    FolderModel.damage: 2,
    FolderModel.remove_checkpoints: 2,
    FolderModel.add_users_file: 3,
    FolderModel.add_users_note: 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_series_of_events_costs_a_users_file_a_best_policy_or_its_one_history(tmp_path, seed):
    model = FolderModel(tmp_path, seed)
    events = [event for event, count in WEIGHTS.items() for _ in range(2 * count)]
    model.rng.shuffle(events)
    for event in events:
        print(event.__name__)
        event(model)
        model.check()
    assert model.outcomes["trained"] and model.outcomes["killed"]
    assert model.best_ever and model.users_files
