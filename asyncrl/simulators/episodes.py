"""Follow simulators' episodes: hand each to training or to a trial, and keep its score."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import anyio

from asyncrl.concurrency import Bell
from asyncrl.data.goals import SUCCESS
from asyncrl.deploy.messages import Observation
from asyncrl.deploy.streams import OnAction, Stream
from asyncrl.envs.validation import BadValue, as_reward
from asyncrl.roles.messages import WorkerStats
from asyncrl.simulators.messages import Trial, TrialResult
from asyncrl.simulators.training import TrainingStreams
from asyncrl.simulators.trials import TrialPlayer
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import SUCCESS_RATE

_LOOKS_FOR_SILENCE = 4  # In each `silence`.
_ENDLESS = 10  # An episode of this many times a trial's `max_steps` is not expected to end.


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

    def __init__(self, training: TrainingStreams | None, trials: TrialPlayer, tally: Tally) -> None:
        self.trials = trials
        self._training = training
        self._tally = tally
        self._episodes: dict[Stream, _Episode] = {}
        self._counts_trial_steps = False
        self._urgent_trials = 0  # Under way or next in line.
        self._one_trial = anyio.Lock(fast_acquire=True)
        self._bell = Bell()

    async def play(self, trial: Trial, *, counts_steps: bool = False) -> TrialResult:
        """Play a trial, after any other. With `counts_steps`, its steps are among the run's.

        Clients wait for the learner as usual, unless the run itself is waiting for a trial.
        """
        self._urgent_trials += trial.is_urgent
        self._choose_hurried()
        try:
            async with self._one_trial:
                self.trials.begin(trial)
                self._counts_trial_steps = counts_steps
                self._choose_hurried()
                try:
                    await self._bell.until(lambda: self._is_over(trial))
                finally:
                    self.trials.end()
                return self.trials.result
        finally:
            self._urgent_trials -= trial.is_urgent
            self._choose_hurried()

    def request(self, stream: Stream, observation: Observation, on_action: OnAction) -> None:
        if observation.is_first:
            episode = self._begin(stream)
        else:
            episode = self._episodes[stream]
            self._count_step(stream, episode, observation)
        episode.heard_at = monotonic()
        episode.is_silent = False
        episode.is_over = observation.is_last
        training = self._training
        is_let_go = episode.is_trial and stream not in self.trials.playing
        if training and is_let_go and not observation.is_last:
            # It may never end, so training takes the rest of it, as it would after a reconnection.
            episode.is_trial = stream.is_whole = False
            observation = observation._replace(is_first=True, reward=0.0)
            stream.taken = None
        responder = self.trials.policy if episode.is_trial or not training else training
        responder.request(stream, observation, on_action)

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

    def _begin(self, stream: Stream) -> _Episode:
        episode = self._episodes[stream] = _Episode(stream.is_whole and self.trials.wants_episodes)
        if episode.is_trial:
            self.trials.playing.add(stream)
            if self._training:
                self._training.release(stream)
            self._choose_hurried()
        return episode

    def _count_step(self, stream: Stream, episode: _Episode, observation: Observation) -> None:
        episode.length += 1
        if self._counts_trial_steps or not episode.is_trial:
            self._tally.steps += 1
        if observation.is_last and stream.is_whole and not episode.is_trial:
            self._tally.add_episode(stream.episode_return, episode.length, _success(observation))
        trial = self.trials.trial
        if trial and (observation.is_last or episode.length >= trial.max_steps):
            self.trials.finish(stream, episode.length, success=_success(observation))
            self._choose_hurried()
            self._bell.ring()

    def _is_over(self, trial: Trial) -> bool:
        """Say whether a trial has its episodes, or can't hope for more."""
        if self.trials.playing:
            return False
        if not self.trials.wants_episodes:
            return True
        live = [episode for episode in self._episodes.values() if not episode.is_silent]
        if not live:
            return trial.is_urgent
        endless = _ENDLESS * trial.max_steps
        return all(each.length >= endless and not each.is_over for each in live)

    def _stop_waiting_for(self, stream: Stream, episode: _Episode) -> None:
        if self._training:
            self._training.release(stream)
        self.trials.finish(stream, episode.length, crashed=True)
        self._choose_hurried()
        self._bell.ring()

    def _choose_hurried(self) -> None:
        """Exempt from waiting for the learner those clients that an urgent trial depends on.

        The learner may be held until that is over, and so grant nothing.
        """
        if not self._training:
            return
        if not self._urgent_trials:
            self._training.hurry(())
        elif self.trials.wants_episodes:  # Anyone's episode may be the next to begin.
            self._training.hurry((), everyone=True)
        else:  # An agent's answer goes out only with those of its client's other agents.
            self._training.hurry({stream.client for stream in self.trials.playing})


def _success(observation: Observation) -> float | None:
    """Return what the `info` of an episode's last observation says of its success, if anything."""
    info = observation.info
    if isinstance(info, Mapping) and info.get(SUCCESS) is not None:
        with suppress(BadValue):
            return float(as_reward(info[SUCCESS]) > 0)
    return None
