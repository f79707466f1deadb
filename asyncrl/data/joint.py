"""An env of many agents, as one whose observation holds a row for each agent that has one.

Agents of one env step, fail and wait for grants together, so between the worker and the learner
their rows travel side by side. These keys of a joint observation have an entry for each agent:

- `present`: it has a row here, and unless that is its last, it is to act.
- `reward`, `is_first`, `is_last`, `is_terminal`: that row's. The reward is all since its last row.
- `joined`, `returns`: whether it has been in this episode, and what it has earned.

`agents` holds their observations, and `ROW` counts the env's rows. An action is a dict by agent.
"""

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


def join_spaces(agents: Mapping[Any, Spaces]) -> Spaces:
    """Return the spaces of the env that has these agents."""
    shape = (len(agents),)
    flag: Any = bool
    parts: list[tuple[str, Space]] = [
        (ROW, spaces.Box(0, np.inf, (), np.float64)),
        ("agents", spaces.Dict([(agent, own.observation) for agent, own in agents.items()])),
        *((name, spaces.Box(0, 1, shape, flag)) for name in FLAGS),
        *((name, spaces.Box(-np.inf, np.inf, shape, np.float64)) for name in ("reward", "returns")),
    ]
    actions = spaces.Dict([(agent, own.action) for agent, own in agents.items()])
    return Spaces(spaces.Dict(parts), actions)


def is_joint(observation_space: Space) -> bool:
    return isinstance(observation_space, spaces.Dict) and ROW in observation_space.spaces


def split_spaces(joint: Spaces) -> dict[Any, Spaces]:
    """Undo `join_spaces`."""
    both: Any = joint
    return {a: Spaces(own, both.action[a]) for a, own in both.observation["agents"].items()}


def agent_returns(observation: Tree) -> Array:
    """Return what each agent has earned, [..., agents]: NaN for one that took no part."""
    return np.where(observation["joined"], observation["returns"], np.nan)


@dataclass(frozen=True)
class AgentGroup:
    """The agents that one policy acts for, and their places among all `total` of the env's."""

    spaces: Spaces
    agents: list[Any]
    places: Array
    total: int

    def streams(self, envs: Array) -> Array:
        """Number the agents of those envs, [envs, agents]."""
        numbers: Array = envs[:, None] * self.total + self.places
        return numbers

    def rows(self, joint: Tree) -> tuple[dict[str, Tree], Array]:
        """Take the fields of rows, and `present`, from joint observations: [..., agents, ...]."""
        axis, own = joint[ROW].ndim, [joint["agents"][agent] for agent in self.agents]
        names = "reward", "is_first", "is_last", "is_terminal"
        fields = {name: joint[name][..., self.places] for name in names}
        fields["observation"] = tree_map(lambda *parts: np.stack(parts, axis), *own)
        return fields, joint["present"][..., self.places]


def agent_groups(joint: Spaces) -> dict[str, AgentGroup]:
    """Return the squad of each policy in the roster."""
    assert joint.policy_map is not None
    agents, found = split_spaces(joint), {}
    policies = np.array([joint.policy_map.table[agent_name(agent)] for agent in agents])
    for policy in joint.policy_map.policies:
        places = np.flatnonzero(policies == policy)
        own = [list(agents)[place] for place in places]
        found[policy] = AgentGroup(agents[own[0]], own, places, len(agents))
    return found
