"""Turn what a worker's envs return into rows, and keep their scores."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import isfinite
from time import monotonic
from typing import Any

import numpy as np
from gymnasium.wrappers import FrameStackObservation

from asyncrl.data.goals import SUCCESS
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
from asyncrl.stats.metrics import SUCCESS_RATE


class RowColumns:
    """Holds the newest row of each of a worker's envs, and the scores of their episodes.

    A step is `begin_step`, a write for each env, and then `end_step`. A reset goes the same way.
    """

    observations: Observations

    def __init__(self, spec: EnvGroupSpec, heartbeat: Heartbeat) -> None:
        count = len(spec.indices)
        self.finished: list[tuple[float, int]] = []
        """The return and length of each episode that ended, for the caller to take away."""
        self.logs: list[dict[str, float]] = []
        """The statistics of their `log/` entries and of their success, likewise."""
        self.agent_returns: list[list[float]] = []
        """If there are many agents, the return of each in those episodes, likewise."""
        self.silent = 0
        """How many episodes were left unscored for a pause over `episode_timeout`, likewise."""
        self.interrupted = 0
        """How many episodes a failed step cut short, likewise."""
        self.has_finished_episode = False
        self.is_scored = np.ones(count, bool)
        """False for an env whose episodes are played to confirm a stop, and not to train."""
        self.deferred_errors: dict[int, Exception] = {}
        """By slot, errors to raise in place of the next reset: a release, or a crash put off."""
        self._spec = spec
        self._heartbeat = heartbeat
        self._reward = np.zeros(count)
        self._return = np.zeros(count)
        self._raw_reward: Array | None = None  # If wrappers rescale rewards.
        self._metered = np.zeros(count)  # What the reward meters have added since the last row.
        self._reward_view = self._reward.data.cast("B").cast("d")  # Faster, one at a time.
        self._is_first = np.zeros(count, bool)
        self.is_last = np.zeros(count, bool)
        self._is_terminal = np.zeros(count, bool)
        self._infos: list[Any] | None = [None] * count if spec.infos else None
        self._successes: dict[int, float] = {}  # By slot, of an episode that has just ended.
        self._has_successes = False
        self._last_row_at = np.zeros(count)
        self._longest_pause = np.zeros(count)  # Between two rows of the current episode.

    def allocate(self, space: Space, logs: Space | None) -> None:
        """Make the columns for observations and their `log/` entries, once the spaces are known."""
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
            self._before_step = Observations(space, len(self._reward))

    def meter_rewards(self, slots: range, env: Any) -> None:
        """Score these slots by the env's own rewards, if its wrappers rescale them."""
        span = slice(slots.start, slots.stop)
        if connect_meter(env, self._metered[span]):
            if self._raw_reward is None:
                self._raw_reward = np.zeros(len(self._reward))
            self._raw_reward[span] = 0
            self._metered[span] = 0

    @contextmanager
    def keeping_raw_rewards(self, slots: list[int]) -> Iterator[None]:
        """Ignore what is metered for `slots` within the block, as their rows are already made."""
        kept = self._metered[slots]
        try:
            yield
        finally:
            self._metered[slots] = kept

    def begin_step(self, slots: Array) -> Array:
        """Begin a step of `slots`. Return which of them are to reset instead."""
        ended = self.is_last[slots]
        self._is_first[slots] = ended
        if self._spec.crash_reward is not None:
            self._before_step.put(slots, self.observations.take(slots))
        return ended

    def abandon(self, slots: Array) -> None:
        """End these episodes where they are, unscored, so that each env resets next."""
        self.is_last[slots] = True
        self._heartbeat.episode_length[slots] = 0
        for slot in self._successes.keys() & set(slots.tolist()):
            del self._successes[slot]

    def write_reset(self, slot: int, result: Any) -> None:
        """Write an episode's first row, from what one env's `reset` returned."""
        observation, info = reset_values(result)
        self.observations.write(slot, observation)
        self._begin_episodes(slot)
        if self._infos:
            self._infos[slot] = plain_info(info)

    def write_step(self, slot: int, result: Any) -> None:
        """Write a row from what one env's `step` returned."""
        if type(result) is not tuple or len(result) != 5:  # The usual result is spared a call.
            result = step_values(result)
        observation, reward, terminated, truncated, info = result
        if terminated or truncated:
            self.is_last[slot] = True
            self._is_terminal[slot] = bool(terminated)
            self.write_success(slot, info)
        self.observations.write(slot, observation)
        if not isinstance(reward, float):
            reward = as_reward(reward)
        self._reward_view[slot] = reward
        if not isfinite(reward):
            raise NotFinite(f"returned the reward {reward}")
        if self._infos:
            self._infos[slot] = plain_info(info)

    def write_resets(self, slots: Array, observations: Any, infos: list[Any]) -> None:
        """Write first rows for `slots`, from a vector env's observations and infos."""
        self.observations.write_batch(slots, observations)
        self._begin_episodes(slots)
        self.write_infos(slots, infos)

    def write_steps(self, slots: Array, result: Any, infos: list[Any]) -> Array:
        """Write rows for `slots` from a vector env's step. Return those whose episodes ended."""
        count = len(self._reward)
        observations, rewards, terminations, truncations, _ = result
        reward = as_batch(rewards, count, "rewards").reshape(count)[slots]
        terminated = as_batch(terminations, count, "flags").reshape(count)[slots]
        truncated = as_batch(truncations, count, "flags").reshape(count)[slots]
        self.observations.write_batch(slots, observations)
        if not np.isfinite(reward).all():
            raise NotFinite("returned a reward that is NaN or infinite")
        ended = np.logical_or(terminated, truncated)
        self._reward[slots] = reward
        self._is_terminal[slots] = terminated
        self.is_last[slots] = ended
        self.write_infos(slots, infos)
        over: Array = slots[ended]
        return over

    def write_success(self, slot: int, info: Any) -> None:
        """Note what the `info` of an episode's last step says of its success, if anything."""
        self._successes.pop(slot, None)
        if isinstance(info, Mapping) and info.get(SUCCESS) is not None:
            with suppress(BadValue):
                self._successes[slot] = float(as_reward(info[SUCCESS]) > 0)
                self._has_successes = True

    def write_infos(self, slots: Array, infos: list[Any]) -> None:
        """Copy the infos of `slots` from those of all the envs, if rows carry infos."""
        if self._infos:
            for slot in slots.tolist():
                self._infos[slot] = plain_info(infos[slot])

    def end_step(self, slots: Array, errors: dict[int, Exception]) -> Array:
        """Check and score the rows that were written. Return the slots that have a good one.

        `errors` holds the failed slots. Bad values are added to it, and errors that `crash_reward`
        puts off are taken out.
        """
        for slot, error in self.observations.check(slots).items():
            errors.setdefault(slot, error)
        if len(slots) == len(self._reward) and not errors and self._keeps_only_returns():
            self._keep_score_of_all()
            return slots
        stepped = slots[~self._is_first[slots]]
        completed = np.setdiff1d(stepped, list(errors)) if errors else stepped
        self._heartbeat.steps[completed] += 1
        if self._raw_reward is not None:
            self._raw_reward[slots] = self._metered[slots] * ~self._is_first[slots]
            self._metered[slots] = 0
        if errors:
            for slot, fault in errors.items():
                if isinstance(fault, BadValue) and not self._is_first[slot]:
                    fault.ended_episode = bool(self.is_last[slot])
            if self._spec.crash_reward is not None:
                self._end_in_crash(stepped, self._spec.crash_reward, errors)
            has_failed = np.isin(stepped, list(errors))
            self.interrupted += int(has_failed.sum())
            stepped = stepped[~has_failed]
            slots = slots[~np.isin(slots, list(errors))]
        self._keep_score(slots, stepped)
        return slots

    def rows(self, slots: Array) -> Rows:
        """Return a copy of the newest row of each of `slots`."""
        infos = self._infos
        return Rows(
            streams=slots + self._spec.indices.start,
            observation=self.observations.take(slots),
            reward=self._reward[slots],
            is_first=self._is_first[slots],
            is_last=self.is_last[slots],
            is_terminal=self._is_terminal[slots],
            infos=None if infos is None else [infos[slot] for slot in slots.tolist()],
            raw_reward=() if self._raw_reward is None else self._raw_reward[slots],
        )

    def _begin_episodes(self, slots: int | Array) -> None:
        self._reward[slots] = self._return[slots] = 0.0
        self._is_first[slots] = True
        self.is_last[slots] = self._is_terminal[slots] = False

    def _end_in_crash(self, stepped: Array, reward: float, errors: dict[int, Exception]) -> None:
        """Give each failed step a terminal row, and put its error off until the reset."""
        blamed = [slot for slot, error in errors.items() if not isinstance(error, RestartEnv)]
        crashed = stepped[np.isin(stepped, blamed)]
        self.observations.put(crashed, self._before_step.take(crashed))
        self._reward[crashed] = reward
        if self._raw_reward is not None:
            self._raw_reward[crashed] = reward
        self.is_last[crashed] = self._is_terminal[crashed] = True
        for slot in crashed.tolist():
            self.deferred_errors[slot] = errors.pop(slot)
            if self._infos:
                self._infos[slot] = {}

    def _keeps_only_returns(self) -> bool:
        return self._raw_reward is None and not (self._logs or self._spec.episode_timeout)

    def _keep_score_of_all(self) -> None:
        """Do what `end_step` does in the usual case, on whole columns, which is faster."""
        stepped = ~self._is_first
        steps = stepped.astype(np.float64)
        self._heartbeat.steps += steps
        self._heartbeat.episode_length += steps
        self._return += self._reward  # A first row's is 0.
        if np.count_nonzero(self.is_last):
            [ended] = (self.is_last & stepped).nonzero()
            if len(ended):
                self._finish_episodes(ended)

    def _keep_score(self, slots: Array, stepped: Array) -> None:
        """Add the new rows of `slots` to their episodes. Those of `stepped` count as steps."""
        lengths = self._heartbeat.episode_length
        if self._logs:
            self._logs.add(stepped, lengths[stepped] == 0)
        if self._spec.episode_timeout:
            pauses = np.maximum(self._longest_pause[slots], monotonic() - self._last_row_at[slots])
            self._longest_pause[slots] = pauses * ~self._is_first[slots]
            self._last_row_at[slots] = monotonic()
        rewards = self._reward if self._raw_reward is None else self._raw_reward
        self._return[stepped] += rewards[stepped]
        lengths[stepped] += 1
        ended = stepped[self.is_last[stepped]]
        if len(ended):
            self._finish_episodes(ended)

    def _finish_episodes(self, ended: Array) -> None:
        """Report the episodes that have just ended, but for those that are not to be scored."""
        lengths = self._heartbeat.episode_length
        timeout = self._spec.episode_timeout
        self.has_finished_episode = True
        trained = ended[self.is_scored[ended]]
        scored = trained[self._longest_pause[trained] <= timeout] if timeout else trained
        self.silent += len(trained) - len(scored)
        returns = self._return[scored].tolist()
        self.finished += zip(returns, map(int, lengths[scored].tolist()), strict=True)
        if self._logs:
            self.logs += self._logs.summarize(scored, lengths[scored])
        if self._has_successes:  # Some envs say so only when they succeed.
            successes = {slot: self._successes.pop(slot, 0.0) for slot in ended.tolist()}
            self.logs += [{SUCCESS_RATE: successes[slot]} for slot in scored.tolist()]
        if self._is_joint:
            self.agent_returns += agent_returns(self.observations.take(scored)).tolist()
        lengths[ended] = 0
