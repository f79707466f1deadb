"""The learner's calls into an algorithm, with checks on what the user's code returns."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
from asyncrl.replay.source import AnyBatch
from asyncrl.roles.messages import Begin, Learned, Snapshot
from asyncrl.roles.threads import ThreadTuner
from asyncrl.roles.warm_start import WarmStart
from asyncrl.roles.weights import WeightAverage
from asyncrl.stats.faults import Fault
from asyncrl.wire import WireError, decode, encode

_DECLARE = (
    "Settings and policy are read from algo itself, before it is called, so in place of a "
    "function give functools.partial(TheClass, ...), or copy those attributes to the function."
)


class Followers(Protocol):
    """The other learners of a data-parallel group."""

    def send(self, work: Begin | AnyBatch) -> None:
        """Have them start from a `Begin`, or learn from a batch."""

    def end_batch(self) -> None:
        """Note that the batch has been learned to its end."""


@dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    """What the learner role is built from."""

    algorithm: Callable[[AgentSpec], Learner]
    agent: AgentTemplate
    on_policy: bool = True
    """Whether each batch is an iteration, after which the weights are always published."""
    versions_kept: int = 1
    """How many of the newest versions of the weights no inference server may miss."""
    report_every: float = math.inf
    """Seconds between calls of the algorithm's `report`."""
    warm_start: WarmStart | None = None
    weight_averaging: float = 0.0
    most_threads: int = 0
    """How many a learner that has `set_threads` may be given, if that proves faster."""
    followers: Followers | None = None


class Agent:
    """An algorithm's `Learner`, built and restored from `begin`. Use it from one thread only."""

    def __init__(self, spec: LearnerSpec, begin: Begin) -> None:
        keep_freed_memory()
        self._learner = _build_for(spec, Spaces.restore(begin.spaces))
        self._restore(begin, spec.warm_start)
        self.has_report = hasattr(self._learner, "report")

        self._followers = spec.followers
        if self._followers:
            self._followers.send(Begin(begin.spaces, self._plain_state(), {}))
        self._tuner = None
        is_on_cpu = str(getattr(self._learner, "device", "cpu")) == "cpu"
        has_choice = spec.most_threads > spec.agent.threads
        if is_on_cpu and has_choice and hasattr(self._learner, "set_threads"):
            self._tuner = ThreadTuner(
                spec.agent.threads, spec.most_threads, self._learner.set_threads
            )

        self._average = WeightAverage(spec.weight_averaging)
        self._weights: dict[str, Array] | None = None  # Unless it has learned since they were read.
        self._has_checked_state = False
        self._run_updates = begin.counts.get("updates", 0)
        # Since `take_results` was last called.
        self._updates = 0
        self._skipped = 0
        self._metrics: dict[str, list[Any]] = defaultdict(list)

    def learn(self, batch: AnyBatch) -> Array | None:
        """Train on `batch`, and return its samples' priorities if the learner gave any."""
        if self._followers:
            self._followers.send(batch)
        began = monotonic()
        updates_before = self._updates
        self._weights = None
        steps = self._learner.learn(batch)
        if steps is None or isinstance(steps, Mapping):
            raise UsageError("learn must yield its metrics after each gradient step, not return.")
        priorities = None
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
                    self._metrics[name].append(value)
        if self._followers:
            self._followers.end_batch()
        if self._tuner:
            self._tuner.note(self._updates - updates_before, monotonic() - began)
        return priorities

    def take_results(self) -> tuple[dict[str, int], dict[str, float]]:
        """Return the counts of updates since the last call, and the means of their metrics."""
        counts = {"updates": self._updates, "skipped_updates": self._skipped}
        means = {name: _mean(name, values) for name, values in self._metrics.items()}
        self._metrics.clear()
        self._updates = 0
        self._skipped = 0
        return counts, means

    def weights(self) -> dict[str, Array]:
        """Return the newest weights, to act with. They also join the average that is saved.

        Each version joins it once, so the average doesn't depend on when snapshots are taken.
        """
        if self._weights is None:
            weights = {name: as_array(array) for name, array in self._learner.weights().items()}
            _check_weights(weights)
            self._average.add(weights, self._run_updates)
            self._weights = weights
        return self._weights

    def snapshot(self) -> Snapshot:
        """Return the averaged weights, and a copy of all that the learner needs to go on."""
        self.weights()
        snapshot = Snapshot(self._average.weights, self._learner.save())
        if not self._has_checked_state:  # Or the run would find out only at its first checkpoint.
            _encode_state(snapshot.state)
            self._has_checked_state = True
        return snapshot

    def report(self, batches: Mapping[str, Sequence[AnyBatch]]) -> Learned:
        """Call the learner's `report` on `batches`, which are by the prefix for their metrics.

        Numbers are averaged over the batches, and arrays are the last batch's. A report is not
        worth a run, so one that fails is only a fault.
        """
        values: dict[str, list[Array]] = defaultdict(list)
        try:
            for prefix, own in batches.items():
                for batch in own:
                    for name, array in self._report_on(batch).items():
                        values[f"{prefix}report/{name}"].append(array)
            means = {name: _mean(name, own) for name, own in values.items() if not own[-1].ndim}
        except Exception as error:
            return Learned(faults=[Fault.of("the agent's report", error)])
        arrays = {name: own[-1] for name, own in values.items() if name not in means}
        return Learned(metrics=means, report=arrays)

    def _report_on(self, batch: AnyBatch) -> dict[str, Array]:
        learner: Any = self._learner  # `report` is optional, and so not in the protocol.
        arrays = {name: np.array(as_array(value)) for name, value in learner.report(batch).items()}
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise TypeError(f"'{name}' is not a number or an array of them")
        return arrays

    def _restore(self, begin: Begin, warm_start: WarmStart | None) -> None:
        """Load the run's own state, or else another run's weights. The learner gets a copy."""
        if begin.state is not None:
            self._learner.load(copy.deepcopy(begin.state))
        elif warm_start:
            fresh = self._plain_state()
            keys = getattr(self._learner, "weight_keys", fresh.keys())
            self._learner.load(copy.deepcopy(warm_start.apply(fresh, keys)))

    def _plain_state(self) -> dict[str, Any]:
        """Return the learner's state, in the containers that it would have in a checkpoint."""
        return dict(decode(_encode_state(self._learner.save())))


def _build_for(spec: LearnerSpec, spaces: Spaces) -> Learner:
    """Build the algorithm's learner; or with many agents, one that has a learner a policy."""
    build = partial(_build, spec.algorithm)
    if spaces.policy_map:
        return JointLearner(build, spec.agent, spaces)
    return build(spec.agent.spec(spaces))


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


def _check_weights(weights: Mapping[str, Array]) -> None:
    for name, array in weights.items():
        if array.dtype.kind not in "biufc":
            raise UsageError(
                f"weights returned '{name}', which is not an array of numbers. "
                "Return a flat dict of them."
            )
        if not np.isfinite(array).all():
            raise FloatingPointError(f"the weights '{name}' are no longer finite")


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
