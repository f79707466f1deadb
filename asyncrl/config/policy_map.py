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
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.policy_map import PolicyMap, agent_name
from asyncrl.data.spaces import NUMERIC, Spaces, entry_names
from asyncrl.errors import UsageError, suggest
from asyncrl.stats.metrics import EVAL, POLICY

log = logging.getLogger("asyncrl")

_NAME = re.compile(r"[\w.-]+")


def add_policy_map(spec: TrainingSpec, spaces: Spaces) -> Spaces:
    """Return `spaces` with the spec's roster. If they have one already, it is a checkpoint's."""
    settings, policy_map = spec.settings, None
    if is_joint(spaces.observation):
        if not spec.traits.keeps_order:
            raise UsageError(
                f"{spec.recipe.name} has many agents, whose rows only an on-policy batch can sort "
                f"out, and {spec.algorithm.name} takes none. Use ppo, appo or impala."
            )
        _check_model(settings, split_spaces(spaces))
        policy_map = _draw_up(settings, split_spaces(spaces))
    elif settings.policies or settings.policy_map:
        raise UsageError(
            f"policies and policy_map are for PettingZoo envs, and {spec.recipe.name} is a "
            "Gymnasium env. Leave them out."
        )
    if (
        policy_map
        and (old := spaces.policy_map)
        and (old.table, old.random) != (policy_map.table, policy_map.random)
    ):
        raise UsageError(
            f"this run began with the policies {old.table}, and {old.random or 'none'} random. "
            "Leave policy_map and policies as they were, or choose another --dir."
        )
    known = policy_map.policies if policy_map else []
    for metric in (name.removeprefix(EVAL) for name in settings.limits):
        if metric.startswith(POLICY) and (name := metric.split("/")[1]) not in known:
            raise UsageError(f"no agent has the policy '{name}' in stop. {suggest(name, known)}")
    return replace(spaces, policy_map=policy_map)


def _check_model(settings: Settings, agents: Mapping[Any, Spaces]) -> None:
    """Each policy is given only the names that it has, so one that none has is caught here."""
    entries = {name for own in agents.values() for name in entry_names(own.observation)}
    heads = {name for own in agents.values() for name in entry_names(own.action)}
    heads |= {kind.__name__ for kind in NUMERIC}
    for key, known in (("ignore", entries), ("distributions", heads)):
        for name in set(getattr(settings.model, key)) - known:
            raise UsageError(f"no agent has the '{name}' in model.{key}. {suggest(name, known)}")


def _draw_up(settings: Settings, agents: Mapping[Any, Spaces]) -> PolicyMap:
    names = [agent_name(agent) for agent in agents]
    table = dict(zip(names, _map(settings, agents), strict=True))
    firsts: dict[str, tuple[str, Spaces]] = {}
    for (agent, policy), own in zip(table.items(), agents.values(), strict=True):
        if not (isinstance(policy, str) and _NAME.fullmatch(policy)):
            raise UsageError(
                f"policy_map gave {policy!r:.40} for {agent}. Name a policy, in letters, digits, "
                "'_', '-' and '.'."
            )
        if settings.policies and policy not in settings.policies and settings.policy_map:
            hint = suggest(policy, settings.policies)
            raise UsageError(f"policy_map gave '{policy}', which is not in policies. {hint}")
        other, spaces = firsts.setdefault(policy, (agent, own))
        if own != spaces:
            raise UsageError(
                f"{other} and {agent} can't share the policy '{policy}': one has {spaces}, and "
                f"the other {own}. Give them different ones in policy_map."
            )
    for name in () if settings.policy_map else settings.policies.keys() - firsts.keys():
        raise UsageError(
            f"policies has '{name}', but with no policy_map the agents have {', '.join(firsts)}. "
            "Add a policy_map."
        )
    used = {name: settings.policies[name] for name in firsts if name in settings.policies}
    frozen = [name for name, policy in used.items() if policy.frozen]
    policy_map = PolicyMap(table, frozen, [name for name, policy in used.items() if policy.random])
    if not any(map(policy_map.learns, firsts)):
        raise UsageError("every policy in use is frozen or random. Let one of them learn.")
    return policy_map


def _map(settings: Settings, agents: Mapping[Any, Spaces]) -> list[Any]:
    given, names = settings.policy_map, [agent_name(agent) for agent in agents]
    if not given:
        return _share_by_spaces(names, list(agents.values()))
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
    keys = [n if n in table else next((k for k in table if fnmatchcase(n, k)), None) for n in names]
    if None in keys:
        raise UsageError(f"policy_map has no policy for {names[keys.index(None)]}. Add it, or '*'.")
    return [table[str(key)] for key in keys]


def _share_by_spaces(names: list[str], spaces: list[Spaces]) -> list[str]:
    """A policy is named for its first agent, less any number; or `shared`, if it is alone."""
    firsts: list[int] = []
    for place, own in enumerate(spaces):
        firsts.append(next((i for i in set(firsts) if own == spaces[i]), place))
    if not any(firsts):
        return ["shared"] * len(names)
    full = {i: re.sub(r"[^\w.-]", "_", names[i]) for i in firsts}
    stems = {i: name.rstrip("0123456789").rstrip("_-.") or name for i, name in full.items()}
    chosen = stems if len(set(stems.values())) == len(stems) else full
    return [chosen[i] for i in firsts]
