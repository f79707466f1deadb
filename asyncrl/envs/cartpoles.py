"""An env of many agents to try things on, which needs nothing but Gymnasium."""

from typing import Any

import gymnasium

from asyncrl.data.spaces import Space


class CartPoles:
    """A parallel PettingZoo env in which each of `agents` balances a pole of its own.

    An agent leaves when its pole falls, or after `steps` steps.
    """

    def __init__(self, agents: int = 2, steps: int = 200) -> None:
        self.possible_agents = [f"agent_{number}" for number in range(agents)]
        self.agents: list[str] = []
        self._poles = {
            agent: gymnasium.make("CartPole-v1", max_episode_steps=steps, disable_env_checker=True)
            for agent in self.possible_agents
        }

    def observation_space(self, agent: str) -> Space:
        return self._poles[agent].observation_space

    def action_space(self, agent: str) -> Space:
        return self._poles[agent].action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents = list(self.possible_agents)
        results = {}
        for number, agent in enumerate(self.agents):
            results[agent] = self._poles[agent].reset(seed=None if seed is None else seed + number)
        return _by_agent(results)

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        results = {agent: self._poles[agent].step(actions[agent]) for agent in self.agents}
        self.agents = [
            agent
            for agent, (_, _, terminated, truncated, _) in results.items()
            if not (terminated or truncated)
        ]
        return _by_agent(results)


def _by_agent(results: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Turn a tuple for each agent into a tuple of dicts by agent."""
    columns = zip(*results.values(), strict=True)
    return tuple(dict(zip(results, column, strict=True)) for column in columns)
