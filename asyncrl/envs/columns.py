"""Turn what a worker's envs return into rows, and keep their scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isfinite
from time import monotonic
from typing import Any

import numpy as np
from gymnasium.wrappers import FrameStackObservation

from asyncrl.data.joint import agent_returns, is_joint
from asyncrl.data.rows import Rows
from asyncrl.data.spaces import Space
from asyncrl.data.trees import Array
from asyncrl.envs.context import RestartEnv
from asyncrl.envs.heartbeat import Heartbeat
from asyncrl.envs.infos import plain_info
from asyncrl.envs.logs import EpisodeLogs
from asyncrl.envs.raw_rewards import connect_meter
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.validation import (
    BadValue,
    NotFinite,
    Observations,
    as_batch,
    as_reward,
    reset_values,
    step_values,
)
from asyncrl.errors import UsageError


class RowColumns:
    """The newest row of each env. A move is `turn`, a write for each env, and then `settle`."""

    observations: Observations

    def __init__(self, spec: EnvGroupSpec, heartbeat: Heartbeat) -> None:
        count = len(spec.indices)
        self.finished: list[tuple[float, int]] = []
        """The return and length of each episode that ended, for the caller to take away."""
        self.logs: list[dict[str, float]] = []
        """The statistics of their `log/` entries, likewise."""
        self.agent_returns: list[list[float]] = []
        """If there are many agents, the return of each in those episodes, likewise."""
        self.silent = 0
        """How many episodes were left unscored for a pause over `episode_timeout`, likewise."""
        self.interrupted = 0
        """How many episodes a failed step cut short, likewise."""
        self.has_finished_episode = False
        self.is_scored = np.ones(count, bool)
        """False for an env whose episodes are played to confirm a stop, and not to train."""
        self.crashes: dict[int, Exception] = {}
        """Errors to raise in place of a reset, such as those that `crash_reward` put off."""
        self._spec = spec
        self._heartbeat = heartbeat
        self._reward, self._return = np.zeros((2, count))
        self._raw_reward: Array | None = None  # If wrappers rescale rewards.
        self._metered = np.zeros(count)
        self._rewards = self._reward.data.cast("B").cast("d")  # Faster, one at a time.
        self._is_first, self.is_last, self._is_terminal = np.zeros((3, count), bool)
        self._infos: list[Any] | None = [None] * count if spec.infos else None
        self._heard_at, self._longest_pause = np.zeros((2, count))

    def allocate(self, space: Space, logs: Space | None) -> None:
        count = len(self._reward)
        stackings = sum(kind is FrameStackObservation for kind, _ in self._spec.recipe.wrappers)
        self._logs = None if logs is None else EpisodeLogs(logs, count, stackings)
        self.observations = Observations(space, count, self._logs.newest if self._logs else None)
        self._is_joint = is_joint(space)
        if self._spec.crash_reward is not None:
            if self._is_joint:
                raise UsageError(
                    "in an env of many agents, no one action can be given faults.crash_reward. "
                    "Leave that out."
                )
            self._before = Observations(space, len(self._reward))

    def meter_rewards(self, slots: range, env: Any) -> None:
        """Score these slots by the env's own rewards, if its wrappers rescale them."""
        if connect_meter(env, self._metered[slots.start : slots.stop]):
            if self._raw_reward is None:
                self._raw_reward = np.zeros(len(self._reward))
            self._raw_reward[slots.start : slots.stop] = self._metered[slots.start : slots.stop] = 0

    @contextmanager
    def keeping_raw_rewards(self, slots: list[int]) -> Iterator[None]:
        """Ignore what is metered for `slots` within the block, as their rows are already made."""
        kept = self._metered[slots]
        try:
            yield
        finally:
            self._metered[slots] = kept

    def turn(self, slots: Array) -> Array:
        """Begin a move of `slots`. Return which of them are to reset, rather than step."""
        self._is_first[slots] = ended = self.is_last[slots]
        if self._spec.crash_reward is not None:
            self._before.put(slots, self.observations.take(slots))
        return ended

    def abandon(self, slots: Array) -> None:
        """End these episodes where they are, unscored, so that the next move is a reset."""
        self.is_last[slots] = True
        self._heartbeat.episode_length[slots] = 0

    def write_reset(self, slot: int, result: Any) -> None:
        observation, info = reset_values(result)
        self.observations.write(slot, observation)
        self._open(slot)
        if self._infos:
            self._infos[slot] = plain_info(info)

    def write_step(self, slot: int, result: Any) -> None:
        observation, reward, terminated, truncated, info = (
            result if type(result) is tuple and len(result) == 5 else step_values(result)
        )
        if terminated or truncated:
            self.is_last[slot], self._is_terminal[slot] = True, bool(terminated)
        self.observations.write(slot, observation)
        self._rewards[slot] = reward = reward if isinstance(reward, float) else as_reward(reward)
        if not isfinite(reward):
            raise NotFinite(f"returned the reward {reward}")
        if self._infos:
            self._infos[slot] = plain_info(info)

    def write_resets(self, slots: Array, observations: Any, infos: list[Any]) -> None:
        """Take `slots` from the results of all the envs."""
        self.observations.write_batch(slots, observations)
        self._open(slots)
        self.write_infos(slots, infos)

    def write_steps(self, slots: Array, result: Any, infos: list[Any]) -> Array:
        """Take `slots` from a vector env's step. Return those whose episodes it ended."""
        count = len(self._reward)
        reward, terminated, truncated = (
            as_batch(values, count, what).reshape(count)[slots]
            for values, what in zip(result[1:4], ("rewards", "flags", "flags"), strict=True)
        )
        self.observations.write_batch(slots, result[0])
        if not np.isfinite(reward).all():
            raise NotFinite("returned a reward that is NaN or infinite")
        self._reward[slots], self._is_terminal[slots] = reward, terminated
        self.is_last[slots] = ended = np.logical_or(terminated, truncated)
        self.write_infos(slots, infos)
        over: Array = slots[ended]
        return over

    def write_infos(self, slots: Array, infos: list[Any]) -> None:
        if self._infos:
            for slot in slots.tolist():
                self._infos[slot] = plain_info(infos[slot])

    def settle(self, slots: Array, errors: dict[int, Exception]) -> Array:
        """End a move. Add bad values to `errors`, and return the slots that have a new row."""
        for slot, error in self.observations.check(slots).items():
            errors.setdefault(slot, error)
        stepped = slots[~self._is_first[slots]]
        self._heartbeat.steps[np.setdiff1d(stepped, list(errors)) if errors else stepped] += 1
        if self._raw_reward is not None:
            self._raw_reward[slots] = self._metered[slots] * ~self._is_first[slots]
            self._metered[slots] = 0
        if errors:
            for slot, fault in errors.items():
                if isinstance(fault, BadValue) and not self._is_first[slot]:
                    fault.ended_episode = bool(self.is_last[slot])
            if self._spec.crash_reward is not None:
                self._end_in_crash(stepped, self._spec.crash_reward, errors)
            self.interrupted += int(np.isin(stepped, list(errors)).sum())
            slots, stepped = (part[~np.isin(part, list(errors))] for part in (slots, stepped))
        self._keep_score(slots, stepped)
        return slots

    def rows(self, slots: Array) -> Rows:
        """Return a copy of the newest row of each of `slots`."""
        infos = self._infos
        return Rows(
            slots + self._spec.indices.start,
            self.observations.take(slots),
            self._reward[slots],
            self._is_first[slots],
            self.is_last[slots],
            self._is_terminal[slots],
            infos and [infos[slot] for slot in slots.tolist()],
            raw_reward=() if self._raw_reward is None else self._raw_reward[slots],
        )

    def _open(self, slots: int | Array) -> None:
        self._reward[slots] = self._return[slots] = 0.0
        self._is_first[slots], self.is_last[slots], self._is_terminal[slots] = True, False, False

    def _end_in_crash(self, stepped: Array, reward: float, errors: dict[int, Exception]) -> None:
        """Give each failed step a terminal row, and put its error off until the reset."""
        blamed = [slot for slot, error in errors.items() if not isinstance(error, RestartEnv)]
        crashed = stepped[np.isin(stepped, blamed)]
        self.observations.put(crashed, self._before.take(crashed))
        self._reward[crashed] = reward
        if self._raw_reward is not None:
            self._raw_reward[crashed] = reward
        self.is_last[crashed] = self._is_terminal[crashed] = True
        for slot in crashed.tolist():
            self.crashes[slot] = errors.pop(slot)
            if self._infos:
                self._infos[slot] = {}

    def _keep_score(self, slots: Array, stepped: Array) -> None:
        lengths, timeout = self._heartbeat.episode_length, self._spec.episode_timeout
        if self._logs:
            self._logs.add(stepped, lengths[stepped] == 0)
        if timeout:
            pauses = np.maximum(self._longest_pause[slots], monotonic() - self._heard_at[slots])
            self._longest_pause[slots] = pauses * ~self._is_first[slots]
            self._heard_at[slots] = monotonic()
        paid = self._reward if self._raw_reward is None else self._raw_reward
        self._return[stepped] += paid[stepped]
        lengths[stepped] += 1
        if len(ended := stepped[self.is_last[stepped]]):
            self.has_finished_episode = True
            trained = ended[self.is_scored[ended]]
            scored = trained[self._longest_pause[trained] <= timeout] if timeout else trained
            self.silent += len(trained) - len(scored)
            scores = self._return[scored].tolist(), map(int, lengths[scored].tolist())
            self.finished += zip(*scores, strict=True)
            if self._logs:
                self.logs += self._logs.summarize(scored, lengths[scored])
            if self._is_joint:
                self.agent_returns += agent_returns(self.observations.take(scored)).tolist()
            lengths[ended] = 0
