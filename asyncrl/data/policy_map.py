"""The policy map, which says which policy acts for each of an env's agents."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncrl.data.trees import path_name


@dataclass(frozen=True)
class PolicyMap:
    """The assignment of an env's agents to named policies. Checkpoints store these fields."""

    table: dict[str, str]
    """Each agent's policy, by the agent's name, in the env's order of agents."""
    frozen: list[str]
    """The policies that act with fixed weights."""
    random: list[str]
    """The policies that act at random, and have no weights."""

    @property
    def policies(self) -> list[str]:
        """The policies' names, each once, in the order of their first agents."""
        return list(dict.fromkeys(self.table.values()))

    def learns(self, policy: str) -> bool:
        """Say whether `policy` is trained."""
        return policy not in self.frozen and policy not in self.random

    def mean_returns(self, returns: Sequence[float]) -> dict[str, float]:
        """Average the agents' returns by policy.

        An agent that took no part has NaN in `returns`, and is left out.
        """
        by_policy = defaultdict(list)
        for policy, value in zip(self.table.values(), returns, strict=True):
            if not math.isnan(value):
                by_policy[policy].append(value)
        return {policy: sum(values) / len(values) for policy, values in by_policy.items()}


def agent_name(agent: Any) -> str:
    """Name an agent as settings do. The actor `("pick", 0)` of a structured env is `pick/0`."""
    return path_name(agent if isinstance(agent, tuple) else (agent,))
