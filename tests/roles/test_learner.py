"""The one learner loop: its snapshots, and a kind of replay that the runtime does not know."""

import functools
import time

import numpy as np
import pytest

import asyncrl
from asyncrl.algorithms.settings import LearnSettings
from asyncrl.data import Results
from asyncrl.replay import Buffer, source
from asyncrl.replay.source import ExperienceSource, LearnerBatch, SourceTraits
from asyncrl.storage import checkpoints
from tests.agents import Checker, Replaying
from tests.runs import CHECKED
from tests.simulators import Counting
from tests.waiting import until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("base", "counter"), [(Checker, "iterations"), (Replaying, "trained_steps")]
)
async def test_costly_snapshots_are_rare_and_the_last_is_exact(tmp_path, base, counter):
    saves = []

    class Costly(base):
        def save(self):
            saves.append(self.iterations)
            time.sleep(0.3)  # So the next that is not asked for is 30 s away.
            return super().save()

    settings = CHECKED | {"algo": Costly, "workers": 0}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 40})
    saved = checkpoints.load(result.checkpoint)
    assert result.metrics["iterations"] >= 40 and len(saves) <= 3
    assert saved.snapshot.state["iterations"] == saved.metrics["counts"][counter]
    assert saved.metrics["counts"][counter] == result.metrics[counter]


async def test_a_checkpoint_amid_training_holds_all_that_was_learned_before_it(tmp_path):
    async with asyncrl.open_run(**CHECKED, dir=tmp_path, workers=0) as run:
        for _ in range(5):
            learned = run.metrics()["iterations"] + 7
            await until(lambda learned=learned: run.metrics()["iterations"] >= learned)
            path = await run.save()
            saved = checkpoints.load(path)
            assert saved.snapshot.state["iterations"] == saved.metrics["counts"]["iterations"]
            assert checkpoints.metrics_of(path)["iterations"] == saved.snapshot.state["iterations"]
            assert saved.snapshot.state["iterations"] >= learned


@pytest.mark.slow
@pytest.mark.parametrize("base", [Checker, Replaying])
async def test_a_learner_that_never_ends_its_batch_does_not_hold_up_the_stop(tmp_path, base):
    stuck = []

    class Stuck(base):
        def learn(self, batch):
            yield from super().learn(batch)
            while self.iterations >= 400:
                stuck.append(True)
                time.sleep(0.01)
                yield {"loss": 0.0}

    settings = CHECKED | {"algo": Stuck, "workers": 0}
    async with asyncrl.open_run(**settings, dir=tmp_path) as run:
        await until(lambda: stuck)
        await run.save()
    saved = checkpoints.load(run.result.checkpoint)
    counter = "iterations" if base is Checker else "trained_steps"
    assert 0 < saved.snapshot.state["iterations"] == saved.metrics["counts"][counter] < 400


async def test_a_report_amid_the_first_iteration_does_not_end_a_short_run(tmp_path):
    class Slow(Counting):
        def step(self, action):
            time.sleep(0.005)
            return super().step(action)

    class Reporting(Checker):
        def report(self, batch):
            return {}

    settings = {"env": Slow, "algo": Reporting, "envs": 1, "workers": 0, "learn.unroll": 64}
    result = await asyncrl.train(
        **settings, dir=tmp_path, stop={"steps": 5}, every={"report": 0.01}
    )
    assert result.metrics["iterations"] == 1


async def test_a_buffer_that_keeps_failing_ends_the_run_though_its_saved_rows_still_serve(tmp_path):
    broken = []

    class Failing(Buffer):
        def add(self, unrolls):
            if broken:
                raise RuntimeError("no more rows")
            super().add(unrolls)

    settings = CHECKED | {"algo": Replaying, "workers": 0, "learn.train_ratio": -1}
    with pytest.raises(asyncrl.RunFailed, match="no more rows"):
        async with asyncrl.open_run(**settings, dir=tmp_path, replay={"factory": Failing}) as run:
            await until(lambda: run.metrics()["updates"])
            await run.save()
            broken.append(True)
            await until(lambda: run.metrics()["role_restarts"] > 10)


async def test_when_snapshots_are_taken_does_not_change_the_averaged_weights(tmp_path):
    settings = {"env": "CartPole-v1", "envs": 2, "workers": 0, "seed": 0, "deterministic": True}
    settings |= {"learn": {"unroll": 8, "epochs": 1, "weight_averaging": 0.5}}
    weights = []
    for name, every in (("often", 0.001), ("seldom", 1000)):
        stop, folder = {"iterations": 30}, tmp_path / name
        result = await asyncrl.train(**settings, dir=folder, stop=stop, every={"save": every})
        weights.append(checkpoints.load(result.checkpoint).snapshot.weights)
    np.testing.assert_equal(*weights)


async def test_the_example_of_an_experience_source_works(tmp_path):
    lines = [line[4:] for line in source.__doc__.splitlines() if line.startswith("    ")]
    names = {"asyncrl": asyncrl, "functools": functools}
    exec("\n".join(lines), names)
    seen = []

    class Reader(Checker):
        Settings = names["MyAlgorithm"].Settings

        def learn(self, batch):
            seen.append(int(batch.valid.sum()))
            yield {"loss": 0.0}

    settings = CHECKED | {"algo": Reader, "workers": 0}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"updates": 20})
    assert len(seen) >= 20 and sum(seen) == result.metrics["trained_steps"] > 0


class Totals(ExperienceSource):
    """Hands out the number of steps that it has ever been given, once for each unroll message."""

    def __init__(self, unroll):
        super().__init__(SourceTraits(unroll=unroll, iteration_steps=100))
        self.total, self.due = 0, []

    async def open(self, spaces, env_steps, saved, store):
        self.total = saved["total"] if saved else 0
        return []

    def add(self, experience, sender):
        self.total += int(experience.stepped.sum())
        self.due.append(self.total)

    def grant(self):
        return self.waiting.take() if not self.due else [], 0

    def next_batches(self):
        due, self.due = self.due, []
        return [LearnerBatch(Results([total], 0), {"trained_steps": 1}) for total in due]

    def feedback(self, feedback):
        pass

    def report_batches(self):
        return {}

    async def save(self):
        return {"total": self.total}


class Totalling(Checker):
    class Settings(LearnSettings):
        unroll: int = 4

        def experience_source(self, options):
            return functools.partial(Totals, self.unroll)

    def learn(self, batch):
        yield {"total": batch.values[0]}


@pytest.mark.parametrize("place", ["main", "process"])
async def test_a_new_kind_of_replay_needs_only_a_source_and_settings(tmp_path, place):
    settings = CHECKED | {"algo": Totalling, "workers": 0, "replay.place": place}
    first = await asyncrl.train(**settings, dir=tmp_path, stop={"total": 500})
    total = checkpoints.load(first.checkpoint).replay["total"]
    assert 500 <= total <= first.metrics["env_steps"]
    second = await asyncrl.train(**settings, dir=tmp_path, stop={"total": total + 100})
    assert second.metrics["env_steps"] - first.metrics["env_steps"] >= 100
    assert checkpoints.load(second.checkpoint).replay["total"] >= total + 100
