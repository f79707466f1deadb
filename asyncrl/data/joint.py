"""An env of many agents, as one whose observation holds a row for each agent that has one.

Agents of one env step, fail and wait for grants together, so between the worker and the learner
their rows travel side by side. These keys of a joint observation have an entry for each agent:

- `present`: it has a row here, and unless that is its last, it is to act.
- `reward`, `is_first`, `is_last`, `is_terminal`: that row's. The reward is all since its last row.
- `joined`, `returns`: whether it has been in this episode, and what it has earned.

`agents` holds their observations, and `ROW` counts the env's rows. Under `model.critic_state`,
`state` is the env's own, flattened. An action is a dict by agent.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.policy_map import agent_name
from asyncrl.data.spaces import Space, Spaces
from asyncrl.data.trees import Array, Tree, tree_map

ROW = "asyncrl/row"
FLAGS = ("present", "is_first", "is_last", "is_terminal", "joined")


def join_spaces(agents: Mapping[Any, Spaces], state: Space | None = None) -> Spaces:
    """Return the spaces of the env that has these agents, and whose rows carry any `state`."""
    shape = (len(agents),)
    flag: Any = bool
    entries: list[tuple[str, Space]] = [
        (ROW, spaces.Box(0, np.inf, (), np.float64)),
        ("agents", spaces.Dict([(agent, own.observation) for agent, own in agents.items()])),
        *((name, spaces.Box(0, 1, shape, flag)) for name in FLAGS),
        *((name, spaces.Box(-np.inf, np.inf, shape, np.float64)) for name in ("reward", "returns")),
    ]
    if state is not None:
        entries.append(("state", state))
    actions = spaces.Dict([(agent, own.action) for agent, own in agents.items()])
    return Spaces(spaces.Dict(entries), actions)


def is_joint(observation_space: Space) -> bool:
    """Say whether this is the observation space of an env of many agents."""
    return isinstance(observation_space, spaces.Dict) and ROW in observation_space.spaces


def split_spaces(joint: Spaces) -> dict[Any, Spaces]:
    """Return each agent's own spaces, which undoes `join_spaces`."""
    assert isinstance(joint.observation, spaces.Dict) and isinstance(joint.action, spaces.Dict)
    observations = joint.observation["agents"]
    assert isinstance(observations, spaces.Dict)
    state = joint.observation.spaces.get("state")
    return {
        agent: Spaces(space, joint.action[agent], state=state)
        for agent, space in observations.items()
    }


def agent_returns(observation: Tree) -> Array:
    """Return what each agent has earned, [..., agents]: NaN for one that took no part."""
    return np.where(observation["joined"], observation["returns"], np.nan)


@dataclass(frozen=True)
class AgentGroup:
    """The agents of an env that one policy acts for."""

    spaces: Spaces
    """The spaces of one agent. All in a group have the same."""
    agents: list[Any]
    indices: Array
    """Where each stands among all the env's agents."""
    total: int
    """How many agents the env has, in all groups."""

    def streams(self, envs: Array) -> Array:
        """Return a stream number for each of the group's agents in those envs, [envs, agents]."""
        numbers: Array = envs[:, None] * self.total + self.indices
        return numbers

    def rows(self, joint: Tree) -> tuple[dict[str, Tree], Array]:
        """Take the group's rows out of joint observations.

        Return their fields, as `Rows` names them, and which agents are present. Each array is
        [..., agents, ...], after the leading axes of `joint`.
        """
        agent_axis = joint[ROW].ndim
        observations = [joint["agents"][agent] for agent in self.agents]
        names = "reward", "is_first", "is_last", "is_terminal"
        fields = {name: joint[name][..., self.indices] for name in names}
        fields["observation"] = tree_map(
            lambda *leaves: np.stack(leaves, agent_axis), *observations
        )
        return fields, joint["present"][..., self.indices]


def agent_groups(joint: Spaces) -> dict[str, AgentGroup]:
    """Return the agent group of each policy in the spaces' policy map, by the policy's name."""
    assert joint.policy_map is not None
    agent_spaces = split_spaces(joint)
    agents = list(agent_spaces)
    policies = np.array([joint.policy_map.table[agent_name(agent)] for agent in agents])
    groups = {}
    for policy in joint.policy_map.policies:
        indices = np.flatnonzero(policies == policy)
        members = [agents[index] for index in indices]
        groups[policy] = AgentGroup(
            spaces=agent_spaces[members[0]], agents=members, indices=indices, total=len(agents)
        )
    return groups


def default_policies(agents: Mapping[Any, Spaces]) -> dict[str, str]:
    """Return each agent's policy by the agent's name, such that equal spaces share a policy.

    A policy is named for its first agent, less any number; or `shared`, if it is the only one.
    """
    names = [agent_name(agent) for agent in agents]
    all_spaces = list(agents.values())
    firsts: list[int] = []  # For each agent, the index of the first that has the same spaces.
    for index, own in enumerate(all_spaces):
        firsts.append(next((i for i in set(firsts) if own == all_spaces[i]), index))
    if set(firsts) <= {0}:
        return dict.fromkeys(names, "shared")
    full = {i: re.sub(r"[^\w.-]", "_", names[i]) for i in firsts}
    stems = {i: name.rstrip("0123456789").rstrip("_-.") or name for i, name in full.items()}
    are_distinct = len(set(stems.values())) == len(stems)
    chosen = stems if are_distinct else full
    return {name: chosen[i] for name, i in zip(names, firsts, strict=True)}
