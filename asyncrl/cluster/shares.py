"""Deal out env indices and worker numbers to the guests that are present."""

import secrets
from collections.abc import Iterable
from dataclasses import replace

from asyncrl.cluster.messages import Knock, Share
from asyncrl.cluster.settings import MAX_ENVS, MAX_WORKERS


class Refusal(Exception):
    """The head won't have this guest, and goes on without it."""


class Shares:
    """Indices are used again once their guest has gone, so that tables of streams stay small."""

    def __init__(self, first_env: int, first_worker: int, per_worker: int, vectorize: str) -> None:
        self._head = secrets.token_hex(8)
        self._first_env, self._next_worker = first_env, first_worker
        self._per_worker, self._vectorize = per_worker, vectorize

    def allot(self, knock: Knock, present: Iterable[Share]) -> Share:
        """Return the guest's former share if that is free, or else a new one."""
        taken = sorted((s.indices for s in present if s.envs), key=lambda indices: indices.start)
        workers, envs = (0, 0) if knock.roles else self._count(knock)

        def is_free(first: int) -> bool:
            is_within = self._first_env <= first <= MAX_ENVS - envs
            return is_within and all(first + envs <= t.start or t.stop <= first for t in taken)

        former = [knock.former.first] if knock.former else []
        first = next(filter(is_free, [*former, self._first_env, *(t.stop for t in taken)]), None)
        if first is None:
            raise Refusal(f"a run has {MAX_ENVS:,} envs at most. Join with fewer.")
        share = Share(self._head, self._next_worker, workers, first, envs)
        if knock.former and replace(knock.former, number=share.number) == share:
            return knock.former
        self._next_worker = share.numbers.stop
        return share

    def _count(self, knock: Knock) -> tuple[int, int]:
        usual = 1 if self._vectorize == "vector_entry_point" else min(knock.cpus, MAX_WORKERS)
        workers = usual if knock.workers is None else knock.workers
        envs = knock.envs or self._per_worker * max(workers, 1)
        workers = envs if self._vectorize == "async" else min(workers, envs)
        if not (0 <= workers <= MAX_WORKERS and envs > 0):
            raise Refusal(f"a guest has {MAX_WORKERS:,} workers at most. Join with fewer.")
        return int(workers), int(envs)
