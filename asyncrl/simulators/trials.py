"""Have simulators play whole episodes with fixed weights, for an evaluation or to confirm a stop.

Nobody can reset a simulator, so a trial takes the next episodes that begin.
"""

from collections.abc import Callable

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell
from asyncrl.data import Policy
from asyncrl.data.spaces import Space
from asyncrl.deploy.served_policy import ServedPolicy
from asyncrl.deploy.streams import Stream
from asyncrl.roles.batching import Batching
from asyncrl.simulators.messages import Trial, TrialResult


class TrialPlayer:
    """Holds the trial that is under way, if any, and the policy that acts for its episodes.

    `make_policy` is called at the first trial. `on_change` is called as each begins and ends.
    """

    def __init__(
        self,
        make_policy: Callable[[], Policy],
        action_space: Space,
        batching: Batching,
        *,
        streams: int,
        on_change: Callable[[], None],
    ) -> None:
        self.trial: Trial | None = None
        self.counts_steps = False
        """Whether the steps of this trial are among the run's."""
        self._make_served: Callable[[], ServedPolicy] = lambda: ServedPolicy(
            make_policy(), action_space, batching, streams=streams
        )
        self._served: ServedPolicy | None = None
        self._on_change = on_change
        self._result = TrialResult(0)
        self._playing: set[Stream] = set()
        self._lock = anyio.Lock()
        self._bell = Bell()

    @property
    def policy(self) -> ServedPolicy:
        """The `Responder` for the episodes that it has taken."""
        assert self._served is not None
        return self._served

    @property
    def wants_episodes(self) -> bool:
        """Whether a trial would take an episode that began now."""
        trial = self.trial
        return bool(trial and len(self._result.returns) + len(self._playing) < trial.episodes)

    async def act_forever(self, actor: Actor) -> None:
        """Act for the trials' episodes, until cancelled or until the policy raises."""
        await self._bell.until(lambda: self._served)
        await self.policy.act_forever(actor)

    async def play(
        self, trial: Trial, has_players: Callable[[], bool], *, counts_steps: bool = False
    ) -> TrialResult:
        """Play a trial, after any other. Call `notify` when `has_players()` may have changed."""

        def is_over() -> bool:
            is_deserted = not (self._playing or trial.waits or has_players())
            is_full = len(self._result.returns) >= trial.episodes
            return is_full or is_deserted

        self._served = self._served or self._make_served()
        async with self._lock:
            self._served.set_weights(trial.weights, explore=trial.explore)
            self._result = TrialResult(trial.number)
            self.counts_steps = counts_steps
            self.trial = trial
            self._bell.ring()
            self._on_change()
            try:
                await self._bell.until(is_over)
            finally:
                self.trial = None
                self._playing.clear()
                self._on_change()
            return self._result

    def notify(self) -> None:
        self._bell.ring()

    def take(self, stream: Stream) -> None:
        """Make the episode that a stream is beginning one of the trial's."""
        self._playing.add(stream)

    def finish(
        self, stream: Stream, length: int, *, success: float | None = None, crashed: bool = False
    ) -> None:
        """Score a stream's episode as it stands, unless that has been done."""
        if stream not in self._playing:
            return
        self._playing.remove(stream)
        if length or not crashed:  # One that never took a step is played by another.
            self._result.returns.append(stream.episode_return)
            self._result.lengths.append(length)
            self._result.crashed.append(crashed)
            self._result.successes.append(success)
        self._bell.ring()
