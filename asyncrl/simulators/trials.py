"""Have simulators play whole episodes with fixed weights, for an evaluation or to confirm a stop.

Nobody can reset a simulator, so a trial takes the next episodes that begin.
"""

from collections.abc import Callable

import anyio

from asyncrl.actors import Actor
from asyncrl.data import Policy
from asyncrl.data.spaces import Space
from asyncrl.deploy.served_policy import ServedPolicy
from asyncrl.deploy.streams import Stream
from asyncrl.roles.batching import Batching
from asyncrl.simulators.messages import Trial, TrialResult


class TrialPlayer:
    """Holds the trial that is under way, if any, and the policy that acts for its episodes.

    `make_policy` is called at the first trial.
    """

    def __init__(
        self,
        make_policy: Callable[[], Policy],
        action_space: Space,
        batching: Batching,
        *,
        streams: int,
    ) -> None:
        self.trial: Trial | None = None
        self.playing: set[Stream] = set()
        """The streams whose episodes it has taken, and has yet to score."""
        self.result = TrialResult(0)
        self._make_served: Callable[[], ServedPolicy] = lambda: ServedPolicy(
            make_policy(), action_space, batching, streams=streams
        )
        self._served: ServedPolicy | None = None
        self._is_built = anyio.Event()

    @property
    def policy(self) -> ServedPolicy:
        """The `Responder` for the episodes that it has taken."""
        if self._served is None:
            self._served = self._make_served()
            self._is_built.set()
        return self._served

    @property
    def wants_episodes(self) -> bool:
        """Whether a trial would take an episode that began now."""
        trial = self.trial
        return bool(trial and len(self.result.returns) + len(self.playing) < trial.episodes)

    async def act_forever(self, actor: Actor) -> None:
        """Act for the trials' episodes, until cancelled or until the policy raises."""
        await self._is_built.wait()
        await self.policy.act_forever(actor)

    def begin(self, trial: Trial) -> None:
        self.policy.set_weights(trial.weights, explore=trial.explore)
        self.trial = trial
        self.result = TrialResult(trial.number)

    def end(self) -> None:
        self.trial = None
        self.playing.clear()

    def finish(
        self, stream: Stream, length: int, *, success: float | None = None, crashed: bool = False
    ) -> None:
        """Score a stream's episode as it stands, if it is one of those that are `playing`."""
        if stream not in self.playing:
            return
        self.playing.remove(stream)
        if length or not crashed:  # One that never took a step is played by another.
            self.result.returns.append(stream.episode_return)
            self.result.lengths.append(length)
            self.result.crashed.append(crashed)
            self.result.successes.append(success)
