"""Keep the statistics of wrappers such as `NormalizeObservation` alike in all of a run's envs."""

from contextlib import suppress
from typing import Literal

import anyio

from asyncrl.config.schema import Settings
from asyncrl.envs.attributes import Query
from asyncrl.envs.wrapper_statistics import ATTRIBUTE, Statistics, pool
from asyncrl.errors import CallFailed
from asyncrl.roles.env_rpc import EnvRpc

_INTERVAL = 1.0
# Seconds that a stopping run waits for envs that are down or in a long call.
_LAST_GATHER_TIMEOUT = 2.0


class StatisticsSync:
    """Pools the training envs' statistics, and sets the result in every env as an attribute.

    So an env that is rebuilt gets them as it does any attribute, and a checkpoint holds the ones
    that all envs used. Under `deterministic` the training envs keep their own, since
    timing would decide when they got the pooled ones.
    """

    def __init__(self, env_rpc: EnvRpc, settings: Settings, saved: Statistics) -> None:
        self.pooled = saved
        """The newest statistics, of all training envs together."""
        self._env_rpc = env_rpc
        self._eval_indices = settings.constant_eval_indices
        self._deterministic = settings.deterministic

    async def run(self) -> None:
        """Pool and set the statistics every second, until cancelled."""
        while True:
            with suppress(CallFailed):  # A worker died, and its successor is asked next time.
                await self._gather()
                await self._scatter()
            await anyio.sleep(_INTERVAL)

    async def gather_last(self) -> None:
        """Pool the statistics once more, for the last checkpoint."""
        with anyio.move_on_after(_LAST_GATHER_TIMEOUT), suppress(CallFailed):
            await self._gather()

    async def _gather(self) -> None:
        """Ask each training env for its statistics, and pool them."""
        copies = []
        for span in await self._env_rpc.spans(self._eval_indices):
            copies += await self._env_rpc.ask(_query("get", span, []))
        self.pooled = pool([copy for copy in copies if copy]) or self.pooled

    async def _scatter(self) -> None:
        """Set the pooled statistics in the evaluation envs, and in any others that take them."""
        training = [] if self._deterministic else await self._env_rpc.spans(self._eval_indices)
        for span in [*training, self._eval_indices]:
            if span:
                await self._env_rpc.ask(_query("set", span, [self.pooled] * len(span)))


def _query(verb: Literal["get", "set"], span: range, values: list[Statistics]) -> Query:
    return Query(verb, ATTRIBUTE, start=span.start, stop=span.stop, arguments=values, keywords={})
