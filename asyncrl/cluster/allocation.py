"""Deal out env indices and worker numbers to the guests that are present."""

import secrets
from collections.abc import Iterable
from dataclasses import replace

from asyncrl.cluster.protocol import Allocation, Hello
from asyncrl.config.cluster_schema import MAX_ENVS, MAX_WORKERS


class Refusal(Exception):
    """The head won't have this guest, and goes on without it."""


class Allocator:
    """Indices are used again once their guest has gone, so that tables of streams stay small."""

    def __init__(self, first_env: int, first_worker: int, per_worker: int, vectorize: str) -> None:
        self._head = secrets.token_hex(8)
        self._first_env, self._next_worker = first_env, first_worker
        self._per_worker, self._vectorize = per_worker, vectorize

    def allot(self, hello: Hello, present: Iterable[Allocation]) -> Allocation:
        """Return the guest's former share if that is free, or else a new one."""
        taken = sorted((s.indices for s in present if s.envs), key=lambda indices: indices.start)
        workers, envs = (0, 0) if hello.roles else self._count(hello)

        def is_free(first: int) -> bool:
            is_within = self._first_env <= first <= MAX_ENVS - envs
            return is_within and all(first + envs <= t.start or t.stop <= first for t in taken)

        former = [hello.former.first] if hello.former else []
        first = next(filter(is_free, [*former, self._first_env, *(t.stop for t in taken)]), None)
        if first is None:
            raise Refusal(f"a run has {MAX_ENVS:,} envs at most. Join with fewer.")
        allocation = Allocation(self._head, self._next_worker, workers, first, envs)
        if hello.former and replace(hello.former, number=allocation.number) == allocation:
            return hello.former
        self._next_worker = allocation.numbers.stop
        return allocation

    def _count(self, hello: Hello) -> tuple[int, int]:
        usual = 1 if self._vectorize == "vector_entry_point" else min(hello.cpus, MAX_WORKERS)
        workers = usual if hello.workers is None else hello.workers
        envs = hello.envs or self._per_worker * max(workers, 1)
        workers = envs if self._vectorize == "async" else min(workers, envs)
        if not (0 <= workers <= MAX_WORKERS and envs > 0):
            raise Refusal(f"a guest has {MAX_WORKERS:,} workers at most. Join with fewer.")
        return int(workers), int(envs)
