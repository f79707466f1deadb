"""Which policy acts for each of an env's agents."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncrl.data.trees import path_name


@dataclass(frozen=True)
class PolicyMap:
    """`table` maps each agent's name to its policy's. The lists are of policies."""

    table: dict[str, str]
    frozen: list[str]
    random: list[str]

    @property
    def policies(self) -> list[str]:
        return list(dict.fromkeys(self.table.values()))

    def learns(self, policy: str) -> bool:
        return policy not in self.frozen and policy not in self.random

    def mean_returns(self, returns: Sequence[float]) -> dict[str, float]:
        """Return the mean of each policy's agents' returns. One that took no part has NaN."""
        own = defaultdict(list)
        for policy, value in zip(self.table.values(), returns, strict=True):
            if not math.isnan(value):
                own[policy].append(value)
        return {policy: sum(values) / len(values) for policy, values in own.items()}


def agent_name(agent: Any) -> str:
    """Name an agent as settings do. The actor `("pick", 0)` of a structured env is `pick/0`."""
    return path_name(agent if isinstance(agent, tuple) else (agent,))
