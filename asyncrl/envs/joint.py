"""Step PettingZoo's parallel and turn-based envs as one env of joint rows. See `data/joint.py`."""

import copy
import inspect
from collections.abc import Generator, Mapping
from typing import Any

from asyncrl.data.spaces import Space
from asyncrl.envs.agent_states import AgentStates, mask_in
from asyncrl.envs.awaited import has_coroutines
from asyncrl.envs.proxy_wrappers import takes_turns
from asyncrl.envs.validation import BadValue, reset_values, step_values

Calls = Generator[Any, Any, Any]
"""Yields the result of each call into the env and gets it back, awaited if need be."""


def join_agents(env: Any) -> "JointEnv":
    is_async = has_coroutines(env) or has_coroutines(getattr(env, "unwrapped", env))
    return _AsyncJointEnv(env) if is_async else JointEnv(env)


class JointEnv:
    """Its reward is the sum of the agents'. Call `find_masks` before reading its spaces."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.unwrapped = getattr(env, "unwrapped", env)
        self._takes_turns = takes_turns(env)
        self._seats = AgentStates(env)

    @property
    def observation_space(self) -> Space:
        return self._seats.spaces.observation

    @property
    def action_space(self) -> Space:
        return self._seats.spaces.action

    def find_masks(self, seed: int) -> Any:
        """No space tells of a mask in `info`, so reset once to look, if there could be one."""
        return self._run(self._find_masks(seed))

    def reset(self, seed: int | None = None) -> Any:
        return self._run(self._reset(seed))

    def step(self, action: Mapping[Any, Any]) -> Any:
        return self._run(self._step(action))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> Any:
        return self.env.close() if hasattr(self.env, "close") else None

    def _run(self, calls: Calls) -> Any:
        result = None
        try:
            while True:
                result = calls.send(result)
        except StopIteration as stop:
            return stop.value

    def _find_masks(self, seed: int) -> Calls:
        if self._seats.maskable:
            result = yield self.env.reset(seed=seed)
            if self._takes_turns:
                infos = {self.env.agent_selection: self.env.last()[4]}
                infos = dict(self.env.infos) | infos
            else:
                infos = reset_values(result)[1] or {}
            found = any(mask_in(infos.get(agent)) is not None for agent in self._seats.maskable)
            self._seats = AgentStates(self.env, masks_in_info=found)

    def _reset(self, seed: int | None) -> Calls:
        self._seats.begin_episode()
        result = yield self.env.reset(seed=seed)
        if self._takes_turns:
            yield from self._find_next_turn()
        else:
            observations, infos = reset_values(result)
            self._read_all(observations, {}, {}, {}, infos)
        observation, is_over = self._seats.finish_row(self.env.agents)
        if is_over:
            raise BadValue("had no agents after its reset")
        return observation, {}

    def _step(self, action: Mapping[Any, Any]) -> Calls:
        seats = self._seats
        own = {agent: action[seats.keys[agent]] for agent in seats.acting}
        seats.begin_row()
        if self._takes_turns:
            before = list(self.env.agents)
            yield self.env.step(*own.values())
            self._settle_with(set(before) - set(self.env.agents))
            yield from self._find_next_turn()
        else:
            self._read_all(*step_values((yield self.env.step(own))))
        observation, is_over = seats.finish_row(self.env.agents)
        terminated = is_over and (observation["is_terminal"] == observation["is_last"]).all()
        return observation, seats.reward, terminated, is_over and not terminated, {}

    def _read_all(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> None:
        seats, live, infos = self._seats, set(self.env.agents), infos or {}
        for part in (observations, rewards, terminations, truncations, infos):
            if not isinstance(part, Mapping):
                raise BadValue(f"returned {part!r:.40} where PettingZoo has a dict by agent")
        if observations and observations.keys().isdisjoint(seats.keys):
            seats.place(next(iter(observations)))
        for agent, reward in rewards.items():
            seats.pay(agent, reward)
        for agent in seats.keys | dict.fromkeys(live):
            terminated = bool(terminations.get(agent))
            if terminated or truncations.get(agent) or agent not in live:
                if agent in seats.playing or agent in live:
                    seats.dismiss(agent, observations.get(agent), terminated=terminated)
            elif agent in observations:
                seats.show(agent, observations[agent], infos.get(agent))

    def _settle_with(self, vanished: set[Any]) -> None:
        """An agent that is removed without a last turn may still have a reward to collect."""
        for agent in vanished:
            self._seats.pay(agent, self.unwrapped._cumulative_rewards.get(agent, 0))
            self._seats.dismiss(agent, terminated=bool(self.env.terminations.get(agent)))

    def _find_next_turn(self) -> Calls:
        """Step past the agents that are done, each of which is to be given None, once."""
        env, seats, retired = self.env, self._seats, set()
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if agent in retired:
                raise BadValue(f"kept {agent!r} after its last step. Call _was_dead_step in step")
            seats.pay(agent, reward)
            if not (terminated or truncated):
                seats.show(agent, observation, info)
                return
            # The next agent's observation may be written into the same array.
            seats.dismiss(agent, copy.deepcopy(observation), terminated=bool(terminated))
            retired.add(agent)
            yield env.step(None)


class _AsyncJointEnv(JointEnv):
    async def reset(self, seed: int | None = None) -> Any:
        return await super().reset(seed)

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
