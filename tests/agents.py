"""Agents without torch, so that a run of one starts in a fraction of a second."""

import math
import os

import numpy as np

from asyncrl.algorithms.settings import OnPolicySettings, SequenceSettings
from asyncrl.data import Decision


def code(observation):
    """Return an action that belongs to this row of this `Counting` env and to no other nearby."""
    return (observation[..., 0] * 1000 + observation[..., 2] % 1000).astype(np.int64)


def check(holds, complaint):
    if not np.all(holds):
        raise AssertionError(complaint)


class Weightless:
    """The methods of an agent that has nothing to publish, save or load."""

    def weights(self):
        return {}

    def save(self):
        return {}

    def load(self, state):
        pass

    def set_weights(self, weights):
        pass


class Checker:
    """Both halves. It raises unless `Counting` envs' rows come whole, once each, and in order.

    Its memory is its stream's number and how many rows of the episode it has seen.
    """

    class Settings(OnPolicySettings):
        unroll: int = 8
        gaps: bool = False
        """Whether rows may be missing between unrolls, as after the death of a process."""
        restarts: bool = False
        """Whether the learner may go back to a snapshot, and so fall behind the run's count."""
        diverge_at: int | None = None
        diverge_for: int = 1 << 30

    def __init__(self, spec):
        self.settings = self.Settings(**spec.learn)
        self.iterations = 0
        self.last_rows = {}

    def initial_state(self, count):
        return {"stream": np.full(count, -1), "seen": np.zeros(count, np.int64)}

    def set_weights(self, weights):
        self.version = int(weights["iterations"])

    def act(self, rows, state, explore):
        check(rows.observation[:, 0] == rows.streams, "a row has another stream's number")
        check(state["stream"] == np.where(rows.is_first, -1, rows.streams), "another's memory")
        state = {"stream": rows.streams, "seen": state["seen"] + 1}
        extras = {"seen": state["seen"], "version": np.full(len(rows.streams), self.version)}
        return Decision(code(rows.observation), state, extras)

    def learn(self, batch):
        settings, stepped, observation = self.settings, batch.stepped, batch.observation
        index, life, row, time = np.moveaxis(observation, -1, 0)
        check(np.isfinite(observation), "an observation is not finite")
        check(index == batch.streams, "a row is in another stream's unroll")
        check(batch.action == code(observation[:-1]), "an action is stored with another row")
        check((batch.reward[1:] == batch.action)[stepped], "an action went to another env")
        check((np.diff(row, axis=0) == 1)[stepped], "a row is lost or repeated")
        check((np.diff(life, axis=0) == 0)[stepped], "a step crosses a restart")
        check(~(batch.is_last[:-1] & stepped), "a step crosses a reset")
        check(~batch.is_terminal | (batch.is_last & (index % 2 == 0)), "a false termination")
        forgotten = batch.version - batch.extras["version"]
        check(forgotten >= 0 if settings.restarts else forgotten == 0, "a row has a wrong version")
        check((self.iterations - batch.version <= settings.max_lag)[batch.valid], "too old")
        seen = np.where(batch.is_first[0], 0, batch.state["seen"])
        for t in range(settings.unroll):
            seen = np.where(batch.is_first[t], 0, seen) + 1
            check(batch.extras["seen"][t] == seen, "memory is out of step with the rows")
        if not settings.gaps:
            check(batch.is_first == (time == 0), "an episode is cut short")
            check((np.diff(row, axis=0) == 1) | (np.diff(life, axis=0) > 0), "a row is lost")
            for column, stream in enumerate(batch.streams.tolist()):
                first, last = ((life[t, column], row[t, column]) for t in (0, -1))
                check(self.last_rows.get(stream, (first[0], 0)) == first, "an unroll is lost")
                self.last_rows[stream] = last
        self.iterations += 1
        since = self.iterations - (settings.diverge_at or math.inf)
        yield {"loss": math.nan if 0 <= since < settings.diverge_for else 0.0, "pid": os.getpid()}

    def weights(self):
        return {"iterations": np.array(self.iterations)}

    def save(self):
        return {"iterations": self.iterations}

    def load(self, state):
        self.iterations = state["iterations"]


class Replaying(Checker):
    """`Checker`, for sequences from replay. It counts the rows that it has trained on."""

    class Settings(SequenceSettings):
        train_ratio: float = 4
        batch: int = 4
        length: int = 5
        context: int = 1
        warmup: int = 0
        iteration_steps: int = 100
        diverge_at: int | None = None

    def learn(self, batch):
        self.check(batch)
        check(batch.action.shape[0] == batch.context + self.settings.length, "the wrong length")
        self.iterations += batch.action[batch.context :].size
        diverged = self.iterations >= (self.settings.diverge_at or math.inf)
        yield {"loss": math.nan if diverged else 0.0, "priorities": 1 + batch.streams}

    def report(self, batch):
        self.check(batch)
        return {"stream": batch.streams.max(), "rows": len(batch.action)}

    def check(self, batch):
        stepped, (index, life, row, _) = batch.stepped, np.moveaxis(batch.observation, -1, 0)
        check(index == batch.streams, "a sequence mixes streams")
        check(batch.action == code(batch.observation), "an action is stored with another row")
        check((batch.reward[1:] == batch.action[:-1])[stepped], "a reward is another action's")
        check((np.diff(row, axis=0) == 1)[stepped], "a break in the rows is not marked")
        check((np.diff(life, axis=0) == 0)[stepped], "a restart is not marked")
        check(~(batch.is_last[:-1] & stepped), "the end of an episode is not marked")
        check((np.diff(batch.extras["seen"], axis=0) == 1)[stepped], "memory is out of order")
        if batch.context:
            check(batch.state["seen"] + 1 == batch.extras["seen"][0], "another row's memory")
