"""The receiving end of workers' reports, for whoever leads a run, an evaluation or a sampler."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asyncrl.concurrency import Bell
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.messages import Described, Report, WorkerStats
from asyncrl.stats.metrics import SUCCESS_RATE, Metrics
from asyncrl.wire import Link


class WorkerReports:
    """Passes workers' stats to `on_stats`, and holds all workers to the same spaces.

    Those are the `expected` ones, or else the first that are heard of. `accept` is given them
    once, and may add a policy map to them or refuse them.
    """

    def __init__(
        self,
        on_stats: Callable[[WorkerStats], None],
        *,
        expected: Spaces | None = None,
        accept: Callable[[Spaces], Spaces] = lambda spaces: spaces,
    ) -> None:
        self.on_stats = on_stats
        self._spaces = expected
        self._accept = accept
        self._description: dict[str, Any] | None = None
        self._untold: dict[str, int] = defaultdict(int)  # Episodes, by the prefix of their metrics.
        self._bell = Bell()

    @property
    def spaces(self) -> Spaces | None:
        return self._spaces

    async def attend(self, link: Link[None, Report]) -> None:
        """Serve one worker. When it leaves it says None, and waits for us to hang up."""
        while True:
            match await link.receive():
                case WorkerStats() as stats:
                    self.on_stats(stats)
                case Described(spaces):
                    self.hear(Spaces.restore(spaces))
                case None:
                    return

    def hear(self, spaces: Spaces) -> None:
        """Take a worker's spaces. Raise `UsageError` if they differ from the others'."""
        check_spaces(self._spaces, spaces)
        if self._description is None:
            known = replace(self._spaces or spaces, has_statistics=spaces.has_statistics)
            self._spaces = self._accept(known)
            self._description = self._spaces.describe()
            self._bell.ring()

    def add_statistics(self, stats: WorkerStats, metrics: Metrics, prefix: str = "") -> None:
        """Add to `metrics` all that `stats` says of episodes, but for returns and lengths."""
        self._add_untold_failures(stats, metrics, prefix)
        for logs in stats.logs:
            metrics.add_statistics(logs, prefix)
        policy_map = self._spaces.policy_map if self._spaces else None
        if policy_map:
            for returns in stats.agent_returns:
                metrics.add_policy_returns(policy_map.mean_returns(returns), prefix)
        if stats.statistics:
            metrics.add_events(stats.statistics, prefix)

    def _add_untold_failures(self, stats: WorkerStats, metrics: Metrics, prefix: str) -> None:
        """Count as failures the episodes from before a worker's envs first spoke of success.

        They wait until some env has, since until then the run has no `success_rate`.
        """
        told = sum(SUCCESS_RATE in logs for logs in stats.logs)
        self._untold[prefix] += max(len(stats.episodes) - told, 0)
        if told or metrics.value(prefix + SUCCESS_RATE) is not None:
            for _ in range(min(self._untold.pop(prefix), metrics.window)):
                metrics.add_statistics({SUCCESS_RATE: 0.0}, prefix)

    async def described(self) -> dict[str, Any]:
        """Wait until an env has been built, and return the description of its spaces."""
        await self._bell.until(lambda: self._description)
        assert self._description is not None
        return self._description


def check_spaces(expected: Spaces | None, spaces: Spaces) -> None:
    """Raise `UsageError` if a worker's spaces differ from the policy's or another worker's."""
    if expected is not None and spaces != expected:
        raise UsageError(
            f"the env has {_describe(spaces)}, but this run has {_describe(expected)}. "
            "Use the env, env_config and wrappers that it began with."
        )


def _describe(spaces: Spaces) -> str:
    if not is_joint(spaces.observation):
        return str(spaces)
    agents = defaultdict(list)
    for agent, own in split_spaces(spaces).items():
        agents[str(own)].append(agent)
    return " and ".join(f"the agents {names} with {own}" for own, names in agents.items())
