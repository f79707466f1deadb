"""Grants for streams that need no turns: all that ask are let through, or none."""

from collections.abc import Callable, Iterable

from asyncrl.data.digests import Digest
from asyncrl.data.rows import Unrolls


class Gate:
    """Granting only to some would stall a vector env, whose streams move together."""

    def __init__(self, is_open: Callable[[], bool]) -> None:
        self._is_open = is_open
        self._asking: dict[int, None] = {}

    def ask(self, streams: Iterable[int]) -> None:
        self._asking |= dict.fromkeys(streams)

    def forget(self, streams: Iterable[int]) -> None:
        for stream in streams:
            self._asking.pop(stream, None)

    def grant(self) -> tuple[list[int], int]:
        """Return the streams that may now make an unroll, and the oldest version they may use."""
        if not (self._asking and self._is_open()):
            return [], 0
        chosen, self._asking = list(self._asking), {}
        return chosen, 0


class EvaluationGate(Gate):
    """Lets an evaluation env make as many unrolls as the average training env."""

    def __init__(self, envs: int, eval_envs: int) -> None:
        super().__init__(lambda: self._lead <= 0)
        self._envs, self._eval_envs = max(envs, 1), eval_envs
        self._lead = 0

    def count(self, unrolls: Unrolls | Digest, *, evaluation: bool) -> None:
        if self._eval_envs and not evaluation:  # Guests' envs come after the evaluation envs.
            self._envs = max(self._envs, int(unrolls.streams.max()) + 1 - self._eval_envs)
        self._lead += len(unrolls.streams) * (self._envs if evaluation else -self._eval_envs)
