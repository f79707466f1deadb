"""The interface of an algorithm: a `Policy` that acts, and a `Learner` that trains it.

Both take and give NumPy, and neither has a base class.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from asyncrl.data.rows import Rows
from asyncrl.data.spaces import Space, Spaces, assemble, empty_column, leaves
from asyncrl.data.trees import Array, Tree, as_array, as_arrays, follow, path_name
from asyncrl.errors import UsageError
from asyncrl.secret_values import fill_secrets


@dataclass(frozen=True)
class AgentSpec:
    """All that a policy or a learner is built from.

    `model` and `learn` are those sections of the settings.
    """

    observation_space: Space
    action_space: Space
    model: Mapping[str, Any]
    learn: Mapping[str, Any]
    seed: int
    device: str = "cpu"
    threads: int = 1
    name: str = ""
    """The policy's name, if the env has many agents."""
    learners: int = 1
    """How many learners train together. Several make up `torch.distributed`'s default group."""
    rank: int = 0
    """Which of those learners this is, from 0."""
    budget: float | None = None
    """The env steps after which the run is to stop, if it has `stop.steps`."""
    find_algorithm: Callable[[], Any] | None = None
    """Returns the learner's class, for a policy that needs a part of it. That may import torch."""
    deterministic: bool = False
    """Whether the same seed must give the very same run."""
    trace: bool = True
    """The setting `learner.trace`."""
    is_beside_envs: bool = False
    """Whether envs are stepped in the main process, where they may be using the GPU."""
    engine: str = "kernels"
    """The setting `learner.engine`."""
    kernel_threads: int | None = None
    """How many threads the engine may use, if that is not `threads`. Unlike torch's, they sleep
    while they wait, and so can share the workers' CPUs."""
    state_space: Space | None = None
    """Under `model.critic_state`, that of the extras `rows.ENV_STATE` and `NEXT_ENV_STATE`."""


@dataclass(frozen=True)
class AgentTemplate:
    """The part of an `AgentSpec` that is known before any env has been built."""

    model: Mapping[str, Any]
    learn: Mapping[str, Any]
    seed: int
    device: str = "cpu"
    threads: int = 1
    learners: int = 1
    rank: int = 0
    budget: float | None = None
    find_algorithm: Callable[[], Any] | None = None
    deterministic: bool = False
    trace: bool = True
    is_beside_envs: bool = False
    engine: str = "kernels"
    kernel_threads: int | None = None
    policies: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The setting `policies`, in which each may have a `model` and a `learn` of its own."""

    def spec(self, spaces: Spaces) -> AgentSpec:
        """Complete the spec with an env's spaces, and fill in any `${env:NAME}` in it."""
        fields = {name: value for name, value in vars(self).items() if name != "policies"}
        return AgentSpec(
            observation_space=spaces.observation,
            action_space=spaces.action,
            state_space=spaces.state if self.model.get("critic_state") else None,
            **fill_secrets(fields),
        )


@dataclass(frozen=True)
class Decision:
    """A policy's answer for N rows. `extras` are stored with the rows, for the learner.

    `events` join each env's next step, but for a row whose value is all NaN. Each leaf is
    [N, ...]: an array, or a list or tensor, which is made into one.
    """

    action: Tree
    state: Tree = ()
    extras: dict[str, Array] = field(default_factory=dict)
    events: dict[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        fields = vars(self)
        for name, value in fields.items():
            fields[name] = as_arrays(value)


def events_of_row(events: Mapping[str, Array], row: int) -> list[tuple[str, Any]]:
    """Return the name and value of each of a decision's events for that row."""
    values = ((name, column[row]) for name, column in events.items())
    # Only NaN differs from itself. Unlike `isnan`, this also works on text and objects.
    return [(name, value) for name, value in values if not np.all(value != value)]


def check_decision(decision: object, space: Space, count: int) -> Decision:
    """Check what `act` returned for `count` rows, and cast its actions to the space's dtypes.

    A decision that doesn't fit the space raises a `UsageError` that says how to mend it.
    """
    if not isinstance(decision, Decision):
        kind = type(decision).__name__
        raise UsageError(f"act returned a {kind}. Return asyncrl.data.Decision(actions).")
    columns = []
    for path, leaf in leaves(space):
        blank = empty_column(leaf, 0)
        shape = (count, *blank.shape[1:])
        what = f"actions {path_name(path)}".strip()
        try:
            values = as_array(follow(decision.action, path))
        except (LookupError, TypeError):
            raise UsageError(f"act returned no {what}, which the action space has.") from None
        if values.shape != shape:
            raise UsageError(
                f"act returned {what} of shape {values.shape} for {count} rows of {leaf}. "
                f"Return one for each row: {shape}."
            )
        columns.append(values.astype(blank.dtype, copy=False))
    for name, values in decision.events.items():
        if getattr(values, "shape", ())[:1] != (count,):
            raise UsageError(f"act returned the event '{name}' without a value for each row.")
    return replace(decision, action=assemble(space, iter(columns)))


class Policy(Protocol):
    """Chooses actions. Its class is called with an `AgentSpec`, wherever inference runs.

    Under `DigestSettings` it also has `digest(unrolls)`, which returns a list of results for the
    learner, as arrays and plain data. The unrolls themselves then go no further.

    If some of its extras follow from the action, it may have `extras_of(action)`. That returns
    them for actions that a simulator took in place of its own.

    For deployment it may have `candidates(rows, state, k)`. That gets one row, and returns a
    `Decision` of its next state and up to k actions, best first, with the extra `probability`.
    """

    def initial_state(self, count: int) -> Tree:
        """Return the memory of `count` streams at the start of an episode; `()` for none."""

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision | Awaitable[Decision]:
        """Choose an action for each row: greedily, unless `explore`. It may be `async def`."""

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Load what `Learner.weights` returned. Called before the first `act`."""


class Learner(Protocol):
    """Improves a policy. `algo` names its class, or a factory, which is called with an `AgentSpec`.

    That one's `policy` attribute is the policy's class; without it, this must be both halves.
    It may also have `report(batch)`, which returns numbers and arrays by name.
    """

    def learn(self, batch: Any) -> Iterator[Mapping[str, Any]]:
        """Train on `batch`, yielding metrics after each gradient step. It may not be resumed.

        `Settings` decides whether that is a `Batch`, `Transitions`, `Sequences` or `Results`.
        A step whose loss is not finite should change nothing, and yield that `loss`.
        """

    def weights(self) -> dict[str, Array]:
        """Return a copy of all that the policy needs."""

    def save(self) -> dict[str, Any]:
        """Return a copy of all that resuming needs, as arrays and plain data."""

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned."""
