"""Resolve settings into the spaces and wrappers between a caller and a policy."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium

from asyncrl.config import names, registry
from asyncrl.config.monitoring import resolve_watch
from asyncrl.config.schema import Settings, WatchSettings
from asyncrl.data.spaces import Space, Spaces
from asyncrl.envs.recipe import Factory, only_changes_actions
from asyncrl.envs.watch import WatchSpec
from asyncrl.envs.wrapper_statistics import Statistics
from asyncrl.errors import UsageError
from asyncrl.rollouts.user_policy import check_policy
from asyncrl.storage import checkpoints
from asyncrl.storage.load_policy import TrainedPolicy, open_policy
from asyncrl.storage.trust import TO_ACT, check_trust

STATE = "asyncrl_domain_state"
"""The name of the method by which a recorder gets the caller's state."""
TO_DEPLOY = (*TO_ACT, "wrappers")
"""The stored settings that deploying follows, and that must therefore be trusted."""


class SessionSettings(WatchSettings):
    """The settings that a deployment and `serve` have in common."""

    explore: bool | None = None
    actor: Any = None
    wrappers: list[Any] | None = None
    trust: bool = False


@dataclass(frozen=True)
class SessionSpec:
    """All that a `Session` is built from."""

    bare: Spaces
    """The spaces of the values that the caller gives and takes."""
    spaces: Spaces | None
    """The policy's, if it has any. The wrappers must turn `bare` into these."""
    wrappers: list[tuple[Factory, dict[str, Any]]]
    """Each with its arguments, innermost first."""
    watch: WatchSpec
    render: Callable[[Any], Any] | None = None
    explore: bool = False
    mask_key: str | None = None
    """The name of the env's mask, if it is to be added to what the wrappers give."""
    wrapper_statistics: Statistics = field(default_factory=dict)
    """Those of training. `serve` updates them in place, and each episode takes them up."""
    optional_entries: Sequence[str] = ()
    """The entries of an observation that the caller may leave out."""
    learns: bool = False
    """Whether a run is to learn from the caller's values, which must then all be finite."""
    replays_actions: bool = False
    """Whether it is to learn from an action that the caller took in place of the policy's."""


def find_policy(policy: Any, settings: SessionSettings) -> Any:
    """Return the object that is to act, loading it if `policy` is a path.

    Of a run with many agents, that is the policy of `settings.actor`.
    """
    if isinstance(policy, str | os.PathLike):
        overrides = {"wrappers": settings.wrappers}
        policy = open_policy(policy, TO_DEPLOY, overrides, trust=settings.trust)
    if isinstance(policy, TrainedPolicy):
        return policy.of_actor(settings.actor)
    return check_policy(policy)


def resolve_session(
    policy: Any,
    settings: SessionSettings,
    *,
    observation_space: Any = None,
    action_space: Any = None,
    render: Callable[[Any], Any] | None = None,
) -> SessionSpec:
    """Work out the spec of a session with `policy`. The keywords are the caller's own, if any."""
    trained = policy if isinstance(policy, TrainedPolicy) else None
    observation = getattr(policy, "observation_space", None)
    action = getattr(policy, "action_space", None)
    policy_spaces = None if observation is None or action is None else Spaces(observation, action)

    unwrapped = trained.spaces.bare if trained else None
    if unwrapped:
        observation = unwrapped.observation
        action = unwrapped.action
    observation = _choose_space("observation_space", observation_space, default=observation)
    action = _choose_space("action_space", action_space, default=action)

    statistics = dict(trained.wrapper_statistics) if trained else {}
    mask_key = trained.spaces.mask_key if trained else None
    stored = trained.settings if trained else {}
    if trained and settings.wrappers is None:
        run = checkpoints.run_of(trained.source)
        check_trust(run, stored, ["wrappers"], {}, trust=settings.trust)
    wrappers = _find_wrappers(settings.wrappers, stored, has_statistics=bool(statistics))
    if policy_spaces and settings.wrappers == []:  # The caller then has the policy's own spaces.
        observation = policy_spaces.observation
        action = policy_spaces.action
        statistics = {}
        mask_key = None

    may_mix_entries = any(_may_mix_entries(wrapper) for wrapper, _ in wrappers)
    explore = settings.explore
    if explore is None:
        explore = bool(trained and trained.explores)
    return SessionSpec(
        bare=Spaces(observation, action, time_limit=unwrapped.time_limit if unwrapped else None),
        spaces=policy_spaces,
        wrappers=wrappers,
        watch=without_env(resolve_watch(settings), can_render=render is not None),
        render=render,
        explore=explore,
        mask_key=mask_key,
        wrapper_statistics=statistics,
        optional_entries=trained.optional_entries if trained and not may_mix_entries else (),
    )


def _may_mix_entries(wrapper: Factory) -> bool:
    """Say whether a wrapper might make one entry of an observation from another.

    It would then need even those that the policy does not read.
    """
    if not isinstance(wrapper, type) or wrapper is gymnasium.wrappers.TransformObservation:
        return True
    is_known = wrapper.__module__.startswith(("gymnasium.wrappers.", "asyncrl."))
    return not (is_known or only_changes_actions(wrapper))


def _choose_space(name: str, given: Any, *, default: Any) -> Space:
    space = default if given is None else given
    if not isinstance(space, gymnasium.Space):
        raise UsageError(f"the policy has no {name}. Give one of Gymnasium's as {name}=.")
    return space


def _find_wrappers(
    given: list[Any] | None, stored: Mapping[str, Any], *, has_statistics: bool
) -> list[tuple[Factory, dict[str, Any]]]:
    """Return the wrappers `given`, or else the `stored` ones, if they can work for one caller."""
    is_stored = given is None
    listed = stored.get("wrappers", []) if is_stored else given
    found = registry.find_wrappers(Settings(wrappers=listed), stored=is_stored)
    for wrapper, arguments in found:
        wrapped_many_envs = is_stored and stored["vectorize"] == "vector_entry_point"
        wrapped_many_agents = stored.get("policy_map") and not only_changes_actions(wrapper.value)
        if wrapped_many_envs or wrapped_many_agents:
            raise UsageError(
                f"the wrapper {wrapper.name} was around many envs or agents, and can't work for "
                "one. Give wrappers=[], and observations as the policy takes them."
            )
        normalizes = wrapper.value is gymnasium.wrappers.NormalizeObservation
        if is_stored and normalizes and not has_statistics:
            raise UsageError(
                "the wrapper NormalizeObservation kept statistics in each env, which this "
                "checkpoint doesn't hold. Resume the run for a while, or give wrappers again."
            )
        if names.has_unnamed(arguments):
            raise UsageError("wrappers held an object that can't be stored. Give wrappers again.")
    return [(wrapper.value, arguments) for wrapper, arguments in found]


def without_env(watch: WatchSpec, *, can_render: bool) -> WatchSpec:
    """Return what to monitor and record. States and frames come from the caller, with no env."""
    record = watch.record
    if not record:
        return watch
    if record.frames and not can_render:
        raise UsageError("there is no env to render. Leave out record.frames, or give render=.")
    return replace(watch, record=replace(record, states=record.states and STATE, frames=can_render))
