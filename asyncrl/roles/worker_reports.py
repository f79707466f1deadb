"""Hear the workers' reports, which whoever leads a run, an evaluation or a sampler must do."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asyncrl.concurrency import Bell
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.messages import WorkerStats
from asyncrl.stats.metrics import Metrics
from asyncrl.wire import Link


class WorkerReports:
    """`attend` handles a link to `REPORTS`. Every worker must have the `expected` spaces.

    `accept` is given the first that are heard of, and may add a roster to them or refuse them.
    """

    def __init__(
        self, on_stats: Callable[[WorkerStats], None], expected: Spaces | None = None
    ) -> None:
        self.spaces = expected
        self.accept: Callable[[Spaces], Spaces] = lambda spaces: spaces
        self._on_stats = on_stats
        self._described: dict[str, Any] | None = None
        self._bell = Bell()

    async def attend(self, link: Link) -> None:
        """A worker that leaves says None, and waits for us to hang up."""
        while (news := await link.receive()) is not None:
            if isinstance(news, WorkerStats):
                self._on_stats(news)
            else:
                self.hear(Spaces.restore(news.spaces))

    def hear(self, spaces: Spaces) -> None:
        check_spaces(self.spaces, spaces)
        if self._described is None:
            known = replace(self.spaces or spaces, has_statistics=spaces.has_statistics)
            self.spaces = self.accept(known)
            self._described = self.spaces.describe()
            self._bell.ring()

    def add_statistics(self, stats: WorkerStats, metrics: Metrics, prefix: str = "") -> None:
        """Enter all that `stats` says of episodes and events, but for returns and lengths."""
        for logs in stats.logs:
            metrics.add_statistics(logs, prefix)
        if policy_map := self.spaces and self.spaces.policy_map:
            for returns in stats.agent_returns:
                metrics.add_policy_returns(policy_map.mean_returns(returns), prefix)
        if stats.statistics:
            metrics.epochs[prefix].merge(stats.statistics)

    async def described(self) -> dict[str, Any]:
        """Wait until an env has been built, and return the description of its spaces."""
        await self._bell.until(lambda: self._described)
        assert self._described is not None
        return self._described


def check_spaces(expected: Spaces | None, spaces: Spaces) -> Spaces:
    """Return a worker's spaces, unless they differ from the policy's or another worker's."""
    if expected is not None and spaces != expected:
        raise UsageError(
            f"the env has {_show(spaces)}, but this run has {_show(expected)}. "
            "Use the env, env_config and wrappers that it began with."
        )
    return spaces


def _show(spaces: Spaces) -> str:
    if not is_joint(spaces.observation):
        return str(spaces)
    agents = defaultdict(list)
    for agent, own in split_spaces(spaces).items():
        agents[str(own)].append(agent)
    return " and ".join(f"the agents {names} with {own}" for own, names in agents.items())
