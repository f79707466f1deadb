"""The calls that a learner's thread makes into an agent, and the checks on what comes back."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, Protocol

import anyio
import numpy as np
from pydantic import ValidationError

from asyncrl.actors.platform import keep_freed_memory
from asyncrl.algorithms.joint_learner import JointLearner
from asyncrl.data import AgentSpec, Learner
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.samples import PRIORITIES
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, as_array
from asyncrl.errors import UsageError
from asyncrl.roles.averaging import WeightAverage
from asyncrl.roles.messages import Begin, Learned, Snapshot
from asyncrl.roles.threads import ThreadTuner
from asyncrl.roles.warm_start import WarmStart
from asyncrl.stats.faults import Fault
from asyncrl.wire import WireError, decode, encode

_DECLARE = (
    "Settings and policy are read from algo itself, before it is called, so in place of a "
    "function give functools.partial(TheClass, ...), or copy those attributes to the function."
)


class Followers(Protocol):
    """The other learners, if there are several."""

    def give(self, order: Any) -> None:
        """Have them start from a `Begin`, or learn from a batch."""

    def done(self) -> None:
        """Note that the batch has been learned to its end."""


@dataclass(frozen=True)
class LearnerSpec:
    algorithm: Callable[[AgentSpec], Learner]
    agent: AgentTemplate
    report_every: float
    warm_start: WarmStart | None
    data_parallel: Followers | None = field(default=None, kw_only=True)
    weight_averaging: float = field(default=0.0, kw_only=True)
    most_threads: int = field(default=0, kw_only=True)
    """How many a learner that has `set_threads` may be given, if that proves faster."""


class Agent:
    """A `Learner`, and what it has done since `account` was last called."""

    def __init__(self, plan: LearnerSpec, begin: Begin) -> None:
        keep_freed_memory()
        spaces, build = Spaces.restore(begin.spaces), partial(_build, plan.algorithm)
        learner: Learner = (
            JointLearner(build, plan.agent, spaces)
            if spaces.policy_map
            else build(plan.agent.spec(spaces))
        )
        self._learner = learner
        if begin.state is not None:
            learner.load(copy.deepcopy(begin.state))  # Its own to write to.
        elif plan.warm_start:
            fresh = decode(_encode_state(learner.save()))  # In the same containers as the lent.
            keys = getattr(learner, "weight_keys", fresh.keys())
            learner.load(copy.deepcopy(plan.warm_start.apply(fresh, keys)))
        self._data_parallel = plan.data_parallel
        if plan.data_parallel:
            plan.data_parallel.give(Begin(begin.spaces, decode(_encode_state(learner.save())), {}))
        self._tuner = None
        if plan.most_threads > plan.agent.threads and hasattr(learner, "set_threads"):
            self._tuner = ThreadTuner(plan.agent.threads, plan.most_threads, learner.set_threads)
        self._has_saved = False
        self._average = WeightAverage(plan.weight_averaging)
        self._run_updates = begin.counts.get("updates", 0)
        self.newest_weights: dict[str, Array] = {}
        self.reports = hasattr(learner, "report")
        self._history: dict[str, list[Any]] = defaultdict(list)
        self._updates = self._skipped = 0

    def learn(self, batch: Any) -> Array | None:
        """Train on `batch`, and return its priorities if the learner gave any."""
        if self._data_parallel:
            self._data_parallel.give(batch)
        began, before = monotonic(), self._updates
        steps, priorities = self._learner.learn(batch), None
        if steps is None or isinstance(steps, Mapping):
            raise UsageError("learn must yield its metrics after each gradient step, not return.")
        for metrics in steps:
            anyio.from_thread.check_cancelled()
            if not math.isfinite(metrics.get("loss", 0.0)):
                self._skipped += 1
                continue
            self._updates += 1
            self._run_updates += 1
            for name, value in metrics.items():
                if name == PRIORITIES:
                    priorities = np.array(as_array(value), np.float64)
                else:
                    self._history[name].append(value)
        if self._data_parallel:
            self._data_parallel.done()
        if self._tuner:
            self._tuner.note(self._updates - before, monotonic() - began)
        return priorities

    def account(self) -> tuple[dict[str, int], dict[str, float]]:
        """Return the counts of updates, and the means of their metrics."""
        counts = {"updates": self._updates, "skipped_updates": self._skipped}
        means = {name: _mean(name, values) for name, values in self._history.items()}
        self._history.clear()
        self._updates = self._skipped = 0
        return counts, means

    def weights(self) -> dict[str, Array]:
        """Return the newest weights, to act with. They also join the average that is saved."""
        weights = {name: as_array(array) for name, array in self._learner.weights().items()}
        for name, array in weights.items():
            if array.dtype.kind not in "biufc":
                raise UsageError(
                    f"weights returned '{name}', which is not an array of numbers. "
                    "Return a flat dict of them."
                )
            if not np.isfinite(array).all():
                raise FloatingPointError(f"the weights '{name}' are no longer finite")
        self._average.add(weights, self._run_updates)
        self.newest_weights = weights
        return weights

    def snapshot(self) -> Snapshot:
        self.weights()
        snapshot = Snapshot(self._average.weights, self._learner.save())
        if not self._has_saved:  # Or the run would find out only at its first checkpoint.
            _encode_state(snapshot.state)
            self._has_saved = True
        return snapshot

    def report(self, batches: Mapping[str, Sequence[Any]]) -> Learned:
        """Numbers are averaged over the batches, and arrays are the last batch's.

        A report is not worth a run, so one that fails is only a fault.
        """
        learner: Any = self._learner
        values: dict[str, list[Array]] = defaultdict(list)
        try:
            for prefix, own in batches.items():
                for batch in own:
                    for name, value in learner.report(batch).items():
                        if (array := np.array(as_array(value))).dtype.kind not in "biuf":
                            raise TypeError(f"'{name}' is not a number or an array of them")
                        values[f"{prefix}report/{name}"].append(array)
            means = {name: _mean(name, own) for name, own in values.items() if not own[-1].ndim}
        except Exception as error:
            return Learned(faults=[Fault.of("the agent's report", error)])
        arrays = {name: own[-1] for name, own in values.items() if name not in means}
        return Learned(metrics=means, report=arrays)


def _build(algorithm: Callable[[AgentSpec], Learner], spec: AgentSpec) -> Learner:
    try:
        learner = algorithm(spec)
    except ValidationError as error:
        raise UsageError(f"algo refused its settings. {_DECLARE}\n{error}") from error
    kind = type(learner).__name__
    for method in ("learn", "weights", "save", "load"):
        if not hasattr(learner, method):
            raise UsageError(
                f"algo gave a {kind}, which has no {method} method. "
                "See docs/agents.md for what it needs."
            )
    makers = algorithm, getattr(algorithm, "func", None)
    for name in ("Settings", "policy"):
        is_declared = any(hasattr(maker, name) for maker in makers)
        if isinstance(getattr(learner, name, None), type) and not is_declared:
            raise UsageError(f"algo gave a {kind}, whose {name} came too late. {_DECLARE}")
    return learner


def _encode_state(state: Any) -> bytes:
    try:
        return encode(state)
    except WireError as error:
        raise UsageError(
            f"the agent's save() returned what no checkpoint can hold ({error}). "
            "Return NumPy arrays and plain data; for a tensor, a copy of tensor.numpy()."
        ) from error


def _mean(name: str, values: list[Any]) -> float:
    try:
        return sum(map(float, values)) / len(values)
    except (TypeError, ValueError):
        raise UsageError(
            f"the agent's metric '{name}' is not one number. Return arrays from report instead."
        ) from None
