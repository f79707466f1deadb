"""Step PettingZoo's parallel and turn-based envs as one env of joint rows. See `data/joint.py`."""

import copy
import inspect
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.joint import FLAGS, ROW, join_spaces
from asyncrl.data.policy_map import agent_name
from asyncrl.data.spaces import MASK, Space, Spaces, assemble, empty_column, has_mask, leaves
from asyncrl.envs.awaited import has_coroutines
from asyncrl.envs.logs import split_logs
from asyncrl.envs.masks import space_with_mask
from asyncrl.envs.proxy_wrappers import takes_turns
from asyncrl.envs.validation import BadValue, as_reward, reset_values, step_values
from asyncrl.errors import UsageError

MAX_AGENTS = 1 << 10

Calls = Generator[Any, Any, Any]
"""A procedure that serves plain and coroutine envs alike. It yields the result of each call into
the env, and is sent that back, awaited if need be."""


def join_agents(env: Any, *, with_state: bool = False) -> "JointEnv":
    """Return a PettingZoo env as a `JointEnv`, which is async if the env is."""
    is_async = has_coroutines(env) or has_coroutines(getattr(env, "unwrapped", env))
    kind = _AsyncJointEnv if is_async else JointEnv
    return kind(env, _state_space(env) if with_state else None)


def _state_space(env: Any) -> Space:
    bare = getattr(env, "unwrapped", env)
    space = getattr(env, "state_space", getattr(bare, "state_space", None))
    if not (isinstance(space, spaces.Space) and space.is_np_flattenable):
        raise UsageError(
            "model.critic_state needs the env to have a state() method, and a state_space of "
            "numbers that describes what it returns. Add those, or leave the setting out."
        )
    return space


class JointEnv:
    """Presents a PettingZoo env as a Gymnasium env of joint observations and actions.

    Its reward is the sum of the agents'. Call `find_masks` before reading its spaces. With a
    `state_space`, each observation also holds the env's `state()`.
    """

    def __init__(self, env: Any, state_space: Space | None = None) -> None:
        self.env = env
        self.unwrapped = getattr(env, "unwrapped", env)
        self._takes_turns = takes_turns(env)
        self._state_space = state_space
        self._states = AgentStates(env, state_space)

    @property
    def observation_space(self) -> Space:
        return self._states.spaces.observation

    @property
    def action_space(self) -> Space:
        return self._states.spaces.action

    def find_masks(self, **arguments: Any) -> Any:
        """Find out whether agents have masks in `info`, and add those to the spaces.

        No space tells of such a mask, so the env is reset once to look, if there could be one.
        """
        return self._run(self._find_masks(arguments))

    def reset(self, seed: int | None = None, **arguments: Any) -> Any:
        return self._run(self._reset({"seed": seed, **arguments}))

    def step(self, action: Mapping[Any, Any]) -> Any:
        return self._run(self._step(action))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> Any:
        return self.env.close() if hasattr(self.env, "close") else None

    def _run(self, calls: Calls) -> Any:
        """Run `calls` to its end, and return what it does."""
        result = None
        try:
            while True:
                result = calls.send(result)
        except StopIteration as stop:
            return stop.value

    def _find_masks(self, arguments: dict[str, Any]) -> Calls:
        if self._states.maskable:
            result = yield self.env.reset(**arguments)
            if self._takes_turns:
                *_, info = self.env.last()
                infos = dict(self.env.infos) | {self.env.agent_selection: info}
            else:
                _, infos = reset_values(result)
                infos = infos or {}
            found = any(_mask_in(infos.get(agent)) is not None for agent in self._states.maskable)
            self._states = AgentStates(self.env, self._state_space, masks_in_info=found)

    def _reset(self, arguments: dict[str, Any]) -> Calls:
        self._states.begin_episode()
        result = yield self.env.reset(**arguments)
        if self._takes_turns:
            yield from self._find_next_turn()
        else:
            observations, infos = reset_values(result)
            self._read_parallel(
                observations, rewards={}, terminations={}, truncations={}, infos=infos
            )
        observation, is_over = self._states.finish_row(self.env.agents)
        if is_over:
            raise BadValue("had no agents after its reset")
        if self._state_space is not None:
            observation["state"] = spaces.flatten(self._state_space, (yield self.env.state()))
        return observation, {}

    def _step(self, action: Mapping[Any, Any]) -> Calls:
        states = self._states
        actions = {agent: action[states.keys[agent]] for agent in states.acting}
        states.begin_row()
        if self._takes_turns:
            before = list(self.env.agents)
            yield self.env.step(*actions.values())
            self._end_vanished(set(before) - set(self.env.agents))
            yield from self._find_next_turn()
        else:
            result = yield self.env.step(actions)
            self._read_parallel(*step_values(result))
        observation, is_over = states.finish_row(self.env.agents)
        if self._state_space is not None:
            observation["state"] = spaces.flatten(self._state_space, (yield self.env.state()))
        terminated = is_over and (observation["is_terminal"] == observation["is_last"]).all()
        return observation, states.reward, terminated, is_over and not terminated, {}

    def _read_parallel(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> None:
        """Put the result of a parallel env's `step` or `reset` into the joint row."""
        states = self._states
        live = set(self.env.agents)
        infos = infos or {}
        for part in (observations, rewards, terminations, truncations, infos):
            if not isinstance(part, Mapping):
                raise BadValue(f"returned {part!r:.40} where PettingZoo has a dict by agent")
        if observations and observations.keys().isdisjoint(states.keys):
            states.index_of(next(iter(observations)))  # Raises, and names an unknown agent.
        for agent, reward in rewards.items():
            states.add_reward(agent, reward)
        for agent in states.keys | dict.fromkeys(live):
            terminated = bool(terminations.get(agent))
            if terminated or truncations.get(agent) or agent not in live:
                if agent in states.playing or agent in live:
                    states.end_agent(agent, observations.get(agent), terminated=terminated)
            elif agent in observations:
                states.observe(agent, observations[agent], infos.get(agent))

    def _end_vanished(self, vanished: set[Any]) -> None:
        """End the agents that the env removed without a last turn, with any reward still due."""
        for agent in vanished:
            self._states.add_reward(agent, self.unwrapped._cumulative_rewards.get(agent, 0))
            self._states.end_agent(agent, terminated=bool(self.env.terminations.get(agent)))

    def _find_next_turn(self) -> Calls:
        """Put the next agent to act into the joint row, after the last rows of any that are done.

        PettingZoo wants each of those to be stepped with None, once.
        """
        env = self.env
        states = self._states
        stepped_past = set()
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if agent in stepped_past:
                raise BadValue(f"kept {agent!r} after its last step. Call _was_dead_step in step")
            states.add_reward(agent, reward)
            if not (terminated or truncated):
                states.observe(agent, observation, info)
                return
            # The next agent's observation may be written into the same array.
            states.end_agent(agent, copy.deepcopy(observation), terminated=bool(terminated))
            stepped_past.add(agent)
            yield env.step(None)


class _AsyncJointEnv(JointEnv):
    """The `JointEnv` of an env whose `reset` or `step` is a coroutine."""

    async def reset(self, seed: int | None = None, **arguments: Any) -> Any:
        return await super().reset(seed, **arguments)

    async def step(self, action: Mapping[Any, Any]) -> Any:
        return await super().step(action)

    async def _run(self, calls: Calls) -> Any:
        result = None
        try:
            while True:
                result = calls.send(result)
                result = await result if inspect.isawaitable(result) else result
        except StopIteration as stop:
            return stop.value


class AgentStates:
    """Tracks the agents of one env, and assembles what they observe into joint observations.

    Agents go by the env's own ids, except in `spaces`, whose keys are plain data. `keys` maps the
    first to the second.
    """

    def __init__(
        self, env: Any, state_space: Space | None = None, *, masks_in_info: bool = False
    ) -> None:
        agents = list(getattr(env, "possible_agents", ()))
        # Copies of an env may list them differently, but each must have one index in every copy.
        agents.sort(key=lambda agent: agent_name(_plain_id(agent)))
        self.keys = {agent: _plain_id(agent) for agent in agents}
        names = {agent_name(key) for key in self.keys.values()}
        if len(names) != len(agents) or not 0 < len(agents) <= MAX_AGENTS:
            raise UsageError(
                f"the env's possible_agents is {agents!r:.80}. List every agent that may ever "
                f"take part, each under its own name: from 1 to {MAX_AGENTS:,} of them."
            )
        self.maskable: dict[Any, int] = {}
        """How many options each agent has, if its observation holds no mask for them."""
        self._has_own_mask: set[Any] = set()
        self._observes_dict: dict[Any, bool] = {}  # Only of agents whose masks are in `info`.
        agent_spaces = {}
        for agent, key in self.keys.items():
            observation, _ = split_logs(env.observation_space(agent))
            action = env.action_space(agent)
            if has_mask(observation):
                self._has_own_mask.add(agent)
            elif isinstance(action, spaces.Discrete | spaces.MultiDiscrete):
                sizes = action.n if isinstance(action, spaces.Discrete) else action.nvec
                size = int(sizes.sum())
                self.maskable[agent] = size
                if masks_in_info:
                    self._observes_dict[agent] = isinstance(observation, spaces.Dict)
                    observation = space_with_mask(observation, size)
            agent_spaces[key] = Spaces(observation, action)
        flat_state = None if state_space is None else spaces.flatten_space(state_space)
        self.spaces = join_spaces(agent_spaces, flat_state)
        self._blanks = {
            key: _blank_observation(own.observation) for key, own in agent_spaces.items()
        }
        self._indices = {agent: index for index, agent in enumerate(agents)}
        self._row_count = 0
        self.begin_episode()

    def begin_episode(self) -> None:
        """Forget the last episode's agents and rewards, and begin the first row."""
        self.playing: dict[Any, Any] = {}
        """The agents whose episodes are under way, with what each last observed."""
        self.ended: set[Any] = set()
        self._pending_rewards = np.zeros(len(self.keys))
        self._returns = np.zeros(len(self.keys))
        self._joined = np.zeros(len(self.keys), bool)
        self.begin_row()

    def begin_row(self) -> None:
        """Begin a joint observation in which no agent is present yet."""
        self.acting: list[Any] = []
        self.reward = 0.0
        """The sum of all the agents' rewards since the last row."""
        self._row: dict[str, Any] = {name: np.zeros(len(self.keys), bool) for name in FLAGS}
        self._row |= {"agents": dict(self._blanks), "reward": np.zeros(len(self.keys))}

    def add_reward(self, agent: Any, reward: Any) -> None:
        """Credit an agent with a reward.

        It waits for the agent's next row, and so reaches its previous action.
        """
        index = self.index_of(agent)
        amount = as_reward(reward)
        self._pending_rewards[index] += amount
        self._returns[index] += amount
        self.reward += amount

    def observe(self, agent: Any, observation: Any, info: Any = None) -> None:
        """Give an agent a row that it is to act on."""
        self.playing[agent] = self._write(agent, self._with_mask(agent, observation, info))
        self.ended.discard(agent)
        self.acting.append(agent)

    def end_agent(self, agent: Any, observation: Any = None, *, terminated: bool = False) -> None:
        """Give an agent its last row. With no observation, that repeats the one before."""
        if agent in self.playing:
            if observation is None:
                self._write(agent, self.playing[agent])
            else:
                self._write(agent, self._with_mask(agent, observation))
            index = self.index_of(agent)
            self._row["is_last"][index] = True
            self._row["is_terminal"][index] = terminated
            del self.playing[agent]
        self._joined[self.index_of(agent)] = True
        self.ended.add(agent)

    def finish_row(self, agents: Iterable[Any]) -> tuple[dict[str, Any], bool]:
        """Return the joint observation, and whether the episode is over.

        `agents` are those that the env still lists. Any other that was playing is truncated.
        """
        remaining = set(agents) - self.ended
        for agent in self.playing.keys() - remaining:
            self.end_agent(agent)
        self._row_count += 1
        totals = {ROW: self._row_count, "joined": self._joined, "returns": self._returns}
        return self._row | totals, not remaining

    def _write(self, agent: Any, observation: Any) -> Any:
        """Put an agent's observation and pending reward into the joint row."""
        index = self.index_of(agent)
        row = self._row
        is_first = agent not in self.playing
        row["agents"][self.keys[agent]] = observation
        row["present"][index] = self._joined[index] = True
        row["is_first"][index] = is_first
        row["reward"][index] = 0.0 if is_first else self._pending_rewards[index]
        self._pending_rewards[index] = 0.0
        return observation

    def _with_mask(self, agent: Any, observation: Any, info: Any = None) -> Any:
        """Return the observation with the mask from `info`, if this agent's masks are there."""
        mask = None if agent in self._has_own_mask else _mask_in(info)
        if agent in self._observes_dict:
            parts = observation if self._observes_dict[agent] else {"observation": observation}
            if mask is None:
                mask = np.ones(self.maskable[agent], np.int8)
            elif isinstance(mask, tuple):  # An array for each choice.
                mask = np.hstack(mask)
            return {**parts, MASK: mask}
        if mask is not None:
            raise BadValue(
                f"gave an {MASK} in info, which is read only for Discrete and MultiDiscrete "
                "actions, and if the first reset gave one too. Put it in the observation"
            )
        return observation

    def index_of(self, agent: Any) -> int:
        """Return an agent's index in the joint row's arrays, or raise `BadValue` if it has none."""
        if agent not in self._indices:
            raise BadValue(f"has an agent {agent!r}, which is not in its possible_agents")
        return self._indices[agent]


def _mask_in(info: Any) -> Any:
    """Return the action mask in an agent's `info`, or None."""
    return info.get(MASK) if isinstance(info, Mapping) else None


def _plain_id(agent: Any) -> Any:
    """Return an agent's id as an integer, a string or a tuple of them."""
    if isinstance(agent, tuple):
        return tuple(map(_plain_id, agent))
    agent = agent.item() if isinstance(agent, np.generic) else agent
    return agent if type(agent) in (int, str) else str(agent)


def _blank_observation(space: Space) -> Any:
    """Return what stands in for the observation of an agent that has no row."""

    def blank(leaf: Space) -> Any:
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            return leaf.start
        return "" if isinstance(leaf, spaces.Text) else empty_column(leaf, 1)[0]

    return assemble(space, (blank(leaf) for _, leaf in leaves(space)))
