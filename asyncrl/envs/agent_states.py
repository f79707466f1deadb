"""Keep the books of one env's agents, and write them up as joint observations."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.joint import FLAGS, ROW, join_spaces
from asyncrl.data.policy_map import agent_name
from asyncrl.data.spaces import MASK, Space, Spaces, assemble, empty_column, has_mask, leaves
from asyncrl.envs.logs import split_logs
from asyncrl.envs.masks import space_with_mask
from asyncrl.envs.validation import BadValue, as_reward
from asyncrl.errors import UsageError

MAX_AGENTS = 1 << 10


class AgentStates:
    """Agents go by the env's own ids, except in `spaces`, whose keys are plain data."""

    def __init__(self, env: Any, *, masks_in_info: bool = False) -> None:
        agents = list(getattr(env, "possible_agents", ()))
        # Copies of an env may list them differently, but each must have one place in every copy.
        agents.sort(key=lambda agent: agent_name(_plain(agent)))
        self.keys = {agent: _plain(agent) for agent in agents}
        if not 0 < len(set(map(agent_name, self.keys.values()))) == len(agents) <= MAX_AGENTS:
            raise UsageError(
                f"the env's possible_agents is {agents!r:.80}. List every agent that may ever "
                f"take part, each under its own name: from 1 to {MAX_AGENTS:,} of them."
            )
        self.maskable: dict[Any, int] = {}
        """How many options each agent has, if its observation holds no mask for them."""
        self._self_masked: set[Any] = set()
        self._masked: dict[Any, bool] = {}  # Whose mask is in `info`, and if it observes a Dict.
        own = {}
        for agent, key in self.keys.items():
            observation = split_logs(env.observation_space(agent))[0]
            action = env.action_space(agent)
            if has_mask(observation):
                self._self_masked.add(agent)
            elif isinstance(action, spaces.Discrete | spaces.MultiDiscrete):
                sizes = action.n if isinstance(action, spaces.Discrete) else action.nvec
                self.maskable[agent] = size = int(sizes.sum())
                if masks_in_info:
                    self._masked[agent] = isinstance(observation, spaces.Dict)
                    observation = space_with_mask(observation, size)
            own[key] = Spaces(observation, action)
        self.spaces = join_spaces(own)
        self._blanks = {key: _blank(both.observation) for key, both in own.items()}
        self._places = {agent: place for place, agent in enumerate(agents)}
        self._rows = 0
        self.begin_episode()

    def begin_episode(self) -> None:
        self.playing: dict[Any, Any] = {}
        """Those whose episodes are under way, with what each last observed."""
        self.gone: set[Any] = set()
        self._unpaid, self._returns = np.zeros((2, len(self.keys)))
        self._joined = np.zeros(len(self.keys), bool)
        self.begin_row()

    def begin_row(self) -> None:
        self.acting: list[Any] = []
        self.reward = 0.0
        """Of all the agents, since the last row."""
        self._row: dict[str, Any] = {name: np.zeros(len(self.keys), bool) for name in FLAGS}
        self._row |= {"agents": dict(self._blanks), "reward": np.zeros(len(self.keys))}

    def pay(self, agent: Any, reward: Any) -> None:
        """A reward waits for the agent's next row, and so reaches its previous action."""
        place, amount = self.place(agent), as_reward(reward)
        self._unpaid[place] += amount
        self._returns[place] += amount
        self.reward += amount

    def show(self, agent: Any, observation: Any, info: Any = None) -> None:
        """Give an agent a row that it is to act on."""
        self.playing[agent] = self._write(agent, self._with_mask(agent, observation, info))
        self.gone.discard(agent)
        self.acting.append(agent)

    def dismiss(self, agent: Any, observation: Any = None, *, terminated: bool = False) -> None:
        """Give an agent its last row. With no observation, that repeats the one before."""
        if agent in self.playing:
            last = (
                self.playing[agent] if observation is None else self._with_mask(agent, observation)
            )
            self._write(agent, last)
            place = self.place(agent)
            self._row["is_last"][place], self._row["is_terminal"][place] = True, terminated
            del self.playing[agent]
        self._joined[self.place(agent)] = True
        self.gone.add(agent)

    def finish_row(self, agents: Iterable[Any]) -> tuple[dict[str, Any], bool]:
        """Return the joint observation, and whether the episode is over, given who is left."""
        left = set(agents) - self.gone
        for agent in self.playing.keys() - left:
            self.dismiss(agent)
        self._rows += 1
        return self._row | {
            ROW: self._rows,
            "joined": self._joined,
            "returns": self._returns,
        }, not left

    def _write(self, agent: Any, observation: Any) -> Any:
        place, row = self.place(agent), self._row
        row["agents"][self.keys[agent]] = observation
        row["present"][place] = self._joined[place] = True
        row["is_first"][place] = is_first = agent not in self.playing
        row["reward"][place], self._unpaid[place] = self._unpaid[place] * (not is_first), 0.0
        return observation

    def _with_mask(self, agent: Any, observation: Any, info: Any = None) -> Any:
        mask = None if agent in self._self_masked else mask_in(info)
        if agent in self._masked:
            parts = observation if self._masked[agent] else {"observation": observation}
            mask = np.hstack(mask) if isinstance(mask, tuple) else mask  # An array for each choice.
            return {**parts, MASK: np.ones(self.maskable[agent], np.int8) if mask is None else mask}
        if mask is not None:
            raise BadValue(
                f"gave an {MASK} in info, which is read only for Discrete and MultiDiscrete "
                "actions, and if the first reset gave one too. Put it in the observation"
            )
        return observation

    def place(self, agent: Any) -> int:
        if agent not in self._places:
            raise BadValue(f"has an agent {agent!r}, which is not in its possible_agents")
        return self._places[agent]


def mask_in(info: Any) -> Any:
    return info.get(MASK) if isinstance(info, Mapping) else None


def _plain(agent: Any) -> Any:
    if isinstance(agent, tuple):
        return tuple(map(_plain, agent))
    agent = agent.item() if isinstance(agent, np.generic) else agent
    return agent if type(agent) in (int, str) else str(agent)


def _blank(space: Space) -> Any:
    """Return what stands in for the observation of an agent that has no row."""

    def blank(leaf: Space) -> Any:
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            return leaf.start
        return "" if isinstance(leaf, spaces.Text) else empty_column(leaf, 1)[0]

    return assemble(space, (blank(leaf) for _, leaf in leaves(space)))
