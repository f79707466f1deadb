"""Give each of an env's agents a policy, once the first env has said who they are."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from asyncrl.config.names import is_unnamed
from asyncrl.config.schema import Settings
from asyncrl.config.specs import TrainingSpec
from asyncrl.data.games import sides_of
from asyncrl.data.joint import default_policies, is_joint, split_spaces
from asyncrl.data.policy_map import PolicyMap, agent_name
from asyncrl.data.spaces import NUMERIC, Spaces, entry_names
from asyncrl.errors import UsageError, suggest
from asyncrl.stats.metrics import EVAL, POLICY

log = logging.getLogger("asyncrl")

_NAME = re.compile(r"[\w.-]+")


def add_policy_map(spec: TrainingSpec, spaces: Spaces) -> Spaces:
    """Return `spaces` with the policy map that the settings give, or with none for a single agent.

    If they have a map already, that is a checkpoint's, and the new one must agree with it.
    """
    settings = spec.settings
    policy_map = None
    if is_joint(spaces.observation):
        if not spec.takes_many_agents:
            raise UsageError(
                f"{spec.recipe.name} has many agents, which {spec.algorithm.name} can't take, or "
                "not with hindsight or logged episodes. Use ppo, dqn or sac, with neither."
            )
        agents = split_spaces(spaces)
        _check_model(settings, agents)
        policy_map = _make_policy_map(settings, agents)
        if spaces.policy_map:
            _check_unchanged(spaces.policy_map, policy_map)
    elif settings.policies or settings.policy_map or settings.model.critic_state:
        raise UsageError(
            "policies, policy_map and model.critic_state are for PettingZoo envs, and "
            f"{spec.recipe.name or 'this run'} has one agent. Leave them out."
        )
    has_sides = policy_map is not None and sides_of(spaces).max() > 0
    if (settings.self_play.is_on or settings.eval.against) and not has_sides:
        raise UsageError(
            f"{spec.recipe.name or 'this run'} has one player, so there is nobody to play against. "
            "Leave out self_play and eval.against."
        )
    for opponent in spec.opponents:
        opponent.check_spaces(spaces)
    _check_stop_rule(settings, policy_map.policies if policy_map else [])
    return replace(spaces, policy_map=policy_map)


def _check_unchanged(old: PolicyMap, new: PolicyMap) -> None:
    """Refuse a map that a checkpoint's weights don't fit. Only what is frozen may change."""
    if old.table != new.table or old.random != new.random:
        raise UsageError(
            f"this run began with the policies {old.table}, and {old.random or 'none'} random. "
            "Leave policy_map and policies as they were, or choose another --dir."
        )


def _check_stop_rule(settings: Settings, policies: list[str]) -> None:
    """Refuse a limit on a metric of a policy that no agent has."""
    for limit in settings.limits:
        metric = limit.removeprefix(EVAL)
        if not metric.startswith(POLICY):
            continue
        name = metric.split("/")[1]
        if name not in policies:
            raise UsageError(f"no agent has the policy '{name}' in stop. {suggest(name, policies)}")


def _check_model(settings: Settings, agents: Mapping[Any, Spaces]) -> None:
    """Refuse a name in `model` that no agent's spaces have.

    Each policy is given only the names that it has, so none of them would notice.
    """
    entries = {name for spaces in agents.values() for name in entry_names(spaces.observation)}
    heads = {name for spaces in agents.values() for name in entry_names(spaces.action)}
    heads |= {kind.__name__ for kind in NUMERIC}
    for key, known in (("ignore", entries), ("critic_only", entries), ("distributions", heads)):
        own = [name for policy in settings.policies.values() for name in policy.model.get(key, ())]
        for name in [*getattr(settings.model, key), *own]:
            if name not in known:
                hint = suggest(name, known)
                raise UsageError(f"no agent has the '{name}' in model.{key}. {hint}")


def _make_policy_map(settings: Settings, agents: Mapping[Any, Spaces]) -> PolicyMap:
    """Assign a policy to each agent, and check the result against the setting `policies`."""
    names = [agent_name(agent) for agent in agents]
    table = dict(zip(names, _assign_policies(settings, agents), strict=True))
    first_agents: dict[str, tuple[str, Spaces]] = {}  # By policy, the agent's name and spaces.
    for (agent, policy), spaces in zip(table.items(), agents.values(), strict=True):
        if not (isinstance(policy, str) and _NAME.fullmatch(policy)):
            raise UsageError(
                f"policy_map gave {policy!r:.40} for {agent}. Name a policy, in letters, digits, "
                "'_', '-' and '.'."
            )
        if settings.policies and policy not in settings.policies and settings.policy_map:
            hint = suggest(policy, settings.policies)
            raise UsageError(f"policy_map gave '{policy}', which is not in policies. {hint}")
        first, first_spaces = first_agents.setdefault(policy, (agent, spaces))
        if spaces != first_spaces:
            raise UsageError(
                f"{first} and {agent} can't share the policy '{policy}': one has {first_spaces}, "
                f"and the other {spaces}. Give them different ones in policy_map."
            )

    in_use = list(first_agents)
    unused = [name for name in settings.policies if name not in in_use]
    if unused and not settings.policy_map:
        raise UsageError(
            f"policies has '{unused[0]}', but with no policy_map the agents have "
            f"{', '.join(in_use)}. Add a policy_map."
        )
    declared = {name: settings.policies[name] for name in in_use if name in settings.policies}
    policy_map = PolicyMap(
        table=table,
        frozen=[name for name, policy in declared.items() if policy.frozen],
        random=[name for name, policy in declared.items() if policy.random],
    )
    if not any(map(policy_map.learns, in_use)):
        raise UsageError("every policy in use is frozen or random. Let one of them learn.")
    return policy_map


def _assign_policies(settings: Settings, agents: Mapping[Any, Spaces]) -> list[Any]:
    """Return what the setting `policy_map` gives each agent, which is yet to be checked."""
    given = settings.policy_map
    names = [agent_name(agent) for agent in agents]
    if not given:
        return list(default_policies(agents).values())
    if callable(given):
        try:
            return [given(agent) for agent in agents]
        except Exception as error:
            raise UsageError(
                f"policy_map raised {error!r}. It gets an agent's id, and returns a policy's name."
            ) from error
    if is_unnamed(given):
        raise UsageError("this run's policy_map is a function, so it wasn't stored. Give it again.")
    if not isinstance(given, Mapping):
        raise UsageError(
            f"policy_map can't be {given!r:.80}. Give a table, as in {{agent_0: a, 'agent_*': b}}, "
            "or in Python a function."
        )
    table = {agent_name(key): policy for key, policy in given.items()}
    for key in table:
        if key not in names and not any(fnmatchcase(name, key) for name in names):
            log.warning("'%s' in policy_map matches none of the agents %.200s", key, names)
    return [_look_up(name, table) for name in names]


def _look_up(agent: str, table: Mapping[str, Any]) -> Any:
    """Return the entry under an agent's own name, or else under the first pattern that matches."""
    if agent in table:
        return table[agent]
    for pattern, policy in table.items():
        if fnmatchcase(agent, pattern):
            return policy
    raise UsageError(f"policy_map has no policy for {agent}. Add it, or '*'.")
