"""Follow simulators' episodes: hand each to training or to a trial, and keep its score."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import anyio

from asyncrl.data.goals import SUCCESS
from asyncrl.deploy.messages import Observation
from asyncrl.deploy.streams import OnAction, Stream
from asyncrl.envs.validation import BadValue, as_reward
from asyncrl.roles.messages import WorkerStats
from asyncrl.simulators.training import TrainingStreams
from asyncrl.simulators.trials import TrialPlayer
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import SUCCESS_RATE

_LOOKS_FOR_SILENCE = 4  # In each `silence`.


@dataclass(slots=True)
class _Episode:
    """A stream's newest episode."""

    is_trial: bool
    length: int = 0
    is_over: bool = False
    heard_at: float = 0.0
    is_silent: bool = False


class Tally:
    """What has happened since the run was last told."""

    def __init__(self) -> None:
        self.steps = 0
        self.counts: Counter[str] = Counter()
        self.faults: list[Fault] = []
        self._episodes: list[tuple[float, int]] = []
        self._logs: list[dict[str, float]] = []
        self._has_successes = False

    def __bool__(self) -> bool:
        return bool(self.steps or self.counts or self.faults or self._episodes)

    def add_episode(self, episode_return: float, length: int, success: float | None) -> None:
        self._episodes.append((episode_return, length))
        self._has_successes |= success is not None
        if self._has_successes:  # Some simulators say so only when they succeed.
            self._logs.append({SUCCESS_RATE: success or 0.0})

    def take(self) -> tuple[int, WorkerStats]:
        """Return the steps and all the rest, and begin afresh."""
        stats = WorkerStats(
            episodes=self._episodes, counts=dict(self.counts), faults=self.faults, logs=self._logs
        )
        steps = self.steps
        self.steps = 0
        self.counts.clear()
        self.faults = []
        self._episodes = []
        self._logs = []
        return steps, stats


class Episodes:
    """The `Responder` that clients see. A trial has the first claim on an episode that begins.

    With no `training`, an episode that no trial wants is played by the last trial's weights.
    """

    def __init__(
        self,
        training: TrainingStreams | None,
        make_trials: Callable[[Callable[[], None]], TrialPlayer],
        tally: Tally,
    ) -> None:
        self.trials = make_trials(self._on_trial_change)
        self._training = training
        self._tally = tally
        self._episodes: dict[Stream, _Episode] = {}
        self._is_between_trials = False
        self._held: list[tuple[Stream, Observation, OnAction]] = []

    def count_players(self) -> int:
        """Return how many streams have been heard from, and have not gone or fallen silent."""
        return sum(not episode.is_silent for episode in self._episodes.values())

    def has_players(self) -> bool:
        return any(not episode.is_silent for episode in self._episodes.values())

    def expect_trial(self, is_expected: bool) -> None:
        """Say whether another trial is about to begin, for which new episodes are to wait."""
        self._is_between_trials = is_expected
        self._on_trial_change()

    def request(self, stream: Stream, observation: Observation, on_action: OnAction) -> None:
        if observation.is_first:
            self._begin(stream, observation, on_action)
            return
        episode = self._episodes[stream]
        episode.length += 1
        episode.heard_at = monotonic()
        episode.is_silent = False
        episode.is_over = observation.is_last
        if episode.is_trial:
            self._step_trial(stream, episode, observation)
            self.trials.policy.request(stream, observation, on_action)
            return
        assert self._training is not None
        self._tally.steps += 1
        if observation.is_last and stream.is_whole:
            self._tally.add_episode(stream.episode_return, episode.length, _success(observation))
        self._training.request(stream, observation, on_action)

    def release(self, stream: Stream) -> None:
        episode = self._episodes.pop(stream, None)
        if episode is None:
            return
        if not (episode.is_over or episode.is_trial):
            self._tally.counts["interrupted_episodes"] += 1
        self._stop_waiting_for(stream, episode)

    async def watch_for_silence(self, silence: float) -> None:
        """Stop waiting for each stream that says nothing for `silence` seconds, until it does."""
        while True:
            await anyio.sleep(silence / _LOOKS_FOR_SILENCE)
            now = monotonic()
            for stream, episode in self._episodes.items():
                if stream.awaits_action:
                    episode.heard_at = now
                elif not episode.is_silent and now - episode.heard_at > silence:
                    episode.is_silent = True
                    self._stop_waiting_for(stream, episode)

    def _begin(self, stream: Stream, observation: Observation, on_action: OnAction) -> None:
        is_trial = stream.is_whole and self.trials.wants_episodes
        episode = self._episodes[stream] = _Episode(is_trial, heard_at=monotonic())
        training = self._training
        may_wait = self._is_between_trials and stream.is_whole and not stream.is_real_time
        if is_trial:
            self.trials.take(stream)
            self._hurry_if_wanted()
        elif training and not may_wait:
            training.request(stream, observation, on_action)
            return
        if training:
            training.release(stream)
        if is_trial or not (training or may_wait):
            episode.is_trial = True  # With nothing to train, it is played for no score.
            self.trials.policy.request(stream, observation, on_action)
        else:
            self._held.append((stream, observation, on_action))

    def _step_trial(self, stream: Stream, episode: _Episode, observation: Observation) -> None:
        trials = self.trials
        self._tally.steps += trials.counts_steps
        if observation.is_last or (trials.trial and episode.length >= trials.trial.max_steps):
            trials.finish(stream, episode.length, success=_success(observation))

    def _stop_waiting_for(self, stream: Stream, episode: _Episode) -> None:
        if self._training:
            self._training.release(stream)
        self.trials.finish(stream, episode.length, crashed=True)
        self.trials.notify()
        self._hurry_if_wanted()

    def _hurry_if_wanted(self) -> None:
        """Let training's episodes end while a trial needs new ones, as no grant may be coming."""
        if self._training:
            self._training.set_hurried(self.trials.wants_episodes)

    def _on_trial_change(self) -> None:
        self._hurry_if_wanted()
        held = self._held
        self._held = []
        for request in held:
            self._begin(*request)


def _success(observation: Observation) -> float | None:
    """Return what the `info` of an episode's last observation says of its success, if anything."""
    info = observation.info
    if isinstance(info, Mapping) and info.get(SUCCESS) is not None:
        with suppress(BadValue):
            return float(as_reward(info[SUCCESS]) > 0)
    return None
