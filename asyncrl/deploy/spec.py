"""Work out what stands between a caller and a policy. See docs/deployment.md."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium

from asyncrl.config import names, registry
from asyncrl.config.monitoring import resolve_watch
from asyncrl.config.schema import Settings, WatchSettings
from asyncrl.data.spaces import Spaces
from asyncrl.envs.recipe import Factory, only_changes_actions
from asyncrl.envs.watch import WatchSpec
from asyncrl.envs.wrapper_statistics import Statistics
from asyncrl.errors import UsageError
from asyncrl.rollouts.user_policy import check_policy
from asyncrl.storage import checkpoints
from asyncrl.storage.load_policy import TrainedPolicy, open_policy
from asyncrl.storage.trust import TO_ACT, check_trust

STATE = "asyncrl_domain_state"
"""The method by which a recorder gets the caller's state."""
_SPACES = "observation_space", "action_space"


class SessionSettings(WatchSettings):
    explore: bool | None = None
    actor: Any = None
    wrappers: list[Any] | None = None
    trust: bool = False


@dataclass(frozen=True)
class SessionSpec:
    """The caller gives and takes values of `bare`, which `wrappers` are to turn into `spaces`."""

    bare: Spaces
    spaces: Spaces | None
    """The policy's, if it has any."""
    wrappers: list[tuple[Factory, dict[str, Any]]]
    watch: WatchSpec
    render: Callable[[Any], Any] | None = None
    explore: bool = False
    mask_key: str | None = None
    """The name of the env's mask, if it is to be added to what the wrappers give."""
    wrapper_statistics: Statistics = field(default_factory=dict)
    """Those of training. `serve` updates them in place, and each episode takes them up."""


TO_DEPLOY = (*TO_ACT, "wrappers")


def find_policy(policy: Any, settings: SessionSettings) -> Any:
    """Return the object that is to act: of a run with many agents, the actor's own."""
    actor = settings.actor
    if isinstance(policy, str | os.PathLike):
        given = {"wrappers": settings.wrappers}
        policy = open_policy(policy, TO_DEPLOY, given, trust=settings.trust)
    return policy.of_actor(actor) if isinstance(policy, TrainedPolicy) else check_policy(policy)


def resolve_session(
    policy: Any, settings: SessionSettings, given: Mapping[str, Any]
) -> SessionSpec:
    """`given` may hold the caller's `observation_space`, `action_space` and `render`."""
    own: list[Any] = [getattr(policy, name, None) for name in _SPACES]
    spaces = None if any(space is None for space in own) else Spaces(*own)
    trained = policy.settings if isinstance(policy, TrainedPolicy) else {}
    unwrapped = policy.spaces.bare if trained else None
    if unwrapped:
        own = [unwrapped.observation, unwrapped.action]
    for place, name in enumerate(_SPACES):
        own[place] = own[place] if given.get(name) is None else given[name]
        if not isinstance(own[place], gymnasium.Space):
            raise UsageError(f"the policy has no {name}. Give one of Gymnasium's as {name}=.")
    statistics = dict(policy.wrapper_statistics) if trained else {}
    mask_key = policy.spaces.mask_key if trained else None
    if trained and settings.wrappers is None:
        run = checkpoints.run_of(policy.source)
        check_trust(run, trained, ["wrappers"], {}, trust=settings.trust)
    wrappers = _find_wrappers(settings.wrappers, trained, has_statistics=bool(statistics))
    if spaces and settings.wrappers == []:  # The caller then has the policy's own spaces.
        own, statistics, mask_key = [spaces.observation, spaces.action], {}, None
    bare = replace(Spaces(*own), time_limit=unwrapped.time_limit if unwrapped else None)
    render = given.get("render")
    watch = _resolve_watch(settings, can_render=render is not None)
    explore = bool(trained and policy.explores) if settings.explore is None else settings.explore
    return SessionSpec(bare, spaces, wrappers, watch, render, explore, mask_key, statistics)


def _find_wrappers(
    given: list[Any] | None, trained: Mapping[str, Any], *, has_statistics: bool
) -> list[tuple[Factory, dict[str, Any]]]:
    """Return those `given`, or else those of training, if they can work for one caller."""
    is_stored = given is None
    listed = trained.get("wrappers", []) if is_stored else given
    found = registry.find_wrappers(Settings(wrappers=listed), stored=is_stored)
    for part, arguments in found:
        is_vectors = is_stored and trained["vectorize"] == "vector_entry_point"
        if is_vectors or (trained.get("policy_map") and not only_changes_actions(part.value)):
            raise UsageError(
                f"the wrapper {part.name} was around many envs or agents, and can't work for one. "
                "Give wrappers=[], and observations as the policy takes them."
            )
        normalizes = part.value is gymnasium.wrappers.NormalizeObservation
        if is_stored and normalizes and not has_statistics:
            raise UsageError(
                "the wrapper NormalizeObservation kept statistics in each env, which this "
                "checkpoint doesn't hold. Resume the run for a while, or give wrappers again."
            )
        if names.has_unnamed(arguments):
            raise UsageError("wrappers held an object that can't be stored. Give wrappers again.")
    return [(part.value, arguments) for part, arguments in found]


def _resolve_watch(settings: SessionSettings, *, can_render: bool) -> WatchSpec:
    if not (record := (watch := resolve_watch(settings)).record):
        return watch
    if record.frames and not can_render:
        raise UsageError("there is no env to film. Leave out record.frames, or give render=.")
    return replace(watch, record=replace(record, states=record.states and STATE, frames=can_render))
