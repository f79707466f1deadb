"""The learner's calls into an algorithm, with checks on what the user's code returns."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import anyio
import numpy as np
from pydantic import ValidationError

from asyncrl.actors.platform import keep_freed_memory
from asyncrl.algorithms.joint_learner import JointLearner
from asyncrl.algorithms.opponent_pool import POOL, OpponentPoolSpec, SelfPlayLearner
from asyncrl.data import AgentSpec, Learner
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.samples import PRIORITIES
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, as_array, fetch, is_on_gpu
from asyncrl.errors import UsageError
from asyncrl.replay.source import AnyBatch
from asyncrl.roles.messages import Begin, Learned, Snapshot
from asyncrl.roles.warm_start import WarmStart
from asyncrl.roles.weights import WeightAverage
from asyncrl.stats.faults import Fault
from asyncrl.wire import WireError, decode, encode

_log = logging.getLogger("asyncrl")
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
    followers: Followers | None = None
    pool: OpponentPoolSpec | None = None


@dataclass
class LearningResults:
    """What came of some gradient steps."""

    updates: int = 0
    skipped_updates: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """Means over the steps that were not skipped."""
    priorities: list[tuple[Array, Array]] = field(default_factory=list)
    """Pairs of replay's keys and their new priorities, oldest first."""


class Agent:
    """An algorithm's `Learner`, built and restored from `begin`. Use it from one thread only."""

    def __init__(self, spec: LearnerSpec, begin: Begin) -> None:
        keep_freed_memory()
        self._learner = _build_for(spec, Spaces.restore(begin.spaces))
        self._restore(begin, spec.warm_start)
        self.has_report = hasattr(self._learner, "report")
        if hasattr(self._learner, "start_engine"):
            description = self._learner.start_engine()
            if spec.agent.rank == 0:
                _log.info("engine: %s", description)

        self._followers = spec.followers
        if self._followers:
            self._followers.send(Begin(begin.spaces, self._plain_state(), {}))

        self._average = WeightAverage(spec.weight_averaging)
        self._weights: dict[str, Array] | None = None  # Unless it has learned since they were read.
        self._has_checked_state = False
        self._run_updates = begin.counts.get("updates", 0)
        # The metrics of each gradient step since `take_results`, with its batch's keys in replay.
        self._steps: list[tuple[dict[str, Any], Array | None]] = []

    def learn(self, batch: AnyBatch, keys: Array | None = None) -> None:
        """Train on `batch`. `keys` are replay's names for its samples, if they take priorities.

        No metric is read here, so a GPU is not waited for until `take_results`.
        """
        if self._followers:
            self._followers.send(batch)
        self._weights = None
        steps = self._learner.learn(batch)
        if steps is None or isinstance(steps, Mapping):
            raise UsageError("learn must yield its metrics after each gradient step, not return.")
        for metrics in steps:
            anyio.from_thread.check_cancelled()
            self._steps.append(({name: _copy(x) for name, x in metrics.items()}, keys))
        if self._followers:
            self._followers.end_batch()

    def take_results(self) -> LearningResults:
        """Return what has come of the gradient steps since the last call."""
        steps, self._steps = self._steps, []
        fetched = iter(fetch([value for metrics, _ in steps for value in metrics.values()]))
        results = LearningResults()
        series: dict[str, list[Any]] = defaultdict(list)
        for names, keys in steps:
            metrics = {name: next(fetched) for name in names}
            if not math.isfinite(_number("loss", metrics.get("loss", 0.0))):
                results.skipped_updates += 1
                continue
            results.updates += 1
            priorities = metrics.pop(PRIORITIES, None)
            if priorities is not None and keys is not None:
                results.priorities.append((keys, _check_priorities(priorities, keys)))
            for name, value in metrics.items():
                series[name].append(value)
        results.metrics = {name: _mean(name, values) for name, values in series.items()}
        self._run_updates += results.updates
        return results

    def weights(self) -> dict[str, Array]:
        """Return the newest weights, to act with. They also join the average that is saved.

        Each version joins it once, so the average doesn't depend on when snapshots are taken.
        """
        if self._weights is None:
            weights = {name: as_array(array) for name, array in self._learner.weights().items()}
            _check_weights(weights)
            own = {name: array for name, array in weights.items() if not name.startswith(POOL)}
            self._average.add(own, self._run_updates)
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
    if spec.pool:
        return SelfPlayLearner(build, spec.agent, spaces, spec.pool)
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


def _copy(metric: Any) -> Any:
    """Return a metric as it is now, since the learner may use its memory again."""
    if is_on_gpu(metric):
        return metric.detach().clone()
    if not hasattr(metric, "shape"):
        return copy.copy(metric)
    return np.array(as_array(metric)) if metric.shape else metric.item()


def _check_priorities(priorities: Any, keys: Array) -> Array:
    array = np.asarray(priorities, np.float64)
    if array.shape != keys.shape:
        raise UsageError(
            f"learn yielded {PRIORITIES} of shape {array.shape}. "
            f"Give one for each sample: {keys.shape}."
        )
    return array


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
    return sum(_number(name, value) for value in values) / len(values)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError):
        raise UsageError(
            f"the agent's metric '{name}' is not one number. Return arrays from report instead."
        ) from None
